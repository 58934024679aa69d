"""Writes that meet in one word of a bitset, or in one entry. The standard variant `one-word` has random ones."""

from functools import partial

import torch

from portable_sampling import Finish
from portable_sampling.ops.rows import pack_bits

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import arguments


def _new_ids_in_one_word(vocab: int, context: CaseContext) -> None:
    """Each run has ids that are new, that share a word with each other or with the prompt, and that come twice."""
    word = vocab - 32
    runs = torch.tensor([[word + 3, word + 31, word + 3, word], [32, word + 9, 33, word + 8], [7, 7, 7, 7]])
    history = torch.cat([torch.full((3, 1), word + 1), runs], dim=1).int()
    seen = pack_bits(torch.arange(vocab) == word + 1).repeat(3, 1)
    values = {"slots": [2, 0, 1], "history": history, "seen": seen, "counts": torch.zeros(3, vocab, dtype=torch.int32)}
    values |= {"tokens": runs, "num_tokens": [4] * 3, "max_lengths": [5] * 3, "finish": [Finish.NONE] * 3}
    if context.op == "bincount":
        values |= {"lengths": [5] * 3, "prompt_lengths": [1] * 3}
    got = context.check(
        context.op, **arguments(context, context.op, {"lengths": [1] * 3, "vocab_size": vocab} | values)
    )
    first = 0 if context.op == "bincount" else 2
    context.expect("the last word of seen", got.arguments["seen"][first, -1:], [0b1011 - 2**31])


for _op in ("end_step", "post_update", "bincount"):
    for _vocab in (32_000, 151_936):
        case(_op, "hard", f"new-ids-in-one-word-v{_vocab}", quick=_vocab == 32_000)(
            partial(_new_ids_in_one_word, _vocab)
        )
