"""The work of the rules on the history follows the request's own text, even when that text loops.

test_in_interpreter.py runs this module, in a process with TRITON_INTERPRET=1.
"""

import pytest
import torch

pytest.importorskip("triton")

import portable_sampling as ps
from portable_sampling_conformance.offline.costs.step_counts import _counting

pytestmark = pytest.mark.interpreter


def bytes_moved(ops, rule, text, max_len):
    """For one call with no `reach` and no `longest`, as in a captured step."""
    history = torch.zeros(1, max_len, dtype=torch.int32)
    history[0, : len(text)] = torch.tensor(text)
    ints = lambda value: torch.tensor([value], dtype=torch.int32)  # noqa: E731
    given = {"logits": torch.zeros(1, 32), "slots": ints(0), "history": history, "lengths": ints(len(text))}
    with _counting() as accesses:
        if rule == "dry":
            settings = {"dry_multiplier": torch.ones(1), "dry_base": torch.tensor([1.00001])}
            ops.apply_dry(
                **given, **settings, dry_allowed_length=ints(2), dry_last_n=ints(-1), dry_breakers=ints(0)[None]
            )
        else:
            ops.apply_no_repeat_ngram(**given, ngram_size=ints(len(text) // 4), ngram_window=ints(-1))
    assert given["logits"][0, 3] < 0
    return accesses.num_bytes


@pytest.fixture(scope="module")
def ops():
    return ps.select("cpu", backend="cuda", verify=False)


@pytest.mark.parametrize("rule", ["dry", "ngram"])
def test_the_work_is_linear_in_a_text_that_repeats_one_token(ops, rule):
    short, long = (bytes_moved(ops, rule, [3] * (2 * n) + [5] + [3] * n, 3 * n + 1) for n in (1024, 3072))
    assert long < 3.5 * short


@pytest.mark.parametrize("rule", ["dry", "ngram"])
def test_the_work_does_not_depend_on_the_room_in_the_history(ops, rule):
    assert bytes_moved(ops, rule, [3] * 40, 40) == bytes_moved(ops, rule, [3] * 40, 100_000)
