"""`find_repetitions`. Nearly every pattern length is ruled out by its first comparison."""

import torch

from portable_sampling.stages.repetition_stop import MAX_PATTERN, MAX_SPAN

from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints
from ..rows.requests import NONE, rows_of, run_of, slot_of


@native
def _token_at(made: Ints, run: Indices, position: int) -> int:
    return int(made[position] if position < len(made) else run[position - len(made)])


@native
def _ends_with_copies(made: Ints, run: Indices, size: int, count: int) -> bool:
    last = len(made) + len(run) - 1
    if _token_at(made, run, last - size * (count - 1)) != _token_at(made, run, last):
        return False  # A text that has only begun to loop is ruled out here, and not after a long walk.
    for position in range(last, last - size * (count - 1), -1):
        if _token_at(made, run, position) != _token_at(made, run, position - size):
            return False
    return True


@native
def _ends_in_repetition(made: Ints, run: Indices, shortest: int, longest: int, count: int) -> bool:
    for size in range(max(shortest, 1), longest + 1):  # noqa: SIM110  Numba compiles no generator here.
        if _ends_with_copies(made, run, size, count):
            return True
    return False


@kernel(lambda given: LaunchSpec(results={"found": (torch.int32, given["tokens"].shape[:1])}))
def find_repetitions(
    slots: Indices,
    tokens: IndexMatrix,
    history: IntMatrix,
    prompt_lengths: Ints,
    lengths: Ints,
    vocab_size: int,
    shortest_pattern: Ints,
    longest_pattern: Ints,
    pattern_count: Ints,
    repetition_min_lengths: Ints,
    row_starts: Indices,
    reach: int,
    longest: int,
    found: Ints,
) -> None:
    reach = min(reach, MAX_SPAN) if reach > 0 else MAX_SPAN
    longest = min(longest, MAX_PATTERN) if longest > 0 else MAX_PATTERN
    for request in range(len(tokens)):
        found[request] = 0
        start, num_rows = rows_of(row_starts, request, len(slots))
        slot = slot_of(slots, start, len(lengths)) if num_rows else NONE
        if slot == NONE or pattern_count[slot] < 2:
            continue
        made, run, count = history[slot][: lengths[slot]], run_of(tokens[request], vocab_size), pattern_count[slot]
        for step in range(max(repetition_min_lengths[slot] - len(made), 1), len(run) + 1):
            in_reach = min(len(made) + step - max(prompt_lengths[slot], 0), reach)
            most = min(longest_pattern[slot], longest, in_reach // count)
            if _ends_in_repetition(made, run[:step], shortest_pattern[slot], most, count):
                found[request] = step
                break
