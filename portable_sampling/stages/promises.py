"""What the host has promised about the values in slot tables, which only the device can read."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import torch

Ranges = Mapping[str, range]

_promised: contextvars.ContextVar[Ranges | None] = contextvars.ContextVar("promised", default=None)


def promised_ranges() -> Ranges:
    """By table. A compiled call may run under any promise, so it relies on none."""
    return {} if torch.compiler.is_compiling() else _promised.get() or {}


def promise(bounds: Ranges) -> contextlib.AbstractContextManager[None]:
    """These, on top of the promises that already hold."""
    return _promising(bounds, keep=True)


def no_promises() -> contextlib.AbstractContextManager[None]:
    """Around a user's code, which may call the ops with tables of its own."""
    return _promising({}, keep=False) if promised_ranges() else contextlib.nullcontext()


@contextlib.contextmanager
def _promising(bounds: Ranges, keep: bool) -> Iterator[None]:
    token = _promised.set({**promised_ranges(), **bounds} if keep else bounds)
    try:
        yield
    finally:
        _promised.reset(token)
