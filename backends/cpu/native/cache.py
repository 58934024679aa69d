"""Compiling a kernel's entry point, or loading it from Numba's cache."""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.registry import cpu_target

import portable_sampling

from .functions import OPTIONS

_logger = logging.getLogger("portable_sampling")


@functools.cache
def _say(message: str) -> None:
    """Once in a process."""
    _logger.warning("portable-sampling: %s", message)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def _source_digest() -> str:
    core = Path(portable_sampling.__file__).parent
    folders = Path(__file__).parents[1], core / "ops", core / "stages"
    files = (file for folder in folders for file in sorted(folder.rglob("*.py")))
    return _digest(b"".join(file.read_bytes() for file in files))


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's own notices a change only in the function's file, and serves unchecked code when checks are on."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        super().__init__(kernel)
        # Each version of the code has files of its own. In shared ones, an index could name another's machine code.
        target = numba.__version__, cpu_target.target_context.codegen().magic_tuple(), bool(numba.config.BOUNDSCHECK)
        name = f"{self._impl.filename_base}-{_source_digest()}-{_digest(repr(target).encode())}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, _source_digest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first register everything that it can compile, which takes longer than all the loading.
        try:
            loaded = self._load_overload(signature, context)
        except Exception:  # A damaged file is replaced.
            loaded = None
            self.flush()
        if loaded is None:
            _say(f"compiling the cpu backend's kernels, a few seconds for each. They are kept in {self.cache_path}")
        return loaded

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            for file in Path(self.cache_path).glob(f"{self._impl.filename_base}-*"):
                if _source_digest() not in file.name:
                    file.unlink(missing_ok=True)
            super().save_overload(signature, compiled)
        except OSError as error:
            _say(f"the cpu backend's kernels cannot be kept in {self.cache_path}: {error.strerror}")


def compile_entry(entry: Callable[[int], None], kernel: Callable[..., Any]) -> Any:
    """`entry` compiled, which is kept under the name of the kernel that it calls."""
    # Symbols are named after functions, and must differ among the kernels that one process loads.
    entry.__module__, entry.__qualname__ = kernel.__module__, f"{kernel.__qualname__}_entry"
    dispatcher = numba.njit(nogil=True, **OPTIONS)(entry)
    try:
        dispatcher._cache = _Cache(kernel)
    except RuntimeError:
        _say("compiling the cpu backend's kernels. No folder can keep them: set NUMBA_CACHE_DIR to a writable one")
    dispatcher.compile((numba.types.int64,))
    dispatcher.disable_compile()
    return dispatcher
