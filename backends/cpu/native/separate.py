"""Native functions that are compiled and cached by themselves, so that only the calls which need one pay for it."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from .cache import compile_entry
from .formats import I64
from .functions import builtin, inlined, link_callees, numba_type, parameter_types
from .structs import StructType, load_field

_ENTRY = types.none, (types.int64,)


class Separate:
    """Decorates a function that native code calls as it calls any other, but through a pointer.

    A kernel that may reach the function in a call must list it in that call's `LaunchSpec.needs`, which loads it. The
    caller passes the address of a struct that holds the arguments and receives the result.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._parameters = inlined(function), parameter_types(function)
        returns = inspect.signature(function).return_annotation
        result = {} if returns is None else {"result": numba_type(returns)}
        self._signature = result.get("result", types.none)(*self._parameters.values())
        self._layout = StructType(f"Arguments({function.__name__})", self._parameters | result)
        # Cached machine code finds the pointer by its symbol, in whichever process loads it.
        self._pointer, self._symbol = ctypes.c_int64(), f"{function.__module__}.{function.__name__}.pointer"
        llvm.add_symbol(self._symbol, ctypes.addressof(self._pointer))
        builtin(self, lambda *given: self._signature, self._emit_call)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"only native code can call {self._function.__name__}")

    def load(self) -> None:
        """Compile the function, or take it from the cache, unless that has been done."""
        if self._pointer.value:
            return

        def call(address: int) -> None:
            """Native only."""

        def entry(address: int) -> None:
            call(address)

        with global_compiler_lock:
            if not self._pointer.value:
                builtin(call, lambda address: types.none(types.int64), self._emit_entry)
                (self._compiled,) = compile_entry(entry, self._function).overloads.values()
                name = self._compiled.fndesc.llvm_func_name
                self._pointer.value = self._compiled.library.get_pointer_to_function(name)

    def _emit_call(self, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        layout, convention, module = self._layout, context.call_conv, builder.module
        struct = cgutils.alloca_once(builder, I64, size=layout.size)
        for (name, kind), value in zip(self._parameters.items(), values, strict=True):
            context.pack_value(builder, kind, value, layout.pointer_to(context, builder, struct, name))
        address = builder.load(module.globals.get(self._symbol) or ir.GlobalVariable(module, I64, self._symbol))
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
            convention.return_user_exc(builder, RuntimeError, (f"the spec's needs lack {self._function.__name__}",))
        entry = builder.inttoptr(address, convention.get_function_type(*_ENTRY).as_pointer())
        status, _ = convention.call_function(builder, entry, *_ENTRY, [builder.ptrtoint(struct, I64)])
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        if "result" in layout.fields:
            return load_field(context, builder, layout, struct, "result")
        return context.get_dummy_value()

    def _emit_entry(self, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        layout, struct = self._layout, builder.inttoptr(values[0], I64.as_pointer())
        arguments = [load_field(context, builder, layout, struct, name) for name in self._parameters]
        own = context.typing_context.resolve_function_type(
            context.typing_context.resolve_value_type(self._function), self._signature.args, {}
        )
        result = context.get_function(self._function, own)(builder, arguments)
        if (kind := layout.fields.get("result")) is not None:
            result = context.cast(builder, result, own.return_type, kind)
            context.pack_value(builder, kind, result, layout.pointer_to(context, builder, struct, "result"))
        link_callees(context)
        return context.get_dummy_value()
