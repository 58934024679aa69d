"""Watching Numba: the functions that Python calls, and whatever it compiles or loads from its cache."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def watching_calls(note: Callable[[str, dict[str, str]], None]) -> Iterator[None]:
    """Give `note` each called function's name, and the types that Numba compiles it for, by argument."""
    if (numba := sys.modules.get("numba")) is None:
        yield
        return
    original = numba.core.dispatcher.Dispatcher.__call__

    def call(dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(dispatcher.py_func).bind(*args, **kwargs).arguments
        # A function with declared signatures converts its arguments, and never compiles again.
        types = {name: str(numba.typeof(value)) for name, value in given.items()} if dispatcher._can_compile else {}
        note(_name(dispatcher), types)
        return original(dispatcher, *args, **kwargs)

    with mock.patch.object(numba.core.dispatcher.Dispatcher, "__call__", call):
        yield


@contextlib.contextmanager
def watching_compiles() -> Iterator[list[str]]:
    """Yields a list that says, once the block has ended, what Numba did besides running code."""
    found: list[str] = []
    if (event := sys.modules.get("numba.core.event")) is None:
        yield found
        return
    # A load from the cache has no event of its own, but it takes the compiler's lock.
    with event.install_recorder("numba:compile") as compiles, event.install_recorder("numba:compiler_lock") as locks:
        yield found
    started = (each.data for _, each in compiles.buffer if each.is_start)
    found += [f"compile {_name(data['dispatcher'])} for {data['args']}" for data in started]
    if locks.buffer and not found:
        found.append("load a function from its cache")


def _name(dispatcher: Any) -> str:
    return f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__qualname__}"
