"""The decode step of a `Sampler` that was given a `VocabShard`. Every rank keeps the whole slot tables."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

from torch import Tensor

from ...batched.devices import on_host
from ...registry.plan import Plan
from ...registry.planner import PlanBuilder
from ...stages.watermark import Watermark
from ..config import Config
from ..features import Usage
from ..output import StepOutput
from ..step import StepRunner
from ..step_inputs import StepInputs
from ..step_log import StepLog
from ..step_plan import StepPlanner
from ..step_record import Step
from ..tables import SlotTables
from .exchange import Exchange
from .link import checksum
from .requests import ShardedFeatures
from .shard import VocabShard, shapes_of

#: With these arguments of `sample`, each rank turns the gathered tokens into its requests' output on its own.
_SHARED = ("slots", "positions", "drafts", "row_starts", "parents")


class ShardedStepRunner(StepRunner):
    """Its plans are an unsharded sampler's, except that each rank draws and scores only some of the rows."""

    _features: ShardedFeatures

    def __init__(
        self, shard: VocabShard, config: Config, tables: SlotTables, features: ShardedFeatures, log: StepLog
    ) -> None:
        if config.vocab_size != shard._vocab_size:
            raise ValueError(f"vocab_size is {config.vocab_size}, but the VocabShard's is {shard._vocab_size}")
        super().__init__(shard.ops, config, tables, features, log)
        self._link, self._slices = shard._link, shard._slices
        self.width, self._topk_logprobs = shard._width, shard.topk_logprobs
        self._completed_steps = 0
        self._slots: list[int] | None = None  # Those of the running step, if this rank's host knows them.

    def shared_seed(self, seed: int, given: bool) -> int:
        """Inside `guard`, check that all ranks have built the same sampler. Returns the first rank's seed."""
        self._link.agree({"call": "Sampler", "seed": seed if given else None, **vars(self._config)})
        if self._config.watermark is not None:
            self._agree_on_keys(self._config.watermark)
        high, low = self._link.gather_on_host(divmod(seed, 2**32))[0]
        return high * 2**32 + low

    def _agree_on_keys(self, watermark: Watermark) -> None:
        """Only a hash of the keys is sent. An error does not show even that, since guesses could be tested with it."""
        hashed = [checksum(str(watermark.arguments("cpu")["keys"].tolist()))]
        first_rank = self._link.gather_on_host(hashed).index(hashed)
        self._link.expect_check()
        self._link.agree({"call": "Sampler", "the watermark's keys": f"those of rank {first_rank}"})

    def guard(self) -> AbstractContextManager[None]:
        self._slots = None
        return self._link.guard()

    def agree(self, **facts: object) -> None:
        state = {"completed steps": self._completed_steps, "checksum of the requests": f"{self._features.checksum:x}"}
        self._link.agree(facts | state, self._slots)

    def run(self, inputs: StepInputs) -> StepOutput:
        with self.guard():
            output = super().run(inputs)
        self._completed_steps += 1
        return output

    def usage_for(self, slots: Collection[int] | None) -> Usage:
        self._slots = None if slots is None else list(slots)
        return super().usage_for(None)  # The ranks must have one plan, even if only some of them can read `slots`.

    def _is_aligned(self, logits: Tensor | None) -> bool:
        return True  # The kernels read the exchanged rows, which are a new tensor.

    def checked(self, inputs: StepInputs) -> StepInputs:
        if inputs.head is not None:
            raise ValueError("a Sampler with a VocabShard takes no head: pass this rank's slice of the logits")
        inputs = super().checked(inputs)
        is_narrow = inputs.draft_columns is None and self.width < self._config.vocab_size
        if is_narrow and inputs.draft_logits is not None and inputs.draft_logits.shape[2] == self.width:
            raise ValueError("draft_logits is as wide as this rank's slice, but must hold the draft model's whole rows")
        return inputs

    def add_calls(self, plan: PlanBuilder[Step], usage: Usage) -> None:
        inputs, planner = plan.example.inputs, StepPlanner(plan, self._config, self._tables, usage)
        facts = {"call": "step without logits", "rows": inputs.slots.shape[0]}
        if inputs.logits is not None:
            stages = [use.stage.name for use in usage.stages]
            facts |= {"call": "step", "dtype": inputs.logits.dtype, "stages": stages, **shapes_of(vars(inputs))}
        plan.add("check that the ranks agree", lambda step: self.agree(**facts), backend="VocabShard")
        if inputs.logits is None:
            planner.plan_no_tokens()
        else:
            planner.plan_begin_step()
            self._plan_draw(plan, usage)
            planner.plan_accept_drafts()
        planner.plan_end_step()

    def _plan_draw(self, plan: PlanBuilder[Step], usage: Usage) -> None:
        """Give every row its token and its side outputs."""
        config, link, call = self._config, self._link, plan.example.call
        # Every rank keeps a stage's state, and needs a request's logits to advance it.
        keeps_state = any(use.stage.keeps_state for use in usage.stages)
        verifies_blocks = config.verifies_blocks and plan.example.inputs.draft_logits is not None
        exchange = Exchange(link, self._slices, call.slots.shape[0], call.drafts, keeps_state, verifies_blocks)
        whole_rows = call.logits.new_empty((exchange.size, config.vocab_size))
        of_window = self._plan_window(plan.nested(_for_window(plan.example, exchange, whole_rows)), usage)

        def draw(step: Step) -> None:
            window = of_window.run(_for_window(step, exchange, exchange.whole_rows(step.inputs.logits)))
            shared = {name: each for name in _SHARED if (each := getattr(step.call, name)) is not None}
            step.side, by_rank = exchange.gather_with({"tokens": window.tokens, **window.side}, [*shared.values()])
            step.tokens, step.advances = _if_equal(step.side.pop("tokens"), shared, by_rank), window.advances

        parts = {f"{exchange.size} of the {call.slots.shape[0]} rows": of_window}
        plan.add("exchange the slices, draw, and gather the results", draw, backend="VocabShard", parts=parts)
        plan.example.tokens = call.positions

    def _plan_window(self, plan: PlanBuilder[Step], usage: Usage) -> Plan[Step]:
        """The ordinary draw, on one rank's whole rows."""
        config, link = self._config, self._link
        # A user's stage may raise on one rank alone. A second check tells the others, before they wait for its results.
        may_raise = any(use.stage in config.user_stages for use in usage.stages)
        if may_raise:
            plan.add("expect a check", lambda step: link.expect_check(), backend="VocabShard")
        StepPlanner(plan, config, self._tables, usage).plan_tokens(by_row=True)
        if may_raise:
            plan.add("check that no stage raised", lambda step: link.agree({"call": "stages"}), backend="VocabShard")
        return plan.finish()


def _if_equal(tokens: Tensor, shared: Mapping[str, Tensor], by_rank: Tensor) -> Tensor:
    """Return the tokens if every rank has the same `shared` arguments. `by_rank` has a row of them for each rank.

    Otherwise every rank raises an error. An accelerator cannot do so without a sync. There every row loses its token
    instead, which ends the step's requests with `ERROR`.
    """
    differs = by_rank != by_rank[0]
    if not on_host(tokens):
        return tokens.masked_fill(differs.any(), -1)
    if differs.any():
        rank, word = differs.nonzero()[0].tolist()
        names = [name for name, each in shared.items() for _ in range(each.numel())]
        raise ValueError(
            f"the ranks disagree: rank {rank} has other {names[word // 2]} than rank 0 for this step's rows"
        )
    return tokens


def _for_window(step: Step, exchange: Exchange, whole_rows: Tensor) -> Step:
    """The record of a step that has only the rows of this rank's window."""
    call = exchange.call_for_window(step.call, whole_rows)
    changes = {name: getattr(call, name) for name in ("logits", "slots", "mask", "mask_rows", "row_starts")}
    window = Step(replace(step.inputs, **changes), is_recorded=step.is_recorded)
    window.call = call
    return window
