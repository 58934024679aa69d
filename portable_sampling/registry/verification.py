"""Verification runs each op once and compares it with the reference. The conformance suite is far more thorough."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ..ops import Op, examples
from ..ops.catalog import Arguments
from ..ops.nested import map_tensors, named_tensors
from ..ops.rows import clean
from .backend import Preparable
from .errors import describe
from .implementation import Implementation

_VOCAB_SIZE = 1040  # This makes several tiles, of which the last is partial.
_TOLERANCE = 1e-4  # This is far above float32 rounding, and far below the error of a wrong formula.
_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Form:
    """The logits that an op is verified on. Another dtype or alignment may run another kernel."""

    dtype: torch.dtype = torch.float32
    aligned: bool = True
    #: The op's rare arguments that the call has.
    rare: frozenset[str] = frozenset()

    @classmethod
    def of(cls, op: Op, dtype: torch.dtype, vocab_size: int) -> "Form":
        return cls(dtype, vocab_size % examples.VECTOR == 0) if "logits" in op.kinds else cls()

    @classmethod
    def of_call(cls, op: Op, given: Arguments) -> "Form":
        logits = given.get("logits")
        form = cls() if logits is None else cls.of(op, logits.dtype, logits.shape[1])
        rare = (name for name in examples.rare_arguments(op) & given.keys() if given[name] is not op.defaults[name])
        return dataclasses.replace(form, rare=frozenset(rare))


@functools.cache
def _batch(vocab_size: int) -> Arguments:
    with _CPU:
        return examples.batch(vocab_size)


def examples_for(op: Op, implementation: Implementation, device: torch.device, form: Form) -> list[Arguments]:
    """The calls to verify. Every tensor is a fresh copy, so that a wrong implementation cannot spoil the next check."""
    vocab_size = _VOCAB_SIZE if form.aligned else _VOCAB_SIZE + 1
    if implementation.limits:
        vocab_size = implementation.limits.nearest_vocab(vocab_size)
    given = examples.arguments(op, _batch(vocab_size), examples.Variant(form.dtype, form.dtype), device)
    mixes = list(examples.feature_mixes(given))  # A step leaves out the features that no request uses.
    # Verifying a kernel compiles it, so the kernels for rare arguments are verified only for those who use them.
    groups = examples.rare_in_steps(examples.SIDE_OUTPUTS, drafts=True)
    for group in examples.rare_groups(op, [form.rare] if isinstance(implementation.function, Preparable) else groups):
        if group.difference(implementation.missing_keywords):
            variant = examples.Variant(form.dtype, form.dtype, rare=group)
            mixes.append(examples.arguments(op, _batch(vocab_size), variant, device))
    return list(filter(None, (implementation.example(op, map_tensors(mix, Tensor.clone)) for mix in mixes)))


def disagreement(op: Op, implementation: Implementation, device: torch.device, form: Form) -> str | None:
    """Say how an implementation fails on the op's examples. Returns None if it agrees with the reference."""
    with _CPU:
        outputs = [_outputs(op.reference(**given), given) for given in examples_for(op, implementation, _CPU, form)]
    try:
        for given, expected in zip(examples_for(op, implementation, device, form), outputs, strict=True):
            if fault := _fault(implementation.function(**given), given, expected, device):
                return fault
    except (Exception, SystemExit) as error:
        return f"it raised {describe(error)}"
    return None


def _fault(result: Any, given: Arguments, expected: dict[str, Tensor], device: torch.device) -> str | None:
    actual = _outputs(result, given)
    for name, tensor in named_tensors(result, "result"):
        if tensor.device != device:
            return f"{name} is on {tensor.device}, not {device}"
    if actual.keys() != expected.keys():
        return f"it gave {_results(actual)}, but the op gives {_results(expected)}"
    return next(filter(None, (_difference(name, actual[name], expected[name]) for name in expected)), None)


def _outputs(result: Any, given: Arguments) -> dict[str, Tensor]:
    """The results and all of the arguments, because an op must also leave its other inputs alone."""
    named = (pair for name, value in {"result": result, **given}.items() for pair in named_tensors(value, name))
    return {name: tensor.cpu() for name, tensor in named}


def _results(outputs: dict[str, Tensor]) -> str:
    return ", ".join(name for name in outputs if name.startswith("result")) or "no tensor"


def _difference(name: str, actual: Tensor, expected: Tensor) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{name} is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
    if expected.is_floating_point():
        got, wanted = (clean(actual), clean(expected)) if name == "logits" else (actual, expected)
        rounding = max(_TOLERANCE, torch.finfo(expected.dtype).eps)  # A 16-bit result may round to the next value.
        wrong = ~torch.isclose(got.float(), wanted.float(), rtol=rounding, atol=_TOLERANCE)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return f"{name}{list(at)} is {actual[at].item()}, but the reference has {expected[at].item()}"
