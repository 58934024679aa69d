"""Verifying draft tokens."""

from collections.abc import Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .draw import draw, gumbel_sample
from .logprobs import log_softmax
from .marks import mark_in
from .rows import BANNED, clean, example_ids, in_vocabulary, is_greedy, request_rows, run_of
from .stream import ACCEPT_STREAM, RESIDUAL_STREAM, uniform


@op()
def accept_drafts(sampled: t.RowIndex, drafts: t.Drafts, row_starts: t.RowStarts) -> tuple[Tensor, Tensor]:
    """Verify drafts by comparing each one with the token that its row drew.

    Returns the tokens, as int64 [B, S+1] padded with -1, and how many each request has, as int32 [B].

    A request emits its rows' draws in order, up to and including the first draw that differs from its draft. For drafts
    that come without probabilities, this is exact, and it accepts as often as rejection sampling does. A seeded request
    also gets the same output as it would without drafts.

    A draw outside the range 0 to 2^20 - 1, such as -1, is not emitted and ends the run.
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


def _tree_example(vocab_size: int) -> Arguments:
    """The first request accepts the first of two equal siblings, after a wrong and a dead one, and then its child."""
    drafts = example_ids(vocab_size, [[9, 9, 3, 3, 5], [2, 6, 6, 6, 6]]).long()
    return {
        "sampled": example_ids(vocab_size, [3, 1, 1, 5, 7, 8, 2, 4]).long(),
        "drafts": drafts.index_fill(1, torch.tensor([1]), -1),
        "parents": torch.tensor([[-1, -1, -1, -1, 2]] * 2),
        "row_starts": torch.tensor([0, 6, 8]),
    }


@op(optional=True, example=_tree_example)
def accept_tree(
    sampled: t.RowIndex, drafts: t.Drafts, row_starts: t.RowStarts, parents: t.Parents
) -> tuple[Tensor, Tensor, Tensor]:
    """Verify a [tree](#trees-of-drafts) of drafts by comparing them with the tokens that their rows drew.

    Returns the two results of `accept_drafts`, and the row that gave each token, as int64 [B, S+1] padded with -1.

    A request starts at its first row, and emits that row's draw. If a child of that row has a draft equal to the draw,
    the request moves to the first such child's row and repeats. Otherwise it stops. It also stops before a draw
    outside the range 0 to 2^20 - 1, and before a row that it does not own.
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


def draw_residual(p: Tensor, q: Tensor, seed: int, position: int, mark: Tensor | None = None) -> int:
    """Draw the token that replaces a rejected draft."""
    residual = (p - q).clamp(min=0)
    if not residual.any():
        return draw(p.log(), seed, position, RESIDUAL_STREAM)
    return draw(residual.log(), seed, position, RESIDUAL_STREAM, mark)


class Tested(NamedTuple):
    """A draft, the target's and the draft model's probabilities in its row, and the random number that tests it."""

    draft: int
    p: Tensor
    q: Tensor
    u: float


def judge_block(tests: Sequence[Tested]) -> tuple[list[float], list[bool]]:
    """Block verification. Returns the weight of the drafts before each one, and whether each prefix passes its test."""
    weights = [1.0]
    for draft, p, q, _ in tests:
        product = weights[-1] * p[draft]
        weights.append(min(float(product / q[draft]), 1.0) if product > 0 else 0.0)
    passed = []
    for test, weight, following in zip_longest(tests, weights[1:], tests[1:]):
        residual = weight if following is None else float((weight * following.p - following.q).clamp(min=0).sum())
        passed.append(test.u * (residual + 1 - weight) < residual)
    return weights, passed


def tests_of(given: Arguments, rows: range, run: list[int]) -> list[Tested | None]:
    """For each of one request's drafts, its test. It has none if its row is greedy, is padding or has no token left."""
    tests: list[Tested | None] = []
    for step, (row, draft) in enumerate(zip(rows, run, strict=False)):
        slot, logits = int(given["slots"][row]), given["logits"][row]
        is_live = 0 <= slot < len(given["temperature"]) and clean(logits).max() > BANNED
        if not is_live or is_greedy(temperature := float(given["temperature"][slot])):
            tests.append(None)
            continue
        p = log_softmax(logits, 1.0 if given.get("scaled") else temperature).exp()
        q = over_target(
            log_softmax(given["draft_logits"][slot, step], temperature).exp(), given.get("draft_columns"), len(p)
        )
        index = torch.tensor(step if given.get("block") else 0)
        u = uniform(int(given["seeds"][slot]), int(given["positions"][row]), ACCEPT_STREAM, index)
        tests.append(Tested(draft, p, q, float(u)))
    return tests


def block_of(tests: Sequence[Tested | None]) -> list[Tested]:
    """The drafts that block verification judges together: those before the first that has no test."""
    return [test for test in takewhile(bool, tests) if test is not None]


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
    block: bool = False,
    marks: t.Marks | None = None,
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

    `block=True` selects [block verification](speculation.md#block-verification). It judges together the drafts before
    the first row that is greedy, is padding or has no token left. The weight w starts at 1, and each draft d changes it
    to `min(w * p(d) / q(d), 1)`. Let r be the sum of `max(w * p - q, 0)` over the row after draft i, or w itself for
    the last draft. Draft i passes if `u * (r + 1 - w) < r`, where u is number i of the row's accepting stream. Every
    draft up to the last one that passes is accepted. The next one is replaced by a draw from `max(w * p - q, 0)`. The
    drafts of each call must be drawn with new noise, even at positions that an earlier call drafted for.

    With `marks`, a marked row takes [a watermark's noise](#the-noise-of-a-watermark) for its usual draw, and for a draw
    from a residual that is not empty. The tests still take u from the seed.
    """
    given = dict(locals())
    sampled = gumbel_sample(logits, slots, temperature, seeds, positions, scaled, marks=marks)
    if draft_logits is None:
        return accept_drafts(sampled, drafts, row_starts)
    tokens = torch.full((len(drafts), drafts.shape[1] + 1), -1)
    for request, rows in enumerate(request_rows(row_starts, len(logits))):
        run = run_of(drafts[request], logits.shape[1])[: max(len(rows) - 1, 0)]
        tests = tests_of(given, rows, run)
        weights, passed = judge_block(block_of(tests) if block else [])
        for step, (row, test) in enumerate(zip(rows, [*tests, None], strict=False)):
            token = int(sampled[row])
            accepted = step < len(run) and token == run[step]
            if test is not None:
                draft, p, q, u = test
                in_block = step < len(passed)
                accepted = any(passed[step:]) if in_block else bool(u * q[draft] < p[draft])
                seed, position, weight = int(seeds[slots[row]]), int(positions[row]), weights[step] if in_block else 1
                token = draft if accepted else draw_residual(weight * p, q, seed, position, mark_in(marks, row))
            tokens[request, step] = token
            if not accepted:
                break
    return tokens, (tokens >= 0).sum(dim=1, dtype=torch.int32)
