"""`OutputLayer`: a model's last linear layer, prepared so that a step can draw from hidden states."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..batched.product import whole_product
from ..ops import OPS, checks
from ..ops.coarse_copy import CoarseCopy, coarse_copy
from ..registry.api import Ops
from ..registry.plan import signature_of
from ..stages.screening import check_layer

#: With fewer tokens for each channel, changing the basis of a hidden state costs most of what the copy saves.
_LEAST_TOKENS_PER_CHANNEL = 4
#: An accelerator's kernels use no matrix unit, so for more rows than this its library's whole product is quicker.
_MOST_ROWS_ON_A_DEVICE = 8
_LAYOUTS: dict[str, Any] = OPS["screen_logits"].kinds


class OutputLayer:
    """A model's output layer, for `Sampler.step(hidden, slots, head=layer)`.

    Its logits are `(hidden @ weight.T + bias) * scale` in float32. A step draws the token that those logits give, but
    computes only the few that can matter. The layer keeps an 8-bit copy of the weights for that purpose.

    Args:
        ops: the result of `select`.
        weight: [V, D], in float32, bfloat16 or float16. It is not copied, so each of its rows must be contiguous.
        bias: [V], in the dtype of `weight`. It is not copied either.
        scale: multiplies the logits. It must be positive.

    Example:
        >>> ops, weight = select("cpu"), torch.eye(4)
        >>> layer, sampler = OutputLayer(ops, weight), Sampler(ops, vocab_size=4, max_requests=1, max_len=8)
        >>> slot = sampler.add([1], SamplingParams(temperature=0))
        >>> sampler.step(torch.tensor([[0.0, 0.0, 9.0, 0.0]]), [slot], head=layer).tokens
        tensor([[2]])
    """

    def __init__(self, ops: Ops, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> None:
        if not isinstance(ops, Ops):
            raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
        if isinstance(weight, torch.nn.Module):
            raise TypeError(f"weight must be a tensor, not {type(weight).__name__}: pass the module's weight and bias")
        ops.planner.selection.require("screen_logits")
        self._ops, self._weight, self._bias = ops, weight, bias
        self._scale = values.as_float32(values.real("scale", scale))
        self._copy: CoarseCopy | None = None
        self._bind()
        self.refresh()

    @property
    def weight(self) -> Tensor:
        """The tensor that the layer was given."""
        return self._weight

    @property
    def bias(self) -> Tensor | None:
        """The bias that the layer was given, or None."""
        return self._bias

    @property
    def scale(self) -> float:
        """The factor of the logits, rounded to float32."""
        return self._scale

    @property
    def is_stale(self) -> bool:
        """Whether the weights are known to have changed since the last `refresh`. This waits for the device."""
        self.notice_changes()
        return self._copy is not None and self._was_usable and bool(self._copy.stale)

    @property
    def nbytes(self) -> int:
        """The memory of the 8-bit copy. It is 0 for a layer that always computes its whole product."""
        return sum(tensor.nbytes for tensor in self._copy or ())

    def __call__(self, hidden: Tensor) -> Tensor:
        """Compute every logit of [..., D] hidden states, in float32. Gradients flow through this call."""
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
            raise TypeError(f"hidden must be a floating-point tensor, not {getattr(hidden, 'dtype', type(hidden))}")
        if hidden.shape[-1:] != self._weight.shape[1:]:
            raise ValueError(f"hidden has shape {list(hidden.shape)}, but the layer has D = {self._weight.shape[1]}")
        return whole_product(hidden, self._weight, self._bias, self._scale)

    def __getstate__(self) -> dict[str, Any]:
        self.notice_changes()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy has its weights at another address, but they have not changed."""
        vars(self).update(state)
        self._bind()

    def refresh(self) -> None:
        """Remake the 8-bit copy after the weights have changed. It keeps its memory, so captured steps stay valid."""
        self._bind()
        weight = self._plain["weight"]
        if len(weight) >= _LEAST_TOKENS_PER_CHANNEL * weight.shape[1] and self._can_screen():
            self._copy = coarse_copy(weight, into=self._copy)
            self._was_usable = self._is_trusted = not self._copy.stale.item()
            if not self._was_usable:
                problem = "some weights of this OutputLayer are huge, infinite or NaN"
                warnings.warn(f"{problem}, so every step will compute all of its logits", RuntimeWarning, stacklevel=3)
            self._bind()

    def _can_screen(self) -> bool:
        """`eager` computes the whole product, and would never read a copy."""
        return self._ops.planner.selection.choices["screen_logits"].chain[0].backend != "eager"

    def _given(self) -> dict[str, Tensor]:
        return {"weight": self._weight} | ({} if self._bias is None else {"bias": self._bias})

    def _bind(self) -> None:
        """Check the tensors as they are now, and take the views of them that the op gets."""
        sizes: checks.Sizes = {}
        if self._copy is not None:
            sizes = {name: (size, "the 8-bit copy") for name, size in zip("VD", self._shape, strict=True)}
        given = self._given()
        for name, tensor in given.items():
            checks.check_tensor(name, tensor, _LAYOUTS[name], sizes, self._ops.device)
            if type(tensor.detach()) is not Tensor:
                raise TypeError(f"{name} must be a plain tensor, not a quantized or sharded {type(tensor).__name__}")
            if not checks.has_dense_rows(name, tensor):
                raise ValueError(
                    f"{name} is not copied, so its last dimension must have stride 1: pass a contiguous one"
                )
        check_layer(self._weight, self._bias, self._scale)
        self._shape: torch.Size = self._weight.shape
        self._plain: dict[str, Any] = {"bias": None, "scale": self._scale}
        self._plain |= {name: tensor.detach() for name, tensor in given.items()}
        self._screened = self._plain if self._copy is None else self._plain | self._copy._asdict()
        self._marks = self._current_marks()
        # It is part of the key of a step's plan.
        self.call_signature = (*self._screened, signature_of(self._screened.values()))

    def _current_marks(self) -> tuple[int, ...]:
        """These change when torch knows that the weights did. Inference tensors have no version counter."""
        weight, bias = self._weight, self._bias
        return (
            0 if weight.is_inference() else weight._version,
            weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
        )

    def notice_changes(self) -> None:
        """Stop using the copy if the host can tell that it is stale. Every step does this, so you need not."""
        if (marks := self._current_marks()) != self._marks:
            if self._copy is not None and marks[:2] != self._marks[:2]:
                self._copy.stale.fill_(1)
                self._warn_once()
            self._bind()

    def notice_staleness(self) -> None:
        """Warn if a step on a CPU has just found the copy stale. Every such step does this, so you need not."""
        if self._copy is not None and self._is_trusted and self._copy.stale.item():
            self._warn_once()

    def _warn_once(self) -> None:
        if self._is_trusted:
            self._is_trusted = False
            problem = "the weights of this OutputLayer have changed"
            warnings.warn(
                f"{problem}, so steps compute all logits until you call refresh()", RuntimeWarning, stacklevel=6
            )

    def screens(self, rows: int) -> bool:
        """Whether a step of this many rows uses the 8-bit copy."""
        return self._copy is not None and (self._ops.device.type == "cpu" or rows <= _MOST_ROWS_ON_A_DEVICE)

    def arguments(self, with_copy: bool) -> dict[str, Any]:
        """The arguments of `ops.screen_logits` that describe the layer, with or without its 8-bit copy."""
        arguments = self._screened if with_copy else self._plain
        if torch.compiler.is_compiling():  # A compiled step skips `notice_changes`, so it must take its own views.
            return arguments | {name: tensor.detach() for name, tensor in self._given().items()}
        return arguments


def check_head(head: object) -> None:
    if not isinstance(head, OutputLayer):
        raise TypeError(f"head must be an OutputLayer, not {type(head).__name__}: make one from the layer's weight")
