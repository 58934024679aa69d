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
    """Verify token-only drafts against each row's own draw. Returns what `rejection_sample` does.

    A request emits its rows' draws up to and including the first that differs from the draft. This is exact, accepts as
    often as the textbook rule, and leaves a seeded request's output as it is without drafts.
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
    """`accept_drafts` for a [tree](#trees-of-drafts). Also returns each token's row, int64 [B, S+1] padded with -1.

    A request emits its first row's draw, and moves to the row of the first child whose draft equals that draw, for as
    long as there is one.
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
    """A drafter's probabilities, [..., V'], by the target's ids."""
    if draft_columns is None:
        return torch.nn.functional.pad(q, (0, vocab_size - q.shape[-1]))
    drafted = q.index_select(-1, draft_columns.long().clamp(0, q.shape[-1] - 1))
    return drafted.masked_fill(~in_vocabulary(draft_columns, q.shape[-1]), 0)


def verify(p: Tensor, q: Tensor, draft: int, seed: int, position: int) -> tuple[int, bool]:
    """The token for one draft, given target and draft probabilities, and whether the draft was accepted."""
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
    scaled: bool = False,
    draft_columns: t.DraftColumns | None = None,
) -> tuple[Tensor, Tensor]:
    """Verify drafts against processed logits. Returns tokens, int64 [B, S+1] padded with -1, and counts, int32 [B].

    Request b owns rows `row_starts[b]:row_starts[b + 1]`: one per draft plus one, and perhaps spare ones. The first id
    outside the vocabulary, such as -1, ends its drafts. A padding row or one with nothing left ends its run and adds no
    token, so a live request with a count of 0 has failed.

    Without `draft_logits`, and for greedy requests, this is `gumbel_sample` and then `accept_drafts`.

    `draft_logits` is indexed by slot, and tokens past its width have probability 0. With p the target and q
    `softmax(draft_logits / temperature)`, draft d is accepted while `u * q(d) < p(d)`. The first refusal draws from
    `max(p - q, 0)`, or from p if rounding leaves that empty. The row after the last draft draws as usual. `scaled`
    is about `logits` only. Submit every draft, even a banned one: withholding drafts by value biases the output.

    For a drafter with a [reduced vocabulary](speculation.md#a-reduced-vocabulary), `draft_columns` has each token's
    column of `draft_logits`; one outside them, such as -1, has probability 0. `drafts` still holds the target's ids.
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
