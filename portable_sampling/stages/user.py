"""`Stage`: the class that a user's own rule subclasses, and what it is shown of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import Tensor

Value = bool | int | float | Sequence[int] | Sequence[float]


@dataclass(frozen=True, eq=False)
class StageRows:
    """Some rows of a step, on the device. Every tensor but `history` has an entry for each row. Only read them."""

    #: bool: whether the stage concerns the row. Whatever it makes of any other row is thrown away.
    on: Tensor
    #: int64. Padding has -1.
    slots: Tensor
    #: int64: how many tokens come before the one that is drawn, the prompt and the row's `drafts` included.
    positions: Tensor
    #: float32: what a cut divides by. A greedy request has 1.
    temperature: Tensor
    #: The request's values of `Stage.params`.
    values: Mapping[str, Tensor]
    #: `Stage.state`, after the row's `drafts`.
    state: Mapping[str, Tensor]
    #: int64 [rows, S]: the drafts that come before the row, padded with -1. None is outside the vocabulary.
    drafts: Tensor
    #: int32 [slots, max_len]: each slot's prompt and output, without drafts. A prompt's placeholders are negative.
    history: Tensor
    #: int32: how much of its slot's history is the prompt.
    prompt_lengths: Tensor

    def last_tokens(self, count: int) -> Tensor:
        """int64 [rows, count]: the tokens before each row, drafts included, the newest last. -1 pads the front."""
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

    #: In messages and exports. By default, the class's name.
    name: str = ""
    #: An "edit" runs after the built-in bans and penalties, and a forced token overrides it. A "cut" runs after the
    #: built-in cuts, and like them leaves greedy requests alone.
    phase: Literal["edit", "cut"] = "edit"
    #: The neutral values of what a request may give in `SamplingParams.extra`. Each one's type is its tensor's: bool,
    #: int32 or float32. A list is the longest that a request may give, and pads a shorter one.
    params: Mapping[str, Value] = MappingProxyType({})
    #: What is kept for each request, as it starts. Types are as in `params`.
    state: Mapping[str, Value] = MappingProxyType({})

    def is_on(self, values: Mapping[str, Any]) -> bool:
        """Whether a request with these values uses the stage: one is not neutral, or there are no `params`."""
        declared = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in self.params.items()}
        neutral = {name: tuple(x) if isinstance(x, Iterable) else x for name, x in declared.items()}
        return not neutral or values != neutral

    def check(self, values: Mapping[str, Any]) -> None:
        """Raise `ValueError` to refuse a request that uses the stage."""

    def start(self, values: Mapping[str, Any], prompt_ids: Sequence[int]) -> Mapping[str, Value]:
        """The parts of a request's first state that differ from `state`."""
        return {}

    def apply(self, logits: Tensor, rows: StageRows) -> Tensor | None:
        """Change float32 [rows, V] logits in place, or return new ones. -inf bans a token.

        They hold no NaN or +inf, and are not divided by the temperature.
        """
        raise NotImplementedError

    def advance(self, tokens: Tensor, logits: Tensor | None, rows: StageRows) -> Mapping[str, Tensor]:
        """The parts of `rows.state` that change once each row has given its token, as new tensors.

        `logits` are as `apply` left them, or None for tokens that `Sampler.append` adds. It must have no other effect:
        it is also asked about drafts that are then refused.
        """
        return {}
