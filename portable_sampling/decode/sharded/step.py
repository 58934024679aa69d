"""The decode step of a `Sampler` that was given a `VocabShard`. Every rank keeps the whole slot tables."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...batched.bits import pack_bits
from ...batched.slots import temperature_of
from ...ops.cuts import overflow_shift
from ...ops.rows import BANNED
from ...ops.tensors import MAX_VOCAB, words_for
from ...registry.planner import PlanBuilder
from ...stages.call import SampleCall
from ..config import Config
from ..features import Features, Usage
from ..output import StepOutput
from ..step import StepRunner
from ..step_inputs import StepInputs
from ..step_log import StepLog
from ..step_plan import RAW, TEMPERED, Step, StepPlanner, zero_scores
from ..tables import SlotTables
from .pipeline import Drawn
from .scores import score
from .shard import VocabShard


class ShardedStepRunner(StepRunner):
    """Its plans are an unsharded sampler's, except that the ranks draw and score together."""

    def __init__(self, shard: VocabShard, config: Config, tables: SlotTables, features: Features, log: StepLog) -> None:
        super().__init__(shard.ops, config, tables, features, log)
        self._shard, self._link, self._window = shard, shard._link, shard._window
        self.width, self.topk_logprobs, self._alignment = shard._width, shard.topk_logprobs, 1

    def run(self, inputs: StepInputs) -> StepOutput:
        with self.guard():
            if inputs.draft_logits is not None:
                raise ValueError("a Sampler on a VocabShard verifies token-only drafts, and takes no draft_logits")
            return super().run(inputs)

    def usage_for(self, slots: Collection[int] | None) -> Usage:
        return super().usage_for(None)  # The ranks must have one plan, even if only some of them can read `slots`.

    def add_calls(self, plan: PlanBuilder[Step], usage: Usage) -> None:
        planner = StepPlanner(plan, self._config, self._tables, usage)
        if plan.example.inputs.logits is None:
            plan.add("check that the ranks agree", self._agree_on_pooling, backend="VocabShard")
            planner.plan_no_tokens()
        else:
            planner.plan_begin_step()
            keeps_uncut = self._config.reports_processed and usage.tempered
            plan.add(
                "draw and score across the ranks", lambda step: self._draw(step, keeps_uncut), backend="VocabShard"
            )
            plan.example.tokens = plan.example.call.positions
            planner.plan_accept_drafts()
        planner.plan_end_step()

    def guard(self) -> AbstractContextManager[None]:
        return self._link.guard()

    def agree(self, **facts: object) -> None:
        self._link.agree(**facts)

    def shared_seed(self, seed: int, given: bool) -> int:
        """Inside `guard`, check that all ranks have built the same sampler. Returns the first rank's seed."""
        if (size := self._config.vocab_size) != self._window.vocab_size:
            raise ValueError(f"vocab_size is {size}, but the VocabShard's is {self._window.vocab_size}")
        self.agree(call="Sampler", seed=seed if given else None, **vars(self._config))
        high, low = self._link.gather_on_host(divmod(seed, 2**32))[0]
        return high * 2**32 + low

    def warm_up(self, dtype: torch.dtype, other_ops: Collection[str]) -> None:
        """A rank works on its slice, and on float32 copies of that slice which are widened to whole tiles."""
        window = self._window
        for size in {window.stop - window.start, window.high - window.low} - {0}:
            self._ops.warm_up(min(size, MAX_VOCAB), dtype)

    def _agree_on_pooling(self, step: Step) -> None:
        self.agree(call="step without logits", rows=len(step.inputs.slots))

    def _draw(self, step: Step, keeps_uncut: bool) -> None:
        drawn = self._shard._draw(step.call, keeps_uncut)
        step.tokens = drawn.tokens.contiguous()
        if self._config.sampling_mask:
            step.side["sampling_mask"] = self._sampling_mask(drawn)
        if self._config.reports_scores:
            step.side |= self._sharded_scores(step.call, drawn)
            zero_scores(step)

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
        if config.reports_processed:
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
