"""`gumbel_sample`, and `sample`: the whole pipeline in one read of the logits."""

import torch

from portable_sampling import SampleResult
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM

from ..native.entry import Jobs
from ..native.functions import Float32, native
from ..native.kernels import LaunchSpec, kernel
from ..native.structs import Struct
from ..native.views import FloatMatrix, Floats, IndexMatrix, Indices, IntMatrix, Ints, LogitRow, Logits, Longs
from ..rows.cutoff import find_cutoff, min_p_cutoff
from ..rows.draw import bound_tiles, draw_bounded
from ..rows.edits import add_biases, allow_listed, allow_only, ban, leaves_another
from ..rows.nucleus import draw_from_nucleus
from ..rows.penalties import PENDING, are_neutral, new_penalties
from ..rows.requests import NONE, PATH, completes_bad_word, earlier_drafts, find_masks, find_owners, mask_words, slot_of
from ..rows.row import Row, begin, new_row, set_temperature, set_up
from ..rows.summary import first_best, summarize
from ..rows.values import LOWEST, is_greedy
from .launch_specs import by_row


class State(Struct):
    """The fields of `SlotState`, and the tables of its stages, that `sample` honours."""

    temperature: Floats
    seeds: Longs
    top_k: Indices
    top_p: Floats
    min_p: Floats
    repetition: Floats
    frequency: Floats
    presence: Floats
    seen: IntMatrix
    counts: IntMatrix
    bias_ids: IntMatrix
    bias_values: FloatMatrix
    num_bias: Ints
    allowed_ids: IntMatrix
    num_allowed: Ints
    min_lengths: Ints
    stop_ids: IntMatrix
    num_stop_ids: Ints
    bad_word_ids: IntMatrix
    bad_word_offsets: IntMatrix
    num_bad_words: Ints
    history: IntMatrix
    prompt_lengths: Ints
    lengths: Ints
    cut_temperature: Floats


@native
def draw_uncut(
    row: Row, logits: LogitRow, temperature: Float32, scaled: bool, seed: int, position: int, stream: int
) -> int:
    begin(row, logits, 1.0 if scaled else temperature)
    if not summarize(row):
        return NONE
    if is_greedy(temperature):
        return first_best(row)
    bound_tiles(row, LOWEST, seed, position, stream)
    return draw_bounded(row, LOWEST, seed, position, stream)


@kernel(lambda given: by_row(given, tokens=(torch.int64, given["logits"].shape[:1])))
def gumbel_sample(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    temperature: Floats,
    seeds: Longs,
    positions: Indices,
    scaled: bool,
    drafting: bool,
    tokens: Longs,
    scratch: Ints,
) -> None:
    row, stream = new_row(), DRAFT_STREAM if drafting else DRAW_STREAM
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot == NONE:
            tokens[at] = NONE
        else:
            tokens[at] = draw_uncut(row, logits[at], temperature[slot], scaled, seeds[slot], positions[at], stream)


@native
def _add_edits(row: Row, state: State, slot: int, position: int, drafts: Indices) -> None:
    """Note the slot's edits in `row`. They are applied when a tile is read.

    Their order does not matter, except that the minimum length must see the edits that come before it.
    """
    if state.num_bias.given:
        add_biases(row, state.bias_ids[slot][: state.num_bias[slot]], state.bias_values[slot])
    if state.num_allowed.given:
        allow_listed(row, state.allowed_ids[slot][: state.num_allowed[slot]])
    if state.min_lengths.given and position < state.min_lengths[slot]:
        ids = state.stop_ids[slot][: state.num_stop_ids[slot]]
        if leaves_another(row, ids):
            for at in range(len(ids)):
                ban(row, ids[at])
    if state.repetition.given:
        penalties = row.penalties
        penalties.repetition = state.repetition[slot]
        penalties.frequency, penalties.presence = state.frequency[slot], state.presence[slot]
        penalties.seen, penalties.counts, penalties.drafts = state.seen[slot], state.counts[slot], drafts
        row.has_penalties = not are_neutral(penalties)
    if state.num_bad_words.given:
        ids, offsets = state.bad_word_ids[slot], state.bad_word_offsets[slot][: state.num_bad_words[slot] + 1]
        output = state.history[slot][state.prompt_lengths[slot] : state.lengths[slot]]
        for word in range(len(offsets) - 1):
            ban(row, completes_bad_word(ids, offsets, word, output, drafts))


@native
def _cut_and_draw(row: Row, state: State, slot: int, position: int) -> int:
    temperature, seed = state.temperature[slot], state.seeds[slot]
    cut_temperature = state.cut_temperature[slot] if state.cut_temperature.given else temperature
    has_cuts = not is_greedy(cut_temperature)
    top_k = state.top_k[slot] if has_cuts and state.top_k.given else 0
    if is_greedy(temperature) or top_k == 1:
        return first_best(row)
    top_p = state.top_p[slot] if has_cuts and state.top_p.given else 1.0
    set_temperature(row, cut_temperature)
    cutoff = min_p_cutoff(row, state.min_p[slot] if has_cuts and state.min_p.given else 0.0)
    needs_cutoff = 0 < top_k < len(row.logits) or cut_temperature != temperature
    if needs_cutoff:
        cutoff = find_cutoff(row, cutoff, top_k, top_p)
    set_temperature(row, temperature)
    bound_tiles(row, cutoff, seed, position, DRAW_STREAM)
    if top_p < 1 and not needs_cutoff:
        return draw_from_nucleus(row, cutoff, top_p, seed, position, DRAW_STREAM)
    return draw_bounded(row, cutoff, seed, position, DRAW_STREAM)


def _spec(given: Arguments) -> LaunchSpec:
    rows, bias_ids = given["logits"].shape[0], given["state"].bias_ids
    biases = 0 if bias_ids is None else bias_ids.shape[1]
    return by_row(given, PENDING + PATH + 2 * rows + biases, tokens=(torch.int64, (rows,)))


@kernel(_spec, SampleResult)
def sample(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    positions: Indices,
    state: State,
    mask: IntMatrix,
    mask_rows: Indices,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    forced: Indices,
    tokens: Longs,
    scratch: Ints,
) -> None:
    row, num_rows, vocab_size = new_row(), len(logits), logits.width
    row.penalties = new_penalties()
    scratch = set_up(row, scratch, vocab_size)
    row.penalties.pending, scratch = scratch[:PENDING], scratch[PENDING:]
    path, scratch = scratch[:PATH], scratch[PATH:]
    masks, owners, row.next_bias = scratch[:num_rows], scratch[num_rows : 2 * num_rows], scratch[2 * num_rows :]
    find_masks(masks, mask, mask_rows)
    find_owners(owners, row_starts)
    for at in jobs:
        slot, token = slot_of(slots, at, len(state.temperature)), forced[at] if forced.given else NONE
        if slot == NONE:
            token = NONE
        elif not 0 <= token < vocab_size:
            begin(row, logits[at], state.temperature[slot])
            if masks[at] != NONE:
                allow_only(row, mask_words(masks, mask, at))
            earlier = earlier_drafts(drafts, row_starts, parents, owners, at, vocab_size, path)
            _add_edits(row, state, slot, positions[at], earlier)
            token = _cut_and_draw(row, state, slot, positions[at]) if summarize(row) else NONE
        tokens[at] = token
