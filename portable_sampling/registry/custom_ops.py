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
from ..stages.table import RULES

_NAMESPACE = "portable_sampling"
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool"}
_STAGE_ARGUMENTS = tuple((stage.name, name, kind) for stage in RULES for name, kind in stage.own.items())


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
            parameters += [f"{_stage_type(kind)}? {stage}_{table}" for stage, table, kind in _STAGE_ARGUMENTS]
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


def _stage_type(kind: Layout | type) -> str:
    return "Tensor" if isinstance(kind, Layout) else _SCHEMA_TYPES[kind]


def _flat_state(state: SlotState) -> list[Any]:
    stages = state.stages or {}
    own = [stages[stage].get(name) if stage in stages else None for stage, name, _ in _STAGE_ARGUMENTS]
    return [getattr(state, field) for field in STATE_FIELDS] + own


def _state(values: typing.Iterator[Any]) -> SlotState:
    """The inverse of `_flat_state`. The tensors were checked before they entered the graph."""
    fields = dict(zip(STATE_FIELDS, values, strict=False))
    stages: dict[str, dict[str, Any]] = {}
    for (stage, name, _), value in zip(_STAGE_ARGUMENTS, values, strict=False):
        if value is not None:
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
