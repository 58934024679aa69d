"""An output layer's whole product in float32, without a float32 copy of its weights."""

import torch
from torch import Tensor

# The weights that are converted at a time. A CPU's chunk fits its cache, and a device's hides the cost of launches.
_HOST_CHUNK, _DEVICE_CHUNK = 2**18, 2**24
_MM_TAKES_DTYPE = hasattr(torch.ops.aten.mm, "dtype")


def whole_product(hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Return `(hidden @ weight.T + bias) * scale` in float32. Gradients flow through it."""
    if hidden.device.type != "meta" and torch.is_autocast_enabled(hidden.device.type):
        with torch.autocast(hidden.device.type, enabled=False):
            return whole_product(hidden, weight, bias, scale)
    if _has_float32_output(hidden, weight):
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    elif weight.dtype == torch.float32 or torch.compiler.is_compiling() or isinstance(weight.numel(), torch.SymInt):
        logits = hidden.float() @ weight.float().T
    else:
        hidden = hidden.float()
        rows = max((_HOST_CHUNK if weight.is_cpu else _DEVICE_CHUNK) // weight.shape[1], 1)
        logits = torch.cat([hidden @ part.float().T for part in weight.split(rows)], dim=-1)
    logits = logits if bias is None else logits + bias
    return logits if scale == 1 else logits * scale


def _has_float32_output(hidden: Tensor, weight: Tensor) -> bool:
    """Since torch 2.8, a GPU's product of 16-bit matrices can keep its float32 sums. That call has no gradient."""
    is_16_bit = hidden.is_cuda and hidden.dim() == 2 and hidden.dtype == weight.dtype != torch.float32
    needs_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return is_16_bit and not needs_gradient and _MM_TAKES_DTYPE
