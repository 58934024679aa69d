"""Every shape of row under every kind of cut, for each op that reads logits."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch

from portable_sampling import SlotState
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, clean, pack_bits

from ...harness.case import case
from ...harness.context import CaseContext
from ...harness.dimensions import layouts_of
from ...harness.points import check_what_it_takes, without
from ...harness.standard import arguments_of
from ...inputs.batches import Batch, Shape
from ...inputs.row_shapes import ROW_SHAPES

_NO_CUT = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
#: Each takes another route through most kernels.
_SETTINGS = (
    _NO_CUT | {"top_p": 0.9},
    _NO_CUT | {"top_k": 40, "temperature": 4.0},
    _NO_CUT | {"min_p": 0.05, "temperature": 1.3},
    _NO_CUT | {"top_k": 300, "top_p": 0.8, "min_p": 0.001, "temperature": 0.7},
    _NO_CUT,
    _NO_CUT | {"temperature": 0.0},
)
#: The rules of `sample` that weigh the whole row.
_RULES: dict[str, dict[str, tuple[float, ...]]] = {
    "top_n_sigma": {"top_n_sigma": (0.0, 0.0, 1.5)},
    "typical_p": {"typical_p": (1.0, 0.3, 0.8)},
    "xtc": {"xtc_probability": (0.0, 1.0), "xtc_threshold": (0.02, 0.1)},
}
_ALL = tuple(ROW_SHAPES)


def _call(op: str, batch: Batch, rows_each: int) -> Arguments:
    """Request i has slot i. The settings shift by one in each round of the shapes, so that every pair can meet."""
    given, shape, slots = arguments_of(op, batch), batch.shape, torch.arange(batch.num_slots)
    settings = _settings_of(op)
    turns = slots // len(shape.row_shapes) + slots % len(shape.row_shapes)
    tables = {name: torch.tensor([each[name] for each in settings])[turns % len(settings)] for name in settings[0]}
    if "slots" in given:
        given["slots"] = torch.arange(shape.rows) // rows_each
    if "state" in given:
        bare = {name: given[name] for name in ("logits", "slots", "positions")}
        return bare | {"state": SlotState(seeds=batch.seeds, **tables, stages=None)}
    return given | {name: table for name, table in tables.items() if name in given}


def _settings_of(op: str) -> list[Arguments]:
    """The settings that differ for this op."""
    own = (tuple((name, value) for name, value in each.items() if name in layouts_of(op)) for each in _SETTINGS)
    return [dict(each) for each in dict.fromkeys(own)]


def _calls(context: CaseContext, batch: Batch, rows_each: int) -> Iterator[Arguments]:
    yield (given := _call(context.op, batch, rows_each))
    if context.is_slow and context.settings.quick:
        return
    if "mask" in OPS[context.op].kinds:  # The same bans, as a grammar's mask over whole rows.
        whole = Batch(dataclasses.replace(batch.shape, row_shapes=()), "unmasked").logits
        yield without(context.op, given, ["rows"]) | {"logits": whole, "mask": pack_bits(clean(batch.logits) > BANNED)}
    if "state" in given:
        rules = {rule: {name: batch.by_slot(name, each) for name, each in own.items()} for rule, own in _RULES.items()}
        yield given | {"state": dataclasses.replace(given["state"], stages=rules)}


def _check(dtype: torch.dtype, vocab: int, if_slow: tuple[str, ...], context: CaseContext) -> None:
    op = context.op
    if context.is_slow and not if_slow:
        raise context.too_slow("these rows")
    shapes = if_slow if context.is_slow else _ALL
    rows_each = 2 if "drafts" in OPS[op].kinds and "drafts" not in OPS[op].defaults else 1
    turns = 1 if context.is_slow or vocab > 100_000 else len(_settings_of(op))
    shape = Shape(
        vocab=context.scaled(vocab, 4400),
        rows=len(shapes) * turns * rows_each,
        dtype=dtype,
        styles=("peaked", "broad"),
        row_shapes=shapes,
        drafts=1,
        runs=(rows_each,),
        padding=False,
    )
    for given in _calls(context, Batch(shape, f"{op} row shapes {dtype} {vocab}"), rows_each):
        check_what_it_takes(context, partial(without, op, given))


for _op in (name for name, op in OPS.items() if "logits" in op.kinds and op.outcome is None):
    _weighs_rows = "temperature" in layouts_of(_op) or not OPS[_op].writes
    # A simulator gets each shape once, and the first four at its quick level.
    case(_op, "differential", "row-shapes-bfloat16", quick=_weighs_rows)(
        partial(_check, torch.bfloat16, 8976, _ALL[:4])
    )
    case(_op, "differential", "row-shapes-float32")(partial(_check, torch.float32, 4401, _ALL[4:] * _weighs_rows))
    case(_op, "differential", "row-shapes-float16")(partial(_check, torch.float16, 17_600, ()))
    case(_op, "differential", "row-shapes-v151936")(partial(_check, torch.bfloat16, 151_936, ()))
