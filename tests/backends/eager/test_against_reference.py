"""Both of `eager`'s paths give what the references give."""

import pytest
import torch
from eager_inputs import COVERED, PATHS, assert_matches_reference, batch

import portable_sampling as ps

ops = ps.select("cpu", backend="eager")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

pytestmark = [pytest.mark.parametrize("name", COVERED), pytest.mark.parametrize("path", PATHS)]


@pytest.mark.parametrize(("vocab", "seeds"), [(1, 3), (5, 6), (129, 6), (1000, 6), (4224, 6), (9001, 6), (70_001, 2)])
def test_unruly_batches(name, path, vocab, seeds):
    for seed in range(vocab, vocab + seeds):
        values = batch(seed, vocab, dtype=DTYPES[seed // 2 % 3])
        assert_matches_reference(getattr(ops, name), name, values, PATHS[path])


@pytest.mark.parametrize("empty", ["rows", "num_slots", "requests", "most_drafts"])
@pytest.mark.parametrize("vocab", [40, 5000])
def test_empty_dimensions(name, path, empty, vocab):
    assert_matches_reference(getattr(ops, name), name, batch(1, vocab, **{empty: 0}), PATHS[path])
