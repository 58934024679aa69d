"""Turns the settings of an SGLang batch into a `SlotState`. SGLang keeps them by request, so request i has slot i."""

import functools
from typing import Any

import torch
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...ops.state import SlotState
from ...registry.api import Ops
from ..cuts import apply_top_p_over

#: The `top_ps` tensors of the batches in which no request combines top-p with top-k or min-p.
_top_p_is_alone = WeakTensorKeyDictionary()


def sample_arguments(ops: Ops, logits: Tensor, slots: Tensor, info: Any) -> tuple[Tensor, SlotState]:
    """Return the logits and the state with which `sample` draws from SGLang's own distribution."""
    state = _state_of(info)
    if state.top_p is None or info.top_ps in _top_p_is_alone:
        return logits, state
    return apply_top_p_over("all", ops, logits, slots, state)


def _state_of(info: Any) -> SlotState:
    facts, temperature, seeds = info.facts, info.temperatures.reshape(-1), info.sampling_seeds
    if facts.any_greedy:  # SGLang writes greedy as top-k 1. Temperature 0 gives the same token with less work.
        temperature = temperature * (info.top_ks != 1)
    if facts.all_greedy:
        return SlotState(temperature=temperature, seeds=torch.zeros_like(temperature, dtype=torch.int64))
    if seeds is None:  # SGLang gives the device's generator the same seed on all ranks, so the ranks agree.
        seeds = torch.empty_like(temperature, dtype=torch.int64).random_()
    return SlotState(
        temperature=temperature,
        seeds=seeds,
        top_k=info.top_ks if facts.need_top_k else None,
        top_p=info.top_ps if facts.need_top_p else None,
        min_p=info.min_ps if facts.need_min_p else None,
    )


@functools.cache
def watch_batches() -> None:
    """Start noting which batches can have all their cuts fused.

    A batch tells the sampler only that some request uses top-p and some request uses top-k, which is also true of a
    greedy request beside a top-p request. SGLang's pool knows on the host whether one request uses both.
    """
    gather = SamplingParamsPool.gather

    @functools.wraps(gather)
    def gather_and_note(pool: Any, req_pool_indices: Tensor, req_pool_indices_cpu: Tensor) -> Any:
        rows = gather(pool, req_pool_indices, req_pool_indices_cpu)
        if rows.facts.need_top_p:
            slots = req_pool_indices_cpu.numpy()
            top_ks = pool.top_ks_host[slots]
            has_another_cut = (top_ks != TOP_K_ALL) | pool.uses_min_p_host[slots]
            if not (pool.uses_top_p_host[slots] & has_another_cut & (top_ks > 1)).any():
                _top_p_is_alone[rows.top_ps] = True
        return rows

    SamplingParamsPool.gather = gather_and_note
