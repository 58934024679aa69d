"""Running an op's launcher without launching, to learn what it allocates and launches, and on which memory."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode

from portable_sampling import SlotState

# All that a launcher may do with a tensor, if its launches are to depend only on the kind of call.
_QUESTIONS = {"__get__", "__len__", "size", "stride", "dim", "numel", "element_size", "is_contiguous", "data_ptr"}
_VIEWS = {"view", "as_strided", "__getitem__", "narrow", "select", "squeeze", "unsqueeze", "expand", "flatten"}


class Unrepeatable(Exception):
    """The launcher does more than allocate and launch."""


class Source(NamedTuple):
    """A tensor that a call is given, or that it allocates."""

    #: The argument's position and its field in a `SlotState`, if any; or None and the allocation's number.
    argument: Any
    part: Any


class Pointer(NamedTuple):
    source: Source
    offset: int


class Launch(NamedTuple):
    #: Triton's function, and what it would be called with.
    variant: Any
    programs: int
    args: Sequence[Any]
    constants: Mapping[str, Any]
    options: Mapping[str, Any]


class Recording(TorchFunctionMode):
    """Follows every view back to its source, so arguments that happen to overlap in this call are still told apart."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.allocations: list[Tensor] = []
        #: The arguments whose alignment the launcher asked for.
        self.inspected: dict[Source, int] = {}
        self._sources: dict[int, tuple[Source, Tensor, Tensor]] = {}

    def run(self, launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
        """The launcher must hand its allocations and launches to this recording."""
        followed = [self._follow(value, Source(position, None)) for position, value in enumerate(args)]
        with self:
            return launcher(*followed)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        with DisableTorchFunction():
            tensor = torch.empty(shape, dtype=dtype, device=device)
        self._sources[id(tensor)] = Source(None, len(self.allocations)), tensor, tensor
        self.allocations.append(tensor)
        return tensor

    def pointer(self, tensor: Tensor) -> Pointer:
        source, whole = self._source(tensor)
        return Pointer(source, tensor.data_ptr() - whole.data_ptr())

    def _source(self, tensor: Tensor) -> tuple[Source, Tensor]:
        if id(tensor) not in self._sources:
            raise Unrepeatable("a tensor is neither an argument nor from runtime.empty")
        return self._sources[id(tensor)][:2]

    def _follow(self, value: Any, source: Source) -> Any:
        if isinstance(value, SlotState):
            fields = value.tensors().items()
            return dataclasses.replace(value, **{n: self._follow(t, source._replace(part=n)) for n, t in fields})
        if isinstance(value, Tensor):
            value = value.detach()
            self._sources[id(value)] = source, value, value
        return value

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        has_own_offset = name == "as_strided" and len(args) + len(kwargs or ()) > 3
        if (name not in _QUESTIONS and name not in _VIEWS) or has_own_offset:
            raise Unrepeatable(f"it calls {name}")
        result = func(*args, **(kwargs or {}))
        if name == "data_ptr":
            source, whole = self._source(args[0])
            if source.argument is not None:
                self.inspected[source] = whole.data_ptr()
        elif isinstance(result, Tensor):
            source, whole = self._source(args[0])
            if result.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
                raise Unrepeatable(f"{name} made a copy")
            self._sources[id(result)] = source, whole, result  # Held, so that no other tensor takes its id.
        return result
