"""The spec of a kernel whose jobs are the rows of logits."""

import torch

from portable_sampling.ops.catalog import Arguments

from ..native.kernels import LaunchSpec
from ..rows.row import scratch_words


def by_row(given: Arguments, scratch: int = 0, **results: tuple[torch.dtype, tuple[int, ...]]) -> LaunchSpec:
    """Each worker has scratch for one `Row`, and `scratch` words more."""
    rows, vocab_size = given["logits"].shape
    return LaunchSpec(results=results, scratch=scratch_words(vocab_size) + scratch, jobs=rows, work=vocab_size)


def by_row_without_scratch(given: Arguments) -> LaunchSpec:
    rows, vocab_size = given["logits"].shape
    return LaunchSpec(jobs=rows, work=vocab_size)
