"""What the rules that cut a row share."""

from collections.abc import Callable

from torch import Tensor

from portable_sampling.batched.slots import temperature_of
from portable_sampling.ops.rows import BANNED, clean

from .host_or_device import chunks, idle

#: From some rows' clean values, their temperatures and their settings, both [n, 1]: the tokens to ban.
Dropped = Callable[[Tensor, Tensor, Tensor], Tensor]


def cut_rows(
    logits: Tensor, slots: Tensor, temperature: Tensor, settings: Tensor, active: Tensor, dropped: Dropped
) -> None:
    """Cut the `active` rows that are neither greedy nor padding, a few at a time. `settings` is [N, 1]."""
    row_temperature, random = temperature_of(temperature, slots)
    active = active & random
    for part in chunks(logits, logits.shape[1]):
        if not idle(active[part]):
            banned = dropped(clean(logits[part]), row_temperature[part], settings[part])
            logits[part].masked_fill_(banned & active[part], BANNED)
