"""Helpers that run our code before or after one of an engine's methods."""

import functools
from collections.abc import Callable
from typing import Any


def call_instead(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Make every call of `owner.name` go to `ours`, which gets the original method and then the call's arguments."""
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(lambda *args, **kwargs: ours(method, *args, **kwargs)))


def call_before(owner: Any, name: str, ours: Callable[..., None]) -> None:
    """Make every call of `owner.name` first call `ours` with the same arguments."""

    def both(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        ours(*args, **kwargs)
        return method(*args, **kwargs)

    call_instead(owner, name, both)


def call_with_result(owner: Any, name: str, ours: Callable[..., None]) -> None:
    """Make every call of `owner.name` then call `ours` with its result and the same arguments."""

    def both(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        ours(result, *args, **kwargs)
        return result

    call_instead(owner, name, both)


def call_after(owner: Any, name: str, ours: Callable[..., None]) -> None:
    """Make every call of `owner.name` then call `ours` with the same arguments."""
    call_with_result(owner, name, lambda _, /, *args, **kwargs: ours(*args, **kwargs))
