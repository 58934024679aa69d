"""Addressing a block of one row as [groups, GROUP] tokens, and its bits in a bitset.

A block is given by its first token and the column vector of its groups' numbers. With SIMT each group is one vector
load, groups may lie anywhere, and unwanted ones are skipped. Without it the block is one contiguous copy. Where bits
are read, GROUP is `Runtime.group`: a byte of the bitset with SIMT, and a word without.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import MAX_ROWS

from .launch import Runtime
from .scalars import BANNED, TILE, clean


def needs_job_loop(runtime: Runtime, jobs: int) -> bool:
    """The LOOPS of `own_jobs`. On a chip with small grids it is true for any batch, so that one variant serves all."""
    return runtime.max_programs < max(jobs, MAX_ROWS)


@triton.jit
def own_jobs(jobs: tensor, LOOPS: constexpr) -> tuple[tensor, tensor]:
    """The end and the step of this program's loop over its jobs.

    Without LOOPS each program has one job, and the loop folds away. What would be hoisted out of it spills on DG2.
    """
    end, step = jobs, tl.num_programs(0)
    if not LOOPS:
        end, step = tl.program_id(0) + 1, tl.full((), 1, tl.int32)
    return end, step


@triton.jit
def job_block(job: tensor, vocab: tensor, TILES: constexpr) -> tuple[tensor, tensor]:
    """The row and the first token of one job of `Runtime.launch_blocks`."""
    blocks = (vocab + (TILES * TILE - 1)) // (TILES * TILE)
    row = job // blocks
    return row, (job - row * blocks) * (TILES * TILE)


@triton.jit
def groups_from(first: tensor, TILES: constexpr, GROUP: constexpr) -> tensor:
    return tl.arange(0, TILES * TILE // GROUP)[:, None] + first // GROUP


@triton.jit
def tokens_of(group: tensor, GROUP: constexpr) -> tensor:
    return group * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def load_block(
    row: tensor,
    vocab: tensor,
    first: tensor,
    group: tensor,
    wanted: tensor,
    other: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tensor:
    """`other` past the vocabulary. Groups that are not `wanted` hold either that or their values."""
    if not SIMT:
        token = tl.arange(0, group.shape[0] * GROUP) + first
        values = tl.reshape(tl.load(row + token, mask=token < vocab, other=other), (group.shape[0], GROUP))
    else:
        token = tokens_of(group, GROUP)
        values = tl.load(row + token, mask=(token < vocab) & wanted, other=other)
    return values


@triton.jit
def store_block(
    row: tensor,
    vocab: tensor,
    first: tensor,
    group: tensor,
    wanted: tensor,
    values: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    """Groups that are not `wanted` may be written too, so they must hold what `load_block` gave."""
    if not SIMT:
        token = tl.arange(0, group.shape[0] * GROUP) + first
        tl.store(row + token, tl.reshape(values, (group.shape[0] * GROUP,)), mask=token < vocab)
    else:
        token = tokens_of(group, GROUP)
        tl.store(row + token, values, mask=(token < vocab) & wanted)


@triton.jit
def load_logits(
    row: tensor, vocab: tensor, first: tensor, TILES: constexpr, GROUP: constexpr, SIMT: constexpr
) -> tensor:
    """Clean float32 logits of a contiguous block."""
    return clean(load_block(row, vocab, first, groups_from(first, TILES, GROUP), True, BANNED, GROUP, SIMT))


@triton.jit
def open_tile(row: tensor, vocab: tensor, tile: tensor) -> tensor:
    """Clean float32 logits of one tile."""
    token = tile * TILE + tl.arange(0, TILE)
    return clean(tl.load(row + token, mask=token < vocab, other=BANNED))


@triton.jit
def load_bits(bitset: tensor, words: tensor, first: tensor, group: tensor, GROUP: constexpr, SIMT: constexpr) -> tensor:
    """Each group's bits, in the low end of an int32; 0 past the last word."""
    if not SIMT:
        word = first // 32 + tl.arange(0, group.shape[0])
        bits = tl.load(bitset + word, mask=word < words, other=0)[:, None]
    else:
        word = group >> 2
        bits = (tl.load(bitset + word, mask=word < words, other=0) >> ((group & 3) * 8)) & 0xFF
    return bits


@triton.jit
def bit_values(GROUP: constexpr, SHIFT: constexpr) -> tensor:
    """`1 << lane`, as a row vector."""
    lane = tl.arange(0, GROUP)
    if not SHIFT:  # A float's exponent stands in for a shift by a vector, which a vector unit may lack.
        powers = ((tl.minimum(lane, 30) + 127) * (1 << 23)).to(tl.float32, bitcast=True).to(tl.int32)
        values = tl.where(lane == 31, -(1 << 31), powers)
    else:
        values = 1 << lane
    return values[None, :]


@triton.jit
def is_set(bits: tensor, GROUP: constexpr, SIMT: constexpr) -> tensor:
    return (bits & bit_values(GROUP, SIMT)) != 0


@triton.jit
def store_bits(bitset: tensor, vocab: tensor, first: tensor, flags: tensor) -> None:
    """Write the words of a contiguous block of booleans."""
    flags = tl.reshape(flags.to(tl.int32), (flags.numel // 32, 32))
    word = first // 32 + tl.arange(0, flags.shape[0])
    tl.store(bitset + word, tl.sum(flags * bit_values(32, False), axis=1), mask=word < (vocab + 31) // 32)


@triton.jit
def by_tile(x: tensor) -> tensor:
    return tl.reshape(x, (x.numel // TILE, TILE))
