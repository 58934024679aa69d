"""What the stages need to know about an engine, where an adapter keeps their tables without a `Sampler`."""

from types import SimpleNamespace
from typing import Any

from ..values import MAX_LEN


def limits_for(vocab_size: int) -> Any:
    """Return what the rules and the cuts would otherwise read from a `Sampler`'s configuration."""
    return SimpleNamespace(vocab_size=vocab_size, max_len=MAX_LEN, cuts=True)
