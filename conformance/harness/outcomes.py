"""How a case says that it did not pass."""

import contextlib
from collections.abc import Iterator


class Failure(Exception):
    """The backend is wrong. The message says where."""

    #: The request whose result the reference does not allow, if the failure is about one.
    request: int | None = None


class Skip(Exception):
    """The case cannot show anything here. The message says why."""


class Fallback(Exception):
    """Another backend would take this call."""


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Begin the message of a failure with these words. It stays the same failure, so its call can still be saved."""
    try:
        yield
    except Failure as failure:
        failure.args = (f"{where}{failure}",)
        raise
