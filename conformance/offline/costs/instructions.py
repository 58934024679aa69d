"""Counts the PTX instructions and the bytes of a call on `cuda`, on the emulator."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

import torch

import portable_sampling as ps

from ...bench import logits, routes, runner
from ...bench.results import STEP, Case, Source
from ...bench.workload import Workload
from ...probes.graphs import capture
from ..cuda.emulator import Cost
from ..cuda.toolchain import Emulated
from ..mock_driver import MemoryFault, Variant
from .results import VOCAB, Work

Call = Callable[[], object]

#: If the emulator stops a scenario, the reason that is reported starts with this.
FAULT = "a kernel is at fault"

_ROW_SPACING = 17  # Neighbouring rows of a model's logits are alike.
_ONE_READ = 1.25  # This allows one pass, and the few tiles that are opened again.


def _as_benchmarked(ops: ps.Ops, workload: Workload) -> Call:
    return routes.our_route(ops, workload).call


def _captured(ops: ps.Ops, workload: Workload) -> Call:
    return partial(capture, _as_benchmarked(ops, workload), ops.device)


def _with_logprobs(ops: ps.Ops, workload: Workload) -> Call:
    sampler = ps.Sampler(ops, VOCAB, 1, workload.max_length, seed=0, max_logprobs=workload.k, entropy=True)
    sampler.add(workload.history[0, : workload.held[0]].tolist(), replace(workload.params[0], logprobs=workload.k))
    return partial(sampler.step, workload.logits, workload.slots)


@dataclass(frozen=True)
class Scenario:
    name: str
    #: The name of a setting of the benchmark.
    setting: str
    targets: dict[str, float] = field(default_factory=dict)
    #: If it names an earlier scenario, the targets are multiples of that scenario's figures.
    relative_to: str | None = None
    op: str = "sample"
    source: Source = "model"
    prepare: Callable[[ps.Ops, Workload], Call] = _as_benchmarked
    #: Each call has a new row of logits and a new position.
    calls: int = 16


_GREEDY, _CUTS = "draw, greedy", "draw, top-k and top-p"
SCENARIOS = (
    Scenario(_GREEDY, "greedy"),
    Scenario("draw, temperature", "temperature", {"longest": 1500}),
    Scenario("draw, min-p", "min-p", {"longest": 2200}),
    Scenario(_CUTS, "top-k-top-p", {"longest": 3500, "barriers": 50}),
    Scenario(f"{_CUTS}, mask and penalties", "mask-penalties", {"longest": 5000}),
    Scenario(f"{_CUTS}, 300 biases", "biases", {"longest": 1.5}, _CUTS),
    Scenario(f"{_CUTS}, 1,000 allowed ids", "allowed-ids"),
    Scenario(f"{_CUTS}, a bad word of 256 tokens", "long-bad-word"),
    Scenario("draw, top-p", "top-p", {"longest": 3021}),
    Scenario("draw, top-p, normal logits", "top-p", {"longest": 11_000}, source="normal"),
    Scenario("topk_logprobs, k = 20", "greedy", {"longest": 2500}, op="topk_logprobs"),
    Scenario("topk_logprobs, k = 1,000", "1000-logprobs", {"longest": 20_000}, op="topk_logprobs", calls=4),
    Scenario("topk_logprobs, k = V, without torch's sort", "all-logprobs", op="topk_logprobs", calls=1),
    Scenario("step, greedy", "greedy", {"longest": 1.5}, _GREEDY, op=STEP),
    Scenario("step, greedy, captured", "greedy", {"longest": 1.5}, _GREEDY, op=STEP, prepare=_captured),
    Scenario("step, top-k and top-p", "top-k-top-p", op=STEP),
    Scenario("step, top-k and top-p, captured", "top-k-top-p", op=STEP, prepare=_captured),
    Scenario(
        "step, 20 logprobs and entropy", "top-k-top-p", {"logit_reads": _ONE_READ}, op=STEP, prepare=_with_logprobs
    ),
)


def measure(names: Collection[str], model_logits: str | None) -> tuple[tuple[Work, ...], dict[str, str]]:
    """Counts these scenarios and those that their targets refer to. Also returns why any was left out."""
    model = logits.read_model_logits(model_logits) if model_logits else None
    needed = {*names, *(scenario.relative_to for scenario in SCENARIOS if scenario.name in names)}
    driver = Emulated()
    driver.install()
    ops, workload_for = ps.select("cpu", backend="cuda", verify=False), runner.workloads(torch.device("cpu"), model)
    found: dict[str, Work] = {}
    missing = {}
    for each in (scenario for scenario in SCENARIOS if scenario.name in needed):
        if each.source == "model" and model is None:
            missing[each.name] = "it needs a model's logits: give --logits"
            continue
        case = Case(op=each.op, setting=each.setting, source=each.source, vocab=VOCAB, dtype="bfloat16", batch=1)
        try:
            work = _count(each, driver, ops, workload_for(case))
        except MemoryFault as fault:
            missing[each.name] = f"{FAULT}: {fault}"
            continue
        if each.relative_to is None:
            work = replace(work, targets=each.targets)
        elif base := found.get(each.relative_to):
            work = replace(work, targets={name: int(x * getattr(base, name)) for name, x in each.targets.items()})
        found[each.name] = work
    return tuple(found.values()), missing


def _count(scenario: Scenario, driver: Emulated, ops: ps.Ops, workload: Workload) -> Work:
    call = scenario.prepare(ops, workload)
    launches: list[tuple[Variant, Cost]] = []
    driver.costs = launches
    for turn in range(scenario.calls):
        workload.advance(turn * _ROW_SPACING)
        call()

    def mean(total: int) -> int:
        return round(total / scenario.calls)

    costs, storage, kernels = [cost for _, cost in launches], workload.logits.untyped_storage(), Counter[str]()
    for variant, cost in launches:
        kernels[variant.kernel] += cost.longest
    from_logits = mean(sum(cost.bytes_read.get(storage.data_ptr(), 0) for cost in costs))
    variants = {variant for variant, _ in launches}
    return Work(
        name=scenario.name,
        longest=mean(kernels.total()),
        barriers=mean(sum(cost.barriers for cost in costs)),
        instructions=mean(sum(cost.instructions for cost in costs)),
        bytes_read=mean(sum(sum(cost.bytes_read.values()) for cost in costs)),
        bytes_written=mean(sum(cost.bytes_written for cost in costs)),
        logit_reads=round(from_logits / storage.nbytes(), 3),
        registers=max(driver.compile_for(variant, driver.chips[0]).figures["registers"] for variant in variants),
        kernels={kernel: mean(total) for kernel, total in kernels.items()},
    )
