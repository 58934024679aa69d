"""Every Python block of the manual runs, and every relative link leads somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *(?P<ticks>`{3,})(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *(?P=ticks) *$", re.MULTILINE)
LINK = re.compile(r"""\]\(<?([^)\s>]+)|^\[[^\]]+\]: +(\S+)|\b(?:src|href|srcset)="([^"]+)""", re.MULTILINE)


def program(text):
    """A page's Python blocks, each on the lines it has there, so that a traceback points into the page."""
    code = ""
    for block in FENCE.finditer(text):
        if block["language"] in ("python", "py"):
            code += "\n" * (text.count("\n", 0, block.start("code")) - code.count("\n")) + textwrap.dedent(
                block["code"]
            )
    return code


def run_blocks(page, folder):
    (script := folder / f"{page.name}.py").write_text(program(page.read_text(encoding="utf-8")), encoding="utf-8")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name in ("TRITON_INTERPRET", "PORTABLE_SAMPLING_BACKEND"):  # A reader has set neither.
        environment.pop(name, None)
    command = [sys.executable, script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """GitHub's names for the headings."""
    headings = re.findall(r"^#+ +(.+?) *$", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{repeat}" if (repeat := names[:i].count(name)) else name for i, name in enumerate(names)}


def broken_links(page):
    broken = []
    for link in map("".join, LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page)))):
        if (url := urlsplit(link)).scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program(page.read_text(encoding="utf-8"))], ids=lambda page: page.name
)
@pytest.mark.slow
def test_python_blocks_run(page, tmp_path):
    done = run_blocks(page, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links(page):
    assert broken_links(page) == []


def test_a_wrong_page_is_caught(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `title`\n```python\nx = 1\n```\n```sh\n[no](link)\n```\n- item\n  ```python\n  assert x == 2\n  ```\n"
        '[a](page.md#a-title) [b](#gone) [c](gone.md) <img src="gone.png"> `[d](code)` [e](https://example.invalid)\n'
    )
    errors = run_blocks(page, tmp_path).stderr
    assert "line 10" in errors and "AssertionError" in errors
    assert broken_links(page) == ["#gone", "gone.md", "gone.png"]
