"""Verification runs each op on a few small batches and compares it with the reference.

The conformance suite is far more thorough.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..ops import Op, examples
from ..ops.catalog import Arguments
from ..ops.nested import map_tensors, named_tensors
from ..ops.rows import LARGEST, clean
from ..ops.state import SlotState
from . import scenes
from .backend import Preparable
from .errors import describe
from .implementation import Implementation

_VOCAB_SIZE = 1040  # This makes several tiles, of which the last is partial.
_WIDE_VOCAB_SIZE = 8480  # This stands for a real vocabulary that is not known yet. Kernels take it in several blocks.
_TOLERANCE = 1e-4  # This is far above float32 rounding, and far below the error of a wrong formula.
_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Form:
    """The calls that an op is verified on. Another dtype or alignment may run another kernel."""

    dtype: torch.dtype = torch.float32
    aligned: bool = True
    #: The op's rare arguments that the call has.
    rare: frozenset[str] = frozenset()
    #: The size of the real vocabulary, if it is known.
    vocab_size: int | None = None
    #: Whether the kernels for misaligned logits and for absent options are compiled anyway, as they are in warm-up.
    is_warm: bool = False

    @classmethod
    def of(cls, op: Op, dtype: torch.dtype, vocab_size: int) -> "Form":
        form = cls(dtype, vocab_size % examples.VECTOR == 0) if "logits" in op.kinds else cls()
        return dataclasses.replace(form, vocab_size=vocab_size)

    @classmethod
    def of_call(cls, op: Op, given: Arguments) -> "Form":
        logits = given.get("logits")
        form = cls() if logits is None else cls.of(op, examples.dtype_of(given), logits.shape[1])
        return dataclasses.replace(form, rare=examples.rare_in_call(op, given))

    @property
    def kernels(self) -> "Form":
        """The part of the form that chooses a call's kernels. A call is verified only if this part is new."""
        return Form(self.dtype, self.aligned, self.rare)


@functools.cache
def _batch(vocab_size: int) -> Arguments:
    return examples.batch(vocab_size)


def examples_for(op: Op, implementation: Implementation, form: Form) -> Iterator[Arguments]:
    """The calls to verify, with new tensors on the CPU. A form with rare arguments gives only calls that have them."""
    wide = form.vocab_size or _WIDE_VOCAB_SIZE + (not form.aligned)
    narrow = _VOCAB_SIZE + (not form.aligned)
    if implementation.limits:
        narrow, wide = map(implementation.limits.nearest_vocab, (narrow, wide))

    def call(scene: scenes.Scene, **changes: Any) -> Arguments:
        vocab_size = wide if scene is scenes.tail else narrow
        values = examples.with_own_example(op, _batch(min(vocab_size, _WIDE_VOCAB_SIZE)), vocab_size)
        variant = examples.Variant(form.dtype, form.dtype, **changes)
        given = examples.placed(op, scene(op, values, vocab_size, form.dtype), variant, _CPU)
        # The other scenes' rows are padded, which aligns them. So an odd vocabulary meets both kinds of kernel.
        return map_tensors(given, Tensor.contiguous) if scene is scenes.tail else given

    def calls() -> Iterator[Arguments]:
        # Verifying a kernel compiles it, so a backend that compiles is verified only on what its callers use.
        function, groups = implementation.function, [form.rare]
        is_compiled = isinstance(function, Preparable)
        if not form.rare and not is_compiled:
            others = examples.rare_arguments(op).difference(*examples.WITH_DRAFTS, [examples.SOFT_CAP])
            groups = [*examples.WITH_DRAFTS, *examples.rare_in_steps(others, drafts=True)]
            groups += [frozenset([examples.SOFT_CAP])] * (examples.SOFT_CAP in implementation.fuses)
        by_setting = [scenes.one_setting_each] * ("state" in op.kinds)
        if not form.rare:
            yield from map(call, (*by_setting, scenes.first_step))
            yield from examples.feature_mixes(call(scenes.later_step))  # A step leaves out the unused features.
            if flags := {name: not default for name, default in op.defaults.items() if isinstance(default, bool)}:
                yield call(scenes.later_step) | {k: v for k, v in flags.items() if k not in examples.rare_arguments(op)}
            yield call(scenes.tail)
            # A `Sampler` copies misaligned logits if its `sample` asks for that.
            if not is_compiled or (form.is_warm and not (by_setting and getattr(function, "alignment", 1) > 1)):
                yield call(scenes.later_step, index_dtype=torch.int32, aligned=False, optional=False)
        for group in examples.rare_groups(op, groups):
            if group.difference(implementation.missing_keywords):
                own = by_setting if by_setting and "parents" in group else (scenes.first_step, scenes.tail)
                yield from (call(scene, rare=group) for scene in own)

    return filter(None, (implementation.example(op, given) for given in calls()))


def disagreement(op: Op, implementation: Implementation, device: torch.device, form: Form) -> str | None:
    """Say how an implementation fails on the op's examples. Returns None if it agrees with the reference.

    As in an engine, a call reuses the tensors of the call before it if their layouts agree, and a `Preparable` function
    is prepared. The results are read only after the last call, so no call may overwrite an earlier one's.
    """
    function, calls = implementation.function, []
    with examples.on_cpu():
        for given in examples_for(op, implementation, form):
            written = {name: given[name].clone() for name in op.writes if name in given}
            calls.append((given, _outputs(op.reference(**given | written), _outcome(op, given | written))))
    try:
        last: Arguments = {}
        unread = []
        for example, expected in calls:
            given = _on_device(example, device, last)
            result = function.prepare(given)(given) if last and isinstance(function, Preparable) else function(**given)
            arguments = _outputs(None, _outcome(op, map_tensors(given, lambda tensor: tensor.to(_CPU, copy=True))))
            unread.append((result, arguments, expected))
            last = given
        return next(filter(None, (_fault(*each, device) for each in unread)), None)
    except (Exception, SystemExit) as error:
        return f"it raised {describe(error)}"


def _outcome(op: Op, given: Arguments) -> Arguments:
    """What is compared of a call's arguments, once the call has been made."""
    with examples.on_cpu():
        return given if op.outcome is None else op.outcome(given)


def _on_device(given: Arguments, device: torch.device, last: Arguments) -> Arguments:
    """Copy a call, with its tensors' layouts. A tensor of the last call is reused if its name and its layout agree."""
    earlier, paths = _outputs(None, last), iter(_outputs(None, given))

    def copy(source: Tensor) -> Tensor:
        if (target := earlier.get(next(paths))) is None or _layout(target) != _layout(source):
            size = source.untyped_storage().nbytes() // source.element_size()
            storage = torch.empty(size, dtype=source.dtype, device=device)
            target = storage.as_strided(source.shape, source.stride(), source.storage_offset())
        target.data.copy_(source)  # A kernel's writes do not change a tensor's version counter either.
        return target

    copies: Arguments = map_tensors(given, copy)
    if "state" in last and _identities(last["state"]) == _identities(copies["state"]):
        copies["state"] = last["state"]  # An engine builds its state once.
    return copies


def _identities(state: SlotState) -> object:
    return map_tensors(vars(state), id)  # type: ignore[arg-type]


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _fault(result: Any, arguments: dict[str, Tensor], expected: dict[str, Tensor], device: torch.device) -> str | None:
    for name, tensor in named_tensors(result, "result"):
        if tensor.device != device:
            return f"{name} is on {tensor.device}, not {device}"
    actual = {name: tensor.cpu() for name, tensor in _outputs(result, {}).items()} | arguments
    if actual.keys() != expected.keys():
        return f"it gave {_results(actual)}, but the op gives {_results(expected)}"
    return next(filter(None, (difference(name, actual[name], expected[name]) for name in expected)), None)


def _outputs(result: Any, given: Arguments) -> dict[str, Tensor]:
    """The results and all of the arguments, because an op must also leave its other inputs alone."""
    return dict(pair for name, value in {"result": result, **given}.items() for pair in named_tensors(value, name))


def _results(outputs: dict[str, Tensor]) -> str:
    return ", ".join(name for name in outputs if name.startswith("result")) or "no tensor"


def difference(name: str, actual: Tensor, expected: Tensor) -> str | None:
    """Describe the first element that is wrong, if there is one."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{name} is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
    if torch.equal(actual, expected):
        return None
    if expected.is_floating_point():
        # A log-probability at the edge of float32 may round to either side of -inf.
        got, wanted = (clean(t) if "logits" in name else t.float().clamp(min=-LARGEST) for t in (actual, expected))
        rounding = max(_TOLERANCE, torch.finfo(expected.dtype).eps)  # A 16-bit result may round to the next value.
        wrong = ~torch.isclose(got, wanted, rtol=rounding, atol=_TOLERANCE)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return f"{name}{list(at)} is {actual[at].item()}, but the reference has {expected[at].item()}"
