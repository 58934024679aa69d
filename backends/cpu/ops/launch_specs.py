"""The spec of a kernel whose jobs are the rows of logits."""

import torch

from portable_sampling.ops.catalog import Arguments

from ..native.kernels import LaunchSpec
from ..native.separate import Separate
from ..rows.marked_draw import draw_marked
from ..rows.rejection import draw_marked_residual
from ..rows.row import scratch_words


def for_marks(given: Arguments) -> tuple[Separate, ...]:
    """What a call needs for its `marks`."""
    if given.get("marks") is None:
        return ()
    return (draw_marked,) if given.get("draft_logits") is None else (draw_marked, draw_marked_residual)


def by_row(
    given: Arguments, scratch: int = 0, needs: tuple[Separate, ...] = (), **results: tuple[torch.dtype, tuple[int, ...]]
) -> LaunchSpec:
    """Each worker has scratch for one `Row`, and `scratch` words more."""
    rows, vocab_size = given["logits"].shape
    scratch += scratch_words(vocab_size)
    return LaunchSpec(results=results, scratch=scratch, jobs=rows, work=vocab_size, needs=needs + for_marks(given))


def by_row_without_scratch(given: Arguments) -> LaunchSpec:
    rows, vocab_size = given["logits"].shape
    return LaunchSpec(jobs=rows, work=vocab_size)
