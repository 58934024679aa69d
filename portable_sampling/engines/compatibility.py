"""Checks that an engine has the functions and fields that an adapter uses."""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

from packaging.version import InvalidVersion, Version


def is_of_series(version: str, *series: str) -> bool:
    """Return whether the version is in one of these release series. "0.35" includes 0.35.1rc1 and 0.35.0+cpu."""
    try:
        return ".".join(map(str, Version(version).release[:2])) in series
    except InvalidVersion:  # vLLM calls itself "dev" when it runs from a checkout.
        return False


def signature_mismatch(name: str, theirs: Callable[..., Any], ours: Callable[..., Any]) -> str | None:
    """Say why our function cannot replace the engine's, or return None if it can.

    Either function may end with optional arguments that the other lacks.
    """
    found, expected = _parameters(theirs), _parameters(ours)
    shared = min(len(found), len(expected))
    surplus = [*found.values()][shared:] + [*expected.values()][shared:]
    if list(found)[:shared] == list(expected)[:shared] and all(surplus):
        return None
    changes = [f"has a new argument {new}" for new in found if new not in expected]
    changes += [f"lacks the argument {old}" for old in expected if old not in found]
    if changes:
        return f"{name} {' and '.join(changes)}"
    return f"{name} takes its arguments in another order: {', '.join(found)}"


def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Map each parameter's name to whether it is optional."""
    if names := getattr(function, "arg_names", None):  # A Triton kernel has no signature, only a list of names.
        return dict.fromkeys(names, True)
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default is not each.empty for each in parameters if each.kind is not each.VAR_KEYWORD}


def missing_fields(name: str, owner: object, paths: Iterable[str]) -> list[str]:
    """Return a message for each dotted path of attributes that `owner` lacks."""
    problems = []
    for path in paths:
        try:
            operator.attrgetter(path)(owner)
        except AttributeError:
            problems.append(f"{name} has no {path}")
    return problems
