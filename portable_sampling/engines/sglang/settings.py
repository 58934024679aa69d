"""Turns the settings of an SGLang batch into a `SlotState`. SGLang keeps them by request, so request i has slot i."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...ops.cuts import OVER_ALL
from ...ops.state import SlotState


def state_of(info: Any) -> SlotState:
    """Return the state with which `sample` draws from SGLang's own distribution."""
    facts, temperature, seeds = info.facts, info.temperatures.reshape(-1), info.sampling_seeds
    if facts.any_greedy:  # SGLang writes greedy as top-k 1. Temperature 0 gives the same token with less work.
        temperature = temperature * (info.top_ks != 1)
    if facts.all_greedy:
        return SlotState(temperature=temperature, seeds=torch.zeros_like(temperature, dtype=torch.int64))
    if seeds is None:  # SGLang gives the device's generator the same seed on all ranks, so the ranks agree.
        seeds = torch.empty_like(temperature, dtype=torch.int64).random_()
    stages = None
    if facts.need_top_p and (facts.need_top_k or facts.need_min_p):  # SGLang's top-p is a share of the whole row.
        stages = {"top_p_over": {"top_p_over": _over_all(len(temperature), temperature.device)}}
    return SlotState(
        temperature=temperature,
        seeds=seeds,
        top_k=info.top_ks if facts.need_top_k else None,
        top_p=info.top_ps if facts.need_top_p else None,
        min_p=info.min_ps if facts.need_min_p else None,
        stages=stages,
    )


def state_with_every_cut(temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor) -> SlotState:
    """The same from bare tables, for a draw that reads no seed."""
    return SlotState(
        temperature=temperatures.reshape(-1),
        seeds=torch.zeros_like(top_ks, dtype=torch.int64),
        top_k=top_ks,
        top_p=top_ps,
        min_p=min_ps,
        stages={"top_p_over": {"top_p_over": _over_all(len(top_ks), top_ks.device)}},
    )


@functools.lru_cache(maxsize=1024)
def _over_all(count: int, device: torch.device) -> Tensor:
    """The cache saves a kernel launch in every step."""
    return torch.full((count,), OVER_ALL, dtype=torch.int32, device=device)
