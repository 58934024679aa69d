"""Running one C function on several threads.

None of Numba's threading layers will do. `workqueue` aborts when two Python threads use it, GNU OpenMP's ends a forked
child, and TBB is another package with a second pool, which would compete with torch's while that spins.
"""

import contextlib
import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

Task = ctypes.CFUNCTYPE(None, ctypes.c_int64)

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_importing_process = os.getpid()


def _is_forked(process: int) -> bool:
    """Linux also tells of a fork that came before this module's import."""
    with contextlib.suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        if int(flags) & _FORKED_WITHOUT_EXEC:
            return True
    return process != _importing_process


@functools.cache
def _openmp(process: int) -> Any:
    """What starts a parallel region on torch's own pool, or None. A forked child would wait for lost threads."""
    # On Linux torch calls the process's first definition, which is a preloaded runtime's if there is one.
    library = ctypes.CDLL(None if sys.platform == "linux" else torch._C.__file__)
    start = None if _is_forked(process) else getattr(library, "GOMP_parallel", None)
    if start is not None:
        start.restype, start.argtypes = None, (Task, ctypes.c_int64, ctypes.c_uint, ctypes.c_uint)
    return start


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="portable-sampling")


def run_on_threads(task: Any, argument: int, workers: int, memory: object) -> None:
    """Call `task(argument)` on up to torch's number of threads, this one included, and wait for all of them.

    The calls must share out their work, so that any one of them could do it all. They may use only `memory`.
    """
    process = os.getpid()
    if (start := _openmp(process)) is not None:
        start(task, argument, torch.get_num_threads(), 0)  # Any smaller team would make OpenMP end the other threads.
        return

    def help_out(held: object) -> None:  # Holding the memory keeps it valid even if the caller is interrupted.
        task(argument)

    helpers = []
    with contextlib.suppress(RuntimeError):  # No thread can start, as at the interpreter's exit.
        for _ in range(workers - 1):
            helpers.append(_pool(process).submit(help_out, memory))
    task(argument)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
