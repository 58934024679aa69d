"""A tensor in native code: an address, a format and sizes, so that one compiled kernel serves every dtype and stride.

`view[i]` is an element, or a row of a matrix. An index is never negative, and is checked only under
`NUMBA_BOUNDSCHECK=1`. `view[start:stop]` is always safe: both ends are clamped to the view, and a negative one is 0.
`view.given` is false for an argument that is None, which also has no elements. A matrix has a `width`.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr, models, register_model

from .formats import BFLOAT16, F32, FLOAT16, FLOAT32, I32, I64, INT32, INT64, Format, narrow, widen
from .functions import builtin, primitive


class View(types.Type):  # type: ignore[misc]
    """The words are the address, the format's code, the sizes, and the strides in elements. The last stride is 1."""

    def __init__(self, ndim: int, *formats: Format) -> None:
        self.ndim, self.formats, self.words = ndim, formats, 2 + 2 * ndim
        self.holds_floats = formats[0].dtype.is_floating_point
        super().__init__(f"View{ndim}d({'|'.join(str(each.dtype) for each in formats)})")


@register_model(View)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, view: View) -> None:
        super().__init__(manager, view, ir.ArrayType(I64, view.words))


FLOATS, INTS, LOGIT_ROW = View(1, FLOAT32), View(1, INT32), View(1, FLOAT32, BFLOAT16, FLOAT16)
INDICES = View(1, INT32, INT64)

Floats = Annotated[Any, FLOATS]
Ints = Annotated[Any, INTS]
Longs = Annotated[Any, View(1, INT64)]
Indices = Annotated[Any, INDICES]
LogitRow = Annotated[Any, LOGIT_ROW]
FloatMatrix = Annotated[Any, View(2, FLOAT32)]
IntMatrix = Annotated[Any, View(2, INT32)]
LongMatrix = Annotated[Any, View(2, INT64)]
IndexMatrix = Annotated[Any, View(2, INT32, INT64)]
Logits = Annotated[Any, View(2, *LOGIT_ROW.formats)]
DraftLogits = Annotated[Any, View(3, *LOGIT_ROW.formats)]

_ADDRESS, _CODE, _LENGTH = range(3)


def check_span(context: Any, builder: Any, view: Any, first: Any, count: int) -> None:
    if context.enable_boundscheck:
        for index in (first, builder.add(first, I64(count - 1))):
            cgutils.do_boundscheck(context, builder, index, builder.extract_value(view, _LENGTH))


def access(
    context: Any, builder: Any, kind: View, view: Any, first: Any, count: int, emit: Callable[[Format, Any], Any]
) -> list[Any]:
    """Branch on the format. `emit` gets it and a pointer to a vector of `count` elements, and gives a list."""
    check_span(context, builder, view, first, count)

    def emit_for(each: Format) -> list[Any]:
        elements = builder.inttoptr(builder.extract_value(view, _ADDRESS), each.stored.as_pointer())
        pointer = builder.bitcast(builder.gep(elements, [first]), ir.VectorType(each.stored, count).as_pointer())
        return emit(each, pointer) or []

    if len(kind.formats) == 1:
        return emit_for(kind.formats[0])
    blocks, end = [builder.append_basic_block() for _ in kind.formats], builder.append_basic_block()
    switch, outcomes = builder.switch(builder.extract_value(view, _CODE), blocks[0]), []
    for each, block in zip(kind.formats, blocks, strict=True):
        switch.add_case(I64(each.code), block)
        builder.position_at_end(block)
        outcomes.append(emit_for(each))
        builder.branch(end)
    builder.position_at_end(end)
    merged = [builder.phi(value.type) for value in outcomes[0]]
    for block, values in zip(blocks, outcomes, strict=True):
        for phi, value in zip(merged, values, strict=True):
            phi.add_incoming(value, block)
    return merged


def _advanced(builder: Any, view: Any, elements: Any) -> Any:
    element_bytes = builder.and_(builder.extract_value(view, _CODE), I64(15))
    return builder.add(builder.extract_value(view, _ADDRESS), builder.mul(elements, element_bytes))


def _clamp(builder: Any, value: Any, low: Any, high: Any) -> Any:
    value = builder.select(builder.icmp_signed("<", value, low), low, value)
    return builder.select(builder.icmp_signed(">", value, high), high, value)


def _slice(context: Any, builder: Any, signature: Any, view: Any, span: Any) -> Any:
    span, length = context.make_helper(builder, signature.args[1], span), builder.extract_value(view, _LENGTH)
    start = _clamp(builder, span.start, I64(0), length)
    stop = _clamp(builder, span.stop, start, length)
    view = builder.insert_value(view, _advanced(builder, view, start), _ADDRESS)
    return builder.insert_value(view, builder.sub(stop, start), _LENGTH)


def row_of(context: Any, builder: Any, kind: View, view: Any, index: Any) -> Any:
    check_span(context, builder, view, index, 1)
    _, code, *rest = cgutils.unpack_tuple(builder, view, kind.words)
    sizes, strides = rest[: kind.ndim], rest[kind.ndim :]
    address = _advanced(builder, view, builder.mul(index, strides[0]))
    return cgutils.pack_array(builder, [address, code, *sizes[1:], *strides[1:]])


def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, (view, index) = signature.args[0], values
    if isinstance(signature.args[1], types.SliceType):
        return _slice(context, builder, signature, view, index)
    if kind.ndim > 1:
        return row_of(context, builder, kind, view, index)

    def read(each: Format, pointer: Any) -> list[Any]:
        stored = builder.load(pointer, align=1)
        if kind.holds_floats:
            return [builder.extract_element(widen(context, builder, stored, each), I32(0))]
        return [builder.sext(builder.extract_element(stored, I32(0)), I64)]

    return access(context, builder, kind, view, index, 1, read)[0]


def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, (view, index, value) = signature.args[0], values

    def write(each: Format, pointer: Any) -> None:
        element = value if kind.holds_floats else builder.trunc(value, each.stored)
        lane = builder.insert_element(ir.Constant(ir.VectorType(element.type, 1), None), element, I32(0))
        builder.store(narrow(context, builder, lane, each) if element.type == F32 else lane, pointer, align=1)

    access(context, builder, kind, view, index, 1, write)
    return context.get_dummy_value()


def _element(kind: View) -> Any:
    return types.float32 if kind.holds_floats else types.int64


def _get_signature(kind: Any, index: Any) -> Any:
    if not isinstance(kind, View):
        return None
    if isinstance(index, types.SliceType):
        return kind(kind, types.slice2_type) if kind.ndim == 1 else None
    result = _element(kind) if kind.ndim == 1 else View(kind.ndim - 1, *kind.formats)
    return result(kind, types.int64)


def _set_signature(kind: Any, index: Any, value: Any) -> Any:
    return types.none(kind, types.int64, _element(kind)) if isinstance(kind, View) and kind.ndim == 1 else None


builtin(operator.getitem, _get_signature, _get, View, types.Any)
builtin(operator.setitem, _set_signature, _set, View, types.Any, types.Any)
builtin(
    len,
    lambda kind: types.int64(kind) if isinstance(kind, View) else None,
    lambda context, builder, signature, values: builder.extract_value(values[0], _LENGTH),
    View,
)


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = View

    def generic_resolve(self, kind: View, name: str) -> Any:
        return {"given": types.boolean, "code": types.int64, "width": types.int64 if kind.ndim > 1 else None}.get(name)


lower_getattr(View, "code")(lambda context, builder, kind, view: builder.extract_value(view, _CODE))
lower_getattr(View, "width")(lambda context, builder, kind, view: builder.extract_value(view, _LENGTH + kind.ndim - 1))
lower_getattr(View, "given")(
    lambda context, builder, kind, view: builder.icmp_signed("!=", builder.extract_value(view, _CODE), I64(0))
)


@primitive(LOGIT_ROW, LOGIT_ROW, types.int64)
def with_code(builder: Any, logits: Any, code: Any) -> Any:
    """The same logits. Given a constant for the code that they have, `inlined` code keeps only that format's branch."""
    return builder.insert_value(logits, code, _CODE)


@primitive(FLOATS, LOGIT_ROW)
def as_floats(builder: Any, logits: Any) -> Any:
    """Logits that are known to be float32."""
    return logits


@primitive(LOGIT_ROW, FLOATS)
def as_logits(builder: Any, floats: Any) -> Any:
    return floats


@primitive(View(2, *LOGIT_ROW.formats), View(2, FLOAT32))
def as_logit_matrix(builder: Any, floats: Any) -> Any:
    return floats


@primitive(INDICES, INTS)
def as_indices(builder: Any, words: Any) -> Any:
    return words


@primitive(FLOATS, INTS)
def reuse_as_floats(builder: Any, words: Any) -> Any:
    """Scratch words as room for floats."""
    return builder.insert_value(words, I64(FLOAT32.code), _CODE)
