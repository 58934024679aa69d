"""Launch shapes follow from what the chip has."""

import sys
import types

import pytest
import torch
from vendor_machines import Device, Machine

from portable_sampling_backends.ascend import Ascend
from portable_sampling_backends.ascend import traits as ascend
from portable_sampling_backends.ascend.chips import block_length, has_triton
from portable_sampling_backends.xpu import Xpu
from portable_sampling_backends.xpu import traits as xpu

KIB = 1024


@pytest.mark.parametrize(
    ("live", "capacity", "width", "length"),
    [
        (16, 192 * KIB, 4, 2048),
        (32, 192 * KIB, 4, 1024),
        (16, 192 * KIB, 2, 4096),
        (12, 192 * KIB, 4, 2048),
        (1, 5, 4, 1),
    ],
)
def test_block_length_leaves_a_margin(live, capacity, width, length):
    assert block_length(live, capacity, width) == length


@pytest.mark.parametrize(("live", "capacity"), [(0, 192 * KIB), (16, 64), (1, -1)])
def test_an_impossible_budget_is_refused(live, capacity):
    with pytest.raises(ValueError, match="blocks"):
        block_length(live, capacity)


def test_ascend_blocks_follow_the_buffer_and_grids_the_cores():
    small, large = ascend.chip_for("chip", 40, 96 * KIB), ascend.chip_for("chip", 48)
    assert (small.block_tiles, small.summary_chunk, small.max_programs) == (8, 512, 40)
    assert (large.block_tiles, large.summary_chunk, large.max_programs) == (16, 1024, 48)


def test_which_ascend_chips_have_triton():
    assert all(map(has_triton, ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9391", "Ascend950PR_9599"]))
    assert not any(map(has_triton, ["Ascend310P3", "Ascend310B1", "Ascend910", "Ascend910B", "Ascend910ProB"]))


@pytest.mark.parametrize(
    "limits",
    [xpu.Limits(), xpu.Limits((8, 16, 32), 512, 64), xpu.Limits((8,), 1024, 56), xpu.Limits((32,), 256, 8)],
)
def test_xpu_shapes_stay_within_the_devices_limits(limits):
    chip = xpu.chip_for("chip", limits, "warp_size")
    assert (width := chip.options["warp_size"]) in limits.sub_group_sizes
    for warps in (chip.block_warps, chip.row_warps):
        assert warps.bit_count() == 1
        assert warps <= limits.max_num_sub_groups
        assert warps * width <= limits.max_work_group_size
        assert warps * width * chip.max_programs < 2**31
    assert min(chip.block_tiles, chip.row_tiles, chip.summary_chunk // 128) >= 1


def test_a_mock_xpu_is_planned_from_its_own_properties(monkeypatch, tmp_path):
    machine = Machine(monkeypatch, tmp_path)
    machine.xpu(sub_group_sizes=[8, 16, 32], max_work_group_size=256)
    machine.triton("intel")
    compiler = types.SimpleNamespace(XPUOptions=types.SimpleNamespace(warp_size=32))
    monkeypatch.setitem(sys.modules, "triton.backends.intel.compiler", compiler)
    device = torch.device("xpu", 0)
    assert Xpu().tuning(device).shape() == {"block_tiles": 8, "row_tiles": 4, "block_warps": 16, "row_warps": 16}
    assert "sample" in Xpu().implementations(device)


def test_a_mock_npu_is_planned_from_its_driver(monkeypatch, tmp_path):
    machine = Machine(monkeypatch, tmp_path)
    machine.npu("Ascend910_9391")
    machine.triton("ascend")
    driver = types.SimpleNamespace(
        utils=types.SimpleNamespace(get_device_properties=lambda index: {"num_vectorcore": 48}),
        get_current_target=lambda: types.SimpleNamespace(arch="Ascend910_9391"),
    )
    monkeypatch.setattr("triton.runtime.driver", types.SimpleNamespace(active=driver))
    assert Ascend().tuning(Device("npu")).architecture == "Ascend910_9391"
    assert "sample" in Ascend().implementations(Device("npu"))
