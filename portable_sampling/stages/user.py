"""`Stage`: the class that a user's own rule subclasses, and what it is shown of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import Tensor

Value = bool | int | float | Sequence[int] | Sequence[float]
Applied = Tensor | Mapping[str, Tensor] | tuple[Tensor, Mapping[str, Tensor]] | None


@dataclass(frozen=True, eq=False)
class StageRows:
    """The rows that a `Stage` is called on. Every tensor except `history` has an entry for each row.

    The tensors are on the device. Only read them.
    """

    #: bool: whether the row's request uses the stage. What the stage does to any other row is thrown away.
    on: Tensor
    #: int64: the row's slot, or -1 for padding.
    slots: Tensor
    #: int64: how many tokens come before the one that is drawn, the prompt and the row's `drafts` included.
    positions: Tensor
    #: float32: the temperature that a cut divides by. It is 1 for a greedy request, and under `temperature_last`.
    temperature: Tensor
    #: The request's values of `Stage.params`.
    values: Mapping[str, Tensor]
    #: The request's `Stage.state`, as it would be after the row's `drafts`.
    state: Mapping[str, Tensor]
    #: int64 [rows, S]: the drafts that come before the row, padded with -1. Each of them is in the vocabulary.
    drafts: Tensor
    #: int32 [slots, max_len]: each slot's prompt and output, without drafts. A prompt's placeholders are negative.
    history: Tensor
    #: int32: how much of its slot's history is the prompt.
    prompt_lengths: Tensor
    #: In `advance`: the tensors that `apply` saved for these rows. It is empty for tokens from `Sampler.append`.
    saved: Mapping[str, Tensor] = field(default_factory=dict)

    def last_tokens(self, count: int) -> Tensor:
        """The last `count` tokens before each row, drafts included, as int64 [rows, count]. -1 pads the front."""
        places = self.positions[:, None] + torch.arange(-count, 0, device=self.positions.device)
        tokens = self.history[self.slots.clamp(min=0)[:, None], places.clamp(0, self.history.shape[1] - 1)].long()
        if width := self.drafts.shape[1]:
            first_draft = (self.positions - (self.drafts >= 0).sum(1))[:, None]
            drafted = self.drafts.gather(1, (places - first_draft).clamp(0, width - 1))
            tokens = torch.where(places >= first_draft, drafted, tokens)
        return tokens.masked_fill(places < 0, -1)


class Stage:
    """A sampling rule of your own, for `Sampler(stages=[...])`.

    Keep nothing about requests in the object: the sampler holds `params` and `state`, and moves them with the request.
    If `apply` and `advance` never read a value from the device, a step with the stage can be captured.
    """

    #: The stage's name in messages and exports. By default it is the class's name.
    name: str = ""
    #: An "edit" runs after the built-in bans and penalties, and a forced token overrides it. A "cut" runs after the
    #: built-in cuts, and like them leaves greedy requests alone.
    phase: Literal["edit", "cut"] = "edit"
    #: The keys that a request may give in `SamplingParams.extra`, with their default values. A default's type decides
    #: the dtype of its tensor: bool, int32 or float32. If a default is a list, a request may give a list up to that
    #: long, and the default supplies the missing entries.
    params: Mapping[str, Value] = MappingProxyType({})
    #: The initial values of what the sampler keeps for each request. Their types work as in `params`.
    state: Mapping[str, Value] = MappingProxyType({})

    def is_on(self, values: Mapping[str, Any]) -> bool:
        """Whether a request with these values uses the stage.

        By default it does if any value differs from its default, or if the stage has no `params`.
        """
        declared = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in self.params.items()}
        neutral = {name: tuple(x) if isinstance(x, Iterable) else x for name, x in declared.items()}
        return not neutral or values != neutral

    def check(self, values: Mapping[str, Any]) -> None:
        """Raise `ValueError` to refuse a request that uses the stage."""

    def start(self, values: Mapping[str, Any], prompt_ids: Sequence[int]) -> Mapping[str, Value]:
        """Return the parts of a new request's state that differ from `state`."""
        return {}

    def apply(self, logits: Tensor, rows: StageRows) -> Applied:
        """Change the float32 [rows, V] logits in place, or return new ones. -inf bans a token.

        The logits hold no NaN or +inf, and are not divided by the temperature. A token that is already banned stays
        banned, whatever you write in its place.

        To pass something on to `advance`, return a dict of tensors with an entry for each row, or the pair of new
        logits and such a dict. `advance` finds it in `rows.saved`.
        """
        raise NotImplementedError

    def advance(self, tokens: Tensor, logits: Tensor | None, rows: StageRows) -> Mapping[str, Tensor]:
        """Return the parts of `rows.state` that change when each row gives its token, as new tensors.

        `logits` are as `apply` left them, or None for tokens that `Sampler.append` adds. This method must have no
        other effect, because it is also called for drafts that are then rejected.
        """
        return {}
