"""Runs our built-in rules, such as DRY, as the last of vLLM's logits processors.

Some rules come after top-k and top-p, and vLLM has no hook at that point. So for a request that uses a rule, all the
cuts run here.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from ...decode.delivery.transfer import upload
from ...decode.params import SamplingParams
from ...ops.state import SlotState
from ...ops.tensors import MAX_DRAFTS, MAX_ROWS, MAX_VOCAB
from ...stages.base import BaseStage
from ...stages.call import SampleCall, state_of
from ...stages.pipeline import apply_stages
from ..devices import ops_for
from ..stage_limits import limits_for
from . import layouts
from .extra_args import RULES_AND_CUTS, params_of, uses_a_rule
from .process import process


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
        #: Maps the slot of each request that has a rule to the stages that it uses, and those to their sizes.
        self.used: dict[int, dict[BaseStage[Any], dict[str, int]]] = {}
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
        self.used[slot] = {stage: dict(stage.sizes(params, longest)) for stage in stages}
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

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        sizes: dict[BaseStage[Any], dict[str, int]] = {}
        for slot in self.used.keys() & ctx.idx_mapping_np.tolist():
            for stage, needed in self.used[slot].items():
                largest = sizes.setdefault(stage, needed)
                sizes[stage] = {name: max(size, largest[name], 1) for name, size in needed.items()}
        if not sizes:
            return logits
        rows, slots = logits[:, : self._limits.vocab_size], ctx.expanded_idx_mapping
        drafts, row_starts = layouts.drafts_by_offset(ctx.input_ids, ctx.expanded_local_pos, process.max_drafts)
        call = SampleCall(rows, slots, ctx.pos + 1, self._state(sizes), drafts=drafts, row_starts=row_starts)
        apply_stages(vars(ops_for(logits.device)), tuple(stage for stage in RULES_AND_CUTS if stage in sizes), call)
        return logits

    def _state(self, sizes: dict[BaseStage[Any], dict[str, int]]) -> SlotState:
        settings, requests = self._settings, self._requests
        buffers = {"temperature": settings.temperature, "seeds": settings.seeds, "history": requests.all_token_ids}
        buffers |= {"prompt_lengths": requests.prompt_len, "lengths": requests.total_len}
        by_stage = {stage.name: self._tables[stage] | sizes[stage] for stage in sizes}
        return state_of({name: buffer.gpu for name, buffer in buffers.items()}, by_stage)


def _with(vllm_params: Any, **changes: float) -> Any:
    changed = copy.copy(vllm_params)
    for name, value in changes.items():
        setattr(changed, name, value)
    return changed
