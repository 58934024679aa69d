"""Draws and speculative outputs follow the target distribution, and are independent where they must be.

Each experiment is a statistical case. It is also a hard case: a few of the same draws, compared with the reference's
token by token, which is all that a slow simulator can afford.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED
from portable_sampling.ops.tensors import MAX_ROWS

from ..cases import all_cases
from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.matching import Got
from ..harness.outcomes import Failure, Skip
from ..harness.small_vocab import arguments, drawn
from ..harness.statistics import FULL_BIAS, WEAKEST_BIAS, ExactTest
from ..inputs.exact import logs
from ..reports.report import FALSE_ALARM
from .hard_draws import thin_tail

Outcomes = Mapping[tuple[int, ...], float]

_QUICK_DRAWS = 8192
_CHUNK = 2048  # Requests per call.
_LAYOUTS = {
    "": (0, 1, 2, 3),
    "-spread": (3, 134, 259, 390),
    # Both halves of the draw matter: two tokens share a tile, and the others have their own.
    "mixed": (3, 100, 257, 130),
}


@dataclass(frozen=True)
class Lab:
    """Runs one experiment's calls. Inside it, tokens are the indices of the target's probabilities."""

    context: CaseContext
    ids: Tensor
    call: Callable[..., Got]
    #: The vocabulary for rows that need so many tokens.
    vocab: Callable[[int], int] = int

    def rows(self, probabilities: list[float], count: int, times: float = 1.0) -> Tensor:
        row = torch.full((self.vocab(int(self.ids[: len(probabilities)].max()) + 1),), BANNED)
        row[self.ids[: len(probabilities)]] = torch.tensor(logs(probabilities)) * times
        return row.expand(count, -1)

    def run(self, op: str, **values: Any) -> Got:
        return self.call(op, **arguments(self.context, op, values))

    def indices(self, tokens: Tensor) -> Tensor:
        """-1 stays, and an id that is not the experiment's becomes 1000 more than itself."""
        matches = tokens[..., None] == self.ids
        return torch.where(matches.any(-1), matches.int().argmax(-1), torch.where(tokens == -1, -1, tokens + 1000))


#: Given a lab, the number of the first draw and how many to make: the outcome of each, as a row of indices.
Experiment = Callable[[Lab, int, int], Tensor]


def requests_from(first: int, count: int, rows_each: int = 1) -> Arguments:
    """Seeds and positions both count up, as they do in an engine. No two rows share both."""
    number = first + torch.arange(count)
    positions = (number % 16 * rows_each)[:, None] + torch.arange(rows_each)
    return {"seeds": number // 16, "slots": torch.arange(count).repeat_interleave(rows_each)} | {
        "positions": positions.flatten()
    }


def _draws(
    target: list[float], temperature: float, settings: dict[str, float], lab: Lab, first: int, count: int
) -> Tensor:
    tables = {name: [value] * count for name, value in {"temperature": temperature, **settings}.items()}
    got = lab.run(lab.context.op, logits=lab.rows(target, count, temperature), **requests_from(first, count), **tables)
    return lab.indices(drawn(got))[:, None]


def _pairs(target: list[float], change: str, step: int, lab: Lab, first: int, count: int) -> Tensor:
    """Two draws that differ in one thing only."""
    number = 2 * (first + torch.arange(count))
    base = {"logits": lab.rows(target, count), "seeds": number, "positions": torch.full((count,), 7)}
    if change == "positions":
        base |= {"seeds": torch.full((count,), 7), "positions": number}
    other = base | {change: True if change == "drafting" else torch.as_tensor(base[change]) + step}
    return torch.stack([lab.indices(drawn(lab.run(lab.context.op, **values))) for values in (base, other)], dim=1)


@dataclass(frozen=True)
class Speculation:
    """The target and the drafter are the same at every step."""

    target: list[float]
    #: What drafts are drawn from, or the one token that is always drafted.
    drafter: list[float] | int
    steps: int = 1
    #: The drafter uses `gumbel_sample` and the request's own seed.
    same_seed: bool = False
    with_logits: bool = True
    temperature: float = 1.0
    cuts: dict[str, float] = field(default_factory=dict)
    #: The outcome is the whole run, and not its first token.
    whole_run: bool = False

    def __call__(self, lab: Lab, first: int, count: int) -> Tensor:
        values = requests_from(first, count, self.steps + 1) | {"temperature": torch.full((count,), self.temperature)}
        logits = lab.rows(self.target, len(values["slots"]), self.temperature)
        if self.cuts:
            cuts = {name: [value] for name, value in self.cuts.items()}
            logits = lab.run("apply_min_p", logits=logits[:1].clone(), **cuts).arguments["logits"].expand_as(logits)
        if isinstance(self.drafter, int):
            drafts = torch.full((count, self.steps), int(lab.ids[self.drafter]) if self.drafter >= 0 else -1)
            drafter = lab.rows([1 / len(self.target)] * len(self.target), count)
        else:
            drafter = lab.rows(self.drafter, count, self.temperature)
            drafts = self._drafts(self.drafter, lab, drafter, values)
        got = lab.run(
            "rejection_sample",
            **values,
            logits=logits,
            drafts=drafts,
            row_starts=torch.arange(count + 1) * (self.steps + 1),
            draft_logits=drafter[:, None].expand(-1, self.steps, -1) if self.with_logits else None,
        )
        return lab.indices(got.result[0] if self.whole_run else got.result[0][:, :1])

    def _drafts(self, drafter: list[float], lab: Lab, logits: Tensor, values: Arguments) -> Tensor:
        if self.same_seed:
            values = values | {"slots": torch.arange(len(logits)), "positions": values["positions"][::2]}
            return drawn(lab.run("gumbel_sample", **values, logits=logits, drafting=True))[:, None]
        edges = (torch.tensor(drafter, dtype=torch.float64).cumsum(0)[:-1] * 2**32).long()
        return lab.ids[
            torch.bucketize(lab.context.random.integers(0, 2**32, len(logits), self.steps), edges, right=True)
        ]


def _reduced(target: list[float], lab: Lab, first: int, count: int) -> Tensor:
    """The drafter has two columns, for the target's last two tokens, and likes them equally."""
    values = requests_from(first, count, 2) | {"logits": lab.rows(target, 2 * count)}
    columns = torch.full(values["logits"].shape[1:], -1, dtype=torch.int32)
    columns[lab.ids[2:]] = torch.arange(2, dtype=torch.int32)
    values |= {"drafts": lab.context.random.choice(lab.ids[2:], count, 1), "row_starts": 2 * torch.arange(count + 1)}
    got = lab.run("rejection_sample", **values, draft_logits=torch.zeros(count, 1, 2), draft_columns=columns)
    return lab.indices(got.result[0][:, :1])


def _tree(root: list[float], children: list[list[float]], lab: Lab, first: int, count: int) -> Tensor:
    """Tokens 0 and 1 are both drafted under the root, and each has a target of its own after it."""
    values = requests_from(first, count, 3)
    values["positions"][2::3] -= 1
    logits = torch.cat([lab.rows(target, 1) for target in (root, *children)]).repeat(count, 1)
    sampled = drawn(lab.run("gumbel_sample", **values, logits=logits))
    tree = {"drafts": lab.ids[:2].repeat(count, 1), "parents": torch.full((count, 2), -1)}
    got = lab.run("accept_tree", sampled=sampled, row_starts=3 * torch.arange(count + 1), **tree)
    return lab.indices(got.result[0][:, :2])


def _single(probabilities: list[float]) -> Outcomes:
    return {(token,): p / sum(probabilities) for token, p in enumerate(probabilities) if p}


def _independent(target: list[float]) -> Outcomes:
    return {(a, b): target[a] * target[b] for a, b in product(range(len(target)), repeat=2)}


def _runs(target: list[float], accepted: list[float], steps: int) -> Outcomes:
    """Whole runs, given each token's chance to be drafted and accepted at a step. The steps are independent."""
    if not steps:
        return _single(target)
    outcomes = {(t, *[-1] * steps): p - a for t, (p, a) in enumerate(zip(target, accepted, strict=True)) if p > a}
    later = _runs(target, accepted, steps - 1).items()
    return outcomes | {(t, *rest): a * p for t, a in enumerate(accepted) if a for rest, p in later}


def _test(context: CaseContext, outcomes: Outcomes, draws: int | None = None) -> ExactTest:
    """The run's false alarms are shared equally among all the statistical cases that there are."""
    false_alarm = FALSE_ALARM / sum(each.kind == "statistics" for each in all_cases().values())
    settings, probabilities = context.settings, tuple(outcomes.values())
    if context.is_slow and not (settings.full_power or settings.draws):
        raise Skip(
            f"{context.too_slow('the draws of a useful test')}; hard cases compare such draws with the reference's"
        )
    draws = draws or settings.draws or (_QUICK_DRAWS if settings.quick else None)
    test = (
        ExactTest(probabilities, draws, false_alarm)
        if draws
        else ExactTest.catching(FULL_BIAS, probabilities, false_alarm)
    )
    if test.detectable_bias > WEAKEST_BIAS:
        raise Skip(f"{test.draws} draws would only catch a bias of {test.detectable_bias:.2f}")
    context.findings |= {"draws": test.draws, "detectable_bias": test.detectable_bias}
    return test


def _refuse_impossible(counts: Counter[tuple[int, ...]], outcomes: Outcomes) -> None:
    for outcome in counts.keys() - outcomes.keys():
        shown = [f"id {token - 1000}" if token > len(_LAYOUTS["mixed"]) else token for token in outcome]
        problem = f"the outcome {shown} has probability 0, but came {counts[outcome]} times in {counts.total()}"
        raise Failure(problem).about("result", 0)  # The requests differ only in their seeds and drafts.


def _assert_matches(test: ExactTest, counts: Counter[tuple[int, ...]], outcomes: Outcomes, claim: str) -> None:
    _refuse_impossible(counts, outcomes)
    if (worst := test.rejected([counts[outcome] for outcome in outcomes])) is not None:
        chosen = [list(outcomes)[at] for at in worst]
        share, wanted = sum(counts[each] for each in chosen) / test.draws, sum(outcomes[each] for each in chosen)
        names = " or ".join(str(list(each)) for each in chosen)
        problem = f"{claim}: {names} came in {share:.5f} of {test.draws} draws, but has probability {wanted:.5f}"
        raise Failure(problem).about("result", 0)


def _statistical(experiment: Experiment, outcomes: Outcomes, claim: str, context: CaseContext) -> None:
    test, lab = _test(context, outcomes), Lab(context, torch.tensor(_LAYOUTS["mixed"]), context.call)
    counts: Counter[tuple[int, ...]] = Counter()
    for first in range(0, test.draws, _CHUNK):
        counts.update(map(tuple, experiment(lab, first, min(_CHUNK, test.draws - first)).tolist()))
    _assert_matches(test, counts, outcomes, claim)


def _token_by_token(experiment: Experiment, outcomes: Outcomes, layout: str, context: CaseContext) -> None:
    lab = Lab(context, torch.tensor(_LAYOUTS[layout]), context.check, context.vocab)
    first = int(context.random.integers(0, 2**20))
    _refuse_impossible(Counter(map(tuple, experiment(lab, first, context.scaled(48, 2)).tolist())), outcomes)


_BIASED, _DEPENDENT = "the output does not follow the target", "the draws are biased or not independent"


def add_experiment(op: str, name: str, experiment: Experiment, outcomes: Outcomes, quick: bool = False) -> None:
    claim = _BIASED if len(next(iter(outcomes))) == 1 else _DEPENDENT
    case(op, "statistics", name, quick=quick)(partial(_statistical, experiment, outcomes, claim))
    for layout in ("", "-spread"):
        case(op, "hard", name + layout)(partial(_token_by_token, experiment, outcomes, layout))


_FOUR, _THREE = [0.4, 0.3, 0.2, 0.1], [0.25, 0.3, 0.45]
add_experiment("gumbel_sample", "follows-the-target", partial(_draws, _FOUR, 0.7, {}), _single(_FOUR), quick=True)
add_experiment(
    "sample", "follows-the-cut-target", partial(_draws, _FOUR, 1.3, {"top_p": 0.8}), _single(_FOUR[:3]), quick=True
)
for _op, _name, _change, _step in (
    ("gumbel_sample", "independent-across-seeds", "seeds", 1),
    ("gumbel_sample", "independent-across-high-seed-bits", "seeds", 2**32),
    ("sample", "independent-across-positions", "positions", 1),
    ("gumbel_sample", "independent-of-the-drafter", "drafting", 0),
):
    add_experiment(_op, _name, partial(_pairs, _THREE, _change, _step), _independent(_THREE))

for _name, _experiment, _outcomes in (
    ("padded-draft", Speculation([0.1, 0.1, 0.8], -1, whole_run=True), _runs([0.1, 0.1, 0.8], [0, 0, 0], 1)),
    ("shared-noise", Speculation([0.05, 0.75, 0.2], [0.5, 0.49, 0.01], same_seed=True), _single([0.05, 0.75, 0.2])),
    ("banned-draft", Speculation([0, 0.75, 0.25], [0.5, 0.3, 0.2], temperature=0.7), _single([0, 0.75, 0.25])),
    ("token-only-drafts", Speculation([0.25, 0.5, 0.25], 0, with_logits=False), _single([0.25, 0.5, 0.25])),
    (
        "cuts-under-speculation",
        Speculation([0.7, 0.25, 0.05], 2, with_logits=False, cuts={"min_p": 0.1}, whole_run=True),
        _runs([0.7 / 0.95, 0.25 / 0.95, 0], [0, 0, 0], 1),
    ),
    (
        "independent-across-draft-steps",
        Speculation([0.7, 0.3], [0.3, 0.7], steps=2, whole_run=True),
        _runs([0.7, 0.3], [0.3, 0.3], 2),
    ),
):
    add_experiment("rejection_sample", _name, _experiment, _outcomes, quick=_name == "shared-noise")

_MOSTLY_UNDRAFTED, _AFTER = [0.4, 0.4, 0.1, 0.1], [[0.7, 0.3, 0], [0.2, 0.8, 0]]
add_experiment(
    "rejection_sample", "reduced-draft-vocabulary", partial(_reduced, _MOSTLY_UNDRAFTED), _single(_MOSTLY_UNDRAFTED)
)
add_experiment(
    "accept_tree",
    "follows-the-target",
    partial(_tree, _THREE, _AFTER),
    {(2, -1): _THREE[2]} | {(a, b): _THREE[a] * _AFTER[a][b] for a, b in product(range(2), repeat=2)},
)


@case("gumbel_sample", "statistics", "thin-tail")
def _(context: CaseContext) -> None:
    """The tail must win about 33 times in 100,000 draws."""
    if context.device.type == "cpu":
        raise Skip(
            "100,000 draws from 262,145 tokens are too many for a CPU; a hard case runs those that the tail wins"
        )
    odds = 262_144 * float(torch.tensor(-20.5, dtype=torch.float64).exp())
    outcomes: Outcomes = {(0,): 1 / (1 + odds), (1,): odds / (1 + odds)}
    test, rows = _test(context, outcomes, draws=100_000), MAX_ROWS // 64
    counts: Counter[tuple[int, ...]] = Counter()
    for first in range(0, test.draws, rows):
        count = min(rows, test.draws - first)
        given = arguments(context, context.op, {"logits": thin_tail(count), **requests_from(first, count)})
        counts.update((min(token, 1),) for token in context.call(context.op, **given).result.tolist())
    _assert_matches(test, counts, outcomes, "the tail, [1], does not get its share")
