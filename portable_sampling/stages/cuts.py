"""The stages of min-p, top-k and top-p."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import values
from ..ops import cuts
from ..ops.catalog import Arguments
from .base import BaseStage, Limits, Params, setting
from .call import SampleCall


class Cut(BaseStage[Params]):
    """A stage that needs a `Sampler` with `cuts=True`."""

    phase = "cut"

    def check(self, params: Params, limits: Limits) -> None:
        if not limits.cuts:
            raise self.refusal(params, "cuts=True")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return super().widths(limits) if limits.cuts else {}


@dataclass(frozen=True, kw_only=True)
class MinPParams:
    #: Keeps the tokens whose probability is at least this fraction of the best token's. 0 is off.
    min_p: float = setting(0.0, values.share)


class MinP(Cut[MinPParams]):
    name = "min_p"
    reference = cuts.apply_min_p
    settings = MinPParams


@dataclass(frozen=True, kw_only=True)
class TopKTopPParams:
    #: Keeps this many of the best tokens. 0 and -1 are off.
    top_k: int = setting(0, functools.partial(values.integer, least=-1))
    #: Keeps the fewest best tokens whose probabilities add up to this. 1 is off, and 0 keeps only the best token.
    top_p: float = setting(1.0, values.share)


class TopKTopP(Cut[TopKTopPParams]):
    name = "top_k_top_p"
    reference = cuts.apply_top_k_top_p
    settings = TopKTopPParams

    def __init__(self) -> None:
        super().__init__()
        self.own = {name: self.own[name] for name in ("top_k", "top_p")}

    def arguments(self, call: SampleCall) -> Arguments:
        """Min-p and `top_p_over` are stages of their own, so this one needs no backend to have those keywords."""
        return {name: value for name, value in super().arguments(call).items() if name not in ("min_p", "top_p_over")}

    def is_used(self, params: TopKTopPParams) -> bool:
        return params.top_k > 0 or params.top_p != 1

    def refusal(self, params: TopKTopPParams, needs: str) -> ValueError:
        return super().refusal(TopKTopPParams(top_k=max(params.top_k, 0), top_p=params.top_p), needs)

    def entries(self, params: TopKTopPParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        if params.top_p == 0:  # The op's top-p would keep every token that ties with the best.
            return {"top_k": 1, "top_p": 1.0}
        return {"top_k": params.top_k if 0 < params.top_k < limits.vocab_size else 0, "top_p": params.top_p}
