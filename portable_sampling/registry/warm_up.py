"""Compiling, verifying and running ops before serving starts."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..ops import FUSED_OPS, OPS, Op, examples
from ..ops.catalog import Arguments
from ..ops.nested import named_tensors, to_device
from ..ops.tensors import LOGIT_DTYPES, MAX_VOCAB
from ..stages.base import Stages
from ..stages.table import RULES
from .backend import Preparable
from .implementation import Implementation
from .selection import Selection
from .verification import Form

_MOST_THREADS = 8  # Compilers hold Python's lock for part of their time, so more threads would only take memory.
#: Asking for this many of the best tokens takes other kernels than asking for a few.
LONG_K = 128


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in LOGIT_DTYPES:
        raise TypeError(f"dtype must be {' or '.join(map(str, LOGIT_DTYPES))}, not {dtype!r}")


def warm_up(
    selection: Selection,
    vocab_size: int,
    dtype: torch.dtype,
    calls: Mapping[str, Collection[torch.dtype]],
    *,
    most_logprobs: int = 0,
    rare: Collection[Collection[str]] = (),
    always_aligned: Collection[str] = (),
    rules: Stages = RULES,
) -> None:
    """Compile the ops in parallel, verify them, and run each in every variant that its callers can reach.

    Args:
        dtype: the dtype of the model's logits.
        calls: for each op, the dtypes of the logits that it will get.
        most_logprobs: the most best tokens that a call will ask for.
        rare: the groups of rare arguments that calls may have.
        always_aligned: the ops whose caller aligns their logits.
        rules: the built-in rules that a fused draw may get. A backend need not compile the others.
    """
    if not isinstance(vocab_size, int) or isinstance(vocab_size, bool) or not 1 <= vocab_size <= MAX_VOCAB:
        raise ValueError(f"vocab_size must be an int from 1 to {MAX_VOCAB}, not {vocab_size!r}")
    check_dtype(dtype)
    with torch.device("cpu"):
        batch = examples.batch(vocab_size)
        cut_rules = {rule.name: rule.example(vocab_size) for rule in rules if rule.phase in ("cut", "temperature")}
    wanted = [op for name, op in (OPS | FUSED_OPS).items() if name in calls and selection.serves(name)]

    def variants(op: Op) -> Iterator[tuple[Implementation, Arguments]]:
        done = set()
        for variant in examples.variants(op, calls[op.name], (dtype, torch.float32), rare):
            given = examples.arguments(op, batch, variant, selection.device)
            if op.name in always_aligned:
                given["logits"] = aligned_copy(given["logits"])
            mixes = list(examples.feature_mixes(given))
            mixes += [_with_rules(mix, cut_rules) for mix in mixes if cut_rules and _has_only_cuts(mix)]
            if "k" in given and most_logprobs:
                mixes += [given | {"k": min(k, most_logprobs, vocab_size)} for k in (LONG_K, most_logprobs)]
            for mix, implementation in itertools.product(mixes, selection.choices[op.name].chain):
                if implementation.is_composed or (taken := implementation.example(op, mix, rules)) is None:
                    continue
                key = implementation.backend, mix.get("k"), taken.get("sampling_mask"), _layout_of(taken)
                if key not in done:
                    done.add(key)
                    yield implementation, taken

    _compile(call for op in wanted if _compiles(selection, op) for call in variants(op))
    for op in wanted:
        for each in calls[op.name]:
            form = Form.of(op, each, vocab_size)
            for group in examples.rare_groups(op, rare) or [frozenset()]:
                selection.verify(op, dataclasses.replace(form, rare=group, is_warm=True))
        for implementation, given in variants(op):
            implementation.function(**given)


def _has_only_cuts(given: Arguments) -> bool:
    return "state" in given and given["state"].top_k is not None and given["state"].history is None


def _with_rules(given: Arguments, tables: Mapping[str, Arguments]) -> Arguments:
    """A call with rules but no edits may take other kernels than one that has both."""
    state = given["state"]
    stages = {**(state.stages or {}), **to_device(dict(tables), state.temperature.device)}
    return given | {"state": dataclasses.replace(state, stages=stages)}


def aligned_copy(logits: Tensor) -> Tensor:
    """The copy's rows are aligned if the vocabulary's size is."""
    return logits.clone(memory_format=torch.contiguous_format)


def _compiles(selection: Selection, op: Op) -> bool:
    functions = (each.function for each in selection.choices[op.name].chain)
    return any(isinstance(function, Preparable) and function.compilations for function in functions)


def _compile(calls: Iterator[tuple[Implementation, Arguments]]) -> None:
    """Errors are dropped here, because the call itself fails again later and reports them."""
    jobs: dict[Hashable, Callable[[], object]] = {}
    for implementation, given in calls:
        if isinstance(function := implementation.function, Preparable) and function.compilations is not None:
            with contextlib.suppress(Exception):
                jobs |= function.compilations(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(cores, _MOST_THREADS)) as pool:
        for job in jobs.values():
            pool.submit(job)


def _layout_of(given: Arguments) -> tuple[object, ...]:
    """Two examples that agree in this run the same kernels."""
    tensors = (pair for name, value in given.items() for pair in named_tensors(value, name))
    return tuple((name, tensor.dtype, tensor.storage_offset()) for name, tensor in tensors)
