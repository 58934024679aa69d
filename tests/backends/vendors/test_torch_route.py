"""Ascend without Triton: the ops that use torch_npu's operators still give the reference's results."""

import math

import pytest
import torch
import vendor_npu_ops
from eager_inputs import AsOnAccelerator, assert_matches_reference, batch

from portable_sampling_backends.ascend.torch_route import apply_top_k_top_p, route


@pytest.fixture
def called():
    with vendor_npu_ops.registered() as names:
        yield names


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", route("Ascend310P3")[1])
def test_sparse_writes(called, name, dtype):
    function = route("Ascend310P3")[0][name]
    for seed in range(4):
        assert_matches_reference(function, name, batch(seed, 300, dtype=dtype), AsOnAccelerator)
    assert called == (set() if dtype == torch.bfloat16 else {"npu_scatter_nd_update_"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("with_top_k", [False, True])
def test_cuts(called, dtype, with_top_k):
    function = route("Ascend910B4")[0]["apply_top_k_top_p"]
    for seed in range(8):
        values = batch(seed, 300, dtype=dtype) | ({} if with_top_k else {"top_k": None})
        assert_matches_reference(function, "apply_top_k_top_p", values, AsOnAccelerator)
    assert called == (set() if with_top_k else {"npu_top_k_top_p"})


def test_ties_that_the_native_operator_splits_all_stay(called):
    logits, half = torch.tensor([[0.4, 0.2, 0.2, 0.15, 0.05]]).log(), torch.tensor([0.5])
    assert (torch.ops.npu.npu_top_k_top_p(logits, half) > -math.inf).sum() == 2
    apply_top_k_top_p(logits, torch.tensor([0]), torch.ones(1), top_p=half)
    assert (logits > -math.inf).tolist() == [[True, True, True, False, False]]
