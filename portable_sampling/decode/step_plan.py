"""Planning a decode step: the calls from `begin_step` to `end_step`, for one call signature and one usage.

Each `plan_...` method decides which calls the step needs, and adds them to the plan. None of those calls loops over
requests or reads a value from the device. `end_step` comes last, so a step that fails earlier has changed nothing.
"""

from functools import partial

import torch
from torch import Tensor

from ..ops import OPS
from ..ops.marks import MARK_WORDS
from ..registry.planner import OpFunction, PlanBuilder
from ..registry.sample_plan import UnfusedRequests, plan_copy, plan_gumbel_sample, plan_sample, plan_stages
from ..stages.base import Stages
from ..stages.call import SampleCall
from ..stages.sample_and_score import tokens_by_row
from ..stages.table import MARKING, REPETITION_STOP, SOFT_CAP
from .config import Config
from .features import StageUse, Usage
from .head_plan import HeadPlanner
from .score_plan import ScorePlanner
from .step_record import Step
from .tables import SlotTables


class StepPlanner:
    """Adds the calls of one step to a plan."""

    def __init__(self, plan: PlanBuilder[Step], config: Config, tables: SlotTables, usage: Usage) -> None:
        self.plan, self.config, self.tables, self.usage = plan, config, tables, usage
        self.inputs = plan.example.inputs

    def plan_step(self) -> None:
        if self.inputs.logits is None:
            self.plan_no_tokens()
        else:
            self.plan_begin_step()
            if self.inputs.head is None:
                self.plan_tokens()
            else:
                self._plan_tokens_from_hidden_states()
            if self.plan.example.runs is None:
                self.plan_accept_drafts()
        self.plan_end_step()

    def _plan_tokens_from_hidden_states(self) -> None:
        head = HeadPlanner(self.plan, self.config, self.tables, self.usage)
        head.plan_logits()
        self.inputs = self.plan.example.inputs
        self.plan_tokens()
        head.plan_unwanted_scores()

    def plan_no_tokens(self) -> None:
        def no_tokens(step: Step) -> None:
            step.runs = step.inputs.slots.new_full((step.inputs.slots.shape[0], 1), -1, dtype=torch.int64)

        self.plan.add("give no request a token", no_tokens)
        self.plan.example.runs = self._placeholder(self.inputs.slots.shape[0], 1)

    def plan_begin_step(self) -> None:
        """Find each row's position, and turn the rows that can give no token into padding."""
        # `state` holds only the tables of the stages in use. That is how `sample` learns which stages to apply.
        tables, state = self.tables.begin_step, self.tables.state_for(self.usage.stages)
        may_force = len(self.config.think_start) > 0

        def call(begin_step: OpFunction, step: Step) -> None:
            given = step.inputs
            slots, positions, forced = begin_step(
                {
                    **tables,
                    "slots": given.slots,
                    "drafts": given.drafts,
                    "row_starts": given.row_starts,
                    "parents": given.parents,
                }
            )
            step.live, step.positions = slots.contiguous(), positions.contiguous()
            step.call = SampleCall(
                logits=given.logits,
                slots=step.live,
                positions=step.positions,
                state=state,
                mask=given.mask,
                mask_rows=given.mask_rows,
                drafts=given.drafts,
                row_starts=given.row_starts,
                parents=given.parents,
                forced=forced.contiguous() if may_force else None,
            )

        by_row = self._placeholder(self.inputs.slots.shape[0])
        self.plan.add_op("begin_step", call, (by_row, by_row, by_row))

    def plan_tokens(self, by_row: bool = False) -> None:
        """Draw each row's token and compute the side outputs.

        With `draft_logits` the draw verifies the drafts, and may give only each request's run. `by_row` asks for each
        row's token in that case too.
        """
        config, stages = self.config, self._stages()
        if any(use.stage is MARKING for use in self.usage.stages):
            self._plan_marks()
        scores = ScorePlanner(self.plan, config, self.tables, self.usage.tempered)
        needs_processed = config.sampling_mask or config.reports_processed or self.inputs.draft_logits is not None
        if config.soft_cap and config.reports_scores and not scores.can_score_in_the_draw(stages):
            stages = self._plan_capped_copy(stages)
        if (needs_processed or config.reports_scores) and scores.can_score_in_the_draw(stages):
            scores.plan_sample_and_score(stages)
            return
        if needs_processed:
            self._plan_processed_draw(stages)
        else:
            plan_sample(self.plan, stages, self._unfused_requests())
        has_side_outputs = config.sampling_mask or config.reports_scores
        if self.plan.example.runs is not None and (by_row or has_side_outputs):
            self.plan.add("find each row's token", _tokens_by_row)
            self.plan.example.tokens = self.plan.example.call.positions
        if has_side_outputs:
            scores.plan_side_outputs()

    def _plan_marks(self) -> None:
        """Give the draw a watermark's noise. With `draft_logits`, the first key is left to the draft model."""
        fixed = self.tables.mark_rows | ({} if self.inputs.draft_logits is None else {"first_key_share": 0.0})

        def call(mark_rows: OpFunction, step: Step) -> None:
            draw = step.call
            rows = {"slots": draw.slots, "drafts": draw.drafts, "row_starts": draw.row_starts, "parents": draw.parents}
            draw.marks = mark_rows({**fixed, **rows}).contiguous()

        slots = self.plan.example.call.slots
        self.plan.add_op("mark_rows", call, slots.new_empty((slots.shape[0], MARK_WORDS), dtype=torch.int32))

    def _stages(self) -> Stages:
        """The stages that the requests use, and those that the sampler or the step's own arguments turn on."""
        names = [use.stage.name for use in self.usage.stages]
        names += ["mask"] * (self.inputs.mask is not None) + ["forced_tokens"] * (len(self.config.think_start) > 0)
        names += [SOFT_CAP.name] * bool(self.config.soft_cap)
        return tuple(stage for stage in self.config.stages if stage.name in names and stage.is_in_sample)

    def _plan_capped_copy(self, stages: Stages) -> Stages:
        """Let a capped copy stand for the model's logits, which raw scores come from. Returns the other stages."""
        state = self.tables.state_for(self.usage.stages, with_soft_cap=False)

        def use_copy(step: Step) -> None:
            step.call = step.call.but(state=state)
            step.use_logits(step.call.logits)

        plan_copy(self.plan)
        plan_stages(self.plan, (SOFT_CAP,), self._unfused_requests())
        self.plan.add("take the capped copy for the model's logits", use_copy)
        use_copy(self.plan.example)
        return tuple(stage for stage in stages if stage is not SOFT_CAP)

    def _unfused_requests(self) -> UnfusedRequests:
        unfused = [use for use in self.usage.stages if use.requests is not None]
        counts = {use.stage.name: use.requests or 0 for use in unfused}
        return UnfusedRequests(
            self.usage.unfused_requests, counts, {use.stage.name: self.tables[use.stage.switch] for use in unfused}
        )

    def _plan_processed_draw(self, stages: Stages) -> None:
        """Apply every stage to a float32 copy and draw from that, because later calls need the processed logits."""
        plan, requests = self.plan, self._unfused_requests()
        plan_copy(plan)
        plan_stages(plan, tuple(stage for stage in stages if stage.phase != "cut"), requests)
        if self.config.reports_processed and self.usage.tempered:
            plan.add("keep the logits from before the cuts", _keep_uncut)
        plan_stages(plan, tuple(stage for stage in stages if stage.phase == "cut"), requests)
        if self.inputs.draft_logits is None:
            plan_gumbel_sample(plan)
            return
        plan.add_op(
            "rejection_sample",
            partial(_rejection_sample, self.config.verifies_blocks),
            (self._runs_placeholder(), None),
        )

    def plan_accept_drafts(self) -> None:
        if self.inputs.parents is not None:
            self.plan.add_op("accept_tree", _accept_tree, (self._runs_placeholder(), None, None))
        elif self.inputs.drafts is not None:
            self.plan.add_op("accept_drafts", _accept_drafts, (self._runs_placeholder(), None))

    def plan_end_step(self) -> None:
        """Cut each run at its first stop, and append it to its request."""
        tables = self.tables.end_step

        def call(end_step: OpFunction, step: Step) -> None:
            given, runs = step.inputs, step.tokens.unsqueeze(1) if step.runs is None else step.runs
            if step.log is not None:
                step.log.before_writes(step.live, step.positions, step.writes, step.is_recorded)
            step.result = end_step(
                {
                    **tables,
                    "slots": given.slots,
                    "tokens": runs,
                    "row_starts": given.row_starts,
                    "pooled": given.pooled is not None,
                    "repeated_after": step.repeated_after,
                }
            )

        for use in self.usage.stages:
            if use.stage is REPETITION_STOP and self.inputs.logits is not None:
                self._plan_find_repetitions(use)
        keeps_state = self.inputs.logits is not None and any(use.stage.keeps_state for use in self.usage.stages)
        if keeps_state:
            self.plan.add("advance", _advance, backend="your stages")
        self.plan.add_op("end_step", call)
        if self.config.verifies_blocks:
            renew = self.tables.renew_draft_seeds
            self.plan.add("renew the drafter's seeds", lambda step: renew())
        if keeps_state:
            self.plan.add("store the stages' state", _store_state)

    def _plan_find_repetitions(self, use: StageUse) -> None:
        tables = self.tables.named(OPS["find_repetitions"].kinds)
        fixed = {**tables, **dict(use.sizes), "vocab_size": self.config.vocab_size}

        def call(find_repetitions: OpFunction, step: Step) -> None:
            given, runs = step.inputs, step.tokens.unsqueeze(1) if step.runs is None else step.runs
            found = find_repetitions({**fixed, "slots": given.slots, "tokens": runs, "row_starts": given.row_starts})
            step.repeated_after = found.contiguous()

        requests = (self.inputs.slots if self.inputs.drafts is None else self.inputs.drafts).shape[0]
        self.plan.add_op("find_repetitions", call, self.inputs.slots.new_empty(requests, dtype=torch.int32))

    def _placeholder(self, *shape: int) -> Tensor:
        """An uninitialized int64 tensor, which stands for a result while the plan is made."""
        return torch.empty(shape, dtype=torch.int64, device=self.inputs.slots.device)

    def _runs_placeholder(self) -> Tensor:
        assert self.inputs.drafts is not None
        return self._placeholder(self.inputs.drafts.shape[0], self.inputs.drafts.shape[1] + 1)


def _keep_uncut(step: Step) -> None:
    step.uncut = step.call.logits.clone()


def _rejection_sample(block: bool, rejection_sample: OpFunction, step: Step) -> None:
    call = step.call
    runs, _ = rejection_sample(
        {
            "logits": call.logits,
            "slots": call.slots,
            "temperature": call.state.temperature,
            "seeds": call.state.seeds,
            "positions": call.positions,
            "drafts": call.drafts,
            "row_starts": call.row_starts,
            "draft_logits": step.inputs.draft_logits,
            "draft_columns": step.inputs.draft_columns,
            "block": block,
            "marks": call.marks,
        }
    )
    step.runs = runs.contiguous()


def _tokens_by_row(step: Step) -> None:
    """`rejection_sample` gives tokens by request, but the side outputs need the token that each row gave, or -1."""
    assert step.runs is not None and step.call.row_starts is not None
    step.tokens = tokens_by_row(step.runs, step.call.row_starts, step.call.slots.shape[0])


def _accept_drafts(accept_drafts: OpFunction, step: Step) -> None:
    runs, _ = accept_drafts({"sampled": step.tokens, "drafts": step.call.drafts, "row_starts": step.call.row_starts})
    step.runs = runs.contiguous()


def _accept_tree(accept_tree: OpFunction, step: Step) -> None:
    call = step.call
    runs, _, rows = accept_tree(
        {"sampled": step.tokens, "drafts": call.drafts, "row_starts": call.row_starts, "parents": call.parents}
    )
    step.runs, step.tree_rows = runs.contiguous(), rows


def _advance(step: Step) -> None:
    runs = step.tokens.unsqueeze(1) if step.runs is None else step.runs
    step.writes = tuple(write for advance in step.advances for write in advance(runs))


def _store_state(step: Step) -> None:
    for write in step.writes:
        write.table[write.slots] = write.values
