"""docs/ops.md cannot drift from the code."""

import runpy
from pathlib import Path

from portable_sampling.ops import tensors

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "op_reference.py"))
PAGE = SCRIPT["PAGE"].read_text(encoding="utf-8")


def test_the_generated_part_is_current():
    assert SCRIPT["render"](PAGE) == PAGE, "run `make docs`"


def test_the_head_states_the_limits_that_the_checks_enforce():
    head = PAGE.partition(SCRIPT["MARKER"])[0]
    for limit in (tensors.MAX_VOCAB, tensors.MAX_ROWS, tensors.MAX_DRAFTS, tensors.MAX_STRIDE):
        assert f"to {limit:,}" in head
