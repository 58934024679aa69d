"""`sample_and_score`: a draw whose side outputs come from its own summary and cutoff."""

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.tensors import words_for
from portable_sampling.stages.sample_and_score import PROCESSED, RAW, TEMPERED

from ..native.entry import Jobs
from ..native.functions import Float32, native
from ..native.kernels import LaunchSpec, kernel
from ..native.separate import Separate
from ..native.structs import Struct, constructor
from ..native.views import (
    DraftLogits,
    FloatMatrix,
    Floats,
    IndexMatrix,
    Indices,
    IntMatrix,
    Ints,
    LogitRow,
    Logits,
    LongMatrix,
    Longs,
)
from ..rows.bitsets import fill, set_bit
from ..rows.cutoff import finish_top_p, set_kept_bits
from ..rows.history_window import new_window
from ..rows.marked_draw import take_mark
from ..rows.mass import summarize_and_weigh
from ..rows.penalties import new_penalties
from ..rows.rejection import Block, begin_block, new_block, verify
from ..rows.requests import NONE, rows_of, run_of, slot_of
from ..rows.row import Row, begin, is_edited, new_row, scratch_words, set_temperature, set_up
from ..rows.scores import entropy_of, list_best, log_mass_of, logprob_of, rank_of
from ..rows.soft_cap import cap_of
from ..rows.values import BANNED, LARGEST, LOWEST, is_greedy
from .blocks import judge_block
from .launch_specs import by_row
from .stages import (
    SEVERAL,
    Call,
    State,
    begin_row,
    call_scratch,
    draw,
    new_call,
    rules_of,
    set_up_call,
    summarize_and_cut,
)


class Outputs(Struct):
    """The results that describe the rows' tokens, and the arguments that say what they hold."""

    token_ids: IndexMatrix
    modes: Ints
    soft_cap: Floats
    ids: LongMatrix
    logprobs: FloatMatrix
    ranks: Longs
    named: FloatMatrix
    entropies: Floats
    kept: IntMatrix


new_outputs = constructor(Outputs)
_UNSCORED = -1


@native
def _mode_of(out: Outputs, slot: int) -> int:
    if len(out.ranks) == 0:
        return _UNSCORED
    return out.modes[slot] if out.modes.given and out.modes[slot] in (TEMPERED, PROCESSED) else RAW


@native
def _score_temperature(mode: int, temperature: Float32) -> float:
    return 1.0 if mode == RAW or is_greedy(temperature) else temperature


@native
def _mask_one_token(out: Outputs, at: int, token: int) -> None:
    """NONE leaves the mask empty."""
    if out.kept.width:
        fill(out.kept[at], 0)
        if token != NONE:
            set_bit(out.kept[at], token)


@native
def _score_certain_token(out: Outputs, at: int, token: int) -> None:
    """Score a row in which only this token is left. If it is NONE, the row has no token, and its scores are 0."""
    if len(out.ranks) == 0:
        return
    ids, logprobs, other = out.ids[at], out.logprobs[at], 0.0 if token == NONE else BANNED
    ids[0], logprobs[0], out.ranks[at] = token, 0.0, token != NONE
    for column in range(1, len(ids)):
        listed = token if column == 1 else column - 2 + (column - 2 >= token)
        ids[column], logprobs[column] = 0 if token == NONE else listed, 0.0 if column == 1 else other
    for column in range(out.named.width):
        out.named[at][column] = 0.0 if out.token_ids[at][column] == token else other
    if len(out.entropies):
        out.entropies[at] = 0.0


@Separate
def _score(out: Outputs, row: Row, at: int, token: int) -> None:
    ids, logprobs, log_mass = out.ids[at], out.logprobs[at], log_mass_of(row)
    if len(out.entropies):
        out.entropies[at] = entropy_of(row, log_mass)
    ids[0], logprobs[0], out.ranks[at] = token, logprob_of(row, log_mass, token), rank_of(row, token)
    if len(ids) > 1:
        list_best(row, log_mass, ids[1:], logprobs[1:])
    for column in range(out.named.width):
        out.named[at][column] = logprob_of(row, log_mass, out.token_ids[at][column])


@native
def _score_raw(out: Outputs, row: Row, logits: LogitRow, soft_cap: Float32, at: int, token: int) -> None:
    begin(row, logits, 1.0)
    row.soft_cap = soft_cap
    summarize_and_weigh(row, 1.0)
    _score(out, row, at, token)


@native
def _describe_fixed_token(out: Outputs, row: Row, logits: Logits, at: int, slot: int, token: int) -> None:
    """The side outputs of a row whose token is forced or NONE."""
    _mask_one_token(out, at, token)
    if token != NONE and _mode_of(out, slot) == RAW:
        _score_raw(out, row, logits[at], cap_of(out.soft_cap, slot), at, token)
    else:
        _score_certain_token(out, at, token)


@native
def _score_draw(out: Outputs, row: Row, at: int, token: int, mode: int, temperature: Float32, is_only: bool) -> None:
    """Score the row of the draw, whose summary is kept wherever it holds for the mode."""
    if mode == PROCESSED and is_only:
        _score_certain_token(out, at, token)
    elif mode == RAW and is_edited(row):
        _score_raw(out, row, row.logits, row.soft_cap, at, token)
    elif mode != _UNSCORED:
        set_temperature(row, _score_temperature(mode, temperature))
        if mode != PROCESSED:
            row.cutoff = LOWEST
        if mode == TEMPERED and row.ceiling < LARGEST:
            row.ceiling = LARGEST
            summarize_and_weigh(row, row.temperature)
        _score(out, row, at, token)


@native
def _draw_and_describe(
    call: Call, out: Outputs, at: int, slot: int, position: int, drafter: Row, block: Block, step: int, draft: int
) -> tuple[int, bool]:
    """Returns the row's token, and False if it replaces a rejected draft. With a draft, `drafter` has been begun."""
    row, state, mode = call.row, call.state, _mode_of(out, slot)
    temperature, seed = state.temperature[slot], state.seeds[slot]
    is_tested = draft != NONE and not is_greedy(temperature)
    begin_row(call, at, slot, position)
    scores_whole_row = mode == TEMPERED or (mode == RAW and not is_edited(row))
    weigh_at = _score_temperature(mode, temperature) if scores_whole_row else 0.0
    weighs_kept = is_tested or mode == PROCESSED
    weighs_kept |= out.kept.width > 0 and state.top_p.given and state.top_p[slot] < 1
    token = left = summarize_and_cut(row, state, slot, position, weigh_at, weighs_kept)
    if left == NONE:
        _describe_fixed_token(out, row, call.logits, at, slot, NONE)
        return NONE, True
    if left == SEVERAL:
        if weighs_kept:
            finish_top_p(row)
        if is_tested:
            set_temperature(row, temperature)
            summarize_and_weigh(drafter, temperature)
            token = verify(block, step, row, drafter, draft, seed, position)
        else:
            token = draw(row, temperature, seed, position)
    token, is_accepted = max(token, ~token), token >= 0
    _mask_one_token(out, at, token)
    if out.kept.width and left == SEVERAL and not is_greedy(temperature):
        set_kept_bits(row, out.kept[at])
    _score_draw(out, row, at, token, mode, temperature, left != SEVERAL)
    return token, is_accepted


def _spec(given: Arguments) -> LaunchSpec:
    (rows, vocab_size), scores, draft_logits = given["logits"].shape, given["scores"], given["draft_logits"]
    listed = rows, (1 + given["k"]) * scores
    verifying = () if draft_logits is None else (verify,) + (judge_block,) * given["block"]
    return by_row(
        given,
        call_scratch(given) + (0 if draft_logits is None else scratch_words(draft_logits.shape[2])),
        (*rules_of(given), summarize_and_weigh) + (_score,) * scores + verifying,
        tokens=(torch.int64, (rows,)),
        ids=(torch.int64, listed),
        logprobs=(torch.float32, listed),
        ranks=(torch.int64, (rows * scores,)),
        named=(torch.float32, (rows, 0 if given["token_ids"] is None else given["token_ids"].shape[1] * scores)),
        entropies=(torch.float32, (rows * scores * given["entropy"],)),
        kept=(torch.int32, (rows, words_for(vocab_size) * given["sampling_mask"])),
    )


@kernel(_spec)
def sample_and_score(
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
    token_ids: IndexMatrix,
    k: int,
    entropy: bool,
    scores: bool,
    modes: Ints,
    sampling_mask: bool,
    draft_logits: DraftLogits,
    draft_columns: Ints,
    block: bool,
    marks: IntMatrix,
    tokens: Longs,
    ids: LongMatrix,
    logprobs: FloatMatrix,
    ranks: Longs,
    named: FloatMatrix,
    entropies: Floats,
    kept: IntMatrix,
    scratch: Ints,
) -> None:
    call, row, drafter, out = new_call(), new_row(), new_row(), new_outputs()
    call.row, call.window, row.penalties = row, new_window(), new_penalties()
    judged = new_block()
    judged.is_on, judged.columns = block and draft_logits.given, draft_columns
    if draft_logits.given:
        scratch = set_up(drafter, scratch, draft_logits.width)
    set_up_call(call, logits, state, mask, mask_rows, drafts, row_starts, parents, scratch)
    out.token_ids, out.modes, out.ids, out.logprobs = token_ids, modes, ids, logprobs
    out.ranks, out.named, out.entropies, out.kept, out.soft_cap = ranks, named, entropies, kept, state.soft_cap
    for first in jobs:
        # With `draft_logits`, a row counts only if the drafts before it are accepted. The job of a request's first row
        # then takes all of its rows, and does not read those after a rejection.
        end, start, run, goes_on = first + 1, first, row_starts[:0], not draft_logits.given
        if draft_logits.given and call.owners[first] != NONE:
            request = call.owners[first]
            if first > 0 and call.owners[first - 1] == request:
                continue
            while end < len(logits) and call.owners[end] == request:
                end += 1
            start, num_rows = rows_of(row_starts, request, len(logits))
            run, goes_on = run_of(drafts[request], logits.width)[: num_rows - 1], start == first
        begin_block(judged)
        if judged.is_on and goes_on:
            judge_block(judged, call, drafter, slots, positions, forced, draft_logits, start, run)

        for at in range(first, end):
            slot = slot_of(slots, at, len(state.temperature)) if goes_on else NONE
            draft, is_accepted = run[at - start] if at - start < len(run) else NONE, True
            if at - start < judged.accepted and not (scores or sampling_mask):
                token = draft
            elif slot == NONE or (forced.given and 0 <= forced[at] < logits.width):
                token = NONE if slot == NONE else forced[at]
                _describe_fixed_token(out, row, logits, at, slot, token)
            else:
                take_mark(row, marks, at)
                if draft != NONE:
                    begin(drafter, draft_logits[slot][at - start], state.temperature[slot])
                token, is_accepted = _draw_and_describe(
                    call, out, at, slot, positions[at], drafter, judged, at - start, draft
                )
            if at - start < judged.size:
                is_accepted = at - start < judged.accepted
            tokens[at], goes_on = token, is_accepted and token == draft != NONE
