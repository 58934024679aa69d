"""`OutputLayer`: a model's last linear layer, prepared so that a step can draw from hidden states."""

import inspect
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from .. import values
from ..batched.product import whole_product
from ..ops import OPS, checks
from ..ops.coarse_copy import CoarseCopy, checksums_of, coarse_copy
from ..registry.api import Ops
from ..registry.plan import signature_of
from ..stages.screening import check_layer
from .delivery.transfer import stream_module

#: With fewer tokens for each channel, changing the basis of a hidden state costs most of what the copy saves.
_LEAST_TOKENS_PER_CHANNEL = 4
#: An accelerator's kernels use no matrix unit, so for more rows than this its library's whole product is quicker.
_MOST_ROWS_ON_A_DEVICE = 8
#: An accelerator's `stale` flag is sent to the host once in this many steps.
_STEPS_PER_DOWNLOAD = 64
_LAYOUTS: dict[str, Any] = OPS["screen_logits"].kinds


class OutputLayer:
    """A model's output layer, for `Sampler.step(hidden, slots, head=layer)`.

    Its logits are `(hidden @ weight.T + bias) * scale` in float32. A step draws the token that those logits give, but
    computes only the few that can matter. The layer keeps an 8-bit copy of the weights for that purpose.

    Args:
        ops: the result of `select`.
        weight: an `nn.Linear` or an `nn.Embedding`, whose parameters the layer follows even if they are replaced. Or
            else a [V, D] tensor with contiguous rows. It must be float32, bfloat16 or float16, and is not copied.
        bias: [V], for a `weight` that is a tensor, and in its dtype. It is not copied either.
        scale: multiplies the logits. It must be positive.

    Example:
        >>> ops, weight = select("cpu"), torch.eye(4)
        >>> layer, sampler = OutputLayer(ops, weight), Sampler(ops, vocab_size=4, max_requests=1, max_len=8)
        >>> slot = sampler.add([1], SamplingParams(temperature=0))
        >>> sampler.step(torch.tensor([[0.0, 0.0, 9.0, 0.0]]), [slot], head=layer).tokens
        tensor([[2]])
    """

    def __init__(
        self, ops: Ops, weight: Tensor | torch.nn.Module, bias: Tensor | None = None, scale: float = 1.0
    ) -> None:
        if not isinstance(ops, Ops):
            raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
        if isinstance(weight, torch.nn.Module):
            _check_module(weight, bias)
        ops.planner.selection.require("screen_logits")
        self._ops, self._source, self._bias = ops, weight, bias
        self._scale = values.as_float32(values.real("scale", scale))
        self._copy: CoarseCopy | None = None
        #: Whether the host knows that the weights have changed since the last `refresh`.
        self.needs_refresh = self._is_usable = False
        self._steps = self._refreshes = 0
        self.refresh()

    @property
    def weight(self) -> Tensor:
        """The tensor that the layer was given, or the present weight of its module."""
        source = self._source
        return cast(Tensor, source.weight) if isinstance(source, torch.nn.Module) else source

    @property
    def bias(self) -> Tensor | None:
        """The bias that the layer was given, or the present bias of its module, or None."""
        return getattr(self._source, "bias", None) if isinstance(self._source, torch.nn.Module) else self._bias

    @property
    def scale(self) -> float:
        """The factor of the logits, rounded to float32."""
        return self._scale

    @property
    def is_stale(self) -> bool:
        """Whether the weights have changed since the last `refresh`. This reads them all, and waits for the device."""
        self.notice_changes()
        if self._copy is not None and self._is_usable and not self.needs_refresh:
            has_changed = (checksums_of(self._plain["weight"]) != self._copy.checksums).any()
            if self._copy.stale.bitwise_or_(has_changed).item():
                self._report_change()
        return self.needs_refresh

    @property
    def nbytes(self) -> int:
        """The memory of the 8-bit copy. It is 0 for a layer that always computes its whole product."""
        return sum(tensor.nbytes for tensor in self._copy or ())

    def __call__(self, hidden: Tensor) -> Tensor:
        """Compute every logit of [..., D] hidden states, in float32. Gradients flow through this call."""
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
            raise TypeError(f"hidden must be a floating-point tensor, not {getattr(hidden, 'dtype', type(hidden))}")
        if hidden.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"hidden has shape {list(hidden.shape)}, but the layer has D = {self.weight.shape[1]}")
        return whole_product(hidden, self.weight, self.bias, self._scale)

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
        if len(weight) < _LEAST_TOKENS_PER_CHANNEL * weight.shape[1] or not self._can_screen():
            return
        with torch.inference_mode(False):  # Inference tensors could not be changed outside that mode.
            if self._copy is None:
                self._refreshes_on_device = torch.zeros(1, dtype=torch.int32, device=weight.device)
            self._copy = coarse_copy(weight, into=self._copy)
            self._stale_on_host = self._copy.stale.cpu()
            if stream_module(weight.device) is not None:
                self._stale_on_host = self._stale_on_host.pin_memory()
        self._refreshes += 1
        self._refreshes_on_device.fill_(self._refreshes)
        self._is_usable, self.needs_refresh = not self._stale_on_host.item(), False
        self._bind()
        if not self._is_usable:
            problem = "some weights of this OutputLayer are huge, infinite or NaN"
            warnings.warn(f"{problem}, so every step will compute all of its logits", RuntimeWarning, stacklevel=3)

    def _can_screen(self) -> bool:
        """`eager` computes the whole product, and would never read a copy."""
        return self._ops.planner.selection.choices["screen_logits"].chain[0].backend != "eager"

    def _given(self) -> dict[str, Tensor]:
        return {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})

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
        check_layer(self.weight, self.bias, self._scale)
        self._shape: torch.Size = self.weight.shape
        self._plain: dict[str, Any] = {"bias": None, "scale": self._scale}
        self._plain |= {name: tensor.detach() for name, tensor in given.items()}
        self._screened = self._plain if self._copy is None else self._plain | self._copy._asdict()
        self._marks = self._current_marks()
        # It is part of the key of a step's plan.
        self.call_signature = (*self._screened, signature_of(self._screened.values()))

    def _current_marks(self) -> tuple[object, object]:
        """The first mark changes when torch knows that the weights did, and the second when the bias moves."""
        weight = self.weight
        version = 0 if weight.is_inference() else weight._version  # Inference tensors have no version counter.
        return (version, place_of(weight)), place_of(self.bias)

    def notice_changes(self) -> None:
        """Stop using the copy if the host can tell that it is stale. Every step calls this first."""
        if (marks := self._current_marks()) != self._marks:
            has_changed = marks[0] != self._marks[0]
            self._bind()
            if has_changed and self._is_usable:
                self._report_change()
        if self._copy is not None and self.needs_refresh:
            # If this is captured, it stops marking the copy after the next refresh.
            self._copy.stale.bitwise_or_(self._refreshes_on_device == self._refreshes)

    def notice_staleness(self) -> None:
        """Learn whether the device has found the copy stale, without waiting for it. Every step calls this last."""
        if self._copy is not None and self._is_usable and not self.needs_refresh:
            self._steps += 1
            if self._stale_on_host is not self._copy.stale and self._steps % _STEPS_PER_DOWNLOAD == 0:
                self._stale_on_host.copy_(self._copy.stale, non_blocking=True)
            if self._stale_on_host.item():
                self._report_change()

    def _report_change(self) -> None:
        if not self.needs_refresh:
            self.needs_refresh = True
            self._warn()

    def _warn(self) -> None:
        """The warning names the first caller outside this folder."""
        problem, level, frame = "the weights of this OutputLayer have changed", 1, inspect.currentframe()
        while frame is not None and frame.f_globals.get("__package__") == __package__:
            level, frame = level + 1, frame.f_back
        warnings.warn(f"{problem}, so steps compute all logits until you call refresh()", RuntimeWarning, level)

    def screens(self, rows: int) -> bool:
        """Whether a step of this many rows uses the 8-bit copy."""
        return self._copy is not None and (self._ops.device.type == "cpu" or rows <= _MOST_ROWS_ON_A_DEVICE)

    def arguments(self, with_copy: bool) -> dict[str, Any]:
        """The arguments of `ops.screen_logits` that describe the layer, with or without its 8-bit copy."""
        arguments = self._screened if with_copy else self._plain
        if torch.compiler.is_compiling():  # A compiled step skips `notice_changes`, so it must take its own views.
            return arguments | {name: tensor.detach() for name, tensor in self._given().items()}
        return arguments


def place_of(tensor: Tensor | None) -> object:
    """Which memory a tensor views."""
    return None if tensor is None else (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def _check_module(module: torch.nn.Module, bias: Tensor | None) -> None:
    """A LoRA wrapper, a quantized layer or a parametrized one computes something other than its `weight` says."""
    is_plain = type(module).forward in (torch.nn.Linear.forward, torch.nn.Embedding.forward)
    if not is_plain or "weight" not in dict(module.named_parameters(recurse=False)):
        raise TypeError(f"weight must be a tensor, a plain nn.Linear or an nn.Embedding, not {type(module).__name__}")
    if bias is not None:
        raise TypeError("a module brings its own bias: leave bias out, or pass the module's weight instead")


def check_head(head: object) -> None:
    if not isinstance(head, OutputLayer):
        raise TypeError(
            f"head must be an OutputLayer, not {type(head).__name__}: make one with OutputLayer(ops, lm_head)"
        )
