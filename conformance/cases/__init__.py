"""The cases. Every module here is imported, so adding one is all that it takes."""

import functools
import importlib
import pkgutil

from ..harness.case import CASES, Case


@functools.cache
def all_cases() -> dict[str, Case]:
    """Every case by id, in order."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    for name in ("pairs", "every_option", "row_shapes"):
        importlib.import_module(f"{__name__}.generated.{name}")
    return dict(sorted(CASES.items()))
