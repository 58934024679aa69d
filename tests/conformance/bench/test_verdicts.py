import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
from bench_helpers import case, measurement, result, spread, timing

from portable_sampling_conformance.bench import baseline, suites, targets, text
from portable_sampling_conformance.bench.results import STEP, Timing

ROOT = Path(__file__).parents[3]
MIN_P = case(setting="min-p", source="model", vocab=151_936, dtype="bfloat16", batch=32)


def statuses(made, subject="sample: min-p, model logits, batch 32"):
    return {v.group.split()[0]: v.status for v in targets.verdicts(made) if v.subject == subject}


@pytest.mark.parametrize(("mean", "status"), [(10, "met"), (10.1, "missed")])
def test_a_target_is_against_the_faster_gpu_peer(mean, status):
    made = result(measurement(MIN_P, mean, {"vllm": 130, "flashinfer": 90, "torch": 20}))
    assert statuses(made)["times"] == status


def test_a_target_is_not_met_by_default():
    fast = measurement(MIN_P, 1, {"vllm": 130})
    broken = dataclasses.replace(fast, peers=(*fast.peers, Timing(who="flashinfer", outcome="raised", message="no")))
    brief = dataclasses.replace(fast, ours=dataclasses.replace(fast.ours, time=spread(1, samples=199)))
    alone = dataclasses.replace(fast, peers=())
    wider = dataclasses.replace(fast, case=dataclasses.replace(MIN_P, dtype="float32"))
    for made in (result(fast, missing={"flashinfer": "absent"}), result(), *map(result, (broken, brief, alone, wider))):
        assert statuses(made)["times"] == "not measured"
    assert text.render_verdicts(targets.verdicts(result())).endswith("0 met, 0 missed, 32 not measured.")


def test_a_long_tail_misses_its_own_target():
    found = statuses(result(measurement(MIN_P, 9, {"vllm": 90}, deviation=30)))
    assert (found["times"], found["99th"]) == ("met", "missed")


@pytest.mark.parametrize(("host", "status"), [(50, "met"), (51, "missed")])
def test_a_step_may_take_half_of_vllms_host_time(host, status):
    step = dataclasses.replace(
        measurement(dataclasses.replace(MIN_P, op=STEP), 1),
        ours=timing("cuda", 1, host=spread(host)),
        peers=(timing("vllm", 9, host=spread(100)),),
    )
    assert statuses(result(step), f"{STEP}: min-p, model logits, batch 32")["host"] == status


def test_cpu_targets():
    top_p = dataclasses.replace(MIN_P, setting="top-p")
    small = measurement(top_p, 10, {"torch": 49, "transformers": 11})
    found = targets.verdicts(result(small, measurement(top_p.resized(320), 200), threads=1))
    assert [(v.value, v.status) for v in found[:3]] == [(4.9, "missed"), (1.1, "met"), (20, "missed")]


def test_the_targets_suite_has_every_gpu_target_and_the_docs_state_them():
    cases = suites.build("targets", on_cpu=False, has_model=True).cases
    ran = {(c.op, c.setting, c.source, c.batch) for c in cases if (c.vocab, c.dtype) == (151_936, "bfloat16")}
    assert {(*key, batch) for key in targets.GPU_SPEEDUPS for batch in (1, 32, 256)} <= ran
    page = (ROOT / "docs/benchmarks.md").read_text().partition("## GPU targets")[2]
    stated = [tuple(map(float, row)) for row in re.findall(r"\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|", page)]
    assert stated == [*dict.fromkeys(targets.GPU_SPEEDUPS.values()), (1, 1, 1)]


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
