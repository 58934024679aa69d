"""Native functions. Their annotations are their Numba signatures, so each compiles once, whatever it is given.

They cannot use `:=`, which Numba fails to type in some loops.
"""

import functools
import inspect
import typing
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numpy as np
from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

Function = TypeVar("Function", bound=Callable[..., Any])

Float32 = Annotated[Any, types.float32]
float32: Any = np.float32

# No reference counts, since nothing is allocated; and no exception for a division by zero.
OPTIONS = {"_nrt": False, "error_model": "numpy"}
# What each function calls, directly or not. Numba would link, and so optimize, each again at every level above it.
_callees: defaultdict[Any, dict[Any, None]] = defaultdict(dict)
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


def numba_type(hint: Any) -> Any:
    """What a plain scalar, an `Annotated` alias or a `Struct` class stands for."""
    if typing.get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    return _SCALARS.get(hint) or hint.numba_type


def parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: numba_type(each.annotation) for name, each in inspect.signature(function).parameters.items()}


def builtin(function: Any, signature_for: Callable[..., Any], emit: Callable[..., Any], *pattern: Any) -> None:
    """Let native code call a function or an operator.

    `signature_for` takes the arguments' types, and gives None to decline. `emit` is Numba's lowering, for `pattern`.
    """

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, keywords: Any) -> Any:
            return None if keywords else signature_for(*args)

    infer_global(function, types.Function(type("Template", (Template,), {"key": function})))
    lower_builtin(function, *(pattern or [types.VarArg(types.Any)]))(emit)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """A function for native code, written as `emit(builder, *values)` in LLVM."""

    def define(emit: Callable[..., Any]) -> Any:
        signature = result(*parameters)
        builtin(emit, lambda *given: signature, lambda context, builder, _, values: emit(builder, *values))
        return emit

    return define


def link_callees(context: Any) -> None:
    """Make the function being compiled self-contained, so that LLVM can inline what it calls and Numba can cache it."""
    context.add_linking_libs(list(_callees.pop(context.active_code_library)))


class _Unoptimized(JITCodeLibrary):  # type: ignore[misc]
    """Holds a function's LLVM code as Numba wrote it.

    Only entry points run, and each is optimized together with all that it calls. Optimizing a function by itself would
    take a quarter of the compile time, and can merge calls whose constant arguments were meant to fold away.
    """

    def _skip(self, *_: Any) -> None:
        pass

    _optimize_functions = _optimize_final_module = _skip

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _define(function: Function, always_inline: bool) -> Function:
    @functools.cache
    def compiled() -> Any:
        flags, context = compiler.Flags(), cpu_target.target_context
        options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": always_inline, **OPTIONS}
        cpu_target.options.parse_as_flags(flags, {"nopython": True, **options})
        flags.no_compile, library = True, _Unoptimized(context.codegen(), function.__qualname__)
        parameters = tuple(parameter_types(function).values())
        result = compiler.compile_extra(context.typing_context, context, function, parameters, None, flags, {}, library)
        library.finalize()
        return result

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        library = compiled().library
        _callees[context.active_code_library] |= {library: None, **_callees[library]}
        return context.call_internal(builder, compiled().fndesc, signature, values)

    builtin(function, lambda *given: compiled().signature, emit)
    return function


def native(function: Function) -> Function:
    """Let native code call this function, by position. It is compiled when a kernel first needs it."""
    return _define(function, always_inline=False)


def inlined(function: Function) -> Function:
    """As `native`, and copied into each caller, where its constant arguments fold away."""
    return _define(function, always_inline=True)
