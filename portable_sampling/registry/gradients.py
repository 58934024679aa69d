"""The ops have no gradients. These guards tell a caller who may be counting on one."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..ops import Op
from ..ops.catalog import Arguments

#: The ops whose results could be part of a loss.
_SCORES = ("token_logprobs", "topk_logprobs", "entropy")
_CURE = "Use portable_sampling.replay_logprobs, or pass logits.detach()"
#: The leaves that already have a hook, so that a buffer which is changed at every step gets only one.
_changed_leaves = WeakIdKeyDictionary()


def _refuse(op: str, *gradients: Tensor) -> NoReturn:
    """The message asks for a clone, because detached logits share their memory with the original."""
    raise RuntimeError(f"{op} changed these logits in place, and has no gradient. {_CURE}.clone()")


class _ChangedByAnOp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, op: str) -> Tensor:
        context.op = op
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        _refuse(context.op)


def guard_gradient(op: Op, logits: Tensor) -> None:
    """Guard a call whose logits require a gradient. The call itself runs as usual."""
    if "logits" in op.writes:
        _guard_change(op.name, logits)
    elif op.name in _SCORES and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        warnings.warn(f"the result of {op.name} has no gradient. {_CURE}", stacklevel=5)


def marking_the_write(run: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
    """Tell autograd that a kernel has changed the logits, as torch's own in-place ops do.

    A backward pass that needs their old values then raises, even if the op was given `logits.detach()`.
    """
    if torch.compiler.is_compiling():  # The custom op's schema says that it writes.
        return run

    def call(given: Arguments) -> Any:
        result = run(given)
        torch.autograd.graph.increment_version(given["logits"])
        return result

    return call


def _guard_change(op: str, logits: Tensor) -> None:
    whole = logits if logits._base is None else logits._base
    if torch.compiler.is_compiling():
        if torch.is_grad_enabled() and not whole.is_leaf:  # A backward cannot raise here: it would do so when traced.
            logits.mul_(1).register_hook(lambda gradient: gradient * torch.nan)
        return
    if not torch.is_grad_enabled():
        return
    if not whole.is_leaf:
        _ChangedByAnOp.apply(whole, op)  # type: ignore[no-untyped-call]
    elif (leaf := whole if whole.requires_grad else logits) not in _changed_leaves:
        _changed_leaves[leaf] = leaf.register_hook(functools.partial(_refuse, op))
