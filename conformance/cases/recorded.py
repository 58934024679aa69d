"""Each op gets the calls that a `Sampler` made to it in whole decode loops, in order and in the same tensors."""

from functools import partial
from itertools import pairwise

from portable_sampling.ops.catalog import Arguments

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.outcomes import Fallback, located
from ..harness.points import check_what_it_takes, without
from ..inputs.decode_loops import LOOPS, recorded_calls

_STAGES = (
    *("bitmask", "apply_logit_bias", "apply_min_tokens", "apply_penalties", "apply_penalty_window", "apply_dry"),
    *("apply_bad_words", "apply_no_repeat_ngram", "apply_forced_tokens", "apply_top_n_sigma", "apply_min_p"),
    *("apply_top_k_top_p", "apply_typical_p", "apply_xtc", "gumbel_sample"),
)
_AROUND_THE_DRAW = ("gather_inputs", "begin_step", "end_step")

#: By loop: the ops that it calls.
CALLED = {
    "plain": (*_AROUND_THE_DRAW, *_STAGES, "sample", "post_update", "topk_logprobs", "token_logprobs", "entropy"),
    "suffix-drafts": (
        *(*_AROUND_THE_DRAW, *_STAGES, "sample", "post_update", "bincount", "find_repetitions"),
        *("accept_drafts", "suffix_drafts", "store_outputs"),
    ),
    "tree": (*_AROUND_THE_DRAW, *_STAGES, "sample", "accept_tree"),
    "draft-model": (
        *(*_AROUND_THE_DRAW, "gumbel_sample", "rejection_sample", "sampling_mask", "apply_temperature"),
        *("topk_logprobs", "token_logprobs", "entropy"),
    ),
}
#: A simulator's quick level has the calls in which requests have padding rows.
_QUICK = {"suffix-drafts": (*_AROUND_THE_DRAW, "sample", "accept_drafts"), "draft-model": ("rejection_sample",)}


def _variety(given: Arguments) -> int:
    """How often a live row is followed by padding."""
    slots = given["slots" if "slots" in given else "sampled"].tolist() if given.keys() & {"slots", "sampled"} else []
    return sum(slot >= 0 > following for slot, following in pairwise(slots))


def _check(loop: str, context: CaseContext) -> None:
    calls = list(enumerate(recorded_calls(loop)[context.op], start=1))
    if context.is_slow:
        if context.op in _STAGES and loop != "suffix-drafts":
            raise context.too_slow("the rows of more than one loop")
        calls = [max(reversed(calls), key=lambda call: _variety(call[1]))]
    fallbacks = []
    with context.reusing_tensors():
        for number, given in calls:
            try:
                with located(f"in call {number} of the loop, "):
                    check_what_it_takes(context, partial(without, context.op, given))
            except Fallback as fallback:
                fallbacks.append(fallback)
    if fallbacks:
        raise fallbacks[0]


for _loop in LOOPS:
    for _op in CALLED[_loop]:
        case(_op, "differential", f"decode-loop-{_loop}", quick=_op in _QUICK.get(_loop, ()))(partial(_check, _loop))
