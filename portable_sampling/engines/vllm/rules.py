"""Keeps the tables of our built-in rules, such as DRY, for one of vLLM's samplers.

In a fused step, `sample` reads those tables. In any other step, the rules run as the last of vLLM's logits processors.
Some rules come after top-k and top-p, and vLLM has no hook at that point. So for a request that uses a rule, all the
cuts are kept here, and vLLM's own tables have no top-p or min-p.
"""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...decode.delivery.transfer import upload
from ...decode.params import SamplingParams
from ...ops.state import SlotState
from ...ops.tensors import MAX_DRAFTS, MAX_ROWS, MAX_VOCAB
from ...stages.base import BaseStage
from ...stages.call import TEMPERATURE_LAST, SampleCall, state_of
from ...stages.pipeline import apply_stages
from ...stages.table import STAGES_BY_NAME
from ..devices import ops_for
from ..stage_limits import limits_for
from . import layouts
from .extra_args import RULES_AND_CUTS, params_of, uses_a_rule
from .process import process

#: The stages that a request uses, each with the values that it needs for the int arguments of the stage's op.
Use = tuple[tuple[BaseStage[Any], tuple[tuple[str, int], ...]], ...]


def adopt(sampler: Any) -> str | None:
    """Add the rules to this sampler. If that is not possible, return the reason."""
    most_rows = sampler.req_states.max_num_reqs * (1 + process.max_drafts)
    if most_rows > MAX_ROWS or process.max_drafts > MAX_DRAFTS or sampler.sampling_states.vocab_size > MAX_VOCAB:
        return f"the ops take at most {MAX_ROWS} rows, {MAX_DRAFTS} drafts and a vocabulary of {MAX_VOCAB} tokens"
    rules, add_request = Rules(sampler), sampler.add_request
    sampler.logits_processors.append(rules)
    sampler.add_request = lambda req_idx, sampling_params: add_request(req_idx, rules.admit(req_idx, sampling_params))
    return None


class Rules:
    """The rules' per-slot tables, behind the interface of vLLM's `LogitsProcessor`."""

    def __init__(self, sampler: Any) -> None:
        self._settings, self._requests = sampler.sampling_states, sampler.req_states
        self._limits, self._device = limits_for(self._settings.vocab_size), self._requests.device
        count = self._requests.max_num_reqs
        self._tables = {
            stage: {
                name: torch.zeros((count, width) if width else (count,), dtype=dtype, device=self._device)
                for name, (dtype, width) in stage.tables(self._limits).items()
            }
            for stage in RULES_AND_CUTS
        }
        #: By slot, for each request that has a rule.
        self.used: dict[int, Use] = {}
        for stage in RULES_AND_CUTS:
            self._write(stage, slice(None), SamplingParams(temperature=0))

    def admit(self, slot: int, vllm_params: Any) -> Any:
        """Write a request's rules to its slot. Return the settings that vLLM's own stages must still apply."""
        try:
            params = params_of(vllm_params, self._limits.vocab_size)
        except (TypeError, ValueError):  # Raising would stop the engine. `failures.py` ends this request instead.
            params = None
        if params is not None and params.penalty_last_n is not None:
            vllm_params = _with(vllm_params, repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0)
        if params is None or not uses_a_rule(params):
            if self.used.pop(slot, None):
                for stage in RULES_AND_CUTS:
                    self._write(stage, slice(slot, slot + 1), SamplingParams(temperature=0))
            return vllm_params
        longest = self._requests.all_token_ids.gpu.shape[1]
        stages = [stage for stage in RULES_AND_CUTS if stage.is_used(params)]
        self.used[slot] = tuple((stage, tuple(stage.sizes(params, longest).items())) for stage in stages)
        for stage in RULES_AND_CUTS:
            self._write(stage, slice(slot, slot + 1), params)
        # vLLM keeps its top-k, because it sizes its sampling mask by it. Applying top-k twice cuts nothing more.
        return _with(vllm_params, top_p=1.0, min_p=0.0)

    def _write(self, stage: BaseStage[Any], slots: slice, params: SamplingParams) -> None:
        entries = stage.entries(params, 0, self._limits)
        for name, table in self._tables[stage].items():
            if isinstance(entry := entries[name], int | float):
                table[slots].fill_(entry)
            elif entry:
                table[slots] = upload(torch.tensor(entry, dtype=table.dtype, device="cpu"), self._device)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return req_idx in self.used

    def apply_staged_writes(self) -> None:
        """Do nothing, because `admit` has already queued its writes on the stream."""

    def uses_in(self, slots: Iterable[int]) -> frozenset[Use]:
        return frozenset(map(self.used.__getitem__, self.used.keys() & slots))

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        if not (tables := self._tables_for(self.uses_in(ctx.idx_mapping_np.tolist()))):
            return logits
        shared = {"temperature": self._settings.temperature.gpu, "seeds": self._settings.seeds.gpu}
        state = state_of(shared | self._history(), tables)
        rows, slots = logits[:, : self._limits.vocab_size], ctx.expanded_idx_mapping
        drafts, row_starts = layouts.drafts_by_offset(ctx.input_ids, ctx.expanded_local_pos, process.max_drafts)
        call = SampleCall(rows, slots, ctx.pos + 1, state, drafts=drafts, row_starts=row_starts)
        stages = tuple(stage for stage in RULES_AND_CUTS if stage.name in tables)
        apply_stages(vars(ops_for(logits.device)), stages, call)
        return logits

    def added_to(self, fields: dict[str, Tensor], uses: frozenset[Use]) -> SlotState:
        """Return the state for a fused step. `fields` are vLLM's own tables that the step's requests use."""
        settings, tables = self._settings, self._tables_for(uses)
        # For each slot, either vLLM's table or ours holds the value, and the other is neutral.
        if (cuts := tables.pop("top_k_top_p", None)) is not None:
            fields = fields | {"top_p": torch.minimum(settings.top_p.gpu, cuts["top_p"])}
        if (cuts := tables.pop("min_p", None)) is not None:
            fields = fields | {"min_p": torch.maximum(settings.min_p.gpu, cuts["min_p"])}
        if (last := tables.get(TEMPERATURE_LAST)) is not None:
            ours = last["cut_temperature"]
            last["cut_temperature"] = torch.where(ours > 0, ours, settings.temperature.gpu)
        reads_history = any(STAGES_BY_NAME[name].reads_history for name in tables)
        return state_of(fields | self._history() if reads_history else fields, tables)

    def _tables_for(self, uses: frozenset[Use]) -> dict[str, dict[str, Any]]:
        """By stage: its tables, and sizes that serve all of these uses."""
        tables: dict[str, dict[str, Any]] = {}
        for stage, sizes in itertools.chain(*uses):
            own = tables.setdefault(stage.name, dict(self._tables[stage]))
            for name, size in sizes:  # Powers of two keep the number of plans small.
                own[name] = max(own.get(name, 1), 1 << max(size - 1, 0).bit_length())
        return {stage.name: tables[stage.name] for stage in RULES_AND_CUTS if stage.name in tables}

    def _history(self) -> dict[str, Tensor]:
        requests = self._requests
        buffers = {"history": requests.all_token_ids, "prompt_lengths": requests.prompt_len}
        return {name: buffer.gpu for name, buffer in (buffers | {"lengths": requests.total_len}).items()}


def _with(vllm_params: Any, **changes: float) -> Any:
    changed = copy.copy(vllm_params)
    for name, value in changes.items():
        setattr(changed, name, value)
    return changed
