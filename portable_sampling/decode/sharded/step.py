"""The decode step of a `Sampler` that was given a `VocabShard`. Every rank keeps the whole slot tables."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...batched.bits import pack_bits
from ...batched.slots import temperature_of
from ...ops.cuts import overflow_shift
from ...ops.rows import BANNED
from ...ops.tensors import MAX_VOCAB, words_for
from ...stages.base import Implementations
from ...stages.call import SampleCall
from ...stages.user_run import Write
from ..config import Config
from ..step import RAW, TEMPERED, Step
from ..tables import SlotTables
from .pipeline import Drawn, check_stages
from .scores import score
from .shard import VocabShard


class ShardedStep(Step):
    def __init__(self, shard: VocabShard, config: Config, tables: SlotTables) -> None:
        check_stages(config.stages)
        super().__init__(shard.ops, config, tables)
        self._shard, self._link, self._window = shard, shard._link, shard._window
        self.width, self.topk_logprobs = shard._width, shard.topk_logprobs

    def guard(self) -> AbstractContextManager[None]:
        return self._link.guard()

    def agree(self, **facts: object) -> None:
        self._link.agree(**facts)

    def shared_seed(self, seed: int, given: bool) -> int:
        """Inside `guard`: check that all ranks have built the same sampler, and return the first one's seed."""
        if (size := self._config.vocab_size) != self._window.vocab_size:
            raise ValueError(f"vocab_size is {size}, but the VocabShard's is {self._window.vocab_size}")
        self.agree(call="Sampler", seed=seed if given else None, **vars(self._config))
        high, low = self._link.gather_on_host(divmod(seed, 2**32))[0]
        return high * 2**32 + low

    def _look_at_backends(self) -> None:
        self._is_own = self._is_fused = False  # The ranks compare every step, so none can be repeated unchecked.

    def warm_up(self, dtype: torch.dtype) -> None:
        """The rank's own work is done on its slice, and on float32 copies of it in whole tiles."""
        window = self._window
        for size in {window.stop - window.start, window.high - window.low} - {0}:
            self._ops.warm_up(min(size, MAX_VOCAB), dtype)

    def _decide(
        self, calls: Implementations, draw: tuple[Any, ...], draft_logits: Tensor | None, draft_columns: Tensor | None
    ) -> tuple[Tensor, dict[str, Any], Sequence[Write]]:
        if draft_logits is not None:
            raise ValueError("a Sampler on a VocabShard verifies token-only drafts, and takes no draft_logits")
        call = SampleCall(*draw)
        drawn = self._shard._draw(call, self._needs_uncut())
        side = {"sampling_mask": self._sampling_mask(drawn)} if self._config.sampling_mask else {}
        if self._reports_scores:
            side |= self._sharded_scores(call, drawn)
        if call.drafts is None or call.row_starts is None:
            return drawn.tokens[:, None], side, ()
        if call.parents is not None:
            runs, _, side["tree_rows"] = self._ops.accept_tree(drawn.tokens, call.drafts, call.row_starts, call.parents)
            return runs, side, ()
        return self._ops.accept_drafts(drawn.tokens, call.drafts, call.row_starts)[0], side, ()

    def _sampling_mask(self, drawn: Drawn) -> Tensor:
        """The ranks' bits are disjoint, so their sum is their union."""
        window = self._window
        chosen = window.ids(drawn.tokens.device) == drawn.tokens[:, None]
        own = pack_bits((drawn.processed > BANNED) & (drawn.random | chosen))
        margins = window.low // 32, words_for(window.vocab_size) - words_for(window.high)
        return self._link.sum(torch.nn.functional.pad(own, margins))

    def _divided(self, own: Tensor, drawn: Drawn, call: SampleCall) -> Tensor:
        """As `apply_temperature` on the whole rows: one that would overflow is shifted by the best of all ranks."""
        temperature, _ = temperature_of(call.state.temperature, call.slots)
        return (own - overflow_shift(drawn.best, temperature, own.dtype)) / temperature

    def _sharded_scores(self, call: SampleCall, drawn: Drawn) -> dict[str, Any]:
        config, tables, logits = self._config, self._tables, self._window.unpadded(call.logits)
        if self._reports_processed:
            modes = call.of_rows(tables["logprobs_modes"])[:, None]
            x = drawn.processed if drawn.uncut is None else torch.where(modes == TEMPERED, drawn.uncut, drawn.processed)
            logits = torch.where(modes == RAW, logits, self._divided(x[:, self._window.own], drawn, call))
        named_ids = call.of_rows(tables["named_ids"]) if config.max_logprob_token_ids else None
        k = config.max_logprobs or 0
        scores = score(self._ops, self._link, self._window, logits, drawn.tokens, k, named_ids, config.entropy)
        side = {"entropy": scores.entropy, "named_logprobs": None if named_ids is None else scores.named}
        if config.max_logprobs is not None:
            side |= {"logprob_ids": scores.ids, "logprobs": scores.logprobs, "ranks": scores.ranks}
        return side
