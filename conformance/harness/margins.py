"""How far rounding may take a backend from the reference, and which tokens the reference then still allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.cuts import OVER_KEPT, surviving
from portable_sampling.ops.draw import draw
from portable_sampling.ops.marks import mark_in
from portable_sampling.ops.rows import BANNED, clean, is_greedy, request_rows, run_of, scores
from portable_sampling.ops.speculation import block_of, draw_residual, judge_block, tests_of
from portable_sampling.ops.stream import DRAW_STREAM, TILE

#: Nats. A float32 score of a few hundred, after a fast exp and log, is good to about a third of this.
SCORE_MARGIN = 1e-4
#: A share of the row's mass. A float32 sum of 2^20 terms, added in blocks, is good to about a tenth of this.
MASS_MARGIN = 1e-5
_MOST_CUTOFFS = 64


@dataclass(frozen=True)
class Row:
    """One row of processed logits with its settings."""

    logits: Tensor
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    #: Under `temperature_last`.
    cut_temperature: float | None = None
    top_p_over: int = OVER_KEPT

    @classmethod
    def of(cls, logits: Tensor, slot: int, tables: Arguments) -> "Row | None":
        """None for padding and for a greedy row: neither has any margin."""
        if not 0 <= slot < len(tables["temperature"]) or is_greedy(float(tables["temperature"][slot])):
            return None
        names = ("temperature", "top_k", "top_p", "min_p", "cut_temperature", "top_p_over")
        return cls(logits, **{name: tables[name][slot].item() for name in names if tables.get(name) is not None})

    def kept(self, slack: int) -> Tensor:
        """The kept set with both boundaries moved outwards (1) or inwards (-1) by their margins."""
        top_p = self.top_p + slack * MASS_MARGIN if self.top_p < 1 else self.top_p
        min_p = self.min_p * math.exp(-slack * SCORE_MARGIN)
        temperature = self.cut_temperature or self.temperature
        return surviving(self.logits, temperature, self.top_k, top_p, min_p, self.top_p_over)

    def may_keep(self, keep: Tensor) -> bool:
        return is_cut_between(self.logits, keep, self.kept(-1), self.kept(1))

    def may_draw(
        self, token: int, seed: int, position: int, stream: int = DRAW_STREAM, mark: Tensor | None = None
    ) -> bool:
        """Whether the reference draws this token for some cutoff within the margins, with its score raised."""
        if not 0 <= token < len(self.logits):
            return False
        values, surely_kept, maybe_kept = clean(self.logits), self.kept(-1), self.kept(1)
        row_scores = scores(self.logits, self.temperature)
        cutoffs = values[maybe_kept & ~surely_kept].unique()[:_MOST_CUTOFFS]
        return any(
            draw(row_scores.masked_fill(~keep, BANNED) + favour, seed, position, stream, mark) == token
            for keep in (surely_kept, *(maybe_kept & (values >= cutoff) for cutoff in cutoffs))
            for favour in _favours(token, len(values))
        )


def is_between(keep: Tensor, surely_kept: Tensor, maybe_kept: Tensor) -> bool:
    return not (surely_kept & ~keep).any() and not (keep & ~maybe_kept).any()


def is_cut_between(logits: Tensor, keep: Tensor, surely_kept: Tensor, maybe_kept: Tensor) -> bool:
    """Whether this set lies between the two, with nothing dropped that equals or beats anything kept."""
    values, dropped = clean(logits), maybe_kept & ~keep
    if not is_between(keep, surely_kept, maybe_kept):
        return False
    return not dropped.any() or bool(values[dropped].max() < values[keep].min())


def _favours(token: int, vocab_size: int) -> Iterator[Tensor]:
    """Changes to the scores, none above the margin, that help a token: against other tiles, and inside its own."""
    ids = torch.arange(vocab_size)
    in_tile = (ids // TILE == token // TILE).double()
    for help in (in_tile, (ids == token).double(), (in_tile + (ids == token)) / 2):
        yield help * SCORE_MARGIN


def may_emit(given: Arguments, request: int, emitted: list[int]) -> bool:
    """Whether `rejection_sample` could give this run, each of its decisions within the margins."""
    logits, draft_logits = given["logits"], given.get("draft_logits")
    rows = request_rows(given["row_starts"], len(logits))[request]
    drafts = run_of(given["drafts"][request], logits.shape[1])[: max(len(rows) - 1, 0)]
    tests = [] if draft_logits is None else tests_of(given, rows, drafts)
    block = block_of(tests) if given.get("block") else []
    weights, _ = judge_block(block)
    (_, surely), (_, maybe) = (
        judge_block([test._replace(p=test.p * (1 + slack * SCORE_MARGIN)) for test in block]) for slack in (-1, 1)
    )
    for step, row in enumerate(rows[: len(drafts) + 1]):
        slot, position = int(given["slots"][row]), int(given["positions"][row])
        if not 0 <= slot < len(given["seeds"]) or clean(logits[row]).max() == BANNED:
            return step == len(emitted)
        if step == len(emitted) or (settings := Row.of(logits[row], slot, given)) is None:
            return False
        token, seed = emitted[step], int(given["seeds"][slot])
        mark = mark_in(given.get("marks"), row)
        target = Row(logits[row], 1.0 if given.get("scaled") else settings.temperature)
        if draft_logits is None or step == len(drafts):
            if not target.may_draw(token, seed, position, mark=mark):
                return False
            goes_on = step < len(drafts) and token == drafts[step]
        else:
            test = tests[step]
            assert test is not None
            _, p, q, u = test
            may_pass = bool(u * q[test.draft] < p[test.draft] * (1 + SCORE_MARGIN))
            may_refuse = bool(u * q[test.draft] >= p[test.draft] * (1 - SCORE_MARGIN))
            if step < len(surely):
                may_pass, may_refuse = any(maybe[step:]), (step == 0 or maybe[step - 1]) and not any(surely[step:])
                p = p * weights[step]
            goes_on = token == test.draft and may_pass
            if not goes_on and not (may_refuse and _may_draw_residual(p, q, token, seed, position, mark)):
                return False
        if not goes_on:
            return step + 1 == len(emitted)
    return not emitted


def _may_draw_residual(p: Tensor, q: Tensor, token: int, seed: int, position: int, mark: Tensor | None) -> bool:
    if not 0 <= token < len(p):
        return False
    for favour in _favours(token, len(p)):
        if draw_residual(p * (1 - SCORE_MARGIN / 2 + favour), q, seed, position, mark) == token:
            return True
    return False
