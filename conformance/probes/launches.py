"""Watching Triton's kernel launches, which torch's dispatcher does not see."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import Tensor
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import _disable_current_modes

_LAUNCHERS = (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction"))
_VECTOR = 16


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Makes the launch, with these very arguments.
    run: Callable[[], Any]

    @property
    def name(self) -> str:
        return f"{self.kernel.fn.__module__}.{self.kernel.fn.__qualname__}"

    def variant(self) -> dict[str, str]:
        """What Triton compiles a kernel for, by argument. The interpreter compiles nothing, so this is worked out."""
        compiled = _as_compiled(self.kernel)
        values = dict(zip(compiled.arg_names, self.args, strict=False)) | self.kwargs
        parameters = {parameter.name: parameter for parameter in compiled.params}
        variant = {}
        for name, value in values.items():
            if name in ("grid", "warmup"):
                continue
            parameter = parameters.get(name)
            constant = parameter is None or parameter.is_constexpr
            variant[name] = repr(value) if constant else _specialization(value, parameter)
        return variant


@functools.cache
def _as_compiled(kernel: Any) -> Any:
    if hasattr(kernel, "params"):
        return kernel
    compiler = sys.modules["triton.runtime.jit"].JITFunction
    known = inspect.signature(compiler).parameters
    return compiler(kernel.fn, **{name: value for name, value in kernel.kwargs.items() if name in known})


def _specialization(value: Any, parameter: Any) -> str:
    by_value = not parameter.do_not_specialize
    by_alignment = by_value and not getattr(parameter, "do_not_specialize_on_alignment", False)
    if isinstance(value, tuple):
        return str([_specialization(item, parameter) for item in value])
    if isinstance(value, Tensor):
        return f"{value.dtype}" + ", aligned" * (by_alignment and value.data_ptr() % _VECTOR == 0)
    if type(value) is not int:
        return type(value).__name__
    if by_value and value == 1:
        return "1"
    width = parameter.annotation or ("i32" if -(2**31) <= value < 2**31 else "i64")
    return f"{width}" + f", a multiple of {_VECTOR}" * (by_alignment and value % _VECTOR == 0)


@contextlib.contextmanager
def watching_launches(watch: Callable[[Launch], Any]) -> Iterator[None]:
    """Hand every launch to `watch`, which decides whether to run it.

    What happens inside a launch is the device's business, so torch's modes do not see it.
    """
    thread = threading.local()  # `warm_up` compiles in several.

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            launch = functools.partial(original, kernel, *args, **kwargs)
            if getattr(thread, "inside", False):
                return launch()
            thread.inside = True
            try:
                with DisableTorchFunction(), _disable_current_modes():
                    return watch(Launch(kernel, args, kwargs, launch))
            finally:
                thread.inside = False

        return run

    with contextlib.ExitStack() as stack:
        for module, name in _LAUNCHERS:
            if launcher := getattr(sys.modules.get(module), name, None):
                stack.enter_context(mock.patch.object(launcher, "run", wrapped(launcher.run)))
        yield
