"""Plugins, as real distributions on `sys.path`."""

import subprocess
import sys

import pytest

import portable_sampling as ps

PLUGIN = """
import portable_sampling as ps
from portable_sampling.ops import OPS

class Plugin(ps.Backend):
    name = {name!r}
    def implementations(self, device):
        return dict(entropy=OPS["entropy"].reference)
    {body}
"""


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    monkeypatch.delenv("PORTABLE_SAMPLING_BACKEND", raising=False)
    modules = []

    def install(name, body="", source=None, distribution=None, entry=None):
        """Each goes in a folder of its own, ahead of the earlier ones."""
        folder = tmp_path_factory.mktemp("site")
        modules.append(module := f"toy_plugin_{len(modules)}")
        (folder / f"{module}.py").write_text(source or PLUGIN.format(name=name, body=body))
        (info := folder / f"{distribution or module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution or module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(
            f"[portable_sampling.backends]\n{entry or f'{name} = {module}:Plugin'}\n"
        )
        monkeypatch.syspath_prepend(folder)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def test_an_installed_plugin_wins_its_op(install):
    install("toy")
    ops = ps.select("cpu")
    assert (ops.backend, ops.providers["entropy"], ops.providers["sample"]) == ("toy", "toy", "eager")
    assert ps.select("cpu", backend="eager").providers["entropy"] == "eager"


def test_priority_decides_and_then_the_name(install):
    install("a_low", "priority = 10")
    install("c_high")
    install("b_high")
    ops = ps.select("cpu")
    assert ops.providers["entropy"] == "b_high" and "ties with c_high" in ops.explain()
    assert ps.select("cpu", backend="a_low").providers["entropy"] == "a_low"


def test_an_interpreted_backend_is_used_only_by_name(install):
    install("toy", "def evidence(self, device): return 'interpreted'")
    assert ps.select("cpu").backend == "eager"
    assert ps.select("cpu", backend="toy").evidence == "interpreted"


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        ({"source": "import a_vendor_sdk"}, "No module named 'a_vendor_sdk'"),
        ({"source": "def ("}, "SyntaxError"),
        ({"source": "raise SystemExit('no licence')"}, "no licence"),
        ({"source": "pass"}, "AttributeError"),
        ({"source": "Plugin = 3"}, "is not a portable_sampling.Backend"),
        ({"body": "name = 'other'"}, "calls itself 'other'"),
        ({"body": "priority = 'high'"}, "not an int"),
        ({"body": "fuses = None"}, "failed to start: TypeError"),
        ({"body": "state_fields = ()"}, "name the stages that its sample applies in fuses"),
        ({"body": "def __init__(self): raise OSError('no driver')"}, "no driver"),
        ({"body": "def unavailable(self, device): return 'pip install toychip'"}, "pip install toychip"),
        ({"body": "def unavailable(self, device): raise OSError('no driver')"}, "no driver"),
        ({"body": "def implementations(self, device): return None"}, "failed to start"),
    ],
)
def test_a_broken_plugin_is_reported_and_only_raises_when_named(install, plugin, reason):
    install("toy", **plugin)
    ops = ps.select("cpu")
    assert ops.backend == "eager" and reason in ops.explain()
    with pytest.raises(ps.BackendError, match=reason):
        ps.select("cpu", backend="toy")


def test_a_malformed_entry_point_file_harms_no_other_backend(install):
    install("toy", entry="a line without an equals sign", distribution="mangled")
    ops = ps.select("cpu")
    assert ops.backend == "eager" and "(mangled): not used: its entry points cannot be read" in ops.explain()


@pytest.mark.parametrize("name", ["eager", "reference"])
def test_a_second_claim_on_a_name_is_reported(install, name):
    install(name)
    ops = ps.select("cpu", backend=name, strict=True)
    assert "its name is taken by portable_sampling" in ops.explain()


def test_only_the_first_of_two_installed_copies_counts(install):
    install("old", distribution="twice")
    install("new", distribution="twice")
    ops = ps.select("cpu")
    assert ops.backend == "new" and "old:" not in ops.explain()


def test_importing_touches_no_device_and_no_vendor_package():
    script = """
import sys, torch

def touched(*args, **kwargs):
    raise AssertionError("a device was touched")

for module in (torch.cuda, torch.xpu, torch.accelerator):
    module.is_available = module.device_count = module._lazy_init = touched
before = set(sys.modules)
import portable_sampling
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"torch"})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["portable_sampling"], done.stderr
