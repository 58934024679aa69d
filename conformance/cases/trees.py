"""Trees of drafts: which drafts a row sees, which child wins, and that a tree changes no token."""

import torch

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.outcomes import located
from ..harness.small_vocab import SmallVocab, arguments, drawn, hard
from ..inputs.batches import Batch, Shape
from .decode_step import Scene

_OPEN, _CLOSE = 11, 12
# Parents that are not the root, although their low 32 bits or their sign say so.
_NOT_THE_ROOT = -2, 2**32 - 1, -(2**32) - 1


@hard("first-equal-sibling-wins", 4, "accept_tree", quick=True)
def _(small: SmallVocab) -> None:
    """Only the second of the equal siblings has a child that would be accepted."""
    tree = {"drafts": small.at([[0, 1, 1, 2]]), "parents": [[-1, -1, -1, 2]], "row_starts": [1, 6]}
    tokens, _, rows = small.run(sampled=small.at([0, 1, 3, 2, 2, 3]), **tree).result
    small.context.expect("tokens", tokens, small.at([[1, 2, -1, -1, -1]]))
    small.context.expect("rows", rows, [[1, 3, -1, -1, -1]])


@case("accept_tree", "hard", "dead-drafts-do-not-end-their-siblings")
def _(context: CaseContext) -> None:
    tree = {"drafts": [[-1, 1, 1, 1, 1, 1, 1]], "parents": [[-1, *_NOT_THE_ROOT, 4, 6, -1]], "row_starts": [0, 8]}
    _, _, rows = SmallVocab(context, 3, spread=False).run(sampled=[1, 0, 0, 0, 0, 0, 0, 2], **tree).result
    context.expect("rows", rows, [[0, 7, *[-1] * 6]])


@hard("a-row-counts-its-ancestors-only", 3, "apply_penalties", "sample")
def _(small: SmallVocab) -> None:
    tree = {"drafts": small.at([[0, 1, 0]]), "parents": [[-1, -1, 1]], "row_starts": [0, 4], "slots": [0] * 4}
    settings = {"repetition": [1.0], "frequency": [4.0], "presence": [0.0], "temperature": [0.0], "seeds": [1]}
    got = small.run(logits=small.rows([[3, 2, 1]] * 4), **tree, **settings, **small.tables([[2]], [[]]))
    small.expect(got, logits=[[3, 2, 1], [-1, 2, 1], [3, -2, 1], [-1, -2, 1]], tokens=[0, 1, 0, 2])


@hard("a-bad-word-skips-siblings", 4, "apply_bad_words", "sample")
def _(small: SmallVocab) -> None:
    """The word is 1, 2, 0. The second draft follows a 1 in the list, and the third follows it in the tree."""
    tree = {"drafts": small.at([[1, 2, 2]]), "parents": [[-1, -1, 0]], "row_starts": [0, 4], "slots": [0] * 4}
    words = {"bad_word_ids": small.at([[1, 2, 0]]), "bad_word_offsets": [[0, 3]], "num_bad_words": [1]}
    tables = {name: table for name, table in small.tables([[3]], [[]]).items() if name not in ("seen", "counts")}
    got = small.run(logits=small.rows([[3, 2, 1, 0]] * 4), **tree, **words, **tables, temperature=[0.0], seeds=[1])
    small.expect(got, logits=[*[[3, 2, 1, 0]] * 3, [-torch.inf, 2, 1, 0]], tokens=[0, 0, 0, 1])


@case("begin_step", "hard", "tree-with-a-budget-and-a-limit")
def _(context: CaseContext) -> None:
    """One branch opens a block. The fifth draft is too deep, and the last is still within the limit."""
    scene = Scene(context, 67)
    thinking = {"thinking_budgets": [1], "thinking_opened": [-1], "think_start": [_OPEN], "think_end": [_CLOSE]}
    tree = {"drafts": [[_OPEN, 4, 5, 6, 7, 8]], "parents": [[-1, -1, 0, 1, 3, -1]], "row_starts": [0, 7]}
    slots, positions, forced = scene.check("begin_step", [[1]], 4, slots=[0] * 7, **tree, **thinking).result
    context.expect("slots", slots, [0, 0, 0, 0, 0, -1, 0])
    context.expect("positions", positions, [1, 2, 2, 3, 3, 0, 2])
    scene.expect_ids("forced", forced, [-1, -1, -1, _CLOSE, -1, -1, -1])


@case("gather_inputs", "hard", "tree-with-dead-drafts")
def _(context: CaseContext) -> None:
    parents = torch.tensor([[-1, 0, *_NOT_THE_ROOT, 5, 5, -1, 7]])
    tree = {"drafts": [[16, *[3] * 6, 4, 5]], "parents": parents, "row_starts": [0, 10]}
    input_ids, positions, _ = Scene(context, 1).check("gather_inputs", [[1, 2]], slots=[0] * 10, **tree).result
    context.expect("input_ids", input_ids, [2, *[0] * 7, 4, 5])
    context.expect("positions", positions, [1, *[0] * 7, 2, 3])


@case("accept_tree", "invariant", "speculation-equals-decoding")
def _(context: CaseContext) -> None:
    """A model whose logits depend on the position only. The right draft is the second child at both depths."""
    requests, depths = context.scaled(24, 1), torch.tensor([0, 1, 1, 2, 2])
    logits, seeds = context.random.bell(requests, 3, 400) * 3, context.random.words(requests)

    def draws(depths: torch.Tensor) -> torch.Tensor:
        values = {"logits": logits[:, depths].flatten(0, 1), "positions": 10 + depths.repeat(requests), "seeds": seeds}
        values["slots"] = torch.arange(requests).repeat_interleave(len(depths))
        return drawn(context.call("gumbel_sample", **arguments(context, "gumbel_sample", values)))

    plain = draws(torch.arange(3)).view(requests, 3)
    drafts = (plain[:, [0, 0, 1, 1]] + torch.tensor([1, 0, 1, 0])) % 400
    tree = {"row_starts": torch.arange(requests + 1) * 5, "parents": torch.tensor([[-1, -1, 1, 1]] * requests)}
    tokens, _, _ = context.call("accept_tree", sampled=draws(depths), drafts=drafts, **tree).result
    with located("a tree's run differs from plain decoding: "):
        context.expect("tokens", tokens[:, :3], plain, is_result=True)


@case("sample", "invariant", "a-tree-row-equals-its-chain")
def _(context: CaseContext) -> None:
    """Bit for bit: the last draft's row gives the same token as in a chain of that draft's ancestors."""
    requests = context.scaled(24, 1)
    shape = Shape(vocab=304, rows=5 * requests, drafts=4, runs=(5,), styles=("peaked",))
    given = Batch(shape, "tree or chain").arguments("sample", mask=None, mask_rows=None, forced=None)
    drafts, parents = given["drafts"].clamp(min=0), torch.tensor([[-1, -1, 0, 1]] * requests)
    in_tree = drawn(context.call("sample", **given | {"drafts": drafts, "parents": parents}))
    rows = (given["row_starts"][:-1, None] + torch.tensor([0, 2, 4])).flatten()
    chain = {name: given[name][rows] for name in ("logits", "slots", "positions")}
    chain |= {"drafts": drafts[:, [1, 3]], "row_starts": torch.arange(requests + 1) * 3}
    context.expect("as a chain, tokens", drawn(context.call("sample", **given | chain)), in_tree[rows], is_result=True)
