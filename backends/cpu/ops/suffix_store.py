"""Appending to the store of earlier outputs, and the hashes of its index."""

from numba.extending import register_jitable

from portable_sampling.ops.suffix_store import CONTEXTS, GAP, MAX_TOTAL, WAYS, cell_of, scramble, way_of
from portable_sampling.ops.tensors import MAX_VOCAB

from ..native.functions import native
from ..native.kernels import kernel
from ..native.views import Indices, IntMatrix, Ints, Longs
from ..rows.requests import NONE, slot_of

for _function in (scramble, way_of, cell_of):
    register_jitable(_function)


@native
def or_gap(token: int) -> int:
    return token if 0 <= token < MAX_VOCAB else GAP


@native
def total_of(store_total: Longs) -> int:
    return int(min(max(store_total[0], 0), MAX_TOTAL))


@native
def context_hash(before: Ints, length: int) -> int:
    """Of the last `length` tokens. Missing ones count as gaps."""
    hashed = 0
    for back in range(length):
        token = or_gap(before[len(before) - 1 - back]) if back < len(before) else GAP
        hashed += scramble((token + 2) * WAYS + back)
    return hashed


@kernel()
def store_outputs(
    slots: Indices,
    history: IntMatrix,
    prompt_lengths: Ints,
    lengths: Ints,
    store_tokens: Ints,
    store_index: Longs,
    store_total: Longs,
) -> None:
    total = total_of(store_total)
    for request in range(len(slots)):
        slot = slot_of(slots, request, len(history))
        if slot == NONE:
            continue
        output = history[slot][prompt_lengths[slot] : lengths[slot]]
        if len(output) < 2:
            continue
        for offset in range(len(output) + 1):
            store_tokens[(total + offset) % len(store_tokens)] = or_gap(output[offset]) if offset < len(output) else GAP
        for offset in range(1, len(output)):
            for level, length in enumerate(CONTEXTS):
                cell = cell_of(context_hash(output[:offset], length), way_of(total + offset, level), len(store_index))
                store_index[cell] = max(store_index[cell], total + offset)
        total += len(output) + 1
    store_total[0] = total
