"""The `SuffixDrafter`: the settings of suffix drafts, and the store of earlier outputs that they draw on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops.suffix_drafts import MAX_DEPTH
from ..ops.suffix_store import MAX_SPAN
from ..ops.tensors import MAX_DRAFTS, MAX_VOCAB
from ..registry.api import Ops
from ..registry.warm_up import warm_up

# Each token takes up to four cells, so at least half of the index is free of live entries.
_CELLS_PER_TOKEN = 8
_LEAST_CELLS = 4096


class SuffixDrafter:
    """Drafts tokens without a model. It looks for a request's last tokens in earlier text, and proposes what followed.

    It runs on the device of `ops`, and keeps nothing for each request.
    No method waits for the device, and each can be captured in a device graph.

    Args:
        max_drafts: the most drafts per request, up to 64.
        max_depth: the most tokens that are matched, up to 64.
        max_spec_factor: a proposal has at most this many drafts for each token that matched.
        min_token_prob: a proposal ends before its estimated probability falls below this.
        store_tokens: the capacity of the store of earlier outputs, which all requests share. It may be up to 2^24
            tokens, and each takes 68 bytes. With 0, a request's drafts depend on that request alone.
        excluded_ids: tokens that are never drafted. A proposal ends before them, as it does before a stop id.
    """

    def __init__(
        self,
        ops: Ops,
        *,
        max_drafts: int = 8,
        max_depth: int = 24,
        max_spec_factor: float = 1.0,
        min_token_prob: float = 0.1,
        store_tokens: int = 2**18,
        excluded_ids: Sequence[int] = (),
    ) -> None:
        if not isinstance(ops, Ops):
            raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
        self.ops = ops
        self._settings = (
            values.integer("max_drafts", max_drafts, 1, MAX_DRAFTS),
            values.integer("max_depth", max_depth, 1, MAX_DEPTH),
            values.real("max_spec_factor", max_spec_factor, 0),
            values.real("min_token_prob", min_token_prob, 0, 1),
        )
        capacity = values.integer("store_tokens", store_tokens, 0, MAX_SPAN)
        excluded = values.token_set("excluded_ids", excluded_ids)
        values.check_vocabulary("excluded_ids", excluded, MAX_VOCAB)

        self._store: dict[str, Any] = {}
        with torch.inference_mode(False):  # Inference tensors could not be changed outside that mode.
            self._excluded = torch.tensor(excluded, dtype=torch.int32, device=ops.device) if excluded else None
            if capacity:
                cells = max(capacity * _CELLS_PER_TOKEN, _LEAST_CELLS)
                self._store = {
                    "store_tokens": torch.zeros(capacity, dtype=torch.int32, device=ops.device),
                    "store_index": torch.zeros(cells, dtype=torch.int64, device=ops.device),
                    "store_total": torch.zeros(1, dtype=torch.int64, device=ops.device),
                }

    @property
    def max_drafts(self) -> int:
        """The most drafts that one request gets in a step."""
        return self._settings[0]

    def propose(
        self,
        slots: Tensor,
        history: Tensor,
        lengths: Tensor,
        *,
        max_lengths: Tensor | None = None,
        finish: Tensor | None = None,
        stop_ids: Tensor | None = None,
        num_stop_ids: Tensor | None = None,
    ) -> Tensor:
        """Drafts for `slots` [B], as int64 [B, max_drafts] padded with -1. `ops.suffix_drafts` defines them."""
        limits = max_lengths, finish, stop_ids, num_stop_ids, self._excluded
        drafts: Tensor = self.ops.suffix_drafts(slots, history, lengths, *self._settings, *limits, **self._store)
        return drafts

    def remember(self, slots: Tensor, history: Tensor, prompt_lengths: Tensor, lengths: Tensor) -> None:
        """Add these slots' outputs, without their prompts, to the store if there is one.

        Once the store is full, they overwrite its oldest tokens.
        """
        if self._store:
            self.ops.store_outputs(slots, history, prompt_lengths, lengths, **self._store)

    def _warm_up(self, vocab_size: int) -> None:
        calls = dict.fromkeys(
            ("suffix_drafts", "store_outputs") if self._store else ("suffix_drafts",), (torch.float32,)
        )
        warm_up(self.ops.planner.selection, vocab_size, torch.float32, calls)

    def clear(self) -> None:
        """Empty the store. Captured graphs stay valid."""
        for tensor in self._store.values():
            tensor.zero_()
