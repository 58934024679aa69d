"""Planning a decode step: the calls from `begin_step` to `end_step`, for one call signature and one usage.

Each `plan_...` method decides which calls the step needs, and adds them to the plan. None of those calls loops over
requests or reads a value from the device. `end_step` comes last, so a step that fails earlier has changed nothing.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..ops import FUSED_OPS
from ..registry.backend import Preparable
from ..registry.planner import OpFunction, PlanBuilder
from ..registry.sample_plan import Draw, Users, plan_copy, plan_gumbel_sample, plan_sample, plan_stages
from ..stages import fused
from ..stages.base import Stages, Write
from ..stages.call import SampleCall
from .config import Config
from .features import Usage
from .output import StepOutput
from .params import LOGPROBS_MODES
from .step_inputs import StepInputs
from .step_log import StepLog
from .tables import SlotTables

#: Entries of the table `logprobs_modes`.
RAW, TEMPERED = map(LOGPROBS_MODES.index, ("raw", "tempered"))


class Step(Draw):
    """The record that a step's calls read and write. Each attribute is set by the call that computes it."""

    #: int64 [N]: each row's slot, or -1 if the row can give no token, and its position.
    live: Tensor | None = None
    positions: Tensor | None = None
    #: float32 [N, V]: the logits before the cuts, if a request wants tempered log-probabilities.
    uncut: Tensor | None = None
    #: int64 [B, S+1]: each request's new tokens before any stop. Without drafts they are just `tokens`.
    runs: Tensor | None = None
    #: int64 [B, S+1], for a tree of drafts: the row that gave each token of `runs`.
    tree_rows: Tensor | None = None
    #: The logits that the scores are taken from, if those are not the model's own.
    scored: Tensor | None = None
    #: int32 [N, M]: for each row, the ids whose log-probabilities its request has named.
    named_ids: Tensor | None = None
    #: The changes to the state of users' stages.
    writes: tuple[Write, ...] = ()
    #: The three results of `end_step`.
    result: tuple[Tensor, Tensor, Tensor]

    def __init__(self, inputs: StepInputs, log: StepLog | None = None, is_recorded: bool = False) -> None:
        """The example that a plan is made from has no `log`."""
        self.inputs, self.log, self.is_recorded = inputs, log, is_recorded
        #: The side outputs, by their names in `StepOutput`.
        self.side: dict[str, Any] = {}

    def output(self) -> StepOutput:
        assert self.log is not None
        inputs = self.inputs
        output = StepOutput(*self.result, inputs.row_starts, routing=inputs.routing, pooled=inputs.pooled, **self.side)
        self.log.set_origin(output, inputs.slots, self.live, self.positions, self.tree_rows, self.is_recorded)
        return output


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
            self.plan_tokens()
            if self.inputs.draft_logits is None:
                self.plan_accept_drafts()
        self.plan_end_step()

    def plan_no_tokens(self) -> None:
        def no_tokens(step: Step) -> None:
            step.runs = step.inputs.slots.new_full((step.inputs.slots.shape[0], 1), -1, dtype=torch.int64)

        self.plan.add("give no request a token", no_tokens)
        self.plan.example.runs = self._placeholder(self.inputs.slots.shape[0], 1)

    def plan_begin_step(self) -> None:
        """Find each row's position, and turn the rows that can give no token into padding."""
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

    def plan_tokens(self) -> None:
        """Draw each row's token and compute the side outputs. With `draft_logits`, the draw verifies the drafts."""
        config, stages = self.config, self._stages()
        is_scored = False
        if config.sampling_mask or config.reports_processed or self.inputs.draft_logits is not None:
            self._plan_processed_draw(stages)
        elif config.reports_scores and self._can_score_in_the_draw(stages):
            self._plan_sample_and_score(stages)
            is_scored = True
        else:
            plan_sample(self.plan, stages, self._users())
        if config.sampling_mask:
            self.plan.add_op("sampling_mask", _sampling_mask)
        if config.reports_scores and not is_scored:
            self._plan_scores()

    def _stages(self) -> Stages:
        """The stages that the requests use, and those that the step's own arguments turn on."""
        names = [use.stage.name for use in self.usage.stages]
        names += ["mask"] * (self.inputs.mask is not None) + ["forced_tokens"] * (len(self.config.think_start) > 0)
        return tuple(stage for stage in self.config.stages if stage.name in names)

    def _users(self) -> Users:
        counted = [use for use in self.usage.stages if use.requests is not None]
        counts = {use.stage.name: use.requests or 0 for use in counted}
        return Users(
            self.usage.counted_requests, counts, {use.stage.name: self.tables[use.stage.switch] for use in counted}
        )

    def _plan_processed_draw(self, stages: Stages) -> None:
        """Apply every stage to a float32 copy and draw from that, because later calls need the processed logits."""
        plan, users = self.plan, self._users()
        plan_copy(plan)
        plan_stages(plan, tuple(stage for stage in stages if stage.phase != "cut"), users)
        if self.config.reports_processed and self.usage.tempered:
            plan.add("keep the logits from before the cuts", _keep_uncut)
        plan_stages(plan, tuple(stage for stage in stages if stage.phase == "cut"), users)
        if self.inputs.draft_logits is None:
            plan_gumbel_sample(plan)
            return
        plan.add_op("rejection_sample", _rejection_sample, (self._runs_placeholder(), None))
        if self.config.reports_scores:
            plan.add("find each row's token", tokens_by_row)
            plan.example.tokens = plan.example.call.positions

    def plan_accept_drafts(self) -> None:
        if self.inputs.parents is not None:
            self.plan.add_op("accept_tree", _accept_tree, (self._runs_placeholder(), None, None))
        elif self.inputs.drafts is not None:
            self.plan.add_op("accept_drafts", _accept_drafts, (self._runs_placeholder(), None))

    def _can_score_in_the_draw(self, stages: Stages) -> bool:
        """Whether the backend's `sample_and_score` takes this step, and so spares a second read of the logits."""
        op, selection = FUSED_OPS["sample_and_score"], self.plan.planner.selection
        if not selection.serves(op.name):
            return False
        self.plan.example.named_ids = self._named_ids_placeholder()
        given = _sample_and_score_arguments(self.config, self.plan.example)
        self.plan.verify(op, given)
        chains = [selection.choices[name].chain for name in (op.name, *fused.PARTS)]
        # A backend that has replaced one of the parts, or lost it in verification, must not be bypassed.
        if not all(
            chain and chain[0].backend == chains[0][0].backend and isinstance(chain[0].function, Preparable)
            for chain in chains
        ):
            return False
        return chains[0][0].takes(op, given, self.plan.ranges, stages)

    def _plan_sample_and_score(self, stages: Stages) -> None:
        config = self.config

        def call(sample_and_score: OpFunction, step: Step) -> None:
            tokens, ids, logprobs, ranks, named, entropy = sample_and_score(_sample_and_score_arguments(config, step))
            step.tokens = tokens.contiguous()
            if config.max_logprobs is not None:
                step.side.update(logprob_ids=ids, logprobs=logprobs, ranks=ranks)
            if config.max_logprob_token_ids:
                step.side["named_logprobs"] = named
            if config.entropy:
                step.side["entropy"] = entropy

        self._plan_named_ids()
        self.plan.add_op("sample_and_score", call, (self.plan.example.call.positions,) * 6, stages)

    def _plan_named_ids(self) -> None:
        if not self.config.max_logprob_token_ids:
            return
        table = self.tables["named_ids"]

        def look_up(step: Step) -> None:
            step.named_ids = table[step.call.slots]  # A padding row reads the last slot, which harms nothing.

        self.plan.add("look up the named ids", look_up)
        self.plan.example.named_ids = self._named_ids_placeholder()

    def _plan_scores(self) -> None:
        """Compute log-probabilities and entropy with single ops."""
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
        plan.add("zero the scores of rows without a token", _zero_scores)

    def _plan_scored_logits(self) -> None:
        """Give each row the logits of its request's `logprobs_mode`."""
        plan, modes = self.plan, self.tables["logprobs_modes"]

        def take_uncut(step: Step) -> None:
            assert step.uncut is not None
            is_tempered = modes[step.call.slots, None] == TEMPERED
            step.call = step.call.but(logits=torch.where(is_tempered, step.uncut, step.call.logits))

        def take_raw(step: Step) -> None:
            step.scored = torch.where(modes[step.call.slots, None] == RAW, step.inputs.logits, step.call.logits)

        if self.usage.tempered:
            plan.add("take the uncut logits for tempered requests", take_uncut)
        plan.add_op("apply_temperature", _apply_temperature)
        plan.add("take the model's logits for raw requests", take_raw)
        plan.example.scored = plan.example.call.logits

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
                }
            )

        keeps_state = self.inputs.logits is not None and any(use.stage.keeps_state for use in self.usage.stages)
        if keeps_state:
            self.plan.add("advance", _advance, backend="your stages")
        self.plan.add_op("end_step", call)
        if keeps_state:
            self.plan.add("store the stages' state", _store_state)

    def _placeholder(self, *shape: int) -> Tensor:
        """An uninitialized int64 tensor, which stands for a result while the plan is made."""
        return torch.empty(shape, dtype=torch.int64, device=self.inputs.slots.device)

    def _runs_placeholder(self) -> Tensor:
        assert self.inputs.drafts is not None
        return self._placeholder(self.inputs.drafts.shape[0], self.inputs.drafts.shape[1] + 1)

    def _named_ids_placeholder(self) -> Tensor | None:
        width = self.config.max_logprob_token_ids
        return self.inputs.slots.new_empty((self.inputs.slots.shape[0], width), dtype=torch.int32) if width else None


def _keep_uncut(step: Step) -> None:
    step.uncut = step.call.logits.clone()


def _rejection_sample(rejection_sample: OpFunction, step: Step) -> None:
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
        }
    )
    step.runs = runs.contiguous()


def tokens_by_row(step: Step) -> None:
    """`rejection_sample` gives tokens by request, but the scores need the token that each row gave, or -1."""
    runs, row_starts, num_rows = step.runs, step.call.row_starts, step.call.slots.shape[0]
    assert runs is not None and row_starts is not None
    rows = row_starts[:-1, None].long().clamp(0, num_rows) + torch.arange(runs.shape[1], device=runs.device)
    rows = rows.masked_fill(runs < 0, num_rows)
    step.tokens = runs.new_full((num_rows + 1,), -1).scatter_(0, rows.flatten(), runs.flatten())[:-1]


def _accept_drafts(accept_drafts: OpFunction, step: Step) -> None:
    runs, _ = accept_drafts({"sampled": step.tokens, "drafts": step.call.drafts, "row_starts": step.call.row_starts})
    step.runs = runs.contiguous()


def _accept_tree(accept_tree: OpFunction, step: Step) -> None:
    call = step.call
    runs, _, rows = accept_tree(
        {"sampled": step.tokens, "drafts": call.drafts, "row_starts": call.row_starts, "parents": call.parents}
    )
    step.runs, step.tree_rows = runs.contiguous(), rows


def _sampling_mask(sampling_mask: OpFunction, step: Step) -> None:
    call = step.call
    step.side["sampling_mask"] = sampling_mask(
        {"logits": call.logits, "slots": call.slots, "temperature": call.state.temperature}
    )


def _sample_and_score_arguments(config: Config, step: Step) -> dict[str, Any]:
    scores = {"token_ids": step.named_ids, "k": config.max_logprobs or 0, "entropy": config.entropy}
    return {**step.call.by_name(), **scores}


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


def _zero_scores(step: Step) -> None:
    """A loss that masks such rows out would be NaN if they held -inf."""
    if step.tokens.is_cpu and not step.is_recorded and min(step.tokens.tolist(), default=0) >= 0:
        return  # On a CPU, looking is quicker than filling.
    has_no_token = step.tokens < 0
    for name in ("logprobs", "named_logprobs", "entropy"):
        if (scores := step.side.get(name)) is not None:
            scores.masked_fill_(has_no_token if name == "entropy" else has_no_token.unsqueeze(1), 0)


def _advance(step: Step) -> None:
    runs = step.tokens.unsqueeze(1) if step.runs is None else step.runs
    step.writes = tuple(write for advance in step.advances for write in advance(runs))


def _store_state(step: Step) -> None:
    for write in step.writes:
        write.table[write.slots] = write.values
