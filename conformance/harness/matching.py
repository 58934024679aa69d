"""What counts as the reference's result. An op must match exactly, unless `allow` has given it rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import named_tensors
from portable_sampling.ops.rows import LARGEST, clean

from ..inputs.exact import bits
from .axes import size_of
from .inputs_of_a_row import culprit_of, inputs_of, show
from .op_names import known_ops
from .outcomes import Failure


@dataclass(frozen=True)
class Tolerance:
    absolute: float
    relative: float
    reason: str

    def misses(self, got: Tensor, wanted: Tensor) -> Tensor:
        return ~torch.isclose(got.double(), wanted.double(), rtol=self.relative, atol=self.absolute)


LOGPROBS = Tolerance(5e-5, 1e-5, "a float32 sum of up to 2^20 exponentials, and a fast logarithm")
#: What a message calls an element of a bitset.
KEPT_BIT = "the bit of token "


@dataclass(frozen=True)
class Got:
    """What a call returned, and its arguments afterwards, on the CPU."""

    result: Any
    arguments: Arguments


@dataclass
class Tally:
    compared: int = 0
    excused: int = 0


@dataclass(frozen=True)
class Comparison:
    """One call: its arguments, and what the backend and the reference made of them."""

    op: str
    given: Arguments
    got: Got
    wanted: Got
    tally: Tally
    #: The backend has a random stream of its own, so a random draw only has to be possible.
    own_stream: bool = False

    def fail_on(self, name: str, wrong: Tensor, got: Tensor, wanted: Tensor, remark: str = "") -> None:
        """Raise a `Failure` that describes the first element of `wrong`, if it has any, and that row's inputs."""
        if not wrong.any():
            return
        index = tuple(wrong.nonzero()[0].tolist())
        is_argument = isinstance(self.given.get(name), Tensor)
        culprit = culprit_of(self.op, self.given, name if is_argument else "result", index)
        tokens = []
        if name in ("logits", "counts", KEPT_BIT):
            tokens = [index[1]]
        elif "logits" in self.given and got.dtype == torch.int64:
            tokens = [int(got[index]), int(wanted[index])]
        elif "token_ids" in self.given and got.shape == self.given["token_ids"].shape:
            tokens = [int(self.given["token_ids"][index])]
        details = [
            f"{int(wrong.sum())} of {wrong.numel()} differ",
            *([f"it was {show(self.given[name][index])}"] if is_argument else []),
            *([remark] if remark else []),
        ]
        difference = f"{name}{list(index)} is {show(got[index])}, but the reference has {show(wanted[index])}"
        inputs = inputs_of(self.op, self.given, culprit, tokens)
        failure = Failure(f"{difference} ({'; '.join(details)})").add_inputs(inputs)
        failure.request = culprit.request
        raise failure


#: Raises a `Failure` unless the backend's outputs are allowed. Their shapes and dtypes are right already.
Matcher = Callable[[Comparison], None]
#: From a call's arguments, a bool for each row of the logits.
RowTest = Callable[[Arguments], Tensor]


@dataclass(frozen=True)
class Rules:
    tolerance: Tolerance | dict[torch.dtype, Tolerance] | None = None
    left_alone: RowTest | None = None
    matcher: Matcher | None = None

    def tolerance_for(self, dtype: torch.dtype) -> Tolerance | None:
        if self.tolerance is None or not dtype.is_floating_point:
            return None
        return self.tolerance[dtype] if isinstance(self.tolerance, dict) else self.tolerance


_RULES: dict[str, Rules] = {}


def allow(
    op: str,
    *,
    tolerance: Tolerance | dict[torch.dtype, Tolerance] | None = None,
    left_alone: RowTest | None = None,
    matcher: Matcher | None = None,
) -> None:
    """Say how an op's outputs are compared. Call it once for an op, from any module of the `cases` package.

    `tolerance` is for its floating-point outputs: one, or one for each dtype. `left_alone` gives the rows, besides
    padding, whose logits must keep their bits. `matcher` replaces the comparison element by element; `matchers.py` has
    some.
    """
    known_ops([op])
    if op in _RULES:
        raise ValueError(f"{op} has its rules for matching already")
    _RULES[op] = Rules(tolerance, left_alone, matcher)


def rules_of(op: str) -> Rules:
    """The cases' modules state the rules, so call `cases.all_cases` first."""
    known_ops([op])
    if not _RULES:
        raise RuntimeError("no op has rules for matching yet: call all_cases() first")
    return _RULES.get(op, Rules())


def for_each_row(given: Arguments, table: str) -> Tensor:
    """Each row's entry in a table of slots. Padding gets some slot's entry."""
    entries: Tensor = given[table]
    return entries[given["slots"].long().clamp(0, len(entries) - 1)]


def outputs(op: str, got: Got) -> dict[str, Tensor]:
    """Every tensor that a call returned or wrote, by name."""
    tensors = dict(named_tensors(got.result, "result"))
    for name in OPS[op].writes:
        tensors.update(named_tensors(got.arguments.get(name), name))
    return tensors


def assert_matches(comparison: Comparison) -> None:
    """Raise a `Failure` at the first element that the reference does not allow."""
    got = outputs(comparison.op, comparison.got)
    wanted = outputs(comparison.op, comparison.wanted)
    if got.keys() != wanted.keys():
        raise Failure(f"it gave {', '.join(got) or 'no tensors'}, but the op gives {', '.join(wanted)}")
    for name in wanted:
        if got[name].shape != wanted[name].shape:
            raise Failure(f"{name} has shape {list(got[name].shape)}, but must have {list(wanted[name].shape)}")
        if got[name].dtype != wanted[name].dtype:
            raise Failure(f"{name} has dtype {got[name].dtype}, but must have {wanted[name].dtype}")
    if "logits" in wanted:
        if torch.equal(bits(got["logits"]), bits(wanted["logits"])):  # The usual end, and much the quickest.
            return
        _assert_rows_left_alone(comparison, got["logits"], wanted["logits"])

    if matcher := rules_of(comparison.op).matcher:
        matcher(comparison)
        return
    for name in wanted:
        if name == "logits":
            _match_logits(comparison, got[name], wanted[name])
        else:
            _match_values(comparison, name, got[name], wanted[name])


def _match_values(comparison: Comparison, name: str, got: Tensor, wanted: Tensor) -> None:
    tolerance = rules_of(comparison.op).tolerance_for(wanted.dtype)
    if tolerance is None:
        wrong = (got != wanted) & (bits(got) != bits(wanted))  # Zeros of either sign match, and so do equal NaNs.
        comparison.fail_on(name, wrong, got, wanted)
        return
    # Beside a logit of +inf, a log-probability is at the edge of float32, and may round either way.
    wrong = tolerance.misses(got.clamp(min=-LARGEST), wanted.clamp(min=-LARGEST))
    comparison.fail_on(name, wrong, got, wanted, f"tolerance {tolerance.absolute:g} + {tolerance.relative:g} |x|")


def _match_logits(comparison: Comparison, got: Tensor, wanted: Tensor) -> None:
    wrong = clean(got) != clean(wanted)
    if tolerance := rules_of(comparison.op).tolerance_for(got.dtype):
        wrong &= tolerance.misses(clean(got), clean(wanted))
    comparison.fail_on("logits", wrong, got, wanted)


def _assert_rows_left_alone(comparison: Comparison, got: Tensor, wanted: Tensor) -> None:
    """The rows that the op's contract leaves alone keep even their NaNs."""
    op, given = comparison.op, comparison.given
    idle = torch.zeros(len(got), dtype=torch.bool)
    if "slots" in given:
        idle |= (given["slots"] < 0) | (given["slots"] >= size_of(op, given, "R"))
    left_alone = rules_of(op).left_alone
    if left_alone is not None and not idle.all():  # With only padding, the tables may be empty.
        idle |= left_alone(given)
    changed = bits(got) != bits(wanted)
    comparison.fail_on("logits", changed & idle[:, None], got, wanted, "this row must be left alone")
