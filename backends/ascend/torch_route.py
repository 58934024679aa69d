"""The ops where there is no Triton: plain torch, with torch_npu's own operators wherever they meet our definition.

`npu_top_k_top_p_sample` and `multinomial` never do: their noise is not the seed's.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from portable_sampling.batched.integers import arange

from .. import eager
from ..collect import functions_in, implements
from ..eager import cuts
from .chips import is_a2_or_a3
from .native_cutoff import cut_top_p

_SPARSE_WRITERS = ("apply_logit_bias", "apply_min_tokens", "apply_bad_words", "apply_forced_tokens")
_ON_EVERY_CHIP = (torch.float32, torch.float16)  # `npu_scatter_nd_update_` takes these dtypes on every chip.


def route(chip: str) -> tuple[dict[str, Callable[..., Any]], dict[str, str]]:
    """Returns the function for each op, and the name of the native operator for each op that uses one."""
    functions = functions_in(eager.__name__)
    functions |= {name: _with_native_writes(functions[name]) for name in _SPARSE_WRITERS}
    native = dict.fromkeys(_SPARSE_WRITERS, "npu_scatter_nd_update_")
    if is_a2_or_a3(chip):
        functions["apply_top_k_top_p"] = apply_top_k_top_p
        native["apply_top_k_top_p"] = "npu_top_k_top_p for top-p alone"
    return functions, native


@implements
def apply_top_k_top_p(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    top_p_over: Tensor | None = None,
) -> None:
    """The native operator documents no k above 1,024. Only the device knows `top_k`, so those calls sort in torch."""
    if top_k is not None or top_p is None or min_p is not None:
        return cuts.apply_top_k_top_p(logits, slots, temperature, top_k, top_p, min_p, top_p_over)
    cut_top_p(logits, slots, temperature, top_p)


class _NativeWrites(TorchFunctionMode):
    """Sends `logits.scatter_(1, ids, values)` to the operator that writes only the named elements."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.scatter_ and args[0].dtype in _ON_EVERY_CHIP and args[0].dim() == 2 and args[1] == 1:
            logits, _, ids, values = args
            rows = arange(ids.shape[0], ids)[:, None].expand_as(ids)
            return torch.ops.npu.npu_scatter_nd_update_(logits, torch.stack((rows, ids), dim=-1), values)
        return func(*args, **(kwargs or {}))


def _with_native_writes(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        with _NativeWrites():
            function(*args, **kwargs)

    return call
