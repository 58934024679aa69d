"""The ops have no gradients. A caller who may be counting on one must hear of it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..ops import Op

#: The ops whose results a loss could be made of.
_SCORES = ("token_logprobs", "topk_logprobs", "entropy")
_CURE = "Use portable_sampling.replay_logprobs, or pass logits.detach()"


class _ChangedByAnOp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, op: str) -> Tensor:
        context.op = op
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError(f"{context.op} changed these logits in place, and has no gradient. {_CURE}")


def guard_gradient(op: Op, logits: Tensor) -> None:
    """For a call whose logits require a gradient. The call itself works as it would without."""
    if not torch.is_grad_enabled():
        return
    whole = logits if logits._base is None else logits._base
    if "logits" in op.writes and not whole.is_leaf:  # A leaf just has a new value.
        if torch.compiler.is_compiling():  # A backward that raised would do so while it is traced.
            logits.mul_(1).register_hook(lambda gradient: gradient * torch.nan)
        else:
            _ChangedByAnOp.apply(whole, op.name)  # type: ignore[no-untyped-call]
    elif op.name in _SCORES and not torch.compiler.is_compiling():
        warnings.warn(f"the result of {op.name} has no gradient. {_CURE}", stacklevel=5)
