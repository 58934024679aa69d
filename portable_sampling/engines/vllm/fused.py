"""Replacements for the methods of vLLM that can be one call of `sample`: decoding, and verifying token-only drafts.

vLLM has no extension point for them. A batch that needs more than `sample` and `sample_and_score` offer goes to vLLM's
own method, which runs the stages one by one through the functions in `launchers.py`.
"""

import functools
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...registry.limits import declared_ranges
from ...registry.planner import PlanBuilder
from ...registry.sample_plan import takes_sample_and_score
from ...stages.call import SampleCall
from ...stages.pipeline import turned_on
from ...stages.sample_and_score import PROCESSED
from ...stages.table import STAGES
from ..devices import ops_for
from . import empty_rows, layouts, logprobs
from .fallbacks import fall_back
from .logprobs import Logprobs
from .process import process
from .tables import BatchState, Tables
from .thinking import ForcedTokens
from .watermark import Marker


class _Adopted(NamedTuple):
    """What we keep for each sampler whose steps can be fused."""

    tables: Tables
    #: None unless the engine knows the markers of a thinking block.
    forced_tokens: ForcedTokens | None
    #: The `modes` with which `sample_and_score` gives processed log-probabilities.
    processed_modes: Tensor
    #: None unless the engine has a watermark.
    marker: Marker | None


_adopted: WeakKeyDictionary[Any, _Adopted] = WeakKeyDictionary()
#: Adding this to a tensor on any device takes less host time than adding 1, which torch would first wrap in a tensor.
_ONE = torch.tensor(1, device="cpu")


def adopt(sampler: Any, knows_call: bool, marker: Marker | None) -> None:
    """Fuse this sampler's steps, unless it has stages of its own, such as custom logits processors.

    `knows_call` says that `Sampler.__call__` is that of a tested vLLM. Only then may `decode` take its place.
    `marker` is there if we have taken over the sampler's watermark, and with it `_sample_random`.
    """
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    # These two samplers would bypass our draw for batches that use top-k or top-p.
    sampler.use_flashinfer = sampler.use_xpu_sampler = False
    stages = ["apply_sampling_params"] + ["_sample_random"] * (marker is None)
    if (
        all(getattr(type(sampler), stage) is getattr(Sampler, stage) for stage in stages)
        and len(sampler.logits_processors) == 3
        and not (sampler.use_fp64_gumbel or sampler.return_sampling_mask)
    ):
        requests, thinking = sampler.req_states, sampler.thinking_budget_state
        _adopted[sampler] = _Adopted(
            Tables(knows_call and type(sampler).get_logprobs_dims is Sampler.get_logprobs_dims),
            ForcedTokens(thinking, requests.max_num_reqs * (1 + process.max_drafts)) if thinking.enabled else None,
            torch.full((requests.max_num_reqs,), PROCESSED, dtype=torch.int32, device=requests.device),
            marker,
        )


def is_adopted(sampler: Any) -> bool:
    return sampler in _adopted and _adopted[sampler].tables.knows_call


def state_of_batch(sampler: Any, slots: Any) -> BatchState | None:
    """For an adopted sampler: all that decides how it reads this batch's logits, or None if more than that does."""
    reads_all = sampler.compute_nans or sampler.trace_replay_state is not None
    return None if reads_all else _adopted[sampler].tables.state(sampler, slots)


def _fused_state(sampler: Any, logits: Tensor, slots: Any) -> BatchState | None:
    """Return what `Tables.state` does, or None if this batch must go stage by stage."""
    adopted = _adopted.get(sampler)
    if adopted is None or not layouts.fits(logits) or logits.shape[1] != sampler.sampling_states.vocab_size:
        return None
    return adopted.tables.state(sampler, slots)


def decode(self: Any, logits: Tensor, input_batch: Any) -> Any:
    """Replace `Sampler.__call__` for the commonest step, in which every request decodes one token and wants no more.

    Such a step needs nothing but the draw. vLLM's method would make four more launches, to gather each row's position
    and input token and to count each request's new tokens.
    """
    if (
        (adopted := _adopted.get(self)) is None
        or not adopted.tables.knows_call
        or input_batch.has_prefill
        or logits.shape[0] != (count := input_batch.num_reqs)
        or self.compute_nans
        or self.trace_replay_state is not None
        or not self.req_states.req_id_to_index  # This is vLLM's memory profile, which `sample` serves.
    ):
        return NotImplemented
    found = _fused_state(self, logits, input_batch.idx_mapping_np)
    if found is None or found.has_logprobs or found.has_budget:
        return NotImplemented
    positions = input_batch.seq_lens  # A sequence's length is the position of its next token.
    if positions.shape[0] != count:  # vLLM pads it for its graphs.
        positions = positions[:count]
    device, slots = logits.device, input_batch.expanded_idx_mapping
    marks = None if adopted.marker is None else adopted.marker.marks(slots, input_batch.idx_mapping_np)
    tokens = ops_for(device).sample(logits, slots, positions, found.state, marks=marks).tokens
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
    """Replace `Sampler.sample`. Its second result is the processed logits, which vLLM reads only to score them."""
    rows = (
        expanded_idx_mapping,
        idx_mapping,
        idx_mapping_np,
        pos,
        input_ids,
        expanded_local_pos,
        seq_lens_upper_bound_np,
    )
    found = _fused_state(self, logits, idx_mapping_np) if logits.shape[0] == len(idx_mapping_np) else None
    if found is not None:
        positions = pos + _ONE if found.reads_positions else pos  # A greedy batch saves this launch.
        call = SampleCall(logits, expanded_idx_mapping, positions, found.state)
        if (drawn := _draw(self, found, call, _Rows(*rows), return_logprobs)) is not None:
            tokens, to_score = drawn
            # A step without requests is vLLM's memory profile. Later steps may go stage by stage, so the profile must
            # see the float32 copy that those need. Returning the copy keeps it alive as long as vLLM's own would be.
            if not self.req_states.req_id_to_index and to_score is logits:
                to_score = torch.empty_like(logits, dtype=torch.float32)
            return empty_rows.for_vllm(tokens), to_score
    tokens, processed = fall_back("sample", self, logits, *rows, return_logprobs=return_logprobs)
    return empty_rows.checked_draw(tokens, processed), processed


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
    sampler, found, last_arguments = self.sampler, None, (expanded_local_pos, seq_lens_upper_bound_np)
    if (
        draft_logits is None
        and self.synthetic_conditional_rates is None
        and sampler.trace_replay_state is None
        and not self.fly_window_size
        and layouts.fits(logits, self.num_speculative_steps)
    ):
        found = _fused_state(sampler, logits, idx_mapping_np)
    if found is not None:
        drafts = layouts.drafts_of(draft_sampled, cu_num_logits, self.num_speculative_steps)
        call = SampleCall(logits, expanded_idx_mapping, pos + _ONE, found.state, None, None, drafts, cu_num_logits)
        rows = _Rows(expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, draft_sampled, *last_arguments)
        # vLLM computes raw log-probabilities from another view of the logits, with which ours could not travel.
        is_scored = sampler.logprobs_mode.startswith("processed") and sampler.get_logprobs_dims(idx_mapping_np)
        if (drawn := _draw(sampler, found, call, rows, bool(is_scored))) is not None:
            runs = ops_for(logits.device).accept_drafts(drawn[0], drafts, cu_num_logits)
            return drawn[1], *empty_rows.runs_for_vllm(*runs)
    given = draft_logits, draft_sampled, pos, cu_num_logits, idx_mapping, idx_mapping_np, expanded_idx_mapping
    processed, tokens, counts = fall_back("_verify", self, logits, *given, *last_arguments)
    return processed, *empty_rows.checked_runs(tokens, counts, processed, cu_num_logits)


class _Rows(NamedTuple):
    """Describes a step's rows with the fields of vLLM's `LogitsContext`."""

    expanded_idx_mapping: Tensor
    idx_mapping: Tensor
    idx_mapping_np: Any
    pos: Tensor
    input_ids: Tensor
    expanded_local_pos: Tensor
    seq_lens_upper_bound_np: Any


def _draw(
    sampler: Any, found: BatchState, call: SampleCall, rows: _Rows, is_scored: bool
) -> tuple[Tensor, Tensor] | None:
    """Return each row's token, and what vLLM must take for the processed logits. None means that it needs real ones."""
    ops, logits, mode = ops_for(call.logits.device), call.logits, sampler.logprobs_mode
    if found.has_budget:
        forced_tokens = _adopted[sampler].forced_tokens
        assert forced_tokens is not None
        call.forced = forced_tokens.find(rows)
    if (marker := _adopted[sampler].marker) is not None:
        call.marks = marker.marks(call.slots, rows.idx_mapping_np, drafts=call.drafts, row_starts=call.row_starts)
    # A trace replaces the tokens after the draw, and the memory profile must see the route that takes the most memory.
    can_score = sampler.trace_replay_state is None and sampler.req_states.req_id_to_index
    if (
        is_scored
        and can_score
        and mode.endswith("logprobs")
        and (scored := _draw_and_score(sampler, found, call, rows))
    ):
        # Processed logits do not exist on this route. An empty tensor makes any other reader of them fail loudly.
        return scored[0], logprobs.attach(logits if mode == "raw_logprobs" else logits[:, :0], scored[1])
    if is_scored and mode.startswith("processed"):
        return None
    return ops.sample(**call.by_name()).tokens, logits


def _draw_and_score(sampler: Any, found: BatchState, call: SampleCall, rows: _Rows) -> tuple[Tensor, Logprobs] | None:
    """Draw and compute the log-probabilities in one call. Return None if the backend cannot."""
    ops, (k, most_named) = ops_for(call.logits.device), sampler.get_logprobs_dims(rows.idx_mapping_np)
    modes = _adopted[sampler].processed_modes if sampler.logprobs_mode == "processed_logprobs" else None
    named = None
    if most_named:
        lists, slots = sampler.logprob_token_ids_state, rows.expanded_idx_mapping
        is_listed = torch.arange(most_named, device=slots.device) < lists.num_token_ids.gpu[slots, None]
        named = torch.where(is_listed, lists.token_ids.gpu[slots, :most_named], -1)
    given = call.by_name() | {"k": k, "modes": modes, "token_ids": named}
    key = call.logits.dtype, call.drafts is None, call.marks is None, modes is None, named is None
    if key not in found.can_score:
        plan: PlanBuilder[None] = PlanBuilder(ops.planner, None, declared_ranges())
        found.can_score[key] = takes_sample_and_score(plan, given, turned_on(STAGES, call))
    if not found.can_score[key]:
        return None
    tokens, ids, top_logprobs, ranks, named_logprobs, *_ = vars(ops)["sample_and_score"](**given)
    scores = Logprobs(ids, top_logprobs, ranks)
    return tokens, scores if named is None else scores.with_named(named, named_logprobs)
