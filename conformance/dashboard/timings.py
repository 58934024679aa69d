"""A backend's timings, by hardware. Nothing here joins figures from two kinds of hardware."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any
from urllib.parse import urlencode

from ..bench.results import STEP, Benchmark, Case, Measurement, Timing
from ..offline.costs.results import Costs
from .collect import Records, moment

#: What the front page shows. The step is what an engine calls.
HEADLINE_OPS = (STEP, "sample")


@dataclass
class Scenario:
    """Cases that differ only in their batch size."""

    #: The newest run that has it. Curves and ratios come from that one run.
    run: Benchmark
    measurements: dict[int, Measurement]
    #: By batch size: the number of each run that timed it, our mean, and each peer's best mean.
    trend: dict[int, list[tuple[int, float, dict[str, float | None]]]] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return next(iter(self.measurements.values())).case

    @property
    def faults(self) -> int:
        return sum(m.ours.outcome != "passed" for m in self.measurements.values())

    @property
    def loses(self) -> bool:
        return any((m.speedup() or 1) < 1 for m in self.measurements.values())


@dataclass(frozen=True)
class Ratios:
    """One op's speeds against the best peer, all from one run."""

    run: Benchmark
    values: list[float]
    #: Where we do worst.
    worst: Case

    @property
    def slower(self) -> int:
        return sum(value < 1 for value in self.values)


def ratios(scenarios: list[Scenario], backend: str) -> Ratios | None:
    """From the newest run that has any. An op that another backend served has none."""
    for run, own in by_run(scenarios):
        ours = (m for scenario in own for m in scenario.measurements.values() if m.ours.who == backend)
        if found := {m.case: speedup for m in ours if (speedup := m.speedup())}:
            return Ratios(run, list(found.values()), min(found, key=found.__getitem__))
    return None


def by_run(scenarios: Iterable[Scenario]) -> list[tuple[Benchmark, list[Scenario]]]:
    """Newest first. A page shows each group under its own commit."""
    groups: dict[int, list[Scenario]] = {}
    for scenario in scenarios:
        groups.setdefault(id(scenario.run), []).append(scenario)
    return sorted(((own[0].run, own) for own in groups.values()), key=lambda g: moment(g[0].created), reverse=True)


def by_op(scenarios: Iterable[Scenario]) -> dict[str, list[Scenario]]:
    """Within an op, those on the same inputs stay together."""
    groups: dict[str, dict[str, list[Scenario]]] = {}
    for scenario in scenarios:
        groups.setdefault(scenario.case.op, {}).setdefault(scenario.case.inputs, []).append(scenario)
    return {op: [scenario for alike in own.values() for scenario in alike] for op, own in groups.items()}


def peers_of(run: Benchmark) -> set[str]:
    return {peer.who for m in run.measurements for peer in m.peers if peer.time}


def peers_by_hardware(machines: Iterable["Machine"]) -> dict[str, set[str]]:
    """The peers that any backend's run was timed beside. A run that lacks one may look better than it is."""
    found: dict[str, set[str]] = {}
    for machine in machines:
        found.setdefault(machine.hardware, set()).update(*map(peers_of, machine.runs))
    return found


def batches(scenarios: Iterable[Scenario]) -> list[int]:
    return sorted({batch for scenario in scenarios for batch in scenario.measurements})


@dataclass
class Machine:
    hardware: str
    runs: list[Benchmark] = field(default_factory=list)
    scenarios: dict[Case, Scenario] = field(default_factory=dict)

    def add(self, run: Benchmark) -> None:
        for m in run.measurements:
            scenario = self.scenarios.setdefault(m.case.resized(1), Scenario(run, {}))
            if scenario.run is not run:
                scenario.run, scenario.measurements = run, {}
            scenario.measurements[m.case.batch] = m
            if m.ours.time:
                peers = {peer.who: best.mean for peer in m.peers if (best := m.best_peer([peer.who]))}
                scenario.trend.setdefault(m.case.batch, []).append((len(self.runs), m.ours.time.mean, peers))
        self.runs.append(run)

    def ratios(self, op: str, backend: str) -> Ratios | None:
        return ratios([scenario for scenario in self.scenarios.values() if scenario.case.op == op], backend)

    def headlines(self) -> list[list[Scenario]]:
        """The front page's tables, each of one op and one kind of inputs.

        They cover `HEADLINE_OPS`, or else the newest run's first op. Each op has its first inputs, and every scenario
        on other inputs that loses to a peer. Cases without a peer are left out, unless the op has no others.
        """
        ops, tables = by_op(self.scenarios.values()), []
        newest = [m.case for run in reversed(self.runs) for m in run.measurements]
        for op in [op for op in HEADLINE_OPS if op in ops] or [newest[0].op]:
            first = next(case.inputs for case in newest if case.op == op)
            alike = [s for s in ops[op] if s.case.inputs == first]
            compared = [replace(s, measurements=_with_peers_or_faults(s.measurements)) for s in alike]
            tables.append([s for s in compared if s.measurements] or alike)
            losses = [s for s in ops[op] if s.case.inputs != first and s.loses]
            tables += [list(group) for _, group in groupby(losses, key=lambda s: s.case.inputs)]
        return tables


def _with_peers_or_faults(measurements: dict[int, Measurement]) -> dict[int, Measurement]:
    return {batch: m for batch, m in measurements.items() if m.peers or m.ours.message}


def machines(records: Records) -> list[Machine]:
    """The one with the newest run comes first."""
    found: dict[str, Machine] = {}
    for run in records.benchmarks:
        if run.evidence == "device" and run.measurements:
            found[run.hardware] = found.pop(run.hardware, Machine(run.hardware))
            found[run.hardware].add(run)
    return list(reversed(found.values()))


def label(run: Benchmark | Costs) -> str:
    return " ".join(filter(None, (run.commit, f"{moment(run.created):%Y-%m-%d %H:%M} UTC")))


def chart_address(run: Benchmark, case: Case) -> str:
    """The menus' choices that show a case, as `charts.js` reads them."""
    choices = {"hardware": run.hardware, "title": case.title, "inputs": case.inputs, "batch": case.batch}
    return "#" + urlencode(choices, errors="replace")


def chart_data(machine: Machine) -> dict[str, Any]:
    """What `charts.js` draws. A figure that was not measured is null."""
    return {
        "hardware": machine.hardware,
        "runs": [{"tick": (run.commit or run.created)[:10], "label": label(run)} for run in machine.runs],
        "scenarios": [
            {
                "title": scenario.case.title,
                "inputs": scenario.case.inputs,
                "run": label(scenario.run),
                "older": scenario.run is not machine.runs[-1],
                "points": [_point(scenario, m) for _, m in sorted(scenario.measurements.items())],
                "trend": scenario.trend,
            }
            for scenario in machine.scenarios.values()
        ],
    }


def _point(scenario: Scenario, m: Measurement) -> dict[str, Any]:
    def share(microseconds: float | None) -> float | None:
        if not (microseconds and m.logits_bytes and m.full_pass and scenario.run.bandwidth):
            return None
        return round(100 * m.logits_bytes / (microseconds * 1e-6) / scenario.run.bandwidth, 3)

    def figures(timing: Timing) -> dict[str, Any]:
        return {
            "who": timing.who,
            "route": timing.route,
            "problem": f"{timing.outcome}: {timing.message}" if timing.outcome != "passed" else None,
            "mean": timing.mean,
            "p99": timing.time.p99 if timing.time else None,
            "host": timing.host.mean if timing.host else None,
            "memory": timing.memory.p99 if timing.memory else None,
            "share": share(timing.mean),
        }

    peers = {peer.who: m.best_peer([peer.who]) or peer for peer in m.peers}
    floor = m.floor.mean if m.floor else None
    return {
        "batch": m.case.batch,
        "ours": figures(m.ours),
        "peers": [figures(peer) for peer in peers.values()],
        "floor": {"mean": floor, "share": share(floor)},
    }
