"""What a request's settings make of one position's most likely tokens, when the rest of the row is not known."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from .statistics import Array


class Order(NamedTuple):
    """Each cut is a threshold, so the engines' orders differ in only two ways."""

    engine: str
    #: Top-p is a share of what min-p and top-k left, of what top-k left, or of the whole row.
    top_p_over: Literal["kept", "top_k", "all"]
    temperature_last: bool = False


ORDERS = (
    Order("vLLM", "kept"),
    Order("transformers", "top_k"),
    Order("SGLang", "all"),
    Order("llama.cpp", "top_k", True),
)


@dataclass(frozen=True)
class Rule:
    """The settings of a request. The defaults are all off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    #: A token's id, its text, and its bias.
    bias: tuple[int, str, float] | None = None

    @property
    def body(self) -> dict[str, Any]:
        body = {name: value for name, value in vars(self).items() if value != getattr(PLAIN, name)}
        if bias := body.pop("bias", None):
            body["logit_bias"] = {str(bias[0]): bias[2]}
        return body

    @property
    def cuts(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p or not self.temperature)

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    def scores(self, texts: list[str], logprobs: Array, repeats: tuple[int, ...]) -> Array:
        """The logarithms of the tokens' weights in the draw."""
        counts = np.array(repeats or 0)
        scores: Array = logprobs - self.frequency_penalty * counts - self.presence_penalty * (counts > 0)
        if self.bias:
            scores += [self.bias[2] * (text == self.bias[1]) for text in texts]
        return scores / (self.temperature or 1)

    def num_kept(self, logprobs: Array, order: Order, margin: float) -> int:
        """How many of these tokens, which are in descending order, survive the cuts.

        With a positive margin, every doubt goes in a token's favour, and with a negative one against it. The doubts are
        the error in each log-probability, ties, and the tokens that are not listed.
        """
        temperature = 1.0 if order.temperature_last else self.temperature or 1.0
        by_top_k = by_min_p = np.ones(len(logprobs), dtype=bool)
        if top_k := self.top_k if self.temperature else 1:
            by_top_k = logprobs >= logprobs[top_k - (margin > 0)] - 2 * margin
        if self.min_p:
            by_min_p = logprobs >= logprobs[0] + temperature * math.log(self.min_p) - 2 * margin
        kept = by_top_k & by_min_p
        if self.top_p < 1:
            counted = {"kept": kept, "top_k": by_top_k, "all": np.ones_like(kept)}[order.top_p_over]
            weights = np.exp(logprobs / temperature)
            total = weights[counted].sum() + counted[-1] * _unlisted_weight(logprobs, temperature, margin > 0)
            ahead = (logprobs > logprobs[:, None] + 2 * margin) & ~np.eye(len(logprobs), dtype=bool)
            kept = kept & (ahead @ weights < self.top_p * total * math.exp(2 * margin / temperature))
            if margin < 0:  # Tokens that are not listed may tie with the last ones.
                kept &= logprobs > logprobs[-1] - 2 * margin
        return int(kept.sum())


PLAIN = Rule()


def unlisted_mass(logprobs: Array) -> float:
    return max(1 - float(np.exp(logprobs).sum()), 0.0)


def _unlisted_weight(logprobs: Array, temperature: float, at_most: bool) -> float:
    """A bound for a temperature of up to 1. No token that is left out is likelier than the last one listed."""
    if temperature < 1 and not at_most:
        return 0.0
    return unlisted_mass(logprobs) * math.exp(logprobs[-1] * (1 / temperature - 1))
