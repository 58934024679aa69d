"""Write docs/reference.md from the signatures, docstrings and `#:` comments of the public classes and functions."""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portable_sampling.ops import OPS
from portable_sampling.ops.state import STATE_LAYOUTS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
MODULES = ("portable_sampling", "portable_sampling_backends", "portable_sampling.engines.transformers")
HEAD = """\
# Reference

Use this page to look up a public class or function. The other pages explain how they work together, and
[Ops](ops.md) lists the ops.

<!-- `make docs` writes this page from the source. Edit the docstrings and the `#:` comments there. -->"""

_LINE_WIDTH = 100
#: Users get these from the library, so their constructors are internal.
_NOT_CONSTRUCTED = ("Ops", "Request", "Rollouts")
#: Attributes that other modules of the project use, but that are not part of the interface.
_INTERNAL = (
    *(
        f"OutputLayer.{name}"
        for name in ("arguments", "call_signature", "needs_refresh", "notice_changes", "notice_staleness", "screens")
    ),
    "Ops.planner",
    "SlotState.check",
    "SlotState.tensors",
    "SuffixDrafter.ops",
)
#: The attributes that docs/ops.md describes, by class, and the link to their description.
_ON_THE_OPS_PAGE = {
    "Ops": (OPS, "[Ops](ops.md#the-ops) lists the ops, which are attributes too."),
    "SlotState": (STATE_LAYOUTS, "[Ops](ops.md#slotstate) lists the tensor fields, with their shapes and dtypes."),
}
#: A Google-style section of a docstring: its title, and its indented body.
_SECTION = re.compile(r"^(\w+):\n((?:(?: +.*)?(?:\n|\Z))+)", re.MULTILINE)


@dataclass(frozen=True)
class Attribute:
    name: str
    annotation: str
    comment: str


@dataclass(frozen=True)
class Definition:
    """The source of one class or function. Annotations are shown as they are written there, with their aliases."""

    node: Any
    lines: list[str]

    @classmethod
    def of(cls, item: Any) -> "Definition":
        source = textwrap.dedent(inspect.getsource(item))
        return cls(ast.parse(source).body[0], source.splitlines())

    def comment(self, statement: ast.stmt) -> str:
        """The `#:` comment above a statement, or at the end of its line."""
        parts = [self.lines[statement.lineno - 1].partition("#: ")[2]]
        for line in reversed(self.lines[: statement.lineno - 1]):
            if not line.lstrip().startswith("#:"):
                break
            parts.insert(0, line.lstrip().removeprefix("#:").strip())
        return " ".join(filter(None, parts))


def code(node: ast.AST | None) -> str:
    """An annotation as text, without the quotes of a forward reference."""
    if node is None:
        return ""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)


def signature(name: str, function: ast.FunctionDef, with_result: bool = True) -> str:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def shown(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        annotation = f": {code(argument.annotation)}" if argument.annotation else ""
        return f"{stars}{argument.arg}{annotation}" + (f" = {ast.unparse(default)}" if default else "")

    parts = [shown(*pair) for pair in zip(positional, defaults, strict=True) if pair[0].arg not in ("self", "cls")]
    if arguments.vararg or arguments.kwonlyargs:
        parts.append(shown(arguments.vararg, stars="*") if arguments.vararg else "*")
    parts += [shown(*pair) for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    if arguments.kwarg:
        parts.append(shown(arguments.kwarg, stars="**"))
    result = f" -> {code(function.returns)}" if with_result and function.returns else ""
    text = f"{name}({', '.join(parts)}){result}"
    if len(text) > _LINE_WIDTH:
        text = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"
    return f"```text\n{text}\n```"


def description(node: Any) -> str:
    """A docstring as Markdown. Arguments become a list, and an example stays an indented block of code."""

    def section(found: re.Match[str]) -> str:
        title, body = found[1], textwrap.dedent(found[2]).strip()
        if title.startswith("Example"):
            body = textwrap.indent(body, "    ")
        elif title in ("Args", "Attributes", "Raises"):
            body = re.sub(r"^([\w*][\w, *]*): ", r"- `\1`: ", body, flags=re.MULTILINE)
        return f"**{title}**\n\n{body}\n\n"

    return _SECTION.sub(section, ast.get_docstring(node) or "").strip()


def attributes(definition: Definition) -> Iterator[Attribute]:
    """The attributes that a class declares in its body, or sets on `self` in its constructor."""
    constructors = (node for node in definition.node.body if getattr(node, "name", "") == "__init__")
    in_constructor = [statement for constructor in constructors for statement in constructor.body]
    for prefix, statements in (("", definition.node.body), ("self.", in_constructor)):
        for statement in statements:
            if not isinstance(statement, ast.Assign | ast.AnnAssign):
                continue
            target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
            if found := re.fullmatch(re.escape(prefix) + r"([A-Za-z]\w*)", ast.unparse(target)):
                yield Attribute(found[1], code(getattr(statement, "annotation", None)), definition.comment(statement))


def default_of(cls: type, name: str) -> str:
    """The default of a dataclass field or a class attribute, or the value of an enum member, if it is plain data."""
    if dataclasses.is_dataclass(cls):
        value = next((field.default for field in dataclasses.fields(cls) if field.name == name), dataclasses.MISSING)
    else:
        value = getattr(cls, name, dataclasses.MISSING)
    if isinstance(value, enum.Enum):
        return repr(value.value) if isinstance(value, cls) else f"{type(value).__name__}.{value.name}"
    return repr(value) if isinstance(value, int | float | str | tuple | None) else ""


def attribute_table(cls: type, listed: list[Attribute]) -> str:
    """Columns in which every cell is empty are left out."""
    columns = {
        "Attribute": [f"`{each.name}`" for each in listed],
        "Type": [each.annotation and f"`{each.annotation}`" for each in listed],
        "Value" if issubclass(cls, enum.Enum) else "Default": [
            (default := default_of(cls, each.name)) and f"`{default}`" for each in listed
        ],
        "Meaning": [each.comment for each in listed],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)] if listed else []
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def class_section(cls: type, public: list[Any]) -> Iterator[str]:
    """A class with what it inherits from internal classes. A public base class has a section of its own."""
    inherited = {base for parent in cls.__mro__[1:] if parent in public for base in parent.__mro__}
    own = [base for base in cls.__mro__ if base not in inherited and base.__module__.startswith("portable_sampling")]
    definitions = [Definition.of(base) for base in own]

    listed: dict[str, Attribute] = {}
    methods: dict[str, ast.FunctionDef] = {}
    for definition in definitions:
        for attribute in attributes(definition):
            listed.setdefault(attribute.name, attribute)
        for node in definition.node.body:
            if not isinstance(node, ast.FunctionDef):
                continue
            if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
                comment = " ".join((ast.get_docstring(node) or "").split())
                listed.setdefault(node.name, Attribute(node.name, code(node.returns), comment))
            elif node.name not in listed:  # A property's setter is not a method.
                methods.setdefault(node.name, node)

    if "__init__" in methods and cls.__name__ not in _NOT_CONSTRUCTED:
        yield signature(cls.__name__, methods["__init__"], with_result=False)
    elsewhere, link = _ON_THE_OPS_PAGE.get(cls.__name__, ((), ""))
    yield from (description(definitions[0].node), link)

    def is_shown(name: str) -> bool:
        is_internal = name.startswith("_") or f"{cls.__name__}.{name}" in _INTERNAL
        return not is_internal and name not in elsewhere and not any(name in vars(base) for base in inherited)

    yield attribute_table(cls, [each for name, each in listed.items() if is_shown(name)])
    for name, method in methods.items():
        if is_shown(name):
            yield from (f"#### {cls.__name__}.{name}", signature(name, method), description(method))


def render() -> str:
    exported = {}
    for module in map(importlib.import_module, MODULES):
        exported[module.__name__] = {name: getattr(module, name) for name in module.__all__}
    public = [item for items in exported.values() for item in items.values()]

    parts = [HEAD]
    for module_name, items in exported.items():
        parts += [f"## Module `{module_name}`", " · ".join(f"[`{name}`](#{name.lower()})" for name in items)]
        for name, item in items.items():
            parts.append(f"### {name}")
            if inspect.isclass(item):
                parts += class_section(item, public)
            else:
                function = Definition.of(item).node
                parts += [signature(name, function), description(function)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
