"""Run by `make check-xpu`: the check fails when it should."""

import re

import pytest
from vendor_toolchains import DOES_NOT_COMPILE, ROOT, interpreted, offline, plant, python_of, run, script, selection

pytestmark = pytest.mark.toolchain("xpu")

THROUGH_FLOAT64 = """
    @triton.jit
    def clean(x, MIN_MAX: constexpr = True):
        return (real_clean(x).to(tl.float64) / 3.0 * 3.0).to(tl.float32)
"""
DOUBLED = """
    @triton.jit
    def rounded(x, dtype: constexpr):
        return real_rounded(2 * x, dtype)
"""


def test_a_float64_passes_the_interpreter_and_fails_the_check(tmp_path):
    planted = plant(tmp_path, THROUGH_FLOAT64)
    status, output = interpreted("xpu", "apply_temperature", PYTHONPATH=planted)
    assert status == 0, output
    status, output = offline("xpu", "--op", "apply_temperature", "--quick", PYTHONPATH=planted)
    assert status == 1, output
    assert "failed (compiled)" in output
    assert re.search(r"for dg2: .*Double type", output, re.DOTALL)
    assert "for pvc:" not in output


def test_a_spill_fails_the_check(tmp_path):
    body = ["v = tl.load(x + i)", "tl.store(x + i, tl.exp(v - tl.max(v)) / tl.sum(v))"]
    path = script(tmp_path, body, "faulty[(1,)](torch.ones(4096), 2, 32, num_warps=1)")
    status, output = offline("xpu", "--script", path, "--compile-only", "--chip", "dg2")
    assert status == 1
    assert re.search(r"faulty: spills [1-9]\d* bytes", output)


def test_select_verifies_and_falls_back_from_ops_that_disagree_or_do_not_compile(tmp_path):
    output = selection("xpu", PYTHONPATH=plant(tmp_path, DOUBLED, DOES_NOT_COMPILE))
    assert "FallbackWarning: apply_temperature of backend 'xpu' is not used: failed verification: logits" in output
    assert "FallbackWarning: apply_forced_tokens of backend 'xpu' is not used: failed verification: it raised" in output
    assert "no_such_function" in output
    assert re.search(r"apply_temperature +eager", output)
    assert re.search(r"bitmask +xpu", output)


def test_cached_launches_reach_the_launcher_as_ordinary_ones_do():
    status, output = run(python_of("xpu"), ROOT / "tests/support/cached_launches.py", "xpu")
    assert status == 0, output
