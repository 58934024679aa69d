"""Log-probabilities, ranks and entropy."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host
from portable_sampling.batched.integers import arange, sort_integers
from portable_sampling.ops.rows import BANNED, LARGEST, clean, in_vocabulary
from portable_sampling.ops.stream import TILE
from portable_sampling.ops.tensors import ID_BITS

from ..collect import implements
from .host_or_device import chunks
from .tables import pick
from .tiles import as_tiles, best_of, row_sums, scores_of, tile_sums, weights_of


class _Survey:
    """What one pass over the logits finds: each tile's maximum, each row's normalizer, and the rank of `ranked`."""

    def __init__(self, logits: Tensor, ranked: Tensor | None = None) -> None:
        self._logits = logits
        self.maxima = logits.new_empty((logits.shape[0], -(-logits.shape[1] // TILE)), dtype=torch.float32)
        self.ranks, masses = logits.new_empty(logits.shape[0], dtype=torch.int64), torch.empty_like(self.maxima)
        for part in chunks(logits, logits.shape[1]):
            values = clean(logits[part])
            if ranked is not None:  # Exact in float32, which a CPU gives far faster than bool.
                self.ranks[part] = values.clone().ge_(ranked[part]).sum(1)
            tiles = as_tiles(values)
            self.maxima[part] = maxima = tiles.amax(2)
            masses[part] = tile_sums(weights_of(tiles.sub_(best_of(maxima)[..., None]), in_place=True))
        self._log_total = row_sums(masses).clamp(min=1).log()

    def logprobs(self, ids: Tensor) -> Tensor:
        logprobs = clean(pick(self._logits, ids)).sub_(best_of(self.maxima)).sub_(self._log_total)
        return logprobs.masked_fill_(~in_vocabulary(ids, self._logits.shape[1]), BANNED)


def _first_best(values: Tensor, k: int) -> Tensor:
    """The columns of the k best values, with equal ones in rising order."""
    if not on_host(values):
        return values.argsort(dim=1, descending=True, stable=True)[:, :k]
    # `topk` is quicker but leaves ties open, so it gets whole numbers that order as (value, -column) does.
    bits = (values + 0.0).view(torch.int32)  # The sum turns -0 into 0.
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long().bitwise_left_shift_(32).sub_(arange(values.shape[1], values))
    return keys.topk(min(k, values.shape[1])).indices


def _best_ids(logits: Tensor, maxima: Tensor, k: int) -> Tensor:
    """The k best tokens lie in the k tiles with the best maxima, so only those are ranked."""
    tiles, _ = sort_integers(_first_best(maxima, k), ID_BITS)
    ids = (tiles[..., None] * TILE + arange(TILE, logits)).flatten(1)
    return ids.gather(1, _first_best(clean(pick(logits, ids)).masked_fill_(ids >= logits.shape[1], BANNED), k))


@implements
def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return _Survey(logits).logprobs(token_ids)


@implements
def topk_logprobs(logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    survey = _Survey(logits, clean(pick(logits, tokens[:, None])))
    ids = logits.new_empty((logits.shape[0], 1 + k), dtype=torch.int64)
    ids[:, 0] = tokens
    if k:
        tiles = survey.maxima.shape[1]
        for part in chunks(logits, 4 * max(min(k, tiles) * TILE, tiles)):  # Its scratch is mostly int64.
            ids[part, 1:] = _best_ids(logits[part], survey.maxima[part], k)
    return ids, survey.logprobs(ids), survey.ranks * in_vocabulary(tokens, logits.shape[1])


@implements
def entropy(logits: Tensor) -> Tensor:
    result = logits.new_empty(logits.shape[0], dtype=torch.float32)
    for part in chunks(logits, logits.shape[1]):
        scores = scores_of(clean(logits[part])).clamp_(min=-LARGEST)  # Finite, since a weight of 0 multiplies it.
        weights = weights_of(scores)
        total = row_sums(weights).clamp(min=1)
        result[part] = (total.log() - row_sums(weights * scores) / total)[:, 0]
    return result
