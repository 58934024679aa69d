"""How a case says that it did not pass."""


class Failure(Exception):
    """The backend is wrong. The message says where."""

    #: The request whose result the reference does not allow, if the failure is about one.
    request: int | None = None


class Skip(Exception):
    """The case cannot show anything here. The message says why."""


class Fallback(Exception):
    """Another backend would take this call."""
