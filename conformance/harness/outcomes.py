"""How a case says that it did not pass."""


class Failure(Exception):
    """The backend is wrong. The message says where."""


class Skip(Exception):
    """The case cannot show anything here. The message says why."""


class Fallback(Exception):
    """Another backend would take this call."""
