"""Reopening tiles of a row, with its edits applied again in registers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..kernels.common.blocks import groups_from, load_block, open_tile, tokens_of
from ..kernels.common.launch import Runtime, aligned, matrix
from ..kernels.common.scalars import BANNED, MAX_VOCAB, TILE, clean
from ..kernels.common.soft_cap import soft_capped
from ..kernels.sample.edits import load_edited
from ..kernels.sample.summary import tiles_in
from .lists import list_above
from .summary import GROUP, SIMT


def block_shape(runtime: Runtime, logits: Tensor, *also_loaded: Tensor | int) -> dict[str, int]:
    """Larger blocks spill registers: float32 takes twice as many, and unaligned logits each have an address."""
    if aligned(*matrix(logits), *also_loaded):
        return {"ROW_TILES": runtime.row_tiles * 2 // logits.element_size(), "CHUNK": runtime.summary_chunk}
    return {"ROW_TILES": runtime.row_tiles // 4, "CHUNK": runtime.summary_chunk // 2}


class Source(NamedTuple):
    """One row, as a kernel sees it. Its lists are scratch memory that no other row uses."""

    logits: tensor
    vocab: tensor
    #: What `row_edits` gave, or empty for no edits.
    edits: tl.tuple
    summary: tensor
    tile_list: tensor
    #: Holds candidates, and later the tiles' scores.
    buffer: tensor
    capacity: tensor
    #: The row's soft cap, or empty if the call has none.
    cap: tl.tuple


@triton.jit
def _load(source: Source, first: tensor, group: tensor) -> tensor:
    if len(source.edits) > 0:
        x = load_edited(source.logits, source.vocab, first, group, *source.edits, GROUP, SIMT, len(source.cap) > 0)
    else:
        x = load_block(source.logits, source.vocab, first, group, True, BANNED, GROUP, SIMT)
        if len(source.cap) > 0:
            x = soft_capped(x, source.cap[0], SIMT)
        x = clean(x)
    return x


@triton.jit
def open_edited(source: Source, tile: tensor) -> tensor:
    first = tile * TILE
    if len(source.edits) + len(source.cap) > 0:
        x = tl.reshape(_load(source, first, groups_from(first, 1, GROUP)), (TILE,))
    else:
        x = open_tile(source.logits, source.vocab, tile)
    return x


@triton.jit
def list_tiles(source: Source, by_tile: tensor, threshold: tensor, CHUNK: constexpr) -> tensor:
    """List the tiles whose entry is above the threshold, and return how many there are.

    A reduction over the last list's tiles comes before every call, so no thread is still reading that list.
    """
    return list_above(by_tile, tiles_in(source.vocab), threshold, None, None, source.tile_list, CHUNK)


@triton.jit
def open_listed(
    source: Source, listed: tensor, block: tensor, ROW_TILES: constexpr, SPAN: constexpr
) -> tuple[tensor, tensor]:
    """The logits and the ids of one block of the list, whose entries each stand for SPAN tokens."""
    lane = tl.arange(0, ROW_TILES * TILE // GROUP)[:, None]
    entry = block * (ROW_TILES * TILE // SPAN) + lane // (SPAN // GROUP)
    span = tl.load(source.tile_list + entry, mask=entry < listed, other=MAX_VOCAB // SPAN)
    group = span * (SPAN // GROUP) + lane % (SPAN // GROUP)
    return _load(source, 0, group), tokens_of(group, GROUP)


@triton.jit
def load_listed(
    source: Source,
    vocab: tensor,
    listed: tensor,
    block: tensor,
    threshold: tensor,
    ROW_TILES: constexpr,
    _GROUP: constexpr,
    _SIMT: constexpr,
) -> tuple[tensor, bool]:
    """A LOAD for `search.measure`, with the list's length as the summary."""
    return open_listed(source, listed, block, ROW_TILES, TILE)[0], True
