"""Running a case against the reference alone, to learn which calls it makes."""

from dataclasses import dataclass, field
from typing import Any

from portable_sampling import Ops
from portable_sampling.ops.catalog import Arguments

from ..harness.case import Case
from ..harness.context import CaseContext
from ..harness.copies import Copies
from ..harness.matching import Got, outputs
from ..harness.outcomes import Skip
from ..harness.placement import DENSE, Placement
from ..harness.settings import Settings
from .tensor_files import Tensors, encoded, size_of, split

#: The kinds of case that a file cannot stand for, and why.
LEFT_OUT = {
    "serving": "vectors cannot show how an op behaves in an engine",
    "invariant": "vectors are judged one call at a time, and this case compares calls with each other",
    "statistics": "vectors cannot hold the draws of a useful test; hard cases compare such draws with the reference's",
}
TOO_LARGE = "it did not fit in the vectors; write them with --op, --case or a larger --megabytes"


@dataclass(frozen=True)
class RecordedCall:
    plain: dict[str, Any]
    #: The contents of the two files.
    inputs: bytes
    expected: bytes


@dataclass
class Recording:
    calls: list[RecordedCall] = field(default_factory=list)
    #: How the calls differ from those of `check`, or why there are none.
    notes: set[str] = field(default_factory=set)
    needs_our_stream: bool = False
    #: The digest of a seeded case's inputs.
    inputs: str | None = None
    #: The largest last dimension of any input, which for most ops is the size of the vocabulary.
    width: int = 0

    @property
    def size(self) -> int:
        return sum(len(call.inputs) + len(call.expected) for call in self.calls)

    def add(self, plain: dict[str, Any], inputs: Tensors, expected: Tensors) -> None:
        """A case may repeat a call in another memory layout, which is the same call in a file."""
        if (call := RecordedCall(plain, encoded(inputs), encoded(expected))) not in self.calls:
            self.calls.append(call)
        self.width = max([self.width, *(tensor.shape[-1] for tensor in inputs.values() if tensor.ndim)])


class _TooLarge(Exception):
    pass


class _Recorder(CaseContext):
    """Answers each call from the reference, and keeps the calls of the case's own op that it compares with that."""

    def __init__(self, case: Case, reference: Ops, settings: Settings, few_rows: bool, limit: int) -> None:
        super().__init__(case.id, case.op, reference, settings)
        self.recording, self._few_rows, self._limit = Recording(), few_rows, limit

    @property
    def is_slow(self) -> bool:
        return self._few_rows

    def scaled(self, on_device: int, if_slow: int) -> int:
        if self._few_rows and if_slow != on_device:
            self.recording.notes.add("the vector has fewer rows than the case")
        return super().scaled(on_device, if_slow)

    def too_slow(self, what: str) -> Skip:
        return Skip(TOO_LARGE)

    def needs_our_stream(self) -> None:
        self.recording.needs_our_stream = True

    def reference(self, op: str, arguments: Arguments, repeats: int = 1) -> Got:
        if size_of(split(op, arguments)[0]) > self._limit:  # Before the reference spends its time on it.
            raise _TooLarge
        return super().reference(op, arguments, repeats)

    def call(self, op: str, placement: Placement | Copies = DENSE, /, **arguments: Any) -> Got:
        if isinstance(placement, Copies):
            self.recording.notes.add("the vector has one copy of the batch")
        elif placement.far:
            raise Skip("vectors hold dense tensors, and this case is about a memory layout")
        elif placement != DENSE:
            self.recording.notes.add("the vector's tensors are dense")
        return self.reference(op, arguments)

    def check(self, op: str, placement: Placement | Copies = DENSE, /, **arguments: Any) -> Got:
        got = self.call(op, placement, **arguments)
        self.assert_matches(op, arguments, got)
        return got

    def assert_matches(self, op: str, arguments: Arguments, got: Got) -> None:
        """A call that never gets here is judged by a rule of the case's own, which may allow more results."""
        if op == self.op and got is self.reference(op, arguments):  # Otherwise `got` did not come from `call`.
            inputs, plain = split(op, arguments)
            self.recording.add(plain, inputs, outputs(op, got))
            if self.recording.size > self._limit:
                raise _TooLarge


def record(case: Case, reference: Ops, settings: Settings, usual_limit: int, limit: int) -> Recording:
    """If the case takes more than `usual_limit` bytes, it gets the few rows that it has on a simulator."""
    if case.kind in LEFT_OUT:
        return Recording(notes={LEFT_OUT[case.kind]})
    for few_rows, most in ((False, usual_limit), (True, limit)):
        context = _Recorder(case, reference, settings, few_rows, most)
        try:
            case.check(context)
            if context.has_aligned_form:
                context.aligned = True
                case.check(context)
        except _TooLarge:
            continue
        except Skip as skip:
            return Recording(notes={str(skip)})
        if not context.recording.calls:
            return Recording(notes={"the case has its own rule, and compares no call of its op with the reference"})
        context.recording.inputs = context.findings.get("inputs")
        return context.recording
    return Recording(notes={TOO_LARGE})
