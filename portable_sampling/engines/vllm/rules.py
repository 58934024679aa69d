"""The opt-in rules, for requests that name them in `extra_args`. They run as vLLM's last logits processor.

vLLM has no step after its own cuts, so for such a request we make all the cuts here, in our order.
"""

import copy
import dataclasses
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...decode.calls import checked_calls
from ...decode.delivery.transfer import upload
from ...decode.params import SamplingParams
from ...ops.state import SlotState
from ...ops.tensors import MAX_DRAFTS, MAX_ROWS, MAX_VOCAB
from ...stages.base import BaseStage
from ...stages.call import SampleCall
from ...stages.table import STAGES
from ...values import MAX_LEN
from ..devices import ops_for
from . import layouts, logger
from .process import process

_STAGES = [stage for stage in STAGES if stage.is_opt_in or stage.phase == "cut"]
_OWN_IN_VLLM = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_KEYS = {field.name for stage in _STAGES if stage.settings for field in dataclasses.fields(stage.settings)}
_KEYS -= set(_OWN_IN_VLLM)
_CONTEXT_FIELDS = ("idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos", "input_ids", "pos")


def _limits(vocab_size: int) -> Any:
    return SimpleNamespace(vocab_size=vocab_size, max_len=MAX_LEN, cuts=True)


def params_of(theirs: Any, vocab_size: int) -> SamplingParams | None:
    """None for a request that names no rule."""
    if not (named := {key: value for key, value in (theirs.extra_args or {}).items() if key in _KEYS}):
        return None
    params = SamplingParams.from_openai(named, **{name: getattr(theirs, name) for name in _OWN_IN_VLLM})
    for stage in _STAGES:
        if stage.is_used(params):
            stage.check(params, _limits(vocab_size))
    return params


def verify(theirs: Any, model_config: Any, *_: Any, **__: Any) -> None:
    """After vLLM's own checks. Its server would answer any other kind of error with a 500, and without the reason."""
    try:
        params_of(theirs, model_config.get_vocab_size())
    except (TypeError, ValueError) as error:
        from vllm.exceptions import VLLMValidationError

        raise VLLMValidationError(f"in the extra arguments, {error}") from None


class Rules:
    """What vLLM asks of a `LogitsProcessor`."""

    def __init__(self, sampler: Any) -> None:
        self._settings, self._requests = sampler.sampling_states, sampler.req_states
        self._limits, self._device = _limits(self._settings.vocab_size), self._requests.device
        count = self._requests.max_num_reqs
        self._tables = {
            stage: {
                name: torch.zeros((count, width) if width else (count,), dtype=dtype, device=self._device)
                for name, (dtype, width) in stage.tables(self._limits).items()
            }
            for stage in _STAGES
        }
        #: For each slot whose request has a rule: the stages that it uses, with their sizes.
        self.used: dict[int, dict[BaseStage[Any], dict[str, int]]] = {}
        for stage in _STAGES:
            self._write(stage, slice(None), SamplingParams(temperature=0))

    def admit(self, slot: int, theirs: Any) -> Any:
        """Returns the params that are left for vLLM's own stages."""
        try:
            params = params_of(theirs, self._limits.vocab_size)
        except (TypeError, ValueError) as error:  # A front end without the plugin let it in. Raising ends the engine.
            logger.warning("portable-sampling ignores a request's extra arguments: %s", error)
            params = None
        if params is not None and params.penalty_last_n is not None:
            theirs = _with(theirs, repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0)
        if params is None or not any(stage.is_opt_in and stage.is_used(params) for stage in _STAGES):
            if self.used.pop(slot, None):
                for stage in _STAGES:
                    self._write(stage, slice(slot, slot + 1), SamplingParams(temperature=0))
            return theirs
        longest = self._requests.all_token_ids.gpu.shape[1]
        self.used[slot] = {stage: dict(stage.sizes(params, longest)) for stage in _STAGES if stage.is_used(params)}
        for stage in _STAGES:
            self._write(stage, slice(slot, slot + 1), params)
        return _with(theirs, top_p=1.0, min_p=0.0)  # A second top-k cuts nothing, and sizes vLLM's sampling mask.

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
        """`admit` has written, in stream order."""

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
        for stage in _STAGES:
            if stage in sizes:
                stage.apply(checked_calls(ops_for(logits.device)), rows, call)
        return logits

    def _state(self, sizes: dict[BaseStage[Any], dict[str, int]]) -> SlotState:
        settings, requests = self._settings, self._requests
        buffers = {"temperature": settings.temperature, "seeds": settings.seeds, "history": requests.all_token_ids}
        buffers |= {"prompt_lengths": requests.prompt_len, "lengths": requests.total_len}
        cuts = {name: table for stage in sizes if not stage.is_opt_in for name, table in self._tables[stage].items()}
        stages = {stage.name: self._tables[stage] | sizes[stage] for stage in sizes if stage.is_opt_in}
        return SlotState(**{name: buffer.gpu for name, buffer in buffers.items()}, **cuts, stages=stages)


def _with(theirs: Any, **changes: float) -> Any:
    changed = copy.copy(theirs)
    for name, value in changes.items():
        setattr(changed, name, value)
    return changed


def mismatches(sampler: Any) -> list[str]:
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

    given = {field.name for field in dataclasses.fields(LogitsContext)}
    problems = [f"LogitsContext has no {name}" for name in _CONTEXT_FIELDS if name not in given]
    arguments = list(inspect.signature(sampler.add_request).parameters)
    if arguments != ["req_idx", "sampling_params"]:
        problems.append(f"Sampler.add_request takes other arguments: {', '.join(arguments)}")
    return problems


def adopt(sampler: Any) -> None:
    most_rows = sampler.req_states.max_num_reqs * (1 + process.max_drafts)
    if most_rows > MAX_ROWS or process.max_drafts > MAX_DRAFTS or sampler.sampling_states.vocab_size > MAX_VOCAB:
        logger.warning("this engine's batches are beyond portable-sampling's limits, so its extra arguments do nothing")
        return
    rules, add_request = Rules(sampler), sampler.add_request
    sampler.logits_processors.append(rules)
    sampler.add_request = lambda req_idx, sampling_params: add_request(req_idx, rules.admit(req_idx, sampling_params))
