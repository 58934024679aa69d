"""`mark_rows`."""

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.marks import CONTEXT_DOMAIN, MARK_WORDS, VLLM, WORD
from portable_sampling.stages.watermark import IN_OUTPUT, KEY_STREAM, NOWHERE

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints, Longs
from ..rows.bitsets import fill
from ..rows.history_window import after_previous
from ..rows.murmur import murmur_finish, murmur_mix
from ..rows.noise import WORDS_AT_ONCE, philox_words
from ..rows.requests import NONE, PATH, earlier_drafts, ends_with, find_owners, slot_of


@native
def _is_repeated(history: Ints, drafts: Indices, context: Ints, first: int) -> bool:
    """Whether any token from position `first` on follows this context. The text is the history and then the drafts."""
    width, end = len(context), len(history) + len(drafts)
    for place in range(max(first, len(history)), end):
        if ends_with(history, drafts[: place - len(history)], context, 0):
            return True
    searched = history[first - 1 :]
    place = after_previous(searched, len(searched) - 1, context[width - 1])
    while place > 0 and not ends_with(history[: first - 1 + place], drafts[:0], context, 0):
        place = after_previous(searched, place - 1, context[width - 1])
    return bool(place > 0)


@native
def _hash_with_philox(state: Ints, context: Ints, key: int, words: Ints) -> None:
    state[0], state[1] = CONTEXT_DOMAIN, len(context)
    for first in range(0, len(context), 4):
        for at in range(4):
            state[at] ^= context[first + at] if first + at < len(context) else WORD - at
        philox_words(words, 0, key ^ first, state[0], state[1], state[2], state[3], WORD)
        for at in range(4):
            state[at] = words[at]


@native
def _hash_with_murmur(context: Ints) -> int:
    state = 0
    for at in range(len(context)):
        state = murmur_mix(state, context[at])
    return int(murmur_finish(state, len(context)))


@native
def _murmur_coin(keys: Longs, hashed: int) -> int:
    state = 0
    for at in range(2):
        state = murmur_mix(murmur_mix(state, keys[at]), keys[at] >> 32)
    return int(murmur_finish(murmur_mix(state, hashed), 5))


def _spec(given: Arguments) -> LaunchSpec:
    rows, results = given["slots"].shape[0], {"marks": (torch.int32, (given["slots"].shape[0], MARK_WORDS))}
    scratch, (_, max_len) = PATH + WORDS_AT_ONCE + rows + given["context_width"], given["history"].shape
    return LaunchSpec(results=results, scratch=scratch, jobs=rows, work=min(given["max_history"] or max_len, max_len))


@kernel(_spec)
def mark_rows(
    jobs: Jobs,
    slots: Indices,
    marked: Ints,
    seeds: Longs,
    history: IntMatrix,
    prompt_lengths: Ints,
    lengths: Ints,
    keys: Longs,
    vocab_size: int,
    scheme: int,
    context_width: int,
    deduplicate: int,
    max_history: int,
    first_key_share: float,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    marks: IntMatrix,
    scratch: Ints,
) -> None:
    path, words, scratch = scratch[:PATH], scratch[PATH : PATH + WORDS_AT_ONCE], scratch[PATH + WORDS_AT_ONCE :]
    owners, scratch = scratch[: len(slots)], scratch[len(slots) :]
    find_owners(owners, row_starts)
    for row in jobs:
        mark, slot = marks[row], slot_of(slots, row, len(marked))
        fill(mark, 0)
        if slot == NONE or marked[slot] == 0:
            continue
        past = history[slot][: lengths[slot]]
        earlier = earlier_drafts(drafts, row_starts, parents, owners, row, vocab_size, path)
        end, first_in_output = len(past) + len(earlier), max(prompt_lengths[slot], 0) + context_width * (scheme == VLLM)
        if end < (first_in_output if scheme == VLLM else 1):
            continue
        context = scratch[: min(context_width, end)]
        for at in range(len(context)):
            place = end - len(context) + at
            context[at] = past[place] if place < len(past) else earlier[place - len(past)]
        first = max(first_in_output if deduplicate == IN_OUTPUT else 0, end - max_history if max_history else 0)
        if deduplicate != NOWHERE and _is_repeated(past, earlier, context, max(first, context_width)):
            continue

        if scheme == VLLM:
            philox_words(words, 0, seeds[slot], 0, end, KEY_STREAM, 0, WORD)
            coin = words[0] & WORD
        else:
            mark[3] = _hash_with_murmur(context)
            coin = _murmur_coin(keys, mark[3])
        key = keys[0 if coin < int(first_key_share * 2.0**32) else 1]
        mark[0], mark[1], mark[2] = scheme, key, key >> 32
        if scheme == VLLM:
            _hash_with_philox(mark[3:], context, key, words)
