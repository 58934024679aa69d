"""Being chosen, compiled and cached, wherever the package lies."""

import re
import sys
import types

import llvmlite.binding as llvm
import numba
import pytest
import torch
from cpu_calls import run_python
from planting import copy_backends, swap

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling_backends.cpu import Cpu
from portable_sampling_backends.cpu.native.separate import Separate
from portable_sampling_backends.cpu.ops.dry import list_dry_penalties
from portable_sampling_backends.cpu.ops.xtc import xtc_ceiling
from portable_sampling_backends.cpu.rows.soft_cap import cap_values
from portable_sampling_backends.eager import Eager

FORCE = """
import torch, portable_sampling as ps
logits = torch.ones(1, 3)
ps.select("cpu", backend="cpu").apply_forced_tokens(logits, torch.tensor([1]))
print(logits.tolist())
"""
FORCING = """
    @kernel()
    def apply_forced_tokens(logits: Logits, forced: Indices) -> None:
        for at in range(len(logits)):
            token = forced[at]
            if {guard}:
                ban_all(logits[at])
                logits[at][token] = {value}
"""
FORCED, COMPILING = "[[-inf, 0.0, -inf]]", "compiling the cpu backend's kernels"


def test_it_wins_every_op_on_a_cpu():
    assert dict(ps.select("cpu").providers) == dict.fromkeys(OPS, "cpu")


def test_any_backend_that_outranked_eager_outranks_it():
    assert Cpu.priority == Eager.priority + 1


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (None, "Numba is not installed: install this package's `cpu` extra, or pip install 'numba>=0.65'"),
        (types.SimpleNamespace(__version__="0.61.2"), "Numba 0.61.2 is too old"),
        (
            types.SimpleNamespace(__version__=numba.__version__, config=types.SimpleNamespace(DISABLE_JIT=1)),
            "NUMBA_DISABLE_JIT is set",
        ),
    ],
)
def test_without_a_usable_numba_eager_serves_and_explain_says_why(monkeypatch, module, reason):
    monkeypatch.setitem(sys.modules, "numba", module)
    ops = ps.select("cpu")
    assert ops.backend == "eager" and f"cpu: not used: {reason}" in ops.explain()


@pytest.fixture
def installed(tmp_path):
    """A copy of the backends, and the variables with which a process imports it."""
    package = copy_backends(tmp_path / "site")
    return package, {"PYTHONPATH": package.parent, "XDG_CACHE_HOME": tmp_path / "home", "NUMBA_CACHE_DIR": ""}


def run_and_see_whether_it_compiles(variables):
    printed = run_python(FORCE, **variables)
    assert FORCED in printed
    return COMPILING in printed


@pytest.mark.slow
def test_the_cache_is_used_until_any_source_changes_or_it_is_damaged(installed):
    package, variables = installed
    assert run_and_see_whether_it_compiles(variables)
    assert not run_and_see_whether_it_compiles(variables)
    assert run_and_see_whether_it_compiles(variables | {"NUMBA_BOUNDSCHECK": 1})
    with open(package / "cpu/rows/values.py", "a") as called_by_the_kernel:
        called_by_the_kernel.write("# Changed.\n")
    assert run_and_see_whether_it_compiles(variables)
    for file in package.rglob("*.nbi"):
        file.write_bytes(file.read_bytes()[:20])
    assert run_and_see_whether_it_compiles(variables)
    assert not run_and_see_whether_it_compiles(variables)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only there does XDG_CACHE_HOME name the user's cache")
def test_a_read_only_install_caches_in_the_users_folder_or_nowhere(installed, tmp_path):
    package, variables = installed
    (package / "cpu/ops/__pycache__").touch()  # A file in the way stops root too, as permissions would not.
    assert run_and_see_whether_it_compiles(variables)
    assert not run_and_see_whether_it_compiles(variables)
    assert list((tmp_path / "home").rglob("*.nbc"))
    printed = run_python(FORCE, **variables | {"XDG_CACHE_HOME": package / "cpu/ops/__pycache__"})
    assert FORCED in printed and "set NUMBA_CACHE_DIR to a writable one" in printed


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["token >= 0", "token < logits.width"])
def test_numbas_checks_catch_a_missing_guard(installed, guard):
    """So that a run of the cases with those checks on means something."""
    package, variables = installed
    swap(package / "cpu", FORCING.format(guard=guard, value=0))
    code = FORCE.replace("ones(1, 3)", "ones(2, 3)").replace("[1]", "[3, -1]")
    with pytest.raises(AssertionError, match="IndexError: index is out of bounds"):
        run_python(code, **variables, NUMBA_BOUNDSCHECK=1)


@pytest.fixture(scope="module")
def sample_as_llvm(tmp_path_factory):
    path = tmp_path_factory.mktemp("llvm")
    code = (
        "from portable_sampling_backends.cpu.ops.sampling import sample\n"
        "entry = sample.function.entries[0]\n"
        f"open({str(path / 'sample.ll')!r}, 'w').write(entry.inspect_llvm(entry.signatures[0]))"
    )
    run_python(code, NUMBA_CACHE_DIR=path)  # Code from the cache cannot be inspected.
    return (path / "sample.ll").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("triple", "processor", "instructions"),
    [
        ("x86_64-linux-gnu", "haswell", ("vmaxps.*ymm", "vpmaxsw.*ymm", "vfmadd.*ymm", "vpmuludq.*ymm")),
        ("x86_64-linux-gnu", "skylake-avx512", ("vmaxps.*zmm", "vpmaxsw.*ymm", "vfmadd.*zmm", "vpmuludq.*zmm")),
        ("aarch64-linux-gnu", "neoverse-n1", (r"fcmgt.*\.4s", r"smax.*\.8h", r"fmla.*\.4s", r"umull.*\.2d")),
    ],
)
def test_the_draw_compiles_to_each_instruction_sets_vectors(sample_as_llvm, triple, processor, instructions):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor)
    module = llvm.parse_assembly(sample_as_llvm)
    module.triple, module.data_layout = triple, str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert [pattern for pattern in instructions if not re.search(pattern, assembly)] == []
    assert not re.search(r"__(extend|trunc|gnu_)\w+", assembly), "it calls a runtime library that Numba does not link"


@pytest.mark.slow
def test_a_save_that_fails_halfway_never_revives_the_older_code(installed):
    package, variables = installed
    # Numba names its files by a function's first line, which must be the same for both.
    swap(package / "cpu", FORCING.format(guard="token >= 0", value=0))
    assert run_and_see_whether_it_compiles(variables)
    swap(package / "cpu", FORCING.format(guard="token >= 0", value=7))
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    # Python would cut its own bytecode short too.
    assert "cannot be kept" in run_python(full_disk + FORCE, **variables, PYTHONDONTWRITEBYTECODE=1)
    assert FORCED.replace("0.0", "7.0") in run_python(FORCE, **variables)


def test_a_rule_is_compiled_only_once_it_is_named_or_used(monkeypatch):
    loaded, load = set(), Separate.load
    monkeypatch.setattr(Separate, "load", lambda function: (loaded.add(function), load(function)))
    sampler = ps.Sampler(ps.select("cpu", backend="cpu"), 300, 2, 16, stages=["xtc"])
    sampler.warm_up(torch.float32)
    assert loaded == {xtc_ceiling}
    sampler.step(torch.zeros(1, 300), [sampler.add([1], ps.SamplingParams(dry_multiplier=1.0))])
    assert loaded == {xtc_ceiling, list_dry_penalties}


def test_warm_up_compiles_the_soft_cap_of_a_sampler_that_has_one(monkeypatch):
    loaded, load = set(), Separate.load
    monkeypatch.setattr(Separate, "load", lambda function: (loaded.add(function), load(function)))
    ps.Sampler(ps.select("cpu", backend="cpu"), 300, 2, 16, soft_cap=30).warm_up(torch.float32)
    assert loaded == {cap_values}


def test_an_untested_numba_is_verified(monkeypatch):
    monkeypatch.setattr(numba, "__version__", "1.0.0")
    assert not Cpu().proven("cpu")
