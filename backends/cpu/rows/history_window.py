"""The last tokens of a row's text, and the repeats in them. A row costs what its own window holds."""

from portable_sampling.ops.catalog import Arguments

from ..native.functions import native
from ..native.kernels import LaunchSpec
from ..native.structs import Struct, constructor
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints, Logits
from .requests import PATH, earlier_drafts, find_owners


class Windows(Struct):
    drafts: IndexMatrix
    row_starts: Indices
    parents: IndexMatrix
    vocab_size: int
    #: The drafts before the row that `window_of` last took.
    num_drafts: int

    # Scratch.
    path: Ints
    owners: Ints
    tokens: Ints
    repeats: Ints


new_windows = constructor(Windows)


@native
def capped(size: int, limit: int) -> int:
    """For `reach` and `longest`. None arrives as 0, which is no limit."""
    return min(size, limit) if limit > 0 else size


def window_spec(given: Arguments, scratch: int = 0) -> LaunchSpec:
    """Each worker has scratch for `Windows`, and `scratch` words more. What no row needs is never touched."""
    rows, most_drafts = given["logits"].shape[0], 0 if given["drafts"] is None else given["drafts"].shape[1]
    width = capped(given["history"].shape[1] + most_drafts, given["reach"] or 0)
    return LaunchSpec(scratch=PATH + rows + 2 * width + scratch, jobs=rows, work=width)


@native
def set_up_windows(
    windows: Windows,
    logits: Logits,
    history: IntMatrix,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    reach: int,
    scratch: Ints,
) -> Ints:
    """Returns what is left of the scratch."""
    windows.drafts, windows.row_starts, windows.parents, windows.vocab_size = drafts, row_starts, parents, logits.width
    width = capped(history.width + drafts.width, reach)
    windows.path, scratch = scratch[:PATH], scratch[PATH:]
    windows.owners, scratch = scratch[: len(logits)], scratch[len(logits) :]
    windows.tokens, scratch = scratch[:width], scratch[width:]
    windows.repeats, scratch = scratch[:width], scratch[width:]
    find_owners(windows.owners, row_starts)
    return scratch


@native
def window_of(windows: Windows, row: int, history: Ints, size: int) -> Ints:
    """The last `size` tokens of a row's text, or all if that is negative. Newest first, until the next call."""
    drafts = earlier_drafts(
        windows.drafts, windows.row_starts, windows.parents, windows.owners, row, windows.vocab_size, windows.path
    )
    windows.num_drafts, length = len(drafts), len(history) + len(drafts)
    tokens = windows.tokens[: length if size < 0 else min(size, length)]
    for back in range(min(len(drafts), len(tokens))):
        tokens[back] = drafts[len(drafts) - 1 - back]
    for back in range(len(drafts), len(tokens)):
        tokens[back] = history[length - 1 - back]
    return tokens


@native
def repeat_lengths(windows: Windows, tokens: Ints, longest: int) -> Ints:
    """For each token: how many of those before it in the text equal the text's last ones, up to `longest`.

    This is the Z algorithm. `tokens[start:end]` is the match that reaches furthest, and inside it the lengths repeat
    those already found, so no token is matched twice.
    """
    repeats, start, end = windows.repeats[: len(tokens)], 0, 0
    for first in range(1, len(tokens) + 1):
        length = min(repeats[first - start - 1], end - first) if first < end else 0
        most = min(longest, len(tokens) - first)
        while length < most and tokens[first + length] == tokens[length]:
            length += 1
        repeats[first - 1] = length
        if first + length > end:
            start, end = first, first + length
    return repeats
