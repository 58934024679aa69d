"""Sorting distinct keys in place. Numba's own sort allocates, and takes seconds to compile."""

from ..native.functions import native
from ..native.views import Ints, Longs

_FEW = 8


@native
def _insertion_sort(keys: Longs) -> None:
    for end in range(1, len(keys)):
        key, at = keys[end], end
        while at and keys[at - 1] > key:
            keys[at], at = keys[at - 1], at - 1
        keys[at] = key


@native
def _partition(keys: Longs, chosen: int) -> int:
    """Returns where the chosen key now stands. No branch depends on a key, so none is mispredicted."""
    pivot, last, lower = keys[chosen], len(keys) - 1, 0
    keys[chosen] = keys[last]
    for at in range(last):
        key = keys[at]
        keys[at], keys[lower] = keys[lower], key
        lower += key < pivot
    keys[last], keys[lower] = keys[lower], pivot
    return lower


@native
def sort(keys: Longs, stack: Ints) -> None:
    """Quicksort with pseudo-random pivots. The smaller part goes first, so 2^20 keys need 40 words of stack."""
    start, end, depth, random = 0, len(keys), 0, 1
    while True:
        if end - start > _FEW:
            random = random * 48271 % 0x7FFFFFFF
            middle = start + _partition(keys[start:end], random % (end - start))
            if middle - start < end - middle:
                stack[depth], stack[depth + 1], end = middle + 1, end, middle
            else:
                stack[depth], stack[depth + 1], start = start, middle, middle + 1
            depth += 2
        else:
            _insertion_sort(keys[start:end])
            if depth == 0:
                return
            depth -= 2
            start, end = stack[depth], stack[depth + 1]
