"""Small cases, altered backends and made-up results, for the benchmark's and the dashboard's tests."""

import dataclasses
import functools

import torch

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import PIPELINE, processed
from portable_sampling_backends.eager import Eager
from portable_sampling_conformance.bench import suites
from portable_sampling_conformance.bench.logits import Pool
from portable_sampling_conformance.bench.measuring import Effort
from portable_sampling_conformance.bench.results import Benchmark, Case, Measurement, Spread, Timing
from portable_sampling_conformance.bench.workload import Workload
from portable_sampling_conformance.reports.environment import Environment
from portable_sampling_conformance.reports.report import CaseResult, Report

CPU = torch.device("cpu")
BRIEF = Effort(2, 2, 0.0)


def small_cases(batch=8, dtype=None, on_cpu=True):
    return suites.build("quick", on_cpu=on_cpu, has_model=False, batches=[batch], vocabs=[1024], dtype=dtype).cases


def case(op="sample", setting="top-k-top-p", **changes):
    return Case(op=op, setting=setting, **{"source": "normal", "vocab": 1024, "dtype": "float32", "batch": 8} | changes)


def workload(case):
    return Workload(case, Pool(case.source, case.vocab, getattr(torch, case.dtype), CPU, None))


def distance_from_reference(peer, setting, draws=3000):
    """The total variation between a peer's draws from one row and the distribution that `sample` defines."""
    inputs = workload(case(setting=setting, batch=1))
    inputs.logits.mul_(2)  # Few tokens then hold the mass, so that a few thousand draws tell.
    (route,) = peer.routes(inputs)
    references = {name: OPS[name].reference for name in PIPELINE}
    left = processed(references, SampleCall.of(inputs.arguments("sample")))[0]
    wanted = (left / inputs.params[0].temperature).softmax(dim=0)
    drawn = torch.tensor([int(route.call()) for _ in range(draws)])
    return float((drawn.bincount(minlength=len(wanted)) / draws - wanted).abs().sum() / 2)


class Altered(Eager):
    """`eager`, with some ops wrapped: each wrapper gets the real op and the arguments."""

    name = "altered"

    def __init__(self, label="device", **wrappers):
        self._label, self._wrappers = label, wrappers

    def implementations(self, device):
        functions = dict(super().implementations(device))
        for name, wrapper in self._wrappers.items():
            functions[name] = functools.wraps(functions[name])(functools.partial(wrapper, functions[name]))
        return functions

    def evidence(self, device):
        return self._label

    def ops(self):
        return ps.select("cpu", backend=self, verify=False)


def spread(mean, deviation=0.0, samples=200):
    return Spread(mean=mean, deviation=deviation, median=mean, p99=mean + 3 * deviation, samples=samples)


def timing(who, mean, deviation=0.0, **rest):
    return Timing(who=who, outcome="passed", clock="graph", time=spread(mean, deviation), **rest)


def measurement(case, mean, peers=None, floor=1.0, who="cuda", deviation=0.0):
    rivals = tuple(timing(name, time) for name, time in (peers or {}).items())
    size = case.batch * case.vocab * 2
    return Measurement(
        case=case, ours=timing(who, mean, deviation), peers=rivals, floor=spread(floor), logits_bytes=size
    )


def environment(device_name="Chip A"):
    return Environment(device="cuda:0", device_name=device_name, system="Linux", libraries={"torch": "2.13.0"})


def result(*measurements, device_name="Chip A", **changes):
    fields = {"backend": "cuda", "evidence": "device", "created": "2026-01-01T00:00:00+00:00", "suite": "standard"}
    made = Benchmark(**fields, environment=environment(device_name), bandwidth=3e12, measurements=())
    return dataclasses.replace(made, measurements=measurements, **changes)


def report(outcomes, backend="cuda", device_name="Chip A", **changes):
    """One case for each op, with the given outcome."""
    cases = tuple(CaseResult(id=f"{op}/hard/one", outcome=outcome) for op, outcome in outcomes.items())
    fields = {"evidence": "device", "level": "full", "created": "2026-01-01T00:00:00+00:00", "cases": cases}
    fields |= {"providers": dict.fromkeys(("sample", "bitmask", "entropy"), backend)}
    return Report(backend=backend, environment=environment(device_name), **fields | changes)
