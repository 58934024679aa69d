"""The rules on the history inside `sample`, on the same tokens as biases, penalties and drafts.

A drawn token says little about any one logit. So each row here keeps only a token that a rule changes, and a rival
that nothing changes. The rival is put just above or just below the token's edited logit, and the draw is greedy.
"""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, pack_bits
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import PIPELINE, processed

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.outcomes import Failure
from ..harness.small_vocab import arguments
from ..inputs.batches import Batch, Shape
from .history_rules import TABLES

_REFERENCES = {name: OPS[name].reference for name in PIPELINE}
_OFF: Arguments = dict.fromkeys(("top_k", "top_p", "min_p", "allowed_ids", "num_allowed"))
_GAP = 2**-12


def _edited(given: Arguments) -> Tensor:
    return processed(_REFERENCES, SampleCall.of(given))


def _against_rivals(rules: tuple[str, ...], tree: bool, vocab: int, context: CaseContext) -> None:
    shape = Shape(vocab=context.vocab(vocab), rows=context.scaled(48, 12), styles=("broad",), crowded=True, rare=tree)
    batch = Batch(shape, f"rivals {rules}")
    plain = dataclasses.replace(batch.state, temperature=torch.zeros(batch.num_slots), stages=None, **_OFF)
    state = dataclasses.replace(plain, stages={rule: TABLES[rule](batch) for rule in rules})
    logits = batch.random("finite").integers(-40, 40, shape.rows, shape.vocab) / 7
    given = batch.arguments("sample", logits=logits, state=state, mask=None, mask_rows=None, forced=None)

    edited = _edited(given)
    changed = edited != _edited(given | {"state": plain})
    if not changed.any():
        raise Failure("the case is at fault: its rules change no logit")
    token = (changed * batch.random("token").integers(1, 1000, *changed.shape)).argmax(1, keepdim=True)
    rival = (edited == logits).scatter(1, token, False).int().argmax(1, keepdim=True)
    value = edited.gather(1, token).clamp(min=-1e30)
    alone = torch.full_like(logits, BANNED).scatter(1, token, logits.gather(1, token))
    for gap in (_GAP, -_GAP):
        context.check("sample", **given | {"logits": alone.scatter(1, rival, value + gap * (1 + value.abs()))})


for _rule in TABLES:
    for _kind in ("drafts", "a-tree"):
        _run = partial(_against_rivals, (_rule,), _kind == "a-tree", 301)
        case("sample", "differential", f"{_rule.replace('_', '-')}-with-{_kind}-and-other-edits")(_run)
case("sample", "differential", "history-rules-with-other-edits")(partial(_against_rivals, tuple(TABLES), True, 70_001))


def _long_repeats(context: CaseContext) -> None:
    """Runs of one token, between breaks of other tokens. A token's longest repeat may be its oldest or its newest."""
    runs = [(1100, 4), (30, 5), (700, 5), (12, 4), (12, 6), (400, 7), (9, 7), (500, 4)]
    texts = [[token for length, after in order for token in (*[3] * length, after)] for order in (runs, runs[::-1])]
    history = torch.tensor([[*text, *[3] * 600] for text in texts for _ in range(2)], dtype=torch.int32)
    values = {"logits": torch.zeros(4, 16), "history": history, "lengths": [history.shape[1]] * 4}
    if context.op == "apply_dry":
        values |= {"dry_multiplier": [1.0] * 4, "dry_base": [1.004] * 4, "dry_allowed_length": [2] * 4}
        values |= {"dry_last_n": [-1, 2200] * 2, "dry_breakers": pack_bits(torch.zeros(4, 16, dtype=torch.bool))}
    else:
        values |= {"ngram_size": [11, 450, 601, 602], "ngram_window": [-1] * 4}
    context.check(context.op, **arguments(context, context.op, values))


for _op in ("apply_dry", "apply_no_repeat_ngram"):
    case(_op, "hard", "long-runs-with-breaks")(_long_repeats)
