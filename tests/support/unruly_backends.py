"""Backends for `check --setup unruly_backends:NAME`, which misbehave in ways that only another process survives."""

import ctypes
import functools
import os
import resource
import time
from pathlib import Path

from wrong_backends import Altered


def by_vocabulary():
    """`entropy` crashes at 1 token, hangs at 2, exits at 33, raises at 128 and is wrong at 129. It also prints."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def entropy(right, a):
        os.write(1, b"{ not for the runner\n")
        vocab = a.logits.shape[1]
        if vocab == 1:
            ctypes.string_at(0)
        if vocab == 2:
            time.sleep(600)
        if vocab == 33:
            os._exit(7)
        if vocab == 128:
            raise RuntimeError("<b>launch failed</b> \x1b[31m")
        return right() + (vocab == 129)

    return Altered("entropy", entropy)


def starts_only_once():
    Path("started").touch(exist_ok=False)
    return by_vocabulary()


def position_in_16_bits():
    return Altered("sample", lambda right, a: right(positions=a.positions % 2**16))


def own_stream():
    return Altered("gumbel_sample", lambda right, a: right(seeds=~a.seeds))


def own_stream_too_hot():
    """Halved logits leave greedy rows alone, so only statistics can show the fault.

    Calls with a watermark are spared, because their noise is the same under any stream.
    """

    def draw(right, a):
        return right(seeds=~a.seeds, logits=a.logits.float() / (2 if a.marks is None else 1))

    return Altered("gumbel_sample", draw)


def interpreted_from(vocab, directly=False):
    """It says "device", but launches a Triton kernel in the interpreter for rows of this many tokens or more."""
    os.environ["TRITON_INTERPRET"] = "1"

    def entropy(right, a):
        if a.logits.shape[1] >= vocab:
            import triton

            globals()["tl"] = triton.language  # The interpreter looks for it.

            if directly:  # As indexing a kernel does in older releases.
                from triton.runtime.interpreter import GridExecutor

                GridExecutor(_nothing, ["x"], (1,))(a.logits)
            else:
                triton.jit(_nothing)[(1,)](a.logits)
        return right()

    return Altered("entropy", entropy)


def _nothing(x):
    pass


always_interpreted, sometimes_interpreted, never_interpreted = (
    functools.partial(interpreted_from, vocab) for vocab in (1, 4000, 2**21)
)
directly_interpreted = functools.partial(interpreted_from, 1, directly=True)
