"""Hard cases of penalties, and of the tables behind them."""

import torch

from portable_sampling.ops.rows import pack_bits
from portable_sampling.ops.tensors import words_for

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import SmallVocab, hard

_PENALTY_OPS = ("apply_penalties", "bincount", "sample")


def _penalize(
    small: SmallVocab, tables: dict[str, object], after: list[list[float]], best: list[int], **rest: object
) -> None:
    """`bincount` must build the tables, and the other ops must give `after` from them."""
    if small.op == "bincount":
        stale = {name: torch.as_tensor(tables[name]) + 1 for name in ("seen", "counts")}
        got = small.run(**tables | stale, slots=list(range(len(after))))
        for name in stale:
            small.context.expect(name, got.arguments[name], tables[name])
        return
    off = {"repetition": [1.0] * len(after), "frequency": [0.0] * len(after), "presence": [0.0] * len(after)}
    small.expect(small.run(**tables | off | rest, temperature=[0.0] * len(after)), after, best)


@hard("prompt-versus-output", 3, *_PENALTY_OPS, quick=True)
def _(small: SmallVocab) -> None:
    tables = small.tables(prompts=[[1, 1]], outputs=[[2]])
    _penalize(small, tables, [[0, 2, 1.25]], [1], logits=small.rows([[0, 2, 2]]), frequency=[0.5], presence=[0.25])


@hard("id-outside-the-vocabulary", 32, *_PENALTY_OPS)
def _(small: SmallVocab) -> None:
    tables, after = small.tables([[32], [5]], [[], []]), [[2.0] * 32, [2.0] * 32]
    after[1][5] = 1
    _penalize(small, tables, after, [0, 0], logits=small.rows([[2] * 32] * 2), repetition=[2.0, 2.0])


@hard("placeholder-ids", 3, *_PENALTY_OPS)
def _(small: SmallVocab) -> None:
    tables = small.tables([[], []], [[2, -1], [1]])
    _penalize(small, tables, [[0, 0, 0], [0, -1, 0]], [0, 0], logits=small.rows([[0] * 3] * 2), frequency=[0.0, 1.0])


@hard("repetition-by-sign", 4, "apply_penalties", "sample")
def _(small: SmallVocab) -> None:
    tables = small.tables([[0, 1, 2]], [[]])
    _penalize(small, tables, [[2, -4, 0, 3]], [3], logits=small.rows([[4, -2, 0, 3]]), repetition=[2.0])


@hard("drafts-count-as-output", 3, "apply_penalties", "sample")
def _(small: SmallVocab) -> None:
    got = small.run(
        **small.tables([[2]], [[]]),
        repetition=[1.0],
        frequency=[1.0],
        presence=[0.5],
        seeds=[0],
        temperature=[0.0],
        logits=small.rows([[0, 2, -1]] * 3),
        slots=[0, 0, 0],
        drafts=small.at([[1, 1]]),
        row_starts=[0, 3],
    )
    small.expect(got, [[0, 2, -1], [0, 0.5, -1], [0, -0.5, -1]], [1, 1, 0])


@hard("placeholder-ids", 3, "post_update")
def _(small: SmallVocab) -> None:
    before, after = small.tables([[0], [0]], [[], []]), small.tables([[0], [0]], [[2], []])
    got = small.run(**before, slots=[0, 1], tokens=small.at([[2, -1], [3, 1]]), num_tokens=[2, 2])
    for name in ("history", "lengths", "seen", "counts"):
        small.context.expect(name, got.arguments[name], after[name])


@hard("full-history", 10, "post_update", quick=True)
def _(small: SmallVocab) -> None:
    prompts = [[4] * 5, [6]]
    for output, accepted, then in (([], [7, 9], [7, 9]), ([7, 9], [1, 2], [7, 9, 1]), ([7, 9, 1], [3, 3], [7, 9, 1])):
        got = small.run(**small.tables(prompts, [output, []]), slots=[0], tokens=small.at([accepted]), num_tokens=[2])
        after = small.tables(prompts, [then, []])
        for name in ("history", "lengths", "seen", "counts"):
            small.context.expect(name, got.arguments[name], after[name])


@case("post_update", "hard", "one-word-twice")
def _(context: CaseContext) -> None:
    """Tokens of one run that share a word of `seen`, its sign bit among them, or are the same token."""
    tables = {name: torch.zeros(1, width, dtype=torch.int32) for name, width in (("seen", 2), ("counts", 64))}
    tables |= {"history": torch.zeros(1, 8, dtype=torch.int32), "lengths": torch.zeros(1, dtype=torch.int32)}
    run = {"slots": torch.tensor([0]), "tokens": torch.tensor([[31, 0, 31, 31]]), "num_tokens": torch.tensor([4])}
    got = context.check("post_update", **run, **tables)
    context.expect("seen", got.arguments["seen"], [[1 - 2**31, 0]])
    context.expect("the counts of tokens 0 and 31", got.arguments["counts"][0, [0, 31]], [1, 3])


@case("bincount", "hard", "launch-limits")
def _(context: CaseContext) -> None:
    """A program for each 256 tokens of each prompt would be more than the 65,535 that Ascend can launch."""
    prompts, length, vocab = context.scaled(384, 2), 50_001, 1000
    first = torch.arange(prompts, dtype=torch.int32)[:, None]
    history = (first + torch.arange(length, dtype=torch.int32)) % vocab
    got = context.call(
        "bincount",
        slots=torch.arange(prompts).flip(0),
        history=history,
        prompt_lengths=torch.zeros(prompts, dtype=torch.int32),
        lengths=torch.full((prompts,), length, dtype=torch.int32),
        seen=torch.zeros((prompts, words_for(vocab)), dtype=torch.int32),
        counts=torch.zeros((prompts, vocab), dtype=torch.int32),
    )
    context.expect("counts", got.arguments["counts"], 50 + (torch.arange(vocab) == first))
    context.expect("seen", got.arguments["seen"], pack_bits(torch.ones(prompts, vocab)))
    context.remark = f"{prompts} prompts of {length} tokens"
