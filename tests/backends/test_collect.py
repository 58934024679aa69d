"""A backend's ops are the functions that it marks, and a slip in marking them is an error."""

import importlib
import pkgutil
import sys

import pytest

from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling_backends.collect import functions_in

MARKED = "from portable_sampling_backends.collect import implements\n@implements\ndef {}(): ...\n"


@pytest.fixture
def collect(tmp_path, monkeypatch):
    """Collects from a package with these modules."""

    def run(**modules):
        (tmp_path / tmp_path.name).mkdir()
        for name, source in {"__init__": "", **modules}.items():
            (tmp_path / tmp_path.name / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return functions_in(tmp_path.name)

    return run


def test_only_marked_functions_are_collected(collect):
    found = collect(one=MARKED.format("entropy"), two="from .one import entropy\ndef sample(): ...")
    assert {name: function.__module__.partition(".")[2] for name, function in found.items()} == {"entropy": "one"}


def test_a_renamed_implementation_raises(collect):
    with pytest.raises(ValueError, match=r"one\.entropies is marked .* no op is called 'entropies'"):
        collect(one=MARKED.format("entropies"))


def test_two_implementations_of_one_op_raise(collect):
    with pytest.raises(ValueError, match=r"entropy is implemented by both \w+\.one and \w+\.two"):
        collect(one=MARKED.format("entropy"), two=MARKED.format("entropy"))


@pytest.mark.parametrize("folder", ["eager", "cpu.ops", "kernels", "cuda"])
def test_no_function_named_after_an_op_is_left_unmarked(folder):
    package = importlib.import_module(f"portable_sampling_backends.{folder}")
    marked = functions_in(package.__name__)
    modules = [sys.modules[info.name] for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    named = {
        name
        for module in modules
        for name in OPS | FUSED_OPS
        if getattr(vars(module).get(name), "__module__", None) == module.__name__
    }
    assert named and named == marked.keys()
