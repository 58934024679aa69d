"""The cases that every op gets: the same sizes, layouts and garbage, and the same demands of serving."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.examples import rare_arguments
from portable_sampling.ops.tensors import MAX_DRAFTS, MAX_ROWS, MAX_VOCAB

from ..inputs.batches import Batch, Shape
from . import sequences, serving
from .case import case
from .context import CaseContext
from .copies import Copies
from .outcomes import Fallback
from .placement import DENSE, Placement

Build = Callable[[Batch], Arguments]

F16, BF16, I32 = torch.float16, torch.bfloat16, torch.int32


@dataclass(frozen=True)
class Variant:
    shape: Shape
    #: The rows on a simulator, where each costs about a tenth of a second.
    few_rows: int
    placement: Placement = DENSE
    quick: bool = False

    def sized_for(self, context: CaseContext) -> Shape:
        """The shape with the rows that the backend can afford, and with the vocabulary of this run of the case."""
        rows = context.scaled(self.shape.rows, self.few_rows)
        return dataclasses.replace(self.shape, vocab=context.vocab(self.shape.vocab), rows=rows)


def _variant(
    vocab: int, rows: int, few_rows: int, placement: Placement = DENSE, quick: bool = False, **rest: Any
) -> Variant:
    return Variant(Shape(vocab=vocab, rows=rows, **rest), few_rows, placement, quick)


_NOT_FINITE = ("holes", "dead", "infinite", "shifted", "holes")
_ODD = Placement(padding=3, offset=1)
# One request has no rows at all.
_PADDED: dict[str, Any] = {"padding_inside": True, "runs": (4, 3, 0, 4, 2, 1), "styles": ("peaked",)}

VARIANTS = {
    "empty-batch": _variant(300, 0, 0, quick=True),
    "v1": _variant(1, 12, 3),
    "v2-float16": _variant(2, 12, 3, dtype=F16),
    "v33-int32": _variant(33, 24, 4, index_dtype=I32),
    "v128-one-row": _variant(128, 1, 1),
    "v129-bfloat16": _variant(129, 24, 4, dtype=BF16),
    "v1000": _variant(1000, 48, 4, quick=True),
    "v4096-peaked-float16": _variant(4096, 32, 4, dtype=F16, styles=("peaked",)),
    "v4099-flat": _variant(4099, 32, 3, styles=("flat",)),
    "v4099-tied-bfloat16": _variant(4099, 32, 4, dtype=BF16, styles=("tied",)),
    "v50257-float16": _variant(50_257, 12, 4, dtype=F16, index_dtype=I32),
    "v151936-bfloat16": _variant(151_936, 8, 2, dtype=BF16, styles=("peaked", "broad", "tied", "flat")),
    "v262144": _variant(262_144, 4, 1, styles=("broad", "flat", "peaked", "tied")),
    "v1048576-bfloat16": _variant(MAX_VOCAB, 2, 1, dtype=BF16, styles=("peaked", "broad")),
    "strided-bfloat16-int32": _variant(777, 32, 4, _ODD, quick=True, dtype=BF16, index_dtype=I32),
    "strided-aligned": _variant(1024, 24, 3, Placement(padding=64)),
    "no-optional-arguments": _variant(515, 24, 3, optional=False),
    "not-finite": _variant(643, 60, 7, styles=_NOT_FINITE),
    "not-finite-float16": _variant(643, 40, 4, _ODD, dtype=F16, styles=_NOT_FINITE),
    "garbage-int64": _variant(421, 120, 12, _ODD, garbage=True),
    "garbage-int32": _variant(421, 120, 8, garbage=True, index_dtype=I32, dtype=BF16),
    "long-lists": _variant(3001, 16, 3, listed=1100, history=5000),
    "no-drafts": _variant(300, 12, 2, drafts=0),
    "most-drafts": _variant(300, 134, 9, drafts=MAX_DRAFTS, runs=(MAX_DRAFTS + 1, 2), styles=("peaked",)),
    "large-batch": _variant(260, 300, 17),
    "padding-inside-requests": _variant(304, 61, 8, dtype=BF16, **_PADDED),
    "one-word": _variant(32_000, 30, 2, dtype=BF16, one_word=True, listed=16, styles=("peaked",)),
}

_TREE: dict[str, Any] = {"rare": True, "drafts": 5, "runs": (6, 3, 7, 1), "styles": ("peaked",)}

# For an op that takes `parents`, `draft_columns` or `top_p_over`, which the variants above leave out.
_RARE_VARIANTS = {
    "v304": _variant(304, 68, 9, quick=True, **_TREE),
    "garbage-int64": _variant(421, 170, 17, _ODD, garbage=True, **_TREE),
    "garbage-int32": _variant(421, 170, 9, garbage=True, index_dtype=I32, dtype=BF16, **_TREE),
    "padding-inside-requests": _variant(304, 68, 0, padding_inside=True, **_TREE),
    "no-drafts": _variant(300, 6, 2, rare=True, drafts=0),
    "most-drafts": _variant(300, 134, 0, rare=True, drafts=MAX_DRAFTS, runs=(MAX_DRAFTS + 1, 2), styles=("peaked",)),
}
_RARE_NAMES = {
    "parents": "tree",
    "draft_columns": "draft-columns",
    "top_p_over": "top-p-over",
    "repeated_after": "repetition",
}

# The variants whose point is neither their vocabulary's size nor their place in memory.
_ALSO_ALIGNED = ("no-optional-arguments", "not-finite", "garbage-int32", "long-lists", "no-drafts", "most-drafts")

# The arguments whose rows are long enough for an engine's offsets to pass 2^31.
_LARGE = ("logits", "counts", "draft_logits", "history", "state.counts")


_BUILDS: dict[str, Build] = {}


def arguments_of(op: str, batch: Batch) -> Arguments:
    """A call of any op that has been covered."""
    return batch.arguments(op, **_BUILDS[op](batch))


def cover(op: str, build: Build = lambda batch: {}) -> None:
    """Give an op the standard cases. `build` makes the arguments that `Batch` does not have, or that must differ."""
    _BUILDS[op] = build

    def make(shape: Shape, label: str) -> Arguments:
        return arguments_of(op, Batch(shape, f"{op} {label}"))

    for name, variant in VARIANTS.items():
        case(op, "differential", name, quick=variant.quick)(partial(_differential, make, name, variant))
    case(op, "differential", "most-rows")(partial(_most_rows, make))
    if "logits" in OPS[op].kinds:
        case(op, "hard", "most-stride")(partial(_most_stride, make))
    for name in _LARGE:
        if name.partition(".")[0] in OPS[op].kinds:
            case(op, "hard", f"32-bit-offsets-{name.replace('.', '-').replace('_', '-')}")(partial(_far, make, name))
    case(op, "serving", "no-host-sync", quick=True)(partial(_serving, serving.no_host_sync, make))
    case(op, "serving", "graph-replay")(partial(_serving, serving.graph_replay, make))
    case(op, "serving", "no-late-compile")(partial(_serving, serving.no_late_compile, make))
    case(op, "serving", "results-outlive-the-next-call")(partial(_serving, serving.results_outlive, make))
    case(op, "serving", "calls-in-a-row")(partial(_serving, sequences.calls_in_a_row, make))
    case(op, "serving", "many-calls")(partial(_serving, sequences.many_calls, make))
    for argument in rare_arguments(OPS[op]) & _RARE_NAMES.keys():
        _cover_rare(op, _RARE_NAMES[argument], make)


def _cover_rare(op: str, prefix: str, make: serving.Make) -> None:
    """These cases are apart, so that a backend without the argument still passes the others."""

    def make_rare(shape: Shape, label: str) -> Arguments:
        return make(dataclasses.replace(shape, rare=True), label)

    for name, variant in _RARE_VARIANTS.items():
        named = f"{prefix}-{name}"
        case(op, "differential", named, quick=variant.quick)(partial(_differential, make, named, variant))
    for check in (serving.no_host_sync, serving.graph_replay, serving.no_late_compile):
        case(op, "serving", f"{prefix}-{check.__name__.replace('_', '-')}")(partial(_serving, check, make_rare))


def _differential(make: serving.Make, name: str, variant: Variant, context: CaseContext) -> None:
    rows = context.scaled(variant.shape.rows, variant.few_rows)
    if variant.shape.rows and not rows:
        raise context.too_slow(f"{variant.shape.rows} rows")
    vocab = variant.shape.vocab
    if name in _ALSO_ALIGNED and "logits" in OPS[context.op].kinds:
        vocab = context.vocab(vocab)
    given = make(dataclasses.replace(variant.shape, rows=rows, vocab=vocab), name)
    try:
        context.check(context.op, variant.placement, **given)
    except Fallback as fallback:  # A kernel with limits would otherwise meet few of these sizes and layouts.
        context.check(context.op, variant.placement, **context.nearest(given))
        raise Fallback(f"{fallback}; it passed on the nearest call that it takes") from None


def _serving(check: Callable[[serving.Make, CaseContext], None], make: serving.Make, context: CaseContext) -> None:
    check(lambda shape, label: context.nearest(make(shape, label)), context)


def _far(make: serving.Make, name: str, context: CaseContext) -> None:
    """The last row of one argument lies beyond the reach of a 32-bit offset."""
    shape = Shape(vocab=context.vocab(300), rows=4, dtype=BF16, index_dtype=I32, runs=(2,), styles=("peaked",))
    given = make(shape, "far")
    if "slots" in given and name != "logits":
        last_slot = Batch(shape, "").num_slots - 1
        slots = given["slots"]
        given["slots"] = torch.where(slots == slots[-1], last_slot, slots.masked_fill(slots == last_slot, -1))
    context.check(context.op, Placement(far=name), **given)


def _most_rows(make: serving.Make, context: CaseContext) -> None:
    """Every row is a live request with a slot of its own."""
    if context.is_slow:
        raise context.too_slow(f"{MAX_ROWS} rows")
    shape = Shape(vocab=130, rows=64, runs=(1,), styles=("peaked",), drafts=1, history=12, padding=False, crowded=True)
    context.check(context.op, Copies(MAX_ROWS // shape.rows), **context.nearest(make(shape, "most rows")))


def _most_stride(make: serving.Make, context: CaseContext) -> None:
    if context.is_slow:
        raise context.too_slow("further calls with 4 GiB of addresses")
    shape = Shape(vocab=300, rows=3, dtype=BF16, runs=(1,), styles=("peaked",), padding=False)
    context.check(context.op, Placement(offset=1, far="logits"), **make(shape, "most stride"))
