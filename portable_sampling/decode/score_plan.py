"""Planning a step's side outputs: the sampling mask, and the scores, which are log-probabilities, ranks and entropy."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..registry.planner import OpFunction, PlanBuilder
from ..registry.sample_plan import takes_sample_and_score
from ..stages.base import Stages
from ..stages.sample_and_score import RAW, TEMPERED
from .config import Config
from .step_record import Step
from .tables import SlotTables


class ScorePlanner:
    """Adds the calls for a step's side outputs. `tempered` says whether any request wants the uncut logits."""

    def __init__(self, plan: PlanBuilder[Step], config: Config, tables: SlotTables, tempered: bool) -> None:
        self.plan, self.config, self.tables, self._tempered = plan, config, tables, tempered
        self.inputs = plan.example.inputs
        wanted = {"k": config.max_logprobs or 0, "entropy": config.entropy, "scores": config.reports_scores}
        wanted |= {"sampling_mask": bool(config.sampling_mask)}
        wanted |= {"block": config.verifies_blocks and self.inputs.draft_logits is not None}
        modes = tables["logprobs_modes"] if config.reports_processed else None
        self._arguments = functools.partial(_sample_and_score_arguments, {**wanted, "modes": modes})

    def can_score_in_the_draw(self, stages: Stages) -> bool:
        """Whether the backend's `sample_and_score` takes this step, and so spares a copy or a second read."""
        self.plan.example.named_ids = self._named_ids_placeholder()
        return takes_sample_and_score(self.plan, self._arguments(self.plan.example), stages)

    def plan_sample_and_score(self, stages: Stages) -> None:
        config, arguments = self.config, self._arguments

        def call(sample_and_score: OpFunction, step: Step) -> None:
            tokens, ids, logprobs, ranks, named, entropy, kept = sample_and_score(arguments(step))
            step.tokens = tokens.contiguous()
            if config.max_logprobs is not None:
                step.side.update(logprob_ids=ids, logprobs=logprobs, ranks=ranks)
            if config.max_logprob_token_ids:
                step.side["named_logprobs"] = named
            if config.entropy:
                step.side["entropy"] = entropy
            if config.sampling_mask:
                step.side["sampling_mask"] = kept

        self._plan_named_ids()
        self.plan.add_op("sample_and_score", call, (self.plan.example.call.positions,) * 7, stages)

    def _plan_named_ids(self) -> None:
        if not self.config.max_logprob_token_ids:
            return
        table = self.tables["named_ids"]

        def look_up(step: Step) -> None:
            step.named_ids = table[step.call.slots]  # A padding row reads the last slot, which harms nothing.

        self.plan.add("look up the named ids", look_up)
        self.plan.example.named_ids = self._named_ids_placeholder()

    def plan_side_outputs(self) -> None:
        """Compute the side outputs with single ops, after the draw."""
        if self.config.sampling_mask:
            self.plan.add_op("sampling_mask", _sampling_mask)
        if self.config.reports_scores:
            self._plan_scores()
        self.plan.add("zero the side outputs of rows without a token", _zero_side_outputs)

    def _plan_scores(self) -> None:
        plan, config = self.plan, self.config
        if config.reports_processed:
            self._plan_scored_logits()
        self._plan_named_ids()
        if config.max_logprobs is not None:
            plan.add_op("topk_logprobs", functools.partial(_topk_logprobs, config.max_logprobs), (None, None, None))
        if config.max_logprob_token_ids:
            plan.add_op("token_logprobs", _token_logprobs)
        if config.entropy:
            plan.add_op("entropy", _entropy)

    def _plan_scored_logits(self) -> None:
        """Give each row the logits of its request's `logprobs_mode`."""
        plan, modes = self.plan, self.tables["logprobs_modes"]

        def take_uncut(step: Step) -> None:
            assert step.uncut is not None
            is_tempered = modes[step.call.slots, None] == TEMPERED
            step.call = step.call.but(logits=torch.where(is_tempered, step.uncut, step.call.logits))

        def take_raw(step: Step) -> None:
            step.scored = torch.where(modes[step.call.slots, None] == RAW, step.inputs.logits, step.call.logits)

        if self._tempered:
            plan.add("take the uncut logits for tempered requests", take_uncut)
        plan.add_op("apply_temperature", _apply_temperature)
        plan.add("take the model's logits for raw requests", take_raw)
        plan.example.scored = plan.example.call.logits

    def _named_ids_placeholder(self) -> Tensor | None:
        width = self.config.max_logprob_token_ids
        return self.inputs.slots.new_empty((self.inputs.slots.shape[0], width), dtype=torch.int32) if width else None


def _sample_and_score_arguments(fixed: dict[str, Any], step: Step) -> dict[str, Any]:
    drafter = {"draft_logits": step.inputs.draft_logits, "draft_columns": step.inputs.draft_columns}
    return {**step.call.by_name(), **fixed, **drafter, "token_ids": step.named_ids}


def _sampling_mask(sampling_mask: OpFunction, step: Step) -> None:
    call = step.call
    step.side["sampling_mask"] = sampling_mask(
        {"logits": call.logits, "slots": call.slots, "temperature": call.state.temperature}
    )


def _apply_temperature(apply_temperature: OpFunction, step: Step) -> None:
    apply_temperature(
        {"logits": step.call.logits, "slots": step.call.slots, "temperature": step.call.state.temperature}
    )


def _scored(step: Step) -> Any:
    return step.inputs.logits if step.scored is None else step.scored


def _topk_logprobs(k: int, topk_logprobs: OpFunction, step: Step) -> None:
    ids, logprobs, ranks = topk_logprobs({"logits": _scored(step), "tokens": step.tokens, "k": k})
    step.side.update(logprob_ids=ids, logprobs=logprobs, ranks=ranks)


def _token_logprobs(token_logprobs: OpFunction, step: Step) -> None:
    step.side["named_logprobs"] = token_logprobs({"logits": _scored(step), "token_ids": step.named_ids})


def _entropy(entropy: OpFunction, step: Step) -> None:
    step.side["entropy"] = entropy({"logits": _scored(step)})


def _zero_side_outputs(step: Step) -> None:
    """A loss that masks such rows out would be NaN if they held -inf."""
    if step.tokens.is_cpu and not step.is_recorded and min(step.tokens.tolist(), default=0) >= 0:
        return  # On a CPU, looking is quicker than filling.
    has_no_token = step.tokens < 0
    for name, output in step.side.items():
        if name != "ranks":  # Such a row has the rank 0 already. The first column of the ids keeps its -1.
            columns = output[:, 1:] if name == "logprob_ids" else output
            columns.masked_fill_(has_no_token if name == "entropy" else has_no_token.unsqueeze(1), 0)
