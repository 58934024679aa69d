"""Helpers that run our code before or after one of an engine's methods."""

import functools
from collections.abc import Callable
from typing import Any


def call_before(owner: Any, name: str, ours: Callable[..., None]) -> None:
    """Make every call of `owner.name` first call `ours` with the same arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        ours(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, both)


def call_after(owner: Any, name: str, ours: Callable[..., None]) -> None:
    """Make every call of `owner.name` then call `ours` with the same arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        ours(*args, **kwargs)
        return result

    setattr(owner, name, both)
