"""`gumbel_sample`, and `sample`: the whole pipeline in one read of the logits."""

import torch

from portable_sampling import SampleResult
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM

from ..native.entry import Jobs
from ..native.functions import Float32, native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import Floats, IndexMatrix, Indices, IntMatrix, Ints, LogitRow, Logits, Longs
from ..rows.draw import bound_tiles, draw_bounded
from ..rows.history_window import new_window
from ..rows.marked_draw import draw_marked, is_marked, take_mark
from ..rows.penalties import new_penalties
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, new_row, set_up
from ..rows.summary import first_best, summarize
from ..rows.values import LOWEST, is_greedy
from .launch_specs import by_row
from .stages import SEVERAL, State, begin_row, call_scratch, draw, new_call, rules_of, set_up_call, summarize_and_cut


@native
def draw_uncut(
    row: Row, logits: LogitRow, temperature: Float32, scaled: bool, seed: int, position: int, stream: int
) -> int:
    begin(row, logits, 1.0 if scaled else temperature)
    if not summarize(row):
        return NONE
    if is_greedy(temperature):
        return first_best(row)
    if is_marked(row.mark):
        return int(draw_marked(row, LOWEST))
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
    marks: IntMatrix,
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
            take_mark(row, marks, at)
            tokens[at] = draw_uncut(row, logits[at], temperature[slot], scaled, seeds[slot], positions[at], stream)


def _spec(given: Arguments) -> LaunchSpec:
    return by_row(given, call_scratch(given), rules_of(given), tokens=(torch.int64, given["logits"].shape[:1]))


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
    marks: IntMatrix,
    tokens: Longs,
    scratch: Ints,
) -> None:
    call, row = new_call(), new_row()
    call.row, call.window, row.penalties = row, new_window(), new_penalties()
    set_up_call(call, logits, state, mask, mask_rows, drafts, row_starts, parents, scratch)
    for at in jobs:
        slot, token = slot_of(slots, at, len(state.temperature)), forced[at] if forced.given else NONE
        if slot == NONE:
            token = NONE
        elif not 0 <= token < logits.width:
            begin_row(call, at, slot, positions[at])
            token = summarize_and_cut(row, state, slot, positions[at], 0.0, False)
            if token == SEVERAL:
                take_mark(row, marks, at)
                token = draw(row, state.temperature[slot], state.seeds[slot], positions[at])
        tokens[at] = token
