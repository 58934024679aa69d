"""Write the op reference, the part of docs/ops.md below its marker, from the ops' signatures and docstrings."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path

from portable_sampling.ops import OPS, Op
from portable_sampling.ops.checks import layout_of
from portable_sampling.ops.state import SlotState
from portable_sampling.ops.tensors import Layout

PAGE = Path(__file__).resolve().parents[1] / "docs" / "ops.md"
MARKER = "<!-- `make docs` writes everything below from portable_sampling/ops. Edit the docstrings there. -->\n"


def kind_cells(kind: Layout | type) -> str:
    if isinstance(kind, Layout):
        return f"`{kind.shape}` | {', '.join(str(dtype).removeprefix('torch.') for dtype in kind.dtypes)}"
    return "| [`SlotState`](#slotstate)" if kind is SlotState else f"| `{kind.__name__}`"


def table(kinds: Mapping[str, Layout | type], notes: Mapping[str, str]) -> str:
    rows = (f"| `{name}` | {kind_cells(kind)} | {notes[name]} |" for name, kind in kinds.items())
    return "\n".join(("| Argument | Shape | Type | Notes |", "|---|---|---|---|", *rows))


def note(op: Op, name: str) -> str:
    remarks = ["changed in place"] * (name in op.writes) + ["optional"] * (name in op.defaults)
    for group in op.together:
        if name in group:
            remarks.append("with " + ", ".join(f"`{other}`" for other in group if other != name))
    return "; ".join(remarks)


def section(op: Op) -> str:
    call = ", ".join(f"{name}={op.defaults[name]!r}" if name in op.defaults else name for name in op.kinds)
    arguments = table(op.kinds, {name: note(op, name) for name in op.kinds})
    return f"### {op.name}\n\n`ops.{op.name}({call})`\n\n{inspect.getdoc(op.reference)}\n\n{arguments}"


def state_section() -> str:
    fields = inspect.signature(SlotState).parameters
    kinds = {name: layout_of(field.annotation) for name, field in fields.items()}
    notes = {name: "optional" if field.default is None else "" for name, field in fields.items()}
    return f"## SlotState\n\n{inspect.getdoc(SlotState)}\n\n{table(kinds, notes)}"


def first_sentence(op: Op) -> str:
    return re.split(r"(?<=\.)\s", inspect.getdoc(op.reference))[0].replace("\n", " ").replace("|", r"\|")


def render(page: str) -> str:
    """The page with its generated part up to date."""
    head, ops = page[: page.index(MARKER)], [OPS[name] for name in sorted(OPS)]
    index = "\n".join(
        ("| Op | What it does |", "|---|---|", *(f"| [`{op.name}`](#{op.name}) | {first_sentence(op)} |" for op in ops))
    )
    return head + MARKER + "\n" + "\n\n".join(("## The ops", index, *map(section, ops), state_section())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
