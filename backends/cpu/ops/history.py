"""A slot's history, seen bits and counts."""

from portable_sampling.ops.tensors import MAX_VOCAB

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints
from ..rows.bitsets import fill, set_bit, set_listed
from ..rows.requests import NONE, slot_of


@kernel(lambda given: LaunchSpec(jobs=given["slots"].shape[0], work=given["counts"].shape[1]))
def bincount(
    jobs: Jobs,
    slots: Indices,
    history: IntMatrix,
    prompt_lengths: Ints,
    lengths: Ints,
    seen: IntMatrix,
    counts: IntMatrix,
) -> None:
    for request in jobs:
        slot = slot_of(slots, request, len(history))
        if slot == NONE:
            continue
        tokens, own_counts = history[slot][: lengths[slot]], counts[slot]
        fill(seen[slot], 0)
        set_listed(seen[slot], tokens, counts.width)
        fill(own_counts, 0)
        output = tokens[prompt_lengths[slot] :]
        for at in range(len(output)):
            token = output[at]
            if 0 <= token < counts.width:
                own_counts[token] += 1


@native
def append(slot: int, token: int, history: IntMatrix, lengths: Ints, seen: IntMatrix, counts: IntMatrix) -> bool:
    """Returns False, and changes nothing, if the id is outside the vocabulary or the history is full."""
    length = lengths[slot]
    if not (0 <= token < (counts.width if counts.given else MAX_VOCAB) and 0 <= length < history.width):
        return False
    history[slot][length], lengths[slot] = token, length + 1
    if counts.given:
        set_bit(seen[slot], token)
        counts[slot][token] += 1
    return True


@kernel()
def post_update(
    slots: Indices,
    tokens: IndexMatrix,
    num_tokens: Indices,
    history: IntMatrix,
    lengths: Ints,
    seen: IntMatrix,
    counts: IntMatrix,
) -> None:
    for request in range(len(slots)):
        slot = slot_of(slots, request, len(history))
        if slot != NONE:
            run = tokens[request][: num_tokens[request]]
            for step in range(len(run)):
                if not append(slot, run[step], history, lengths, seen, counts):
                    break
