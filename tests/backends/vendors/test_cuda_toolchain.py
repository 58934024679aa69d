"""Run by `make check-cuda`: the emulator is right, and the check fails when it should."""

import re

import pytest
import torch
from vendor_toolchains import ROOT, command, offline, python_of, run, script

from portable_sampling_conformance.offline.costs.results import VOCAB, read_costs

pytestmark = pytest.mark.toolchain("cuda")


def emulated(case, fault, **env):
    arguments = "--backend", "cuda", "--device", "cpu", "--setup", f"emulator_faults:{fault}", "--case", case
    return command(python_of("cuda"), "check", *arguments, PYTHONPATH=ROOT / "tests/support", **env)


def test_the_emulator_on_kernels_with_known_results():
    status, output = offline("cuda", "--chip", "sm_90", "--script", ROOT / "tests/support/emulated_kernels.py")
    assert status == 0, output
    assert output.count("passed: check_") == 8


def test_a_history_with_no_columns_is_never_read():
    status, output = offline("cuda", "--chip", "sm_90", "--script", ROOT / "tests/support/empty_history.py")
    assert status == 0, output


def test_kernels_without_their_own_barriers_fail_the_check(tmp_path):
    case = "topk_logprobs/differential/v151936-bfloat16"
    status, output = emulated(case, "without_our_barriers", TRITON_CACHE_DIR=tmp_path)
    assert status == 1, output
    assert re.search(r"MemoryFault: \w+: a race in global memory, .* at \w+/\w+\.py:\d+ and ", output)


def test_one_of_the_compilers_barriers_missing_fails_the_check():
    status, output = emulated("sample/seeded/v32000", "without_a_compilers_barrier")
    assert status == 1, output
    assert re.search(r"MemoryFault: \w+: a race in shared memory, .* at \w+/\w+\.py:\d+ and ", output)
    assert "failed (simulated)" in output


def test_an_overrun_fails_the_check():
    status, output = emulated("entropy/differential/v1000", "with_unmasked_loads")
    assert status == 1, output
    assert re.search(r"MemoryFault: \w+: an access outside every tensor, at \w+/\w+\.py:\d+", output)


def test_a_script_that_cannot_be_emulated_is_still_compiled(tmp_path):
    path = script(tmp_path, ["tl.store(x + i, tl.load(x + i) * n)"], "faulty[(1,)](torch.ones(128).double(), 2, 1)")
    status, output = offline("cuda", "--script", path)
    assert status == 0, output
    assert re.search(r"cannot run `.*f64.*`, so this script is only compiled", output)
    assert re.findall(r"faulty +(\w+) +1 +0", output) == ["gfx942", "sm_80", "sm_90"]


def test_costs_counts_a_call_and_times_its_launches(tmp_path):
    torch.save(torch.randn(4, 1000), tmp_path / "logits.pt")
    files = "--logits", tmp_path / "logits.pt", "--json", tmp_path / "costs.json"
    status, output = command(python_of("cuda"), "costs", "--row", "draw, temperature", *files)
    assert status == 0, output
    costs = read_costs(tmp_path / "costs.json")
    (timed,), (work,) = costs.host_times, costs.work
    assert timed.ours.launches == len(work.kernels) and timed.vllm is None
    assert 1 <= work.logit_reads < 1.01 and work.bytes_read >= 2 * VOCAB
    assert 0 < work.barriers < work.longest < work.instructions
    assert "0.8: not measured" in output and "give --peers" in output


def test_costs_counts_a_step_and_the_machine_code_of_its_pass(tmp_path):
    torch.save(torch.randn(4, 1000), tmp_path / "logits.pt")
    files = "--logits", tmp_path / "logits.pt", "--json", tmp_path / "costs.json"
    status, output = command(python_of("cuda"), "costs", "--row", "cuda, temperature", *files)
    assert status == 0, output
    (step,) = read_costs(tmp_path / "costs.json").steps
    assert 1 < step.traffic < 1.2 and 0 < step.launches < step.chain < step.loads and step.torch_calls == 0

    status, output = command(python_of("cuda"), "costs", "--row", "top-k and top-p", *files)
    assert status == 0 and "give --ascend" in output, output
    whole_pass, draw = read_costs(tmp_path / "costs.json").kernels
    assert 5 < whole_pass.instructions_per_logit < 20 and whole_pass.programs > draw.programs > 0


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_cached_launches_reach_the_launcher_as_ordinary_ones_do(chip):
    status, output = run(python_of("cuda"), ROOT / "tests/support/cached_launches.py", "cuda", chip)
    assert status == 0, output
