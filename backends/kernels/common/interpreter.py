"""Running kernels in Triton's interpreter, which `TRITON_INTERPRET=1` turns on."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy

from .launch import Runtime

_prepared_modules: set[str] = set()


def interpreted(runtime: Runtime, keeps_shapes: bool = False) -> Runtime:
    """An operation costs the interpreter the same whatever its size, so by default it gets larger blocks."""
    runtime = dataclasses.replace(runtime, architecture="interpreter", guard=_without_repeated_work)
    return runtime if keeps_shapes else dataclasses.replace(runtime, block_tiles=512, row_tiles=128)


@contextlib.contextmanager
def _without_repeated_work() -> Iterator[None]:
    """Skips two steps that take two thirds of the interpreter's time, during our launches only.

    The interpreter patches `triton.language` again at every call of a device function, and it runs overflow tests whose
    results it never uses. This also corrects two places where Triton 3.6's interpreter differs from a device.
    """
    from triton import language
    from triton.runtime import interpreter  # Imported late, because this module is also loaded for real devices.

    function, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    call, options, reductions = function.__call__, builder.options, interpreter.ReduceOps
    plain_sum = reductions.sum

    def call_prepared(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__ in _prepared_modules:
            return self.rewrite()(*args, **kwargs)
        _prepared_modules.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    def wrapping_sum(self: Any, values: Any) -> Any:
        """Triton 3.6's interpreter would raise when a sum of integers overflows. On a device, it wraps around."""
        data = values.handle.data
        if data.dtype != numpy.int32:
            return plain_sum(self, values)
        return self.to_tensor(data.sum(self.axis, numpy.int32, keepdims=self.keep_dims), values.dtype)

    function.__call__, reductions.sum = call_prepared, wrapping_sum
    if hasattr(language, "condition"):  # Triton 3.6's interpreter would treat any `tl.condition` as true.
        language.condition.__bool__ = lambda self: bool(self.condition)
    if hasattr(options, "sanitize_overflow"):
        builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        with numpy.errstate(all="ignore"):  # Infinities are ordinary values here.
            yield
    finally:
        function.__call__, builder.options, reductions.sum = call, options, plain_sum
