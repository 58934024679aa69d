"""Verifying draft tokens."""

import torch
from torch import Tensor

from . import tensors as t
from .catalog import op
from .draw import draw, gumbel_sample
from .logprobs import log_softmax
from .rows import in_vocabulary, is_greedy, request_rows, run_of
from .stream import ACCEPT_STREAM, RESIDUAL_STREAM, uniform


@op()
def accept_drafts(sampled: t.RowIndex, drafts: t.Drafts, row_starts: t.RowStarts) -> tuple[Tensor, Tensor]:
    """Verify drafts by comparing each one with the token that its row drew.

    Returns the tokens, as int64 [B, S+1] padded with -1, and how many each request has, as int32 [B].

    A request emits its rows' draws in order, up to and including the first draw that differs from its draft. For drafts
    that come without probabilities, this is exact, and it accepts as often as rejection sampling does. A seeded request
    also gets the same output as it would without drafts.
    """
    tokens = torch.full((len(drafts), drafts.shape[1] + 1), -1)
    for request, rows in enumerate(request_rows(row_starts, len(sampled))):
        for step, (row, draft) in enumerate(zip(rows, [*drafts[request].tolist(), -1], strict=False)):
            if not 0 <= (token := int(sampled[row])) < t.MAX_VOCAB:
                break
            tokens[request, step] = token
            if token != draft:
                break
    return tokens, (tokens >= 0).sum(dim=1, dtype=torch.int32)


@op(optional=True)
def accept_tree(
    sampled: t.RowIndex, drafts: t.Drafts, row_starts: t.RowStarts, parents: t.Parents
) -> tuple[Tensor, Tensor, Tensor]:
    """Verify a [tree](#trees-of-drafts) of drafts by comparing them with the tokens that their rows drew.

    Returns the two results of `accept_drafts`, and the row that gave each token, as int64 [B, S+1] padded with -1.

    A request starts at its first row, and emits that row's draw. If a child of that row has a draft equal to the draw,
    the request moves to the first such child's row and repeats. Otherwise it stops.
    """
    tokens, accepted_rows = (torch.full((len(drafts), drafts.shape[1] + 1), -1) for _ in range(2))
    for request, rows in enumerate(request_rows(row_starts, len(sampled))):
        links = list(zip(parents[request].tolist(), drafts[request].tolist(), strict=True))
        node = depth = 0
        while node < len(rows) and 0 <= (token := int(sampled[rows[node]])) < t.MAX_VOCAB:
            tokens[request, depth], accepted_rows[request, depth] = token, rows[node]
            if (node - 1, token) not in links[node:]:
                break
            node, depth = links.index((node - 1, token), node) + 1, depth + 1
    return tokens, (tokens >= 0).sum(dim=1, dtype=torch.int32), accepted_rows


def over_target(q: Tensor, draft_columns: Tensor | None, vocab_size: int) -> Tensor:
    """Rearrange a draft model's probabilities, [..., V'], so that they are indexed by the target model's ids."""
    if draft_columns is None:
        return torch.nn.functional.pad(q, (0, vocab_size - q.shape[-1]))
    drafted = q.index_select(-1, draft_columns.long().clamp(0, q.shape[-1] - 1))
    return drafted.masked_fill(~in_vocabulary(draft_columns, q.shape[-1]), 0)


def verify(p: Tensor, q: Tensor, draft: int, seed: int, position: int) -> tuple[int, bool]:
    """Test one draft against the target's probabilities p and the draft model's q.

    Returns the token, and whether the draft was accepted.
    """
    if uniform(seed, position, ACCEPT_STREAM, torch.tensor(0)) * q[draft] < p[draft]:
        return draft, True
    residual = (p - q).clamp(min=0)
    return draw((residual if residual.any() else p).log(), seed, position, RESIDUAL_STREAM), False


@op()
def rejection_sample(
    logits: t.Logits,
    slots: t.RowIndex,
    temperature: t.SlotFloat,
    seeds: t.Seeds,
    positions: t.RowIndex,
    drafts: t.Drafts,
    row_starts: t.RowStarts,
    draft_logits: t.DraftLogits | None = None,
    draft_columns: t.DraftColumns | None = None,
    scaled: bool = False,
) -> tuple[Tensor, Tensor]:
    """Verify drafts by rejection sampling, against logits to which every stage has been applied.

    Returns the tokens, as int64 [B, S+1] padded with -1, and how many each request has, as int32 [B].

    Request b owns the rows `row_starts[b]:row_starts[b + 1]`. It needs one row for each draft plus one more, and may
    own extra rows. Its drafts end at the first id outside the vocabulary, such as -1. A padding row, or a row in which
    every token is banned, adds no token and ends the request's run. So a request that is not padding has failed if its
    count is 0.

    Without `draft_logits`, and for greedy requests, the result is that of `gumbel_sample` followed by `accept_drafts`.

    `draft_logits` is indexed by slot, and tokens beyond its width have probability 0. Let p be the target's
    probabilities, q be `softmax(draft_logits / temperature)` and u be a uniform random number. Drafts are tested in
    order, and draft d is accepted if `u * q(d) < p(d)`. The first rejected draft is replaced by a draw from `max(p - q,
    0)`, or from p if rounding leaves that empty. If every draft is accepted, the row after the last one draws as usual.

    `scaled` applies to `logits` only, and not to `draft_logits`. Pass every draft that the draft model drew, even a
    banned one, because the output is biased if the decision to drop a draft depends on its token.

    For a draft model with a [reduced vocabulary](speculation.md#a-reduced-vocabulary), `draft_columns` gives each
    target token's column in `draft_logits`. A token whose column is out of range, such as -1, has probability 0.
    `drafts` still holds the target model's ids.
    """
    sampled = gumbel_sample(logits, slots, temperature, seeds, positions, scaled)
    if draft_logits is None:
        return accept_drafts(sampled, drafts, row_starts)
    tokens = torch.full((len(drafts), drafts.shape[1] + 1), -1)
    for request, rows in enumerate(request_rows(row_starts, len(logits))):
        run = run_of(drafts[request], logits.shape[1])[: max(len(rows) - 1, 0)]
        for step, row in enumerate(rows[: len(run) + 1]):
            token, slot = int(sampled[row]), int(slots[row])
            accepted = step < len(run) and token == run[step]
            if token >= 0 and step < len(run) and not is_greedy(row_temperature := float(temperature[slot])):
                p = log_softmax(logits[row], 1.0 if scaled else row_temperature).exp()
                q = log_softmax(draft_logits[slot, step], row_temperature).exp()
                q = over_target(q, draft_columns, len(p))
                token, accepted = verify(p, q, run[step], int(seeds[slot]), int(positions[row]))
            tokens[request, step] = token
            if not accepted:
                break
    return tokens, (tokens >= 0).sum(dim=1, dtype=torch.int32)
