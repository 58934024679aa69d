"""Output layers and hidden states for `screen_logits`: ordinary ones, and ones that strain its bound."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from portable_sampling.ops.coarse_copy import BLOCK, CODE_OFFSET, ERROR, LEADING, SLACK, STEP, CoarseCopy, coarse_copy

from .batches import INF, NAN, Batch
from .exact import Random


class Layer(NamedTuple):
    """Everything is float32 until a case converts the weight and the bias."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None


def layer_for(batch: Batch) -> Layer:
    """A narrow layer whose logits are of the batch's styles. Its two last favourites are duplicates, and so tie."""
    shape, random = batch.shape, batch.random("layer")
    width = 21 if shape.vocab % 16 else 32
    hidden, weight = random.bell(shape.rows, width) / 4, random.bell(shape.vocab, width)
    bias = random.bell(shape.vocab) / 4
    # The first channel raises the favourites, and the second shifts every token alike.
    hidden[:, :2], weight[:, 0], weight[:, 1] = 0, 0, 1
    weight[batch.favourites, 0] = 1
    weight[batch.favourites[-1]], bias[batch.favourites[-1]] = weight[batch.favourites[-2]], bias[batch.favourites[-2]]
    for turn, style in enumerate(shape.styles):
        rows = hidden[turn :: len(shape.styles)]
        if style == "flat":
            rows /= 64
        elif style in ("peaked", "tied", "shifted", "holes"):
            rows[:, 0], rows[:, 1] = 12, 300 * (style == "shifted")
        elif style in ("dead", "infinite"):
            rows[:, 2] = NAN if style == "dead" else INF
    if "holes" in shape.styles:
        bias = torch.where(random.chance(0.4, shape.vocab), random.choice([NAN, -INF], shape.vocab), bias)
    return Layer(hidden, weight, bias)


def _by_token(copy: CoarseCopy, count: int) -> tuple[Tensor, Tensor]:
    """The first tokens' terms, and their whitened coordinates as the codes give them, in float64."""
    tables = copy.token_terms, copy.codes
    terms, words = (each.unflatten(1, (-1, BLOCK)).transpose(1, 2).flatten(0, 1)[:count] for each in tables)
    codes = words.contiguous().view(torch.uint8)[:, : len(copy.channel_scales)].double() - CODE_OFFSET
    return terms.double(), codes * terms[:, STEP, None]


def ranges_of(copy: CoarseCopy, hidden: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The middle and the radius of each dot product's range, for hidden states that are not rounded."""
    (terms, rounded), hidden = _by_token(copy, vocab_size), hidden.double()
    whitened, leading, mean = (hidden @ copy.basis.double().T).split([hidden.shape[1], LEADING, 1], dim=1)
    size = hidden.abs() @ copy.channel_scales.double()
    radius = whitened.norm(dim=1)[:, None] * terms[:, ERROR] + size[:, None] * terms[:, SLACK]
    return mean + leading @ terms[:, :LEADING].T + whitened @ rounded.T, radius


#: Each takes a random source, and the numbers of rows, tokens and channels.
STRAINS: dict[str, Callable[[Random, int, int, int], Layer]] = {}


def _strain(change: Callable[[Layer, Random], Layer | None]) -> None:
    """Add a layer that differs from a plain one, whose logits have a standard deviation of about 3."""

    def make(random: Random, rows: int, vocab_size: int, width: int) -> Layer:
        plain = Layer(random.bell(rows, width) * (2.25 / width**0.5), random.bell(vocab_size, width))
        return change(plain, random) or plain

    STRAINS[change.__name__.strip("_").replace("_", "-")] = make


@_strain
def _plain(layer: Layer, random: Random) -> None:
    """It has no strain."""


@_strain
def _huge_channels(layer: Layer, random: Random) -> None:
    """One channel is huge in the states, one in the weights, and one shifts every logit by hundreds."""
    layer.hidden[:, 0] *= 4096
    layer.weight[:, 0] /= 4096
    layer.hidden[:, 1] /= 4096
    layer.weight[:, 1] *= 4096
    layer.hidden[:, 2], layer.weight[:, 2] = 100, 3 + layer.weight[:, 2] / 64


@_strain
def _far_outliers(layer: Layer, random: Random) -> None:
    """Unused tokens lie 800 below the others, as in some real models, and one token is 100 times as long."""
    layer.hidden[:, 0] = 8
    layer.weight[-len(layer.weight) // 50 :, 0] = -100
    layer.weight[7] *= 100


@_strain
def _duplicate_and_zero_rows(layer: Layer, random: Random) -> None:
    weight = layer.weight
    weight.copy_(weight[random.integers(0, len(weight) // 6, len(weight))])
    weight[::5] = 0


@_strain
def _low_rank(layer: Layer, random: Random) -> None:
    layer.weight.copy_(layer.weight[:, :3].repeat(1, layer.weight.shape[1])[:, : layer.weight.shape[1]])


@_strain
def _all_rows_equal(layer: Layer, random: Random) -> None:
    layer.weight.copy_(layer.weight[:1].clone())


@_strain
def _flat_logits(layer: Layer, random: Random) -> None:
    layer.hidden.div_(1024)
    layer.hidden[0] = 0


@_strain
def _exact_ties(layer: Layer, random: Random) -> None:
    """Every logit is a small whole number, in any order of addition."""
    layer.weight.copy_(layer.weight.round().clamp(-1, 1))
    layer.hidden.copy_((layer.hidden * layer.hidden.shape[1] ** 0.5 / 3).trunc())


@_strain
def _wide_ranges(layer: Layer, random: Random) -> Layer:
    """The bias cancels nearly all of a large product, so each range is wider than the logits' spread."""
    shared = random.bell(layer.weight.shape[1]) * 32
    return Layer(layer.hidden + shared, layer.weight, -(layer.weight.double() @ shared.double()).float())


@_strain
def _tiny_and_huge_states(layer: Layer, random: Random) -> None:
    layer.hidden.mul_(random.deal([2.0**-140, 2.0**-70, 2.0**-28, 2.0**20, 2.0**70, 1.0], len(layer.hidden))[:, None])


@_strain
def _states_not_finite(layer: Layer, random: Random) -> None:
    layer.hidden[::2, 3] = random.deal([NAN, INF, -INF], len(layer.hidden[::2]))


@_strain
def _weights_not_finite(layer: Layer, random: Random) -> None:
    layer.weight[[3, 130, 131], [0, 1, 2]] = torch.tensor([NAN, INF, -INF])


@_strain
def _bias_not_finite(layer: Layer, random: Random) -> Layer:
    bias = random.choice([0.0, 0.0, NAN, -INF], len(layer.weight))
    bias[[5, 700]] = INF
    return layer._replace(bias=bias)


@_strain
def _worst_rounding(layer: Layer, random: Random) -> None:
    """Each state points along one token's rounding error, so that token's logit is near the top of its range."""
    weight = layer.weight.copy_(layer.weight.mul(16).round() / 16)  # These are exact in every dtype.
    copy, (rows, width) = coarse_copy(weight), layer.hidden.shape
    terms, rounded = _by_token(copy, rows)
    whitened, leading, mean = copy.basis.double().split([width, LEADING, 1])
    errors = torch.linalg.solve(whitened, weight[:rows] - mean - terms[:, :LEADING] @ leading, left=False) - rounded
    # The basis nearly drops the leading directions, and a state that reached along those would be huge.
    layer.hidden.copy_(errors / errors.std() * (3 / width**0.5) @ torch.linalg.pinv(whitened, rtol=0.1).T)
