"""Capturing a call and replaying it: in the device's own graph, or else on a tape that behaves like one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .launches import Launch, watching_launches

_GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph", "xpu": "XPUGraph"}
#: What `capture` uses on a device that has no graphs.
TAPE = "a tape of torch ops and kernel launches"


def capture(call: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None], str]:
    """The call's result, a function that fills it again from the inputs' present values, and what was used."""
    module = getattr(torch, device.type, None)
    if module is not None and (kind := getattr(module, _GRAPHS.get(device.type, ""), None)):
        graph = kind()
        with module.device(device), module.graph(graph):
            result = call()
        return result, graph.replay, kind.__name__
    tape = Tape()
    with watching_launches(tape.launch), tape:
        result = call()
    return result, tape.replay, TAPE


class Tape(TorchDispatchMode):
    """Like a device graph, it repeats the same work on the same memory, and none of the Python around it."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self._steps: list[Callable[[], Any]] = []

    def launch(self, launch: Launch) -> Any:
        self._steps.append(launch.run)
        return launch.run()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _pinned((args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        only_metadata = func.is_view or torch.Tag.inplace_view in func.tags
        if not only_metadata and "empty" not in func.overloadpacket.__name__:
            self._steps.append(functools.partial(_repeat, func, inputs, _pinned(result)))
        return result

    def replay(self) -> None:
        for step in self._steps:
            step()


def _pinned(value: Any) -> Any:
    """Views of the same memory that keep their present shapes."""
    return tree_map_only(Tensor, Tensor.detach, value)


def _repeat(func: Any, inputs: Any, outputs: Any) -> None:
    args, kwargs = inputs
    fresh = func(*args, **kwargs)
    for old, new in zip(tree_leaves(outputs), tree_leaves(fresh), strict=True):
        if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)
