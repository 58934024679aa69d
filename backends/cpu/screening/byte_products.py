"""Dot products of a block's 8-bit codes with rounded hidden states, in the best instructions that the processor has."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from portable_sampling.ops.coarse_copy import BLOCK, CODE_OFFSET

from ..native.formats import F32, I16, I32, I64, filled
from ..native.functions import builtin
from ..native.vectors import LANES, call_llvm, spread
from ..native.views import FLOATS, INTS, access

#: One pass over a block serves one hidden state, or one of these numbers of them.
ROWS, MOST_ROWS = 4, 8
_BYTE = ir.IntType(8)
_READ_INTO_L2 = 0, 2, 1


def _as_lanes(builder: Any, words: Any, element: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(element, words.type.count * 32 // element.width))


def _vnni(builder: Any, sums: Any, codes: Any, words: Any) -> Any:
    return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, codes, words)


def _avx2(builder: Any, sums: Any, codes: Any, words: Any) -> Any:
    operands = _as_lanes(builder, codes, _BYTE), _as_lanes(builder, words, _BYTE)
    pairs = call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *operands)
    return builder.add(sums, call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, filled(pairs, 1)))


def _neon(builder: Any, sums: Any, codes: Any, words: Any) -> Any:
    codes = _as_lanes(builder, codes, _BYTE)
    operands = builder.xor(codes, filled(codes, -CODE_OFFSET)), _as_lanes(builder, words, _BYTE)
    return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


def _portable(builder: Any, sums: Any, codes: Any, words: Any) -> Any:
    def halves(x: Any) -> tuple[Any, Any]:
        """The two signed halves of each lane."""
        shift = filled(x, x.type.element.width // 2)
        return builder.ashr(builder.shl(x, shift), shift), builder.ashr(x, shift)

    codes = _as_lanes(builder, codes, I16)
    unsigned = builder.and_(codes, filled(codes, 255)), builder.lshr(codes, filled(codes, 8))
    pairs = builder.add(*map(builder.mul, unsigned, halves(_as_lanes(builder, words, I16))))
    return builder.add(sums, builder.add(*halves(builder.bitcast(pairs, sums.type))))


class Route(NamedTuple):
    #: Adds the four products of each lane's bytes to that lane's sum.
    emit: Callable[[Any, Any, Any, Any], Any]
    #: The lanes of one register.
    lanes: int
    #: The largest magnitude of a rounded coordinate. With 64, two products still fit in 16 bits.
    levels: int
    #: What the instructions leave added to each code.
    code_offset: int = CODE_OFFSET
    #: For more rows than this, the float32 product is quicker.
    most_rows: int = 2**31


def route_for(triple: str, processor: str, features: str) -> Route:
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")) and ("dotprod" in has or processor.startswith("apple")):
        return Route(_neon, lanes=4, levels=127, code_offset=0)
    if has & {"avx512vnni", "avxvnni"}:
        return Route(_vnni, lanes=16 if "avx512vnni" in has else 8, levels=127)
    if "avx2" in has:
        return Route(_avx2, lanes=8, levels=64)
    return Route(_portable, lanes=4, levels=64, most_rows=2)


def _constant(field: str) -> Callable[[], int]:
    """Makes a native function that gives one field of the route for which the code is being compiled."""

    def value() -> int:
        raise NotImplementedError("only native code can call this")

    builtin(value, types.int64, lambda context, *_: I64(getattr(route_for(*context.codegen().magic_tuple()), field)))
    return value


register_lanes, levels, code_offset, most_rows = map(_constant, ("lanes", "levels", "code_offset", "most_rows"))


def emit_block_sums(
    builder: Any, route: Route, codes: Any, rows: list[Any], count: Any, sums: Any, ahead: Any, step: Any
) -> None:
    """Write `sums[row * BLOCK + token]` as float32. `codes` and `rows` point to words, and each row has `count`.

    Meanwhile the cache fetches `count * step` words from `ahead` on.
    """
    kind = ir.VectorType(I32, route.lanes)
    # The sums fill half of the registers, of which AVX2 has 16 and the others 32.
    tokens_at_once = min((8 if route.lanes == 8 else 16) // len(rows) * route.lanes, BLOCK)
    for first in range(0, BLOCK, tokens_at_once):
        places = range(first, first + tokens_at_once, route.lanes)
        totals = [[cgutils.alloca_once_value(builder, kind(None)) for _ in places] for _ in rows]
        with cgutils.for_range(builder, count) as loop:
            # Each sweep prefetches its own share, from the front to the back.
            done = builder.add(builder.mul(count, I64(first)), builder.mul(loop.index, I64(tokens_at_once)))
            upcoming = builder.gep(ahead, [builder.udiv(builder.mul(done, step), I64(BLOCK))])
            for line in range(0, tokens_at_once, LANES):
                address = builder.bitcast(builder.gep(upcoming, [I64(line)]), _BYTE.as_pointer())
                call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(I32, _READ_INTO_L2))
            start = builder.gep(codes, [builder.mul(loop.index, I64(BLOCK))])
            pointers = (builder.bitcast(builder.gep(start, [I64(place)]), kind.as_pointer()) for place in places)
            loaded = [builder.load(pointer, align=4) for pointer in pointers]
            for row, own in zip(rows, totals, strict=True):
                words = spread(builder, builder.load(builder.gep(row, [loop.index])), route.lanes)
                for part, total in zip(loaded, own, strict=True):
                    builder.store(route.emit(builder, builder.load(total), part, words), total)
        for row, own in enumerate(totals):
            for place, total in zip(places, own, strict=True):
                _store_sums(
                    builder, builder.load(total), rows[row], count, builder.gep(sums, [I64(row * BLOCK + place)])
                )


def _store_sums(builder: Any, total: Any, row: Any, count: Any, target: Any) -> None:
    """The word after a row's codes holds what the codes' offset has added to each sum."""
    total = builder.sub(total, spread(builder, builder.load(builder.gep(row, [count])), total.type.count))
    floats = ir.VectorType(F32, total.type.count)
    builder.store(builder.sitofp(total, floats), builder.bitcast(target, floats.as_pointer()), align=4)


def block_sums(sums: Any, codes: Any, ahead: int, step: int, *rows: Any) -> None:
    """`emit_block_sums` for views. `ahead` counts words from the start of `codes`, and may lie beyond them."""


def _lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    sums, codes, ahead, step, *rows = values

    def start(kind: Any, view: Any, size: int = 1) -> Any:
        pointer = access(context, builder, kind, view, I64(0), size, lambda _, pointer: [pointer])[0]
        return builder.bitcast(pointer, kind.formats[0].stored.as_pointer())

    count = builder.udiv(context.get_function(len, types.int64(INTS))(builder, [codes]), I64(BLOCK))
    codes, route = start(INTS, codes), route_for(*context.codegen().magic_tuple())
    pointers, target = [start(INTS, row) for row in rows], start(FLOATS, sums, len(rows) * BLOCK)
    emit_block_sums(builder, route, codes, pointers, count, target, builder.gep(codes, [ahead]), step)
    return context.get_dummy_value()


builtin(block_sums, lambda *given: types.none(FLOATS, INTS, types.int64, types.int64, *given[4:]), _lower)
