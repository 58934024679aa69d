"""Catching the calls that would make the host wait for an accelerator. It works on a CPU too."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .launches import watching_launches

# These never reach the dispatcher on a CPU, since the data is already there.
_AS_ARRAYS = ("numpy", "__array__")
_READS = ("tolist", "cpu", *_AS_ARRAYS)
_UPLOADS = ("tensor", "as_tensor", "asarray")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_TORCH = str(Path(torch.__file__).parent)


@contextlib.contextmanager
def watching_syncs(device: torch.device) -> Iterator[list[str]]:
    """Yields a list that gets a line for each sync: what it was, and where. On CUDA, torch's own detector raises."""
    found: list[str] = []
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        stack.enter_context(watching_launches(lambda launch: launch.run()))
        stack.enter_context(_Functions(found))
        stack.enter_context(_Dispatches(found, device))
        yield found


def _at_caller(what: str) -> str:
    frames = (f for f in reversed(traceback.extract_stack()) if not f.filename.startswith((_TORCH, __file__)))
    frame = next(frames)
    return f"{what}, at {frame.filename}:{frame.lineno}: {frame.line}"


class _Functions(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS:
            advice = " (give native code the address from Tensor.data_ptr instead)" * (name in _AS_ARRAYS)
            self._found.append(_at_caller(f"Tensor.{name} reads values back{advice}"))
        uploads = name in _UPLOADS and kwargs.get("device") is not None and args and not isinstance(args[0], Tensor)
        if uploads or name == "new_tensor":
            self._found.append(_at_caller(f"{name} copies from the host and waits for the copy"))
        return func(*args, **kwargs)


class _Dispatches(TorchDispatchMode):
    def __init__(self, found: list[str], device: torch.device) -> None:
        TorchDispatchMode.__init__(self)
        self._found, self._device = found, device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if reason := self._reason(func, args, kwargs, result):
            self._found.append(_at_caller(f"{func} {reason}"))
        return result

    def _reason(self, func: Any, args: Any, kwargs: Any, result: Any) -> str | None:
        name = func.overloadpacket.__name__
        if name in _INDEXING:
            by_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
            return "indexes with a boolean mask" if by_mask else None
        if name in ("copy_", "_to_copy"):
            source, blocking = args[name == "copy_"], not (kwargs.get("non_blocking") or any(args[2:]))
            crosses = isinstance(source, Tensor) and source.device.type != result.device.type
            return "copies between the host and the device, and waits" if crosses and blocking else None
        if not any(isinstance(arg, Tensor) and arg.device.type == self._device.type for arg in args):
            return None
        if torch.Tag.data_dependent_output in func.tags:
            return "reads a value back"
        if torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None:
            return "has a shape that depends on the data"
        return None
