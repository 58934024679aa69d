"""A backend implements an op by marking a function of that name with `@implements`, in any of its modules."""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from portable_sampling.ops import FUSED_OPS, OPS

Function = TypeVar("Function", bound=Callable[..., Any])

_ops_by_module: dict[str, list[str]] = defaultdict(list)


def implements(function: Function) -> Function:
    """Marks a function as its package's implementation of the op with the same name, and returns it unchanged."""
    name, module = function.__name__, function.__module__
    if name not in OPS and name not in FUSED_OPS:
        raise ValueError(f"{module}.{name} is marked as an op's implementation, but no op is called {name!r}")
    _ops_by_module[module].append(name)
    return function


def functions_in(package: str) -> dict[str, Callable[..., Any]]:
    """The marked functions of the package's modules, by op."""
    found: dict[str, Callable[..., Any]] = {}
    for info in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        module = importlib.import_module(info.name)
        own = {name: getattr(module, name) for name in _ops_by_module[info.name]}
        if twice := sorted(own.keys() & found.keys()):
            raise ValueError(f"{twice[0]} is implemented by both {found[twice[0]].__module__} and {info.name}")
        found |= own
    return found
