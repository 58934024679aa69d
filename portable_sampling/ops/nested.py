"""Finding and changing the tensors inside an op's arguments or results, with torch's pytree."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Record = TypeVar("Record")


def tensor_tree(cls: type[Record]) -> type[Record]:
    """A class decorator that lets pytree, and so the functions below, look inside a dataclass."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    pytree.register_pytree_node(
        cls,
        lambda record: ([getattr(record, name) for name in names], None),
        lambda values, _: cls(**dict(zip(names, values, strict=True))),
        flatten_with_keys_fn=lambda record: (
            [(pytree.GetAttrKey(name), getattr(record, name)) for name in names],
            None,
        ),
    )
    return cls


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return pytree.tree_map_only(Tensor, change, value)


def to_device(value: Any, device: torch.device | str) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device))


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path, such as `result[1]` or `state.seeds`."""
    for path, leaf in pytree.tree_leaves_with_path(value):
        if isinstance(leaf, Tensor):
            yield name + _spelled(path), leaf


def _spelled(path: pytree.KeyPath) -> str:
    """A pytree path as text. A dict's key is written like an attribute."""
    return "".join(f".{key.key}" if isinstance(key, pytree.MappingKey) else str(key) for key in path)
