"""The last tokens of a row's text, and the repeats in them. A row costs what its own window holds."""

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.tensors import words_for

from ..native.functions import float32, native
from ..native.kernels import LaunchSpec
from ..native.separate import Separate
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, bits_of, load
from ..native.views import IndexMatrix, Indices, Ints, Logits
from .bitsets import WORD, fill
from .requests import NONE, PATH, earlier_drafts, find_owners

#: The scratch words that `give_room` needs for each token of the longest window.
WORDS_PER_TOKEN = 4


class Window(Struct):
    """A row's text, and the room in which a rule lists the tokens that it changes."""

    history: Ints
    drafts: Indices
    vocab_size: int

    ids: Ints
    #: A number for each entry of `ids`. A rule ends by turning them into floats.
    amounts: Ints
    #: Twice as many words as `ids` has.
    work: Ints
    #: A word for every 32 tokens of the vocabulary.
    buckets: Ints


new_window = constructor(Window)


@native
def capped(size: int, limit: int) -> int:
    """For `reach` and `longest`. None arrives as 0, which is no limit."""
    return min(size, limit) if limit > 0 else size


def longest_window(given: Arguments, history_width: int, reach: int | None) -> int:
    return capped(history_width + (0 if given["drafts"] is None else given["drafts"].shape[1]), reach or 0)


@native
def give_room(window: Window, scratch: Ints) -> None:
    size = len(scratch) // WORDS_PER_TOKEN
    window.ids, window.amounts, window.work = scratch[:size], scratch[size : 2 * size], scratch[2 * size :]


def window_spec(given: Arguments, rule: Separate) -> LaunchSpec:
    """For a rule's single op. Scratch that no row needs is never touched."""
    rows, width = given["logits"].shape[0], longest_window(given, given["history"].shape[1], given["reach"])
    scratch = PATH + rows + words_for(given["logits"].shape[1]) + WORDS_PER_TOKEN * width
    return LaunchSpec(scratch=scratch, jobs=rows, work=width, needs=(rule,))


@native
def set_up_window(window: Window, logits: Logits, row_starts: Indices, scratch: Ints) -> None:
    """Lay out the scratch of `window_spec`."""
    find_owners(scratch[PATH : PATH + len(logits)], row_starts)
    scratch, words = scratch[PATH + len(logits) :], -(-logits.width // WORD)
    window.vocab_size, window.buckets = logits.width, scratch[:words]
    give_room(window, scratch[words:])


@native
def begin_window(
    window: Window, row: int, history: Ints, drafts: IndexMatrix, starts: Indices, parents: IndexMatrix, scratch: Ints
) -> None:
    """Take a row's text, after `set_up_window` with the same scratch."""
    window.history = history
    window.drafts = earlier_drafts(drafts, starts, parents, scratch[PATH:], row, window.vocab_size, scratch[:PATH])


@native
def last_tokens(window: Window, size: int, reach: int) -> Ints:
    """The last `size` tokens of the text, or all if that is negative. With drafts, they are copied to `work`."""
    history, drafts = window.history, window.drafts
    length = len(history) + len(drafts)
    start = length - capped(length if size < 0 else min(size, length), reach)
    if len(drafts) == 0:
        return history[start:]
    tokens, held = window.work[: length - start], history[start:]
    for at in range(len(held)):
        tokens[at] = held[at]
    for at in range(len(held), len(tokens)):
        tokens[at] = drafts[start + at - len(history)]
    return tokens


@native
def after_previous(tokens: Ints, end: int, token: int) -> int:
    """The place after the token's last occurrence before `end`, or 0 if it has none."""
    while end >= LANES:
        x = load(tokens, end - LANES)  # A large id may equal others as a float, but the loop below is exact.
        if bits_of((x >= float32(token)) & (x <= float32(token))):
            break
        end -= LANES
    while end > 0 and tokens[end - 1] != token:
        end -= 1
    return end


@native
def list_repeats(window: Window, tokens: Ints, least: int, longest: int) -> int:
    """List each token, but the first, before which the text's last `least` or more tokens occur. Returns how many.

    A token's amount is the length of that repeat, up to `longest`. Ids outside the vocabulary are left out.

    This is the Z algorithm, run from the end, on just the places where a repeat can end. `start` and `end` are the
    distances between which the furthest match lies. Inside it the lengths repeat those already found, so no token is
    matched twice.
    """
    ids, amounts, size = window.ids, window.amounts, len(tokens)
    lengths, count, start, end, place = window.work[size:], 0, 0, 0, size
    while place > 1:
        place = after_previous(tokens, place - 1, tokens[size - 1]) if least > 0 else place - 1
        distance, most = size - place, min(longest, place)
        length = min(lengths[distance - start - 1], end - distance) if distance < end else 0
        while length < most and tokens[place - 1 - length] == tokens[size - 1 - length]:
            length += 1
        lengths[distance - 1] = length
        if distance + length > end:
            start, end = distance, distance + length
        if length >= least and 0 <= tokens[place] < window.vocab_size:
            ids[count], amounts[count], count = tokens[place], length, count + 1
    return count


@native
def merge_entries(window: Window, count: int, adds: bool) -> int:
    """Leave one entry for each id, with the sum or else the largest of its amounts. Returns how many are left.

    Each bucket has a linked list of entries. At most 32 ids share a bucket, so no text can make this slow.
    """
    ids, amounts, buckets, following, size = window.ids, window.amounts, window.buckets, window.work, 0
    if count:
        fill(buckets, NONE)
    for entry in range(count):
        token, amount = ids[entry], amounts[entry]
        bucket = token % len(buckets)
        kept = buckets[bucket]
        while kept != NONE and ids[kept] != token:
            kept = following[kept]
        if kept == NONE:
            ids[size], amounts[size], following[size] = token, amount, buckets[bucket]
            buckets[bucket], size = size, size + 1
        else:
            amounts[kept] = amounts[kept] + amount if adds else max(amounts[kept], amount)
    return size
