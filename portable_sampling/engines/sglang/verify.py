"""Our replacement for SGLang's verification of drafts. SGLang has already applied its penalties, grammar and bias.

In a row that a watermark marks, only the marked token is left by now.
"""

from typing import Any

import torch
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.sampling import sampling_params_pool
from sglang.srt.speculative import eagle_utils, spec_utils
from torch import Tensor

from ...ops.tensors import MAX_DRAFTS, MAX_ROWS
from ...stages.call import SampleCall
from ...stages.pipeline import processed
from ..compatibility import signature_mismatch
from ..devices import ops_for
from . import empty_rows
from .settings import state_of
from .trees import parents_of

#: Every worker that verifies a tree or a chain with `eagle_sample` calls this function.
stock_tree_accept = eagle_utils._tree_accept


def take_over() -> str | None:
    """Replace SGLang's functions with ours. If one does not fit, change nothing and return the reason."""
    hooks = (eagle_utils, "_tree_accept", tree_accept), (sampling_params_pool, "_any_row_with_seed", any_row_with_seed)
    for module, name, ours in hooks:
        if mismatch := signature_mismatch(name, getattr(module, name), ours):
            return mismatch
    for module, name, ours in hooks:
        setattr(module, name, ours)
    return None


def any_row_with_seed(has_seed: Any, top_ks: Any) -> bool:
    """Return whether a request that is not greedy has a seed. SGLang's version ignores seeds under speculation."""
    return bool((has_seed & (top_ks > 1)).any())


def tree_accept(
    *,
    verify_input: Any,
    batch: Any,
    logits_output: Any,
    next_token_logits: Tensor,
    vocab_shard: Any,
    sampling_info: Any,
    candidates: Tensor,
    uno_target_max_top_k: int | None,
    watermark: bool,
    simulated_acc_len: Tensor | None,
    simulated_acc_len_rng: torch.Generator | None,
    sparse_bonus_argmax: bool,
    local_keys: Any,
    **later: Any,
) -> Any:
    """Return each row's token, each request's number of new tokens, and the rows that gave those. All are int32."""
    given = dict(locals())
    requests, width = candidates.shape
    if (
        any(value is not None for value in later.values())  # The call uses an argument of a later SGLang.
        or _uses_another_acceptance_rule()
        or verify_input.positions is None  # SGLang is capturing a graph, which never serves a seeded request.
        or (vocab_shard is not None and sampling_info.facts.all_greedy)
        or not (1 < width <= MAX_DRAFTS + 1 and requests * width <= MAX_ROWS)
    ):
        return stock_tree_accept(**given.pop("later"), **given)

    logits = next_token_logits if vocab_shard is None else logits_output.gather_vocab_shard()
    ops, rows = ops_for(logits.device), torch.arange(requests * width + 1, device=logits.device)
    slots, positions = rows[:-1] // width, verify_input.positions.view(-1) + 1
    drafts, row_starts = candidates[:, 1:], rows[::width]
    state = state_of(sampling_info)
    # The drafter's draws ignore seeds. Rejection sampling depends on them, so a seeded batch cannot use it.
    is_unseeded = not sampling_info.facts.all_greedy and sampling_info.sampling_seeds is None
    if is_unseeded and get_spec().speculative_use_rejection_sampling:
        draft_logits = _draft_logits(verify_input.draft_probs, sampling_info.temperatures, logits.shape[1])
        cut = processed(vars(ops), SampleCall(logits, slots, positions, state))
        block = get_spec().speculative_use_block_verification
        runs, counts = ops.rejection_sample(
            cut, slots, state.temperature, state.seeds, positions, drafts, row_starts, draft_logits, block=block
        )
        tokens, accepted = runs.flatten(), rows[:-1].view(requests, width).masked_fill(runs < 0, -1)
    else:
        parents = parents_of(verify_input.retrieve_next_token, verify_input.retrieve_next_sibling)
        tokens = ops.sample(logits, slots, positions, state).tokens
        _, counts, accepted = ops.accept_tree(tokens, drafts, row_starts, parents)
    # SGLang expects at least one token from every request, even from one that has no token left and will be aborted.
    accepted[:, 0] = row_starts[:-1]
    tokens, counts, accepted = _from_first_rank(tokens, counts.clamp(min=1), accepted[:, : verify_input.max_tree_depth])
    empty_rows.report(logits_output, tokens[::width].contiguous())
    return tokens.clamp(min=0), counts, accepted


def _uses_another_acceptance_rule() -> bool:
    """Return whether the server uses lossy thresholds or simulated acceptance."""
    options = get_spec()
    thresholds = options.speculative_accept_threshold_single, options.speculative_accept_threshold_acc
    return bool(min(thresholds) < 1 or spec_utils.SIMULATE_ACC_LEN > 0)


def _draft_logits(probabilities: Tensor | None, temperatures: Tensor, vocab_size: int) -> Tensor:
    """SGLang keeps the drafter's probabilities after temperature, and `rejection_sample` takes logits before it."""
    if probabilities is None or probabilities.shape[-1] != vocab_size:
        raise ValueError("rejection sampling needs the drafter's probabilities over the target's vocabulary")
    return probabilities.float().log().mul_(temperatures.view(-1, 1, 1))


def _from_first_rank(*results: Tensor) -> tuple[Tensor, ...]:
    """Give every rank the first rank's results, as int32.

    Rounding can make the ranks' drafts differ. They would then commit different lengths, and hang.
    """
    packed = torch.cat([result.flatten().int() for result in results])
    group = get_parallel().attn_tp_group if is_dp_attention_enabled() else get_parallel().tp_group
    if group.world_size > 1:
        group.broadcast(packed, src=0)
    parts = packed.split([result.numel() for result in results])
    return tuple(part.view(result.shape) for part, result in zip(parts, results, strict=True))
