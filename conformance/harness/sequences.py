"""A call must not depend on the calls before it. These checks make many calls in a row, in the same tensors."""

import dataclasses
from collections.abc import Iterator

import torch

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import named_tensors

from ..inputs.batches import Shape
from ..inputs.exact import bits
from .axes import axis_of, tensors_by_path
from .context import CaseContext
from .matching import Got, outputs
from .outcomes import Failure, located
from .placement import map_named
from .serving import Make

_SHAPE = Shape(vocab=1040, rows=18, dtype=torch.bfloat16, styles=("peaked", "peaked", "broad"))
#: Besides the slot tables, these can change while everything else stays.
_INDEPENDENT = ("logits", "mask", "positions", "think_start", "think_end", "excluded_ids")
#: More than a counter of 8 bits can hold.
_MANY_CALLS = 260


def _one_change_at_a_time(op: str, first: Arguments, second: Arguments) -> Iterator[tuple[str, Arguments]]:
    """A cache may notice that one tensor has changed, and miss another."""
    given, replacements = first, tensors_by_path(second)
    for changed, new in replacements.items():
        if changed in _INDEPENDENT or axis_of(op, changed) == "R":
            given = map_named(given, lambda path, old: new if path == changed else old)  # noqa: B023
            yield f"only {changed} changed", given


def _calls(make: Make, context: CaseContext) -> Iterator[tuple[str, Arguments]]:
    shape = dataclasses.replace(_SHAPE, rows=context.scaled(_SHAPE.rows, 3))
    first, second = make(shape, "first"), make(shape, "second")
    yield "nothing", first
    yield "every value changed", second
    if context.is_slow:
        yield "the batch shrank", make(dataclasses.replace(shape, rows=1), "smaller")
        return
    yield from _one_change_at_a_time(context.op, second, first)
    for how, changes in {
        "the batch shrank": {"rows": 5},
        "the batch grew": {"rows": 40},
        "the vocabulary shrank": {"vocab": 400},
        "the vocabulary grew": {"vocab": 2576},
        "the lists grew": {"listed": 11, "history": 40, "drafts": 5},
        "the dtypes changed": {"dtype": torch.float32, "index_dtype": torch.int32},
        "the options were left out": {"optional": False},
        "the rare arguments were added": {"rare": not context.lacking},
    }.items():
        yield how, make(dataclasses.replace(shape, **changes), how)  # type: ignore[arg-type]
    yield "their values changed", make(dataclasses.replace(shape, rare=not context.lacking), "rare again")
    yield "the first call came again", first


def calls_in_a_row(make: Make, context: CaseContext) -> None:
    """Each call is right whatever came before it, and its results stay as they are through all the later calls."""
    op, kept = context.op, []
    with context.reusing_tensors():
        for number, (how, given) in enumerate(_calls(make, context), start=1):
            placed = context.place(op, given)
            result = getattr(context.ops, op)(**placed.arguments)
            got = context.collect(op, placed, result)
            with located(f"in call {number} on the same tensors, after {how}, " * (number > 1)):
                context.assert_matches(op, given, got)
            kept.append((given, result, got.result))
    for number, (given, result, copy) in enumerate(kept, start=1):
        for (name, now), (_, then) in zip(named_tensors(result, "result"), named_tensors(copy, "result"), strict=True):
            if (changed := bits(now.cpu()) != bits(then)).any():
                context.note_call(op, given)
                index = changed.nonzero()[0].tolist()
                raise Failure(f"a later call overwrote {name} of call {number}").about(name, *index)


def many_calls(make: Make, context: CaseContext) -> None:
    """Scratch space may be marked with a call's number in place of being cleared, and such a number wraps."""
    if context.is_slow:
        raise context.too_slow(f"{_MANY_CALLS} calls")
    op, shape = context.op, dataclasses.replace(_SHAPE, vocab=272, rows=6)
    context.check(op, **make(shape, "once"))
    given = make(shape, "again and again")
    wanted, placed = outputs(op, context.check(op, **given)), context.place(op, given)
    before = {name: placed.arguments[name].clone() for name in OPS[op].writes if given.get(name) is not None}
    for number in range(_MANY_CALLS):
        for name, tensor in before.items():
            placed.arguments[name].copy_(tensor)
        result = getattr(context.ops, op)(**placed.arguments)
        got = outputs(op, Got(result, placed.arguments))
        if any(not torch.equal(bits(got[name].cpu()), bits(wanted[name])) for name in wanted):
            with located(f"after {number + 1} equal calls, "):  # A sum may round differently each time.
                context.assert_matches(op, given, context.collect(op, placed, result))
