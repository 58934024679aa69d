"""The range of each logit, from the 8-bit copy. "The bound" in docs/output-layer.md derives it.

The hidden states are not rounded here, so the radius has no term for that. A row's *summary* has four planes: the
maximum and the mass of its upper ends, and the same of its lower ends. Each plane has an entry for the first block of
every tile, and then one for the second block of every tile.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops import coarse_copy

from ..common.blocks import own_jobs
from ..common.launch import kernel
from ..common.scalars import BANNED, LARGEST, TILE, clean, row_of, weight
from .products import (
    BLOCK,
    FEW,
    LEADING,
    PADDING,
    ROWS,
    SCREENED,
    TOKENS,
    job_rows,
    plane_of,
    plus_products,
    store_rows,
    with_bias,
)

#: The float32 entries of a row's plan: the two factors of the radius, the temperature of its summary, and its top-p if
#: that is its only cut, or else 1. Such a row is summarized at the temperature of the cut, and others at the draw's.
NORM, SIZE, TEMPERATURE, SHARE, PLAN = map(constexpr, range(5))
_STEP, _ERROR, _SLACK = map(constexpr, (coarse_copy.STEP, coarse_copy.ERROR, coarse_copy.SLACK))
_FEW_ROWS = constexpr(2)
#: This radius stands in for the copy in a row that allows few tokens.
_ANY_LOGIT = constexpr(2.0**90)
# Beside the exponent of 2 ** 23, a byte reads as that number plus itself. GPUs convert integers more slowly.
_EXPONENT, _ZERO = constexpr(0x4B000000), constexpr(2.0**23 + coarse_copy.CODE_OFFSET)


@triton.jit
def plan_entry(plans: tensor, first_row: tensor, row: tensor, count: tensor, entry: constexpr) -> tensor:
    """One entry of each row's plan, as a column."""
    return tl.load(plans + (first_row + row) * PLAN + entry, mask=row < count, other=1.0)[:, None]


@triton.jit
def radius_of(terms: tensor, lane: tensor, plans: tensor, first_row: tensor, row: tensor, count: tensor) -> tensor:
    """`terms` are those of one block, and `lane` gives places in that block."""
    error, slack = tl.load(terms + _ERROR * BLOCK + lane)[None, :], tl.load(terms + _SLACK * BLOCK + lane)[None, :]
    norm, size = plan_entry(plans, first_row, row, count, NORM), plan_entry(plans, first_row, row, count, SIZE)
    return error * norm + slack * size


@triton.jit
def summary_at(summaries: tensor, vocab: tensor, row: tensor, block: tensor) -> tuple[tensor, tensor]:
    """The address of a block's first entry, and the distance to its entry in the next plane."""
    tiles = (vocab + (TILE - 1)) // TILE
    return row_of(summaries, 8 * tiles, row) + (block & 1) * tiles + (block >> 1), 2 * tiles


@triton.jit
def summarize_block(
    entries: tensor, plane: tensor, x: tensor, is_token: tensor, temperature: tensor, live: tensor
) -> None:
    x = tl.where(is_token[None, :], clean(x), BANNED)
    top = tl.max(x, axis=1)
    tl.store(entries, top, mask=live)
    tl.store(entries + plane, tl.sum(weight(x, tl.maximum(top, -LARGEST)[:, None], temperature), axis=1), mask=live)


@triton.jit
def _middles(
    codes: tensor,
    terms: tensor,
    own: tensor,
    stride: tensor,
    count: tensor,
    width: tensor,
    R: constexpr,
    WORDS: constexpr,
) -> tensor:
    """The [R, BLOCK] estimates of one block's logits. `own` points to the first row's coordinates."""
    plane, words = plane_of(width), (width + 3) // 4
    row, lane = tl.arange(0, R)[:, None], tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((R, WORDS, BLOCK), tl.float32)
    for first in range(0, words, WORDS):
        word = first + tl.arange(0, WORDS)
        packed = tl.load(codes + word[:, None] * BLOCK + lane, mask=word[:, None] < words, other=0)
        for byte in tl.static_range(4):
            code = (((packed >> (8 * byte)) & 0xFF) | _EXPONENT).to(tl.float32, bitcast=True) - _ZERO
            at = own + row * stride + (byte * plane + word[None, :])
            y = tl.load(at, mask=(row < count) & (word[None, :] < words), other=0.0)
            sums = plus_products(sums, y[:, :, None], code[None, :, :])
    axis = tl.arange(0, LEADING)
    leading = tl.load(own + row * stride + (4 * plane + axis[None, :]), mask=row < count, other=0.0)
    along = tl.sum(leading[:, :, None] * tl.load(terms + axis[:, None] * BLOCK + lane)[None, :, :], axis=1)
    mean = tl.load(own + row * stride + (4 * plane + LEADING), mask=row < count, other=0.0)
    return tl.sum(sums, axis=1) * tl.load(terms + _STEP * BLOCK + lane) + along + mean


@kernel("codes", "code_stride", "terms", "term_stride", "logits", "stride", "vocab")
def bound(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    num_rows: tensor,
    width: tensor,
    bias: tensor,
    has_bias: tensor,
    scale: tensor,
    codes: tensor,
    code_stride: tensor,
    terms: tensor,
    term_stride: tensor,
    coordinates: tensor,
    routes: tensor,
    plans: tensor,
    summaries: tensor,
    uppers: tensor,
    lowers: tensor,
    has_edits: tensor,
    WORDS: constexpr,
    SIMT: constexpr,
    LOOPS: constexpr,
) -> None:
    """Write the upper ends to the logits. Summarize both ends, or else store them for the edits to change first."""
    coordinate_stride = 4 * plane_of(width) + TOKENS
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        block, first_row, count = job_rows(job, num_rows)
        own_codes, own_terms = row_of(codes, code_stride, block), row_of(terms, term_stride, block)
        own = row_of(coordinates, coordinate_stride, first_row)
        for size in tl.static_range(2):  # A small batch gets code of its own, with a quarter of the arithmetic.
            if (count > _FEW_ROWS) == (size == 1):
                row, lane = tl.arange(0, ROWS if size else _FEW_ROWS), tl.arange(0, BLOCK)
                route = tl.load(routes + first_row + row, mask=row < count, other=PADDING)
                is_screened, token = (route == SCREENED)[:, None], block * BLOCK + lane
                middle = tl.zeros((row.shape[0], BLOCK), tl.float32)
                radius = tl.full((row.shape[0], BLOCK), _ANY_LOGIT, tl.float32)
                if tl.max((route == SCREENED).to(tl.int32)) != 0:
                    estimate = _middles(own_codes, own_terms, own, coordinate_stride, count, width, row.shape[0], WORDS)
                    middle = tl.where(is_screened, estimate, middle)
                    radius = tl.where(is_screened, radius_of(own_terms, lane, plans, first_row, row, count), radius)
                upper = with_bias(middle + radius, bias, has_bias, scale, token, vocab)
                lower = with_bias(middle - radius, bias, has_bias, scale, token, vocab)
                written = (row[:, None] < count) & (token[None, :] < vocab)
                targets = row_of(logits, stride, first_row + row[:, None]) + token[None, :]
                store_rows(targets, upper, (route == SCREENED) | (route == FEW), written, SIMT)
                if has_edits != 0:
                    tl.store(row_of(uppers, vocab, first_row + row[:, None]) + token[None, :], upper, mask=written)
                    tl.store(row_of(lowers, vocab, first_row + row[:, None]) + token[None, :], lower, mask=written)
                else:
                    entries, plane = summary_at(summaries, vocab, first_row + row, block)
                    temperature = plan_entry(plans, first_row, row, count, TEMPERATURE)
                    summarize_block(entries, plane, upper, token < vocab, temperature, row < count)
                    summarize_block(entries + 2 * plane, plane, lower, token < vocab, temperature, row < count)


@kernel("uppers", "lowers", "vocab")
def summarize_ends(
    jobs: tensor,
    vocab: tensor,
    num_rows: tensor,
    plans: tensor,
    summaries: tensor,
    uppers: tensor,
    lowers: tensor,
    LOOPS: constexpr,
) -> None:
    """Summarize both ends after their edits."""
    row = tl.arange(0, ROWS)
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        block, first_row, count = job_rows(job, num_rows)
        token = block * BLOCK + tl.arange(0, BLOCK)
        entries, plane = summary_at(summaries, vocab, first_row + row, block)
        temperature = plan_entry(plans, first_row, row, count, TEMPERATURE)
        present = (row < count)[:, None] & (token < vocab)[None, :]
        upper = tl.load(row_of(uppers, vocab, first_row + row[:, None]) + token[None, :], mask=present, other=BANNED)
        summarize_block(entries, plane, upper, token < vocab, temperature, row < count)
        lower = tl.load(row_of(lowers, vocab, first_row + row[:, None]) + token[None, :], mask=present, other=BANNED)
        summarize_block(entries + 2 * plane, plane, lower, token < vocab, temperature, row < count)
