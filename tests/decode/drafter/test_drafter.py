"""The `SuffixDrafter` as an engine uses it."""

import pytest
import torch
from drafter.replay import OneAtATime, ints
from eager_inputs import PATHS, AsOnAccelerator
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import portable_sampling as ps

ops = ps.select("cpu", backend="eager")
reference = ps.select("cpu", backend="reference")

token_lists = st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 2**20 - 1, -1]), max_size=60)
drafter_settings = st.fixed_dictionaries(
    {
        "max_drafts": st.integers(1, 6),
        "max_depth": st.sampled_from([1, 2, 5, 24]),
        "max_spec_factor": st.sampled_from([0.5, 1.0, 3.0]),
        "min_token_prob": st.sampled_from([0.0, 0.1, 0.5, 1.0]),
        "store_tokens": st.sampled_from([0, 1, 7, 100]),
        "excluded_ids": st.sampled_from([(), (2,)]),
    }
)


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(drafter_settings, st.lists(st.lists(token_lists, min_size=1, max_size=3), min_size=1, max_size=4))
def test_any_run_of_look_ups_and_appends_matches_the_reference(path, options, batches):
    ours, defined = ps.SuffixDrafter(ops, **options), ps.SuffixDrafter(reference, **options)
    for rows in batches:
        slots, lengths, prompt_lengths = torch.arange(len(rows)), ints(*map(len, rows)), ints(*range(len(rows)))
        history = ints(*(row + [0] * (64 - len(row)) for row in rows))
        with PATHS[path]():
            drafts = ours.propose(slots, history, lengths)
            ours.remember(slots, history, prompt_lengths, lengths)
        assert drafts.tolist() == defined.propose(slots, history, lengths).tolist()
        defined.remember(slots, history, prompt_lengths, lengths)


def test_the_store_keeps_its_newest_outputs():
    drafter = OneAtATime(ops, store_tokens=40)
    for first in range(0, 2000, 10):
        drafter.finish(list(range(first, first + 9)))
    drafts = [drafter.propose([first, first + 1]) for first in range(1940, 2000, 10)]
    assert drafts == [[], [], [1962, 1963], [1972, 1973], [1982, 1983], [1992, 1993]]


def test_a_store_that_is_off_or_cleared_shares_nothing():
    on, off = OneAtATime(ops, store_tokens=64), OneAtATime(ops, store_tokens=0)
    for drafter in (on, off):
        drafter.finish([1, 2, 3, 4])
    assert (on.propose([1, 2]), off.propose([1, 2])) == ([3, 4], [])
    for drafter in (on, off):
        drafter.drafter.clear()
        assert drafter.propose([1, 2]) == []
    on.finish([1, 2, 5])
    assert on.propose([1, 2]) == [5]


def test_a_drafter_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        drafter = OneAtATime(ops, store_tokens=64)
    drafter.finish([1, 2, 3])
    assert drafter.propose([1]) == [2]


class Work(AsOnAccelerator):
    """The torch ops that run, with the shapes that they make, and those of their inputs unless they only index them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        leaves = tree_leaves((args[1:] if func is torch.ops.aten.index.Tensor else args, result))
        self.calls.append((func, [leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor)]))
        return result


def test_a_look_up_does_the_same_work_whatever_the_size_of_the_store():
    calls, request = [], (ints(0), ints([1, 2, *[0] * 9]), ints(2))
    for size in (2**6, 2**16):
        drafter = OneAtATime(ops, store_tokens=size)
        drafter.finish([1, 2, 3] * (size // 3))
        with Work() as work:
            drafts = drafter.drafter.propose(*request)
        assert drafts[0, :3].tolist() == [3, 1, -1]
        calls.append(work.calls)
    assert calls[0] == calls[1]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_drafts", 0, ValueError),
        ("max_drafts", 65, ValueError),
        ("max_drafts", 2.5, TypeError),
        ("max_depth", 0, ValueError),
        ("max_depth", 65, ValueError),
        ("max_spec_factor", -1, ValueError),
        ("max_spec_factor", float("nan"), ValueError),
        ("min_token_prob", 1.5, ValueError),
        ("min_token_prob", "0.1", TypeError),
        ("store_tokens", -1, ValueError),
        ("store_tokens", 2**24 + 1, ValueError),
        ("store_tokens", True, TypeError),
        ("excluded_ids", [-1], ValueError),
        ("excluded_ids", [2**31], ValueError),
        ("excluded_ids", "3", TypeError),
        ("ops", "cpu", TypeError),
    ],
)
def test_a_bad_setting_is_named(name, value, error):
    with pytest.raises(error, match=name):
        ps.SuffixDrafter(**{"ops": ops, name: value})


STORE = {"store_tokens": ints(0), "store_index": torch.tensor([0]), "store_total": torch.tensor([0])}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_drafts": 65}, "max_drafts must be from 0 to 64"),
        ({"max_depth": 0}, "max_depth must be from 1 to 64"),
        ({"max_spec_factor": float("nan")}, "max_spec_factor must be"),
        ({"min_token_prob": -0.1}, "min_token_prob must be from 0 to 1"),
        ({"store_tokens": ints(0)}, "store_tokens also needs store_index"),
        (STORE | {"store_tokens": ints()}, "store_tokens has 0 entries"),
        (STORE | {"store_total": torch.tensor([0, 0])}, "store_total has 2 entries"),
        ({"history": torch.empty((1, 2**24 + 1), dtype=torch.int32)}, "history has 16777217 tokens per slot"),
    ],
)
def test_the_op_refuses_what_its_keys_could_not_hold(change, message):
    request = {"slots": ints(0), "history": ints([1, 1, 0, 0]), "lengths": ints(2)}
    options = {"max_drafts": 1, "max_depth": 1, "max_spec_factor": 1.0, "min_token_prob": 0.1}
    with pytest.raises(ValueError, match=message):
        ops.suffix_drafts(**request | options | change)
