"""How a case says that it did not pass."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .saved_call import Call


class Failure(Exception):
    """The backend is wrong. The message says where."""

    #: For a result that the reference does not allow: the call, and the request in it that is wrong.
    call: "Call | None" = None
    request: int | None = None


class Skip(Exception):
    """The case cannot show anything here. The message says why."""


class Fallback(Exception):
    """Another backend would take this call."""
