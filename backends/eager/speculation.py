"""Verifying draft tokens."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from portable_sampling.batched.drafts import Tree, draft_runs, owners, packed_left, rows_by_node
from portable_sampling.batched.integers import leading
from portable_sampling.batched.noise import uniforms
from portable_sampling.batched.slots import rows_of, temperature_of
from portable_sampling.ops.rows import BANNED, clean, in_vocabulary
from portable_sampling.ops.speculation import over_target
from portable_sampling.ops.stream import ACCEPT_STREAM, RESIDUAL_STREAM
from portable_sampling.ops.tensors import MAX_VOCAB

from ..collect import implements
from .draw import draw, gumbel_sample
from .host_or_device import chunks, idle
from .tables import pick
from .tiles import row_sums, scores_of, weights_of
from .watermark import with_marked_draws

_IMPOSSIBLE = -745.0  # Below this log-probability, the definition's float64 has p = 0.


def _by_request(row_values: Tensor, row_starts: Tensor, steps: int, fill: int) -> Tensor:
    """[N] as [B, steps], with `fill` past each request's rows."""
    rows = rows_by_node(row_starts, row_values.shape[0], steps)
    return rows_of(row_values, rows).masked_fill(rows == row_values.shape[0], fill)


def _runs(tokens: Tensor, accepted: Tensor) -> tuple[Tensor, Tensor]:
    """Each request's tokens up to and including the first that was not accepted. `accepted` is [B, S]."""
    reached = torch.cat((accepted.new_ones((accepted.shape[0], 1)), accepted), dim=1)
    emitted = leading(reached & in_vocabulary(tokens, MAX_VOCAB))
    return tokens.long().masked_fill(~emitted, -1), emitted.sum(1, dtype=torch.int32)


@implements
def accept_drafts(sampled: Tensor, drafts: Tensor, row_starts: Tensor) -> tuple[Tensor, Tensor]:
    tokens = _by_request(sampled, row_starts, drafts.shape[1] + 1, -1)
    return _runs(tokens, tokens[:, :-1] == drafts)


@implements
def accept_tree(sampled: Tensor, drafts: Tensor, row_starts: Tensor, parents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tree, nodes = Tree.of(parents), drafts.shape[1] + 1
    drawn = _by_request(sampled, row_starts, nodes, -1).long()
    made = in_vocabulary(drawn, MAX_VOCAB)
    chosen = (drafts == drawn.gather(1, tree.parents)) & in_vocabulary(drafts, MAX_VOCAB)
    emitted = tree.reached(chosen & tree.first_among_siblings(drafts)) & made
    rows = rows_by_node(row_starts, sampled.shape[0], nodes)
    return packed_left(drawn, emitted), emitted.sum(1, dtype=torch.int32), packed_left(rows, emitted)


def _softmax(logits: Tensor, temperature: Tensor | None, token: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities, and the token's log-probability, which does not underflow."""
    scores = scores_of(clean(logits), temperature)
    weights = weights_of(scores)
    total = row_sums(weights).clamp(min=1)
    log_probability = (pick(scores, token) - total.log()).masked_fill(~in_vocabulary(token, logits.shape[1]), BANNED)
    return weights.div_(total), log_probability


def _draw_residual(
    p: Tensor, q: Tensor, seeds: Tensor, positions: Tensor, marks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A token from the residual, and the residual's sum."""
    residual = (p - q).clamp_(min=0)
    total = row_sums(residual)
    scores = scores_of(torch.where(total > 0, residual, p).log())
    tokens = draw(scores, seeds, positions, RESIDUAL_STREAM)
    return with_marked_draws(tokens, scores, None if marks is None else marks * (total > 0)), total[:, 0]


def _block_weights(log_ratios: Tensor) -> Tensor:
    """[B, S+1]: the weight of the drafts before each row."""
    logs = [torch.zeros_like(log_ratios[:, 0])]
    for log_ratio in log_ratios.unbind(1):
        logs.append(torch.where(logs[-1] > BANNED, (logs[-1] + log_ratio).clamp(max=0), logs[-1]))
    return torch.stack(logs, dim=1).exp()


def _judge_block(in_block: Tensor, weights: Tensor, residuals: Tensor, u: Tensor) -> Tensor:
    """Whether each draft is accepted. Every argument is [B, S], and `weights` includes the draft itself."""
    following = torch.where(pad(in_block[:, 1:], (0, 1)), pad(residuals[:, 1:], (0, 1)), weights)
    passed = in_block & (u * (following + (1 - weights)) < following)
    return ~leading(~passed.flip(1)).flip(1)


@implements
def rejection_sample(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    drafts: Tensor,
    row_starts: Tensor,
    draft_logits: Tensor | None = None,
    draft_columns: Tensor | None = None,
    scaled: bool = False,
    block: bool = False,
    marks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tokens = gumbel_sample(logits, slots, temperature, seeds, positions, scaled, marks=marks)
    if draft_logits is None or draft_logits.numel() == 0:
        return accept_drafts(tokens, drafts, row_starts)
    most = drafts.shape[1]
    request, step, following = owners(row_starts, logits.shape[0])
    draft = pick(rows_of(draft_runs(drafts, logits.shape[1]), request), step[:, None])[:, 0]
    has_draft = (draft >= 0) & (step >= 0) & (step < most) & (following > 0) & (tokens >= 0)
    accepted = has_draft & (tokens == draft)

    row_temperature, random = temperature_of(temperature, slots)
    tested, seeds = has_draft & random[:, 0], rows_of(seeds, slots)
    slot, step = slots.long().clamp(0, draft_logits.shape[0] - 1), step.clamp(0, most - 1)
    uniform = pick(uniforms(seeds, positions, ACCEPT_STREAM, most if block else 1), step[:, None] * block)[:, 0]
    column = draft if draft_columns is None else rows_of(draft_columns, draft)
    parts = [part for part in chunks(logits, logits.shape[1]) if not idle(tested[part])]

    def probabilities(part: slice) -> tuple[Tensor, Tensor, Tensor]:
        """p, q, and the logarithm of p(d) / q(d)."""
        p, log_p = _softmax(logits[part], None if scaled else row_temperature[part], draft[part, None])
        q, log_q = _softmax(draft_logits[slot[part], step[part]], row_temperature[part], column[part, None])
        return p, q, (log_p - log_q).masked_fill(log_p <= _IMPOSSIBLE, BANNED)[:, 0]

    log_ratio, residual, weight = torch.zeros_like(uniform), torch.zeros_like(uniform), torch.ones_like(uniform)
    if block:
        for part in parts:
            log_ratio[part] = probabilities(part)[2]
        in_block = leading(_by_request(tested, row_starts, most, False))
        weights = _block_weights(_by_request(log_ratio, row_starts, most, 0))
        is_judged_together = tested & pick(rows_of(in_block, request), step[:, None])[:, 0]
        weight = torch.where(is_judged_together, pick(rows_of(weights, request), step[:, None])[:, 0], weight)

    replacement = tokens.clone()
    for part in parts:
        p, q, log_ratio[part] = probabilities(part)
        if block or not idle(tested[part] & ~(uniform[part].log() < log_ratio[part])):
            p, q = p * weight[part, None] if block else p, over_target(q, draft_columns, logits.shape[1])
            own_marks = None if marks is None else marks[part]
            replacement[part], residual[part] = _draw_residual(p, q, seeds[part], positions[part], own_marks)
    passed = uniform.log() < log_ratio
    if block:
        u, residuals = (_by_request(each, row_starts, most, 0) for each in (uniform, residual))
        stays = _judge_block(in_block, weights[:, 1:], residuals, u)
        passed = torch.where(is_judged_together, pick(rows_of(stays, request), step[:, None])[:, 0], passed)
    tokens = torch.where(tested, torch.where(passed, draft, replacement), tokens)
    accepted = torch.where(tested, passed, accepted)
    return _runs(_by_request(tokens, row_starts, most + 1, -1), _by_request(accepted, row_starts, most, False))
