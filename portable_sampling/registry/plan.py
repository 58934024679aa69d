"""A plan is an ordered list of bound calls. It is made once for each call signature, and then only run."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ops.state import SlotState

#: The record that a plan's calls read and write.
Data = TypeVar("Data")

_DENSE = torch.strided


class BoundCall(NamedTuple):
    """One entry of a plan: a call whose backend has been chosen."""

    #: An op's name, or a description of some other work.
    name: str
    backend: str
    #: Makes the call. It takes its arguments from the plan's record, and puts its results there.
    run: Callable[[Any], None]
    #: The stages that are fused into the call.
    fused: tuple[str, ...] = ()
    #: The dtype of the logits that the call gets, if it gets any.
    dtype: torch.dtype | None = None
    #: If the call runs other plans on parts of the batch: each of them, by a description of its rows.
    parts: "Mapping[str, Plan[Any]] | None" = None


class Plan(Generic[Data]):
    def __init__(self, calls: Iterable[BoundCall]) -> None:
        self.calls = tuple(calls)

    def run(self, data: Data) -> Data:
        for call in self.calls:
            call.run(data)
        return data

    def every_call(self) -> Iterator[BoundCall]:
        """The calls in order, including those of the nested plans."""
        for call in self.calls:
            yield call
            for part in (call.parts or {}).values():
                yield from part.every_call()

    def explain(self, indent: str = "") -> str:
        """A line for each call, with its backend and the stages that are fused into it."""
        lines = []
        for call in self.calls:
            fused = f", fusing {', '.join(call.fused)}" if call.fused else ""
            lines.append(f"{indent}{call.name} ({call.backend}{fused})")
            for rows, part in (call.parts or {}).items():
                lines += [f"{indent}  on {rows}:", part.explain(f"{indent}    ")]
        return "\n".join(lines)

    def __deepcopy__(self, memo: object) -> "Plan[Data]":
        return self  # A plan never changes.


def signature_of(values: Iterable[Any]) -> tuple[Hashable, ...] | None:
    """Everything that the argument checks and a backend's preparations can see of these arguments.

    Returns None if a value must be converted first or cannot be described, as a `Parameter` or a fake tensor.
    """
    signature: list[Any] = []
    for value in values:
        if value is None:
            signature.append(None)
        elif (kind := type(value)) is Tensor and value.layout is _DENSE and not value.requires_grad:
            signature.append((value.dtype, value.shape, value.stride(), value.device))
        elif kind is int or kind is bool or kind is float:
            signature.append((kind, value))
        elif kind is SlotState and (of_state := _signature_of_state(value)) is not None:
            signature.append(of_state)
        elif (own := getattr(value, "call_signature", None)) is not None:  # An `OutputLayer` describes itself.
            signature.append(own)
        else:
            return None
    return tuple(signature)


def _signature_of_state(state: SlotState) -> tuple[Hashable, ...] | None:
    """A state's tensors are looked at in every call, because assigning to `.data` can change them in place."""
    given: dict[Any, Any] = {name: value for name, value in vars(state).items() if value is not None}
    for stage, tables in given.pop("stages", {}).items():
        given |= {(stage, name): table for name, table in tables.items()} | {stage: None}
    tables = signature_of(given.values())
    return tables and (*given, tables)
