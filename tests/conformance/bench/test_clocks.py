"""The device clock, on a fake device that keeps time by arithmetic."""

import contextlib

import pytest
import torch
from bench_helpers import Altered, case, workload

from portable_sampling_conformance.bench.clocks import DeviceClock, HostClock
from portable_sampling_conformance.bench.measuring import Effort, measure

LAUNCH = 7.0  # What an idle device waits for the host, in microseconds.


class Device:
    """Stands in for `torch.cuda`. Work is a function that returns its microseconds."""

    def __init__(self):
        self.now, self.busy, self.capturing, self.mode = 0.0, False, None, 0
        self.held = self.peak = 1000

    def launch(self, work):
        if self.capturing is not None:
            self.capturing.append(work)
        else:
            self.now += work() + (0 if self.busy else LAUNCH)

    def read_back(self):
        assert self.capturing is None, "a wait inside a capture"
        if self.mode == "error":
            raise RuntimeError("called a synchronizing operation")

    def Graph(self):
        device = self

        class Graph(list):
            def replay(self):
                device.launch(lambda: sum(work() for work in self))

        return Graph()

    @contextlib.contextmanager
    def graph(self, graph):
        self.capturing = graph
        yield
        self.capturing = None

    def Event(self, enable_timing):
        device = self

        class Event:
            def record(self):
                self.time = device.now

            def synchronize(self):
                device.synchronize()

            def elapsed_time(self, end):
                assert enable_timing and not device.busy
                return (end.time - self.time) / 1000

        return Event()

    def _sleep(self, cycles):
        self.now, self.busy = self.now + cycles / 2000, True

    def synchronize(self):
        self.busy = False

    def get_sync_debug_mode(self):
        return self.mode

    def set_sync_debug_mode(self, mode):
        self.mode = mode

    def reset_peak_memory_stats(self):
        self.peak = self.held

    def memory_allocated(self):
        return self.held

    def max_memory_allocated(self):
        return self.peak


@pytest.fixture
def device():
    return Device()


@pytest.mark.parametrize(("cost", "repeatable", "calls"), [(4, True, 20), (50, True, 4), (900, True, 1), (4, False, 1)])
def test_a_fake_graphs_replay_gives_the_time_of_one_call(device, cost, repeatable, calls):
    done = []
    timer = DeviceClock(device, device.Graph).timer(lambda: device.launch(lambda: done.append(1) or cost), repeatable)
    done.clear()
    assert (timer.clock, timer.run(), len(done)) == ("graph", pytest.approx(cost), calls)


def test_a_call_that_waits_is_never_captured(device):
    timer = DeviceClock(device, device.Graph).timer(lambda: (device.launch(lambda: 30), device.read_back()), True)
    assert (timer.clock, timer.run(), device.mode) == ("events", pytest.approx(30), 0)


def test_a_fake_device_without_graphs_is_timed_by_events(device):
    timer = DeviceClock(device, None).timer(lambda: device.launch(lambda: 30), True)
    assert (timer.clock, timer.run()) == ("events", pytest.approx(30))


def test_the_mean_and_the_tail_are_over_positions(device):
    """One position in 50 is slow. Repeats within a graph must not average it away."""

    def slow_at_times(real, **arguments):
        device.launch(lambda: 510 if arguments["positions"][0] % 50 == 0 else 10)
        device.peak = device.held + 4096
        return real(**arguments)

    class Clock(DeviceClock):
        def timer(self, call, repeatable):  # The floor's torch calls take the fake device no time.
            return super().timer(lambda: (call(), device.launch(lambda: 1)), repeatable)

    inputs = workload(case(setting="greedy", batch=1))
    ours = measure(
        Altered(sample=slow_at_times).ops(), inputs, (), Clock(device, device.Graph), Effort(200, 200, 1)
    ).ours
    assert (ours.time.samples, ours.time.median, ours.time.mean, ours.time.p99) == (200, 11, 21, 511)
    assert (ours.clock, ours.host.samples, ours.memory.mean) == ("graph", 50, 4096)


def test_peak_memory_on_a_cpu_counts_what_is_held_at_once():
    def call():
        first = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        del first

    assert HostClock().peak_memory(call) == 6000
