"""Results as text for a terminal."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from ..reports.text import printable, table
from .results import Benchmark, Measurement
from .verdict import NOT_RUN, Verdict, ratio


def figure(value: float | None) -> str:
    """About three digits, and nothing for what was not measured."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _row(result: Benchmark, m: Measurement) -> list[str]:
    ours, peer = m.ours, m.best_peer()
    return [
        m.case.title + ("" if ours.who == result.backend else f" (by {ours.who})"),
        str(m.case.batch),
        figure(ours.mean) or ours.outcome,
        figure(ours.time.p99 if ours.time else None),
        figure(ours.host.mean if ours.host else None),
        figure(ratio(ours.memory.p99 if ours.memory else None, 2**20)),
        figure(m.floor.mean if m.floor else None),
        peer.who if peer else "",
        figure(peer.mean if peer else None),
        figure(m.speedup()),
    ]


def untimed_routes(result: Benchmark) -> list[str]:
    """A line for each of the peers' routes that could not run, or gave a wrong result."""
    routes = (peer for m in result.measurements for peer in m.peers if peer.message)
    counts = Counter(f"{peer.who} ({peer.route}) {peer.outcome}: {peer.message}" for peer in routes)
    return [f"Not timed in {count} case{'s' * (count > 1)}: {message}" for message, count in counts.items()]


def render(result: Benchmark) -> str:
    lines = [f"{result.backend} on {result.hardware}: evidence {result.evidence}"]
    timed = result.evidence == "device"
    if not timed:
        lines.append("Only device evidence has timings, so the results were checked and not timed.")
    header = ["", "batch", "mean us", "p99 us", "host us", "peak MiB", "floor us", "best peer", "its us", "speed-up"]
    for inputs in dict.fromkeys(m.case.inputs for m in result.measurements):
        rows = [_row(result, m) for m in result.measurements if m.case.inputs == inputs]
        shown = table([header, *rows], "<>>>>>><>>") if timed else table([row[:3] for row in rows], "<><")
        lines += ["", inputs, *shown]
    faults = [f"{m.ours.outcome.upper()}: {m.case}: {m.ours.message}" for m in result.measurements if m.ours.message]
    notes = [
        *(f"Not measured: {name}: {reason}" for name, reason in result.missing.items()),
        *untimed_routes(result),
        *faults,
    ]
    return printable("\n".join([*lines, "", *notes] if notes else lines))


def render_verdicts(verdicts: Sequence[Verdict]) -> str:
    lines = []
    for group, members in groupby(verdicts, key=lambda verdict: verdict.group):
        listed = list(members)
        rows = [
            [f"  {v.status}", v.subject, figure(v.value), f"{'>=' if v.at_least else '<='} {v.bound:g}", v.remark]
            for v in listed
            if v.remark != NOT_RUN
        ]
        lines += ["", f"Target: {group}", *(table(rows, "<<><<") if rows else ())]
        if left_out := len(listed) - len(rows):
            lines.append(f"  not measured: {left_out} whose case{'s were' if left_out > 1 else ' was'} not run")
    counts = Counter(verdict.status for verdict in verdicts)
    return "\n".join(
        [*lines, "", f"Targets: {counts['met']} met, {counts['missed']} missed, {counts['not measured']} not measured."]
    )
