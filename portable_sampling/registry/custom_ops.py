"""Custom ops, through which `torch.compile` calls the implementations that it cannot trace, such as kernel launchers.

Each of our ops has one op in `torch.ops.portable_sampling`. Its first argument says which function to run.
"""

import dataclasses
import functools
import itertools
import typing
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import Op
from ..ops.nested import named_tensors
from ..ops.state import STATE_FIELDS, SlotState
from ..ops.tensors import Layout
from ..stages.call import state_of

_NAMESPACE = "portable_sampling"
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool"}
# A schema may have only 64 arguments, so the stages' tables travel as lists, with their names in one string.
_STAGES_SCHEMA = ("Tensor[] stage_tables", "SymInt[] stage_sizes", "str stage_names")


@dataclasses.dataclass(frozen=True)
class _Target:
    key: str
    function: Callable[..., Any]
    fake_impl: Callable[..., Any]


_targets: weakref.WeakValueDictionary[str, _Target] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def as_custom_op(op: Op, function: Callable[..., Any], fake_impl: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` as one node of a graph. `fake_impl` is the op in plain torch, and gives the results' shapes."""
    node, returns = _define(op), _result_type(op)
    target = _Target(str(next(_numbers)), function, fake_impl)
    _targets[target.key] = target
    record: Any = returns if dataclasses.is_dataclass(returns) else None

    def call(**given: Any) -> Any:
        flat = []
        for name, kind in op.kinds.items():
            value = given[name] if name in given else op.defaults[name]
            flat += _flat_state(value) if kind is SlotState else [value]
        result = node(target.key, *flat)
        if record is None:
            return result
        return record(*result) if isinstance(result, tuple) else record(result)

    return call


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library(_NAMESPACE, "FRAGMENT")


@functools.cache
def _define(op: Op) -> Any:
    def run(key: str, *flat: Any) -> Any:
        return _results(_targets[key].function(**_arguments(op, flat)))

    def fake(key: str, *flat: Any) -> Any:
        return _results(_targets[key].fake_impl(**_arguments(op, flat))) if _count_results(op) else None

    _library().define(op.name + _schema(op), tags=(torch.Tag.needs_fixed_stride_order,))
    _library().impl(op.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{op.name}", fake, lib=_library())
    return getattr(getattr(torch.ops, _NAMESPACE), op.name).default


def _schema(op: Op) -> str:
    parameters = ["str target"]
    for position, (name, kind) in enumerate(op.kinds.items()):
        optional = "?" if op.defaults.get(name, ...) is None else ""
        if kind is SlotState:
            parameters += [f"Tensor? {name}_{field}" for field in STATE_FIELDS]
            parameters += _STAGES_SCHEMA
        elif isinstance(kind, Layout):
            parameters.append(f"Tensor{f'(a{position}!)' if name in op.writes else ''}{optional} {name}")
        else:
            parameters.append(f"{_SCHEMA_TYPES[kind]}{optional} {name}")
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * _count_results(op))})"


@functools.cache
def _result_type(op: Op) -> Any:
    return typing.get_type_hints(op.reference)["return"]


def _count_results(op: Op) -> int:
    returns = _result_type(op)
    if dataclasses.is_dataclass(returns):
        return len(dataclasses.fields(returns))
    return 1 if returns is Tensor else len(typing.get_args(returns))


def _arguments(op: Op, flat: tuple[Any, ...]) -> dict[str, Any]:
    values = iter(flat)
    return {name: _state(values) if kind is SlotState else next(values) for name, kind in op.kinds.items()}


def _flat_state(state: SlotState) -> list[Any]:
    entries = [(f"{stage}.{name}", x) for stage, own in (state.stages or {}).items() for name, x in own.items()]
    tables = [(name, x) for name, x in entries if isinstance(x, Tensor)]
    sizes = [(name, x) for name, x in entries if x is not None and not isinstance(x, Tensor)]
    names = " ".join([name for name, _ in tables + sizes])
    return [*(getattr(state, field) for field in STATE_FIELDS), [x for _, x in tables], [x for _, x in sizes], names]


def _state(values: typing.Iterator[Any]) -> SlotState:
    """The inverse of `_flat_state`. The tensors were checked before they entered the graph."""
    fields = dict(zip(STATE_FIELDS, values, strict=False))
    tables, sizes, names = next(values), next(values), next(values)
    stages: dict[str, dict[str, Any]] = {}
    for path, value in zip(names.split(), (*tables, *sizes), strict=True):
        stage, name = path.split(".")
        stages.setdefault(stage, {})[name] = value
    return state_of(fields, stages)


def _results(result: Any) -> Any:
    """The compiler assumes that each result is contiguous and shares its storage with no other tensor."""
    tensors = [
        tensor
        if tensor._base is None and tensor.is_contiguous()
        else tensor.clone(memory_format=torch.contiguous_format)
        for _, tensor in named_tensors(result, "")
    ]
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)
