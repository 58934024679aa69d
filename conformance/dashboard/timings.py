"""A backend's timings, by hardware. Nothing here joins figures from two kinds of hardware."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..bench.results import Benchmark, Case, Measurement, Timing
from .collect import Records, moment


@dataclass
class Scenario:
    """Cases that differ only in their batch size."""

    #: The newest run that has it. Curves and ratios come from that one run.
    run: Benchmark
    measurements: dict[int, Measurement]
    #: By batch size: the number of each run that timed it, with our mean and the best peer's.
    trend: dict[int, list[tuple[int, float, float | None]]] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return next(iter(self.measurements.values())).case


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
                peer = m.best_peer()
                scenario.trend.setdefault(m.case.batch, []).append(
                    (len(self.runs), m.ours.time.mean, peer.mean if peer else None)
                )
        self.runs.append(run)

    def speedups(self, op: str, backend: str) -> list[float]:
        found = (m for s in self.scenarios.values() if s.case.op == op for m in s.measurements.values())
        return [speedup for m in found if m.ours.who == backend and (speedup := m.speedup())]

    def headline(self) -> list[Scenario]:
        """`sample` on the newest run's first inputs, or its first op if it did not time `sample`.

        Cases that no peer was timed in are left to the backend's page, unless all are such.
        """
        cases = [m.case for m in self.runs[-1].measurements]
        first = next((case for case in cases if case.op == "sample"), cases[0])
        alike = [s for s in self.scenarios.values() if (s.case.op, s.case.inputs) == (first.op, first.inputs)]
        compared = [replace(s, measurements=_with_peers_or_faults(s.measurements)) for s in alike]
        return [s for s in compared if s.measurements] or alike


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


def label(run: Benchmark) -> str:
    return " ".join(filter(None, (run.commit, f"{moment(run.created):%Y-%m-%d %H:%M} UTC")))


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
