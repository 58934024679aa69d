"""Arguments by name, and launches that are recorded once and then cached."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton.language as tl
from vendor_toolchains import ROOT, run

import portable_sampling as ps
from portable_sampling.ops import FUSED_OPS, OPS, examples
from portable_sampling_backends.collect import functions_in
from portable_sampling_backends.cuda import fused
from portable_sampling_backends.cuda import summary as cuda_summary
from portable_sampling_backends.kernels.common import cached_launch, compiled
from portable_sampling_backends.kernels.common.launch import Runtime, index, kernel, matrix
from portable_sampling_backends.kernels.common.recording import NotCacheable, Placeholder, Recording
from portable_sampling_backends.kernels.sample import draw, summary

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


def phases(second_step):
    first = cuda_summary if second_step is fused else summary
    return {"summarize": first.summarize, "cut_and_draw": second_step.cut_and_draw}


def recorded(launcher, second_step=draw, **given):
    recording = Recording()
    runtime = Runtime(architecture="any", device=CPU, recording=recording, **phases(second_step))
    launcher(runtime, **recording.placeholders(given))
    return recording


def toy(runtime, table, slots, jobs=5):
    runtime.launch(_toy, jobs, {"slots": index(slots)}, table=matrix(table))


def test_the_order_of_named_arguments_does_not_matter():
    recording = recorded(toy, table=TABLE, slots=SLOTS)
    (launch,) = recording.launches
    shown = [recording.arguments[value.source] if isinstance(value, Placeholder) else value for value in launch.args]
    assert (launch.programs, shown) == (5, [5, "table", 3, 3, "slots", 2])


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
    "view",
    [
        lambda t: t[1],
        lambda t: t[:, 1:, 2:],
        lambda t: t[1:].view(torch.int32)[0, 1:],
        lambda t: t.view(6, 4).narrow(0, 2, 3).unsqueeze(1),
        lambda t: t[1].as_strided((2, 2), (4, 1)).select(1, 1),
        lambda t: t[:1].expand(5, 3, 4),
        lambda t: t.flatten()[3:],
    ],
)
def test_a_placeholder_has_the_views_of_its_tensor(view):
    tensor = torch.zeros(2, 3, 4, dtype=torch.int64)
    wanted, got = view(tensor), view(Recording().placeholders({"tensor": tensor})["tensor"])
    assert (got.dtype, tuple(got.shape), got.stride()) == (wanted.dtype, wanted.shape, wanted.stride())
    assert got.offset == wanted.data_ptr() - tensor.data_ptr()
    assert got.data_ptr() % 16 == wanted.data_ptr() % 16


def test_the_tables_of_a_stage_are_read_from_each_call():
    def state():
        return ps.SlotState(temperature=torch.ones(2), seeds=SLOTS, stages={"xtc": {"table": TABLE + 1, "size": 3}})

    recording, later = Recording(), state()
    tables = recording.placeholders({"state": state()})["state"].stages["xtc"]
    name, get = recording.tables[tables["table"].source]
    assert (name, tables["size"]) == ("state", 3) and get(later) is later.stages["xtc"]["table"]


@pytest.mark.parametrize(
    "work", [torch.Tensor.zero_, torch.clone, lambda t: t[[0]], lambda t: t.as_strided((1,), (1,), 2), lambda t: t + 1]
)
def test_a_launcher_that_does_work_of_its_own_runs_once_for_each_call(work):
    done = []

    def launcher(runtime, table):
        work(table)
        done.append(table)

    runtime = Runtime(architecture="any", device=CPU, **phases(draw))
    table = torch.ones(2, 3)
    with mock.patch("portable_sampling_backends.kernels.common.launch.driver"):
        run = runtime.bind(launcher).prepare({"table": table})
        for _ in range(2):
            run({"table": table})
    assert len(done) == 2 and all(each is table for each in done)


@pytest.mark.parametrize(
    "result", [lambda t, new: t, lambda t, new: new[1:], lambda t, new: (new, new), lambda t, new: (new, None)]
)
def test_a_result_that_is_not_an_allocation_of_its_own_cannot_be_cached(result):
    recording = Recording()
    table, new = recording.placeholders({"table": TABLE})["table"], recording.empty(torch.int32, (2,))
    with mock.patch.object(cached_launch, "driver"), pytest.raises(NotCacheable):
        cached_launch.CachedLaunch(recording, result(table, new), CPU)


def test_a_tensor_from_elsewhere_cannot_be_cached():
    with pytest.raises(NotCacheable):
        recorded(lambda runtime, slots: toy(runtime, TABLE, slots), slots=SLOTS)


class Driver:
    def __init__(self, backend):
        self.get_current_target = lambda: SimpleNamespace(backend=backend)


def test_a_variant_depends_on_dtypes_and_the_width_of_integers_but_not_on_sizes():
    def key(backend="cuda", table=TABLE, **given):
        return compiled.variant_key(recorded(toy, table=table, slots=SLOTS, **given).launches[0], Driver(backend))

    large = torch.empty(2**15, 2**15, device="meta")
    assert key() == key(jobs=1) == key(jobs=2**31 - 1) == key(table=large)
    assert len({key(), key(table=TABLE.half()), key(jobs=2**31), key(jobs=2**63)}) == 4
    assert key("hip") == key("hip", table=large[: 2**13]) != key("hip", table=large)


@pytest.mark.parametrize("second_step", [draw, fused])
def test_every_launcher_can_be_recorded(second_step):
    launchers = functions_in("portable_sampling_backends.kernels")
    if second_step is fused:
        launchers |= functions_in("portable_sampling_backends.cuda")
    for name, launcher in launchers.items():
        op = (OPS | FUSED_OPS)[name]
        given = examples.arguments(op, examples.batch(304), examples.Variant(), CPU)
        assert recorded(launcher, second_step, **given).launches, name


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs Triton's compiler")
@pytest.mark.slow
def test_cached_launches_reach_a_mock_driver_as_ordinary_ones_do():
    status, output = run(sys.executable, ROOT / "tests/support/cached_launches.py", "cuda")
    assert status == 0 and output.count(": cached") == 3, output
