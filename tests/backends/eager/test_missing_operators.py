"""On an accelerator `eager` uses no operator that the oldest supported MPS or torch_npu lacks."""

import pytest
import torch
from eager_inputs import AsOnAccelerator
from torch.utils._python_dispatch import TorchDispatchMode
from vendor_npu_ops import NOT_ON_NPU

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling_backends.eager.tables import scatter_max

CPU = torch.device("cpu")

# Of the operators that a sampler might reach for, those with no kernel in the `native_functions.yaml` of torch 2.6.0
# for macOS, or in the `npu_native_functions_by_codegen.yaml` of torch_npu 2.6.0. In-place forms count too.
NOT_ON_MPS = {"cummax", "cummin", "index_copy", "kthvalue", "logit", "put", "take", "unique_dim"}
ON_NEITHER = {"_assert_async", "heaviside", "index_reduce", "logcumsumexp", "mode", "nonzero_static", "segment_reduce"}
MISSING_OVERLOADS = {"scatter.reduce", "scatter.value_reduce", "repeat_interleave.Tensor", "round.decimals"}
# MPS refuses these in int64, or computes them in 32 bits.
NOT_IN_INT64 = {"index_add", "scatter_add"}


class MissingOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, overload = func.__name__.split(".")
        name = name.removesuffix("_")
        if name in NOT_ON_MPS | NOT_ON_NPU | ON_NEITHER or f"{name}.{overload}" in MISSING_OVERLOADS:
            self.found.add(name)
        if name in NOT_IN_INT64 and args[0].dtype == torch.int64:
            self.found.add(f"{name} in int64")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("vocab", [304, 5000])
@pytest.mark.parametrize("name", OPS)
def test_eager_dispatches_none(name, vocab):
    function = getattr(ps.select("cpu", backend="eager"), name)
    for optional in (True, False):
        given = examples.arguments(OPS[name], examples.batch(vocab), examples.Variant(optional=optional), CPU)
        with MissingOperators() as missing:
            function(**given)
        assert not missing.found


def test_the_watch_sees_them():
    table, index = torch.zeros(2, dtype=torch.int64), torch.tensor([0, 1])
    with MissingOperators() as missing:
        table.scatter_reduce_(0, index, index, "amax").index_add_(0, index, index).cummax(0)
    assert missing.found == {"scatter_reduce", "index_add in int64", "cummax"}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("count", [0, 1, 7, 500])
def test_scatter_max_is_torchs_reduction(dtype, count):
    generator, limits = torch.Generator().manual_seed(count), torch.iinfo(dtype)
    pool = torch.tensor([limits.min, -3, 0, 1, 2, limits.max - 1, limits.max], dtype=dtype)
    table, values = (pool[torch.randint(len(pool), (size,), generator=generator)] for size in (200, count))
    index = torch.randint(min(count, 200) // 2 + 1, (count,), generator=generator)
    expected = table.scatter_reduce(0, index, values, "amax")
    with AsOnAccelerator():
        scatter_max(table, index, values)
    assert table.equal(expected)
