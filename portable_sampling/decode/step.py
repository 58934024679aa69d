"""Running a decode step: look up its plan, and run that plan.

A plan belongs to one call signature and one *usage*, which says what stages the requests use.
"""

import contextlib
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from ..ops.examples import rare_in_steps
from ..ops.tensors import words_for
from ..registry.api import Ops
from ..registry.backend import Preparable
from ..registry.devices import may_be_recorded
from ..registry.errors import BackendError
from ..registry.plan import Plan, signature_of
from ..registry.planner import PlanBuilder, PlanCache
from ..registry.warm_up import aligned_copy, check_dtype, warm_up
from ..stages.pipeline import float32_copy
from ..stages.table import REPETITION_STOP, RULES
from .config import Config
from .features import Features, Usage
from .output import StepOutput
from .output_layer import OutputLayer, check_head
from .step_inputs import StepInputs, check_values, checked_inputs, plain_ints, read_on_host, slot_list, upload_slots
from .step_log import StepLog
from .step_plan import StepPlanner
from .step_record import Step
from .tables import SlotTables


class StepRunner:
    """Runs the steps of one sampler."""

    def __init__(self, ops: Ops, config: Config, tables: SlotTables, features: Features, log: StepLog) -> None:
        self._ops, self._config, self._tables, self._features, self._log = ops, config, tables, features, log
        self._device_type = ops.device.type
        self._plans = PlanCache(ops.planner)
        #: The last list of slots, and its tensor. Most steps have the same slots as the one before.
        self._uploaded: tuple[list[int], Tensor] | None = None
        #: The plan of the last step.
        self.last_plan: Plan[Step] | None = None
        #: How many columns the logits have.
        self.width, self._topk_logprobs = config.vocab_size, ops.topk_logprobs
        # Unaligned logits are rare and would need a second set of kernels, so they are copied.
        function = ops.planner.selection.choices["sample"].chain[0].function
        alignment = function.alignment if isinstance(function, Preparable) else 1
        self._alignment = alignment if config.vocab_size % alignment == 0 else 1

    def run(self, inputs: StepInputs) -> StepOutput:
        """Find or make the plan, and run it. A *recorded* step is one that is captured, traced or compiled."""
        is_recorded = may_be_recorded(self._device_type)
        if isinstance(inputs.slots, Tensor):
            slots = None if is_recorded else read_on_host(inputs.slots)
        elif is_recorded:
            slots = slot_list(inputs.slots, self._ops.device)
            inputs.slots = upload_slots(slots, self._ops.device)
        else:
            slots = plain_ints(inputs.slots)
            if (uploaded := self._uploaded) is None or slots != uploaded[0]:
                uploaded = self._uploaded = slots.copy(), upload_slots(slots, self._ops.device)
            inputs.slots = uploaded[1]
        usage = self._features.for_capture() if is_recorded else self.usage_for(slots)
        if (head := inputs.head) is not None:
            check_head(head)
            if not torch.compiler.is_compiling():
                head.notice_changes()
        plan, inputs = self._look_up(inputs, usage)
        check_values(inputs, slots, self._config.max_requests, self._features.slots, is_recorded)
        step = plan.run(Step(inputs, self._log, is_recorded))
        self.last_plan = plan
        if is_recorded:
            self._features.keep_captured_stages()
        elif head is not None:
            head.notice_staleness()
        return step.output(slots)

    def usage_for(self, slots: Collection[int] | None) -> Usage:
        """The sharded runner overrides this, because its ranks must all choose the same plan."""
        return self._features.for_step(slots)

    def _look_up(self, inputs: StepInputs, usage: Usage) -> tuple[Plan[Step], StepInputs]:
        """The plan for these inputs, and the inputs in the form that the plan takes."""
        if torch.compiler.is_compiling():
            inputs = self.checked(inputs)
            return self._make_plan(inputs, usage, prepares=False), inputs
        plan = self._plans.get((usage, signature_of(vars(inputs).values())))
        if plan is not None and (self._alignment == 1 or self._is_aligned(inputs.logits)):
            return plan, inputs
        inputs = self.checked(inputs)
        signature = signature_of(vars(inputs).values())
        if signature is None:  # A tensor subclass has no call signature, so its plan is not cached.
            return self._make_plan(inputs, usage, prepares=False), inputs
        if self._alignment > 1 and not self._is_aligned(inputs.logits):
            return self._look_up(replace(inputs, logits=aligned_copy(inputs.logits)), usage)
        if (plan := self._plans.get((usage, signature))) is None:
            self._plans.add((usage, signature), plan := self._make_plan(inputs, usage))
        return plan, inputs

    def _is_aligned(self, logits: Tensor | None) -> bool:
        return logits is None or not (logits.data_ptr() % self._alignment or logits.stride(0) % self._alignment)

    def checked(self, inputs: StepInputs) -> StepInputs:
        return checked_inputs(inputs, self._config, self.width, self._ops.device)

    def _make_plan(
        self, inputs: StepInputs, usage: Usage, prepares: bool = True, is_outline: bool = False
    ) -> Plan[Step]:
        plan = PlanBuilder(self._ops.planner, Step(inputs), dict(usage.ranges), prepares, is_outline)
        self.add_calls(plan, usage)
        return plan.finish()

    def add_calls(self, plan: PlanBuilder[Step], usage: Usage) -> None:
        """The sharded runner overrides this."""
        StepPlanner(plan, self._config, self._tables, usage).plan_step()

    def topk_logprobs(self, logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Score the model's logits, for `prompt_logprobs`."""
        if self._config.soft_cap:  # Every slot has the same cap.
            logits, slots = float32_copy(logits), logits.new_zeros(logits.shape[0], dtype=torch.int64)
            self._ops.apply_soft_cap(logits, slots, self._tables["soft_cap"])
        return self._topk_logprobs(logits, tokens, k)

    def warm_up(self, dtype: torch.dtype, other_ops: Collection[str], head: OutputLayer | None = None) -> None:
        """Warm up the ops of every plan that this sampler's steps can have, and `other_ops` too."""
        check_dtype(dtype)
        if head is not None:
            check_head(head)
        config, selection = self._config, self._ops.planner.selection
        always = ["modes"] * config.reports_processed + ["sampling_mask"] * bool(config.sampling_mask)
        always += ["repeated_after"] * (REPETITION_STOP in config.declared)
        always += ["block"] * config.verifies_blocks + ["soft_cap"] * bool(config.soft_cap)
        rare = rare_in_steps(always, bool(config.max_drafts))
        rare += [group | {"marks"} for group in rare if config.watermark is not None]
        warmed: dict[str, set[torch.dtype]] = {}
        # An op that fails verification changes the plans, so this goes on until they call nothing new.
        while (calls := self._calls_of_every_plan(dtype, other_ops, head)) != warmed:
            warm_up(
                selection,
                config.vocab_size,
                dtype,
                {name: dtypes for name, dtypes in calls.items() if dtypes != warmed.get(name)},
                most_logprobs=config.max_logprobs or 0,
                rare=rare,
                always_aligned=("sample", "sample_and_score") if self._alignment > 1 else (),
                rules=tuple(use.stage for use in self._features.for_capture().stages if use.stage in RULES),
            )
            warmed = calls

    def _calls_of_every_plan(
        self, dtype: torch.dtype, other_ops: Collection[str], head: OutputLayer | None
    ) -> dict[str, set[torch.dtype]]:
        """Each op that a plan calls, with the dtypes of the logits that it gets there."""
        calls = {name: {dtype if head is None and not self._config.soft_cap else torch.float32} for name in other_ops}
        bounds = tuple(self._ops.planner.selection.bounds.items())
        for inputs in self._example_inputs(dtype):
            if head is not None:
                inputs = self.checked(
                    replace(inputs, logits=inputs.logits.new_empty((2, head.weight.shape[1])), head=head)
                )
            for usage in self._features.extremes():
                for ranges in {(), bounds}:
                    with contextlib.suppress(BackendError):  # Under `strict`, such a step would be refused.
                        plan = self._make_plan(inputs, usage._replace(ranges=ranges), is_outline=True)
                        for call in plan.every_call():
                            calls.setdefault(call.name, set()).add(call.dtype or dtype)
        return calls

    def _example_inputs(self, dtype: torch.dtype) -> Iterator[StepInputs]:
        """A step without drafts and one with each kind of drafts, each with and without a mask."""
        vocab_size, device = self._config.vocab_size, self._ops.device
        logits = torch.empty((2, vocab_size), dtype=dtype, device=device)
        slots, drafts = (torch.empty(shape, dtype=torch.int64, device=device) for shape in (2, (1, 1)))
        for mask in (None, torch.empty((2, words_for(vocab_size)), dtype=torch.int32, device=device)):
            yield (plain := StepInputs(logits, slots, mask))
            if self._config.max_drafts:
                yield (chain := replace(plain, drafts=drafts, row_starts=slots))
                yield replace(chain, parents=drafts)
                if self._config.takes_draft_logits:
                    yield replace(chain, draft_logits=logits[:1].expand(self._config.max_requests, 1, -1))

    def guard(self) -> AbstractContextManager[None]:
        """Entered around a call that all ranks of a sharded sampler must make together."""
        return contextlib.nullcontext()

    def agree(self, **facts: object) -> None:
        """Inside `guard`, check that every rank is making the same call. An unsharded sampler has only one."""
