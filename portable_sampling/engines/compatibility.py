"""Whether an engine has the functions and fields that an adapter uses."""

import inspect
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any


def is_of_series(version: str, *series: str) -> bool:
    """The series "0.35" holds 0.35.1 and 0.35.0+cpu."""
    return any(re.match(rf"{re.escape(each)}(?!\d)", version) for each in series)


def signature_mismatch(name: str, theirs: Callable[..., Any], ours: Callable[..., Any]) -> str | None:
    """Either may end with optional arguments that the other lacks."""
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
    """Whether each may be left out. A Triton kernel, or an override of one, has only a list of names."""
    if names := getattr(function, "arg_names", None):
        return dict.fromkeys(names, True)
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default is not each.empty for each in parameters if each.kind is not each.VAR_KEYWORD}


def missing_fields(name: str, owner: object, paths: Iterable[str]) -> list[str]:
    """A complaint for each dotted path of attributes that leads nowhere."""
    problems = []
    for path in paths:
        try:
            operator.attrgetter(path)(owner)
        except AttributeError:
            problems.append(f"{name} has no {path}")
    return problems
