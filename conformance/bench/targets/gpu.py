"""The targets on an accelerator."""

from collections.abc import Iterator
from dataclasses import replace

from ..results import STEP, Benchmark, Case, Measurement
from ..settings import LONG_LISTS
from ..verdict import NOT_RUN, VOCAB, Verdict, ratio, scratch, subject
from . import soft_cap, watermarks

BATCHES = (1, 32, 256)
PEERS = ("vllm", "flashinfer")
_POSITIONS = 200

#: Times faster than the faster GPU peer at each of `BATCHES`, by op, setting and source. Any other op needs 1.
SPEEDUPS: dict[tuple[str, str, str], tuple[float, ...]] = {
    ("sample", "greedy", "model"): (1, 1.1, 1.1),
    ("sample", "temperature", "model"): (1, 3.3, 4.8),
    ("sample", "min-p", "model"): (8, 9, 11),
    ("sample", "top-k-top-p", "model"): (5, 5, 5.5),
    ("sample", "mask-penalties", "model"): (5, 6, 10),
    ("sample", "top-p", "model"): (3.5, 4, 7),
    ("sample", "top-p", "normal"): (2, 2, 2.5),
    ("topk_logprobs", "typical", "model"): (3, 3, 3),
    ("rejection_sample", "token-drafts", "model"): (1.5, 2, 2),
    ("rejection_sample", "draft-logits", "model"): (1.5, 2, 2),
}
#: An uncaptured call's host time over vLLM's, by op and setting. Any other step needs 0.5.
_HOST_SHARES = {
    ("sample", "temperature"): 0.8,
    (STEP, "greedy"): 0.8,
    (STEP, "temperature"): 0.8,
    (STEP, "mask-penalties"): 0.4,
}


def is_headline(case: Case) -> bool:
    """Whether it is in the table of speed-ups, or is one of the steps that most requests take."""
    step = case.op == STEP and case.setting in ("greedy", "temperature", "top-k-top-p", "mask-penalties")
    return (step and not case.drafts) or (case.op, case.setting, case.source) in SPEEDUPS


def verdicts(result: Benchmark) -> list[Verdict]:
    found = [m for m in result.measurements if m.case.vocab == VOCAB]
    return [
        *_speed(found, [name for name in PEERS if name in result.missing]),
        *_host_time(found),
        *_long_lists(found),
        *soft_cap.verdicts(found),
        *watermarks.verdicts(found),
        *scratch(found),
        *_start_up(result),
    ]


def _speed(found: list[Measurement], absent: list[str]) -> Iterator[Verdict]:
    group, percentiles = "speed-up over the fastest peer", []
    wanted = {(*key, batch): bound for key, row in SPEEDUPS.items() for batch, bound in zip(BATCHES, row, strict=True)}
    for m in found:
        key = m.case.op, m.case.setting, m.case.source, m.case.batch
        if key in wanted and m.case.dtype != "bfloat16":  # The target is for other logits, and stays unmeasured.
            continue
        if not m.peers and m.ours.time and key not in wanted:  # No peer has the op.
            continue
        bound = wanted.pop(key, 1)
        rivals = {peer.who for peer in m.peers if peer.who in PEERS}
        among = PEERS if rivals else None  # Plain torch stands in where neither has the op.
        peer, ours = m.best_peer(among), m.ours.time
        if broken := [*absent, *sorted(who for who in rivals if m.best_peer([who]) is None)]:
            yield Verdict(group, subject(m.case), bound, True, None, f"{' and '.join(broken)} did not run")
        elif ours is None or peer is None or peer.time is None:
            yield Verdict(group, subject(m.case), bound, True, None, m.ours.message or "no peer ran")
        elif (ours.samples or 0) < _POSITIONS:
            yield Verdict(group, subject(m.case), bound, True, None, f"only {ours.samples} positions")
        else:
            remark = f"{ours.mean:.1f} us; {peer.who} {peer.time.mean:.1f} us"
            remark += "".join(f"; not run: {p.who} ({p.route})" for p in m.peers if p.who in PEERS and not p.time)
            yield Verdict(group, subject(m.case), bound, True, m.speedup(among), remark)
            percentiles.append(
                Verdict(
                    "99th percentile relative to the peer's", subject(m.case), 1, False, ratio(ours.p99, peer.time.p99)
                )
            )
    for (op, setting, source, batch), bound in wanted.items():
        yield Verdict(group, f"{op}: {setting}, {source} logits, bfloat16, batch {batch}", bound, True, None, NOT_RUN)
    yield from percentiles


def _host_time(found: list[Measurement]) -> Iterator[Verdict]:
    for m in found:
        if bound := _HOST_SHARES.get((m.case.op, m.case.setting), 0.5 if m.case.op == STEP else None):
            theirs = min((peer.host.mean for peer in m.peers if peer.who == "vllm" and peer.host), default=None)
            share = ratio(m.ours.host.mean if m.ours.host else None, theirs)
            yield Verdict("host time relative to vLLM's", subject(m.case), bound, False, share)


def _long_lists(found: list[Measurement]) -> Iterator[Verdict]:
    means = {m.case: m.ours.mean for m in found}
    for case, mean in means.items():
        if case.op == "sample" and case.setting in LONG_LISTS:
            without = means.get(replace(case, setting="top-k-top-p"))
            yield Verdict(
                "time with a long list, relative to the time without", subject(case), 1.5, False, ratio(mean, without)
            )


def _start_up(result: Benchmark) -> Iterator[Verdict]:
    if result.warm_up_cold is not None:
        yield Verdict("warm_up, seconds", "cold", 60, False, result.warm_up_cold)
        yield Verdict("warm_up, seconds", "from the cache", 5, False, result.warm_up_cached)
        return
    for name, most, start in (("cold", 45, result.start_up_cold), ("from the cache", 5, result.start_up_cached)):
        yield Verdict("CPU-seconds to a first step", name, most, False, start.cpu_seconds if start else None)
