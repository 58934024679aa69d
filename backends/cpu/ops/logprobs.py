"""Log-probabilities, ranks and entropy."""

import math

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.stream import TILE
from portable_sampling.ops.tensors import MAX_VOCAB

from ..native.entry import Jobs
from ..native.functions import Float32, native
from ..native.kernels import LaunchSpec, kernel
from ..native.vectors import LANES, LOWEST_POWER, bits_of, exp2, load, lowest_bit, maximum, total, vector, where
from ..native.views import FloatMatrix, Floats, IndexMatrix, Indices, Ints, LogitRow, Logits, LongMatrix, Longs
from ..rows.cutoff import COUNT, find_cutoff, mass_from, split_row
from ..rows.row import Row, begin, new_row, open_tile, score_of, set_up
from ..rows.sorting import sort
from ..rows.summary import summarize
from ..rows.values import BANNED, LOWEST, clean, sort_key
from .launch_specs import by_row


@native
def _log_mass(row: Row, logits: LogitRow) -> float:
    """Begin a row at temperature 1."""
    begin(row, logits, 1.0)
    return math.log(max(mass_from(row, LOWEST), 1.0)) if summarize(row) else 0.0


@native
def _logprob(row: Row, log_mass: float, token: int) -> float:
    logit = clean(row.logits[token]) if 0 <= token < len(row.logits) else BANNED
    return float(score_of(row, logit) - log_mass)


@kernel(lambda given: by_row(given, logprobs=(torch.float32, given["token_ids"].shape)))
def token_logprobs(jobs: Jobs, logits: Logits, token_ids: IndexMatrix, logprobs: FloatMatrix, scratch: Ints) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        log_mass = _log_mass(row, logits[at])
        for column in range(token_ids.width):
            logprobs[at][column] = _logprob(row, log_mass, token_ids[at][column])


@native
def _append_keys(row: Row, keys: Longs, size: int, logit: Float32, above: bool) -> int:
    """While there is room, add the tokens at or else above a logit, by rising id. Better tokens have lower keys."""
    for tile in range(row.tiles):
        if row.maxima[tile] >= logit and size < len(keys):
            values = open_tile(row, tile, LOWEST)
            for first in range(0, TILE, LANES):
                x = maximum(load(values, first), BANNED)
                found = bits_of(x > logit) if above else bits_of((x >= logit) & (x <= logit))
                while found and size < len(keys):
                    at = first + lowest_bit(found)
                    keys[size] = -sort_key(clean(values[at])) * MAX_VOCAB + tile * TILE + at
                    size, found = size + 1, found & found - 1
    return size


@native
def _list_best(row: Row, ids: Longs) -> None:
    cutoff = find_cutoff(row, LOWEST, len(ids), 1.0)
    size = _append_keys(row, ids, 0, cutoff, True)
    size = _append_keys(row, ids, size, cutoff, False)
    _append_keys(row, ids, size, BANNED, False)
    sort(ids, row.token_noise)
    for at in range(len(ids)):
        ids[at] %= MAX_VOCAB


@native
def _rank(row: Row, token: int) -> int:
    if not 0 <= token < len(row.logits):
        return 0
    logit = clean(row.logits[token])
    return int(split_row(row, logit, COUNT)[0]) if logit > BANNED else len(row.logits)


def _topk_spec(given: Arguments) -> LaunchSpec:
    shape = given["logits"].shape[0], 1 + given["k"]
    return by_row(given, ids=(torch.int64, shape), logprobs=(torch.float32, shape), ranks=(torch.int64, shape[:1]))


@kernel(_topk_spec)
def topk_logprobs(
    jobs: Jobs,
    logits: Logits,
    tokens: Indices,
    k: int,
    ids: LongMatrix,
    logprobs: FloatMatrix,
    ranks: Longs,
    scratch: Ints,
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        log_mass = _log_mass(row, logits[at])
        ids[at][0], ranks[at] = tokens[at], _rank(row, tokens[at])
        if k:
            _list_best(row, ids[at][1:])
        for column in range(1 + k):
            logprobs[at][column] = _logprob(row, log_mass, ids[at][column])


@native
def _entropy(row: Row) -> float:
    best, scale, mass, weighted_powers = row.best, row.scale, 0.0, 0.0
    for tile in range(row.tiles):
        if (row.maxima[tile] - best) * scale > LOWEST_POWER:
            values, weights, products = open_tile(row, tile, LOWEST), vector(0.0), vector(0.0)
            for at in range(0, TILE, LANES):
                power = maximum((load(values, at) - best) * scale, LOWEST_POWER)
                weight = where(power > LOWEST_POWER, exp2(power), 0.0)
                weights, products = weights + weight, products + weight * power
            mass, weighted_powers = mass + total(weights), weighted_powers + total(products)
    return math.log(mass) - math.log(2.0) * weighted_powers / mass


@kernel(lambda given: by_row(given, entropies=(torch.float32, given["logits"].shape[:1])))
def entropy(jobs: Jobs, logits: Logits, entropies: Floats, scratch: Ints) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        begin(row, logits[at], 1.0)
        entropies[at] = _entropy(row) if summarize(row) else 0.0
