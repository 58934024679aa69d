"""`screen_logits`, as four phases of jobs. A phase starts when the one before it is complete.

1. For each group of rows: choose their routes, and take the hidden states into the copy's basis.
2. For each span of tokens: spot-check their weights, and write their upper bounds in the rows that are screened.
   One more job audits the next part of the weights.
3. For each screened row: replace the bounds that matter with true logits, or give up.
4. For each span of tokens: write their true logits in the rows that take the whole product.
"""

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.coarse_copy import BLOCK
from portable_sampling.ops.cuts import OVER_KEPT
from portable_sampling.ops.stream import TILE
from portable_sampling.stages.screening import EVERYTHING, FEW_ALLOWED, KEPT, SCREENED_EDITS, TOKEN

from ..native.entry import Jobs, finish_job, wait_for_jobs
from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, lowest_bit, store
from ..native.views import (
    FloatMatrix,
    Floats,
    IndexMatrix,
    Indices,
    IntMatrix,
    Ints,
    LogitRow,
    Logits,
    as_logit_matrix,
    reuse_as_floats,
)
from ..rows.bitsets import WORD
from ..rows.history_window import new_window
from ..rows.penalties import new_penalties
from ..rows.requests import NONE, mask_words, slot_of
from ..rows.row import new_row, scratch_words
from ..rows.summary import summarize
from ..rows.values import LARGEST, is_greedy
from ..screening.audit import audit_next_part, spot_check
from ..screening.byte_products import MOST_ROWS, ROWS, most_rows
from ..screening.candidates import Candidates, Cuts, new_candidates, new_cuts, settle_row
from ..screening.float_products import DOTS, Product, count_from, fill_in, new_product
from ..screening.pair_products import has_pair_products, pack_pairs
from ..screening.ranges import bound_block, factor_words, new_ranges, round_state
from .stages import Call, State, begin_row, call_scratch, new_call, rules_of, set_up_call

# The routes of a row. A finished row needs nothing more, and a padding row is left alone.
_PADDING, _FINISHED, _SCREENED, _WHOLE = range(4)
_SPAN = 8 * BLOCK
# The whole product takes this many rows at a time, so that their hidden states stay in the nearest cache.
_CACHED_ROWS = 32
# A row gives up when it needs more than one token in this many. The first whole row pays for reading all the weights,
# and each further one only for its arithmetic, so the later ones give up sooner.
_FIRST_BUDGET, _LATER_BUDGET = 8, 48
_LEAST_BUDGET = 4 * TILE


class _Work(Struct):
    """What the phases share, and one thread's scratch."""

    call: Call
    candidates: Candidates
    cuts: Cuts
    #: The product of the hidden states with the copy's basis.
    projection: Product
    slots: Indices
    positions: Indices
    needs: Ints
    #: Each row's route, and then a flag that says whether any row takes the whole product.
    routes: Ints
    rows: Ints


_new_work = constructor(_Work)


@native
def _list_length(vocab_size: int) -> int:
    return max(vocab_size // _FIRST_BUDGET, _LEAST_BUDGET) + 2 * TILE


def _spec(given: Arguments) -> LaunchSpec:
    (rows, vocab_size), width = given["logits"].shape, given["hidden"].shape[1]
    jobs = -(-rows // ROWS) + 1 + rows + 2 * -(-vocab_size // _SPAN)
    own = (
        MOST_ROWS * BLOCK + (rows + ROWS) * DOTS + 3 * _list_length(vocab_size) + (vocab_size + TILE) // WORD + rows + 1
    )
    return LaunchSpec(
        results={
            "routes": (torch.int32, (rows + 1,)),
            "factors": (torch.float32, (rows, factor_words(width))),
            "words": (torch.int32, (rows, width // 4 + 2)),
            "pairs": (torch.int32, (rows, (width // (2 * LANES) + 1) * LANES)),
        },
        scratch=own + scratch_words(vocab_size) + call_scratch(given),
        jobs=jobs if rows else 0,
        work=vocab_size * width * -(-rows // ROWS) // (8 * jobs),
        needs=rules_of(given, SCREENED_EDITS),
    )


@native
def _read_cuts(work: _Work, at: int, slot: int) -> Cuts:
    cuts, state = work.cuts, work.call.state
    cuts.temperature, cuts.seed, cuts.position = state.temperature[slot], state.seeds[slot], work.positions[at]
    cuts.cut_temperature = state.cut_temperature[slot] if state.cut_temperature.given else cuts.temperature
    has_cuts = not is_greedy(cuts.cut_temperature)
    top_k = state.top_k[slot] if has_cuts and state.top_k.given else 0
    cuts.top_k = top_k if 0 < top_k < work.call.logits.width else 0
    cuts.min_p = state.min_p[slot] if has_cuts and state.min_p.given else 0.0
    cuts.top_p = state.top_p[slot] if has_cuts and state.top_p.given else 1.0
    cuts.top_p_over = state.top_p_over[slot] if state.top_p_over.given else OVER_KEPT
    cuts.needs_kept = work.needs.given and work.needs[slot] == KEPT
    return cuts


@native
def _list_allowed(work: _Work, at: int, slot: int) -> int:
    """If a row's allowed ids or its mask leave few tokens, list them as pending. Returns their number, or NONE."""
    call, state, pending, size = work.call, work.call.state, work.candidates.pending, 0
    vocab_size = call.logits.width
    most = vocab_size // FEW_ALLOWED
    if state.num_allowed.given:
        ids = state.allowed_ids[slot][: state.num_allowed[slot]]
        if 0 < len(ids) <= most:
            for entry in range(len(ids)):
                pending[size] = ids[entry]
                size += 0 <= ids[entry] < vocab_size
            return size
    if call.masks[at] == NONE:
        return NONE
    words = mask_words(call.masks, call.mask, at)[: -(-vocab_size // WORD)]
    for word in range(len(words)):
        bits = words[word] & (1 << min(vocab_size - word * WORD, WORD)) - 1
        while bits:
            pending[size], size, bits = word * WORD + lowest_bit(bits), size + 1, bits & bits - 1
        if size > most:
            return NONE
    return size


@native
def _choose_route(work: _Work, at: int) -> int:
    """A row that allows few tokens is finished here."""
    candidates, slot = work.candidates, slot_of(work.slots, at, len(work.call.state.temperature))
    if slot == NONE:
        return _PADDING
    need = work.needs[slot] if work.needs.given else TOKEN
    if need >= EVERYTHING or not candidates.stale.given or candidates.stale[0] != 0:
        return _WHOLE
    count = _list_allowed(work, at, slot)
    if count != NONE:
        logits, candidates.rows[0] = candidates.logits[at], at
        for first in range(0, len(logits) - LANES + 1, LANES):
            store(logits, first, LARGEST)
        for token in range(len(logits) // LANES * LANES, len(logits)):
            logits[token] = LARGEST
        fill_in(candidates.product, candidates.pending[:count], candidates.rows, candidates.logits)
        return _FINISHED
    cuts = _read_cuts(work, at, slot)
    keeps_all = not (is_greedy(cuts.temperature) or cuts.top_k or cuts.min_p > 0 or cuts.top_p < 1)
    is_too_much = cuts.top_k > len(candidates.pending) // 2 or len(work.slots) > most_rows()
    return _WHOLE if is_too_much or (cuts.needs_kept and keeps_all) else _SCREENED


@native
def _rows_on(work: _Work, route: int, first: int, end: int) -> Ints:
    """List the rows from `first` up to `end` that take a route."""
    size = 0
    for at in range(first, end):
        work.rows[size] = at
        size += work.routes[at] == route
    return work.rows[:size]


@native
def _start_rows(work: _Work, first: int) -> None:
    candidates, projection, end = work.candidates, work.projection, min(first + ROWS, len(work.slots))
    if first == 0:
        work.routes[len(work.slots)] = 0
    for at in range(first, end):
        if has_pair_products():
            pack_pairs(projection.hidden[at], projection.pairs[at])
        work.routes[at] = _choose_route(work, at)
    rows, directions = _rows_on(work, _SCREENED, first, end), len(projection.weight)
    for start in range(0, directions if len(rows) else 0, _SPAN):
        numbers = count_from(start, min(start + _SPAN, directions), candidates.pending)
        fill_in(projection, numbers, rows, candidates.ranges.factors)
    for at in range(len(rows)):
        if not round_state(candidates.ranges, projection.hidden[rows[at]], rows[at]):
            work.routes[rows[at]] = _WHOLE


@native
def _bound_span(work: _Work, first: int, checksums: IntMatrix) -> None:
    candidates, rows = work.candidates, _rows_on(work, _SCREENED, 0, len(work.slots))
    if len(rows):
        spot_check(candidates.product.weight, checksums[0], first, first + _SPAN, candidates.stale)
    for token in range(first, min(first + _SPAN, candidates.logits.width) if len(rows) else first, BLOCK):
        bound_block(candidates.ranges, candidates.product, token // BLOCK, rows, candidates.logits)


@native
def _screen_row(work: _Work, at: int) -> None:
    candidates, any_whole, vocab_size = work.candidates, len(work.slots), work.candidates.logits.width
    slot = work.slots[at]
    cuts = _read_cuts(work, at, slot)
    candidates.rows[0], candidates.has_given_up = at, False
    candidates.budget = max(vocab_size // (_LATER_BUDGET if work.routes[any_whole] else _FIRST_BUDGET), _LEAST_BUDGET)
    begin_row(work.call, at, slot, cuts.position)
    if candidates.stale[0] == 0 and summarize(candidates.row):
        settle_row(candidates, cuts)
    if candidates.has_given_up:
        work.routes[at], work.routes[any_whole] = _WHOLE, 1


@native
def _multiply_span(work: _Work, first: int) -> None:
    candidates, size = work.candidates, 0
    is_stale = candidates.stale.given and candidates.stale[0] != 0
    for at in range(len(work.slots)):
        work.rows[size] = at
        size += work.routes[at] == _WHOLE or (is_stale and work.routes[at] != _PADDING)
    for done in range(0, size, _CACHED_ROWS):
        tokens = count_from(first, min(first + _SPAN, candidates.logits.width), candidates.pending)
        fill_in(candidates.product, tokens, work.rows[:size][done : done + _CACHED_ROWS], candidates.logits)


@native
def _take_scratch(work: _Work, scratch: Ints) -> Ints:
    """Returns what is left."""
    candidates, vocab_size = work.candidates, work.candidates.logits.width
    candidates.ranges.sums, scratch = reuse_as_floats(scratch[: MOST_ROWS * BLOCK]), scratch[MOST_ROWS * BLOCK :]
    size = (len(work.slots) + ROWS) * DOTS
    candidates.product.dots, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    work.projection.dots, size = candidates.product.dots, _list_length(vocab_size)
    candidates.values, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    candidates.bounds, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    candidates.pending, scratch = scratch[:size], scratch[size:]
    size = (vocab_size + TILE) // WORD
    candidates.settled, scratch = scratch[:size], scratch[size:]
    candidates.rows, work.rows = scratch[:1], scratch[1 : 1 + len(work.slots)]
    return scratch[1 + len(work.slots) :]


@kernel(_spec, lambda *shared_scratch: None)
def screen_logits(
    jobs: Jobs,
    logits: FloatMatrix,
    slots: Indices,
    positions: Indices,
    state: State,
    hidden: FloatMatrix,
    weight: Logits,
    bias: LogitRow,
    scale: float,
    mask: IntMatrix,
    mask_rows: Indices,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    needs: Ints,
    codes: IntMatrix,
    token_terms: FloatMatrix,
    basis: Logits,
    channel_scales: Floats,
    checksums: IntMatrix,
    next_part: Ints,
    stale: Ints,
    routes: Ints,
    factors: FloatMatrix,
    words: IntMatrix,
    pairs: IntMatrix,
    scratch: Ints,
) -> None:
    product, projection, ranges = new_product(), new_product(), new_ranges()
    product.hidden, product.weight, product.bias, product.scale = hidden, weight, bias, scale
    projection.hidden, projection.weight, projection.scale = hidden, basis, 1.0
    product.pairs = projection.pairs = pairs
    ranges.codes, ranges.token_terms, ranges.channel_scales = codes, token_terms, channel_scales
    ranges.factors, ranges.words = factors, words
    work, call, row, candidates = _new_work(), new_call(), new_row(), new_candidates()
    call.row, call.window, row.penalties = row, new_window(), new_penalties()
    candidates.row, candidates.product, candidates.ranges = row, product, ranges
    candidates.logits, candidates.stale = logits, stale
    work.call, work.candidates, work.cuts, work.projection = call, candidates, new_cuts(), projection
    work.slots, work.positions, work.needs, work.routes = slots, positions, needs, routes
    scratch = _take_scratch(work, scratch)
    set_up_call(call, as_logit_matrix(logits), state, mask, mask_rows, drafts, row_starts, parents, scratch)

    spans, second = -(-logits.width // _SPAN), -(-len(logits) // ROWS)
    third, fourth = second + 1 + spans, second + 1 + spans + len(logits)
    for job in jobs:
        if job < second:
            _start_rows(work, job * ROWS)
        elif job < third:
            wait_for_jobs(jobs, second)
            if job > second:
                _bound_span(work, (job - second - 1) * _SPAN, checksums)
            elif len(_rows_on(work, _SCREENED, 0, len(slots))):
                audit_next_part(weight, checksums[1], next_part, stale)
        elif job < fourth:
            wait_for_jobs(jobs, third)
            if routes[job - third] == _SCREENED:
                _screen_row(work, job - third)
        else:
            wait_for_jobs(jobs, fourth)
            _multiply_span(work, (job - fourth) * _SPAN)
        finish_job(jobs)
