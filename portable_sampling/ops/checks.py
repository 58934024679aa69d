"""Host-side checks of shapes, dtypes and devices. They never read a tensor's values."""

import typing
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .tensors import MAX_DRAFTS, MAX_ROWS, MAX_STRIDE, MAX_VOCAB, Layout, words_for

# Maps each dimension seen so far in a call to its size, and to the argument that first had it.
Sizes = dict[str, tuple[int, str]]

_LIMITS = {
    "V": (1, MAX_VOCAB, "tokens"),
    "V'": (1, MAX_VOCAB, "tokens"),
    "N": (0, MAX_ROWS, "rows"),
    "B": (0, MAX_ROWS, "requests"),
    "S": (0, MAX_DRAFTS, "drafts per request"),
}

# In every op, each of these optional arguments needs another one.
_NEEDS = {"parents": "drafts", "draft_columns": "draft_logits"}


def layout_of(hint: Any) -> Layout | None:
    """Return the layout in an annotation such as `Drafts` or `Drafts | None`, if it has one."""
    if isinstance(hint, Layout):
        return hint
    return next(filter(None, map(layout_of, typing.get_args(hint))), None)


def check_tensor(name: str, tensor: object, layout: Layout, sizes: Sizes, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {layout.shape}, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
    if tensor.dtype not in layout.dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, layout.dtypes))}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")
    shape = tensor.shape
    if len(shape) != len(layout.dims):
        raise ValueError(f"{name} must have shape {layout.shape}, not {list(shape)}")
    for (dim, extra), size in zip(layout.dims, shape, strict=False):
        bind_size(name, dim, size - extra, sizes)


def bind_size(name: str, dim: str, size: int, sizes: Sizes) -> None:
    if dim in sizes:
        expected, source = sizes[dim]
        if size != expected:
            raise ValueError(f"{name} has {dim} = {size}, but {source} has {dim} = {expected}")
        return
    if dim.isdigit() and size != int(dim):
        raise ValueError(f"{name} must have {dim} entries in its last dimension, not {size}")
    if dim in _LIMITS:
        least, most, unit = _LIMITS[dim]
        if not least <= size <= most:
            raise ValueError(f"{name} has {size} {unit}; the limit is {least} to {most}")
    elif size < 0:
        raise ValueError(f"{name} needs at least one entry in its last dimension")
    sizes[dim] = size, name


def check_related_sizes(sizes: Sizes) -> None:
    if "V" not in sizes:
        return
    vocab, source = sizes["V"]
    if "W" in sizes and sizes["W"][0] != words_for(vocab):
        words, name = sizes["W"]
        raise ValueError(f"{name} has {words} words per row, but {source}'s {vocab} tokens need {words_for(vocab)}")
    if "V'" in sizes and sizes["V'"][0] > vocab:
        tokens, name = sizes["V'"]
        raise ValueError(f"{name} has {tokens} tokens, more than the {vocab} of {source}")


def has_dense_rows(name: str, tensor: Tensor) -> bool:
    """Whether the last dimension is contiguous. Backends assume nothing else about a tensor's strides."""
    strides = tensor.stride()
    for stride in strides[:-1]:
        if stride > MAX_STRIDE:
            raise ValueError(f"{name} has a row stride of {stride}; the limit is {MAX_STRIDE}")
    return strides[-1] == 1 or tensor.shape[-1] <= 1 or tensor.numel() == 0


def check_writable(name: str, tensor: Tensor) -> None:
    if not has_dense_rows(name, tensor):
        raise ValueError(f"{name} is used in place, so its last dimension must have stride 1, not {tensor.stride(-1)}")
    if tensor.dim() == 2 and tensor.shape[0] > 1 and tensor.stride(0) < tensor.shape[1]:
        raise ValueError(f"{name} is used in place, so its rows must not overlap (row stride {tensor.stride(0)})")


def check_together(values: Mapping[str, object], groups: Iterable[tuple[str, ...]]) -> None:
    """Check that the arguments of each group are either all given or all None."""
    for name, needed in _NEEDS.items():
        if values.get(name) is not None and values.get(needed) is None:
            raise ValueError(f"{name} also needs {needed}")
    for group in groups:
        missing = [name for name in group if values.get(name) is None]
        if 0 < len(missing) < len(group):
            given = next(name for name in group if name not in missing)
            raise ValueError(f"{given} also needs {', '.join(missing)}")
