"""Turning a request's lists and rules into two tables for each of its rows: a bitset of bans, and its patches.

The work has up to four steps, and each reads what the one before it wrote.

1. Mark: write the bitset of bans, and mark the tokens that get a patch.
2. Rank: count the marks.
3. Tally: add up what the rules say of each marked token. A call without rules skips this.
4. Patch: work out the marked tokens' logits.

If a kernel can read back its own stores, one launch takes every step. Otherwise each step is a launch.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling import SlotState
from portable_sampling.ops.state import BAD_WORD_FIELDS, HISTORY_FIELDS
from portable_sampling.ops.tensors import MAX_ROWS, words_for

from ..common.blocks import needs_job_loop, own_jobs
from ..common.drafts import Earlier, earlier_drafts
from ..common.launch import Runtime, index, kernel, optional_index, optional_matrix
from ..common.scalars import MAX_INT, clamp, list_length, read_below, row_of
from ..common.soft_cap import read_soft_cap
from ..common.text import text_end, window_begin
from ..ops.bad_words import WordTables, completed_words
from ..ops.masks import mask_of
from ..ops.min_tokens import LANES as WORD_LANES
from ..ops.min_tokens import stops_to_ban
from .bitsets import WORDS, clear, with_bans
from .edits import IS_MERGED, NUM_PATCHES, RECORD, EditTables
from .patches import index_width, rank_marks, width_of
from .patching import patch_biased, patch_tallied, planes_of, walk_lists
from .penalties import is_neutral
from .row_masks import permitted_words, scatter_permitted
from .rules import dry_span, ngram_span, repeated_tokens
from .summary import SlotRows

#: The arguments of some ops by name: the fields of a `SlotState`, and those of each rule by the rule's name.
Given = Mapping[str, Any]

_EVERY_STEP, _MARK, _RANK, _TALLY, _PATCH = map(constexpr, range(5))
_WINDOW, _DRY, _NGRAM = _RULES = "penalty_window", "dry", "no_repeat_ngram"
_FLOAT_TABLES = (
    *("repetition", "frequency", "presence", "window_repetition", "window_frequency", "window_presence"),
    *("dry_multiplier", "dry_base"),
)
_INT_TABLES = (
    *("num_allowed", "min_lengths", "num_stop_ids", "num_bias", "prompt_lengths", "lengths", "penalty_last_n"),
    *("dry_allowed_length", "dry_last_n", "ngram_size", "ngram_window"),
)


def _soft_cap_of(state: SlotState) -> Tensor | None:
    return (state.stages or {}).get("soft_cap", {}).get("soft_cap")


def with_soft_cap(runtime: Runtime, state: SlotState) -> Runtime:
    """The runtime for a call with this state. Pass it to `edit_tables`, and use it for every launch that follows."""
    return runtime if _soft_cap_of(state) is None else dataclasses.replace(runtime, capped=True)


def edit_tables(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    mask: Tensor | None,
    mask_rows: Tensor | None,
    drafts: Tensor | None,
    row_starts: Tensor | None,
    parents: Tensor | None,
) -> EditTables | None:
    """The edits of a call of `sample`, or None if it has none. A cap, a mask and penalties take no launch."""
    rules = {name: own for name, own in (state.stages or {}).items() if name in _RULES}
    given: Given = {**state.tensors(), **rules, "positions": positions, "mask": mask, "mask_rows": mask_rows}
    merging = mask_rows is not None or not given.keys().isdisjoint(("allowed_ids", "stop_ids", "bad_word_ids", _NGRAM))
    if mask is None and not merging and not runtime.capped and given.keys().isdisjoint(("seen", "bias_ids", *rules)):
        return None

    tables = EditTables.none(runtime.empty(torch.float32, 1), runtime.empty(torch.int32, 1))
    if runtime.capped and (soft_cap := _soft_cap_of(state)) is not None:
        tables = tables._replace(soft_cap=soft_cap)
    if not given.keys().isdisjoint(("seen", "bad_word_ids", *rules)):
        earlier = earlier_drafts(runtime, logits, drafts, row_starts, parents, tables.earlier)
        tables = tables._replace(**earlier._asdict())
    if state.seen is not None and state.counts is not None:
        penalties = {name: given[name] for name in ("repetition", "frequency", "presence", "seen", "counts")}
        strides: Given = {"seen_stride": state.seen.stride(0), "counts_stride": state.counts.stride(0)}
        tables = tables._replace(**penalties, **strides, penalizing=1)
    if merging:
        mask = runtime.empty(torch.int32, logits.shape[0], words_for(logits.shape[1]))
    if mask is not None:
        tables = tables._replace(mask=mask, mask_stride=mask.stride(0), mask_words=mask.shape[1], merged=int(merging))
    return _filled(runtime, SlotRows.of(logits, slots, state.temperature), given, tables, in_place=False)


def patch_in_place(runtime: Runtime, rows: SlotRows, given: Given, earlier: Earlier) -> None:
    """Apply the penalty window or DRY to the logits themselves."""
    tables = EditTables.none(runtime.empty(torch.float32, 1), runtime.empty(torch.int32, 1))
    _filled(runtime, rows, given, tables._replace(**earlier._asdict()), in_place=True)


def limit(size: int | None) -> int:
    """A rule's `reach` or `longest` as a kernel argument. None, 0 or less is no limit."""
    return MAX_INT.value if size is None or size <= 0 else min(size, MAX_INT.value)


def text_lanes(runtime: Runtime) -> int:
    """How many positions of a text are read at once. More would spill on DG2, and slow Ascend's gathers."""
    return 1024 if runtime.reads_own_stores else 256


def _filled(runtime: Runtime, rows: SlotRows, given: Given, tables: EditTables, in_place: bool) -> EditTables:
    """Allocate each row's record with room for its patches, and launch the steps that the call needs."""
    num_rows, vocab = rows.logits.pointer.shape
    text = given["history"].shape[1] + tables.max_drafts if "history" in given else 0
    reaches = {rule: min(limit(given[rule].get("reach")), text) if rule in given else 0 for rule in _RULES}
    lists = given["bias_ids"].shape[1] if "bias_ids" in given else 0, reaches[_WINDOW], reaches[_DRY]
    has_rules, most_patches = any(reaches.values()), min(sum(lists), vocab)

    stride = RECORD.value
    if most_patches:
        planes = 1 + has_rules * sum(size > 0 for size in lists)
        stride += 2 * index_width(vocab) + -(-most_patches * planes // 16) * 16
    records = runtime.empty(torch.int32, num_rows, stride)
    tables = tables._replace(records=records, record_stride=stride, patching=int(most_patches > 0))
    if not (tables.merged or most_patches):
        return tables

    steps = [_EVERY_STEP] if runtime.reads_own_stores else [_MARK]
    if most_patches and not runtime.reads_own_stores:
        steps += [_RANK, _TALLY, _PATCH] if has_rules else [_RANK, _PATCH]
    arguments = _arguments(given, reaches, tables, runtime.empty(torch.int32, 1)) | {"in_place": int(in_place)}
    for step in steps:
        parts = -(-index_width(vocab) // WORDS.value) if step is _MARK else 1
        runtime.launch(
            _fill_tables,
            num_rows * parts,
            rows,
            arguments,
            parts=parts,
            warps=runtime.row_warps,
            STEP=step.value,
            RULES=has_rules,
            CAPPED=runtime.capped and most_patches > 0 and step is steps[-1],  # Only the last step computes patches.
            TEXT_LANES=text_lanes(runtime),
            LOOPS=needs_job_loop(runtime, MAX_ROWS * parts),
        )
    return tables


def _arguments(given: Given, reaches: Mapping[str, int], tables: EditTables, words: Tensor) -> dict[str, Any]:
    """The arguments of `_fill_tables`. An absent list has width 0, and an absent rule has a reach of 0."""
    flat = {**given, **{name: table for rule in _RULES for name, table in given.get(rule, {}).items()}}
    floats = flat.get("repetition", tables.repetition)
    bad_words = WordTables.none(words)
    if "bad_word_ids" in given:
        bad_words = WordTables.of(**{name: given[name] for name in (*BAD_WORD_FIELDS, *HISTORY_FIELDS)})
    history, grammar, biases = given.get("history"), given.get("mask"), given.get("bias_values", floats)
    breakers = flat.get("dry_breakers", words)
    return {
        **{name: value for name, value in tables._asdict().items() if name not in ("mask_stride", "mask_words")},
        **bad_words._asdict(),
        **{name: flat.get(name, floats) for name in _FLOAT_TABLES},
        **{name: flat.get(name, words) for name in _INT_TABLES},
        **{name: optional_matrix(given.get(name), words) for name in ("allowed_ids", "stop_ids", "bias_ids")},
        "history": optional_matrix(history if history is not None and history.shape[1] else None, words),
        "grammar": optional_matrix(grammar, words),
        "num_masks": 0 if grammar is None else grammar.shape[0],
        "mask_rows": optional_index(given.get("mask_rows"), words),
        "positions": index(given.get("positions", words)),
        "bias_values": biases,
        "bias_values_stride": biases.stride(0),
        "dry_breakers": breakers,
        "breakers_stride": breakers.stride(0),
        "window_reach": reaches[_WINDOW],
        "dry_reach": reaches[_DRY],
        "ngram_reach": reaches[_NGRAM],
        "dry_longest": limit(given.get(_DRY, {}).get("longest")),
        "ngram_longest": limit(given.get(_NGRAM, {}).get("longest")),
    }


@kernel("records", "record_stride")
def _fill_tables(
    jobs: tensor,
    parts: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    merged: tensor,
    patching: tensor,
    in_place: tensor,
    grammar: tensor,
    grammar_stride: tensor,
    grammar_words: tensor,
    num_masks: tensor,
    mask_rows: tensor,
    mask_row_step: tensor,
    allowed_ids: tensor,
    allowed_stride: tensor,
    allowed_capacity: tensor,
    num_allowed: tensor,
    bias_ids: tensor,
    bias_ids_stride: tensor,
    bias_capacity: tensor,
    bias_values: tensor,
    bias_values_stride: tensor,
    num_bias: tensor,
    positions: tensor,
    position_step: tensor,
    min_lengths: tensor,
    stop_ids: tensor,
    stop_stride: tensor,
    stop_capacity: tensor,
    num_stop_ids: tensor,
    word_ids: tensor,
    word_ids_stride: tensor,
    word_ids_capacity: tensor,
    offsets: tensor,
    offsets_stride: tensor,
    max_words: tensor,
    num_words: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
    earlier: tensor,
    max_drafts: tensor,
    soft_cap: tensor,
    penalizing: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    window_repetition: tensor,
    window_frequency: tensor,
    window_presence: tensor,
    penalty_last_n: tensor,
    window_reach: tensor,
    dry_multiplier: tensor,
    dry_base: tensor,
    dry_allowed_length: tensor,
    dry_last_n: tensor,
    dry_breakers: tensor,
    breakers_stride: tensor,
    dry_reach: tensor,
    dry_longest: tensor,
    ngram_size: tensor,
    ngram_window: tensor,
    ngram_reach: tensor,
    ngram_longest: tensor,
    STEP: constexpr,
    RULES: constexpr,
    TEXT_LANES: constexpr,
    LOOPS: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    DIV_RN: constexpr,
) -> None:
    """The step _MARK has `parts` jobs for each row, and each writes WORDS words of the two bitsets."""
    SCATTER: constexpr = STEP == _EVERY_STEP
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), jobs_end, jobs_step):
        row, first_word = job, 0
        if STEP == _MARK:
            row = job // parts
            first_word = (job - row * parts) * WORDS
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            source, record, width = row_of(logits, stride, row), row_of(records, record_stride, row), width_of(vocab)
            ids, biases = row_of(bias_ids, bias_ids_stride, slot), row_of(bias_values, bias_values_stride, slot)
            past, drafts = row_of(history, history_stride, slot), earlier + row * max_drafts
            bias_count, word = list_length(num_bias, slot, bias_capacity), first_word + tl.arange(0, WORDS)
            length, end = 0, 0
            if RULES:
                length = clamp(tl.load(lengths + slot), max_len)
                end = text_end(length, drafts, max_drafts)

            if (SCATTER or STEP == _MARK) and merged != 0:
                found, found_words = mask_of(row, num_masks, grammar_words, mask_rows, mask_row_step)
                allowed_count = list_length(num_allowed, slot, allowed_capacity)
                stop_count = stops_to_ban(row, slot, positions, position_step, min_lengths, num_stop_ids, stop_capacity)
                word_count, ngram_begin, needed = list_length(num_words, slot, max_words), end, 0
                if RULES and ngram_reach > 0:
                    size, last_n = tl.load(ngram_size + slot), tl.load(ngram_window + slot)
                    ngram_begin, needed = ngram_span(end, size, last_n, ngram_reach, ngram_longest)
                is_merged = (found >= 0) | (allowed_count + stop_count + word_count > 0) | (ngram_begin < end)
                if first_word == 0:
                    tl.store(record + IS_MERGED, is_merged.to(tl.int32))
                if is_merged:
                    bitset = row_of(mask, (vocab + 31) // 32, row)
                    own_grammar = row_of(grammar, grammar_stride, tl.maximum(found, 0))
                    own_words = tl.where(found >= 0, found_words, -1)
                    allowed, stops = row_of(allowed_ids, allowed_stride, slot), row_of(stop_ids, stop_stride, slot)
                    if SCATTER:
                        scatter_permitted(
                            bitset, source, vocab, own_grammar, own_words, allowed, allowed_count, stops, stop_count,
                            ids, biases, bias_count, GROUP, SIMT,
                        )  # fmt: skip
                    else:
                        bits = permitted_words(
                            first_word, source, vocab, own_grammar, own_words, allowed, allowed_count,
                            stops, stop_count, ids, biases, bias_count, SIMT,
                        )  # fmt: skip
                    bans = tl.zeros((WORDS,), tl.int32)
                    for first in range(0, word_count, WORD_LANES):
                        completed = completed_words(
                            first, word_count, row_of(word_ids, word_ids_stride, slot), word_ids_capacity,
                            row_of(offsets, offsets_stride, slot), past, tl.load(prompt_lengths + slot),
                            clamp(tl.load(lengths + slot), max_len), drafts, max_drafts, SCATTER,
                        )  # fmt: skip
                        bans = with_bans(bans, bitset, first_word, completed, vocab, SCATTER)
                    if RULES:
                        best_token, best = 0, 0
                        for done in range(0, end - ngram_begin, TEXT_LANES):
                            banned, _repeats, _found, best_token, best = repeated_tokens(
                                past, length, drafts, ngram_begin, end, end - done, needed, needed, best_token, best,
                                0, TEXT_LANES, SIMT,
                            )  # fmt: skip
                            bans = with_bans(bans, bitset, first_word, banned, vocab, SCATTER)
                    if not SCATTER:
                        tl.store(bitset + word, bits & ~bans, mask=word < (vocab + 31) // 32)

            if patching != 0:
                breakers = row_of(dry_breakers, breakers_stride, slot)
                window_start, output_start, window_r, window_f, window_p = end, 0, 1.0, 0.0, 0.0
                dry_start, dry_least, dry_most, multiplier, base = end, 0, 0, 0.0, 1.0
                if RULES and window_reach > 0:
                    window_r, window_f = tl.load(window_repetition + slot), tl.load(window_frequency + slot)
                    window_p = tl.load(window_presence + slot)
                    if is_neutral(window_r, window_f, window_p) == 0:
                        window_start = window_begin(end, tl.load(penalty_last_n + slot), window_reach)
                        output_start = clamp(tl.load(prompt_lengths + slot), length)
                if RULES and dry_reach > 0:
                    multiplier, base = tl.load(dry_multiplier + slot), tl.load(dry_base + slot)
                    if (multiplier > 0) & (base >= 1):
                        dry_least = tl.maximum(tl.load(dry_allowed_length + slot), 0)
                        dry_start, dry_most = dry_span(
                            past, length, drafts, end, vocab, base, dry_least, tl.load(dry_last_n + slot), breakers,
                            dry_reach, dry_longest, SIMT,
                        )  # fmt: skip

                total = 0
                if (bias_count > 0) | (tl.minimum(window_start, dry_start) < end):
                    if SCATTER:
                        clear(record + RECORD, width)
                        tl.debug_barrier()
                    if SCATTER or STEP == _MARK:
                        marks = walk_lists(
                            tl.zeros((WORDS,), tl.int32), first_word, record, 0, vocab, ids, biases, bias_count,
                            past, length, drafts, end, output_start, window_start, dry_start, dry_least, dry_most,
                            False, SCATTER, RULES, TEXT_LANES, SIMT,
                        )  # fmt: skip
                        if SCATTER:
                            tl.debug_barrier()
                        else:
                            tl.store(record + RECORD + word, marks, mask=word < width)

                    if SCATTER or STEP == _RANK:
                        total = rank_marks(record + RECORD, width, (8 if SCATTER else 2) * WORDS, SIMT)
                        if RULES:
                            _, _, _, planes_end = planes_of(total, bias_count, end - window_start, end - dry_start)
                            clear(record + RECORD + 2 * width, planes_end)
                        if SCATTER:
                            tl.debug_barrier()
                    elif STEP != _MARK:
                        total = tl.load(record + NUM_PATCHES)

                    if (RULES and (SCATTER or STEP == _TALLY)) and total > 0:
                        _no_marks = walk_lists(
                            0, 0, record, total, vocab, ids, biases, bias_count,
                            past, length, drafts, end, output_start, window_start, dry_start, dry_least, dry_most,
                            True, SCATTER, RULES, TEXT_LANES, SIMT,
                        )  # fmt: skip
                        if SCATTER:
                            tl.debug_barrier()

                    if SCATTER or STEP == _PATCH:
                        own_seen, own_counts = row_of(seen, seen_stride, slot), row_of(counts, counts_stride, slot)
                        cap, r, f, p = 0.0, 1.0, 0.0, 0.0
                        if CAPPED:
                            cap = read_soft_cap(soft_cap, slot)
                        if penalizing != 0:
                            r, f, p = tl.load(repetition + slot), tl.load(frequency + slot), tl.load(presence + slot)
                        if RULES:
                            patch_tallied(
                                record, total, source, vocab, bias_count, own_seen, own_counts, r, f, p,
                                drafts, max_drafts, end - window_start, window_r, window_f, window_p,
                                end - dry_start, multiplier, base, breakers, in_place, cap, SIMT, CAPPED, DIV_RN,
                            )  # fmt: skip
                        else:
                            patch_biased(
                                record, source, vocab, ids, biases, bias_count, own_seen, own_counts, r, f, p,
                                drafts, max_drafts, cap, SIMT, CAPPED, DIV_RN,
                            )  # fmt: skip
                if SCATTER or STEP == _RANK:
                    tl.store(record + NUM_PATCHES, total)
