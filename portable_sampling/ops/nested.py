"""Walking the tensors inside an op's arguments or results."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: map_tensors(item, change) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_tensors(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **map_tensors(vars(value), change))
    return value


def to_device(value: Any, device: torch.device | str) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device))


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path, such as `result[1]` or `state.seeds`."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{index}]")
    elif isinstance(value, dict) or dataclasses.is_dataclass(value):
        for field, item in (value if isinstance(value, dict) else vars(value)).items():
            yield from named_tensors(item, f"{name}.{field}")
