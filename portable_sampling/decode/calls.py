"""The ops as a step calls them: by name, with every argument by position."""

from collections.abc import Callable
from typing import Any

from ..registry.selection import Ops


class Calls(dict[str, Callable[..., Any]]):
    """The ops for one kind of step. Each gets one kind of call from it, so only its first call is checked."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __missing__(self, name: str) -> Callable[..., Any]:
        def first_call(*args: Any) -> Any:
            self[name] = run = self._ops._chooser.dispatchers[name].prepared(*args)
            return run(*args)

        return first_call

    def __deepcopy__(self, memo: object) -> "Calls":
        return self  # It holds no tensor.


def checked_calls(ops: Ops) -> dict[str, Callable[..., Any]]:
    """The ops for any step."""
    return {name: dispatcher.call for name, dispatcher in ops._chooser.dispatchers.items()}
