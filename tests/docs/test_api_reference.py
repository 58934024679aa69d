"""docs/reference.md cannot drift from the code."""

import dataclasses
import runpy
from pathlib import Path

import pytest

import portable_sampling as ps

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "api_reference.py"))


@pytest.fixture(scope="module")
def page():
    return SCRIPT["render"]()


def section(page, name):
    return page.partition(f"\n### {name}\n")[2].partition("\n### ")[0]


def test_the_page_is_current(page):
    assert SCRIPT["PAGE"].read_text(encoding="utf-8") == page, "run `make docs`"


def test_every_exported_name_has_a_section(page):
    assert [name for name in ps.__all__ if not section(page, name)] == []


def test_inherited_methods_and_fields_are_listed(page):
    methods = [name for name in dir(ps.Sampler) if name[0] != "_" and callable(getattr(ps.Sampler, name))]
    assert [name for name in methods if f"#### Sampler.{name}\n" not in page] == []
    for cls in (ps.SamplingParams, ps.StepOutput, ps.Delta):
        fields = [field.name for field in dataclasses.fields(cls) if field.name[0] != "_"]
        assert [name for name in fields if f"| `{name}` |" not in section(page, cls.__name__)] == []


@dataclasses.dataclass
class Example:
    """A summary.

    Args:
        size: a meaning that
            continues: here.

    Example:
        Example(size=3)
    """

    #: A comment
    #: on two lines.
    size: int | None = 2
    plain: str = "a"  #: A comment at the end.


def test_docstrings_and_comments_become_markdown():
    definition = SCRIPT["Definition"].of(Example)
    assert SCRIPT["description"](definition.node) == (
        "A summary.\n\n**Args**\n\n- `size`: a meaning that\n    continues: here.\n\n**Example**\n\n    Example(size=3)"
    )
    assert SCRIPT["attribute_table"](Example, list(SCRIPT["attributes"](definition))).splitlines()[2:] == [
        r"| `size` | `int \| None` | `2` | A comment on two lines. |",
        "| `plain` | `str` | `'a'` | A comment at the end. |",
    ]
