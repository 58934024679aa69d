"""`screen_logits` with fixed shapes and no sync.

1. `audit` compares the start of every token's weights, and the whole of a few, with their checksums.
2. `project` takes the hidden states into the copy's basis.
3. `choose_routes` finds the rows that allow few tokens, and those that need the whole product.
4. `bound` reads the 8-bit copy, and writes each logit's upper end. If the call has edits, their single ops then run on
   both ends of the ranges, and `summarize_ends` follows.
5. `find_levels` works out which upper ends can matter.
6. `settle` computes those tokens' true logits.
7. If the call has a top-p, the launches of nucleus.py check the rows that have no other cut. They end at once if there
   are none. The first of them comes before `settle`.
8. `multiply_whole` computes the rows that need every logit. It ends at once if there are none.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops.coarse_copy import AUDIT_PARTS, BLOCK
from portable_sampling.stages.base import Stages
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import turned_on
from portable_sampling.stages.screening import SCREENED

from ...collect import implements
from ..common.blocks import needs_job_loop
from ..common.launch import Kernel, Runtime, as_words, index, matrix, optional_index, optional_matrix, tile_count
from ..ops.bad_words import apply_bad_words
from ..ops.bias import apply_logit_bias
from ..ops.history_rules import apply_dry, apply_no_repeat_ngram, apply_penalty_window
from ..ops.masks import bitmask
from ..ops.min_tokens import apply_min_tokens
from ..ops.penalties import apply_penalties
from ..ops.soft_cap import apply_soft_cap
from .audit import audit
from .candidates import Settings, choose_routes, find_levels, settle
from .nucleus import OpenRows, check_draws, copy_open_rows, find_shares, open_nuclei, thresholds, weigh_above
from .products import ROWS, TOKENS, Layer, multiply_whole, plane_length, project
from .ranges import PLAN, bound, summarize_ends

_EDITS: dict[str, Callable[..., None]] = {
    "soft_cap": apply_soft_cap,
    "mask": bitmask,
    "logit_bias": apply_logit_bias,
    "min_tokens": apply_min_tokens,
    "penalties": apply_penalties,
    "penalty_window": apply_penalty_window,
    "dry": apply_dry,
    "bad_words": apply_bad_words,
    "no_repeat_ngram": apply_no_repeat_ngram,
}


@implements
def screen_logits(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
    mask: Tensor | None = None,
    mask_rows: Tensor | None = None,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    needs: Tensor | None = None,
    codes: Tensor | None = None,
    token_terms: Tensor | None = None,
    basis: Tensor | None = None,
    channel_scales: Tensor | None = None,
    checksums: Tensor | None = None,
    next_part: Tensor | None = None,
    stale: Tensor | None = None,
) -> None:
    (rows, vocab), width, tiles = logits.shape, hidden.shape[1], tile_count(logits.shape[1])
    groups, parts = -(-rows // ROWS.value), 4 * plane_length(width) // TOKENS.value + 1
    call = SampleCall(logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents)
    biases: dict[str, Any] = {
        "bias": weight if bias is None else bias,
        "has_bias": int(bias is not None),
        "scale": scale,
    }
    layer = Layer(matrix(logits), rows, matrix(hidden), weight, weight.stride(0), **biases)
    coordinates = runtime.empty(torch.float32, rows, parts * TOKENS.value)
    routes, plans = runtime.empty(torch.int32, rows), runtime.empty(torch.float32, rows, PLAN.value)
    settings, by_row = _settings(call, routes), {"routes": routes, "plans": plans}
    flags = {"stale": routes if stale is None else stale, "has_copy": int(stale is not None)}

    if basis is not None and checksums is not None and rows:
        checked = {"weight": matrix(weight), "checksums": checksums, "checksum_stride": checksums.stride(0)}
        runtime.launch_rows(audit, -(-vocab // AUDIT_PARTS), checked, vocab=vocab, next_part=next_part, stale=stale)
        _launch(
            runtime,
            project,
            groups * parts,
            num_rows=rows,
            hidden=matrix(hidden),
            basis=basis,
            basis_stride=basis.stride(0),
            coordinates=coordinates,
            coordinate_stride=coordinates.stride(0),
        )
    runtime.launch_rows(
        choose_routes,
        rows,
        settings,
        by_row,
        flags,
        vocab=vocab,
        hidden=matrix(hidden),
        needs=optional_index(needs, routes),
        num_allowed=routes if state.num_allowed is None else state.num_allowed,
        most_allowed=0 if state.allowed_ids is None else state.allowed_ids.shape[1],
        mask=optional_matrix(mask, routes),
        num_masks=0 if mask is None else mask.shape[0],
        mask_rows=optional_index(mask_rows, routes),
        channel_scales=plans if channel_scales is None else channel_scales,
        coordinates=coordinates,
    )
    if codes is not None and token_terms is not None:
        edits, jobs = _edits_of(call), groups * codes.shape[0]
        uppers, lowers = (runtime.empty(torch.float32, rows, vocab if edits else 1) for _ in range(2))
        summaries = runtime.empty(torch.float32, rows, 8 * tiles)
        ends = {"num_rows": rows, "summaries": summaries, "uppers": uppers, "lowers": lowers}
        terms = {"terms": token_terms, "term_stride": token_terms.stride(0)}
        _launch(
            runtime,
            bound,
            jobs,
            biases,
            terms,
            by_row,
            ends,
            logits=matrix(logits),
            width=width,
            codes=codes,
            code_stride=codes.stride(0),
            coordinates=coordinates,
            has_edits=int(bool(edits)),
        )
        if edits:
            for end in (uppers, lowers):
                _edit(runtime, call.but(logits=end))
            _launch(runtime, summarize_ends, jobs, ends, vocab=vocab, plans=plans)
        chosen = {"summaries": summaries, "levels": runtime.empty(torch.float32, rows, tiles), **by_row}
        keys = {"seeds": as_words(state.seeds), "positions": index(positions)}
        runtime.launch_rows(find_levels, rows, settings, keys, chosen, vocab=vocab, next_part=next_part)
        edited, opened = uppers if edits else logits, OpenRows.empty(runtime, rows)
        if state.top_p is not None:
            slot_tables = {name: getattr(settings, name) for name in ("slots", "num_slots", "temperature")}
            runtime.launch_rows(open_nuclei, rows, slot_tables, chosen, opened, vocab=vocab)
        _launch(runtime, settle, jobs, layer, terms, chosen, stale=stale, uppers=edited, upper_stride=edited.stride(0))
        if state.top_p is not None:
            if edits:
                copied = {"num_rows": rows, "open_rows": opened.open_rows, "uppers": uppers}
                _launch(runtime, copy_open_rows, jobs, copied, logits=matrix(logits))
                _edit(runtime, call.but(logits=uppers, slots=opened.open_slots))
            _check_nuclei(runtime, jobs, edited, opened, summaries, by_row, keys)
    _launch(runtime, multiply_whole, groups * -(-vocab // BLOCK), layer, flags, routes=routes)


def _edits_of(call: SampleCall) -> Stages:
    return tuple(stage for stage in turned_on(SCREENED, call) if stage.phase == "edit")


def _edit(runtime: Runtime, call: SampleCall) -> None:
    for stage in _edits_of(call):
        _EDITS[stage.name](runtime, **stage.arguments(call))


def _check_nuclei(
    runtime: Runtime,
    jobs: int,
    mixture: Tensor,
    opened: OpenRows,
    summaries: Tensor,
    by_row: dict[str, Tensor],
    keys: dict[str, Any],
) -> None:
    """Mark as WHOLE each open row whose token the edited `mixture` leaves in doubt."""
    (rows, vocab), masses = mixture.shape, runtime.empty(torch.float32, *summaries.shape)
    source = {"mixture": matrix(mixture), "masses": masses}
    weighed = {"num_rows": rows, "open_rows": opened.open_rows, "summaries": summaries, **source}
    parts = {"lows": opened.below_all, "highs": opened.below_settled}
    _launch(runtime, weigh_above, jobs, weighed, parts, temperatures=opened.cut_temperatures)
    shares = {name: runtime.empty(torch.float32, rows) for name in ("most", "least")}
    runtime.launch_rows(find_shares, rows, by_row, shares, vocab=vocab, open_rows=opened.open_rows, masses=masses)
    parts = thresholds(runtime, mixture, opened, shares)
    _launch(runtime, weigh_above, jobs, weighed, parts, temperatures=opened.draw_temperatures)
    own = {"routes": by_row["routes"], "open_slots": opened.open_slots, "draw_temperatures": opened.draw_temperatures}
    runtime.launch_rows(check_draws, rows, source, keys, parts, own)


def _launch(runtime: Runtime, kernel: Kernel, jobs: int, /, *groups: Any, **named: Any) -> None:
    """Launch a kernel whose jobs are parts of a matrix. A job holds about as many sums as a block has logits."""
    sizes = {
        "WORDS": max(runtime.block_tiles // 8, 1),
        "CHANNELS": min(max(runtime.block_tiles, 16), 64) if runtime.simt else 32,  # The bound needs 16 to 64.
        "LOOPS": needs_job_loop(runtime, jobs),
    }
    own = {name: size for name, size in sizes.items() if name in kernel.constants}
    runtime.launch(kernel, jobs, *groups, warps=runtime.block_warps, **named, **own)


def _settings(call: SampleCall, dummy: Tensor) -> Settings:
    state = call.state
    return Settings(
        slots=index(call.slots),
        num_slots=state.temperature.shape[0],
        temperature=state.temperature,
        cut_temperature=call.cut_temperature,
        top_k=optional_index(state.top_k, dummy),
        top_p=state.temperature if state.top_p is None else state.top_p,
        has_top_p=int(state.top_p is not None),
        min_p=state.temperature if state.min_p is None else state.min_p,
        has_min_p=int(state.min_p is not None),
        top_p_over=optional_index(call.argument("top_p_over", "top_p_over"), dummy),
    )
