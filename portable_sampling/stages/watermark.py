"""The Gumbel watermarks of vLLM and SGLang. A watermark changes no logit: it replaces the noise of the draw."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from .. import values
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.marks import MARK_WORDS, SGLANG, VLLM, halves, mark_of, murmur
from ..ops.rows import earlier_drafts, example_ids, listed, live_rows
from ..ops.step import vocab_size_rule
from ..ops.stream import philox
from .base import BaseStage, Limits, setting

MAX_CONTEXT_WIDTH = 64
#: The random stream whose first word chooses between vLLM's two keys.
KEY_STREAM = 8
#: The values of `deduplicate` in the op.
NOWHERE, IN_OUTPUT, IN_ALL = range(3)

_SCHEMES = {"vllm": VLLM, "sglang": SGLANG}
_SEARCHES = {"none": NOWHERE, "output": IN_OUTPUT, "all": IN_ALL}
_KEY_TEXTS = {VLLM: ("[0-9]{1,20}", 10, "decimal"), SGLANG: ("(0[xX])?[0-9a-fA-F]{1,16}", 16, "hexadecimal")}

Scheme = Literal["vllm", "sglang"]
Keys = Annotated[Tensor, t.Layout("2", torch.int64)]


class Watermark:
    """A watermark that an engine's own detector finds. Its keys never appear in a `repr` or an error.

    Args:
        scheme: "vllm" or "sglang", the engine whose detector will read the text.
        key: the secret, as a 64-bit int or as that engine writes it: decimal text for vLLM, hexadecimal for SGLang.
        second_key: SGLang's `key_b`.
        second_key_share: the share of tokens that the second key marks. For vLLM it is the `alpha` of
            `dual_key_gumbel`, and both keys are derived from `key`. For SGLang it is 1 minus `mixing_probability`, and
            0.5 by default.
        context_width: how many of the tokens before a row decide its noise, up to 64. The detector needs the same
            number. SGLang calls it `context_window`.
        deduplicate: where to look for an earlier use of a row's context. If there is one, the row is not marked,
            because the same noise again could trap the text in a loop. "output" is vLLM's "single_turn", and "all"
            also searches the prompt.
        max_history: how many of the last positions are searched. None is all of them.

    Example:
        >>> Watermark("sglang", key="0x5eed")
        Watermark('sglang', context_width=4, deduplicate='output', max_history=8192, second_key_share=None)
    """

    def __init__(
        self,
        scheme: Scheme,
        key: int | str,
        *,
        second_key: int | str | None = None,
        second_key_share: float | None = None,
        context_width: int = 4,
        deduplicate: Literal["none", "output", "all"] = "output",
        max_history: int | None = 8192,
    ) -> None:
        if not isinstance(scheme, str) or scheme not in _SCHEMES:  # The value is not shown, as it may be the key.
            raise ValueError("scheme must be 'vllm' or 'sglang'")
        values.one_of("deduplicate", deduplicate, tuple(_SEARCHES))
        first = second = _key("key", key, _SCHEMES[scheme])
        share = None if second_key_share is None else _share("second_key_share", second_key_share)
        if scheme == "vllm" and second_key is not None:
            raise ValueError("vLLM derives its two keys from one, so give second_key_share without second_key")
        if scheme == "vllm" and share is not None:
            first, second = _derived(first, b"key_a"), _derived(first, b"key_b")
        elif second_key is not None:
            second, share = _key("second_key", second_key, SGLANG), 0.5 if share is None else share
        elif share is not None:
            raise ValueError("second_key_share needs a second_key")
        self._scheme, self._keys, self._share, self._deduplicate = scheme, (first, second), share, deduplicate
        self._width = values.integer("context_width", context_width, 1, MAX_CONTEXT_WIDTH)
        self._max_history = None if max_history is None else values.integer("max_history", max_history, 1)

    def __repr__(self) -> str:
        return (
            f"Watermark({self._scheme!r}, context_width={self._width}, deduplicate={self._deduplicate!r}, "
            f"max_history={self._max_history}, second_key_share={self._share})"
        )

    @property
    def has_draft_key(self) -> bool:
        """Whether one key is for a draft model and the other for the target, as `draft_logits` needs."""
        return self._scheme == "vllm" and self._share is not None

    def arguments(self, device: torch.device | str) -> dict[str, Any]:
        """The arguments of `ops.mark_rows` that describe this watermark. `keys` is a tensor on the device."""
        return {
            "keys": torch.tensor([key - (key >> 63 << 64) for key in self._keys], device=device),
            "scheme": _SCHEMES[self._scheme],
            "context_width": self._width,
            "deduplicate": _SEARCHES[self._deduplicate],
            "max_history": min(self._max_history or 0, 2**31 - 1),
            "first_key_share": 1.0 - (self._share or 0.0),
        }


def _key(name: str, given: Any, scheme: int) -> int:
    pattern, base, notation = _KEY_TEXTS[scheme]
    if isinstance(given, str) and re.fullmatch(pattern, given.strip()):
        given = int(given, base)
    if isinstance(given, bool | Tensor) or not hasattr(given, "__index__") or not -(2**63) <= int(given) < 2**64:
        raise ValueError(f"{name} must be a 64-bit int, or such an int as {notation} text")
    return int(given) % 2**64


def _share(name: str, given: Any) -> float:
    """Like `values.share`, but the error does not show the value, which may be a misplaced key."""
    with suppress(TypeError, ValueError):
        return values.share(name, given)
    raise ValueError(f"{name} must be a number from 0 to 1")


def _switch(name: str, given: Any) -> bool:
    """Like `values.flag`, but the error does not show the value, which may be a misplaced key."""
    with suppress(TypeError):
        return values.flag(name, given)
    raise TypeError(f"{name} must be True, False or None. The key goes to Sampler(watermark=Watermark(...))")


def _derived(key: int, role: bytes) -> int:
    return int.from_bytes(hashlib.sha256(role + key.to_bytes(8, "big")).digest()[:8], "big")


def first_key_limit(first_key_share: float) -> int:
    """A row takes the first key if its coin, a 32-bit word, is below this."""
    return int(first_key_share * 2**32)


def _rule(given: Arguments) -> None:
    vocab_size_rule(given)
    ranges = {"scheme": (VLLM, SGLANG), "context_width": (1, MAX_CONTEXT_WIDTH), "deduplicate": (NOWHERE, IN_ALL)}
    for name, (least, most) in (ranges | {"max_history": (0, 2**31 - 1), "first_key_share": (0, 1)}).items():
        if name in given and not least <= given[name] <= most:
            raise ValueError(f"{name} must be from {least} to {most}, not {given[name]}")


def _example(vocab_size: int) -> Arguments:
    """Slot 2 repeats a pair in its drafts. Slot 0 has a repeat beyond `max_history`, and slot 3 one in its prompt."""
    histories = [[4, 6, 4, 6, 1, 7, 4, 6], [1] * 8, [9, 3, 5, 8, 0, 0, 0, 0], [7, 2, 1, 7, 2, 0, 0, 0]]
    return {
        "marked": torch.tensor([1, 0, 1, 1], dtype=torch.int32),
        "history": example_ids(vocab_size, histories),
        "prompt_lengths": torch.tensor([0, 2, 0, 3], dtype=torch.int32),
        "lengths": torch.tensor([8, 6, 4, 5], dtype=torch.int32),
        "keys": torch.tensor([0x1234_5678_9ABC_DEF0, -5]),
        "vocab_size": vocab_size,
        "scheme": VLLM,
        "context_width": 2,
        "deduplicate": IN_ALL,
        "max_history": 3,
        "first_key_share": 0.5,
    }


@op(together=(("drafts", "row_starts"),), rule=_rule, example=_example, optional=True)
def mark_rows(
    slots: t.RowIndex,
    marked: t.SlotInt,
    seeds: t.Seeds,
    history: t.History,
    prompt_lengths: t.SlotInt,
    lengths: t.SlotInt,
    keys: Keys,
    vocab_size: int,
    scheme: int = VLLM,
    context_width: int = 4,
    deduplicate: int = IN_OUTPUT,
    max_history: int = 0,
    first_key_share: float = 1.0,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
) -> Tensor:
    """Find each row's [mark](#the-noise-of-a-watermark), for the argument `marks` of a draw. Returns int32 [N, 8].

    A row's text is `history[:length]`, followed by the drafts before the row. Its *context* is the last `context_width`
    tokens of that text, up to 64. With `scheme` 1, which is vLLM's, they must all lie after the prompt. With `scheme`
    2, which is SGLang's, they may lie in the prompt, and a shorter text is the context as a whole. A negative prompt
    length counts as 0.

    The mark is all zeros if the row is padding, if its slot's entry of `marked` is 0, if it has no context, or if an
    earlier position had the same context. With `deduplicate` 1, the positions that count are those after the prompt
    which have a context. With 2 they are all that follow `context_width` tokens, and with 0 there are none. A positive
    `max_history` leaves only that many of the text's last positions.

    A row takes `keys[0]` if its coin is below `floor(first_key_share * 2^32)`, and otherwise `keys[1]`. With scheme 1
    the coin is the first 32-bit word of the row's [random stream](#the-random-stream) 8, at the position that equals
    the text's length. With scheme 2 it is the MurmurHash3 of the four halves of the keys and the context's hash.
    """
    marks = torch.zeros((len(slots), MARK_WORDS), dtype=torch.int64)
    earlier = earlier_drafts(slots.new_empty(()).expand(len(slots), vocab_size), drafts, row_starts, parents)
    first_key, second_key = keys.tolist()
    for row, slot in live_rows(slots, marked):
        text, prompt_length = listed(history, lengths, slot).tolist() + earlier[row], max(int(prompt_lengths[slot]), 0)
        context, end = text[-context_width:], len(text)
        first_in_output = prompt_length + context_width * (scheme == VLLM)
        if not marked[slot] or end < (first_in_output if scheme == VLLM else 1):
            continue
        first = {NOWHERE: end, IN_OUTPUT: first_in_output, IN_ALL: 0}[deduplicate]
        places = range(max(first, context_width, end - max_history if max_history else 0), end)
        if any(text[place - context_width : place] == context for place in places):
            continue
        if scheme == VLLM:
            coin = int(philox(tuple(map(torch.tensor, (0, end, KEY_STREAM, 0))), halves(int(seeds[slot])))[0])
        else:
            coin = murmur((*halves(first_key), *halves(second_key)), murmur(context[:-1], context[-1]))
        key = first_key if coin < first_key_limit(first_key_share) else second_key
        marks[row] = torch.tensor(mark_of(scheme, key, context))
    return marks.int()


@dataclass(frozen=True, kw_only=True)
class WatermarkParams:
    #: With None the request is marked if its sampler has a `watermark`. False opts out. True is like None, except that
    #: a sampler without a watermark refuses the request. Greedy requests are never marked.
    watermark: bool | None = setting(None, _switch)


class Marking(BaseStage[Any]):
    name = "watermark"
    phase = "noise"
    reference = mark_rows
    settings = WatermarkParams

    def __init__(self) -> None:
        super().__init__()
        # The op's other arguments come from the sampler's `Watermark`, and so need no tables.
        self.own = {"marked": self.own["marked"]}

    def can_run(self, limits: Limits) -> bool:
        return limits.watermark is not None

    def is_used(self, params: Any) -> bool:
        return params.watermark is not False

    def check(self, params: Any, limits: Limits) -> None:
        if params.watermark and limits.watermark is None:
            raise self.refusal(params, "watermark=")

    def entries(self, params: Any, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {"marked": int(self.is_used(params))}
