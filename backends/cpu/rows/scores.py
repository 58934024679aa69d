"""Log-probabilities, ranks and entropy of a summarized row, at its temperature and from its cutoff up."""

import math

from portable_sampling.ops.stream import TILE
from portable_sampling.ops.tensors import MAX_VOCAB

from ..native.functions import Float32, native
from ..native.vectors import LANES, bits_of, load, lowest_bit
from ..native.views import Floats, Longs
from .cutoff import find_cutoff
from .mass import mass_from
from .row import Row, logit_of, open_tile, score_of
from .search import COUNT, split_row, tiles_from
from .sorting import sort
from .values import BANNED, sort_key, value_of


@native
def log_mass_of(row: Row) -> float:
    """It is 0 for a row without a token."""
    return math.log(max(mass_from(row, row.cutoff), 1.0)) if row.best > BANNED else 0.0


@native
def entropy_of(row: Row, log_mass: float) -> float:
    """Call it right after `log_mass_of`."""
    return log_mass - math.log(2.0) * row.mean_power if row.best > BANNED else 0.0


@native
def logprob_of(row: Row, log_mass: float, token: int) -> float:
    return score_of(row, logit_of(row, token)) - log_mass


@native
def rank_of(row: Row, token: int) -> int:
    if not 0 <= token < len(row.logits):
        return 0
    logit = logit_of(row, token)
    return int(split_row(row, logit, COUNT)[1]) if logit > BANNED else len(row.logits)


@native
def _key(logit: Float32, token: int) -> int:
    """Better tokens have lower keys."""
    return int(-sort_key(logit) * MAX_VOCAB + token)


@native
def _append_keys(row: Row, keys: Longs, size: int, cutoff: Float32, ties: bool) -> int:
    """While there is room, add the tokens above the cutoff or else those at it, by rising id. Returns the new size."""
    tiles = tiles_from(row, cutoff, COUNT)[0]
    for entry in range(len(tiles)):
        tile = int(tiles[entry])
        if size < len(keys) and (ties or row.maxima[tile] > cutoff):
            values = open_tile(row, tile, cutoff)
            for first in range(0, TILE, LANES):
                x = load(values, first)
                found = bits_of((x >= cutoff) & (x <= cutoff)) if ties else bits_of(x > cutoff)
                while found and size < len(keys):
                    at, found = first + lowest_bit(found), found & found - 1
                    keys[size], size = _key(values[at], tile * TILE + at), size + 1
    return size


@native
def list_best(row: Row, log_mass: float, ids: Longs, logprobs: Floats) -> None:
    """Fill in the best tokens, from best to worst. Where too few are left, the lowest other ids follow."""
    cutoff = find_cutoff(row, row.cutoff, len(ids), 1.0)
    size, token = _append_keys(row, ids, _append_keys(row, ids, 0, cutoff, False), cutoff, True), 0
    sort(ids[:size], row.token_noise)
    for at in range(size):
        ids[at], logprobs[at] = ids[at] % MAX_VOCAB, score_of(row, value_of(-(ids[at] // MAX_VOCAB))) - log_mass
    while size < len(ids) and token < len(row.logits):
        if not logit_of(row, token) > BANNED:
            ids[size], logprobs[size], size = token, BANNED, size + 1
        token += 1
