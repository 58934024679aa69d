"""A call's arguments and results as safetensors files, in which each tensor is named by its path."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments

from ..reports.files import FileError

Tensors = dict[str, Tensor]


def split(op: str, arguments: Arguments) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the plain values of a call, by paths such as `state.seeds`. None is left out."""
    leaves = dict(_leaves(OPS[op].defaults | arguments))
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    return tensors, {path: leaf for path, leaf in leaves.items() if path not in tensors}


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def joined(op: str, leaves: Mapping[str, Any]) -> Arguments:
    """The checked arguments of the call that `split` took apart."""
    arguments: Arguments = {}
    for path, leaf in leaves.items():
        *parents, name = path.split(".")
        record = arguments
        for parent in parents:
            record = record.setdefault(parent, {})
        record[name] = leaf
    arguments = OPS[op].bind((), arguments)
    for name, value in arguments.items():
        kind: Any = OPS[op].kinds[name]
        if isinstance(value, dict):
            arguments[name] = kind(**value)
        elif kind is float:  # JSON holds NaN and the infinities as text.
            arguments[name] = float(value)
    OPS[op].check(arguments, torch.device("cpu"))
    return arguments


def size_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def encoded(tensors: Tensors) -> bytes:
    dense = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return safetensors.torch.save(dense)


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The file's tensors, and its metadata."""
    if not path.is_file():
        raise FileError(path, "is missing")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except OSError as error:
        raise FileError(path, f"cannot be read: {error}") from None
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise FileError(path, f"is cut short, or is not a safetensors file ({str(error)[:300]})") from None
