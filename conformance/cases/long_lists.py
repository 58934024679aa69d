"""Requests with long lists or a large k. Kernels take these in several blocks, or by another route."""

from functools import partial

import torch
from torch import Tensor

from portable_sampling.ops.rows import BANNED

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import arguments, drawn
from ..inputs.batches import Batch, Shape

_VOCAB = 20_001
_ROWS = 4


def _distinct_ids(context: CaseContext, vocab: int, count: int) -> Tensor:
    """For each row, in no order: all over the vocabulary in the even rows, and side by side in the odd ones."""
    among = [count if row % 2 else vocab for row in range(_ROWS)]
    return torch.stack([vocab - 1 - context.random.permutation(size)[:count] for size in among]).int()


def _many_biases(count: int, context: CaseContext) -> None:
    """The last bias of the list decides the greedy rows, and the first would win if it were left out."""
    vocab = context.vocab(_VOCAB)
    logits, ids = context.random.bell(_ROWS, vocab).bfloat16(), _distinct_ids(context, vocab, count)
    biases = context.random.bell(_ROWS, count) * 2
    logits.scatter_(1, ids[:, :1].long(), 60)
    biases[:, 0], biases[:2, -1] = -100, 30
    values = {"logits": logits, "bias_ids": ids, "bias_values": biases, "num_bias": [count] * _ROWS}
    values |= {"temperature": [0.0, 0.0, 0.7, 1.5], "top_k": [0, 0, 50, 0], "top_p": [1.0, 1.0, 0.9, 0.95]}
    got = context.check(context.op, **arguments(context, context.op, values))
    if context.op == "sample":
        context.expect("the greedy rows' tokens", drawn(got)[:2], ids[:2, -1])


def _many_allowed_ids(context: CaseContext) -> None:
    """The last id of the list is the best that is allowed, and the one after it, which is stale, is better."""
    vocab, count = context.vocab(_VOCAB), 1000
    logits, ids = context.random.bell(_ROWS, vocab).bfloat16(), _distinct_ids(context, vocab, count + 1)
    logits.scatter_(1, ids[:, -2:].long(), torch.tensor([[5, 60]] * _ROWS, dtype=logits.dtype))
    values = {"logits": logits, "allowed_ids": ids, "num_allowed": [count] * _ROWS}
    values |= {"temperature": [0.0, 0.0, 1.0, 2.0], "top_k": [0, 0, 50, 0]}
    got = context.check(context.op, **arguments(context, context.op, values))
    if context.op == "sample":
        context.expect("the greedy rows' tokens", drawn(got)[:2], ids[:2, -2])


def _long_bad_word(context: CaseContext) -> None:
    """The first output ends with all of the word but its last token. Each other differs from that in one place."""
    vocab, length = context.vocab(1001), 250
    word = context.random.permutation(vocab)[:length].int()
    history = torch.cat([word[-1:].repeat(5), word[:-1]]).repeat(_ROWS, 1)
    history[[1, 2, 3], [5, 5 + length // 2, -1]] = word[-1]
    logits = torch.zeros(_ROWS, vocab).index_fill(1, word[-1:].long(), 9)
    values = {"logits": logits, "temperature": [0.0] * _ROWS, "history": history}
    values |= {"prompt_lengths": [2] * _ROWS, "lengths": [history.shape[1]] * _ROWS, "num_bad_words": [1] * _ROWS}
    values |= {"bad_word_ids": word.repeat(_ROWS, 1), "bad_word_offsets": [[0, length]] * _ROWS}
    got = context.check(context.op, **arguments(context, context.op, values))
    banned = drawn(got) != word[-1] if context.op == "sample" else got.arguments["logits"][:, word[-1]] == BANNED
    context.expect("whether the word's last token is banned", banned, [True, False, False, False])


def _long_word_among_short_ones(context: CaseContext) -> None:
    """Comparing every word over the longest one's length would take 10^9 steps a row. The long one repeats itself."""
    vocab, length, short = context.vocab(1001), context.scaled(30_000, 600), context.scaled(9000, 200)
    word = torch.cat([torch.tensor([3, 3, 4]).repeat(length // 3), torch.tensor([7])])
    pairs = context.random.integers(4, vocab, short, 2)
    offsets = torch.cat([2 * torch.arange(short + 1), torch.tensor([2 * short + len(word)])]).int()
    history = word[:-1].int().repeat(_ROWS, 1)
    history[[1, 2, 3], [0, length // 2, -1]] = 5
    words = {"bad_word_ids": torch.cat([pairs.flatten(), word]).int(), "bad_word_offsets": offsets}
    values = {name: table.repeat(_ROWS, 1) for name, table in words.items()} | {"history": history}
    counts = {"prompt_lengths": [0] * _ROWS, "lengths": [length] * _ROWS, "num_bad_words": [short + 1] * _ROWS}
    context.check(context.op, **arguments(context, context.op, {"logits": torch.zeros(_ROWS, vocab)} | values | counts))


def _long_prompt(context: CaseContext) -> None:
    """A bad word whose beginning is the output's only token, or else the prompt's last."""
    length = 140_000
    values = {"logits": torch.eye(16)[[9, 9]], "temperature": [0.0] * 2, "history": torch.full((2, length), 4).int()}
    values |= {"lengths": [length] * 2, "prompt_lengths": [length - 1, length]}
    values |= {"bad_word_ids": [[4, 9]] * 2, "bad_word_offsets": [[0, 2]] * 2, "num_bad_words": [1] * 2}
    context.check(context.op, **arguments(context, context.op, values))


def _last_token_left(context: CaseContext) -> None:
    """The ban on a stop id yields only if nothing else is left, and the first row has its very last token."""
    logits = torch.full((2, 140_000), BANNED)
    logits[:, 7], logits[0, -1] = 1, 0
    values = {"logits": logits, "temperature": [0.0] * 2, "min_lengths": [9] * 2}
    context.check(
        context.op, **arguments(context, context.op, values | {"stop_ids": [[7]] * 2, "num_stop_ids": [1] * 2})
    )


def _large_top_k(context: CaseContext) -> None:
    vocab = context.vocab(_VOCAB)
    logits = Batch(Shape(vocab=vocab, rows=_ROWS, dtype=torch.bfloat16, styles=("broad",)), "large top-k").logits
    values = {"logits": logits, "top_k": [1000, 1000, vocab - 1, vocab], "top_p": [1.0, 0.9, 1.0, 0.9]}
    context.check(context.op, **arguments(context, context.op, values | {"temperature": [3.0] * _ROWS}))


def _many_logprobs(size: int, k: int | None, styles: tuple[str, ...], context: CaseContext) -> None:
    """In bfloat16 most of the best thousand tie with others, and must come in the order of their ids."""
    vocab = context.vocab(size)
    shape = Shape(vocab=vocab, rows=len(styles), dtype=torch.bfloat16, styles=styles)
    context.check(context.op, **Batch(shape, "many logprobs").arguments(context.op, k=k or vocab))


for _op in ("apply_logit_bias", "sample"):
    for _count in (300, 1024):
        case(_op, "hard", f"{_count}-biases")(partial(_many_biases, _count))
    case(_op, "hard", "1000-allowed-ids")(_many_allowed_ids)
for _op in ("apply_bad_words", "sample"):
    case(_op, "hard", "long-bad-word")(_long_bad_word)
    case(_op, "hard", "long-prompt")(_long_prompt)
case("apply_bad_words", "hard", "long-word-among-short-ones")(_long_word_among_short_ones)
for _op in ("apply_top_k_top_p", "sampling_mask", "sample"):
    case(_op, "hard", "large-top-k")(_large_top_k)
case("topk_logprobs", "hard", "k1000")(partial(_many_logprobs, _VOCAB, 1000, ("broad", "tied")))
case("topk_logprobs", "hard", "k1000-wide")(partial(_many_logprobs, 151_936, 1000, ("peaked",)))
case("topk_logprobs", "hard", "every-token-in-order")(partial(_many_logprobs, 4099, None, ("holes",)))
case("topk_logprobs", "hard", "k70000")(partial(_many_logprobs, 80_000, 70_000, ("broad",)))
for _op in ("apply_min_tokens", "sample"):
    case(_op, "hard", "only-the-last-token-left")(_last_token_left)


@case("bincount", "hard", "one-token-70000-times")
def _(context: CaseContext) -> None:
    values = {"slots": [0], "history": torch.full((1, 70_000), 5).int(), "prompt_lengths": [0], "lengths": [70_000]}
    got = context.check(context.op, **arguments(context, context.op, values | {"seen": [[0]], "counts": [[0] * 16]}))
    context.expect("counts", got.arguments["counts"][0, 5:6], [70_000])
