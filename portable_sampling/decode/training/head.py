"""The two passes from hidden states, through a linear output layer whose logits exist one tile at a time.

A tile is some rows by some columns of the logits. Both passes use the same tiles, so the backward pass recomputes
exactly the logits that the forward pass saw. The backward pass finishes one range of columns before it starts the next.
It can therefore add up the weights' gradient in float32, without a float32 copy of the whole layer.
"""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...batched.training import result_dtype
from ...ops.rows import BANNED, LARGEST
from ...ops.stream import TILE
from ...registry.api import Ops
from ...registry.devices import may_be_recorded
from . import passes
from .allocation import empty_gradient
from .passes import Rows

_TILE_ROWS = 2048
_TILE_BYTES = 2**25


class Layer(NamedTuple):
    """A linear output layer."""

    #: [V, D]
    weight: Tensor
    bias: Tensor | None
    #: int64 [V]: the token of each column of the logits. The rows' tokens and masks then refer to columns.
    order: Tensor | None = None
    #: An int64 scalar that comes with `order`. Only this many columns, from the first on, are in some row's mask.
    num_needed: Tensor | None = None


def forward(hidden: Tensor, layer: Layer, rows: Rows, chunk_rows: int | None, ops: Ops | None) -> Tensor:
    """Return what `passes.forward` would give for the logits of the [N, D] hidden states."""
    row_ranges, column_ranges = _tiles(hidden, layer, chunk_rows)
    results = hidden.new_empty((4, len(hidden)), dtype=result_dtype(hidden))
    with _without_autocast(hidden.device):
        for part in row_ranges:
            by_tile = []
            for columns in column_ranges:
                logits = linear(hidden[part], *_weights(layer, columns, hidden.dtype))
                by_tile.append(passes.forward(logits, _rows_of_tile(rows, part, columns), None, ops))
                del logits
            results[:, part] = _merged(torch.stack(by_tile, dim=1), rows.temperature[part])
    return results.masked_fill_(rows.tokens < 0, 0)


def backward(
    hidden: Tensor,
    layer: Layer,
    rows: Rows,
    by_row: Tensor,
    wanted: Sequence[bool],
    chunk_rows: int | None,
    ops: Ops | None,
) -> list[Tensor]:
    """Return the gradients of the hidden states, the weight and the bias. Those that are not `wanted` are left out."""
    row_ranges, column_ranges = _tiles(hidden, layer, chunk_rows)
    wide = result_dtype(hidden)
    of_hidden = hidden.new_zeros(hidden.shape, dtype=wide) if wanted[0] else None
    of_weight = empty_gradient(layer.weight).zero_() if wanted[1] else None
    of_bias = layer.bias.new_zeros(layer.bias.shape) if wanted[2] and layer.bias is not None else None
    with _without_autocast(hidden.device):
        for columns in column_ranges:
            weight, bias = _weights(layer, columns, hidden.dtype)
            weight_sum = bias_sum = None
            for part in row_ranges:
                own_rows = _rows_of_tile(rows, part, columns)
                gradient = passes.backward(linear(hidden[part], weight, bias), own_rows, by_row[:, part], None, ops)
                if of_hidden is not None:
                    of_hidden[part] += gradient @ weight
                if of_weight is not None:
                    weight_sum = _plus(weight_sum, gradient.T @ hidden[part])
                if of_bias is not None:
                    bias_sum = _plus(bias_sum, gradient.sum(0, dtype=wide))
                del gradient
            for whole, total in ((of_weight, weight_sum), (of_bias, bias_sum)):
                if whole is not None and total is not None:
                    whole[_tokens_of(layer, columns)] = total.to(whole.dtype)
    gradients = None if of_hidden is None else of_hidden.to(hidden.dtype), of_weight, of_bias
    return [each for each in gradients if each is not None]


def _tiles(hidden: Tensor, layer: Layer, chunk_rows: int | None) -> tuple[list[slice], list[slice]]:
    """Return the ranges of rows and the ranges of columns. Each range of columns starts at a word of the masks."""
    (num_rows, width), num_columns = hidden.shape, len(layer.weight)
    if layer.num_needed is not None and not hidden.is_meta and not may_be_recorded(hidden.device.type):
        num_columns = min((int(layer.num_needed) // TILE + 1) * TILE, num_columns)
    height = chunk_rows or _TILE_ROWS
    # A tile's part of the weights is copied too, so that must also be small.
    step = max(_TILE_BYTES // (hidden.element_size() * max(min(height, num_rows), width, 1)) // TILE, 1) * TILE
    return (
        [slice(first, first + height) for first in range(0, num_rows, height)],
        [slice(first, min(first + step, num_columns)) for first in range(0, num_columns, step)],
    )


def _tokens_of(layer: Layer, columns: slice) -> slice | Tensor:
    return columns if layer.order is None else layer.order[columns]


def _weights(layer: Layer, columns: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    tokens = _tokens_of(layer, columns)
    return layer.weight[tokens].to(dtype), None if layer.bias is None else layer.bias[tokens].to(dtype)


def _rows_of_tile(rows: Rows, part: slice, columns: slice) -> Rows:
    """A token outside the tile becomes one beyond the tile's end, because a negative one would mean padding."""
    tokens = rows.tokens[part]
    tokens = torch.where(tokens >= columns.start, tokens - columns.start, (tokens >= 0) * (columns.stop + 1) - 1)
    mask = None if rows.mask is None else rows.mask[part, columns.start // 32 : -(-columns.stop // 32)]
    return Rows(tokens, rows.temperature[part], mask)


def _merged(by_tile: Tensor, temperature: Tensor) -> Tensor:
    """Turn the [4, tiles, N] results of the forward pass into the [4, N] results of whole rows."""
    logprobs, entropies, best, log_mass = by_tile
    overall_best = best.amax(0)
    log_masses = (best - overall_best.clamp(min=-LARGEST)) / temperature + log_mass
    overall_log_mass = log_masses.logsumexp(0).clamp(min=0)
    log_shares = log_masses - overall_log_mass
    terms = (log_shares.exp() * (entropies - log_shares)).masked_fill(log_shares == BANNED, 0)
    return torch.stack([(logprobs + log_shares).amax(0), terms.sum(0), overall_best, overall_log_mass])


def _plus(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.to(result_dtype(total)).add_(term)


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The hidden states already have the dtype to multiply in. The two passes may run under different settings."""
    return contextlib.nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
