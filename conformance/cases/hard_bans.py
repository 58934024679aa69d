"""Hard cases of masks and the other bans."""

from functools import partial

import torch

from portable_sampling.ops.rows import BANNED

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import SmallVocab, arguments, drawn, hard


@hard("zero-times-infinity", 3, "apply_min_tokens", "sample", quick=True)
def _(small: SmallVocab) -> None:
    """The first row has just reached its minimum, and the second is one short of it."""
    stops = {"min_lengths": [7, 8], "stop_ids": small.at([[1], [1]]), "num_stop_ids": [1, 1]}
    got = small.run(logits=small.rows([[-0.0, 5, BANNED]] * 2), temperature=[0.0, 0.0], **stops)
    small.expect(got, [[0, 5, BANNED], [0, BANNED, BANNED]], [1, 0])


@hard("grammar-against-minimum", 3, "sample", "apply_min_tokens", quick=True)
def _(small: SmallVocab) -> None:
    """The grammar allows only a stop token in the first row, and one other in the second."""
    masked = [[BANNED, 1, BANNED], [BANNED, 1, -50]]
    logits = small.rows([[3, 1, -50]] * 2 if small.op == "sample" else masked)
    stops = {"min_lengths": [11, 11], "stop_ids": small.at([[0, 1, 1]] * 2), "num_stop_ids": [3, 3]}
    got = small.run(logits=logits, mask=small.bits([[1], [1, 2]]), **stops)
    small.expect(got, [masked[0], [BANNED, BANNED, -50]], [1, 2])


@hard("row-with-two-masks", 3, "bitmask", "sample", quick=True)
def _(small: SmallVocab) -> None:
    """Row 0 is named twice, by entries that are more than a kernel's block apart. Padding may repeat."""
    rows = [0, 1, *[-1] * 130, 0]
    mask = small.bits([[0, 1], [1, 2], *[[]] * 130, [1, 2]])
    got = small.run(logits=small.rows([[9, 1, 5]] * 3), temperature=[0.0] * 3, mask=mask, rows=rows, mask_rows=rows)
    small.expect(got, [[BANNED] * 3, [BANNED, 1, 5], [9, 1, 5]], [-1, 2, 0])


@hard("minimum-yields-before-bad-words", 3, "sample")
def _(small: SmallVocab) -> None:
    """The minimum length sees the token that a bad word bans later, so it does not yield, and nothing is left."""
    stops = {"min_lengths": [11], "stop_ids": small.at([[0]]), "num_stop_ids": [1]}
    words = {"bad_word_ids": small.at([[1]]), "bad_word_offsets": [[0, 1]], "num_bad_words": [1]}
    history = {"history": [[0]], "prompt_lengths": [1], "lengths": [1]}
    small.expect(small.run(logits=small.rows([[3, 1, BANNED]]), **stops, **words, **history), tokens=[-1])


@hard("bias-before-penalties", 3, "sample")
def _(small: SmallVocab) -> None:
    """(1 + 3) / 2 loses to 3, and 1 / 2 + 3 would win."""
    bias = {"bias_ids": small.at([[0]]), "bias_values": [[3.0]], "num_bias": [1]}
    penalties = {"repetition": [2.0], "frequency": [0.0], "presence": [0.0], **small.tables([[0]], [[]])}
    small.expect(small.run(logits=small.rows([[1, 0, 3]]), temperature=[0.0], **bias, **penalties), tokens=[2])


@hard("bias-does-not-unban", 3, "apply_logit_bias", "sample")
def _(small: SmallVocab) -> None:
    bias = {"bias_ids": small.at([[0, 1, 2]]), "bias_values": [[100.0, 100.0, -1.0]], "num_bias": [3]}
    allowed = {"allowed_ids": small.at([[0, 2, 1]]), "num_allowed": [2]}
    small.expect(small.run(logits=small.rows([[BANNED, 1, 1]]), **bias, **allowed), [[BANNED, BANNED, 0]], [2])


@hard("bad-words-across-drafts", 5, "apply_bad_words", "sample", quick=True)
def _(small: SmallVocab) -> None:
    """The prompt is [1] and the output [2]. [1, 2, 4] begins in the prompt; the other two words end after drafts."""
    got = small.run(
        logits=small.rows([[0, 0, 0, 0, 9]] * 3),
        slots=[0, 0, 0],
        seeds=[0],
        temperature=[0.0],
        drafts=small.at([[3, 1]]),
        row_starts=[0, 3],
        history=small.at([[1, 2, 0]]),
        prompt_lengths=[1],
        lengths=[2],
        num_bad_words=[3],
        bad_word_ids=small.at([[1, 2, 4, 2, 3, 4, 3, 1, 4]]),
        bad_word_offsets=[[0, 3, 6, 9]],
    )
    small.expect(got, [[0, 0, 0, 0, 9], [0, 0, 0, 0, BANNED], [0, 0, 0, 0, BANNED]], [4, 0, 0])


@hard("forced-beats-every-ban", 3, "apply_forced_tokens", "sample")
def _(small: SmallVocab) -> None:
    rows = [[5, 4, BANNED], [5, 4, BANNED]]
    got = small.run(logits=small.rows(rows), forced=small.at([2, -1]), mask=small.bits([[1], [1]]), top_k=[1, 1])
    small.expect(got, [[BANNED, BANNED, 0], rows[1]], [2, 1])


def _narrow_mask(vocab: int, words: int, context: CaseContext) -> None:
    logits, width = torch.arange(context.vocab(vocab), dtype=torch.float32)[None], 32 * words
    values = {"logits": logits, "mask": [[-1] * words], "temperature": [0.0]}
    got = context.check(context.op, **arguments(context, context.op, values))
    if context.op == "sample":
        context.expect("tokens", drawn(got), [width - 1])
    else:
        context.expect("logits", got.arguments["logits"], logits.masked_fill(logits >= width, BANNED))


def _bit_31(vocab: int, word: int, context: CaseContext) -> None:
    """An arithmetic shift smears the sign bit, and a test for `> 0` misses it."""
    words = torch.zeros((1, vocab // 32), dtype=torch.int32)
    words[0, word], token = -(2**31), 32 * word + 31
    logits, only = torch.full((1, vocab), 2.0), torch.arange(vocab)[None] == token
    values = {"logits": logits, "mask": words, "seen": words, "counts": torch.zeros((1, vocab), dtype=torch.int32)}
    values |= {"repetition": torch.tensor([0.5]), "frequency": torch.zeros(1), "presence": torch.zeros(1)}
    got = context.check(context.op, **arguments(context, context.op, values))
    if context.op == "sample":
        context.expect("tokens", drawn(got), [token])
        del values["mask"]
        got = context.check("sample", **arguments(context, "sample", values | {"temperature": [0.0]}))
        context.expect("tokens", drawn(got), [token])
    else:
        wanted = logits.masked_fill(~only, BANNED) if context.op == "bitmask" else logits.masked_fill(only, 4)
        context.expect("logits", got.arguments["logits"], wanted)


for _op in ("bitmask", "sample"):
    case(_op, "hard", "narrow-mask", quick=_op == "bitmask")(partial(_narrow_mask, 40, 1))
    case(_op, "hard", "narrow-mask-spread")(partial(_narrow_mask, 600, 9))
for _op in ("bitmask", "apply_penalties", "sample"):
    case(_op, "hard", "bit-31")(partial(_bit_31, 64, 0))
    case(_op, "hard", "bit-31-spread", quick=_op == "bitmask")(partial(_bit_31, 416, 9))


@hard("a-minimum-of-one", 2, "apply_min_tokens", "sample")
def _(small: SmallVocab) -> None:
    stops = {"stop_ids": small.at([[0]] * 2), "num_stop_ids": [1] * 2, "min_lengths": [1] * 2}
    got = small.run(logits=small.rows([[1, 0]] * 2), positions=[0, 1], temperature=[0.0] * 2, **stops)
    small.expect(got, logits=[[BANNED, 0], [1, 0]], tokens=[1, 0])
