"""The targets of the `cpu` backend: on one thread, against the quickest peer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from ..results import STEP, Benchmark, Case, Measurement, Source
from ..settings import DEEP_CUTS, ONE_LARGE, RULES, SIDE_OUTPUTS
from ..verdict import BATCH, NOT_RUN, SCALE, VOCAB, Verdict, ratio, scratch, subject
from . import soft_cap, watermarks

BACKEND = "cpu"
DTYPES = ("float32", "bfloat16")
LARGEST_VOCAB = 2**20
_MICROSECONDS_BEHIND = 25
_ALLOWANCE = 1.25  # For noise, in the targets that compare two cases.


class Goal(NamedTuple):
    #: Times faster than the best peer at batch 1, or None for close behind it; and at batch 32.
    alone: float | None
    batched: float
    #: A whole step at batch 32, in reads of the logits.
    reads: float


GOALS: dict[tuple[str, Source], Goal] = {
    ("greedy", "model"): Goal(None, 0.95, 1.4),
    ("temperature", "model"): Goal(4, 5, 2.2),
    ("min-p", "model"): Goal(6, 8, 1.6),
    ("top-k-top-p", "model"): Goal(4, 4, 1.8),
    ("mask-penalties", "model"): Goal(5, 8, 3),
    ("top-p", "model"): Goal(20, 20, 3.5),
    ("top-p", "normal"): Goal(20, 20, 6),
}

#: The most that a step with each of these settings may take, at batch 32 in float32, in reads of the logits.
FEATURE_READS = {
    **dict.fromkeys(RULES, 2.5),
    "typical-p": 6,
    **dict.fromkeys((*DEEP_CUTS, *SIDE_OUTPUTS, "soft-cap-logprobs"), 4),
}

#: A target's value and a remark, from the measurements of its cases.
Reading = tuple[float | None, str]


class _Target(NamedTuple):
    group: str
    bound: float
    at_least: bool
    read: Callable[..., Reading]
    #: The first is its subject, and the last what it is compared with.
    cases: tuple[Case, ...]


def _case(op: str, setting: str, source: Source = "model", dtype: str = "float32", batch: int = BATCH) -> Case:
    return Case(op=op, setting=setting, source=source, vocab=VOCAB, dtype=dtype, batch=batch)


def _against_peer(compare: Callable[[float, float], float], m: Measurement) -> Reading:
    if (peer := m.best_peer()) is None or peer.mean is None or m.ours.mean is None:
        return None, "no peer ran"
    return compare(m.ours.mean, peer.mean), f"{m.ours.mean:,.1f} us; {peer.who} {peer.mean:,.1f} us"


_speedup = partial(_against_peer, lambda ours, theirs: theirs / ours)
_behind = partial(_against_peer, lambda ours, theirs: ours - theirs)


def _median(m: Measurement) -> float:
    assert m.ours.time is not None and m.ours.time.median is not None
    return m.ours.time.median


def _reads(m: Measurement) -> Reading:
    if m.floor is None or m.ours.mean is None:
        return None, "no read was timed"
    return m.ours.mean / m.floor.mean, f"{m.ours.mean:,.1f} us; a read {m.floor.mean:,.1f} us"


def _threaded(two: Measurement, one: Measurement) -> Reading:
    return _median(one) / _median(two), f"{_median(two):,.1f} us; one thread {_median(one):,.1f} us"


def _growth(large: Measurement, small: Measurement) -> Reading:
    """Logits that outgrow the caches make a bare read grow by more than their size, and then that counts."""
    size = large.case.batch * large.case.vocab / (small.case.batch * small.case.vocab)
    read = ratio(*(m.floor.median if m.floor else None for m in (large, small))) or size
    time = _median(large) / _median(small)
    return time / max(size, read), f"time {time:.1f} times, size {size:.1f}, a read {read:.1f}"


def _shared(together: Measurement, alone: Measurement, others: Measurement) -> Reading:
    remark = f"{_median(together):,.1f} us; alone {_median(alone):,.1f} us; the others {_median(others):,.1f} us"
    return _median(together) / (_median(alone) + _median(others)), remark


def _draw_targets() -> Iterator[_Target]:
    rows = list(product(DTYPES, GOALS.items()))
    for (dtype, (key, goal)), batch in product(rows, (1, BATCH)):
        if bound := goal.alone if batch == 1 else goal.batched:
            case = _case("sample", *key, dtype, batch)
            yield _Target("speed-up of sample over the fastest peer", bound, True, _speedup, (case,))
    for dtype, (key, goal) in rows:
        yield _Target("time of a step, in reads of the logits", goal.reads, False, _reads, (_case(STEP, *key, dtype),))
    for setting, reads in FEATURE_READS.items():
        yield _Target("time of a step, in reads of the logits", reads, False, _reads, (_case(STEP, setting),))
    for dtype in DTYPES:
        case = _case(STEP, "top-k-top-p", "model", dtype, 1)
        yield _Target("speed-up of a step over the fastest peer's", 3, True, _speedup, (case,))
    for dtype, rule, batch in product(DTYPES, RULES, (1, BATCH)):
        case = _case(STEP, rule, "model", dtype, batch)
        yield _Target("speed-up of a step with a built-in rule", 2, True, _speedup, (case,))


def _other_targets(found: list[Measurement]) -> Iterator[_Target]:
    others = [m.case for m in found if m.peers and m.case.op not in ("sample", STEP) and m.case.vocab == VOCAB]
    greedy = [_case("sample", "greedy", "model", dtype, 1) for dtype in DTYPES]
    for case in greedy + [case for case in others if case.batch == 1]:
        group = "our time minus the fastest peer's at batch 1, in microseconds"
        yield _Target(group, _MICROSECONDS_BEHIND, False, _behind, (case,))
    for case in others:
        if case.batch == BATCH:
            yield _Target("speed-up of the other ops over the fastest peer", 1, True, _speedup, (case,))


def _scaling_targets() -> Iterator[_Target]:
    top_p = _case("sample", "top-p")
    yield _Target("speed-up from a second thread", 1.5, True, _threaded, (replace(top_p, threads=2), top_p))
    draws = [_case("sample", *key) for key in GOALS]
    for case in draws:
        pair = case.resized(BATCH * SCALE), case
        group = f"time for each row with {SCALE} times the rows, relative to batch {BATCH} (allowing for slower reads)"
        yield _Target(group, _ALLOWANCE, False, _growth, pair)
    for case in draws:
        pair = replace(case, vocab=LARGEST_VOCAB), case
        group = f"time for each logit at 2^20 tokens, relative to {VOCAB:,} tokens (allowing for slower reads)"
        yield _Target(group, _ALLOWANCE, False, _growth, pair)
    for op, (setting, (ordinary, _)) in product(("sample", STEP), ONE_LARGE.items()):
        three = _case(op, setting), _case(op, setting, batch=1), _case(op, ordinary)
        group = "time of a batch with one large request, relative to running the two separately"
        yield _Target(group, _ALLOWANCE, False, _shared, three)


def scaling_cases(ordinary: Case) -> list[Case]:
    """What the targets on threads, growth and large requests compare with this case."""
    return [case for target in _scaling_targets() if target.cases[-1] == ordinary for case in target.cases[:-1]]


def verdicts(result: Benchmark) -> list[Verdict]:
    found = list(result.measurements)
    by_case = {m.case: m for m in found}

    def verdict_on(target: _Target) -> Verdict:
        needed = [by_case[case] for case in target.cases if case in by_case]
        if len(needed) < len(target.cases):
            reading: Reading = None, NOT_RUN
        elif untimed := [m.ours for m in needed if m.ours.time is None]:
            reading = None, untimed[0].message
        else:
            reading = target.read(*needed)
        return Verdict(target.group, subject(target.cases[0]), target.bound, target.at_least, *reading)

    starts = ("cold", 30, result.start_up_cold), ("from the cache", 1.5, result.start_up_cached)
    return [
        *map(verdict_on, (*_draw_targets(), *_other_targets(found), *_scaling_targets())),
        *soft_cap.verdicts(found),
        *watermarks.verdicts(found),
        *scratch(found),
        *(Verdict("seconds to a first step", name, most, False, s.seconds if s else None) for name, most, s in starts),
    ]
