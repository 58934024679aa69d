"""A request's rows and tokens. Its text is two views: the history, and then the drafts that follow it."""

from portable_sampling.ops.tensors import MAX_DRAFTS

from ..native.functions import native
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints, Longs, as_indices
from .bitsets import fill

NONE = -1
_SEVERAL = -2
#: The scratch words that `path_to` needs.
PATH = MAX_DRAFTS


@native
def slot_of(slots: Indices, row: int, num_slots: int) -> int:
    """NONE for padding."""
    slot = slots[row]
    return int(slot if 0 <= slot < num_slots else NONE)


@native
def rows_of(row_starts: Indices, request: int, num_rows: int) -> tuple[int, int]:
    """A request's first row, and how many it has. Without `row_starts` request b has row b."""
    start, end = (row_starts[request], row_starts[request + 1]) if row_starts.given else (request, request + 1)
    start, end = min(max(start, 0), num_rows), min(max(end, 0), num_rows)
    return start, max(end - start, 0)


@native
def run_of(ids: Indices, vocab_size: int) -> Indices:
    """The ids before the first one outside the vocabulary."""
    length = 0
    while length < len(ids) and 0 <= ids[length] < vocab_size:
        length += 1
    return ids[:length]


@native
def find_owners(owners: Ints, row_starts: Indices) -> None:
    """Fill in each row's request, or NONE."""
    fill(owners, NONE)
    for request in range(len(row_starts) - 1):
        start, count = rows_of(row_starts, request, len(owners))
        fill(owners[start : start + count], request)


@native
def find_masks(masks: Ints, mask: IntMatrix, mask_rows: Indices) -> None:
    """Fill in what `mask_words` needs to know about each row. A row without a mask gets NONE."""
    fill(masks, NONE)
    for index in range(len(mask)):
        at = mask_rows[index] if mask_rows.given else index
        if 0 <= at < len(masks):
            masks[at] = index if masks[at] == NONE else _SEVERAL


@native
def mask_words(masks: Ints, mask: IntMatrix, row: int) -> Ints:
    """The words of a row that has a mask. A row that was named more than once gets none, which bans every token."""
    return mask[0][:0] if masks[row] == _SEVERAL else mask[masks[row]]


@native
def path_to(drafts: Indices, parents: Indices, step: int, vocab_size: int, path: Ints) -> Indices:
    """The drafts that lead to a request's row in a tree, written to `path`. A dead or spare row has none."""
    start, at = len(path), step - 1 if step <= len(drafts) else NONE
    while at >= 0:
        if not (0 <= drafts[at] < vocab_size and -1 <= parents[at] < at):
            return as_indices(path[:0])
        start -= 1
        path[start], at = drafts[at], parents[at]
    return as_indices(path[start:])


@native
def earlier_drafts(
    drafts: IndexMatrix, row_starts: Indices, parents: IndexMatrix, owners: Ints, row: int, vocab_size: int, path: Ints
) -> Indices:
    """`path` is PATH words of scratch, which hold a tree's result until the next call."""
    request = owners[row]
    if request == NONE:
        return row_starts[:0]
    step = row - max(row_starts[request], 0)
    if parents.given:
        return path_to(drafts[request], parents[request], step, vocab_size, path)
    return run_of(drafts[request], vocab_size)[:step]


@native
def ends_with(history: Ints, drafts: Indices, pattern: Ints, floor: int) -> bool:
    """Whether the text ends with the pattern, and the pattern starts at position `floor` or later."""
    start = len(history) + len(drafts) - len(pattern)
    if start < max(floor, 0):
        return False
    for at in range(len(pattern) - 1, -1, -1):
        position = start + at
        if pattern[at] != (history[position] if position < len(history) else drafts[position - len(history)]):
            return False
    return True


@native
def completes_bad_word(ids: Ints, offsets: Ints, word: int, output: Ints, drafts: Indices) -> int:
    """The id that would complete one of a slot's bad words, or NONE."""
    start, end = offsets[word], offsets[word + 1]
    if 0 <= start < end <= len(ids) and ends_with(output, drafts, ids[start : end - 1], 0):
        return int(ids[end - 1])
    return NONE


@native
def pad_run(tokens: Longs, count: int) -> int:
    """Fill a result's row with NONE after its first `count` tokens, and give that count back."""
    for at in range(count, len(tokens)):
        tokens[at] = NONE
    return count


@native
def is_listed(ids: Ints, token: int) -> bool:
    found = False
    for at in range(len(ids)):
        found |= ids[at] == token
    return found
