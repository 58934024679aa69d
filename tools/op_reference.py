"""Write the op reference, the part of docs/ops.md below its marker, from the ops' signatures and docstrings."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path

from portable_sampling.ops import OPS, Op
from portable_sampling.ops.state import STATE_LAYOUTS, SlotState
from portable_sampling.ops.tensors import Layout
from portable_sampling.stages.table import NOT_STANDARD, STAGES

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
            remarks.append("needs " + ", ".join(f"`{other}`" for other in group if other != name))
    return "; ".join(remarks)


def section(op: Op) -> str:
    call = ", ".join(f"{name}={op.defaults[name]!r}" if name in op.defaults else name for name in op.kinds)
    arguments = table(op.kinds, {name: note(op, name) for name in op.kinds})
    return f"### {op.name}\n\n`ops.{op.name}({call})`\n\n{inspect.getdoc(op.reference)}\n\n{arguments}"


def state_section() -> str:
    fields = inspect.signature(SlotState).parameters
    notes = {name: "optional" if field.default is None else "" for name, field in fields.items()}
    return f"## SlotState\n\n{inspect.getdoc(SlotState)}\n\n{table(STATE_LAYOUTS, notes)}"


def stages_section() -> str:
    def names(listed: object) -> str:
        return ", ".join(f"`{name}`" for name in listed)

    lines = ["| Stage | Phase | Op | Turned on by |", "|---|---|---|---|"]
    for stage in STAGES:
        op = f"[`{stage.op.name}`](#{stage.op.name})" if stage.op else "none"
        given = f"`state.stages[{stage.name!r}]`: {names(stage.own)}" if stage in NOT_STANDARD else names(stage.own)
        lines.append(f"| `{stage.name}` | {stage.phase} | {op} | {given} |")
    introduction = (
        "`sample` applies the stages in this order. The last column lists the arguments and the `SlotState` entries\n"
        "that turn each stage on."
    )
    return "\n\n".join(("## The stages", introduction, "\n".join(lines)))


def first_sentence(op: Op) -> str:
    return re.split(r"(?<=\.)\s", inspect.getdoc(op.reference))[0].replace("\n", " ").replace("|", r"\|")


def render(page: str) -> str:
    """The page with its generated part up to date."""
    head, ops = page[: page.index(MARKER)], [OPS[name] for name in sorted(OPS)]
    index = "\n".join(
        ("| Op | What it does |", "|---|---|", *(f"| [`{op.name}`](#{op.name}) | {first_sentence(op)} |" for op in ops))
    )
    return (
        head
        + MARKER
        + "\n"
        + "\n\n".join(("## The ops", index, *map(section, ops), stages_section(), state_section()))
        + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
