"""A backend implements an op by defining a function of that name in any of its modules."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from portable_sampling.ops import FUSED_OPS, OPS


def functions_in(package: str) -> dict[str, Callable[..., Any]]:
    """The functions named after ops that the package's modules define."""
    found: dict[str, Callable[..., Any]] = {}
    for info in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        members = vars(importlib.import_module(info.name))
        own = [name for name in OPS | FUSED_OPS if getattr(members.get(name), "__module__", None) == info.name]
        found |= {name: members[name] for name in own}
    return found
