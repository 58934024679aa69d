"""Log-probabilities, ranks and entropy."""

import torch

from portable_sampling.ops.catalog import Arguments

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import FloatMatrix, Floats, IndexMatrix, Indices, Ints, LogitRow, Logits, LongMatrix, Longs
from ..rows.mass import summarize_and_weigh
from ..rows.row import Row, begin, new_row, set_up
from ..rows.scores import entropy_of, list_best, log_mass_of, logprob_of, rank_of
from .launch_specs import by_row

_NEEDS = (summarize_and_weigh,)


@native
def _log_mass(row: Row, logits: LogitRow) -> float:
    """Begin a row at temperature 1."""
    begin(row, logits, 1.0)
    summarize_and_weigh(row, 1.0)
    return log_mass_of(row)


@kernel(lambda given: by_row(given, needs=_NEEDS, logprobs=(torch.float32, given["token_ids"].shape)))
def token_logprobs(jobs: Jobs, logits: Logits, token_ids: IndexMatrix, logprobs: FloatMatrix, scratch: Ints) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        log_mass = _log_mass(row, logits[at])
        for column in range(token_ids.width):
            logprobs[at][column] = logprob_of(row, log_mass, token_ids[at][column])


def _topk_spec(given: Arguments) -> LaunchSpec:
    shape = given["logits"].shape[0], 1 + given["k"]
    return by_row(
        given, needs=_NEEDS, ids=(torch.int64, shape), logprobs=(torch.float32, shape), ranks=(torch.int64, shape[:1])
    )


@kernel(_topk_spec)
def topk_logprobs(
    jobs: Jobs,
    logits: Logits,
    tokens: Indices,
    k: int,
    ids: LongMatrix,
    logprobs: FloatMatrix,
    ranks: Longs,
    scratch: Ints,
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        log_mass = _log_mass(row, logits[at])
        ids[at][0], ranks[at] = tokens[at], rank_of(row, tokens[at])
        logprobs[at][0] = logprob_of(row, log_mass, tokens[at])
        if k:
            list_best(row, log_mass, ids[at][1:], logprobs[at][1:])


@kernel(lambda given: by_row(given, needs=_NEEDS, entropies=(torch.float32, given["logits"].shape[:1])))
def entropy(jobs: Jobs, logits: Logits, entropies: Floats, scratch: Ints) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        entropies[at] = entropy_of(row, _log_mass(row, logits[at]))
