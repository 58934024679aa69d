"""The store of earlier outputs, which all requests share for suffix drafts.

The store is a ring buffer of tokens, with a lossy hash index from contexts to the places where they occur. A token's
*position* is its number in order of arrival, and `store_total` counts the tokens so far. Position p is kept at
`store_tokens[p % capacity]` until it is overwritten. A store of all zeros is empty.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .rows import example_ids, listed, live_rows

StoreTokens = Annotated[Tensor, t.Layout("capacity", torch.int32)]
StoreIndex = Annotated[Tensor, t.Layout("cells", torch.int64)]
StoreTotal = Annotated[Tensor, t.Layout("one", torch.int64)]

SPAN_BITS = 24
#: The most tokens in a store, or in a history that is searched.
MAX_SPAN = 1 << SPAN_BITS
MAX_CELLS = 2**30
MAX_TOTAL = 2**62
#: Replaces every id outside [0, 2^20), and ends each stored output. It matches nothing and is never drafted.
GAP = -1

#: A position is indexed under the context of each of these lengths, in one of that context's `WAYS` cells.
CONTEXTS = (1, 2, 4, 12)
WAYS = 16
HASH_MASK = 2**31 - 1
HASH_FACTORS = (0x2C1B3C6D, 0x297A2D39)


def scramble(x: int) -> int:
    """A hash of the low 31 bits. No step overflows an int64."""
    for factor in HASH_FACTORS:
        x = (x & HASH_MASK) * factor & HASH_MASK
        x = x ^ (x >> 15)
    return x


def with_gaps(ids: Tensor) -> list[int]:
    return [token if 0 <= token < t.MAX_VOCAB else GAP for token in ids.tolist()]


def total_of(store_total: Tensor) -> int:
    return min(max(int(store_total), 0), MAX_TOTAL)


def context_hashes(before: Sequence[int]) -> list[int]:
    """Hash the last tokens of `before`, once for each length in `CONTEXTS`. Missing tokens count as gaps."""
    newest_first = [*before[: -CONTEXTS[-1] - 1 : -1], *[GAP] * CONTEXTS[-1]][: CONTEXTS[-1]]
    terms = [scramble((token + 2) * WAYS + back) for back, token in enumerate(newest_first)]
    return [sum(terms[:length]) for length in CONTEXTS]


def way_of(position: int, level: int) -> int:
    """Choose one of a context's cells. The choice is hashed, so that periodic text does not keep using one cell."""
    return scramble((position & HASH_MASK) * len(CONTEXTS) + level) % WAYS


def cell_of(context_hash: int, way: int, cells: int) -> int:
    return scramble(context_hash + way) % cells


def check_store(given: Arguments) -> None:
    if (length := given["history"].shape[1]) > MAX_SPAN:
        raise ValueError(f"history has {length} tokens per slot; the limit is {MAX_SPAN}")
    for name, most in (("store_tokens", MAX_SPAN), ("store_index", MAX_CELLS), ("store_total", 1)):
        if given.get(name) is not None and not 1 <= (size := given[name].shape[0]) <= most:
            raise ValueError(f"{name} has {size} entries; the limit is 1 to {most}")


def example_store(vocab_size: int) -> Arguments:
    """Make a store that has wrapped around, and whose text continues the example batch's histories."""
    store = {
        "store_tokens": torch.zeros(16, dtype=torch.int32),
        "store_index": torch.zeros(128, dtype=torch.int64),
        "store_total": torch.zeros(1, dtype=torch.int64),
    }
    output = example_ids(vocab_size, [[1, 6, 2, 2, 7, 3, 5, 4]])
    store_outputs(torch.zeros(2, dtype=torch.int64), output, torch.tensor([0]), torch.tensor([8]), **store)
    return store


@op(writes=("store_tokens", "store_index", "store_total"), rule=check_store, example=example_store, optional=True)
def store_outputs(
    slots: t.RequestIndex,
    history: t.History,
    prompt_lengths: t.SlotInt,
    lengths: t.SlotInt,
    store_tokens: StoreTokens,
    store_index: StoreIndex,
    store_total: StoreTotal,
) -> None:
    """Append each slot's output to the store that `suffix_drafts` searches, in place.

    An output is `history[prompt_length:length]`. Outputs are appended in the order of `slots`, each followed by an
    entry that matches no token, and they overwrite the oldest tokens. An output with fewer than two tokens could not
    predict anything, so it is left out.

    `store_index` is a hash table. A token's place in the store is listed under four keys: the 1, 2, 4 and 12 tokens
    that come before it in the same output. If several places hash to one entry, the newest is kept.

    Every backend must fill the store alike. `store_total` counts the entries so far, and is first clamped to the range
    0 to 2^62. Entry p is kept at `store_tokens[p % capacity]`. The entry after an output is -1, and so is any id
    outside the range 0 to 2^20 - 1. Every token but an output's first is indexed as follows:

    - `h(x)` does this twice, with the factors 0x2C1B3C6D and then 0x297A2D39: `x = (x % 2^31) * factor % 2^31`, and
      then `x = x ^ (x >> 15)`.
    - The key of n tokens is the sum of `h((t + 2) * 16 + i)` for i from 0 to n - 1. Here t is the token i + 1 places
      back, or -1 before the output's start.
    - For key number j, from 0 to 3, the way is `h((p % 2^31) * 4 + j) % 16`. The entry `h(key + way) % cells` of
      `store_index` becomes the larger of its value and p.

    The store and a history may each have up to 2^24 entries, and the index up to 2^30.
    """
    total = total_of(store_total)
    for _, slot in live_rows(slots, history):
        output = with_gaps(listed(history, lengths, slot)[max(int(prompt_lengths[slot]), 0) :])
        if len(output) < 2:
            continue
        for offset, token in enumerate([*output, GAP]):
            store_tokens[(total + offset) % len(store_tokens)] = token
        for offset in range(1, len(output)):
            for level, context in enumerate(context_hashes(output[max(offset - CONTEXTS[-1], 0) : offset])):
                cell = cell_of(context, way_of(total + offset, level), len(store_index))
                store_index[cell] = max(int(store_index[cell]), total + offset)
        total += len(output) + 1
    store_total[0] = total
