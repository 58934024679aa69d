"""The ways in which an op's calls differ. The `pairs` cases have every level of each with every level of every other.

Sizes and options follow from the op's signature. `vary`, beside an op's cases, adds the ranges of its settings.
"""

from collections.abc import Iterator
from typing import Any

from portable_sampling.ops import OPS
from portable_sampling.ops import state as fields
from portable_sampling.ops.tensors import INDEX_DTYPES, Layout
from portable_sampling.stages.table import NOT_STANDARD

#: One level of each dimension.
Point = dict[str, str]

OFF, ON, USUAL = "off", "on", "usual"

# The first level of each is the cheapest.
DTYPES = ("bfloat16", "float32", "float16")
INDEX_TYPES = ("int64", "int32")
ROWS = ("few", "one", "hundred", "most")
VOCABS = ("1009", "32000", "262144")
SLOTS = ("few", "scattered", "highest")
HISTORIES = ("24", "140000")
LISTS = ("6", "300")
DRAFTS = ("3", "33")
#: By level: the shapes that a call's rows get in turn. The others stay whole, so that every setting still shows.
ROW_SHAPES = {
    "whole": (),
    "banned-ends": ("banned-start", "", "banned-end"),
    "one-left": ("", "last-left", "", "", "first-left", "", ""),
    "lowest": ("lowest-mask", "", "one-lowest"),
}

_LIST_WIDTHS = {"biased", "allowed", "stops", "word_tokens", "sequence_entries", "n", "capacity"}
#: By option: the one without which it means nothing.
_NEEDS = {
    "parents": ("drafts",),
    "mask_rows": ("mask",),
    "draft_columns": ("draft_logits",),
    "think_close": ("thinking_budgets", "thinking_opened"),
    "stops_while_thinking": ("thinking_opened",),
}
_STATE_OPTIONS = (
    *(("top_k",), ("top_p",), ("min_p",)),
    *(fields.PENALTY_FIELDS, fields.BIAS_FIELDS, fields.ALLOWED_FIELDS, fields.MIN_TOKENS_FIELDS),
    fields.BAD_WORD_FIELDS,
)

#: By argument and level: values to deal out over a table, a function of the batch, or a plain value.
RANGES: dict[str, dict[str, Any]] = {}


def vary(*names: str, **levels: Any) -> None:
    """Give these arguments more levels than the usual one, in every op and stage that has them.

    An argument that the standard batches leave out has no usual level, and gets one named `on`.
    """
    for name in names:
        RANGES[name] = levels


def layouts_of(op: str) -> dict[str, Any]:
    """The kinds of the op's arguments, with its state's fields and its stages' tables in place of the state."""
    kinds = dict(OPS[op].kinds)
    if kinds.pop("state", None):
        kinds |= fields.STATE_LAYOUTS
        for tables in stage_tables().values():
            kinds |= tables
    return kinds


def stage_tables() -> dict[str, dict[str, Layout]]:
    """For the soft cap and each built-in rule, its tables in `SlotState.stages`."""
    return {
        stage.name: {name: kind for name, kind in stage.own.items() if isinstance(kind, Layout)}
        for stage in NOT_STANDARD
    }


def options_of(op: str) -> list[tuple[str, ...]]:
    """The groups of tensors that a call may leave out. Each goes by its first name."""
    definition = OPS[op]
    grouped = {name for group in definition.together for name in group}
    optional = (name for name in definition.defaults if isinstance(definition.kinds[name], Layout))
    options = [*definition.together, *((name,) for name in optional if name not in grouped)]
    if "state" in definition.kinds:
        options += [*_STATE_OPTIONS, *map(tuple, stage_tables().values())]
    return options


def members_of(op: str) -> dict[str, tuple[str, ...]]:
    """The arguments that vary together: those of an option. Every other argument stands alone."""
    options = {option[0]: option for option in options_of(op)}
    grouped = {name for option in options.values() for name in option}
    return {name: (name,) for name in layouts_of(op) if name not in grouped} | options


def dimensions_of(op: str) -> dict[str, tuple[str, ...]]:
    kinds = layouts_of(op)
    layouts = [kind for kind in kinds.values() if isinstance(kind, Layout)]
    axes = {axis for layout in layouts for axis, _ in layout.dims}
    sizes = {
        "dtype": DTYPES * ("logits" in kinds),
        "index type": INDEX_TYPES * any(layout.dtypes == INDEX_DTYPES for layout in layouts),
        "batch": ROWS,
        "vocabulary": VOCABS,
        "row shape": tuple(ROW_SHAPES) * ("logits" in kinds),
        "slots used": SLOTS * ("R" in axes),
        "history size": HISTORIES * ("L" in axes),
        "list size": LISTS * bool(axes & _LIST_WIDTHS),
        "draft size": DRAFTS * ("S" in axes),
    }
    dimensions = {name: levels for name, levels in sizes.items() if levels}
    for name, members in members_of(op).items():
        levels = [level for member in members for level in RANGES.get(member, ())]
        is_switch = kinds[name] is bool or members in options_of(op)
        if levels and ON not in levels:
            dimensions[name] = (*[OFF] * is_switch, USUAL, *dict.fromkeys(levels))
        elif is_switch:
            dimensions[name] = OFF, ON
    return dimensions


def requirements_of(op: str) -> Iterator[tuple[str, str]]:
    """Pairs of dimensions of which the first can be on only if the second is."""
    dimensions = dimensions_of(op)
    for name, needed in _NEEDS.items():
        yield from ((name, other) for other in needed if name in dimensions and other in dimensions)
