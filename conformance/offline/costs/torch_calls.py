"""Counts the torch calls that would each launch a kernel on a device."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class TorchCalls(TorchFunctionMode):
    """Counts every torch op that is neither a view nor an allocation.

    Only a dispatch mode sees the ops. But a sampler that finds one active assumes that its step is being captured, and
    takes another route. So the dispatch mode is active only inside each torch call.
    """

    def __init__(self) -> None:
        TorchFunctionMode.__init__(self)
        self.count = 0
        #: The most elements of any tensor that a counted op took or returned.
        self.largest = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _Ops(self):
            return func(*args, **(kwargs or {}))


class _Ops(TorchDispatchMode):
    def __init__(self, calls: TorchCalls) -> None:
        TorchDispatchMode.__init__(self)
        self._calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or "empty" in func.__name__):
            sizes = [each.numel() for each in (*args, result) if isinstance(each, torch.Tensor)]
            self._calls.count += 1
            self._calls.largest = max([self._calls.largest, *sizes])
        return result
