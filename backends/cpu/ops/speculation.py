"""Verifying draft tokens. The rows after a request's first refusal are never read."""

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.stream import DRAW_STREAM
from portable_sampling.ops.tensors import MAX_VOCAB

from ..native.entry import Jobs
from ..native.kernels import LaunchSpec, kernel
from ..native.separate import Separate
from ..native.views import DraftLogits, Floats, IndexMatrix, Indices, IntMatrix, Ints, Logits, LongMatrix, Longs
from ..rows.marked_draw import take_mark
from ..rows.mass import summarize_and_weigh
from ..rows.rejection import begin_block, new_block, verify
from ..rows.requests import NONE, pad_run, rows_of, run_of, slot_of
from ..rows.row import begin, new_row, scratch_words, set_up
from ..rows.values import BANNED, is_greedy
from .blocks import judge_processed_block
from .launch_specs import for_marks
from .sampling import draw_uncut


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


def _rejection_spec(given: Arguments) -> LaunchSpec:
    vocab_size, draft_logits = given["logits"].shape[1], given["draft_logits"]
    scratch = scratch_words(vocab_size) + (0 if draft_logits is None else scratch_words(draft_logits.shape[2]))
    needs: tuple[Separate, ...] = () if draft_logits is None else (summarize_and_weigh, verify)
    needs += (judge_processed_block,) * (draft_logits is not None and given["block"]) + for_marks(given)
    return LaunchSpec(
        results=_runs(given), scratch=scratch, jobs=given["drafts"].shape[0], work=vocab_size, needs=needs
    )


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
    block: bool,
    marks: IntMatrix,
    tokens: LongMatrix,
    counts: Ints,
    scratch: Ints,
) -> None:
    target, drafter, judged = new_row(), new_row(), new_block()
    judged.is_on, judged.columns = block and draft_logits.given, draft_columns
    scratch = set_up(target, scratch, logits.width)
    if draft_logits.given:
        set_up(drafter, scratch, draft_logits.width)
    for request in jobs:
        start, num_rows = rows_of(row_starts, request, len(logits))
        run, count = run_of(drafts[request], logits.width)[: num_rows - 1], 0
        begin_block(judged)
        if judged.is_on:
            judge_processed_block(
                judged, target, drafter, logits, slots, temperature, seeds, positions, draft_logits, start, run, scaled
            )
        for step in range(min(num_rows, len(run) + 1)):
            at = start + step
            slot = slot_of(slots, at, len(temperature))
            if slot == NONE:
                break
            draft, seed = run[step] if step < len(run) else NONE, seeds[slot]
            take_mark(target, marks, at)
            if step < judged.accepted:
                token, accepted = draft, True
            elif draft != NONE and draft_logits.given and not is_greedy(temperature[slot]):
                begin(target, logits[at], 1.0 if scaled else temperature[slot])
                begin(drafter, draft_logits[slot][step], temperature[slot])
                summarize_and_weigh(target, target.temperature)
                if not target.best > BANNED:
                    break
                summarize_and_weigh(drafter, drafter.temperature)
                token = verify(judged, step, target, drafter, draft, seed, positions[at])
                token, accepted = max(token, ~token), token >= 0
            else:
                token = draw_uncut(target, logits[at], temperature[slot], scaled, seed, positions[at], DRAW_STREAM)
                accepted = token == draft
            if token == NONE:
                break
            tokens[request][step], count = token, step + 1
            if not accepted:
                break
        counts[request] = pad_run(tokens[request], count)
