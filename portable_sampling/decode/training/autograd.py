"""The two passes as one differentiable function.

`torch.compile` sees each pass as a single custom op. If it traced them, it would unroll the loop over an output layer's
tiles, and keep every tile's logits for the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...batched.training import result_dtype
from ...ops.rows import BANNED
from ...registry.api import Ops
from ...registry.devices import is_exporting
from . import head, passes
from .head import Layer
from .passes import Rows

#: The logits or the hidden states, then the fields of a `Layer`, and then those of `Rows`.
Tensors = Sequence[Any]


class Replay(torch.autograd.Function):
    """Its arguments are `chunk_rows`, `ops` and the `Tensors`. It saves nothing of the logits' size but the logits."""

    @staticmethod
    def forward(context: Any, chunk_rows: int | None, ops: Ops | None, *tensors: Any) -> tuple[Tensor, Tensor]:
        if _is_opaque(tensors):
            results = torch.ops.portable_sampling.replay_logprobs_forward(list(tensors), chunk_rows)
        else:
            results = _forward(tensors, chunk_rows, ops)
        context.save_for_backward(results, *tensors)
        context.chunk_rows, context.ops = chunk_rows, ops
        context.wanted = [each is not None and each.requires_grad for each in tensors[:3]]
        return results[0].clone(), results[1].clone()

    @staticmethod
    def backward(context: Any, of_logprobs: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        results, *tensors = context.saved_tensors
        with torch.no_grad():
            incoming = torch.stack([of_logprobs.masked_fill(results[0] == BANNED, 0), of_entropy])
            arguments = tensors, context.chunk_rows, torch.cat([results[1:], incoming]), context.wanted
            if _is_opaque(tensors):
                gradients = list(torch.ops.portable_sampling.replay_logprobs_backward(*arguments))
            else:
                gradients = _backward(*arguments, context.ops)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():  # The caller passed `create_graph=True`.
            sources = of_logprobs, of_entropy, *tensors[:3]
            gradients = [_NotDifferentiable.apply(each, *sources) for each in gradients]  # type: ignore[no-untyped-call]
        own = [gradients.pop(0) if is_wanted else None for is_wanted in context.wanted]
        return None, None, *own, *[None] * (len(tensors) - len(own))


class _NotDifferentiable(torch.autograd.Function):
    """Links a gradient to the tensors that it depends on, and raises an error if autograd follows that link.

    torch's `once_differentiable` makes no such link. A second derivative would then silently lack this function's part.
    """

    @staticmethod
    def forward(context: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(context: Any, _: Tensor) -> None:
        raise RuntimeError("replay_logprobs has no second derivative: use torch's log_softmax for that")


def _is_opaque(tensors: Tensors) -> bool:
    """An exported program must run without this package, and a tensor subclass would not know the custom ops."""
    is_plain_tensor = type(tensors[0]) in (Tensor, torch.nn.Parameter)
    return torch.compiler.is_compiling() and is_plain_tensor and not is_exporting()


def _unpack(tensors: Tensors) -> tuple[Tensor, Layer | None, Rows]:
    return tensors[0], None if tensors[1] is None else Layer(*tensors[1:5]), Rows(*tensors[5:])


def _forward(tensors: Tensors, chunk_rows: int | None, ops: Ops | None = None) -> Tensor:
    inputs, layer, rows = _unpack(tensors)
    if layer is None:
        return passes.forward(inputs.detach(), rows, chunk_rows, ops)
    return head.forward(inputs, layer, rows, chunk_rows, ops)


def _backward(
    tensors: Tensors, chunk_rows: int | None, by_row: Tensor, wanted: Sequence[bool], ops: Ops | None = None
) -> list[Tensor]:
    inputs, layer, rows = _unpack(tensors)
    if layer is None:
        return [passes.backward(inputs.detach(), rows, by_row, chunk_rows, ops)]
    return head.backward(inputs, layer, rows, by_row, wanted, chunk_rows, ops)


def _fake_forward(tensors: Tensors, chunk_rows: int | None) -> Tensor:
    inputs, _, rows = _unpack(tensors)
    return inputs.new_empty((4, *rows.tokens.shape), dtype=result_dtype(inputs))


def _fake_backward(tensors: Tensors, chunk_rows: int | None, by_row: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, is_wanted in zip(tensors, wanted, strict=False) if is_wanted]


torch.library.custom_op(
    "portable_sampling::replay_logprobs_forward",
    _forward,
    mutates_args=(),
    schema="(Tensor?[] tensors, SymInt? chunk_rows) -> Tensor",
).register_fake(_fake_forward)
torch.library.custom_op(
    "portable_sampling::replay_logprobs_backward",
    _backward,
    mutates_args=(),
    schema="(Tensor?[] tensors, SymInt? chunk_rows, Tensor by_row, bool[] wanted) -> Tensor[]",
).register_fake(_fake_backward)
