"""A step that reports log-probabilities may draw and score in one call, which must give what its parts would."""

import dataclasses
from functools import partial

from portable_sampling import SampleResult
from portable_sampling.ops.nested import to_device

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matching import Got
from ..harness.outcomes import Failure, Skip, part_of_a_draw
from ..harness.placement import Placed
from ..harness.standard import VARIANTS, Variant
from ..inputs.batches import Batch
from .soft_cap import capped_beforehand, caps_of

_FUSED = "sample_and_score"
_VARIANTS = (
    *("v33-int32", "v4096-peaked-float16", "v4099-tied-bfloat16", "v151936-bfloat16", "strided-bfloat16-int32"),
    *("no-optional-arguments", "not-finite", "garbage-int32", "long-lists"),
)


def _with_scores(variant: Variant, least_k: int, context: CaseContext, soft_cap: bool = False) -> None:
    if not context.ops.planner.selection.serves(_FUSED):
        raise Skip("the backend scores a draw with the single ops, which have their own cases")
    shape = variant.sized_for(context)
    vocab, batch = shape.vocab, Batch(shape, "with scores")
    draw, token_ids = batch.arguments("sample"), batch.arguments("token_logprobs")["token_ids"]
    if soft_cap:
        draw["state"] = dataclasses.replace(draw["state"], stages={"soft_cap": caps_of(batch)})
    k = min(max(batch.k, least_k), vocab)
    placed = Placed(draw | {"token_ids": token_ids, "k": k, "entropy": True}, context.device, variant.placement)
    context.note_call(_FUSED, placed.sources)
    tokens, *scores, _ = (to_device(result, "cpu") for result in getattr(context.ops, _FUSED)(**placed.arguments))
    context.assert_matches("sample", draw, Got(SampleResult(tokens), placed.read(writes=())))

    draw, live = capped_beforehand(context, draw), tokens >= 0
    ids, logprobs, ranks, named, entropies = (score[live] for score in scores)
    for op, given, result in (
        ("topk_logprobs", {"tokens": tokens[live], "k": k}, (ids, logprobs, ranks)),
        ("token_logprobs", {"token_ids": token_ids[live]}, named),
        ("entropy", {}, entropies),
    ):
        with part_of_a_draw(f"{op}, over the rows that drew a token", live.nonzero().flatten().tolist()):
            context.assert_matches(op, {"logits": draw["logits"][live], **given}, Got(result, {}))
    for name, score in (("logprobs", scores[1]), ("named logprobs", scores[3]), ("entropy", scores[4])):
        for row in (~live).nonzero().flatten().tolist():
            if score[row].any():
                raise Failure(f"a row without a token has {name} other than 0").about("result", row)


for _name in _VARIANTS:
    case("sample", "differential", f"with-scores-{_name}")(partial(_with_scores, VARIANTS[_name], 1))
for _k in (200, 2100):  # Longer lists take other routes.
    case("sample", "differential", f"with-{_k}-scores")(partial(_with_scores, VARIANTS["v4099-tied-bfloat16"], _k))
for _name, _k in (("not-finite", 1), ("v151936-bfloat16", 1), ("v4099-flat", 200), ("v4099-tied-bfloat16", 2100)):
    _check = partial(_with_scores, VARIANTS[_name], _k, soft_cap=True)
    case("sample", "differential", f"with-scores-of-a-soft-cap-{_name}")(_check)
