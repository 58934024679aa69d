"""What counts as the reference's result, op by op. An op that is not named here must match exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import named_tensors
from portable_sampling.ops.pipeline import PIPELINE, processed
from portable_sampling.ops.rows import BANNED, GREEDY_BELOW, LARGEST, clean, request_rows, unpack_bits
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM

from ..inputs.exact import bits
from .margins import Row, may_emit
from .outcomes import Failure


@dataclass(frozen=True)
class Tolerance:
    absolute: float
    relative: float
    reason: str

    def misses(self, got: Tensor, wanted: Tensor) -> Tensor:
        return ~torch.isclose(got.double(), wanted.double(), rtol=self.relative, atol=self.absolute)


LOGPROBS = Tolerance(5e-5, 1e-5, "a float32 sum of up to 2^20 exponentials, and a fast logarithm")
TOLERANCES = {
    "token_logprobs": LOGPROBS,
    "topk_logprobs": LOGPROBS,
    "entropy": Tolerance(1e-4, 1e-5, "a float32 sum of terms of up to 14 nats"),
}
DIVISION = {
    torch.float32: Tolerance(
        1e-37, 2**-21, "a reciprocal and a product, or a fast division: 4 units in the last place"
    ),
    torch.float16: Tolerance(2**-24, 2**-10, "one unit in the last place"),
    torch.bfloat16: Tolerance(1e-37, 2**-7, "one unit in the last place"),
}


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
        if not wrong.any():
            return
        index = tuple(wrong.nonzero()[0].tolist())
        details = [f"{int(wrong.sum())} of {wrong.numel()} differ", *self._circumstances(name, index), remark]
        raise Failure(
            f"{name}{list(index)} is {show(got[index])}, but the reference has {show(wanted[index])} "
            f"({'; '.join(filter(None, details))})"
        )

    def _circumstances(self, name: str, index: tuple[int, ...]) -> list[str]:
        before = self.given.get(name)
        said = [f"it was {show(before[index])}"] if isinstance(before, Tensor) else []
        if "slots" not in self.given or "logits" not in self.given or not index:
            return said
        row = index[0]
        if self.op == "rejection_sample":
            said.append(f"drafts {self.given['drafts'][row].tolist()}")
            row = next(iter(request_rows(self.given["row_starts"], len(self.given["slots"]))[row]), -1)
        tables = vars(self.given["state"]) if "state" in self.given else self.given
        slot = int(self.given["slots"][row]) if row >= 0 else -1
        if not 0 <= slot < _num_slots(self.op, self.given):
            return [*said, f"slot {slot}, which is padding"]
        settings = (f"{name} {tables[name][slot].item():.6g}" for name in _SETTINGS if tables.get(name) is not None)
        return [*said, ", ".join((f"slot {slot}", *settings))]


_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition", "frequency", "presence")


def show(value: Tensor) -> str:
    return f"{value.item():.9g}" if value.is_floating_point() else str(value.item())


def _num_slots(op: str, given: Arguments) -> int:
    if "state" in given:
        return len(given["state"].seeds)
    by_slot = (name for name, kind in OPS[op].kinds.items() if getattr(kind, "shape", "").startswith("[R"))
    return next((len(given[name]) for name in by_slot if given.get(name) is not None), 0)


def outputs(op: str, got: Got) -> dict[str, Tensor]:
    named = {"result": got.result} | {name: got.arguments.get(name) for name in OPS[op].writes}
    return dict(pair for name, value in named.items() for pair in named_tensors(value, name))


def assert_matches(comparison: Comparison) -> None:
    """Raise a `Failure` at the first element that the reference does not allow."""
    got, wanted = outputs(comparison.op, comparison.got), outputs(comparison.op, comparison.wanted)
    if got.keys() != wanted.keys():
        raise Failure(f"it gave {', '.join(got) or 'no tensors'}, but the op gives {', '.join(wanted)}")
    for name in wanted:
        if got[name].shape != wanted[name].shape:
            raise Failure(f"{name} has shape {list(got[name].shape)}, but must have {list(wanted[name].shape)}")
        if got[name].dtype != wanted[name].dtype:
            raise Failure(f"{name} has dtype {got[name].dtype}, but must have {wanted[name].dtype}")
    if comparison.op in _MATCHERS:
        _MATCHERS[comparison.op](comparison)
        return
    for name in wanted:
        (_logits if name == "logits" else _values)(comparison, name, got[name], wanted[name])


def _values(comparison: Comparison, name: str, got: Tensor, wanted: Tensor) -> None:
    if wanted.is_floating_point() and (tolerance := TOLERANCES.get(comparison.op)):
        # Beside a logit of +inf, a log-probability is at the edge of float32, and may round either way.
        wrong = tolerance.misses(got.clamp(min=-LARGEST), wanted.clamp(min=-LARGEST))
        comparison.fail_on(name, wrong, got, wanted, f"tolerance {tolerance.absolute:g} + {tolerance.relative:g} |x|")
    else:
        comparison.fail_on(name, (got != wanted) & (bits(got) != bits(wanted)), got, wanted)


def _logits(comparison: Comparison, name: str, got: Tensor, wanted: Tensor) -> None:
    idle = _idle_rows(comparison.op, comparison.given)
    comparison.fail_on(name, (bits(got) != bits(wanted)) & idle[:, None], got, wanted, "this row must be left alone")
    wrong = clean(got) != clean(wanted)
    if comparison.op == "apply_temperature":
        wrong &= DIVISION[got.dtype].misses(clean(got), clean(wanted))
    elif comparison.op in ("apply_min_p", "apply_top_k_top_p"):
        keep = clean(got) > BANNED
        comparison.fail_on(
            name, keep & (clean(got) != clean(comparison.given[name])), got, wanted, "a cut only writes -inf"
        )
        _excuse_cuts(comparison, wrong, keep)
    comparison.fail_on(name, wrong, got, wanted)


def _idle_rows(op: str, given: Arguments) -> Tensor:
    """The rows that the op's contract leaves alone. They keep even their NaNs."""
    num_rows, vocab_size = given["logits"].shape
    if op == "bitmask" and given.get("rows") is not None:
        return ~torch.isin(torch.arange(num_rows), given["rows"])
    if op == "apply_forced_tokens":
        return torch.as_tensor((given["forced"] < 0) | (given["forced"] >= vocab_size))
    if "slots" not in given:
        return torch.zeros(num_rows, dtype=torch.bool)
    idle: Tensor = (given["slots"] < 0) | (given["slots"] >= _num_slots(op, given))
    if idle.all():
        return idle
    slots = given["slots"].long().masked_fill(idle, 0)
    if "temperature" in given:
        idle |= ~(given["temperature"][slots] >= GREEDY_BELOW)
    if op == "apply_temperature":
        idle |= given["temperature"][slots] == 1
    if op == "apply_min_tokens":
        idle |= given["positions"] >= given["min_lengths"][slots]
    return idle


def _excuse_cuts(comparison: Comparison, wrong: Tensor, keep: Tensor) -> None:
    given = comparison.given
    for row in wrong.any(dim=1).nonzero().flatten().tolist():
        settings = Row.of(given["logits"][row], int(given["slots"][row]), given)
        if settings is None or not settings.may_keep(keep[row]):
            return
        wrong[row] = False


def _sampling_mask(comparison: Comparison) -> None:
    width = comparison.wanted.result.shape[1] * 32
    got, wanted = unpack_bits(comparison.got.result, width), unpack_bits(comparison.wanted.result, width)
    wrong, vocab_size = got != wanted, comparison.given["logits"].shape[1]
    _excuse_cuts(comparison, wrong[:, :vocab_size], got[:, :vocab_size])
    comparison.fail_on("the bit of token ", wrong, got.int(), wanted.int())


def _tokens(comparison: Comparison, name: str, got: Tensor, wanted: Tensor, allowed: Callable[[int], bool]) -> None:
    wrong = got != wanted
    comparison.tally.compared += 0 if comparison.own_stream else int((wanted >= 0).sum())
    for row in dict.fromkeys(wrong.nonzero()[:, 0].tolist()):
        if not allowed(row):
            comparison.fail_on(name, wrong, got, wanted, "beyond the rounding margin")
        comparison.tally.excused += not comparison.own_stream
        wrong[row] = False


def _draw(comparison: Comparison) -> None:
    given = comparison.given
    (name, got), (wanted,) = (
        *outputs(comparison.op, comparison.got).items(),
        outputs(comparison.op, comparison.wanted).values(),
    )
    logits, tables = given["logits"], given
    if "state" in given and not torch.equal(got, wanted):
        uncut = {step: OPS[step].reference for step in PIPELINE}
        uncut |= dict.fromkeys(("apply_min_p", "apply_top_k_top_p"), lambda *_: None)
        logits, tables = processed(uncut, **given), dict(vars(given["state"]))

    def allowed(row: int) -> bool:
        slot, token = int(given["slots"][row]), int(got[row])
        if (settings := Row.of(logits[row], slot, tables)) is None:
            return False
        if comparison.own_stream:
            return 0 <= token < logits.shape[1] and bool(settings.kept(1)[token])
        settings = Row(logits[row], 1.0) if given.get("scaled") else settings
        stream = DRAFT_STREAM if given.get("drafting") else DRAW_STREAM
        return settings.may_draw(token, int(tables["seeds"][slot]), int(given["positions"][row]), stream)

    _tokens(comparison, name, got, wanted, allowed)


def _runs(comparison: Comparison) -> None:
    (got, counts), given = comparison.got.result, comparison.given

    def allowed(request: int) -> bool:
        run = got[request].tolist()
        emitted = run[: run.index(-1)] if -1 in run else run
        if any(token != -1 for token in run[len(emitted) :]):
            return False
        if not comparison.own_stream:
            return may_emit(given, request, emitted)
        rows = request_rows(given["row_starts"], len(given["logits"]))[request]
        settings = [Row.of(given["logits"][row], int(given["slots"][row]), given) for row in rows]
        follows = bool(emitted) and emitted[:-1] == given["drafts"][request, : len(emitted) - 1].tolist()
        return (follows and len(emitted) <= len(rows)) and all(
            row is not None and 0 <= token < len(row.logits) and bool(row.kept(1)[token])
            for row, token in zip(settings, emitted, strict=False)
        )

    _tokens(comparison, "result[0]", got, comparison.wanted.result[0], allowed)
    emitted = (got >= 0).sum(dim=1)
    comparison.fail_on("result[1]", counts != emitted, counts, emitted, "it must count the tokens")


_MATCHERS = {"gumbel_sample": _draw, "sample": _draw, "rejection_sample": _runs, "sampling_mask": _sampling_mask}
