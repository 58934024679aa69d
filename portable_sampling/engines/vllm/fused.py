"""Replacements for the methods of vLLM that can be one call of `sample`: decoding, and verifying token-only drafts.

vLLM has no extension point for them. A batch that needs more than `sample` offers gets `NotImplemented`. It then goes
to vLLM's own method, which runs the stages one by one through the functions in `launchers.py`.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..devices import ops_for
from . import empty_rows, layouts
from .tables import BatchState, Tables

_tables: WeakKeyDictionary[Any, Tables] = WeakKeyDictionary()
#: Adding this to a tensor on any device takes less host time than adding 1, which torch would first wrap in a tensor.
_ONE = torch.tensor(1, device="cpu")


def adopt(sampler: Any, knows_call: bool) -> None:
    """Fuse this sampler's steps, unless it has stages of its own, such as a watermark or custom logits processors.

    `knows_call` says that `Sampler.__call__` is that of a tested vLLM. Only then may `decode` take its place.
    """
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    # These two samplers would bypass our draw for batches that use top-k or top-p.
    sampler.use_flashinfer = sampler.use_xpu_sampler = False
    stages = "apply_sampling_params", "_sample_random"
    if (
        all(getattr(type(sampler), stage) is getattr(Sampler, stage) for stage in stages)
        and len(sampler.logits_processors) == 3
        and not (sampler.use_fp64_gumbel or sampler.return_sampling_mask)
    ):
        _tables[sampler] = Tables(knows_call and type(sampler).get_logprobs_dims is Sampler.get_logprobs_dims)


def _fused_state(sampler: Any, logits: Tensor, slots: Any, wants_logprobs: bool) -> BatchState | None:
    """Return what `Tables.state` does, or None if this batch must go stage by stage."""
    tables = _tables.get(sampler)
    if tables is None or not layouts.fits(logits) or logits.shape[1] != sampler.sampling_states.vocab_size:
        return None
    if wants_logprobs and sampler.logprobs_mode.startswith("processed"):
        return None
    return tables.state(sampler, slots)


def decode(self: Any, logits: Tensor, input_batch: Any) -> Any:
    """Replace `Sampler.__call__` for the commonest step, in which every request decodes one token and wants no more.

    Such a step needs nothing but the draw. vLLM's method would make four more launches, to gather each row's position
    and input token and to count each request's new tokens.
    """
    if (
        (tables := _tables.get(self)) is None
        or not tables.knows_call
        or input_batch.has_prefill
        or logits.shape[0] != (count := input_batch.num_reqs)
        or self.compute_nans
        or self.trace_replay_state is not None
        or not self.req_states.req_id_to_index  # This is vLLM's memory profile, which `sample` serves.
    ):
        return NotImplemented
    found = _fused_state(self, logits, input_batch.idx_mapping_np, wants_logprobs=False)
    if found is None or found.has_logprobs:
        return NotImplemented
    positions = input_batch.seq_lens  # A sequence's length is the position of its next token.
    if positions.shape[0] != count:  # vLLM pads it for its graphs.
        positions = positions[:count]
    device = logits.device
    tokens = ops_for(device).sample(logits, input_batch.expanded_idx_mapping, positions, found.state).tokens
    return _one_token_each(count, device)(sampled_token_ids=empty_rows.for_vllm(tokens).view(-1, 1))


@functools.cache
def _one_token_each(count: int, device: torch.device) -> Any:
    """Return a maker of such a step's output. All steps of one size share its counts, which vLLM only reads."""
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

    ones = torch.ones(count, dtype=torch.int32, device=device)
    counts = {"num_sampled": ones, "num_rejected": torch.zeros_like(ones)}
    return functools.partial(SamplerOutput, logprobs_tensors=None, num_nans=None, **counts)


def sample(
    self: Any,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: Any,
    pos: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: Any,
    return_logprobs: bool = False,
) -> Any:
    """Replace `Sampler.sample`. Its second result is the processed logits, which vLLM does not read on this route."""
    if logits.shape[0] != len(idx_mapping_np):
        return NotImplemented
    if (found := _fused_state(self, logits, idx_mapping_np, return_logprobs)) is None:
        return NotImplemented
    # A step without requests is vLLM's memory profile. Later steps may go stage by stage, so the profile must see the
    # float32 copy that those need. Returning the copy keeps it alive for as long as vLLM's own would be.
    unread = logits if self.req_states.req_id_to_index else torch.empty_like(logits, dtype=torch.float32)
    if found.reads_positions:  # A greedy batch saves this launch.
        pos = pos + _ONE
    tokens = ops_for(logits.device).sample(logits, expanded_idx_mapping, pos, found.state).tokens
    return empty_rows.for_vllm(tokens), unread


def _verify(
    self: Any,
    logits: Tensor,
    draft_logits: Any,
    draft_sampled: Tensor,
    pos: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: Any,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: Any,
) -> Any:
    """Replace `RejectionSampler._verify`."""
    sampler, found = self.sampler, None
    if (
        draft_logits is None
        and self.synthetic_conditional_rates is None
        and sampler.trace_replay_state is None
        and not (self.use_block_verification or self.fly_window_size)
        and layouts.fits(logits, self.num_speculative_steps)
    ):
        found = _fused_state(sampler, logits, idx_mapping_np, sampler.get_logprobs_dims(idx_mapping_np) is not None)
    if found is None:
        return NotImplemented
    state = found.state
    ops, drafts = ops_for(logits.device), layouts.drafts_of(draft_sampled, cu_num_logits, self.num_speculative_steps)
    drawn = ops.sample(logits, expanded_idx_mapping, pos + _ONE, state, drafts=drafts, row_starts=cu_num_logits).tokens
    return logits, *empty_rows.runs_for_vllm(*ops.accept_drafts(drawn, drafts, cu_num_logits))
