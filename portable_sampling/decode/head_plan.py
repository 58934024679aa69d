"""Planning the calls that turn a step's hidden states into logits. The rest of the step is planned as usual."""

import functools

import torch
from torch import Tensor

from ..batched.product import whole_product
from ..ops.huge_pages import large_scratch
from ..ops.rows import GREEDY_BELOW
from ..registry.planner import OpFunction, PlanBuilder
from ..stages.base import BaseStage
from ..stages.screening import EVERYTHING, KEPT, SCREENED, TOKEN
from ..stages.table import STAGES_BY_NAME
from .config import Config
from .features import Usage
from .params import LOGPROBS_MODES
from .step_record import Step
from .tables import SlotTables

_PROCESSED = LOGPROBS_MODES.index("processed")


class HeadPlanner:
    """Adds the calls of a step that has a `head`."""

    def __init__(self, plan: PlanBuilder[Step], config: Config, tables: SlotTables, usage: Usage) -> None:
        self.plan, self.config, self.tables, self.usage = plan, config, tables, usage

    def plan_logits(self) -> None:
        """This follows `begin_step`. Later calls find the logits where they would find the model's."""
        plan, inputs, vocab_size = self.plan, self.plan.example.inputs, self.config.vocab_size
        assert inputs.head is not None
        needs_everything = self.config.entropy and self.config.logprobs_mode != "processed"
        with_copy = inputs.head.screens(inputs.slots.shape[0]) and not needs_everything

        def allocate(step: Step, is_example: bool = False) -> None:
            step.hidden = hidden = step.inputs.logits.float()
            shape = hidden.shape[0], vocab_size
            # Mapping a large batch's logits afresh in each step would take as long as the screening.
            step.use_logits(hidden.new_empty(shape) if is_example or step.is_recorded else large_scratch(hidden, shape))

        def call(screen_logits: OpFunction, step: Step) -> None:
            given, head = step.call.by_name(), step.inputs.head
            assert head is not None
            del given["forced"], given["marks"]
            screen_logits({**given, **head.arguments(with_copy), "hidden": step.hidden, "needs": step.needs})

        allocate(plan.example, is_example=True)
        if not with_copy and not inputs.slots.is_cpu:  # On a CPU the op is quicker, because it converts no weights.
            plan.add("compute every logit", _compute_every_logit)
            return
        plan.add("allocate float32 logits", allocate)
        if with_copy:
            self._plan_needs()
        plan.add_op("screen_logits", call)

    def _plan_needs(self) -> None:
        """Work out how many of its logits each slot needs, unless all of them need only their tokens."""
        config, tables = self.config, self.tables
        least = KEPT if config.sampling_mask or self.plan.example.inputs.draft_logits is not None else TOKEN
        stages = [use.stage for use in self.usage.stages if use.stage not in SCREENED and use.stage.phase != "stop"]
        switches = [(tables[stage.switch][:-1], self._need_of(stage)) for stage in stages]
        if least == TOKEN and not switches and not config.reports_scores:
            return

        def find(step: Step) -> None:
            needs = [switch.int() * need for switch, need in switches]
            needs += [self._scores_need()] if config.reports_scores else []
            needs += [tables["lengths"].new_full((config.max_requests,), least)] if least != TOKEN else []
            step.needs = functools.reduce(torch.maximum, needs)

        self.plan.add("find what each slot needs", find)
        self.plan.example.needs = tables["lengths"].new_empty(config.max_requests)

    def _need_of(self, stage: BaseStage[object]) -> int:
        """A watermark, and a cut that follows top-k and top-p, see only what those kept."""
        stages = self.config.stages
        is_later = stages.index(stage) > stages.index(STAGES_BY_NAME["top_k_top_p"])
        return KEPT if stage.phase in ("cut", "noise") and is_later else EVERYTHING

    def _scores_need(self) -> Tensor:
        """Processed scores depend only on what the cuts keep, except in a greedy row, which is never cut."""
        tables = self.tables
        need: Tensor | int = EVERYTHING
        if self.config.logprobs_mode == "processed":
            is_cut = (tables["logprobs_modes"] == _PROCESSED) & (tables["temperature"] >= GREEDY_BELOW)
            need = torch.where(is_cut, KEPT, EVERYTHING).int()
        return tables["wants_scores"] * need

    def plan_unwanted_scores(self) -> None:
        """This follows the draw. Scores that no request asked for come from upper bounds, so they must not be seen."""
        if self.config.entropy or not self.config.reports_scores:
            return
        wants_scores = self.tables["wants_scores"]

        def blank(step: Step) -> None:
            assert step.live is not None
            unwanted = ((wants_scores[step.live] == 0) & (step.live >= 0)).unsqueeze(1)
            step.side["logprob_ids"][:, 1:].masked_fill_(unwanted, -1)
            step.side["ranks"].masked_fill_(unwanted[:, 0], 0)
            for name in ("logprobs", "named_logprobs"):
                if name in step.side:
                    step.side[name].masked_fill_(unwanted, torch.nan)

        self.plan.add("blank the scores that no request wants", blank)


def _compute_every_logit(step: Step) -> None:
    assert step.inputs.head is not None
    step.use_logits(whole_product(step.inputs.logits, **step.inputs.head.arguments(with_copy=False)))
