"""`top_p_over`: which total top-p takes its share of. The engines disagree about that.

This stage has no op of its own. Top-k and min-p keep the same tokens wherever they run, so where the stage is not
fused, it is enough to run the top-p of its requests before the other cuts. That needs nothing new of a backend.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .. import values
from ..ops.catalog import Arguments
from ..ops.cuts import OVER_ALL, OVER_KEPT, OVER_TOP_K
from ..ops.state import STATE_LAYOUTS
from .base import Limits, setting
from .call import SampleCall, state_of
from .cuts import Cut

_ENTRIES = {"kept": OVER_KEPT, "top_k": OVER_TOP_K, "all": OVER_ALL}


def _total(name: str, given: Any) -> Any:
    values.one_of(name, given, tuple(_ENTRIES))
    return given


@dataclass(frozen=True, kw_only=True)
class TopPOverParams:
    #: What `top_p` is a share of. With "kept" it is what min-p and top-k left, as in vLLM. With "top_k" it is what
    #: top-k left before min-p, as in transformers and llama.cpp. With "all" it is the whole distribution, as in SGLang.
    top_p_over: Literal["kept", "top_k", "all"] = setting("kept", _total)


def changes_the_total(top_p_over: str, top_k: int, top_p: float, min_p: float) -> bool:
    """Whether these cuts can keep other tokens than they would with "kept"."""
    return top_p_over != "kept" and 0 < top_p < 1 and (min_p > 0 or (top_p_over == "all" and top_k > 1))


class TopPOver(Cut[Any]):
    name = "top_p_over"
    settings = TopPOverParams

    def __init__(self) -> None:
        super().__init__()
        self.own = {"top_p_over": STATE_LAYOUTS["lengths"]}

    def is_used(self, params: Any) -> bool:
        return changes_the_total(params.top_p_over, params.top_k, params.top_p, params.min_p)

    def entries(self, params: Any, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {"top_p_over": _ENTRIES[params.top_p_over] if self.is_used(params) else OVER_KEPT}

    def example(self, vocab_size: int) -> Arguments:
        return {"top_p_over": torch.tensor([OVER_KEPT, OVER_TOP_K, OVER_ALL, OVER_TOP_K], dtype=torch.int32)}

    def early_top_p(self, call: SampleCall) -> Arguments:
        """The arguments with which `apply_top_k_top_p` runs the top-p of the slots that use this stage."""
        top_k, top_p, (over_top_k, is_early) = call.state.top_k, call.state.top_p, self._slots(call)
        return {
            "logits": call.logits,
            "slots": call.slots,
            "temperature": call.cut_temperature,
            "top_k": None if top_k is None else top_k * over_top_k,
            "top_p": None if top_p is None else top_p.masked_fill(~is_early, 1.0),
        }

    def after_early_top_p(self, call: SampleCall) -> SampleCall:
        """The call with top-p turned off in the slots for which it has run."""
        if call.state.top_p is None:
            return call
        top_p = call.state.top_p.masked_fill(self._slots(call)[1], 1.0)
        return call.but(state=state_of(call.state.tensors() | {"top_p": top_p}, call.state.stages or {}))

    def _slots(self, call: SampleCall) -> tuple[Tensor, Tensor]:
        """For each slot: whether its total is what top-k left, and whether it uses this stage at all."""
        table = call.argument(self.name, "top_p_over")
        return table == OVER_TOP_K, (table == OVER_TOP_K) | (table == OVER_ALL)
