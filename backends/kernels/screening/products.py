"""Dot products of hidden states with the rows of a matrix, in float32: the change of basis, and the true logits.

They use no matrix unit. With at most ROWS states for each read of a weight, memory sets the pace.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import coarse_copy

from ..common.blocks import own_jobs
from ..common.launch import Matrix, kernel
from ..common.scalars import row_of

#: The rows that share one read of the layer, and the tokens whose true logits are computed together.
ROWS, TOKENS = constexpr(8), constexpr(16)
BLOCK, LEADING = constexpr(coarse_copy.BLOCK), constexpr(coarse_copy.LEADING)
#: A row's route. A padding row is left alone, and a row that allows few tokens does not read the 8-bit copy.
PADDING, FEW, SCREENED, WHOLE = map(constexpr, range(4))


class Layer(NamedTuple):
    """The operands of `(hidden @ weight.T + bias) * scale`, and its result, as kernel arguments."""

    logits: Matrix
    num_rows: int
    hidden: Matrix
    weight: Tensor
    weight_stride: int
    bias: Tensor
    has_bias: int
    scale: float


def plane_length(width: int) -> int:
    """What `plane_of` gives in a kernel."""
    tokens: int = TOKENS.value
    return -(-width // (4 * tokens)) * tokens


@triton.jit
def plane_of(width: tensor) -> tensor:
    """A row's *coordinates* are four planes of this length, and then TOKENS entries that start with the leading ones.

    Entry k of plane b is whitened coordinate 4k + b, which meets byte b of a token's word k.
    """
    return (width + (4 * TOKENS - 1)) // (4 * TOKENS) * TOKENS


@triton.jit
def job_rows(job: tensor, num_rows: tensor) -> tuple[tensor, tensor, tensor]:
    """A job's part of the matrix, its first row, and its number of rows. Neighbouring jobs share the part."""
    groups = (num_rows + (ROWS - 1)) // ROWS
    part = job // groups
    first_row = (job - part * groups) * ROWS
    return part, first_row, tl.minimum(num_rows - first_row, ROWS)


@triton.jit
def plus_products(sums: tensor, x: tensor, y: tensor) -> tensor:
    """`sums + x * y` in one instruction, which our launch options would not let the compiler choose."""
    return tl.fma(tl.broadcast_to(x, sums.shape), tl.broadcast_to(y, sums.shape), sums)


@triton.jit
def dots(
    matrix: tensor,
    stride: tensor,
    wanted: tensor,
    hidden: tensor,
    hidden_stride: tensor,
    count: tensor,
    width: tensor,
    CHANNELS: constexpr,
) -> tensor:
    """The [ROWS, TOKENS] products of `count` states with the matrix's first rows. Only `wanted` rows are read."""
    row, token = tl.arange(0, ROWS)[:, None], tl.arange(0, TOKENS)[:, None]
    sums = tl.zeros((ROWS, TOKENS, CHANNELS), tl.float32)
    for first in range(0, width, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        w = tl.load(row_of(matrix, stride, token) + channel, mask=wanted[:, None] & (channel < width), other=0.0)
        x = tl.load(row_of(hidden, hidden_stride, row) + channel, mask=(row < count) & (channel < width), other=0.0)
        sums = plus_products(sums, x[:, None, :], w.to(tl.float32)[None, :, :])
    return tl.sum(sums, axis=2)


@triton.jit
def with_bias(x: tensor, bias: tensor, has_bias: tensor, scale: tensor, token: tensor, vocab: tensor) -> tensor:
    """Bounds and true logits both pass through here, so rounding keeps their order."""
    if has_bias != 0:
        x += tl.load(bias + token, mask=token < vocab, other=0.0).to(tl.float32)[None, :]
    return x * scale


@triton.jit
def store_rows(targets: tensor, x: tensor, wanted: tensor, present: tensor, SIMT: constexpr) -> None:
    """Write the `wanted` rows of a block. A vector unit can only store a rectangle, so it puts the others back."""
    if SIMT:
        tl.store(targets, x, mask=present & wanted[:, None])
    else:
        tl.store(targets, tl.where(wanted[:, None], x, tl.load(targets, mask=present, other=0.0)), mask=present)


@kernel("hidden", "hidden_stride", "width", "basis", "basis_stride")
def project(
    jobs: tensor,
    num_rows: tensor,
    hidden: tensor,
    hidden_stride: tensor,
    width: tensor,
    basis: tensor,
    basis_stride: tensor,
    coordinates: tensor,
    coordinate_stride: tensor,
    CHANNELS: constexpr,
    LOOPS: constexpr,
) -> None:
    plane, lane = plane_of(width), tl.arange(0, TOKENS)
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        part, first_row, count = job_rows(job, num_rows)
        byte = part * TOKENS // plane
        first = tl.where(byte < 4, 4 * (part * TOKENS - byte * plane) + byte, width)
        wanted = lane < tl.where(byte < 4, (width - first + 3) // 4, LEADING + 1)
        directions, states = row_of(basis, basis_stride, first), row_of(hidden, hidden_stride, first_row)
        y = dots(
            directions, basis_stride * tl.where(byte < 4, 4, 1), wanted, states, hidden_stride, count, width, CHANNELS
        )
        row = tl.arange(0, ROWS)[:, None]
        target = row_of(coordinates, coordinate_stride, first_row) + part * TOKENS
        tl.store(target + row * coordinate_stride + lane[None, :], y, mask=row < count)


@kernel("hidden", "hidden_stride", "width", "weight", "weight_stride")
def multiply_whole(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    num_rows: tensor,
    hidden: tensor,
    hidden_stride: tensor,
    width: tensor,
    weight: tensor,
    weight_stride: tensor,
    bias: tensor,
    has_bias: tensor,
    scale: tensor,
    routes: tensor,
    stale: tensor,
    has_copy: tensor,
    SIMT: constexpr,
    CHANNELS: constexpr,
    LOOPS: constexpr,
) -> None:
    """Write every true logit of the rows that need them all. Once the copy is stale, every row does."""
    least, row, lane = tl.full((), WHOLE, tl.int32), tl.arange(0, ROWS), tl.arange(0, TOKENS)
    if has_copy != 0:
        least = tl.where(tl.load(stale) != 0, FEW, WHOLE)
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        block, first_row, count = job_rows(job, num_rows)
        is_whole = tl.load(routes + first_row + row, mask=row < count, other=PADDING) >= least
        if tl.max(is_whole.to(tl.int32)) != 0:
            states = row_of(hidden, hidden_stride, first_row)
            for first in range(block * BLOCK, tl.minimum(block * BLOCK + BLOCK, vocab), TOKENS):
                token, weights = first + lane, row_of(weight, weight_stride, first)
                x = dots(weights, weight_stride, token < vocab, states, hidden_stride, count, width, CHANNELS)
                targets = row_of(logits, stride, first_row + row[:, None]) + token[None, :]
                x = with_bias(x, bias, has_bias, scale, token, vocab)
                store_rows(targets, x, is_whole, (row[:, None] < count) & (token[None, :] < vocab), SIMT)
