"""DRY."""

import torch
from torch import Tensor

from portable_sampling.batched.bits import word_and_bit
from portable_sampling.batched.devices import on_host
from portable_sampling.batched.drafts import earlier_drafts
from portable_sampling.batched.integers import arange, high_word, leading, sort_integers
from portable_sampling.batched.slots import setting
from portable_sampling.ops.rows import BANNED, LARGEST, clean, in_vocabulary
from portable_sampling.ops.tensors import ID_BITS
from portable_sampling.stages.history_window import capped

from ..collect import implements
from .history_window import repeat_lengths, windows
from .host_or_device import idle
from .tables import pick, put


@implements
def apply_dry(
    logits: Tensor,
    slots: Tensor,
    dry_multiplier: Tensor,
    dry_base: Tensor,
    dry_allowed_length: Tensor,
    dry_last_n: Tensor,
    dry_breakers: Tensor,
    history: Tensor,
    lengths: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> None:
    earlier, vocab_size = earlier_drafts(logits, drafts, row_starts, parents), logits.shape[1]
    multiplier, base = setting(dry_multiplier, slots, 0.0), setting(dry_base, slots, 0.0)
    allowed = setting(dry_allowed_length, slots, 0).clamp(min=0)
    sizes = setting(dry_last_n, slots, 0).masked_fill(~((multiplier > 0) & (base >= 1)), 0)
    for window in windows(slots, sizes, history, lengths, earlier, reach):
        part, tokens, count = window
        most, is_token = capped(tokens.shape[1] - 1, longest), in_vocabulary(tokens, vocab_size)
        is_breaker = is_token & _has_bits(dry_breakers, slots[part], tokens.clamp(0, vocab_size - 1))
        unbroken = leading(~is_breaker).sum(1, keepdim=True)
        excess = repeat_lengths(window, most).minimum(unbroken) - allowed[part]
        extends = (excess >= 0) & is_token & ~is_breaker & (arange(tokens.shape[1], tokens) < count - 1)
        if idle(extends):
            continue
        ids, exponents, valid = _largest_by_token(tokens, excess, extends)
        penalties = (multiplier[part] * _power(base[part], exponents, most)).clamp(max=LARGEST)
        before = clean(pick(logits[part], ids))
        put(logits[part], ids, (before - penalties).clamp(min=-LARGEST), valid & (before > BANNED))


def _has_bits(bitsets: Tensor, slots: Tensor, ids: Tensor) -> Tensor:
    word, bit = word_and_bit(ids)
    return bitsets[slots[:, None].clamp(0, bitsets.shape[0] - 1), word] & bit != 0


def _largest_by_token(tokens: Tensor, amounts: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ids and amounts, and which entry has each id's largest valid amount."""
    keys = (tokens * 2**32 + amounts).masked_fill(~valid, -(2**32))
    if on_host(keys):
        keys = keys.topk(int(valid.sum(1).max())).values
    else:
        keys, _ = sort_integers(keys, 32 + ID_BITS, descending=True)
    ids = high_word(keys)
    is_first = ids != torch.nn.functional.pad(ids[:, :-1], (1, 0), value=-1)
    return ids, keys & 0xFFFFFFFF, is_first & (ids >= 0)


def _power(base: Tensor, exponents: Tensor, most: int) -> Tensor:
    power, bit = base.new_ones(exponents.shape), 1
    while bit <= most and not idle(exponents >= bit):
        power = torch.where(exponents & bit > 0, power * base, power)
        base, bit = base * base, 2 * bit
    return power
