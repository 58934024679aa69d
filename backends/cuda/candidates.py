"""The exact top-k and top-p cut, from a list of candidates.

The k-th largest tile maximum is at most the k-th largest logit. So the summary gives a threshold that every kept token
clears, and only the tokens above it are copied to a buffer. The k-th best of those raises the threshold again. A few
candidates are then compared all at once, more are searched, and a row that overflows the buffer is searched in place.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.scalars import BANNED, TILE
from ..kernels.sample.cutoff import weightless_threshold
from ..kernels.sample.summary import tiles_in
from .lists import SHORTLIST, append, bracket, compact, load_lanes
from .search import search
from .shortlist import cut_shortlist
from .source import Source, list_tiles, open_listed
from .summary import GROUP, SIMT

# The largest k that leaves a shortlist some room for ties.
_SHORT_K = constexpr(112)


@triton.jit
def shortlist_ids(source: Source) -> tensor:
    """For a small k, the second half of the buffer holds the candidates' ids."""
    return (source.buffer + source.capacity // 2).to(tl.pointer_type(tl.int32))


@triton.jit
def _collect(
    source: Source, listed: tensor, threshold: tensor, best: tensor, k: tensor, ROW_TILES: constexpr, CHUNK: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Copy the listed tiles' logits above the threshold to the buffer. Returns how many there are, the threshold, which
    rises whenever that makes room, and whether they all fitted."""
    short, ids, blocks = (k > 0) & (k <= _SHORT_K), shortlist_ids(source), tl.cdiv(listed, ROW_TILES)
    room = tl.where(short, source.capacity // 2, source.capacity) - GROUP
    size, block, fits = 0, 0, True
    while (block < blocks) & fits:
        x, tokens = open_listed(source, listed, block, ROW_TILES, TILE)
        grown = append(x, tokens, threshold, size, room, source.buffer, ids, short)
        fits = grown <= room
        size, block = tl.where(fits, grown, size), block + fits.to(tl.int32)
        limit = tl.where(short, SHORTLIST, tl.where(fits, k, k + k // 4))
        if (k > 0) & (2 * k <= room) & ((fits == 0) | ((block == blocks) & (size > limit))):
            # A block that did not fit still helps to raise the threshold, and is then copied again.
            tl.debug_barrier()
            raised, _tied, _room = bracket(
                source.buffer, tl.minimum(grown, room), threshold, best, k, limit, CHUNK // 8, 2
            )
            size = compact(source.buffer, ids, size, short, raised, None, None, CHUNK)
            fits, threshold = fits | (raised > threshold), raised
    tl.debug_barrier()
    return size, threshold, fits


@triton.jit
def _load_candidates(
    source: Source,
    size: tensor,
    listed: tensor,
    block: tensor,
    threshold: tensor,
    ROW_TILES: constexpr,
    _GROUP: constexpr,
    _SIMT: constexpr,
) -> tuple[tensor, bool]:
    """A LOAD for `search`: from the buffer, or from the listed tiles if its size is -1."""
    if size >= 0:
        x = load_lanes(source.buffer, block * (ROW_TILES * TILE), size, BANNED, ROW_TILES * TILE // GROUP, GROUP)
    else:
        x, _ = open_listed(source, listed, block, ROW_TILES, TILE)
    return x, True


@triton.jit
def exact_cutoff(
    source: Source,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    k: tensor,
    p: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> tuple[tensor, tensor]:
    """Raise a threshold by top-k and then top-p. Also returns the length of the shortlist, or 0 if there is none."""
    tiles, shortlisted = tiles_in(source.vocab), 0
    if k == 0:
        threshold = tl.maximum(threshold, weightless_threshold(best, temperature))
    elif k < tiles:
        threshold, _tied, _room = bracket(source.summary, tiles, threshold, best, k, k + k // 4 + 2, CHUNK // 8, 8)
    listed = list_tiles(source, source.summary, threshold, CHUNK)
    size, threshold, fits = _collect(source, listed, threshold, best, k, ROW_TILES, CHUNK)
    if fits & (k > 0) & (k <= _SHORT_K) & (size <= SHORTLIST):
        threshold = tl.maximum(threshold, cut_shortlist(source.buffer, size, best, temperature, k, p))
        shortlisted = size
    else:
        size, blocks = tl.where(fits, size, -1), tl.cdiv(tl.where(fits, tl.cdiv(size, TILE), listed), ROW_TILES // 2)
        threshold = search(
            _load_candidates, source, size, listed, blocks, threshold, best, temperature,
            tl.where(fits & (size <= k), 0, k), p, ROW_TILES // 2, GROUP, SIMT,
        )  # fmt: skip
    return threshold, shortlisted
