"""Verifying draft tokens. The rows after a request's first refusal are never read."""

import math

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.stream import ACCEPT_STREAM, DRAW_STREAM, RESIDUAL_STREAM, TILE
from portable_sampling.ops.tensors import MAX_VOCAB

from ..native.entry import Jobs
from ..native.functions import Float32, native
from ..native.kernels import LaunchSpec, kernel
from ..native.vectors import LANES, LOWEST_POWER, exp2, load, store, total, vector, where
from ..native.views import DraftLogits, Floats, IndexMatrix, Indices, Ints, Logits, LongMatrix, Longs
from ..rows.cutoff import mass_from
from ..rows.draw import bound_tiles, draw_bounded, pick_token
from ..rows.noise import exponential, random_words, uniform
from ..rows.requests import NONE, pad_run, rows_of, run_of, slot_of
from ..rows.row import Row, begin, new_row, score_of, scratch_words, set_up, weigh_tile
from ..rows.summary import summarize
from ..rows.values import BANNED, LOWEST, clean, is_greedy
from .sampling import draw_uncut

_LEAST_WEIGHT = 2.0**LOWEST_POWER  # `exp2` gives no less, so this stands for 0 too.


def _runs(given: Arguments) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    requests, max_drafts = given["drafts"].shape
    return {"tokens": (torch.int64, (requests, max_drafts + 1)), "counts": (torch.int32, (requests,))}


@kernel(lambda given: LaunchSpec(results=_runs(given)))
def accept_drafts(sampled: Indices, drafts: IndexMatrix, row_starts: Indices, tokens: LongMatrix, counts: Ints) -> None:
    for request in range(len(drafts)):
        start, num_rows = rows_of(row_starts, request, len(sampled))
        count = 0
        for step in range(min(num_rows, tokens.width)):
            token = sampled[start + step]
            if not 0 <= token < MAX_VOCAB:
                break
            tokens[request][step], count = token, step + 1
            if step == drafts.width or token != drafts[request][step]:
                break
        counts[request] = pad_run(tokens[request], count)


def _tree_spec(given: Arguments) -> LaunchSpec:
    runs = _runs(given)
    return LaunchSpec(results=runs | {"rows": runs["tokens"]})


@kernel(_tree_spec)
def accept_tree(
    sampled: Indices,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    tokens: LongMatrix,
    counts: Ints,
    rows: LongMatrix,
) -> None:
    for request in range(len(drafts)):
        start, num_rows = rows_of(row_starts, request, len(sampled))
        count, last, token = 0, NONE, NONE
        # A child comes after its parent, so one pass finds the whole path.
        for step in range(min(num_rows, tokens.width)):
            if step == 0 or (parents[request][step - 1] + 1 == last and drafts[request][step - 1] == token):
                last, token = step, sampled[start + step]
                if not 0 <= token < MAX_VOCAB:
                    break
                tokens[request][count], rows[request][count], count = token, start + step, count + 1
        counts[request] = pad_run(tokens[request], count)
        pad_run(rows[request], count)


@native
def _probability(row: Row, mass: float, token: int) -> float:
    logit = clean(row.logits[token]) if 0 <= token < len(row.logits) else BANNED
    return math.exp(score_of(row, logit)) / mass


@native
def _weigh_columns(drafter: Row, columns: Ints) -> None:
    """As `weigh_tile`, for the columns that stand for one tile of the target."""
    logits, weights = drafter.logits, drafter.weights
    for at in range(TILE):
        column = columns[at] if at < len(columns) else NONE
        weights[at] = clean(logits[column]) if 0 <= column < len(logits) else BANNED
    for at in range(0, TILE, LANES):
        x = load(weights, at)
        store(weights, at, where(x >= LOWEST, exp2((x - drafter.best) * drafter.scale), 0.0))


@native
def _weigh_residual(target: Row, drafter: Row, columns: Ints, ratio: Float32, tile: int) -> float:
    """As `weigh_tile`, for what is left of the target's weights after `ratio` times the drafter's."""
    weigh_tile(target, tile, LOWEST)
    is_drafted = columns.given or (tile * TILE < len(drafter.logits) and drafter.maxima[tile] > BANNED)
    if columns.given:
        _weigh_columns(drafter, columns[tile * TILE :])
    elif is_drafted:
        weigh_tile(drafter, tile, LOWEST)
    left = vector(0.0)
    for at in range(0, TILE, LANES):
        weight = load(target.weights, at) - (load(drafter.weights, at) * ratio if is_drafted else vector(0.0))
        weight = where(weight > _LEAST_WEIGHT, weight, 0.0)
        store(target.weights, at, weight)
        left += weight
    return float(total(left))


@native
def _draw_residual(target: Row, drafter: Row, columns: Ints, ratio: Float32, seed: int, position: int) -> int:
    bound_tiles(target, LOWEST, seed, position, RESIDUAL_STREAM)
    winner, lead = NONE, 0.0
    for tile in range(target.tiles):
        if target.tile_bounds[tile] > lead:
            score = _weigh_residual(target, drafter, columns, ratio, tile) / exponential(target.tile_noise[tile])
            if score > lead:
                winner, lead = tile, score
    if winner == NONE:
        return draw_bounded(target, LOWEST, seed, position, RESIDUAL_STREAM)
    _weigh_residual(target, drafter, columns, ratio, winner)
    return pick_token(target, winner, seed, position, RESIDUAL_STREAM)


@native
def _verify(target: Row, drafter: Row, columns: Ints, draft: int, seed: int, position: int) -> tuple[int, bool]:
    """The row's token, and whether the draft was accepted."""
    if not summarize(target):
        return NONE, False
    target_mass = mass_from(target, LOWEST)
    draft_mass = mass_from(drafter, LOWEST) if summarize(drafter) else 1.0
    random_words(target.token_noise, 0, seed, position, ACCEPT_STREAM, 0)
    column = columns[draft] if columns.given else draft
    needed = uniform(target.token_noise[0]) * _probability(drafter, draft_mass, column)
    if needed < _probability(target, target_mass, draft):
        return draft, True
    return _draw_residual(target, drafter, columns, target_mass / draft_mass, seed, position), False


def _rejection_spec(given: Arguments) -> LaunchSpec:
    vocab_size, draft_logits = given["logits"].shape[1], given["draft_logits"]
    scratch = scratch_words(vocab_size) + (0 if draft_logits is None else scratch_words(draft_logits.shape[2]))
    return LaunchSpec(results=_runs(given), scratch=scratch, jobs=given["drafts"].shape[0], work=vocab_size)


@kernel(_rejection_spec)
def rejection_sample(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    temperature: Floats,
    seeds: Longs,
    positions: Indices,
    drafts: IndexMatrix,
    row_starts: Indices,
    draft_logits: DraftLogits,
    draft_columns: Ints,
    scaled: bool,
    tokens: LongMatrix,
    counts: Ints,
    scratch: Ints,
) -> None:
    target, drafter = new_row(), new_row()
    set_up(drafter, set_up(target, scratch, logits.width), draft_logits.width)
    for request in jobs:
        start, num_rows = rows_of(row_starts, request, len(logits))
        run, count = run_of(drafts[request], logits.width)[: num_rows - 1], 0
        for step in range(min(num_rows, len(run) + 1)):
            at = start + step
            slot = slot_of(slots, at, len(temperature))
            if slot == NONE:
                break
            draft, seed = run[step] if step < len(run) else NONE, seeds[slot]
            if draft != NONE and draft_logits.given and not is_greedy(temperature[slot]):
                begin(target, logits[at], 1.0 if scaled else temperature[slot])
                begin(drafter, draft_logits[slot][step], temperature[slot])
                token, accepted = _verify(target, drafter, draft_columns, draft, seed, positions[at])
            else:
                token = draw_uncut(target, logits[at], temperature[slot], scaled, seed, positions[at], DRAW_STREAM)
                accepted = token == draft
            if token == NONE:
                break
            tokens[request][step], count = token, step + 1
            if not accepted:
                break
        counts[request] = pad_run(tokens[request], count)
