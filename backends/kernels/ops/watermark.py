"""`mark_rows`: one program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import marks as definition
from portable_sampling.stages import watermark

from ...collect import implements
from ..common.drafts import Earlier, list_paths
from ..common.launch import Runtime, as_words, index, kernel, optional_matrix
from ..common.marks import MARK_WORDS, VLLM, murmur_finish, murmur_mix
from ..common.noise import philox
from ..common.scalars import MAX_INT, clamp, larger, read_below, row_of, smaller
from ..common.text import text_end, token_in
from ..sample.edit_tables import limit

_CONTEXT_DOMAIN, _KEY_STREAM = constexpr(definition.CONTEXT_DOMAIN), constexpr(watermark.KEY_STREAM)
_LANES = constexpr(1024)


@implements
def mark_rows(
    runtime: Runtime,
    slots: Tensor,
    marked: Tensor,
    seeds: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    keys: Tensor,
    vocab_size: int,
    scheme: int = definition.VLLM,
    context_width: int = 4,
    deduplicate: int = watermark.IN_OUTPUT,
    max_history: int = 0,
    first_key_share: float = 1.0,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    rows, earlier = slots.shape[0], Earlier(lengths, 0)
    if drafts is not None and row_starts is not None and drafts.numel():
        earlier = Earlier(list_paths(runtime, rows, vocab_size, drafts, row_starts, parents), drafts.shape[1])
    marks, coin_limit = runtime.empty(torch.int32, rows, MARK_WORDS.value), watermark.first_key_limit(first_key_share)
    runtime.launch(
        _mark_rows,
        rows,
        earlier,
        slots=index(slots),
        num_slots=marked.shape[0],
        marked=marked,
        seeds=as_words(seeds),
        history=optional_matrix(history if history.shape[1] else None, lengths),
        prompt_lengths=prompt_lengths,
        lengths=lengths,
        keys=as_words(keys),
        scheme=scheme,
        width=context_width,
        in_output=int(deduplicate == watermark.IN_OUTPUT),
        searched=0 if deduplicate == watermark.NOWHERE else limit(max_history),
        limit_high=coin_limit >> 16,
        limit_low=coin_limit & 0xFFFF,
        marks=marks,
        warps=runtime.block_warps,
    )
    return marks


@triton.jit
def _is_repeated(past: tensor, length: tensor, drafts: tensor, end: tensor, first: tensor, width: tensor) -> tensor:
    """Whether the text's last `width` tokens also come just before one of its positions from `first` on."""
    found, in_history = 0.0, smaller(length + 1, end)
    for start in range(first, in_history, _LANES):
        at = start + tl.arange(0, _LANES)
        same = tl.where(at < in_history, 1.0, 0.0)
        for back in range(1, width + 1):
            earlier = tl.load(past - back + at, mask=at < in_history, other=0)
            same = tl.where(earlier == token_in(past, length, drafts, end - back), same, 0.0)
        found = larger(found, tl.max(same))
    for place in range(larger(first, in_history), end):  # These few positions follow a draft.
        is_same = 1.0
        for step in range(1, width + 1):
            token = token_in(past, length, drafts, place - step)
            is_same = tl.where(token == token_in(past, length, drafts, end - step), is_same, 0.0)
        found = larger(found, is_same)
    return found > 0


@triton.jit
def _padded_token(past: tensor, length: tensor, drafts: tensor, end: tensor, first: tensor, AT: constexpr) -> tensor:
    return tl.where(first + AT < end, token_in(past, length, drafts, smaller(first + AT, end - 1)), -1 - AT)


@kernel()
def _mark_rows(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    marked: tensor,
    seeds: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
    earlier: tensor,
    max_drafts: tensor,
    keys: tensor,
    scheme: tensor,
    width: tensor,
    in_output: tensor,
    searched: tensor,
    limit_high: tensor,
    limit_low: tensor,
    marks: tensor,
    UNSIGNED: constexpr,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot, own_scheme, low, high, c0, c1, c2, c3 = read_below(slots, slot_step, row, num_slots), 0, 0, 0, 0, 0, 0, 0
        if slot >= 0:
            past, drafts = row_of(history, history_stride, slot), earlier + row * max_drafts
            length = clamp(tl.load(lengths + slot), max_len)
            end, is_vllm = text_end(length, drafts, max_drafts), scheme == VLLM
            first_in_output = clamp(tl.load(prompt_lengths + slot), MAX_INT - width) + tl.where(is_vllm, width, 0)
            is_on = (tl.load(marked + slot) != 0) & (end >= tl.where(is_vllm, first_in_output, 1))
            first = tl.where(is_on, larger(larger(first_in_output * in_output, width), end - searched), end)
            if is_on & (_is_repeated(past, length, drafts, end, first, width) == 0):
                begin, zero = larger(end - width, 0), tl.full((), 0, tl.int32)
                if is_vllm:
                    seed_low, seed_high = tl.load(seeds + 2 * slot), tl.load(seeds + 2 * slot + 1)
                    coin, _, _, _ = philox(zero, end, zero + _KEY_STREAM, zero, seed_low, seed_high, UNSIGNED)
                else:
                    coin = zero
                    for at in range(begin, end):
                        c0 = murmur_mix(c0, token_in(past, length, drafts, at))
                    for word in range(4):
                        coin = murmur_mix(coin, tl.load(keys + word))
                    c0 = murmur_finish(c0, end - begin)
                    coin = murmur_finish(murmur_mix(coin, c0), 5)
                coin_high = (coin >> 16) & 0xFFFF
                takes_first = (coin_high < limit_high) | ((coin_high == limit_high) & ((coin & 0xFFFF) < limit_low))
                key = keys + tl.where(takes_first, 0, 2)
                own_scheme, low, high = scheme, tl.load(key), tl.load(key + 1)
                if is_vllm:
                    c0, c1 = zero + _CONTEXT_DOMAIN, width
                    for at in range(begin, end, 4):
                        c0, c1, c2, c3 = philox(
                            c0 ^ _padded_token(past, length, drafts, end, at, 0),
                            c1 ^ _padded_token(past, length, drafts, end, at, 1),
                            c2 ^ _padded_token(past, length, drafts, end, at, 2),
                            c3 ^ _padded_token(past, length, drafts, end, at, 3),
                            low ^ (at - begin),
                            high,
                            UNSIGNED,
                        )
        mark = row_of(marks, MARK_WORDS, row)
        tl.store(mark, own_scheme)
        tl.store(mark + 1, low)
        tl.store(mark + 2, high)
        tl.store(mark + 3, c0)
        tl.store(mark + 4, c1)
        tl.store(mark + 5, c2)
        tl.store(mark + 6, c3)
        tl.store(mark + 7, 0)
