"""Compiling, verifying and running ops before serving starts."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..ops import FUSED_OPS, OPS, Op, examples
from ..ops.catalog import Arguments
from ..ops.nested import named_tensors
from ..ops.tensors import LOGIT_DTYPES, MAX_VOCAB
from .choices import Chooser
from .implementation import Implementation
from .prepared import Preparable
from .verification import Form

_MOST_THREADS = 8  # Compilers hold Python's lock for part of their time, so more would only take memory.
#: This many best tokens take other kernels than a few do.
LONG_K = 128


def warm_up(
    chooser: Chooser,
    vocab_size: int,
    dtype: torch.dtype,
    on_logits: Collection[str],
    on_copies: Collection[str] = (),
    always_aligned: Collection[str] = (),
    most_logprobs: int = 0,
    rare: bool = False,
) -> None:
    """Warm the ops that are given logits of this dtype or none at all, and those that are given float32 copies.

    The caller passes the logits of the ops in `always_aligned` through `aligned`, and asks for at most `most_logprobs`
    best tokens. With `rare` it may pass the arguments of `examples.RARE`.
    """
    if not isinstance(vocab_size, int) or isinstance(vocab_size, bool) or not 1 <= vocab_size <= MAX_VOCAB:
        raise ValueError(f"vocab_size must be an int from 1 to {MAX_VOCAB}, not {vocab_size!r}")
    if dtype not in LOGIT_DTYPES:
        raise TypeError(f"dtype must be {' or '.join(map(str, LOGIT_DTYPES))}, not {dtype!r}")
    with torch.device("cpu"):
        values = examples.batch(vocab_size)
    wanted = [
        (op, [each for each, names in ((dtype, on_logits), (torch.float32, on_copies)) if name in names])
        for name, op in (OPS | FUSED_OPS).items()
        if name in chooser.choices and (name in on_logits or name in on_copies)
    ]

    def calls(op: Op, dtypes: list[torch.dtype]) -> Iterator[tuple[Implementation, Arguments]]:
        done = set()
        for variant in examples.variants(op, dtypes, (dtype, torch.float32)):
            if variant.rare and not rare:
                continue
            given = examples.arguments(op, values, variant, chooser.device)
            if op.name in always_aligned:
                given["logits"] = aligned(given["logits"])
            mixes = list(examples.feature_mixes(given))
            if "k" in given and most_logprobs:
                mixes += [given | {"k": min(k, most_logprobs, vocab_size)} for k in (LONG_K, most_logprobs)]
            for mix, implementation in itertools.product(mixes, _backends_of(chooser, op)):
                if (supported := implementation.example(op, mix)) is None:
                    continue
                if (key := (implementation.backend, mix.get("k"), _kind_of_call(supported))) not in done:
                    done.add(key)
                    yield implementation, supported

    _compile(
        itertools.chain.from_iterable(calls(op, dtypes) for op, dtypes in wanted if chooser.is_preparable(op.name))
    )
    for op, dtypes in wanted:
        for each in dtypes:
            form = Form.of(op, each, vocab_size)
            chooser.verify(op, dataclasses.replace(form, rare=rare and bool(examples.rare_arguments(op))))
        for implementation, given in calls(op, dtypes):
            implementation.function(**given)


def _backends_of(chooser: Chooser, op: Op) -> tuple[Implementation, ...]:
    """A fused op's chain ends in its parts, which are warmed as ops of their own."""
    chain = chooser.choices[op.name].chain
    return chain[:-1] if op.name in FUSED_OPS else chain


def is_aligned(logits: Tensor) -> bool:
    return not (logits.data_ptr() % examples.VECTOR or logits.stride(0) % examples.VECTOR)


def aligned(logits: Tensor) -> Tensor:
    """The logits, or a copy with aligned rows. The vocabulary must be aligned."""
    return logits if is_aligned(logits) else logits.clone(memory_format=torch.contiguous_format)


def compiles_for_alignment(chooser: Chooser, vocab_size: int) -> bool:
    """Whether `sample` would need other kernels for rows of this size that start at odd addresses."""
    function = chooser.choices["sample"].chain[0].function
    if vocab_size % examples.VECTOR or not isinstance(function, Preparable):
        return False
    with torch.device("cpu"):
        values = examples.batch(examples.VECTOR)
    given = examples.arguments(OPS["sample"], values, examples.Variant(aligned=False), chooser.device)
    odd = function.compilations(**given)
    return odd.keys() != function.compilations(**given | {"logits": aligned(given["logits"])}).keys()


def _compile(calls: Iterator[tuple[Implementation, Arguments]]) -> None:
    """Whatever fails here fails again in the call itself, which reports it."""
    jobs: dict[Hashable, Callable[[], object]] = {}
    for implementation, given in calls:
        if isinstance(implementation.function, Preparable):
            with contextlib.suppress(Exception):
                jobs |= implementation.function.compilations(**given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(cores, _MOST_THREADS)) as pool:
        for job in jobs.values():
            pool.submit(job)


def _kind_of_call(given: Arguments) -> tuple[object, ...]:
    tensors = (pair for name, value in given.items() for pair in named_tensors(value, name))
    return tuple((name, tensor.dtype, tensor.storage_offset()) for name, tensor in tensors)
