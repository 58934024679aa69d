"""Compiles recorded launches and finds their entry points. No other module depends on the details of Triton."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import triton
from triton.runtime import JITFunction

from ...triton_builds import at_least
from .recording import Launch

#: On NVIDIA GPUs, these releases have their kernels' launchers called directly. Tests cover the first and the last.
_IS_TESTED_RELEASE = at_least(triton.__version__, 3, 6) and not at_least(triton.__version__, 3, 10)
_HOOKS = triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel
_JIT_MODULE = vars(triton.runtime.jit)
#: A Triton that has this class allows its compiler to run in several threads.
COMPILES_IN_THREADS = hasattr(triton, "AsyncCompileMode")

#: Compiled kernels by driver, device and variant. Triton unloads a kernel that nothing holds, so none is ever dropped.
_kernels: dict[Hashable, Any] = {}


class _SizedAddress(int):
    """While a profiler runs, Ascend's launcher asks every pointer for its tensor's shape."""

    def size(self) -> tuple[()]:
        return ()


def is_watched() -> bool:
    """Whether a profiler or a test expects every launch to take Triton's ordinary route, with real tensors."""
    enter, leave = _HOOKS.launch_enter_hook, _HOOKS.launch_exit_hook
    hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    return bool(hooked) or getattr(JITFunction.run, "__globals__", None) is not _JIT_MODULE


def takes_addresses(driver: Any) -> bool:
    """Real drivers take a pointer as a number. A simulator needs the tensor, to check accesses against its bounds."""
    return getattr(driver, "takes_addresses", not hasattr(driver, "stands_for"))


def address_type(driver: Any) -> type[int]:
    return _SizedAddress if _target(driver) == "npu" else int


def variant_key(launch: Launch, driver: Any) -> Hashable:
    """Returns a key that is equal for two launches only if Triton would run the same compiled kernel for both.

    It is much quicker to build than Triton's own key. It can ignore alignment, because `Kernel` has a separate
    `triton.jit` function for aligned arguments.
    """
    args = launch.args
    dtypes = [args[place].dtype for place in launch.types.pointers]
    # Triton passes an integer in 32 bits if it fits, and AMD's does the same for the offsets from a pointer.
    wide = [(place, args[place] >= 2**63) for place in launch.types.integers if not -(2**31) <= args[place] < 2**31]
    if _target(driver) == "hip":
        wide += [(place, False) for place in launch.types.pointers if args[place].ptr_range() >= 2**31]
    return id(launch.function), launch.types, repr(launch.options), *launch.constants.values(), *dtypes, *wide


def compile_launch(launch: Launch, driver: Any, device: Hashable) -> Any:
    """Returns the launch's compiled kernel. The driver must be the active one, and the device the current one."""
    key = driver, device, variant_key(launch, driver)
    if (kernel := _kernels.get(key)) is None:
        kernel = launch.function.run(
            *launch.args, grid=(launch.programs,), warmup=True, **launch.constants, **launch.options
        )
        kernel = _kernels.setdefault(key, kernel)
    return kernel


def entry_point(
    launch: Launch, driver: Any, device: Hashable
) -> tuple[Callable[..., None], tuple[Any, ...], Iterable[Any]]:
    """Returns `run`, `before` and `after`, such that `run(x, y, z, stream, *before, *args, *after)` launches."""
    kernel = compile_launch(launch, driver, device)
    if _target(driver) == "cuda" and _IS_TESTED_RELEASE:
        # Reading `run` loads the kernel, which sets `function`. Its bound method is quicker to call than the object.
        run = kernel.run.__call__
        return run, (kernel.function, kernel.packed_metadata, None, None, None), launch.constants.values()

    # This is Triton's public interface. It costs a little more, because it also serves the profilers' hooks.
    launch_on_grid = kernel[launch.programs, 1, 1]
    # Since Triton 3.3, a compiled kernel also takes the constants.
    after = [value for name, value in launch.constants.items() if name in kernel.src.signature]
    return lambda x, y, z, stream, *args: launch_on_grid(*args, stream=stream), (), after


def fix_cache_keys(functions: Iterable[Any]) -> None:
    """Hashes kernels in a fixed order. In Triton 3.6, a kernel's key on disk depends on which were hashed before it."""
    if at_least(triton.__version__, 3, 6) and not at_least(triton.__version__, 3, 9):
        for function in functions:
            # The interpreter has no keys, and a broken kernel reports its error when it is launched.
            with contextlib.suppress(Exception):
                function.cache_key  # noqa: B018


@functools.cache
def _target(driver: Any) -> str:
    return str(driver.get_current_target().backend)
