"""All that the launch path knows of Triton's internals. Tests cover both ends of each range of releases below."""

import contextlib
from collections.abc import Iterable
from typing import Any

import triton
from triton.runtime import JITFunction, driver

from ...triton_builds import release
from .recording import Launch

_RELEASE = release(triton.__version__)
#: The releases whose compiled kernels we launch ourselves, by target. Any other gets Triton's ordinary launch.
_TESTED = {"cuda": ((3, 6), (3, 7), (3, 8), (3, 9)), "npu": ((3, 2),), "xpu": ((3, 3),)}
_HOOKS = triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel
#: Triton says that its compiler may run in several threads by offering this.
COMPILES_IN_THREADS = hasattr(triton, "AsyncCompileMode")


class _Sized(int):
    """While a profiler runs, Ascend's launcher asks every pointer for its tensor's shape."""

    def size(self) -> tuple[()]:
        return ()


def is_watched() -> bool:
    """Whether a profiler or a test expects to see every launch."""
    enter, leave = _HOOKS.launch_enter_hook, _HOOKS.launch_exit_hook
    hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    return bool(hooked) or getattr(JITFunction.run, "__globals__", None) is not vars(triton.runtime.jit)


def can_launch_directly() -> bool:
    """A simulator may need tensors, to check a kernel's accesses against their bounds."""
    active = driver.active
    takes_addresses = getattr(active, "takes_addresses", not hasattr(active, "stands_for"))
    return bool(takes_addresses) and _RELEASE in _TESTED.get(active.get_current_target().backend, ())


def address_type() -> type[int]:
    return _Sized if driver.active.get_current_target().backend == "npu" else int


def compile_launch(launch: Launch) -> Any:
    return launch.variant.run(*launch.args, grid=(launch.programs,), warmup=True, **launch.constants, **launch.options)


def direct_launch(launch: Launch) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    """A kernel whose `run` takes the grid, the stream and then the arguments, and what goes before and after those."""
    kernel = compile_launch(launch)
    kernel._init_handles()
    constants = tuple(launch.constants.values()) if _RELEASE > (3, 2) else ()
    return kernel, (kernel.function, kernel.packed_metadata, None, None, None), constants


def fix_cache_keys(variants: Iterable[Any]) -> None:
    """In Triton 3.6 a kernel's key in the disk cache depends on which kernels were hashed before it."""
    if (3, 6) <= _RELEASE < (3, 9):
        for variant in variants:
            with contextlib.suppress(
                Exception
            ):  # The interpreter has no keys, and a broken kernel fails when launched.
                variant.cache_key  # noqa: B018
