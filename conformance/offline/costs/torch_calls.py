"""Counts the torch calls that would each launch a kernel on a device."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class TorchCalls(TorchDispatchMode):
    """Counts every torch op that is neither a view nor an allocation."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.count = 0
        #: The most elements of any tensor that a counted op took or returned.
        self.largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or "empty" in func.__name__):
            self.count += 1
            self.largest = max([self.largest, *(x.numel() for x in (*args, result) if isinstance(x, torch.Tensor))])
        return result
