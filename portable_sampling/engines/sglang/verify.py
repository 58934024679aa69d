"""SGLang's verification of chains and trees of drafts, on our ops. Its own stages have already edited the logits."""

from typing import Any

import torch
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.sampling import sampling_params_pool
from sglang.srt.speculative import eagle_utils, spec_utils
from torch import Tensor

from ...ops.tensors import MAX_DRAFTS, MAX_ROWS
from ...registry.selection import Ops
from ...stages.call import SampleCall
from ...stages.pipeline import applied, turned_on
from ...stages.table import STAGES
from ..compatibility import signature_mismatch
from ..devices import ops_for
from .sampler import state_of

#: Every worker that verifies a tree or a chain by `eagle_sample` reaches this.
stock_tree_accept = eagle_utils._tree_accept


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
    """Each row's token, each request's count of tokens, and the rows that gave them, all as int32."""
    given = dict(locals())
    requests, width = candidates.shape
    if (
        any(value is not None for value in later.values())
        or watermark
        or _has_another_rule()
        or verify_input.positions is None  # A graph of SGLang's, which has no seeded request.
        or (vocab_shard is not None and sampling_info.facts.all_greedy)
        or not (1 < width <= MAX_DRAFTS + 1 and requests * width <= MAX_ROWS)
    ):
        return stock_tree_accept(**given.pop("later"), **given)

    logits = next_token_logits if vocab_shard is None else logits_output.gather_vocab_shard()
    ops, rows = ops_for(logits.device), torch.arange(requests * width + 1, device=logits.device)
    call = SampleCall(logits, rows[:-1] // width, verify_input.positions.view(-1) + 1, state_of(sampling_info))
    drafts, row_starts = candidates[:, 1:], rows[::width]
    # The drafter's draws have no seed, so a seeded batch is verified by its tokens alone.
    is_free = not sampling_info.facts.all_greedy and sampling_info.sampling_seeds is None
    if is_free and get_spec().speculative_use_rejection_sampling:
        runs, counts = _against_the_drafter(ops, call, drafts, row_starts, verify_input, sampling_info)
        tokens, accepted = runs.flatten(), rows[:-1].view(requests, width).masked_fill(runs < 0, -1)
    else:
        parents = _parents(verify_input.retrieve_next_token, verify_input.retrieve_next_sibling)
        tokens = ops.sample(*call).tokens.clamp_(min=0)
        _, counts, accepted = ops.accept_tree(tokens, drafts, row_starts, parents)
    # SGLang cannot fail one request from here: a row with nothing left gives token 0.
    accepted[:, 0] = row_starts[:-1]
    results = tokens.clamp(min=0), counts.clamp(min=1), accepted[:, : verify_input.max_tree_depth]
    return _from_the_first_rank(*results)


def any_row_with_seed(has_seed: Any, top_ks: Any) -> bool:
    """SGLang's own always says no under speculation. A greedy row does not count."""
    return bool((has_seed & (top_ks > 1)).any())


def _has_another_rule() -> bool:
    """One that is lossy or simulated, or that looks past the first refusal."""
    options = get_spec()
    thresholds = options.speculative_accept_threshold_single, options.speculative_accept_threshold_acc
    return bool(min(thresholds) < 1 or options.speculative_use_block_verification or spec_utils.SIMULATE_ACC_LEN > 0)


def _parents(first_child: Tensor, next_sibling: Tensor) -> Tensor:
    """From SGLang's links, [B, S+1] with -1 for none. A draft that nothing links to is dead."""
    requests, width = first_child.shape
    nodes = torch.arange(width + 1, device=first_child.device).repeat(requests, 1)  # The last takes what is not linked.
    eldest = nodes.scatter(1, next_sibling.long() % (width + 1), nodes[:, :-1])
    for _ in range((width - 2).bit_length()):  # Each round looks twice as far along the siblings.
        eldest = eldest.gather(1, eldest)
    parent_of_eldest = torch.full_like(nodes, -1).scatter_(1, first_child.long() % (width + 1), nodes[:, :-1])
    return parent_of_eldest.gather(1, eldest[:, 1:width]) - 1


def _against_the_drafter(
    ops: Ops, call: SampleCall, drafts: Tensor, row_starts: Tensor, verify_input: Any, sampling_info: Any
) -> tuple[Tensor, Tensor]:
    """SGLang keeps the drafter's probabilities at the request's temperature, by which the op will divide."""
    if (probabilities := verify_input.draft_probs) is None or probabilities.shape[-1] != call.logits.shape[1]:
        raise ValueError("rejection sampling needs the drafter's probabilities over the target's vocabulary")
    draft_logits = probabilities.float().log().mul_(sampling_info.temperatures.view(-1, 1, 1))
    cut = applied(vars(ops), turned_on(STAGES, call), call)
    settings = call.slots, call.state.temperature, call.state.seeds, call.positions
    return ops.rejection_sample(cut, *settings, drafts, row_starts, draft_logits)


def _from_the_first_rank(*results: Tensor) -> tuple[Tensor, ...]:
    """Ranks whose drafts differ by a rounding would otherwise commit different lengths, and then hang."""
    packed = torch.cat([result.flatten().int() for result in results])
    group = get_parallel().attn_tp_group if is_dp_attention_enabled() else get_parallel().tp_group
    if group.world_size > 1:
        group.broadcast(packed, src=0)
    parts = packed.split([result.numel() for result in results])
    return tuple(part.view(result.shape) for part, result in zip(parts, results, strict=True))


def take_over() -> str | None:
    """Returns why it cannot, and then changes nothing."""
    hooks = (eagle_utils, "_tree_accept", tree_accept), (sampling_params_pool, "_any_row_with_seed", any_row_with_seed)
    for module, name, ours in hooks:
        if mismatch := signature_mismatch(name, getattr(module, name), ours):
            return mismatch
    for module, name, ours in hooks:
        setattr(module, name, ours)
    return None
