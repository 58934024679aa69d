"""The batches that verification runs. Each *scene* changes the values of `examples.batch` to expose other faults.

Verification allows no rounding margin, so no scene puts a token near the boundary of a cut. Rows have either a few
tokens that carry all of the mass, or many tokens on a few levels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import Op
from ..ops.catalog import Arguments
from ..ops.cuts import OVER_ALL
from ..ops.history import bincount
from ..ops.marks import SGLANG
from ..ops.rows import BANNED, example_ids
from ..ops.state import STATE_LAYOUTS
from ..ops.step import Finish
from ..ops.tensors import Layout, words_for
from ..stages.table import RULES

#: A scene gets the op, its example's values, the vocabulary's size and the logits' dtype. It returns other values.
Scene = Callable[[Op, Arguments, int, torch.dtype], Arguments]

_ID_ARGUMENTS = (
    *("history", "drafts", "sampled", "tokens", "tokens [B, n]", "token_ids", "bias_ids", "allowed_ids", "stop_ids"),
    *("bad_word_ids", "stop_sequences", "think_start", "think_end", "think_close", "excluded_ids"),
)
#: For each row of `tail`, the logits of the example's ids 1 to 9.
_LAST_LOGITS = (
    (6, 1, 4.5, 5, 1.5, 0.5, 0, -1, -2),
    (1, 7, 2, 0, 3, -1, 0.5, 1.5, -3),
    (2, 1, 2.25, 0, 3, 2.5, 1.5, -1, 2.75),
)


def _along(axis: str, op: Op, values: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    """Change the op's tensors whose first dimension is this axis."""
    changed = {}
    for name, kind in (op.kinds | STATE_LAYOUTS if "state" in op.kinds else op.kinds).items():
        if isinstance(kind, Layout) and kind.dims[0] == (axis, 0):
            key = f"{name} {kind.shape}" if f"{name} {kind.shape}" in values else name
            changed[key] = change(values[key])
    return changed


def _counted(values: Arguments, vocab_size: int) -> Arguments:
    """The values, with the `seen` and `counts` that belong to their histories."""
    count = len(values["history"])
    seen, counts = (torch.zeros((count, width), dtype=torch.int32) for width in (words_for(vocab_size), vocab_size))
    bincount(torch.arange(count), values["history"], values["prompt_lengths"], values["lengths"], seen, counts)
    return values | {"seen": seen, "counts": counts}


def _table(requests: list[Arguments], name: str, dtype: torch.dtype, neutral: object) -> Tensor:
    return torch.tensor([settings.get(name, neutral) for settings in requests], dtype=dtype)


def _rule_tables(requests: list[Arguments], vocab_size: int) -> dict[str, Arguments]:
    """`SlotState.stages` for these requests. The other settings are those of slot 1 in the rule's example: off."""
    stages = {rule.name: rule.example(vocab_size) for rule in RULES}
    for tables in stages.values():
        for name, like in tables.items():
            if isinstance(like, Tensor):
                tables[name] = _table(requests, name, like.dtype, like[1].tolist())
    return stages


def _fits(new: Tensor, old: Tensor | None) -> bool:
    """An op's own example may have other shapes than the batch."""
    return old is not None and new.shape == old.shape


def first_step(op: Op, values: Arguments, vocab_size: int, dtype: torch.dtype) -> Arguments:
    """The example as it is."""
    return values


def later_step(op: Op, values: Arguments, vocab_size: int, dtype: torch.dtype) -> Arguments:
    """The same shapes with other values, as when every slot has a new request.

    The first request has a padding row where its second draft was. Most rows are nearly flat, so that their tokens
    depend on the noise inside a tile. The others are dead, half banned, or hold the dtype's lowest value. Slot 1
    has a placeholder in its history. A watermark has the other scheme.
    """
    values = values | _along("R", op, values, lambda table: table.roll(1, 0))
    levels = (torch.arange(8 * vocab_size).view(8, -1) * 37 % 61 % 8).float() / 4
    logits = levels.index_copy(0, torch.tensor([1, 2]), values["logits"][1:3])
    logits[1, vocab_size // 3], logits[2, ::5] = torch.finfo(dtype).min, torch.nan
    logits[4], logits[6, : vocab_size // 2] = BANNED, BANNED
    drafts, history = values["drafts"].clone(), values["history"].clone()
    drafts[0, 1] = history[1, 2] = -1
    changes = {
        "logits": logits,
        "slots": torch.tensor([2, 2, -1, 0, 0, -1, 3, 1]),
        "positions": torch.tensor([70_004, 70_005, 0, 3, 4, 0, 300, 0]),
        "drafts": drafts,
        "history": history,
        "finish": torch.tensor([0, 0, 0, Finish.LENGTH], dtype=torch.int32),
        "forced": torch.tensor([-1, -1, 0, -1, -1, -1, -1 if "state" in op.kinds else 1, -1]),
        "temperature": torch.tensor([0.05, 1.3, 8.0, 1.0], dtype=torch.float32),
        "mask": ~values["mask"].roll(1, 1) | 0x0F0F0F0F,
    }
    values |= {name: changed for name, changed in changes.items() if _fits(changed, values.get(name))}
    return values | {"scheme": SGLANG}


def tail(op: Op, values: Arguments, vocab_size: int, dtype: torch.dtype) -> Arguments:
    """The first request alone, with all of its ids moved to the last nine tokens of a vocabulary of any size.

    Its first row is as a model leaves it. In the second a grammar has banned all but the last tokens, and in the third
    the model has masked the others with the dtype's lowest value.
    """
    last = (vocab_size - torch.tensor([2, 1, 3, 4, 5, 6, 7, 8, 9])) % vocab_size
    moves = dict(zip(example_ids(vocab_size, range(1, 10)).tolist(), last.tolist(), strict=True))
    values = values | {
        name: values[name].clone().apply_(lambda token: moves.get(token, token))
        for name in _ID_ARGUMENTS
        if name in values
    }
    if "logits" in op.kinds:
        values |= _rows_of_the_tail(last, vocab_size, dtype)
    if "state" in op.kinds:  # The rules are off, because together they would leave each row only one token.
        values["stages"] = _rule_tables([{}] * len(values["seeds"]), vocab_size)
    if "draft_logits" in op.kinds:  # The drafter is sure of the first draft's column, which is 16 below its id.
        drafter = torch.full((vocab_size,), -30, dtype=dtype).index_fill(0, (last[2:3] - 16) % vocab_size, 0)
        values["draft_logits"] = drafter.expand(*values["draft_logits"].shape[:2], -1)
        values["drafts"] = last[[2, 1]].expand_as(values["drafts"])
        values["draft_columns"] = torch.arange(-16, vocab_size - 16, dtype=torch.int32)
    values["row_starts"], values["positions"] = values["row_starts"][:2], values["positions"] - 1
    values["num_stop_ids"] = torch.full_like(values["num_stop_ids"], 2)
    values["forced"] = torch.tensor([-1, -1, -1 if "state" in op.kinds else vocab_size - 1])
    values |= _along("N", op, values, lambda rows: rows[:3]) | _along("B", op, values, lambda requests: requests[:1])
    if "counts" in op.writes:  # These tables lack the new tokens, and hold some that a rebuild must clear.
        count = len(values["history"])
        seen, counts = (torch.ones((count, width), dtype=torch.int32) for width in (words_for(vocab_size), vocab_size))
        return values | {"seen": seen, "counts": counts}
    return _counted(values, vocab_size) if op.kinds.keys() & {"counts", "state"} else values


def _rows_of_the_tail(last: Tensor, vocab_size: int, dtype: torch.dtype) -> Arguments:
    background = (-40 - torch.arange(251) / 8).to(dtype)
    logits = background.repeat(3, -(-vocab_size // 251))[:, :vocab_size]
    logits[1, :-40], logits[2] = BANNED, torch.finfo(dtype).min
    logits[[0, 0, 2], [0, vocab_size // 2, vocab_size // 2]] = 1.25
    logits[:, last] = torch.tensor(_LAST_LOGITS, dtype=dtype)
    mask = torch.full((3, words_for(vocab_size)), -1, dtype=torch.int32)
    mask[0, -1], mask[1, :-2] = 0x5555_5555, 0
    return {"logits": logits, "mask": mask, **dict.fromkeys(("rows", "mask_rows"), torch.tensor([2, 0, 1]))}


# In `one_setting_each`, every history is [_BEST, _OTHER] three times, and the first half of it is the prompt.
_BEST, _SECOND, _OTHER = 389, 130, 7
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_k", "min_p", "frequency", "presence", "min_lengths"), 0),
    **dict.fromkeys(("num_bias", "num_allowed", "num_bad_words"), 0),
    "top_p": 1,
    "repetition": 1,
    "prompt_lengths": 3,
    "lengths": 6,
    "history": [_BEST, _OTHER] * 4,
    "bias_ids": [_BEST, _SECOND],
    "bias_values": [-2, -9],
    "allowed_ids": [_OTHER, _SECOND, _BEST],
    "stop_ids": [_OTHER, _BEST],
    "num_stop_ids": 2,
    "bad_word_offsets": [0, 4, 6],
    "bad_word_ids": [*[_OTHER] * 5, _BEST],
    "seeds": 0,
}
_WINDOW = {"penalty_last_n": 4}
#: Greedy requests whose best token loses to the second because of these settings.
_EDITS: tuple[dict[str, Any], ...] = (
    {},  # It has a mask.
    {},  # It is forced.
    {"num_bias": 1},
    {"num_allowed": 2},
    {"min_lengths": 7},
    {"repetition": 3},
    {"frequency": 0.75, "prompt_lengths": 2},
    {"presence": 1.5},
    {"num_bad_words": 2},
    {"frequency": 0.75},  # Here the best token stays ahead, unless the prompt is counted.
    {"num_bad_words": 1, "bad_word_ids": [_OTHER, _BEST, _OTHER, _BEST, 0, 0], "prompt_lengths": 4},  # And here.
    _WINDOW | {"window_repetition": 1.5, "window_frequency": 0.25, "window_presence": 0.25},
    {"dry_multiplier": 0.375, "dry_base": 2},
    {"ngram_size": 3},
)
#: Requests that draw from a row whose mass is nearly all in tokens that these settings cut.
_CUTS: tuple[dict[str, Any], ...] = (
    {"top_k": 2},
    {"top_p": 0.005},
    {"min_p": 0.25},
    {"top_n_sigma": 12},
    {"min_p": 0.25, "temperature": 4, "cut_temperature": 1},
    {"typical_p": 0.01, "temperature": 0.3},
    {"top_p": 0.0085, "seeds": 10},  # This seed draws the second token, which is the one that reaches p.
    {"top_k": 2, "top_p": 0.5, "top_p_over": OVER_ALL, "seeds": 10},
)
#: Requests that draw from a row whose mass is nearly all in its best token, which these settings cut.
_CUTS_OF_THE_BEST: tuple[dict[str, Any], ...] = ({"xtc_probability": 1, "xtc_threshold": 0.001},)


def one_setting_each(op: Op, values: Arguments, vocab_size: int, dtype: torch.dtype) -> Arguments:
    """For an op that takes a `SlotState`: a request for each setting, whose token that setting alone decides.

    The last request has three rows. Its first draft is penalized in the rows that follow it.
    """
    drawn = [{"temperature": 1} | settings for settings in (*_CUTS, *_CUTS_OF_THE_BEST)]
    requests = [*_EDITS, *drawn, {"presence": 1.5, "prompt_lengths": 6}]
    requests = [{"cut_temperature": settings.get("temperature", 0)} | settings for settings in requests]
    count, best, second = len(requests), _BEST % vocab_size, _SECOND % vocab_size

    values = values | _along("R", op, values, lambda table: table[torch.arange(count) % len(table)])
    values |= _along("N", op, values, lambda rows: rows[torch.arange(count + 2) % len(rows)])
    values |= {name: _table(requests, name, values[name].dtype, neutral) for name, neutral in _NEUTRAL.items()}

    logits = torch.zeros((count + 2, vocab_size), dtype=torch.float32)
    logits[:, best], logits[:, second] = 2, 1
    logits[count - 1 - len(_CUTS_OF_THE_BEST) : count - 1, [best, second]] = logits.new_tensor([14, 10])
    mask = torch.full((1, words_for(vocab_size)), -1, dtype=torch.int32)
    mask[0, best // 32] = 0
    drafts = torch.full((count, 2), -1)
    drafts[-1] = torch.tensor([best, _OTHER % vocab_size])
    slots = torch.arange(count + 2).clamp(max=count - 1)
    values |= {
        "stages": _rule_tables(requests, vocab_size),
        "logits": logits,
        "slots": slots,
        "positions": 6 + torch.arange(count + 2) - slots,
        "mask": mask,
        "mask_rows": torch.tensor([0]),
        "forced": torch.full((count + 2,), -1).index_fill(0, torch.tensor([1]), second),
        "drafts": drafts,
        "parents": torch.full((count, 2), -1),
        "row_starts": torch.cat([torch.arange(count), torch.tensor([count + 2])]),
    }
    return _counted(values, vocab_size)
