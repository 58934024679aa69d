"""The rules of the thinking budget, which the step ops follow.

A slot's whole state is one number, `opened`. It is the position of the first token inside the open thinking block, or
-1 if no block is open.
"""

from collections.abc import Sequence

CLOSED = -1
MAX_MARKER_TOKENS = 32
MAX_CLOSE_MARKERS = 8
MAX_CLOSE_ENTRIES = MAX_CLOSE_MARKERS * (MAX_MARKER_TOKENS + 1)


def ends_with(tokens: Sequence[int], pattern: Sequence[int], floor: int = 0) -> bool:
    """Whether `tokens` ends with the pattern, and the pattern starts at position `floor` or later."""
    start = len(tokens) - len(pattern)
    return start >= max(floor, 0) and list(tokens[start:]) == list(pattern)


def advance(opened: int, tokens: Sequence[int], start: Sequence[int], closers: Sequence[Sequence[int]]) -> int:
    """Return the state after the last of `tokens`. A start marker inside a block does not renew the budget."""
    if opened >= 0:
        return CLOSED if any(ends_with(tokens, marker, opened) for marker in closers) else opened
    return len(tokens) if ends_with(tokens, start) else opened


def is_inside(opened: int, length: int) -> bool:
    """Whether a block was open both before and after the last of `length` tokens, given the state after it."""
    return 0 <= opened < length


def forced_token(opened: int, budget: int, tokens: Sequence[int], end: Sequence[int]) -> int:
    """Return the token that must follow `tokens`, or -1. If the end marker has begun, it is continued."""
    if opened < 0 or budget < 0 or len(tokens) - opened < budget:
        return -1
    return end[max(made for made in range(len(end)) if ends_with(tokens, end[:made], opened))]
