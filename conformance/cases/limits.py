"""Calls at the documented limits, in which the very last draft, entry or token decides the result."""

from functools import partial

import torch
from torch import Tensor

from portable_sampling import Finish
from portable_sampling.decode.config import MAX_LIST
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, GREEDY_BELOW, MAX_TEMPERATURE
from portable_sampling.ops.suffix_store import MAX_SPAN
from portable_sampling.ops.tensors import MAX_DRAFTS, MAX_VOCAB, words_for
from portable_sampling.ops.thinking import MAX_CLOSE_MARKERS, MAX_MARKER_TOKENS
from portable_sampling.values import MAX_LEN

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import arguments, drawn

_VOCAB, _ROWS = 208, MAX_DRAFTS + 1


def _check(context: CaseContext, values: Arguments) -> Arguments:
    """Check the op on those of the values that it takes. Returns its arguments afterwards, and its `result`."""
    got = context.check(context.op, **arguments(context, context.op, values))
    return got.arguments | {"result": got.result}


def _needs_a_device(context: CaseContext, what: str) -> None:
    if context.is_slow:
        raise context.too_slow(what)


def _running(history: Tensor, lengths: list[int], vocab: int = _VOCAB) -> Arguments:
    """Slot i holds row i of the history, and may fill it."""
    count = len(history)
    return {
        "history": history.int(),
        "lengths": lengths,
        "slots": list(range(count)),
        "max_lengths": [history.shape[1]] * count,
        "finish": [Finish.NONE] * count,
        "vocab_size": vocab,
    }


# The most drafts.


def _longest_run(layout: str, context: CaseContext) -> None:
    """Every draft is accepted, or in a star only the last one is. The last draft is what changes the last row."""
    run = torch.arange(100, 100 + _ROWS)
    sampled = torch.cat([run[-2:-1], run[1:]]) if layout == "star" else run
    logits = torch.zeros(_ROWS, _VOCAB).scatter(1, sampled[:, None], 30)
    values = _running(torch.zeros(1, 2 * _ROWS), [2]) | {"logits": logits, "sampled": sampled, "seeds": [3]}
    values |= {"slots": [0] * _ROWS, "positions": list(range(2, 2 + _ROWS)), "row_starts": [0, _ROWS]}
    values |= {"drafts": run[None, :-1], "prompt_lengths": [0], "temperature": [0.0]}
    if layout in ("path", "star"):
        values["parents"] = torch.arange(-1, MAX_DRAFTS - 1)[None].clamp(max=-1 if layout == "star" else None, min=-1)
    if context.op == "rejection_sample":
        values |= {"temperature": [1.0], "draft_logits": logits[None, :-1] / 2 if layout == "drafter" else None}
    else:  # In the last row, a bad word takes the lead from one token and a penalty from another.
        logits[-1, [7, run[-2]]] = torch.tensor([32.0, 31.0])
    values |= {"bad_word_ids": [[int(run[-2]), 7]], "bad_word_offsets": [[0, 2]], "num_bad_words": [1]}
    values |= {"repetition": [1.0], "frequency": [0.0], "presence": [2.0], "counts": [[0] * _VOCAB]}
    values |= {"seen": [[0] * words_for(_VOCAB)], "thinking_budgets": [0], "thinking_opened": [-1]}
    _check(context, values | {"think_start": [int(run[-2])], "think_end": [9]})


for _op in ("accept_drafts", "rejection_sample", "sample", "apply_penalties", "apply_bad_words"):
    case(_op, "hard", "most-drafts-in-a-chain", quick=_op == "accept_drafts")(partial(_longest_run, "chain"))
for _op in ("gather_inputs", "begin_step"):
    case(_op, "hard", "most-drafts-in-a-chain", quick=True)(partial(_longest_run, "chain"))
for _op in ("accept_tree", "gather_inputs", "begin_step", "sample", "apply_penalties", "apply_bad_words"):
    case(_op, "hard", "most-drafts-in-a-path", quick=_op == "accept_tree")(partial(_longest_run, "path"))
case("accept_tree", "hard", "most-drafts-in-a-star", quick=True)(partial(_longest_run, "star"))
case("rejection_sample", "hard", "most-drafts-with-their-logits")(partial(_longest_run, "drafter"))


def _most_new_tokens(context: CaseContext) -> None:
    """The first run's last token is a stop id, and the second's completes a stop sequence."""
    runs = torch.arange(2 * _ROWS).view(2, -1)
    values = _running(torch.zeros(2, 80), [1, 1]) | {"tokens": runs, "num_tokens": [_ROWS] * 2}
    values |= {"seen": [[0] * words_for(_VOCAB)] * 2, "counts": [[0] * _VOCAB] * 2}
    values |= {"stop_ids": [[_ROWS - 1]] * 2, "num_stop_ids": [1] * 2, "prompt_lengths": [1] * 2}
    values |= {"stop_sequences": runs[[1, 1]].int(), "num_stop_entries": [_ROWS] * 2, "min_lengths": [0] * 2}
    context.expect("lengths", _check(context, values)["lengths"], [1 + _ROWS] * 2)


for _op in ("post_update", "end_step"):
    case(_op, "hard", "most-new-tokens", quick=True)(_most_new_tokens)


# The longest thinking markers.


def _longest_markers(context: CaseContext) -> None:
    """Each history lacks one token of a marker. In every second one, the marker's first token is wrong too."""
    markers = torch.arange((2 + MAX_CLOSE_MARKERS) * MAX_MARKER_TOKENS).view(-1, MAX_MARKER_TOKENS) + 1
    start, end, closers = markers[0], markers[1], torch.nn.functional.pad(markers[2:], (0, 1), value=-1)
    texts = markers[[0, 0, 1, 1, -1, -1]]
    texts[1::2, 0] = 0
    history = torch.nn.functional.pad(texts[:, :-1], (0, 9))
    values = _running(history, [MAX_MARKER_TOKENS - 1] * 6, vocab=400) | {"thinking_opened": [-1, -1, 0, 0, 0, 0]}
    values |= {"think_start": start.int(), "think_end": end.int(), "think_close": closers.flatten().int()}
    if context.op == "end_step":
        opened = _check(context, values | {"tokens": texts[:, -1:]})["thinking_opened"]
        context.expect("thinking_opened", opened, [MAX_MARKER_TOKENS, -1, -1, 0, -1, 0])
        return
    values |= {"slots": torch.arange(12) // 2, "row_starts": torch.arange(7) * 2, "drafts": texts[:, -1:]}
    forced, first = _check(context, values | {"thinking_budgets": [0] * 6})["result"][2], int(end[0])
    context.expect("forced", forced[:6], [-1, first, -1, -1, end[-1], -1])
    context.expect("forced", forced[6:], [first, first, first, -1, first, first])


for _op in ("begin_step", "end_step"):
    case(_op, "hard", "longest-markers", quick=True)(_longest_markers)


# The longest history, lists and store.


def _longest_history(context: CaseContext) -> None:
    """The history ends with 5, 6, 7, 5 and has room for two more tokens. All before that is the prompt."""
    _needs_a_device(context, f"{MAX_LEN} tokens")
    history = torch.ones(1, MAX_LEN, dtype=torch.int32)
    history[0, -6:-2] = torch.tensor([5, 6, 7, 5])
    values = _running(history, [MAX_LEN - 2], vocab=16) | {"prompt_lengths": [MAX_LEN - 6]}
    if context.op == "suffix_drafts":  # The reference would take many seconds.
        settings = {"max_drafts": 2, "max_depth": 1, "max_spec_factor": 2.0, "min_token_prob": 0.1}
        drafts = context.call(context.op, **arguments(context, context.op, values | settings)).result
        context.expect("drafts", drafts, [[6, -1]])
        return
    values |= {"logits": torch.eye(16)[[6]], "temperature": [0.0], "positions": [MAX_LEN - 2], "reach": 8}
    values |= {"tokens": [[2, 3, 4]], "num_tokens": [3], "seen": [[0]], "counts": [[0] * 16]}
    values |= {"bad_word_ids": [[7, 5, 6]], "bad_word_offsets": [[0, 3]], "num_bad_words": [1]}
    values |= {"window_repetition": [2.0], "window_frequency": [0.5], "window_presence": [0.0], "penalty_last_n": [8]}
    values |= {"dry_multiplier": [1.0], "dry_base": [2.0], "dry_allowed_length": [1], "dry_last_n": [8]}
    values |= {"dry_breakers": [[0]], "ngram_size": [2], "ngram_window": [8]}
    if context.op == "end_step":
        values |= {"stop_sequences": [[5, 2, 3]], "num_stop_entries": [3], "min_lengths": [MAX_LEN - 1]}
    if context.op == "store_outputs":
        values |= {"store_tokens": [0] * 8, "store_index": [0] * 64, "store_total": [0]}
    if context.op == "sample":
        values = {name: value for name, value in values.items() if name in _FOR_BAD_WORDS}
    _check(context, values)


_FOR_BAD_WORDS = {*OPS["apply_bad_words"].kinds, "temperature", "positions"}
for _op in (
    *("gather_inputs", "begin_step", "end_step", "post_update", "bincount", "store_outputs", "suffix_drafts"),
    *("sample", "apply_bad_words", "apply_penalty_window", "apply_dry", "apply_no_repeat_ngram"),
):
    case(_op, "hard", "longest-history")(_longest_history)


def _longest_list(name: str, context: CaseContext) -> None:
    """Only the list's last entry names token 9, which is the row's best and the run's only token."""
    _needs_a_device(context, f"{MAX_LIST} entries")
    vocab = MAX_VOCAB if name == "bias" else 16  # A bias may name each id only once.
    ids = torch.arange(vocab).roll(-10) if name == "bias" else torch.full((MAX_LIST,), 3)
    ids, count = ids.int().index_fill(0, torch.tensor([MAX_LIST - 1]), 9)[None], [MAX_LIST]
    values = _running(torch.ones(1, 4), [1], vocab) | {"prompt_lengths": [0], "temperature": [0.0], "tokens": [[9]]}
    values["logits"] = torch.zeros(1, vocab).index_fill(1, torch.tensor([9]), 5)
    lists: dict[str, Arguments] = {
        "bias": {"bias_ids": ids, "bias_values": (ids == 9) * -9.0 + 0.5, "num_bias": count},
        "allowed-ids": {"allowed_ids": ids, "num_allowed": count},
        "stop-ids": {"stop_ids": ids, "num_stop_ids": count}
        | ({} if context.op == "end_step" else {"min_lengths": [9]}),
        "stop-sequences": {
            "num_stop_entries": count,
            "stop_sequences": ids.index_fill(1, torch.tensor([MAX_LIST - 2]), -1),
            "min_lengths": [0],
        },
        "bad-words": {
            "num_bad_words": count,
            "bad_word_ids": ids,
            "bad_word_offsets": torch.arange(MAX_LIST + 1).int()[None],
        },
        "token-ids": {"token_ids": ids},
    }
    values |= lists[name]
    if context.op == "end_step" and name == "stop-ids":
        del values["prompt_lengths"]
    if name != "bad-words":
        _check(context, values)
        return
    got = context.call(context.op, **arguments(context, context.op, values))  # The reference would take many seconds.
    is_banned = drawn(got) != 9 if context.op == "sample" else got.arguments["logits"][:, 9] == BANNED
    context.expect("whether the last word is banned", is_banned, [True])


for _name, _ops in {
    "bias": ("apply_logit_bias", "sample"),
    "allowed-ids": ("apply_logit_bias", "sample"),
    "stop-ids": ("apply_min_tokens", "sample", "end_step"),
    "stop-sequences": ("end_step",),
    "bad-words": ("apply_bad_words", "sample"),
    "token-ids": ("token_logprobs",),
}.items():
    for _op in _ops:
        case(_op, "hard", f"longest-list-of-{_name}")(partial(_longest_list, _name))


@case("topk_logprobs", "hard", "largest-k")
def _(context: CaseContext) -> None:
    _needs_a_device(context, f"{MAX_VOCAB} log-probabilities")
    _check(context, {"logits": context.random.bell(1, MAX_VOCAB), "tokens": [MAX_VOCAB - 1], "k": MAX_VOCAB})


def _largest_store(context: CaseContext) -> None:
    """The output lies across the end of the ring."""
    _needs_a_device(context, f"{MAX_SPAN} stored tokens")
    store = {"store_tokens": torch.zeros(MAX_SPAN, dtype=torch.int32), "store_total": torch.tensor([MAX_SPAN - 3])}
    store["store_index"] = torch.zeros(2**14, dtype=torch.int64)
    output = _running(torch.tensor([[1, 2, 3, 4, 5, 6]]), [6]) | {"prompt_lengths": [0]} | store
    if context.op == "store_outputs":
        _check(context, output)
        return
    OPS["store_outputs"].reference(**arguments(context, "store_outputs", output))
    settings = {"max_drafts": 3, "max_depth": 2, "max_spec_factor": 2.0, "min_token_prob": 0.1, "lengths": [2]}
    drafts = context.call(context.op, **arguments(context, context.op, output | settings)).result
    context.expect("drafts", drafts, [[3, 4, 5]])


for _op in ("store_outputs", "suffix_drafts"):
    case(_op, "hard", "largest-store")(_largest_store)


# The range of temperatures.


def _extreme_temperatures(context: CaseContext) -> None:
    """The rows have the lowest temperature that draws, the highest that is greedy, the cap, and one above the cap."""
    coldest = torch.tensor(GREEDY_BELOW)
    temperature = torch.tensor([coldest, coldest.nextafter(torch.zeros(())), MAX_TEMPERATURE, 1e38])
    logits = torch.zeros(4, context.vocab(300))
    logits[:2, 5], logits[2:, :200] = 2e-6, -3e31
    logits[:2, 200:] = -1
    _check(context, {"logits": logits, "temperature": temperature, "min_p": [1e-6] * 4})


for _op in ("gumbel_sample", "sample", "rejection_sample", "apply_temperature", "apply_min_p", "sampling_mask"):
    case(_op, "hard", "extreme-temperatures")(_extreme_temperatures)
