"""Ascend's kernels with `npu_top_k_top_p` for the cutoff, on the stand-in for torch_npu.

test_in_interpreter.py runs this module, in a process with TRITON_INTERPRET=1.
"""

import math

import pytest
import torch
import vendor_npu_ops
from bench_helpers import CPU, case, workload
from eager_inputs import assert_matches_reference, batch

pytest.importorskip("triton")

import portable_sampling as ps
from portable_sampling.registry.tuning import TABLE_VARIABLE
from portable_sampling_backends.ascend import Ascend
from portable_sampling_conformance.bench import clocks, tuner

pytestmark = pytest.mark.interpreter

REFERENCE = ps.select("cpu", backend="reference")


class WithOperator(Ascend):
    def _has_native_cutoff(self, device):
        return True


@pytest.fixture
def called():
    with vendor_npu_ops.registered() as names:
        yield names


@pytest.fixture
def ops(called, monkeypatch, tmp_path):
    """The backend as a table that `tune` wrote configures it."""
    tuner.write_entry(tmp_path / "shapes.json", WithOperator().tuning(CPU), {"native_cutoff": 1}, "a stand-in")
    monkeypatch.setenv(TABLE_VARIABLE, str(tmp_path / "shapes.json"))
    return ps.select("cpu", backend=WithOperator(), verify=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("left_out", [{}, {"top_k": None}, {"top_p": None}])
def test_the_op_keeps_its_definition(ops, called, dtype, left_out):
    for seed in range(3):
        assert_matches_reference(ops.apply_top_k_top_p, "apply_top_k_top_p", batch(seed, 300, dtype=dtype) | left_out)
    assert called == {"npu_top_k_top_p"}


def test_every_k_and_logits_that_dividing_would_tie(ops):
    top_k = torch.tensor([1, 2, 1024, 1025, 1299, 1300, 0, 3])
    logits = torch.randn(8, 1300, generator=torch.Generator().manual_seed(0))
    logits[:2, 5:8] = 9
    logits[7, :4] = torch.tensor([1e30, 12, 11, 10])
    wanted, rest = logits.clone(), (torch.arange(8), torch.full((8,), 0.7), top_k, torch.ones(8))
    ops.apply_top_k_top_p(logits, *rest)
    REFERENCE.apply_top_k_top_p(wanted, *rest)
    assert torch.equal(logits, wanted)
    assert (logits > -math.inf).sum(1).tolist() == [1, 3, 1024, 1025, 1299, 1300, 1300, 3]


def test_a_step_uses_it_after_min_p_and_only_for_the_cuts(ops, called):
    cuts = ps.SamplingParams(temperature=0.7, top_k=40, top_p=0.8, min_p=0.1, seed=1, logprobs=1)
    requests = ps.SamplingParams(temperature=0.9, seed=2), ps.SamplingParams(temperature=0), cuts
    logits = torch.randn(4, 300, generator=torch.Generator().manual_seed(0)).bfloat16()
    ours, reference = samplers = [ps.Sampler(each, 300, 3, 16, max_logprobs=1) for each in (ops, REFERENCE)]
    slots = [-1]
    for params in requests:
        slots += {sampler.add([1], params) for sampler in samplers}
        for _ in range(2):
            step = logits[: len(slots)], torch.tensor(slots)
            assert torch.equal(ours.step(*step).tokens, reference.step(*step).tokens)
        assert bool(called) == (params is cuts)
    assert ours.explain().index("apply_min_p") < ours.explain().index("apply_top_k_top_p")
    assert "npu_top_k_top_p" in WithOperator().notes(CPU)["apply_top_k_top_p"]


@pytest.mark.parametrize(
    ("cost", "is_faulty", "chosen"), [(1.0, False, 1), (3.0, False, 0), (1.0, True, 0)], ids=["fast", "slow", "wrong"]
)
def test_tune_takes_it_only_if_it_is_faster_and_gives_the_same_tokens(monkeypatch, cost, is_faulty, chosen):
    real = vendor_npu_ops.npu_top_k_top_p

    def faulty(logits, p=None, k=None):
        """It ignores top-p, but only in rows that the reference is not asked about."""
        filtered = real(logits, p, k)
        filtered[3:-1] = logits[3:-1]
        return filtered

    monkeypatch.delenv(TABLE_VARIABLE, raising=False)
    monkeypatch.setattr(vendor_npu_ops, "npu_top_k_top_p", faulty if is_faulty else real)
    backend, attempts = WithOperator(), []
    with vendor_npu_ops.registered() as called:
        monkeypatch.setattr(clocks, "_wall", lambda call: cost if called else 2.0)
        monkeypatch.setattr(tuner, "_EFFORT", tuner.Effort(1, 1, 0.0))
        search = tuner.Tuner(backend, backend.tuning(CPU), CPU, workload, clocks.HostClock(), [case()], [])
        assert search.search(attempts.append).shape["native_cutoff"] == chosen
    assert ("other tokens" in (attempts[-1].problem or "")) == is_faulty
