"""What a case is handed: the backend under test, and the means to call it and to check the result."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from portable_sampling import Ops
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import map_tensors, named_tensors
from portable_sampling.registry.implementation import Implementation
from portable_sampling.registry.limits import tensors_of

from ..inputs.exact import Random
from .axes import one_request, tensors_by_path
from .copies import Copied, Copies
from .inputs_of_a_row import inputs_of_call, show
from .matching import Comparison, Got, Tally, Tolerance, assert_matches
from .outcomes import Failure, Fallback, Skip, located
from .placement import DENSE, Memory, Placed, Placement, map_named
from .saved_call import Call
from .settings import Settings

#: Kernels use vector loads only where addresses, strides and the vocabulary are multiples of this.
ALIGNMENT = 16


def is_slow(ops: Ops) -> bool:
    return ops.evidence != "device" or ops.backend == "reference"


class CaseContext:
    """One case, on one backend."""

    def __init__(self, case_id: str, op: str, ops: Ops, settings: Settings) -> None:
        self.op, self.ops, self.device, self.settings = op, ops, ops.device, settings
        self.random = Random(case_id)
        self.tally = Tally()
        #: Further fields of the case's result.
        self.findings: dict[str, Any] = {}
        #: The message of a pass.
        self.remark = ""
        #: Whether this is the case's second run, and whether it needs one: see `vocab`.
        self.aligned = self.has_aligned_form = False
        #: The call behind each wrong result, which `check --save` writes to a file.
        self.failed_calls: dict[Failure, Call] = {}
        #: Returns the lines that describe the latest call, for a failure that does not list its inputs itself.
        self.list_inputs: Callable[[Failure], list[str]] = lambda _: []
        self._last: tuple[object, Got, Arguments] | None = None
        self._memory: Memory | None = None

    @property
    def is_slow(self) -> bool:
        """Whether each row costs so much that a case can afford only a few."""
        return is_slow(self.ops)

    def scaled(self, on_device: int, if_slow: int) -> int:
        return if_slow if self.is_slow else on_device

    def vocab(self, size: int) -> int:
        """A vocabulary of about this size. If it is not aligned, the case runs again with the next one that is.

        Kernels have a variant for each, and a real model's logits reach the aligned one.
        """
        rounded = -(-size // ALIGNMENT) * ALIGNMENT
        self.has_aligned_form |= rounded != size and self.ops.evidence != "interpreted"  # That has no vector loads.
        return rounded if self.aligned else size

    def too_slow(self, what: str) -> Skip:
        where = "the reference" if self.ops.evidence == "device" else f"a run that is only {self.ops.evidence}"
        return Skip(f"{what} are too many for {where}")

    def needs_our_stream(self) -> None:
        if self.settings.own_stream:
            raise Skip("the backend has a random stream of its own")

    def needs_one_stream(self, other_op: str) -> None:
        """For a case that compares its op's draws with another's."""
        if self.ops.providers[other_op] != self.ops.backend:
            self.needs_our_stream()

    def check(self, op: str, placement: Placement | Copies = DENSE, /, **arguments: Any) -> Got:
        """`call`, and then compare with the reference."""
        try:
            if isinstance(placement, Copies):
                return self._check_copies(op, placement, arguments)
            got = self.call(op, placement, **arguments)
            self.assert_matches(op, arguments, got)
        except Failure as failure:
            self.failed_calls[failure] = Call(op, arguments, placement)
            raise
        return got

    def _check_copies(self, op: str, copies: Copies, arguments: Arguments) -> Got:
        large = Copied(op, arguments, self.device, copies)
        self._must_take(op, large.arguments)
        self.note_call(op, arguments)
        result = getattr(self.ops, op)(**large.arguments)
        wanted = self.reference(op, arguments, large.repeats)
        for where, got in large.distinct_copies(result):
            with located(f"{where}: "):
                assert_matches(Comparison(op, arguments, got, wanted, self.tally, self.settings.own_stream))
        return got

    def call(self, op: str, placement: Placement = DENSE, /, **arguments: Any) -> Got:
        """Run an op on copies of CPU tensors. Fails on a stray write, or a change to an input."""
        placed = self.place(op, arguments, placement)
        return self.collect(op, placed, getattr(self.ops, op)(**placed.arguments))

    def place(self, op: str, arguments: Arguments, placement: Placement = DENSE) -> Placed:
        self._must_take(op, arguments)
        self.note_call(op, arguments)
        return Placed(arguments, self.device, placement, self._memory)

    def note_call(self, op: str, arguments: Arguments) -> None:
        """Later failures are about this call. A case that uses `call`, `check` or `place` need not say so."""
        self.list_inputs = lambda failure: inputs_of_call(op, arguments, failure.element)

    def explained(self, failure: Failure) -> str:
        """The failure's message, with the inputs that decided it."""
        return str(failure if failure.has_inputs else failure.add_inputs(self.list_inputs(failure)))

    @contextmanager
    def reusing_tensors(self) -> Iterator[None]:
        """Inside this, a call gets the very tensors of an earlier call wherever their names and shapes agree."""
        self._memory = Memory()
        try:
            yield
        finally:
            self._memory = None

    def _must_take(self, op: str, arguments: Arguments) -> None:
        winner = self._winner
        if not self._is_within_bounds(arguments) or (
            op == self.op and not winner.takes(OPS[op], arguments, winner.bounds)
        ):
            raise Fallback(f"calls with {', '.join(winner.lacks)} go to another backend")

    @property
    def lacking(self) -> set[str]:
        """The arguments that the implementation of the case's op does not have."""
        return set(self._winner.missing_keywords)

    @property
    def _winner(self) -> Implementation:
        return self.ops._choices[self.op].chain[0]

    def promising_bounds(self) -> AbstractContextManager[None]:
        """A case runs inside this, so that a kernel with bounds gets its calls. `place` keeps them in range."""
        return self.ops.within(**self._winner.bounds)

    def nearest(self, arguments: Arguments) -> Arguments:
        """A call of the case's op, in the dtypes and within the bounds that its implementation takes."""
        limits = self._winner.limits
        return arguments if limits is None else limits.nearest(OPS[self.op], arguments)

    def _is_within_bounds(self, arguments: Arguments) -> bool:
        tables = tensors_of(arguments) if self._winner.bounds else {}
        bounded = ((tables[name], allowed) for name, allowed in self._winner.bounds.items() if name in tables)
        return all(entry in allowed for table, allowed in bounded for entry in table.tolist())

    def collect(self, op: str, placed: Placed, result: Any) -> Got:
        self.note_call(op, placed.sources)
        for name, tensor in named_tensors(result, "result"):
            if tensor.device != self.device:
                raise Failure(f"{name} is on {tensor.device}, but must be on {self.device}")
        return Got(map_tensors(result, lambda tensor: tensor.to("cpu", copy=True)), placed.read(OPS[op].writes))

    def reference(self, op: str, arguments: Arguments, repeats: int = 1) -> Got:
        """The last answer is kept, since a case may look at it before it checks that call."""
        versions = [tensor._version for tensor in tensors_by_path(arguments).values()]
        call = op, repeats, versions, {name: id(value) for name, value in arguments.items()}
        if self._last is None or self._last[0] != call:
            writes = OPS[op].writes
            copies = map_named(arguments, lambda name, t: t.clone() if name.partition(".")[0] in writes else t)
            results = [OPS[op].reference(**copies) for _ in range(repeats)]
            self._last = call, Got(results[-1], copies), arguments  # The arguments keep their ids while they live.
        return self._last[1]

    def assert_matches(self, op: str, arguments: Arguments, got: Got) -> None:
        wanted = self.reference(op, arguments)
        try:
            assert_matches(Comparison(op, arguments, got, wanted, self.tally, self.settings.own_stream))
        except Failure as failure:
            self.failed_calls[failure] = Call(op, arguments, DENSE)
            raise

    def smallest(self, failure: Failure) -> Call:
        """The call that failed. If its wrong request also fails alone, the call holds only that request."""
        call = self.failed_calls[failure]
        if failure.request is None:
            return call
        placement = DENSE if isinstance(call.placement, Copies) or call.placement.far else call.placement
        alone = one_request(call.op, call.arguments, failure.request)
        counted, self.tally = self.tally, Tally()
        try:
            self.check(call.op, placement, **alone)
        except Failure:
            return Call(call.op, alone, placement)
        except Fallback:  # The kernel does not take so small a call.
            pass
        finally:
            self.tally = counted
        return call

    def expect(
        self, name: str, got: Tensor, wanted: Any, tolerance: Tolerance | None = None, *, is_result: bool = False
    ) -> None:
        """Compare with an answer that is known without the reference.

        With `is_result`, `got` has the rows of the latest call's result, so a failure lists only one row's inputs.
        """
        got = got.cpu()
        wanted = torch.as_tensor(wanted, dtype=got.dtype)
        if got.shape != wanted.shape:
            raise Failure(f"{name} has shape {list(got.shape)}, but must have {list(wanted.shape)}")
        wrong = tolerance.misses(got, wanted) if tolerance else (got != wanted) & ~(got.isnan() & wanted.isnan())
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            problem = f"{name}{list(index)} is {show(got[index])}, but must be {show(wanted[index])}"
            raise Failure(problem).about("result", *(index if is_result else ()))
