"""The two passes of `replay_logprobs`. Each reads the logits once, and the backward pass writes the gradient once."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.blocks import (
    groups_from,
    is_set,
    job_block,
    load_bits,
    load_block,
    needs_job_loop,
    own_jobs,
    store_block,
    tokens_of,
)
from ..common.launch import Runtime, index, kernel, matrix, optional_matrix, tile_count
from ..common.scalars import BANNED, LARGEST, LOG2E, TILE, clean, read_index, read_temperature, row_of

_LN2 = constexpr(0.6931471805599453)
#: A token's weight is 2 to its power. The weight is 0 this low, and stopping here avoids 0 * inf.
_LOWEST_POWER = constexpr(-200.0)
#: For each block: its best logit, the sum of its weights, and the sum of weight times power.
_MOMENTS = constexpr(3)
_LANES = constexpr(128)


@implements
def replay_forward(
    runtime: Runtime, logits: Tensor, tokens: Tensor, row_temperature: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (rows, vocab), blocks = logits.shape, _num_blocks(runtime, logits)
    moments = runtime.empty(torch.float32, rows, _MOMENTS.value, blocks)
    logprobs, entropies, best, log_mass = (runtime.empty(torch.float32, rows) for _ in range(4))
    given = _row_arguments(logits, tokens, row_temperature, mask) | {"moments": moments, "blocks": blocks}
    runtime.launch_blocks(_replay_moments, rows, vocab, given, **_constants(runtime, logits, mask))
    results = {"logprobs": logprobs, "entropies": entropies, "best": best, "log_mass": log_mass}
    runtime.launch(_replay_results, rows, given, results, masked=int(mask is not None))
    return logprobs, entropies, best, log_mass


@implements
def replay_backward(
    runtime: Runtime,
    logits: Tensor,
    tokens: Tensor,
    row_temperature: Tensor,
    entropies: Tensor,
    best: Tensor,
    log_mass: Tensor,
    logprob_gradient: Tensor,
    entropy_gradient: Tensor,
    gradient: Tensor,
    mask: Tensor | None = None,
) -> None:
    runtime.launch_blocks(
        _replay_gradient,
        *logits.shape,
        _row_arguments(logits, tokens, row_temperature, mask),
        entropies=entropies,
        best=best,
        log_mass=log_mass,
        logprob_gradient=logprob_gradient,
        entropy_gradient=entropy_gradient,
        gradient=gradient,
        gradient_stride=gradient.stride(0),
        **_constants(runtime, logits, mask),
    )


def _num_blocks(runtime: Runtime, logits: Tensor) -> int:
    return -(-tile_count(logits.shape[1]) // runtime.block_tiles)


def _constants(runtime: Runtime, logits: Tensor, mask: Tensor | None) -> dict[str, bool]:
    loops = needs_job_loop(runtime, logits.shape[0] * _num_blocks(runtime, logits))
    return {"MASKED": mask is not None, "MIN_MAX": runtime.min_max, "LOOPS": loops}


def _row_arguments(logits: Tensor, tokens: Tensor, temperature: Tensor, mask: Tensor | None) -> dict[str, object]:
    words = index(tokens)
    return {
        "logits": matrix(logits),
        "tokens": words,
        "temperature": temperature,
        "mask": optional_matrix(mask, words.pointer),
    }


@triton.jit
def _kept_logits(
    source: tensor,
    vocab: tensor,
    first: tensor,
    words: tensor,
    num_words: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    MASKED: constexpr,
    MIN_MAX: constexpr,
) -> tensor:
    """One block of clean logits, with -inf outside the mask. With SIMT, a group that is all banned is not read."""
    group = groups_from(first, TILES, GROUP)
    if MASKED:
        if SIMT:  # A group needs only one byte of its word.
            bits = tl.load(words.to(tl.pointer_type(tl.uint8)) + group, mask=group < 4 * num_words, other=0).to(
                tl.int32
            )
        else:
            bits = load_bits(words, num_words, first, group, GROUP, SIMT)
        x = clean(load_block(source, vocab, first, group, bits != 0, BANNED, GROUP, SIMT), MIN_MAX)
        x = tl.where(is_set(bits, GROUP, SIMT), x, BANNED)
    else:
        x = clean(load_block(source, vocab, first, group, True, BANNED, GROUP, SIMT), MIN_MAX)
    return x


@triton.jit
def _powers(x: tensor, best: tensor, divisor: tensor) -> tensor:
    power = (x - tl.maximum(best, -LARGEST)) * (LOG2E / divisor)
    return tl.where(power > _LOWEST_POWER, power, _LOWEST_POWER)


@kernel("logits", "stride", "vocab")
def _replay_moments(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    tokens: tensor,
    token_step: tensor,
    temperature: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    moments: tensor,
    blocks: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    MASKED: constexpr,
    MIN_MAX: constexpr,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        row, first = job_block(job, vocab, TILES)
        if read_index(tokens, token_step, row) >= 0:
            divisor, _ = read_temperature(temperature, row, 0)
            source, words = row_of(logits, stride, row), row_of(mask, mask_stride, row)
            x = _kept_logits(source, vocab, first, words, mask_words, TILES, GROUP, SIMT, MASKED, MIN_MAX)
            top = tl.max(tl.max(x, axis=1))
            power = _powers(x, top, divisor)
            weight = tl.exp2(power)
            own = row_of(moments, _MOMENTS * blocks, row) + first // (TILES * TILE)
            tl.store(own, top)
            tl.store(own + blocks, tl.sum(tl.sum(weight, axis=1)))
            tl.store(own + 2 * blocks, tl.sum(tl.sum(weight * power, axis=1)))


@triton.jit
def _merge_blocks(moments: tensor, blocks: tensor, divisor: tensor) -> tuple[tensor, tensor, tensor]:
    """The moments of a whole row."""
    best = tl.full((), BANNED, tl.float32)
    for done in range(0, blocks, _LANES):
        block = done + tl.arange(0, _LANES)
        best = tl.maximum(best, tl.max(tl.load(moments + block, mask=block < blocks, other=BANNED)))
    mass, moment = 0.0, 0.0
    for done in range(0, blocks, _LANES):
        block = done + tl.arange(0, _LANES)
        shift = _powers(tl.load(moments + block, mask=block < blocks, other=BANNED), best, divisor)
        masses = tl.load(moments + blocks + block, mask=block < blocks, other=0.0)
        within = tl.load(moments + 2 * blocks + block, mask=block < blocks, other=0.0)
        mass += tl.sum(tl.exp2(shift) * masses)
        moment += tl.sum(tl.exp2(shift) * (within + shift * masses))
    return best, tl.maximum(mass, 1.0), moment


@kernel()
def _replay_results(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    tokens: tensor,
    token_step: tensor,
    temperature: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    masked: tensor,
    moments: tensor,
    blocks: tensor,
    logprobs: tensor,
    entropies: tensor,
    best: tensor,
    log_mass: tensor,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        token = read_index(tokens, token_step, row)
        if token >= 0:
            divisor, _ = read_temperature(temperature, row, 0)
            top, mass, moment = _merge_blocks(row_of(moments, _MOMENTS * blocks, row), blocks, divisor)
            word = tl.where(masked != 0, 0, -1)
            if token // 32 < mask_words:
                word = tl.load(row_of(mask, mask_stride, row) + token // 32)
            logit = clean(tl.load(row_of(logits, stride, row) + tl.minimum(token, vocab - 1)))
            logit = tl.where((token < vocab) & (((word >> (token & 31)) & 1) != 0), logit, BANNED)
            tl.store(logprobs + row, (logit - tl.maximum(top, -LARGEST)) / divisor - tl.log(mass))
            tl.store(entropies + row, tl.log(mass) - moment * _LN2 / mass)
            tl.store(best + row, top)
            tl.store(log_mass + row, tl.log(mass))
        else:
            tl.store(logprobs + row, 0.0)
            tl.store(entropies + row, 0.0)
            tl.store(best + row, 0.0)
            tl.store(log_mass + row, 0.0)


@kernel("logits", "stride", "vocab", "gradient", "gradient_stride")
def _replay_gradient(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    tokens: tensor,
    token_step: tensor,
    temperature: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    entropies: tensor,
    best: tensor,
    log_mass: tensor,
    logprob_gradient: tensor,
    entropy_gradient: tensor,
    gradient: tensor,
    gradient_stride: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    MASKED: constexpr,
    MIN_MAX: constexpr,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        row, first = job_block(job, vocab, TILES)
        token, group = read_index(tokens, token_step, row), groups_from(first, TILES, GROUP)
        result = tl.zeros((TILES * TILE // GROUP, GROUP), tl.float32)
        if token >= 0:
            divisor, _ = read_temperature(temperature, row, 0)
            source, words = row_of(logits, stride, row), row_of(mask, mask_stride, row)
            x = _kept_logits(source, vocab, first, words, mask_words, TILES, GROUP, SIMT, MASKED, MIN_MAX)
            of_logprob = tl.load(logprob_gradient + row) / divisor
            of_entropy = tl.load(entropy_gradient + row) / divisor
            row_log_mass = tl.load(log_mass + row)
            share = tl.exp2(-row_log_mass * LOG2E)
            offset = -share * (of_logprob + of_entropy * (tl.load(entropies + row) - row_log_mass))
            power = _powers(x, tl.load(best + row), divisor)
            power = tl.where(power < 0.0, power, 0.0)
            result = tl.exp2(power) * (power * (-share * of_entropy * _LN2) + offset)
            if (token >= first) & (token < first + TILES * TILE):
                result += tl.where(tokens_of(groups_from(0, TILES, GROUP), GROUP) == token - first, of_logprob, 0.0)
        # Unlike `scalars.rounded`, a cast keeps NaN.
        target = row_of(gradient, gradient_stride, row)
        store_block(target, vocab, first, group, True, result.to(gradient.dtype.element_ty), GROUP, SIMT)
