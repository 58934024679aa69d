"""Crowded calls with every option on: in many rows, with high ids, late in a long history, and after long lists."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.tensors import MAX_VOCAB

from ...harness.case import case
from ...harness.context import CaseContext
from ...harness.dimensions import OFF, dimensions_of, layouts_of
from ...harness.points import call_from, check_what_it_takes, values_at
from ...inputs.batches import Batch, Shape

Change = Callable[[CaseContext, Arguments], Arguments]

_SMALL_VOCAB, _WIDE_VOCAB = 208, 140_000
_LEVELS = ("slight", "strong", "short", "large")
_LATE = 140_000
#: No batch's list has this id, nor any from here to half the wide vocabulary.
_FILLER = 130
_POSITIONS = ("positions", "lengths", "max_lengths", "min_lengths")
_COUNTS = {"bias_ids": "num_bias", "allowed_ids": "num_allowed", "stop_ids": "num_stop_ids"}


def _plus(table: Tensor, amount: int) -> Tensor:
    """What is off stays off."""
    return torch.where(table > 0, table + amount, table)


def _late(context: CaseContext, values: Arguments) -> Arguments:
    """The prompts are longer by a filler. In half of the slots an open thinking block began before it."""
    changed = {name: _plus(values[name], _LATE) for name in _POSITIONS if name in values}
    if "prompt_lengths" in values:
        changed["prompt_lengths"] = values["prompt_lengths"] + _LATE
    if "history" in values:
        changed["history"] = pad(values["history"], (_LATE, 0), value=_FILLER)
    if (opened := values.get("thinking_opened")) is not None:
        is_old = torch.arange(len(opened)) % 2 == 0
        changed["thinking_opened"] = torch.where(is_old, opened, _plus(opened, _LATE))
        if (budgets := values.get("thinking_budgets")) is not None:
            changed["thinking_budgets"] = torch.where(is_old, _plus(budgets, _LATE), budgets)
    return values | changed


def _after_long_lists(context: CaseContext, values: Arguments) -> Arguments:
    """Each list begins with entries that change little, so that its end decides."""
    extra, changed = context.scaled(66_000, 300), {}
    for name, count in _COUNTS.items():
        if name in values:
            changed[name], changed[count] = pad(values[name], (extra, 0), value=_FILLER), _plus(values[count], extra)
    if "bias_ids" in values:
        changed["bias_ids"][:, :extra] += torch.arange(extra)
        changed["bias_values"] = pad(values["bias_values"], (extra, 0), value=-0.5)
    if "stop_sequences" in values:
        sequences = pad(values["stop_sequences"], (1, 0), value=-1)
        changed["stop_sequences"] = pad(sequences, (extra - 1, 0), value=_FILLER)
        changed["num_stop_entries"] = _plus(values["num_stop_entries"], extra)
    if "bad_word_ids" in values:  # One long word, and then empty ones.
        changed["bad_word_ids"] = pad(values["bad_word_ids"], (extra, 0), value=_FILLER)
        offsets = pad(values["bad_word_offsets"] + extra, (extra - 1, 0), value=extra)
        changed["bad_word_offsets"] = pad(offsets, (1, 0))
        changed["num_bad_words"] = _plus(values["num_bad_words"], extra)
    return values | changed


def _check(level: str, vocab: int, rows: int, change: Change | None, context: CaseContext) -> None:
    op = context.op
    on = {name: [each for each in levels if each != OFF] for name, levels in dimensions_of(op).items()}
    point = {name: level if level in levels else levels[0] for name, levels in on.items()}
    if "soft_cap" in point and level != "capped":  # It takes other kernels, which the other cases would then miss.
        point["soft_cap"] = OFF
    runs = (4, 1, 5, 2) if "row_starts" in OPS[op].kinds else (1,)
    shape = Shape(
        vocab=vocab, rows=context.scaled(rows, 5), styles=("peaked",), drafts=4, runs=runs, rare=True, crowded=True
    )
    values = values_at(op, point, Batch(shape, f"{op} every option {level} {vocab} {rows}"))
    check_what_it_takes(context, partial(call_from, op, change(context, values) if change else values))


def _in_the_largest_vocabulary(rows: int, context: CaseContext) -> None:
    if context.is_slow:
        raise context.too_slow(f"further rows of {MAX_VOCAB} tokens")
    _check("usual", MAX_VOCAB, rows, None, context)


for _op in OPS:
    _names = layouts_of(_op).keys()
    _wide_rows = 48 if "logits" in _names else 120 if "counts" in _names else 600
    _checks = {
        "in-many-rows": partial(_check, "usual", _SMALL_VOCAB, 600, None),
        "with-high-ids": partial(_check, "usual", _WIDE_VOCAB, _wide_rows, None),
    }
    for _level in _LEVELS:
        if any(_level in levels for levels in dimensions_of(_op).values()):
            _checks[_level] = partial(_check, _level, _SMALL_VOCAB, 120, None)
    _checks["largest-vocabulary"] = partial(_in_the_largest_vocabulary, 5 if "logits" in _names else 12)
    if "soft_cap" in dimensions_of(_op):
        _checks["capped"] = partial(_check, "capped", _SMALL_VOCAB, 120, None)
    if _names & {"history", "min_lengths"}:
        _checks["late"] = partial(_check, "usual", _SMALL_VOCAB, 96 if "row_starts" in _names else 24, _late)
    if _names & {*_COUNTS, "bad_word_ids"}:
        _checks["after-long-lists"] = partial(_check, "usual", _WIDE_VOCAB, 36, _after_long_lists)
    for _name, _run in _checks.items():
        case(_op, "differential", f"every-option-{_name}")(_run)
