"""Faults of a backend that runs Numba code."""

import functools

import numpy as np

from . import wrong


def count(values):
    return values.size


def _jitted(**options):
    import numba

    return numba.njit(count, **options)


def _indices(a):
    """Their type changes with a batch that is larger than any of `warm_up`."""
    return np.zeros(1, np.int64 if len(a.logits) > 100 else np.int32)


@functools.cache
def _lazy():
    return _jitted()


@wrong("entropy/serving/no-late-compile", r"late compile.*made Numba compile .*count for \(Array\(int64")
def numba_compiles_for_a_large_batch(right, a):
    _lazy()(_indices(a))
    return right()


@functools.cache
def _used_before():
    function = _jitted()
    function(np.zeros(1, np.int64))
    return function


@wrong("entropy/serving/no-late-compile", r"late compile.*needs .*count with values = array\(int64, 1d, C\)")
def an_earlier_call_hides_what_numba_would_compile(right, a):
    _used_before()(_indices(a))
    return right()


@wrong("entropy/serving/no-late-compile", "late compile.*made Numba load a function from its cache")
def numba_loads_from_its_cache_at_every_call(right, a):
    _jitted(cache=True)(np.zeros(1))
    return right()
