"""Block verification's first pass over a request's rows, which finds how many of its drafts are accepted."""

from ..native.separate import Separate
from ..native.views import DraftLogits, Floats, Indices, Logits, Longs
from ..rows.cutoff import finish_top_p
from ..rows.mass import summarize_and_weigh
from ..rows.rejection import Block, add_draft, end_block
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, set_temperature
from ..rows.values import BANNED, is_greedy
from .stages import SEVERAL, Call, begin_row, summarize_and_cut


@Separate
def judge_processed_block(
    block: Block,
    target: Row,
    drafter: Row,
    logits: Logits,
    slots: Indices,
    temperature: Floats,
    seeds: Longs,
    positions: Indices,
    draft_logits: DraftLogits,
    start: int,
    run: Indices,
    scaled: bool,
) -> None:
    """For logits to which every stage has been applied. The request's rows begin at `start`."""
    for step in range(len(run)):
        slot = slot_of(slots, start + step, len(temperature))
        if slot == NONE or is_greedy(temperature[slot]) or block.log_weight == BANNED:
            break
        begin(target, logits[start + step], 1.0 if scaled else temperature[slot])
        summarize_and_weigh(target, target.temperature)
        if not target.best > BANNED:
            break
        begin(drafter, draft_logits[slot][step], temperature[slot])
        add_draft(block, target, NONE, drafter, run[step], seeds[slot], positions[start + step])
    end_block(block)


@Separate
def judge_block(
    block: Block,
    call: Call,
    drafter: Row,
    slots: Indices,
    positions: Indices,
    forced: Indices,
    draft_logits: DraftLogits,
    start: int,
    run: Indices,
) -> None:
    """As `judge_processed_block`, for the model's own logits and the stages of `call`."""
    target, state = call.row, call.state
    for step in range(len(run)):
        at = start + step
        slot = slot_of(slots, at, len(state.temperature))
        if slot == NONE or is_greedy(state.temperature[slot]) or block.log_weight == BANNED:
            break
        only = forced[at] if forced.given else NONE
        if not 0 <= only < call.logits.width:
            begin_row(call, at, slot, positions[at])
            only = summarize_and_cut(target, state, slot, positions[at], 0.0, True)
            if only == NONE:
                break
            if only == SEVERAL:
                finish_top_p(target)
                set_temperature(target, state.temperature[slot])
        begin(drafter, draft_logits[slot][step], state.temperature[slot])
        add_draft(block, target, only, drafter, run[step], state.seeds[slot], positions[at])
    end_block(block)
