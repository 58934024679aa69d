import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
from bench_helpers import case, measurement, result, spread, timing

from portable_sampling_conformance.bench import baseline, suites, targets, text
from portable_sampling_conformance.bench.results import STEP, StartUp, Timing

ROOT = Path(__file__).parents[3]
MIN_P = case(setting="min-p", source="model", vocab=151_936, dtype="bfloat16", batch=32)


def statuses(made, subject="sample: min-p, model logits, bfloat16, batch 32"):
    return {v.group.split()[0]: v.status for v in targets.verdicts(made) if v.subject == subject}


@pytest.mark.parametrize(("mean", "status"), [(10, "met"), (10.1, "missed")])
def test_a_target_is_against_the_faster_gpu_peer(mean, status):
    made = result(measurement(MIN_P, mean, {"vllm": 130, "flashinfer": 90, "torch": 20}))
    assert statuses(made)["speed-up"] == status


def test_a_target_is_not_met_by_default():
    fast = measurement(MIN_P, 1, {"vllm": 130})
    broken = dataclasses.replace(fast, peers=(*fast.peers, Timing(who="flashinfer", outcome="raised", message="no")))
    brief = dataclasses.replace(fast, ours=dataclasses.replace(fast.ours, time=spread(1, samples=199)))
    alone = dataclasses.replace(fast, peers=())
    wider = dataclasses.replace(fast, case=dataclasses.replace(MIN_P, dtype="float32"))
    for made in (result(fast, missing={"flashinfer": "absent"}), result(), *map(result, (broken, brief, alone, wider))):
        assert statuses(made)["speed-up"] == "not measured"
    assert text.render_verdicts(targets.verdicts(result())).endswith("0 met, 0 missed, 32 not measured.")


def test_a_peers_route_that_could_not_run_is_named_beside_the_verdict():
    m = measurement(MIN_P, 1, {"vllm": 130, "flashinfer": 90})
    unrun = Timing(who="flashinfer", route="batch-invariant", outcome="raised", message="no DSL")
    made = result(dataclasses.replace(m, peers=(*m.peers, unrun)))
    assert targets.verdicts(made)[0].remark.endswith("not run: flashinfer (batch-invariant)")
    assert "Not timed in 1 case: flashinfer (batch-invariant) raised: no DSL" in text.render(made)


def test_a_long_list_may_cost_half_as_much_again():
    plain, biased = (dataclasses.replace(MIN_P, setting=setting) for setting in ("top-k-top-p", "biases"))
    for mean, status in ((15, "met"), (16, "missed")):
        found = targets.verdicts(result(measurement(plain, 10), measurement(biased, mean)))
        assert [v.status for v in found if "long list" in v.group] == [status]


def test_a_soft_cap_may_cost_half_as_much_again():
    plain, capped = (dataclasses.replace(MIN_P, op=STEP, setting=setting) for setting in ("top-k-top-p", "soft-cap"))
    for mean, status in ((15, "met"), (16, "missed")):
        found = targets.verdicts(result(measurement(plain, 10), measurement(capped, mean)))
        assert [v.status for v in found if "soft cap" in v.group] == [status]


def test_a_long_tail_misses_its_own_target():
    found = statuses(result(measurement(MIN_P, 9, {"vllm": 90}, deviation=30)))
    assert (found["speed-up"], found["99th"]) == ("met", "missed")


@pytest.mark.parametrize(("host", "status"), [(50, "met"), (51, "missed")])
def test_a_step_may_take_half_of_vllms_host_time(host, status):
    step = dataclasses.replace(
        measurement(dataclasses.replace(MIN_P, op=STEP), 1),
        ours=timing("cuda", 1, host=spread(host)),
        peers=(timing("vllm", 9, host=spread(100)),),
    )
    assert statuses(result(step), f"{STEP}: min-p, model logits, bfloat16, batch 32")["host"] == status


def test_the_fallbacks_targets():
    top_p = dataclasses.replace(MIN_P, setting="top-p")
    small = measurement(top_p, 10, {"torch": 49, "transformers": 11})
    found = targets.verdicts(result(small, measurement(top_p.resized(320), 200), threads=1))
    assert [(v.value, v.status) for v in found[:3]] == [(4.9, "missed"), (1.1, "met"), (20, "missed")]


def native(*measurements, **changes):
    """The `cpu` backend's verdicts that have a value."""
    made = result(*measurements, backend="cpu", threads=1, **changes)
    return [(v.group, round(v.value, 2), v.status) for v in targets.verdicts(made) if v.value is not None]


def cpu_case(op="sample", setting="top-p", **changes):
    return case(op, setting, **{"source": "model", "vocab": 151_936, "batch": 32} | changes)


@pytest.mark.parametrize(
    ("each", "mean", "verdict"),
    [
        (cpu_case(), 10, ("speed-up of sample over the fastest peer", 20, "met")),
        (cpu_case(dtype="bfloat16", batch=1), 12.5, ("speed-up of sample over the fastest peer", 16, "missed")),
        (
            cpu_case(setting="greedy", batch=1),
            225,
            ("our time minus the fastest peer's at batch 1, in microseconds", 25, "met"),
        ),
        (
            cpu_case("entropy", "typical", batch=1),
            226,
            ("our time minus the fastest peer's at batch 1, in microseconds", 26, "missed"),
        ),
        (cpu_case("entropy", "typical"), 250, ("speed-up of the other ops over the fastest peer", 0.8, "missed")),
        (cpu_case(STEP), 40, ("time of a step, in reads of the logits", 4, "missed")),
        (cpu_case(STEP, source="normal"), 40, ("time of a step, in reads of the logits", 4, "met")),
        (cpu_case(STEP, "top-k-top-p", batch=1), 50, ("speed-up of a step over the fastest peer's", 4, "met")),
    ],
)
def test_cpu_is_held_to_the_quickest_peer_and_to_the_floor(each, mean, verdict):
    assert native(measurement(each, mean, {"torch": 900, "llama.cpp": 200}, floor=10)) == [verdict]


@pytest.mark.parametrize(
    ("changes", "mean", "floor", "value", "status"),
    [
        ({"threads": 2}, 80, 1, 1.25, "missed"),
        ({"threads": 2}, 50, 1, 2, "met"),
        ({"batch": 320}, 2000, 5, 2, "missed"),
        ({"batch": 320}, 2000, 20, 1, "met"),
        ({"vocab": 2**20}, 1380, 1, 2, "missed"),
    ],
)
def test_cpus_growth_and_threads(changes, mean, floor, value, status):
    ((_, *found),) = native(measurement(cpu_case(), 100), measurement(cpu_case(**changes), mean, floor=floor))
    assert found == [value, status]


@pytest.mark.parametrize(("together", "status"), [(130, "met"), (32 * 30, "missed")])
def test_a_large_request_may_cost_its_own_time_once(together, status):
    large = cpu_case(setting="one-with-biases")
    means = {large: together, large.resized(1): 30, cpu_case(setting="top-k-top-p"): 100}
    assert [found[2] for found in native(*(measurement(*pair) for pair in means.items()))] == [status]


def test_start_up_is_wall_time_on_a_cpu_and_cpu_time_on_a_gpu():
    starts = {
        "start_up_cold": StartUp(seconds=20, cpu_seconds=46),
        "start_up_cached": StartUp(seconds=2, cpu_seconds=2),
    }
    assert [status for _, _, status in native(**starts)] == ["met", "missed"]
    assert [v.status for v in targets.verdicts(result(**starts))[-2:]] == ["missed", "met"]


def test_the_targets_suite_has_every_cpu_target_and_the_docs_state_them():
    cases = suites.build("targets", on_cpu=True, has_model=True, backend="cpu").cases
    made = result(*(measurement(each, 1, {"torch": 1}) for each in cases), backend="cpu", threads=1)
    assert not [v for v in targets.verdicts(made) if v.remark == "it was not run"]
    page = (ROOT / "docs/benchmarks.md").read_text().partition("## CPU targets")[2].partition("## GPU")[0]
    rows = re.findall(r"\| (?:([\d.]+)|within 25 .s) \| ([\d.]+) \| ([\d.]+) \|", page)
    assert [tuple(float(x) if x else None for x in row) for row in rows] == list(targets.cpu.GOALS.values())


def test_the_targets_suite_has_every_gpu_target_and_the_docs_state_them():
    cases = suites.build("targets", on_cpu=False, has_model=True).cases
    ran = {(c.op, c.setting, c.source, c.batch) for c in cases if (c.vocab, c.dtype) == (151_936, "bfloat16")}
    assert {(*key, batch) for key in targets.gpu.SPEEDUPS for batch in (1, 32, 256)} <= ran
    page = (ROOT / "docs/benchmarks.md").read_text().partition("## GPU targets")[2].partition("\n## ")[0]
    stated = [tuple(map(float, row)) for row in re.findall(r"\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|", page)]
    assert stated == [*dict.fromkeys(targets.gpu.SPEEDUPS.values()), (1, 1, 1)]


def test_the_figures_in_the_docs_are_those_of_the_stored_results():
    subprocess.run([sys.executable, ROOT / "tools/bench_figures.py", "--check"], check=True)


@pytest.mark.parametrize(
    ("mean", "deviation", "floor", "slower"),
    [
        (104, 0, 1, False),
        (106, 0, 1, True),
        (115, 50, 1, False),
        (130, 50, 1, True),
        (150, 0, 1.5, False),
        (50, 0, 0.1, False),
    ],
)
def test_a_slowdown_must_exceed_the_noise(mean, deviation, floor, slower):
    new = result(measurement(MIN_P, mean, floor=floor, deviation=deviation), measurement(case(), 999))
    comparison = baseline.compare(result(measurement(MIN_P, 100)), new)
    assert (comparison.compared, bool(comparison.regressions)) == (1, slower)


def test_other_hardware_is_no_baseline():
    assert baseline.mismatch(result(), result()) is None
    for other in (result(device_name="Chip B"), result(threads=2), result(backend="x"), result(evidence="simulated")):
        assert baseline.mismatch(result(), other)
