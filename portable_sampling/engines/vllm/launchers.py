"""Replacements for the functions that launch vLLM's sampling kernels.

Each has the same name and parameters as the function that it replaces, and start-up checks this. It returns
`NotImplemented` for a call that must go to that function instead.

vLLM's `pos` is the position of a row's input token. The ops take the position of the token to draw, which is `pos + 1`.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.tensors import MAX_ROWS, MAX_VOCAB
from ..devices import ops_for
from . import empty_rows, layouts, logprobs
from .fallbacks import fall_back, replaced
from .layouts import fits
from .process import process
from .watermark import marks_of_contexts


def _apply_grammar_bitmask_kernel(
    logits_ptr: Tensor,
    logits_stride: int,
    logits_indices_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
    bitmask_ptr: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
    BLOCK_SIZE: int | None = None,
) -> None:
    """This replaces a kernel and not its launcher, because the launcher is a method that also uploads the masks."""
    rows = logits_indices_ptr
    if MASK_STRIDE > 1 or logits_ptr.shape[0] + 1 != cu_num_logits_ptr.shape[0]:  # Some request may have drafts.
        rows = layouts.mask_rows(logits_indices_ptr, cu_num_logits_ptr, MASK_STRIDE)
    if fits(logits_ptr):
        ops_for(logits_ptr.device).bitmask(logits_ptr, bitmask_ptr, rows)
        return
    kernel = replaced["_apply_grammar_bitmask_kernel"][0]
    launch = kernel[lambda meta: (len(rows), -(-vocab_size // meta["BLOCK_SIZE"]))]
    tensors = logits_ptr, logits_stride, logits_indices_ptr, cu_num_logits_ptr, bitmask_ptr, bitmask_stride
    block = {} if BLOCK_SIZE is None else {"BLOCK_SIZE": BLOCK_SIZE}  # From 0.35 on, the kernel picks its block size.
    launch(*tensors, vocab_size, MASK_STRIDE=MASK_STRIDE, **block)


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> Any:
    if not fits(logits):
        return NotImplemented
    ops, slots = ops_for(logits.device), expanded_idx_mapping
    bias = logit_bias_token_ids, logit_bias, num_logit_bias
    ops.apply_logit_bias(logits, slots, *bias, allowed_token_ids, num_allowed_token_ids)
    ops.apply_min_tokens(logits, slots, pos + 1, min_lens, stop_token_ids, num_stop_token_ids)


def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> Any:
    if output_bin_counts.shape[1] > MAX_VOCAB:
        return NotImplemented
    for slots in expanded_idx_mapping.split(MAX_ROWS):
        ops_for(slots.device).bincount(
            slots, all_token_ids, prompt_len, prefill_len, prompt_bin_mask, output_bin_counts
        )


def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> Any:
    if not fits(logits, process.max_drafts) or logits.shape[1] != output_bin_counts.shape[1]:
        return NotImplemented
    penalties = repetition_penalty, frequency_penalty, presence_penalty
    drafts = layouts.drafts_by_offset(token_ids, expanded_local_pos, process.max_drafts)
    ops_for(logits.device).apply_penalties(
        logits, expanded_idx_mapping, *penalties, prompt_bin_mask, output_bin_counts, *drafts
    )


def apply_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> Any:
    if not fits(logits, process.max_drafts):
        return NotImplemented
    words = bad_word_token_ids, bad_word_offsets, num_bad_words
    drafts = layouts.drafts_by_offset(input_ids, expanded_local_pos, process.max_drafts)
    ops_for(logits.device).apply_bad_words(
        logits, expanded_idx_mapping, *words, all_token_ids, prompt_len, total_len, *drafts
    )


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> Any:
    if not fits(logits):
        return NotImplemented
    ops_for(logits.device).apply_temperature(logits, expanded_idx_mapping, temperature)


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> Any:
    """vLLM divides by the temperature before its cuts, so the cuts run at temperature 1."""
    if not fits(logits):
        return NotImplemented
    ops_for(logits.device).apply_min_p(logits, expanded_idx_mapping, torch.ones_like(min_p), min_p)


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Any:
    """Here `k` and `p` have an entry for each row, not for each slot."""
    if not fits(logits):
        return NotImplemented
    if k is not None or p is not None:
        rows, temperature = (
            torch.arange(len(logits), device=logits.device),
            logits.new_ones(len(logits), dtype=torch.float32),
        )
        ops_for(logits.device).apply_top_k_top_p(logits, rows, temperature, k, None if p is None else p.float())
    return logits


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    if use_fp64 or not fits(logits):
        return NotImplemented
    slots, pos = expanded_idx_mapping[: len(logits)], pos[: len(logits)]  # Drafters may pass whole buffers.
    if bias is not None:
        logits = logits + bias
    if logits_cache is not None and logits_cache_col is not None and len(logits):
        rows = slots
        if logits_cache_row_mapping is not None:
            rows = torch.where(slots >= 0, logits_cache_row_mapping[slots], -1)
        steps = logits_cache_col[: len(logits)] if logits_cache_col.dim() else logits_cache_col
        kept = logits if logits_cache_source is None else logits_cache_source
        layouts.store_draft_logits(logits_cache, rows, steps, kept)
        pos = layouts.draft_positions(pos, steps)
    draw = ops_for(logits.device).gumbel_sample
    return empty_rows.for_vllm(
        draw(logits, slots, temperature, seed, pos + 1, scaled=not apply_temperature, drafting=is_drafting)
    )


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    contexts: Tensor | None = None,
    watermarking: Tensor | None = None,
    watermarking_skip_mask: Tensor | None = None,
    watermark_key: int | None = None,
    fly_window_size: int = 0,
    fly_entropy_threshold: float = 0.3,
    fly_entropy_top_k: int = 3,
    skip_masked_vocab_blocks: bool = False,
    draft_temperature: Tensor | None = None,
) -> Any:
    if (
        synthetic_conditional_rates is not None
        or use_fp64
        or fly_window_size > 0
        or (draft_logits_cache is not None and draft_logits_cache.row_mapping is not None)
        or (draft_logits_cache is not None and draft_temperature is not None and draft_temperature is not temperature)
        or not fits(target_logits, num_speculative_steps)
    ):
        return NotImplemented
    draft_logits = marks = None
    if contexts is not None:
        assert watermarking is not None and watermark_key is not None
        is_marked = watermarking[expanded_idx_mapping]
        if watermarking_skip_mask is not None:
            is_marked &= ~watermarking_skip_mask
        if (marks := marks_of_contexts(contexts, is_marked, target_logits.shape[1], watermark_key)) is None:
            return NotImplemented
    if draft_logits_cache is not None:
        draft_logits = draft_logits_cache.values[:, :num_speculative_steps, : target_logits.shape[1]]
    drafts = layouts.drafts_of(draft_sampled, cu_num_logits, num_speculative_steps)
    tokens, num_tokens = ops_for(target_logits.device).rejection_sample(
        target_logits,
        expanded_idx_mapping,
        temperature,
        seed,
        pos + 1,
        drafts,
        cu_num_logits,
        draft_logits,
        scaled=True,
        block=use_block_verification and draft_logits is not None,
        marks=marks,
    )
    return empty_rows.runs_for_vllm(tokens, num_tokens)


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Any:
    if not fits(logits):
        return NotImplemented
    return ops_for(logits.device).token_logprobs(logits, token_ids)


def compute_topk_scores(
    logits: Tensor,
    num_logprobs: int,
    sampled_token_ids: Tensor,
    cu_num_logits: list[int] | Tensor | None = None,
    logprob_token_ids_state: Any = None,
    expanded_idx_mapping: Tensor | None = None,
    max_per_req_token_ids: int = 0,
    logits_mode: bool = False,
) -> Any:
    if (from_the_draw := logprobs.detach(logits)) is not None:
        return from_the_draw.for_vllm(cu_num_logits)
    if max_per_req_token_ids or not fits(logits):
        # vLLM lays out the ids that requests name, and then calls `compute_token_logprobs`. Its kernels cannot take -1.
        rest = cu_num_logits, logprob_token_ids_state, expanded_idx_mapping, max_per_req_token_ids, logits_mode
        return fall_back("compute_topk_scores", logits, num_logprobs, sampled_token_ids.clamp_min(0), *rest)
    found = logprobs.Logprobs(*ops_for(logits.device).topk_logprobs(logits, sampled_token_ids, num_logprobs))
    if logits_mode:
        found = found._replace(logprobs=logits.gather(1, found.ids.clamp_min(0)).float())
    return found.for_vllm(cu_num_logits)


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> Any:
    """Count the new tokens, but only while some request has a penalty. vLLM's own kernel does everything else."""
    if (known := getattr(output_bin_counts, "portable_sampling_penalties", None)) is not None:
        seen, is_penalized = known
        if is_penalized:
            runs, ops = (idx_mapping, sampled_tokens, num_sampled), ops_for(total_len.device)
            fit = idx_mapping.shape[0] <= MAX_ROWS
            parts = [runs] if fit else zip(*(run.split(MAX_ROWS) for run in runs), strict=True)
            for slots, tokens, num_tokens in parts:
                ops.post_update(slots, tokens, num_tokens, all_token_ids, total_len.clone(), seen, output_bin_counts)
        output_bin_counts = None
    tables = idx_mapping, num_computed_tokens, last_sampled_tokens, output_bin_counts
    outcome = sampled_tokens, num_sampled, num_rejected, query_start_loc
    fall_back("post_update", *tables, *outcome, all_token_ids, total_len, draft_tokens, draft_tokens_out)
