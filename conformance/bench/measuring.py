"""One case: check every route, then time them in turn on the same inputs."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from portable_sampling import Ops
from portable_sampling.ops import OPS

from ..harness.op_names import known_ops
from ..harness.outcomes import Failure
from .checking import Examiner
from .clocks import Clock, Timer
from .peers import Peer
from .results import STEP, Measurement, Spread, Timing
from .routes import Route, bare_reads, our_route
from .workload import Workload

_FLOOR = "floor"
_HOST_SAMPLES, _MEMORY_SAMPLES = 50, 3
_WARM_UP_CALLS = 3  # A `Sampler` prepares for a kind of step during its first few.
#: The ops that touch only some logits.
_SPARSE = known_ops(
    ("bitmask", "apply_logit_bias", "apply_min_tokens", "apply_penalties", "apply_bad_words", "apply_forced_tokens")
)


@dataclass(frozen=True)
class Effort:
    """A route is timed at `most` positions, or at `fewest` or more once it has used `seconds`.

    On a CPU those include making its inputs, which can take far longer than the call.
    """

    fewest: int
    most: int
    seconds: float
    #: A peer's route that takes this many times the quickest peer's decides nothing, and is not held to `fewest`.
    outclassed: float = float("inf")


@dataclass(eq=False)
class _Entry:
    who: str
    route: Route
    outcome: Literal["passed", "failed", "raised"] = "passed"
    message: str = ""
    timer: Timer | None = None
    seconds: float = 0
    times: list[float] = field(default_factory=list)
    host: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A route that goes wrong loses its timings, and the others go on."""
        try:
            yield
        except Failure as error:
            self.outcome, self.message = "failed", str(error)
        except Exception as error:
            self.outcome, self.message = "raised", describe(error)

    def timing(self) -> Timing:
        if self.outcome != "passed" or self.timer is None:
            return Timing(who=self.who, route=self.route.name, outcome=self.outcome, message=self.message)
        took, host, memory = (Spread.of(values) if values else None for values in (self.times, self.host, self.memory))
        return Timing(
            who=self.who,
            route=self.route.name,
            outcome="passed",
            clock=self.timer.clock,
            time=took,
            host=host,
            memory=memory,
        )


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def measure(ops: Ops, workload: Workload, peers: Sequence[Peer], clock: Clock | None, effort: Effort) -> Measurement:
    """With no clock, it only checks."""
    case = workload.case
    ours = _Entry(ops.providers["sample" if case.op == STEP else case.op], Route("", lambda: None))
    with ours.guard():
        examiner, ours.route = Examiner(workload), our_route(ops, workload)
        examiner.check_ours(ours.route, ops)
    if clock is None or ours.outcome != "passed":
        return Measurement(case=case, ours=ours.timing())

    rivals = []
    for peer in peers:
        setting_up = _Entry(peer.name, Route("set-up", lambda: None))
        with setting_up.guard():
            rivals += [_Entry(peer.name, route) for route in peer.routes(workload)]
        rivals += [setting_up] if setting_up.message else []
    for rival in _passing(rivals):
        with rival.guard():
            examiner.check_peer(rival.route)
    has_logits = case.op == STEP or "logits" in OPS[case.op].kinds
    reads = [_Entry(_FLOOR, route) for route in bare_reads(workload)] if has_logits else []
    for read in reads:
        read.route.call()

    _time([ours, *rivals, *reads], workload, clock, effort)
    unseen = {peer.name for peer in peers if not peer.allocates_with_torch}
    for entry in _passing([ours, *(rival for rival in rivals if rival.who not in unseen)]):
        with entry.guard():
            _uncaptured(entry, workload, clock, effort)
    return Measurement(
        case=case,
        ours=ours.timing(),
        peers=tuple(rival.timing() for rival in rivals),
        floor=min(filter(None, (read.timing().time for read in reads)), key=lambda took: took.mean, default=None),
        logits_bytes=workload.logits.nbytes if has_logits else None,
        full_pass=case.op not in _SPARSE,
    )


def measure_alone(
    who: str, make_route: Callable[[], Route], workload: Workload, clock: Clock | None, effort: Effort
) -> Timing:
    """Time one route with no peers and no floor. `make_route` raises a `Failure` if the route's result is wrong."""
    entry = _Entry(who, Route("", lambda: None))
    with entry.guard():
        entry.route = make_route()
    if clock is not None:
        _time([entry], workload, clock, effort)
    return entry.timing()


def _passing(entries: Sequence[_Entry]) -> list[_Entry]:
    return [entry for entry in entries if entry.outcome == "passed"]


def _prepare(workload: Workload, route: Route, turn: int) -> None:
    workload.restore(route.writes)
    workload.advance(turn)


def _time(entries: Sequence[_Entry], workload: Workload, clock: Clock, effort: Effort) -> None:
    """Routes take turns, so that a busy or hot machine slows them all alike."""
    for entry in _passing(entries):
        with entry.guard():
            _prepare(workload, entry.route, 0)
            for _ in range(_WARM_UP_CALLS * entry.route.stateful):
                entry.route.call()
            entry.timer = clock.timer(entry.route.call, entry.route.repeatable)
    rivals = [entry for entry in entries[1:] if entry.who != _FLOOR]
    for turn in range(1, effort.most + 1):
        quickest = min((min(rival.times) for rival in _passing(rivals) if rival.times), default=float("inf"))
        for entry in _passing(entries):
            outclassed = entry in rivals and min(entry.times, default=0) > effort.outclassed * quickest
            fewest = 1 if outclassed else effort.fewest
            enough = entry.seconds > effort.seconds or (entry.who == _FLOOR and len(entries[0].times) < turn)
            if entry.timer is not None and (turn <= fewest or not enough):
                with entry.guard():
                    began = time.perf_counter()
                    _prepare(workload, entry.route, turn)
                    entry.times.append(entry.timer.run())
                    on_cpu = entry.timer.clock == "wall"
                    entry.seconds += time.perf_counter() - began if on_cpu else entry.times[-1] / 1e6


def _uncaptured(entry: _Entry, workload: Workload, clock: Clock, effort: Effort) -> None:
    """Host time and memory. A slow route gets fewer samples."""
    affordable = max(int(effort.seconds * 1e6 / 4 / max(entry.times)), 1)
    for values, take, count in (
        (entry.memory, clock.peak_memory, _MEMORY_SAMPLES),
        (entry.host, clock.host_time, _HOST_SAMPLES),
    ):
        for turn in range(1, min(count, affordable) + 1):
            _prepare(workload, entry.route, turn)
            if (value := take(entry.route.call)) is None:
                break
            values.append(value)
