"""How a case says that it did not pass."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence


class Failure(Exception):
    """The backend is wrong. The message says where."""

    #: The request whose result the reference does not allow, if the failure is about one.
    request: int | None = None
    #: The element of the latest call that the failure is about: an argument's path or "result", and an index.
    element: tuple[str, tuple[int, ...]] | None = None
    #: True once the message lists the inputs that decided the failure.
    has_inputs = False

    def about(self, path: str, *index: int) -> "Failure":
        """Say whose inputs the message must list. Without an index, the fault may lie in any row."""
        self.element = path, index
        return self

    def add_inputs(self, lines: Iterable[str]) -> "Failure":
        self.args, self.has_inputs = ("\n  ".join((str(self), *lines)),), True
        return self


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


@contextlib.contextmanager
def part_of_a_draw(part: str, first_rows: Sequence[int]) -> Iterator[None]:
    """For a fused call whose results are judged as another op's. A failure lists the inputs of the fused call.

    `first_rows` has, for each request of that other op, its first row in the fused call.
    """
    try:
        yield
    except Failure as failure:
        difference = str(failure).partition("\n")[0]
        rows = () if failure.request is None else (first_rows[failure.request],)
        raise Failure(f"in the part that is {part}, {difference}").about("result", *rows) from None
