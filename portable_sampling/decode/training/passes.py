"""The forward and the backward pass over logits of any shape, through the ops that serve their device."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ...batched import training as plain_torch
from ...ops import tensors as t
from ...registry.api import Ops, select
from ...registry.errors import BackendError
from .allocation import empty_gradient

#: How many logits are computed at a time if they must be copied.
_CHUNK_LOGITS = 2**23


class Rows(NamedTuple):
    """Everything about the rows except their logits."""

    #: int64 [...], with -1 for padding.
    tokens: Tensor
    #: float32 [...]: what each row is divided by.
    temperature: Tensor
    #: int32 [..., W]
    mask: Tensor | None


def forward(logits: Tensor, rows: Rows, chunk_rows: int | None, ops: Ops | None) -> Tensor:
    """Return the four results of `replay_forward`, as [4, ...]."""
    provider = _provider(logits, ops)
    results = logits.new_empty((4, *rows.tokens.shape), dtype=plain_torch.result_dtype(logits))
    for chunk, tokens, temperature, mask, *parts in _chunks(provider, chunk_rows, logits, *rows, *results):
        for part, result in zip(parts, provider.replay_forward(chunk, tokens, temperature, mask), strict=True):
            part.copy_(result)
    return results


def backward(logits: Tensor, rows: Rows, by_row: Tensor, chunk_rows: int | None, ops: Ops | None) -> Tensor:
    """Return the gradient. `by_row` is [5, ...], and holds the arguments of `replay_backward` from `entropies` on."""
    provider, gradient = _provider(logits, ops), empty_gradient(logits)
    for chunk in _chunks(provider, chunk_rows, logits, rows.tokens, rows.temperature, *by_row, gradient, rows.mask):
        provider.replay_backward(*chunk)
    return gradient


def _provider(logits: Tensor, ops: Ops | None) -> Any:
    """Return what has the two passes as attributes. Plain torch serves a tracer, and logits that no op takes."""
    is_plain_tensor = type(logits) in (Tensor, torch.nn.Parameter) and not logits.is_meta
    is_taken = is_plain_tensor and logits.dtype in t.LOGIT_DTYPES and logits.shape[-1] <= t.MAX_VOCAB
    if not is_taken or torch.compiler.is_compiling():
        return plain_torch
    return _default_provider(logits.device) if ops is None else ops


@functools.cache
def _default_provider(device: torch.device) -> Any:
    try:
        with _disable_current_modes():
            return select(device)
    except BackendError:  # The environment may name a backend for the sampler's device, which need not be this one.
        return plain_torch


def _chunks(provider: Any, most_rows: int | None, logits: Tensor, *by_row: Tensor | None) -> Iterator[list[Any]]:
    """Yield views of all the tensors that have one dimension of rows, and that together cover the rows.

    The rows of `logits[:, :-1]` are not evenly spaced, so flattening them would copy them. Such rows are taken along
    their longest dimension. The tensors of `by_row` must be contiguous.
    """
    shape, vocab_size = logits.shape[:-1], logits.shape[-1]
    if most_rows is None:
        is_copied = provider is plain_torch or logits.stride(-1) != 1
        most_rows = max(_CHUNK_LOGITS // vocab_size, 1) if is_copied else t.MAX_ROWS
    most_rows = min(most_rows, t.MAX_ROWS)
    # The last dimension, of size 1, is for rows that lie too far apart for an op.
    sizes = (shape.numel(), 1) if _are_evenly_spaced(logits) else (*shape, 1)
    views = [None if each is None else each.view(*sizes, *each.shape[len(shape) :]) for each in (logits, *by_row)]
    along = len(sizes) - 1
    for dim, size in enumerate(sizes):
        if size > sizes[along] and all(each is None or each.stride(dim) <= t.MAX_STRIDE for each in views):
            along = dim
    places: list[Any] = [range(size) for size in sizes]
    places[along] = [slice(first, first + most_rows) for first in range(0, sizes[along], most_rows)]
    for index in itertools.product(*places):
        yield [None if each is None else each[index] for each in views]


def _are_evenly_spaced(logits: Tensor) -> bool:
    dims = [(logits.shape[dim], logits.stride(dim)) for dim in range(logits.dim() - 1) if logits.shape[dim] != 1]
    return all(dims[dim - 1][1] == dims[dim][0] * dims[dim][1] for dim in range(1, len(dims)))
