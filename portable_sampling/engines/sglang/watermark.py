"""Our replacements for the functions that choose the tokens of SGLang's Gumbel watermark.

SGLang keeps each request's key and contexts, and decides which rows to mark. It then bans every token of a marked row
but the chosen one, so that any sampler or verifier picks it. We choose that token with `sample`, on any device.
"""

from typing import Any

import torch
from sglang.kernels.ops.sampling import textseal_selector
from sglang.srt.sampling.watermarking.gumbel import state as gumbel_state
from sglang.srt.sampling.watermarking.gumbel.algorithm import _dual_key_a_mask_torch
from torch import Tensor

from ...ops.marks import MARK_WORDS, SGLANG
from ...ops.tensors import MAX_ROWS
from ...stages.call import SampleCall
from ...stages.pipeline import processed
from ..compatibility import signature_mismatch
from ..devices import ops_for
from .logprobs import divide_by_temperature
from .settings import state_with_every_cut


def take_over() -> str | None:
    """Replace SGLang's functions with ours. If one does not fit, change nothing and return the reason."""
    for owner, ours in HOOKS:
        if mismatch := signature_mismatch(ours.__name__, getattr(owner, ours.__name__), ours):
            return mismatch
    for owner, ours in HOOKS:
        setattr(owner, ours.__name__, ours)
    return None


def _force(
    logits: Tensor,
    hashes: Tensor,
    eligible: Tensor,
    cuts: tuple[Tensor, Tensor, Tensor, Tensor],
    keys: tuple[Tensor, Tensor | None, Tensor | None],
    max_probability: float,
) -> Tensor:
    """Leave only its marked token in each eligible row. Return those tokens, and -1 for the other rows.

    Args:
        hashes: the hash of each row's context.
        cuts: each row's temperature, top-k, top-p and min-p.
        keys: each row's key, and for a dual-key watermark its second key and the threshold that chooses between them.
        max_probability: a row is left alone if, after the cuts, one token is likelier than this.
    """
    ops, state, marks = ops_for(logits.device), state_with_every_cut(*cuts), _marks(hashes, *keys)
    slots = torch.where(eligible, torch.arange(len(logits), device=logits.device), -1)
    chosen = []
    for rows in (slice(first, first + MAX_ROWS) for first in range(0, len(logits) or 1, MAX_ROWS)):
        call = SampleCall(logits[rows], slots[rows], slots[rows], state, marks=marks[rows])
        tokens = ops.sample(**call.by_name()).tokens
        if max_probability < 1:
            scores = divide_by_temperature(processed(vars(ops), call), state.temperature[rows, None])
            tokens = tokens.masked_fill(scores.softmax(1).amax(1) > max_probability, -1)
        ops.apply_forced_tokens(logits[rows], tokens)
        chosen.append(tokens)
    return torch.cat(chosen)


def _marks(hashes: Tensor, keys: Tensor, keys_b: Tensor | None, mixing_thresholds: Tensor | None) -> Tensor:
    if keys_b is not None:
        keys = torch.where(_dual_key_a_mask_torch(keys, keys_b, hashes, mixing_thresholds), keys, keys_b)
    marks = hashes.new_zeros((len(hashes), MARK_WORDS), dtype=torch.int32)
    marks[:, 0], marks[:, 1:3], marks[:, 3] = SGLANG, keys.contiguous().view(torch.int32).view(-1, 2), hashes
    return marks


def _record(table: Tensor, counts: Tensor, slots: Tensor, hashes: Tensor, selected: Tensor) -> None:
    """Add each selected hash to its slot's used contexts, if there is room. This does not wait for the device."""
    slots = slots.long()
    count, room = counts[slots], table.shape[1]
    is_added, place = selected & (count < room), count.clamp(max=room - 1).long()
    table[slots, place] = torch.where(is_added, hashes.int(), table[slots, place])
    counts[slots] = count + is_added


def _record_contexts(self: Any, req_pool_indices: Tensor, context_hashes: Tensor, selected: Tensor) -> None:
    _record(self.watermarked_context_hashes, self.num_watermarked_contexts, req_pool_indices, context_hashes, selected)


def force_watermark_tokens(
    logits: Tensor,
    context_hashes: Tensor,
    eligible: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    keys: Tensor,
    keys_b: Tensor | None = None,
    mixing_thresholds: Tensor | None = None,
    max_top_k: int | None = None,
    partial_scores: Tensor | None = None,
    partial_token_ids: Tensor | None = None,
    output_token_ids: Tensor | None = None,
    max_probability: float = 1.0,
) -> Tensor:
    """SGLang calls this on every device. On CUDA, it calls the next two instead if every request has a small top-k."""
    cuts = temperatures, top_ks, top_ps, min_ps
    return _force(logits, context_hashes, eligible, cuts, (keys, keys_b, mixing_thresholds), max_probability) >= 0


def force_speculative_watermark_tokens_triton(
    logits: Tensor,
    context_hashes: Tensor,
    eligible: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    keys: Tensor,
    keys_b: Tensor | None,
    mixing_thresholds: Tensor | None,
    draft_token_num: int,
    max_top_k: int,
    output_token_ids: Tensor,
    max_probability: float = 1.0,
) -> Tensor:
    """Here the settings and the keys are by request, and each request has `draft_token_num` rows."""

    def by_row(*tables: Tensor | None) -> Any:
        return tuple(None if table is None else table.repeat_interleave(draft_token_num, 0) for table in tables)

    cuts = by_row(temperatures, top_ks, top_ps, min_ps)
    return _force(logits, context_hashes, eligible, cuts, by_row(keys, keys_b, mixing_thresholds), max_probability)


def force_watermark_tokens_with_state_triton(
    logits: Tensor,
    token_history: Tensor,
    lengths: Tensor,
    write_positions: Tensor,
    watermarked_context_hashes: Tensor,
    num_watermarked_contexts: Tensor,
    req_pool_indices: Tensor,
    context_windows: Tensor,
    watermark_enabled: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    keys: Tensor,
    keys_b: Tensor | None,
    mixing_thresholds: Tensor | None,
    output_context_hashes: Tensor,
    output_eligible: Tensor,
    output_token_ids: Tensor,
    max_top_k: int,
    max_probability: float = 1.0,
) -> None:
    """This one must also find the rows' contexts, which another of SGLang's kernels does, and record them."""
    used, hashes = (watermarked_context_hashes, num_watermarked_contexts, req_pool_indices), output_context_hashes
    textseal_selector.prepare_watermark_contexts_triton(
        *(token_history, lengths, write_positions, *used, context_windows, watermark_enabled, top_ks),
        *(hashes, output_eligible),
        record_context=False,
    )
    cuts = temperatures, top_ks, top_ps, min_ps
    tokens = _force(logits, hashes, output_eligible, cuts, (keys, keys_b, mixing_thresholds), max_probability)
    _record(*used, hashes, tokens >= 0)


#: Each of our functions, with the module or class in which it replaces the one of the same name.
HOOKS: tuple[tuple[Any, Any], ...] = (
    (gumbel_state, force_watermark_tokens),
    (gumbel_state.WatermarkState, _record_contexts),
    (textseal_selector, force_speculative_watermark_tokens_triton),
    (textseal_selector, force_watermark_tokens_with_state_triton),
)
