"""A kernel may compare ids in 16 bits, or cast a second input to the dtype of the logits. Random inputs miss both."""

from functools import partial

import torch

from portable_sampling import Finish
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import pack_bits

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import arguments

# Ids that agree in their low 16 bits.

_VOCAB, _ID, _TWIN, _NEXT = 2**16 + 16, 5, 2**16 + 5, 9


def _twin_ids(context: CaseContext) -> None:
    """Each request must compare an id with `_ID`. In the first that id is `_ID` too, and in the second its twin."""
    op, ids = context.op, [[_ID], [_TWIN]]
    values: Arguments = {"slots": [0, 1], "vocab_size": _VOCAB, "lengths": [3] * 2}
    values |= {"max_lengths": [8] * 2, "finish": [Finish.NONE] * 2}
    values |= {"history": [[_ID, _NEXT, *last, 0, 0, 0, 0, 0] for last in ids], "prompt_lengths": [0] * 2}
    if "logits" in OPS[op].kinds:
        values |= {"logits": torch.zeros(2, _VOCAB).index_fill(1, torch.tensor([_NEXT]), 1), "temperature": [0.0] * 2}
    markers: Arguments = {"think_start": [_ID], "think_end": [1], "thinking_opened": [-1] * 2}
    drafted: Arguments = {"slots": [0, 0, 1, 1], "drafts": ids, "row_starts": [0, 2, 4]}
    dry: Arguments = {"dry_multiplier": [3.0] * 2, "dry_base": [2.0] * 2, "dry_allowed_length": [1] * 2}
    dry |= {"dry_last_n": [-1] * 2, "dry_breakers": pack_bits(torch.zeros(2, _VOCAB, dtype=torch.bool))}
    patterns: Arguments = {"shortest_pattern": [1] * 2, "longest_pattern": [1] * 2, "pattern_count": [2] * 2}
    sequences: Arguments = {"stop_sequences": [[_ID, _NEXT]] * 2, "num_stop_entries": [2] * 2, "min_lengths": [0] * 2}
    calls: dict[str, list[Arguments]] = {
        "apply_bad_words": [
            {"bad_word_ids": [[_ID, _NEXT]] * 2, "bad_word_offsets": [[0, 2]] * 2, "num_bad_words": [1] * 2}
        ],
        "apply_dry": [dry],
        "apply_no_repeat_ngram": [{"ngram_size": [2] * 2, "ngram_window": [-1] * 2}],
        "accept_drafts": [drafted | {"sampled": [_ID, 1, _ID, 1]}],
        "accept_tree": [drafted | {"sampled": [_ID, 1, _ID, 1], "parents": [[-1]] * 2}],
        "begin_step": [drafted | markers | {"thinking_budgets": [0] * 2}],
        "end_step": [
            sequences | {"tokens": [[_NEXT]] * 2},
            sequences | markers | {"tokens": ids, "stop_ids": [[_ID]] * 2, "num_stop_ids": [1] * 2},
        ],
        "find_repetitions": [patterns | {"tokens": [[_ID]] * 2, "repetition_min_lengths": [0] * 2}],
        "suffix_drafts": [{"max_drafts": 1, "max_depth": 2, "max_spec_factor": 1.0, "min_token_prob": 0.1}],
    }
    calls["sample"] = [call for name, own in calls.items() if name.startswith("apply_") for call in own]
    for call in calls[op]:
        context.check(op, **arguments(context, op, values | call))


for _op in (
    *("apply_bad_words", "apply_dry", "apply_no_repeat_ngram", "sample", "accept_drafts", "accept_tree"),
    *("begin_step", "end_step", "find_repetitions", "suffix_drafts"),
):
    case(_op, "hard", "ids-with-equal-low-bits")(_twin_ids)


# Values that the dtype of the logits cannot hold.


def _count_finer_than_the_logits(dtype: torch.dtype, context: CaseContext) -> None:
    """Token 0 ends just below token 1. With its count of 2,049 rounded to 16 bits, the two would tie."""
    count = 2049
    values: Arguments = {"logits": torch.tensor([[2048, 0, *[-9] * 14]], dtype=dtype), "temperature": [0.0]}
    values |= {"history": [[0] * count], "lengths": [count], "prompt_lengths": [0]}
    penalties: Arguments = {"repetition": [1.0], "frequency": [1.0], "presence": [0.0]}
    rules: dict[str, Arguments] = {
        "apply_penalties": penalties | {"seen": [[1]], "counts": [[count, *[0] * 15]]},
        "apply_penalty_window": {f"window_{name}": each for name, each in penalties.items()} | {"penalty_last_n": [-1]},
    }
    for op, rule in rules.items():
        if context.op in (op, "sample"):
            context.check(context.op, **arguments(context, context.op, values | rule))


def _drafter_finer_than_the_target(dtype: torch.dtype, context: CaseContext) -> None:
    """The draft has q near 0, so it is accepted. With the drafter's logits rounded to 16 bits, q would be 1/2."""
    count = context.scaled(16, 4)
    drafter = torch.tensor([2.0**15 - 4, 2.0**15 + 8]).repeat(count, 1, 1)
    values: Arguments = {"logits": torch.tensor([[0, 3]], dtype=dtype).repeat(2 * count, 1), "draft_logits": drafter}
    values |= {"slots": torch.arange(2 * count) // 2, "positions": [7, 8] * count, "seeds": list(range(count))}
    values |= {"drafts": [[0]] * count, "row_starts": torch.arange(count + 1) * 2}
    context.check(context.op, **arguments(context, context.op, values))


for _name, _dtype in {"bfloat16": torch.bfloat16, "float16": torch.float16}.items():
    for _op in ("apply_penalties", "apply_penalty_window", "sample"):
        case(_op, "hard", f"count-finer-than-{_name}")(partial(_count_finer_than_the_logits, _dtype))
    case("rejection_sample", "hard", f"drafter-finer-than-{_name}")(partial(_drafter_finer_than_the_target, _dtype))
