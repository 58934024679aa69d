"""A stand-in for torch_npu on a CPU: its own operators, and its rules for torch's.

The operators are written from the descriptions in its wheel, and refuse what those rule out. The rules come from the
source of Ascend's op-plugin (7.1 and 26.0) and of CANN's ops-math, for the Atlas A2 and A3.
"""

import contextlib
import math

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

SCHEMAS = {
    "npu_top_k_top_p": "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
    "npu_scatter_nd_update_": "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
}


def npu_top_k_top_p(logits, p=None, k=None):
    assert logits.dim() == 2 and (p is not None or k is not None)
    rising, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        assert (k.shape, k.dtype) == (logits.shape[:1], torch.int32)
        assert ((k >= 1) & (k <= min(1024, logits.shape[1]))).all()
        rising = rising.masked_fill(rising < rising.gather(1, logits.shape[1] - k[:, None].long()), -math.inf)
    if p is not None:
        assert (p.shape, p.dtype) == (logits.shape[:1], logits.dtype)
        assert ((p >= 0) & (p <= 1)).all()
        dropped = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        rising = rising.masked_fill(dropped, -math.inf)
    return torch.empty_like(logits).scatter_(-1, order, rising)


def npu_scatter_nd_update_(self, indices, updates):
    assert self.dtype == updates.dtype and self.dtype in (torch.float32, torch.float16)
    assert updates.shape == indices.shape[:-1] + self.shape[indices.shape[-1] :]
    assert ((indices >= 0) & (indices < torch.tensor(self.shape[: indices.shape[-1]]))).all()
    return self.index_put_(indices.unbind(-1), updates)


@contextlib.contextmanager
def registered(schemas=SCHEMAS):
    """Defines them under `torch.ops.npu`, where torch holds each call to its schema. Yields the names called."""
    called, library = set(), torch.library.Library("npu", "DEF")
    for name, function in (("npu_top_k_top_p", npu_top_k_top_p), ("npu_scatter_nd_update_", npu_scatter_nd_update_)):

        def recorded(*args, name=name, function=function):
            called.add(name)
            return function(*args)

        library.define(schemas[name])
        library.impl(name, recorded, "CPU")
    try:
        yield called
    finally:
        library._destroy()


_SHIFTS = {"__lshift__", "__ilshift__", "__rshift__", "__irshift__"}
# These have no kernel at all, so torch_npu copies their operands to the host.
NOT_ON_NPU = {"bitwise_left_shift", "bitwise_right_shift", "copysign", "fmax", "fmin", "nextafter", "scatter_reduce"}
# These upload a first operand that is a Python number, through a temporary that a graph's replay would read again.
_UPLOADS_A_NUMBER = {"add", "sub", "mul", "div", "floor_divide"}


class _KernelRules(TorchDispatchMode):
    def __init__(self, capturing):
        super().__init__()
        self.capturing = capturing

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        result = func(*args, **(kwargs or {}))
        if name in _SHIFTS:
            assert result.shape == args[0].shape, f"{name} gives its left operand's shape"
            assert result.dtype == args[0].dtype, f"{name} gives its left operand's dtype"
            assert not self.capturing, f"a graph cannot capture {name}"
        name = name.removesuffix("_")
        assert name not in NOT_ON_NPU, f"{name} runs on the host"
        if name in ("sort", "topk"):  # For `topk` this is a precaution: the source was only found for `sort`.
            assert args[0].is_floating_point(), f"{name} of integers runs on the AI CPU"
        if name == "cumsum":
            assert result.dtype != torch.int64, "cumsum of int64 runs on the AI CPU"
        if name in _UPLOADS_A_NUMBER and self.capturing:
            assert isinstance(args[0], torch.Tensor), f"a graph cannot capture {name} with a number on the left"
        return result


class _NoXorOperator(TorchFunctionMode):
    """`^` has only an old-style kernel, unlike `bitwise_xor`. On a CPU, torch dispatches the two alike."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert getattr(func, "__name__", "") not in ("__xor__", "__rxor__"), "a graph cannot capture __xor__"
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def rules(capturing=True):
    """Fails at any torch call that torch_npu would get wrong, run slowly, or be unable to capture."""
    with _KernelRules(capturing), _NoXorOperator() if capturing else contextlib.nullcontext():
        yield
