"""Records that native functions share by pointer."""

import inspect
from itertools import accumulate
from typing import Any, ClassVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model

from .formats import I64
from .functions import numba_type, primitive


class StructType(types.Type):  # type: ignore[misc]
    """A pointer to 64-bit words. A view takes several, and any other field one."""

    mutable = True

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        *offsets, self.size = accumulate((getattr(kind, "words", 1) for kind in fields.values()), initial=0)
        self.offsets = dict(zip(fields, offsets, strict=True))
        super().__init__(name)

    def pointer_to(self, context: Any, builder: Any, struct: Any, name: str) -> Any:
        word = builder.gep(struct, [I64(self.offsets[name])])
        return builder.bitcast(word, context.get_data_type(self.fields[name]).as_pointer())


@register_model(StructType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: StructType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> Any:
        return kind.fields.get(name)


@lower_getattr_generic(StructType)
def load_field(context: Any, builder: Any, kind: StructType, struct: Any, name: str) -> Any:
    return context.unpack_value(builder, kind.fields[name], kind.pointer_to(context, builder, struct, name))


@lower_setattr_generic(StructType)
def _store_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    (kind, given), (struct, value) = signature.args, values
    value = context.cast(builder, value, given, kind.fields[name])
    context.pack_value(builder, kind.fields[name], value, kind.pointer_to(context, builder, struct, name))


class Struct:
    """A subclass's annotations are its fields."""

    numba_type: ClassVar[StructType]

    def __init_subclass__(cls) -> None:
        fields = {name: numba_type(hint) for name, hint in inspect.get_annotations(cls).items()}
        cls.numba_type = StructType(cls.__name__, fields)


def constructor(struct: type[Struct]) -> Any:
    """A native function that gives a struct of zeros. It is on the caller's stack, and ends with that call."""
    words = ir.ArrayType(I64, struct.numba_type.size)

    @primitive(struct.numba_type)
    def construct(builder: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, ir.Constant(words, None)), I64.as_pointer())

    return construct
