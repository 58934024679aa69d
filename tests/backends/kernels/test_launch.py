"""Arguments by name, and launches that are recorded once and replayed."""

import functools
import os
import sys

import pytest
import torch
import triton.language as tl
from vendor_toolchains import ROOT, run

from portable_sampling.ops import FUSED_OPS, OPS, examples
from portable_sampling_backends.collect import functions_in
from portable_sampling_backends.cuda import fused
from portable_sampling_backends.kernels.common.launch import Runtime, index, kernel, matrix
from portable_sampling_backends.kernels.common.recording import Recording, Unrepeatable
from portable_sampling_backends.kernels.sample import direct

CPU = torch.device("cpu")
TABLE, SLOTS = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)


@kernel()
def _toy(
    jobs: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    slot_step: tl.tensor,
) -> None:
    pass


def recorded(launcher, *args, second_step=direct):
    recording = Recording()
    runtime = Runtime(architecture="any", device=CPU, draw=second_step.draw, cut=second_step.cut, recording=recording)
    recording.run(functools.partial(launcher, runtime), args)
    return recording


def test_the_order_of_named_arguments_does_not_matter():
    recording = recorded(
        lambda runtime, t, s: runtime.launch(_toy, 5, {"slots": index(s)}, table=matrix(t)), TABLE, SLOTS
    )
    ((_, programs, args, _, _),) = recording.launches
    shown = [recording.pointer(value).source.argument if torch.is_tensor(value) else str(value) for value in args]
    assert (programs, shown) == (5, ["5", 0, "3", "3", 1, "2"])


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"table": matrix(TABLE)}, "needs 'slots', 'slot_step'"),
        ({"table": matrix(TABLE), "slot": index(SLOTS)}, "has no argument 'slot'"),
        ({"table": matrix(TABLE), "slots": index(SLOTS), "width": 3}, "got 'width' twice"),
        ({"table": index(SLOTS), "slots": matrix(TABLE)}, "would get the step of 'table' as 'table_stride'"),
        ({"table": (TABLE, 3, 3), "slots": index(SLOTS)}, "cannot take a tuple"),
    ],
)
def test_a_wrong_list_of_arguments_raises(named, message):
    with pytest.raises(TypeError, match=message):
        recorded(lambda runtime: runtime.launch(_toy, 1, **named))


@pytest.mark.parametrize(
    "work", [torch.Tensor.zero_, torch.clone, lambda t: t[[0]], lambda t: t.as_strided((1,), (1,), 2), torch.Tensor.sum]
)
def test_a_launcher_that_does_work_of_its_own_is_not_recorded_and_changes_nothing(work):
    table = torch.ones(2, 3)
    with pytest.raises(Unrepeatable):
        recorded(lambda runtime, table: work(table), table)
    assert table.all()


@pytest.mark.parametrize("second_step", [direct, fused])
def test_the_launchers_of_a_step_can_be_replayed(second_step):
    launchers = functions_in("portable_sampling_backends.kernels")
    if second_step is fused:
        launchers |= functions_in("portable_sampling_backends.cuda")
    names = "begin_step", "sample", "gumbel_sample", "accept_drafts", "end_step", "topk_logprobs", "sample_and_score"
    for name in launchers.keys() & set(names):
        op = (OPS | FUSED_OPS)[name]
        given = op.defaults | examples.arguments(op, examples.batch(304), examples.Variant(), CPU)
        assert recorded(launchers[name], *map(given.get, op.kinds), second_step=second_step).launches


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs Triton's compiler")
@pytest.mark.slow
def test_replayed_launches_reach_a_mock_driver_as_ordinary_ones_do():
    status, output = run(sys.executable, ROOT / "tests/support/replayed_launches.py", "cuda")
    assert status == 0 and output.count("replayed") == 3, output
