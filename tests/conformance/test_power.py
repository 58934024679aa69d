"""What makes the suite hard to slip past: its decode loops, its levels, its messages and the rules in the manual."""

import re
from pathlib import Path

import pytest
from wrong_backends import WRONG

import portable_sampling as ps
from portable_sampling.ops import OPS, stream
from portable_sampling.ops.nested import named_tensors
from portable_sampling.stages.xtc import XTC_STREAM
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.cases.quick_level import is_quick
from portable_sampling_conformance.cases.recorded import CALLED
from portable_sampling_conformance.harness.inputs_of_a_row import Culprit, inputs_of
from portable_sampling_conformance.harness.standard import arguments_of
from portable_sampling_conformance.inputs.batches import Batch, Shape
from portable_sampling_conformance.inputs.decode_loops import LOOPS, recorded_calls

CASES = all_cases()
OPS_PAGE = (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8")


def test_every_op_that_a_loop_calls_is_fed_its_calls():
    assert {op for loop in LOOPS for op in recorded_calls(loop)} == {op for ops in CALLED.values() for op in ops}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_has_grammars_finished_requests_and_reused_slots(loop):
    calls = recorded_calls(loop)
    ends = calls["end_step"]
    assert len(calls["bitmask"]) >= 5
    assert any((call["finish"][call["slots"][call["slots"] >= 0]] > 0).any() for call in ends)
    assert {ps.Finish.STOP, ps.Finish.LENGTH} <= {reason for call in ends for reason in call["finish"].tolist()}
    assert len({seed for call in calls["gumbel_sample"] for seed in call["seeds"].tolist()}) > 6
    if loop != "plain":
        assert any((call["tokens"][:, 2] >= 0).any() for call in ends)
        draws = calls.get("sample") or calls["rejection_sample"]
        runs = [run.tolist() for call in draws for run in call["slots"].split(call["row_starts"].diff().tolist())]
        assert any(run[0] >= 0 > run[-1] for run in runs)


@pytest.mark.parametrize("op", OPS)
def test_a_failure_names_every_argument(op):
    given = arguments_of(op, Batch(Shape(vocab=300, rows=1, rare=True), "message"))
    message = "\n".join(inputs_of(op, given, Culprit(0, 0, int(given["slots"][0]) if "slots" in given else None), []))
    paths = [path for name, value in given.items() for path, _ in named_tensors(value, name)]
    names = {path.rpartition(".")[2] for path in paths} | {name for name in given if name != "state"}
    assert [name for name in names if not re.search(rf"\b{name} ", message)] == []


def test_the_quick_level_on_a_device_has_the_cases_that_catch_most_wrong_backends():
    cases = [CASES[fault.case] for fault in WRONG.values()]
    assert sum(is_quick(case, is_slow=False) for case in cases) > 0.8 * len(cases)
    assert all(is_quick(case, is_slow=True) == case.quick for case in CASES.values())


def test_the_ops_page_gives_every_finish_reason_and_stream():
    for reason in ps.Finish:
        assert f"| {reason.value} | `{reason.name}` |" in OPS_PAGE
    streams = [value for name, value in vars(stream).items() if name.endswith("_STREAM")]
    for number in (*streams, XTC_STREAM):
        assert re.search(rf"\| {number} \| {number + 1} \||`u\({number}, ", OPS_PAGE), number
