"""Run by `make check-ascend`: the check fails when it should, and torch_npu has what the backend calls."""

import ast
import re
import sys
import zipfile

import pytest
import torch
import vendor_npu_ops
from torch.utils._python_dispatch import TorchDispatchMode
from vendor_toolchains import (
    DOES_NOT_COMPILE,
    ROOT,
    command,
    interpreted,
    offline,
    plant,
    python_of,
    run,
    script,
    selection,
)

from portable_sampling.ops import OPS, examples
from portable_sampling_backends.ascend.torch_route import route

pytestmark = pytest.mark.toolchain("ascend")

# Only a tile's noise gets the fault. On longer vectors, Ascend's compiler takes over six minutes to plan its memory.
SIGNED_MULTIPLY = """
    @triton.jit
    def _high_word(a, MULTIPLIER: constexpr):
        if a.numel <= 128:
            high = tl.umulhi(a.to(tl.uint32), tl.full(a.shape, MULTIPLIER, tl.int32).to(tl.uint32)).to(tl.int32)
        else:
            a_low, a_high = a & 0xFFFF, (a >> 16) & 0xFFFF
            inner = a_high * (MULTIPLIER & 0xFFFF) + (((a_low * (MULTIPLIER & 0xFFFF)) >> 16) & 0xFFFF)
            outer = a_low * ((MULTIPLIER >> 16) & 0xFFFF) + (inner & 0xFFFF)
            high = a_high * ((MULTIPLIER >> 16) & 0xFFFF) + ((inner >> 16) & 0xFFFF) + ((outer >> 16) & 0xFFFF)
        return high
"""
LOW_WORD = """
    @triton.jit
    def _high_word(a, MULTIPLIER: constexpr):
        return a * MULTIPLIER
"""
ONE_CHIP = "--chip", "Ascend910B4"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("planted"), SIGNED_MULTIPLY)


def test_a_signed_multiply_passes_the_interpreter_and_fails_the_check(planted):
    status, output = interpreted("ascend", "gumbel_sample", PYTHONPATH=planted)
    assert status == 0, output
    status, output = offline("ascend", "--op", "gumbel_sample", "--quick", *ONE_CHIP, PYTHONPATH=planted)
    assert status == 1, output
    assert "failed (simulated)" in output


def test_select_verifies_and_falls_back_from_ops_that_disagree_or_do_not_compile(tmp_path):
    output = selection("ascend", PYTHONPATH=plant(tmp_path, LOW_WORD, DOES_NOT_COMPILE))
    assert "FallbackWarning: gumbel_sample of backend 'ascend' is not used: failed verification: result" in output
    assert (
        "FallbackWarning: apply_forced_tokens of backend 'ascend' is not used: failed verification: it raised" in output
    )
    assert "no_such_function" in output
    assert re.search(r"gumbel_sample +eager", output)
    assert re.search(r"bitmask +ascend", output)


@pytest.mark.parametrize(
    ("body", "launch", "message"),
    [
        (
            ["tl.store(x, tl.load(x + n, mask=n < 0, other=0))"],
            "[(1,)](x, 2**17, 1)",
            "reads byte 524291 of x, outside",
        ),
        (["tl.store(x + i, 1, mask=i % 2 == tl.program_id(0))"], "[(2,)](x, 2, 1)", "another program also stores to"),
        (
            ["tl.store(x + i, tl.load(x + i) + n)"],
            "[(1,)](x, 2, 1024)",
            "bytes of unified buffer, and there are 196608",
        ),
        (["tl.store(x + i, tl.load(x + tl.load(x + i)))"], "[(1,)](x, 2, 1)", "on the scalar unit: a loop over 128"),
        (["tl.store(x + i, tl.load(x + i).to(tl.int64) * 3 >> 32)"], "[(1,)](x, 2, 1)", "on the scalar unit"),
    ],
    ids=["masked-load", "block-rewrite", "buffer-overflow", "gather", "int64"],
)
def test_each_rule_is_enforced(tmp_path, body, launch, message):
    path = script(tmp_path, body, f"x = torch.zeros(2**17, dtype=torch.int32); faulty{launch}")
    status, output = offline("ascend", "--script", path, *ONE_CHIP)
    assert status == 1
    assert message in output


def test_atomic_or_is_refused(tmp_path):
    path = script(tmp_path, ["tl.atomic_or(x + i, i)"], "faulty[(1,)](torch.zeros(128, dtype=torch.int32), 2, 1)")
    status, output = offline("ascend", "--script", path, "--compile-only", *ONE_CHIP)
    assert status == 1
    assert "takes a lock" in output


@pytest.fixture(scope="module")
def wheel():
    with zipfile.ZipFile(next(ROOT.glob(".venvs/ascend/wheels/torch_npu-*.whl"))) as archive:
        yield archive


@pytest.fixture(scope="module")
def schemas(wheel):
    """Each operator that torch_npu implements. Those that it lists by name alone keep torch's schema."""
    text = "".join(wheel.read(n).decode() for n in wheel.namelist() if re.search(r"npu_native_functions\w*\.yaml", n))
    return {
        found[1].partition("(")[0]: found[1] for found in re.finditer(r"(?:func:|^ +-) ([\w.]+(\(.*)?)$", text, re.M)
    }


def uses(pattern):
    return {name for path in ROOT.glob("backends/ascend/*.py") for name in re.findall(pattern, path.read_text())}


def test_every_native_call_fits_its_schema(schemas):
    """The tests of the torch route run on `SCHEMAS`, so they are the wheel's too."""
    in_source = {name: schemas[name] for name in uses(r"torch\.ops\.npu\.(\w+)")}
    assert in_source == vendor_npu_ops.SCHEMAS
    assert not uses(r"\btorch_npu\.(\w+)\(")


def test_every_function_of_torch_npu_that_is_used_exists(wheel):
    module = ast.parse(wheel.read("torch_npu/npu/__init__.py"))
    exported = next(node.value for node in module.body if ast.unparse(node).startswith("__all__"))
    assert {"is_available"} < uses(r"npu\(\)\.(\w+)") <= set(ast.literal_eval(exported))


def test_the_torch_route_never_falls_back_to_the_cpu(schemas):
    """torch_npu runs an operator that it lacks on the host, which waits for the device."""
    dispatched = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            dispatched.add(func.name())
            return func(*args, **(kwargs or {}))

    values = examples.batch(1040)
    with vendor_npu_ops.registered():
        for name, function in route("Ascend910B4")[0].items():
            given = examples.arguments(OPS[name], values, examples.Variant(), torch.device("cpu"))
            with Recording():
                function(**given)
    composite = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
    missing = [
        name
        for name in dispatched
        if name.partition("::")[2] not in schemas
        and not any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in composite)
    ]
    assert "aten::sort" in dispatched
    assert not missing


@pytest.mark.parametrize(("autoload", "status"), [("1", 2), ("0", 0)])
def test_info_explains_the_real_torch_npu_without_cann(wheel, tmp_path_factory, monkeypatch, autoload, status):
    folder = tmp_path_factory.getbasetemp() / "torch_npu"
    if not folder.exists():
        wheel.extractall(folder)
    for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    result = command(sys.executable, "info", PYTHONPATH=folder, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert result[0] == status, result[1]
    assert "set_env.sh" in result[1]
    assert "Traceback" not in result[1]


def test_cached_launches_reach_the_launcher_as_ordinary_ones_do():
    status, output = run(python_of("ascend"), ROOT / "tests/support/cached_launches.py", "ascend")
    assert status == 0, output
