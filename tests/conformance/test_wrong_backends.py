"""The suite's own test: each wrong backend is caught, by a message that points at its fault."""

import re
import typing

import pytest
from wrong_backends import WRONG

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.case import Kind, run_case
from portable_sampling_conformance.harness.settings import Settings

_ABOUT_NO_ROW = r"^[^\n]*(has (shape|dtype)|with other inputs raised)"


@pytest.mark.parametrize("name", WRONG)
def test_is_caught(name):
    fault = WRONG[name]
    if fault.evidence == "interpreted":
        pytest.importorskip("triton")
    case = all_cases()[fault.case]
    # These biases are large enough for the quick level's number of draws.
    settings = Settings(quick=case.kind == "statistics")
    result = run_case(case, ps.select("cpu", backend=fault.backend(), verify=False), settings)
    assert result.outcome == "failed", result.message
    assert re.search(fault.message, result.message, re.DOTALL), result.message
    is_about_no_row = case.name in ("no-host-sync", "no-late-compile") or re.search(_ABOUT_NO_ROW, result.message)
    inputs = r"\n  the call of " if is_about_no_row else r"\n  (row \d+|request \d+|slot -?\d+|the call|a step): "
    assert re.search(inputs, result.message), result.message


def test_the_faults_cover_every_op_and_every_kind_of_check():
    cases = [all_cases()[fault.case] for fault in WRONG.values()]
    assert len(cases) >= 40
    assert {case.op for case in cases} == set(OPS)
    assert {case.kind for case in cases} == set(typing.get_args(Kind))
    serving = {case.name for case in all_cases().values() if case.kind == "serving" and case.op == "entropy"}
    assert serving <= {case.name for case in cases}
