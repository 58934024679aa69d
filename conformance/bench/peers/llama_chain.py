"""llama.cpp's sampler chain, through its C interface: the library that `LIBLLAMA` names, or else the system's.

The mask and the penalties are NumPy's: its own look up every token of the vocabulary, and count the prompt. A window of
penalties is timed both ways.
"""

import ctypes
import ctypes.util
import os
import weakref
from collections.abc import Iterable, Iterator
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from portable_sampling import SamplingParams

from ..routes import Route
from ..settings import DEEP_CUTS
from ..workload import LENGTH, MAX_LENGTH, Workload
from . import Peer, numpy_rows
from .numpy_rows import Row

LIBRARY_VARIABLE = "LIBLLAMA"
TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
#: By the name after `llama_sampler_`: the result's type, and the arguments'.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "chain_init": (c_void_p, c_bool),
    "chain_add": (None, c_void_p, c_void_p),
    "init_greedy": (c_void_p,),
    "init_top_k": (c_void_p, c_int32),
    "init_temp": (c_void_p, c_float),
    "init_min_p": (c_void_p, c_float, c_size_t),
    "init_top_p": (c_void_p, c_float, c_size_t),
    "init_penalties": (c_void_p, c_int32, c_float, c_float, c_float),
    "init_dry": (c_void_p, c_void_p, c_int32, c_float, c_float, c_int32, c_int32, c_void_p, c_size_t),
    "init_top_n_sigma": (c_void_p, c_float),
    "init_typical": (c_void_p, c_float, c_size_t),
    "init_xtc": (c_void_p, c_float, c_float, c_size_t, ctypes.c_uint32),
    "accept": (None, c_void_p, c_int32),
    "init_dist": (c_void_p, ctypes.c_uint32),
    "apply": (None, c_void_p, c_void_p),
    "free": (None, c_void_p),
}


class _TokenDataArray(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def _fill(candidates: NDArray[Any], row: Row) -> None:
    for token in range(len(row)):
        candidate = candidates[token]
        candidate["id"], candidate["logit"], candidate["p"] = token, row[token], 0


# The loop with which `llama_sampler_sample` begins. That function itself needs a model.
_fill_natively: Any = numba.njit(_fill)


def _stages(p: SamplingParams) -> Iterator[tuple[Any, ...]]:
    """Top-k goes first, which leaves the temperature only k tokens to divide."""
    if p.penalty_last_n:
        yield "penalties", p.penalty_last_n, p.repetition_penalty, p.frequency_penalty, p.presence_penalty
    if p.dry_multiplier:
        yield "dry", None, MAX_LENGTH, p.dry_multiplier, p.dry_base, p.dry_allowed_length, p.dry_last_n or -1, None, 0
    if p.temperature == 0:
        yield ("greedy",)
        return
    if p.top_n_sigma:
        yield "top_n_sigma", p.top_n_sigma
    if p.top_k:
        yield "top_k", p.top_k
    if p.temperature != 1 and not p.temperature_last:
        yield "temp", p.temperature
    if p.min_p:
        yield "min_p", p.min_p, 1
    if p.top_p < 1:
        yield "top_p", p.top_p, 1
    if p.typical_p < 1:
        yield "typical", p.typical_p, 1
    if p.xtc_probability:
        yield "xtc", p.xtc_probability, p.xtc_threshold, 1, 0
    if p.temperature_last:
        yield "temp", p.temperature
    yield "dist", 0


class Chain:
    """One request's samplers, after this history."""

    def __init__(
        self, functions: dict[str, Any], samplers: Iterable[int], candidates: NDArray[Any], history: Iterable[int]
    ) -> None:
        self._apply, self._candidates, self._address = functions["apply"], candidates, candidates.ctypes.data
        self._handle = functions["chain_init"](True)  # Without its own timing.
        weakref.finalize(self, functions["free"], self._handle)
        for sampler in samplers:
            functions["chain_add"](self._handle, sampler)
        for token in history:
            functions["accept"](self._handle, token)

    def run(self, row: Row) -> tuple[NDArray[Any], int]:
        """The candidates that are left, and the place of the one drawn among them."""
        _fill_natively(self._candidates, row)
        array = _TokenDataArray(self._address, len(row), -1, False)
        self._apply(self._handle, ctypes.byref(array))
        first = (array.data - self._address) // TOKEN_DATA.itemsize  # XTC cuts by moving the array's start.
        return self._candidates[first : first + array.size], array.selected

    def __call__(self, row: Row) -> int:
        left, selected = self.run(row)
        return int(left["id"][selected])


class LlamaCpp(Peer):
    name = "llama.cpp"
    allocates_with_torch = False
    rules = ("penalty-window", "dry", "top-n-sigma", "typical-p", "xtc", "temperature-last", *DEEP_CUTS)

    def __init__(self) -> None:
        if not (path := os.environ.get(LIBRARY_VARIABLE) or ctypes.util.find_library("llama")):
            raise ImportError(f"libllama was not found: set {LIBRARY_VARIABLE} to its path")
        self._library, self._functions = ctypes.CDLL(path), {}
        for name, (result, *arguments) in _FUNCTIONS.items():
            self._functions[name] = function = getattr(self._library, f"llama_sampler_{name}")
            function.restype, function.argtypes = result, arguments
        # The library does not tell its build number. conda's record of it does.
        records = Path(path).parent.parent.glob("conda-meta/llama.cpp-*.json")
        self.version = next((f"b{record.name.split('-')[1]}" for record in records), "unknown")

    def _samplers(self, params: SamplingParams) -> list[int]:
        return [self._functions[f"init_{name}"](*arguments) for name, *arguments in _stages(params)]

    def _chains(self, w: Workload, params: Iterable[SamplingParams]) -> list[Chain]:
        candidates, histories = np.empty(w.vocab_size, TOKEN_DATA), w.history[:, : LENGTH * bool(w.setting.stages)]
        requests = zip(map(self._samplers, params), histories.tolist(), strict=True)
        return [Chain(self._functions, samplers, candidates, history) for samplers, history in requests]

    def sample(self, w: Workload) -> Iterator[Route]:
        if w.case.drafts:
            return
        yield Route("chain", numpy_rows.by_row(w, self._chains(w, w.params)))
        if any(p.penalty_last_n for p in w.params):
            chains = self._chains(w, (replace(p, penalty_last_n=None) for p in w.params))
            yield Route("NumPy's window, chain", numpy_rows.by_row(w, chains, numpy_rows.penalizing_windows(w)))

    gumbel_sample = sample

    def step(self, w: Workload) -> Iterator[Route]:
        return (numpy_rows.stepping(w, route) for route in self.sample(w))


PEER = LlamaCpp
