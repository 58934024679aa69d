"""Planting a fault in a copy of the backends, by swapping a whole function for another of its name."""

import ast
import os
import shutil
import textwrap
from pathlib import Path

import portable_sampling_backends


def copy_backends(folder):
    """The copy's path. Put `folder` on PYTHONPATH to use it."""
    source = Path(portable_sampling_backends.__file__).parent
    target = folder / portable_sampling_backends.__name__
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))


def environment_with(variables):
    """This process's variables and these. A PYTHONPATH among them goes before the inherited one."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    if "PYTHONPATH" in variables and os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    return environment


def swap(package, replacement):
    """Put `replacement` in the place of the function that it defines last, wherever that is under `package`.

    It sees the names of that function's module. If it calls `real_<name>`, the original is kept under that name.
    """
    replacement = textwrap.dedent(replacement).strip()
    name = ast.parse(replacement).body[-1].name
    found = [(path, node) for path in package.rglob("*.py") for node in _definitions(path, name)]
    assert len(found) == 1, f"{package.name} has {len(found)} functions called {name}"
    [(path, function)] = found

    lines = path.read_text().splitlines()
    first_line = min(node.lineno for node in (function, *function.decorator_list))
    before, after = lines[: first_line - 1], lines[function.end_lineno :]
    function.name = f"real_{name}"
    kept = [ast.unparse(function)] if function.name in replacement else []
    path.write_text("\n".join([*before, *kept, replacement, *after, ""]))


def _definitions(path, name):
    statements = ast.parse(path.read_text()).body
    return [node for node in statements if isinstance(node, ast.FunctionDef) and node.name == name]
