"""Hard cases of speculation that need one chosen random number. Those about its distribution are in `distributions`."""

import torch

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.outcomes import Failure
from ..harness.small_vocab import SmallVocab, arguments, hard
from ..inputs.exact import logs

#: Seeds whose accepting uniform, at position 7, is the smallest and the largest there is. Found by search.
SMALLEST_UNIFORM, LARGEST_UNIFORM = 4231862688, 16371252

_ONE_DRAFT = {"slots": [0, 0], "positions": [7, 8], "row_starts": [0, 2]}


@hard("impossible-draft", 2, "rejection_sample", quick=True)
def _(small: SmallVocab) -> None:
    values = {"logits": small.rows([logs([1, 0])] * 2), "drafts": small.at([[1]]), "seeds": [SMALLEST_UNIFORM]}
    for drafter in (None, [0.5, 0.5], [1, 0]):
        draft_logits = drafter and small.rows([logs(drafter)])[None]
        tokens, _ = small.run(**values, **_ONE_DRAFT, draft_logits=draft_logits).result
        small.context.expect("tokens", tokens, small.at([[0, -1]]))


@hard("certain-draft", 2, "rejection_sample")
def _(small: SmallVocab) -> None:
    """p = 2q, so even the largest uniform accepts."""
    values = {"logits": small.rows([logs([0, 1]), logs([1, 0])]), "drafts": small.at([[1]]), "seeds": [LARGEST_UNIFORM]}
    tokens, _ = small.run(**values, **_ONE_DRAFT, draft_logits=small.rows([[0, 0]])[None]).result
    small.context.expect("tokens", tokens, small.at([[1, 0]]))


@hard("empty-residual", 3, "rejection_sample", quick=True)
def _(small: SmallVocab) -> None:
    """Rounding decides between accepting and a residual of nearly nothing, so any possible token is right."""
    target = small.rows([logs([0.1, 0.2, 0.7])] * 2)
    for draft, shift in ((0, 0.1), (1, 3.3), (2, -7.7))[: small.context.scaled(3, 1)]:
        values = {"logits": target, "draft_logits": target[None, :1] + shift, "drafts": small.at([[draft]])}
        given = arguments(small.context, small.op, values | _ONE_DRAFT | {"seeds": [LARGEST_UNIFORM]})
        tokens, counts = small.context.call(small.op, **given).result
        if counts[0] < 1 or not set(tokens[0, : counts[0]].tolist()) <= set(small.at([0, 1, 2])):
            problem = f"with an empty residual the run is {tokens[0].tolist()}, but must hold a possible token"
            raise Failure(problem).about("result", 0)


@hard("dead-row-ends-a-run", 3, "rejection_sample")
def _(small: SmallVocab) -> None:
    rows = small.rows([logs([0, 1, 0]), logs([0, 0, 0]), logs([1, 0, 0])])
    values = {"slots": [0, 0, 0], "seeds": [1], "drafts": small.at([[1, 2]]), "row_starts": [0, 3]}
    tokens, counts = small.run(logits=rows, **values, draft_logits=small.rows([[0, 0, 0]] * 2)[None]).result
    small.context.expect("tokens", tokens, small.at([[1, -1, -1]]))
    small.context.expect("counts", counts, [1])


@hard("first-mismatch-ends-a-run", 3, "accept_drafts", quick=True)
def _(small: SmallVocab) -> None:
    """The second request's draft of -1 equals its dead row's -1, which is no match."""
    got = small.run(
        sampled=small.at([1, 0, 2, 2, -1, 1]), drafts=small.at([[1, 2, 2], [-1, 1, 1]]), row_starts=[0, 4, 6]
    )
    small.context.expect("tokens", got.result[0], small.at([[1, 0, -1, -1], [-1] * 4]))
    small.context.expect("counts", got.result[1], [2, 0])


def _wide_draft(context: CaseContext) -> None:
    """The int64 draft equals the int32 token in its low 32 bits only."""
    given = {"sampled": torch.tensor([0, 5], dtype=torch.int32), "drafts": torch.tensor([[2**32]])}
    if context.op == "accept_tree":
        given["parents"] = torch.tensor([[-1]], dtype=torch.int32)
    got = context.check(context.op, **given, row_starts=torch.tensor([0, 2], dtype=torch.int32))
    context.expect("tokens", got.result[0], [[0, -1]])


for _op in ("accept_drafts", "accept_tree"):
    case(_op, "hard", "draft-wider-than-the-token", quick=True)(_wide_draft)
