"""The built-in rules, in the check of a peer's draws and in the edits that NumPy makes for a peer."""

import pytest
import torch
from bench_helpers import case, workload

from portable_sampling.ops import OPS
from portable_sampling_conformance.bench.checking import Examiner
from portable_sampling_conformance.bench.peers.numpy_rows import penalizing_windows
from portable_sampling_conformance.bench.routes import Route
from portable_sampling_conformance.harness.outcomes import Failure


def check_a_peer_that_draws_the_runner_up(setting):
    """The best token holds 0.88 of the mass at temperature 1, and 0.95 at 0.7. Top-p is 0.9."""
    inputs = workload(case(setting=setting))
    inputs._pool.rows.fill_(-20)
    inputs._pool.rows[:, :2] = torch.tensor([2.0, 0.0])
    Examiner(inputs).check_peer(Route("runner-up", lambda: torch.ones(inputs.batch, dtype=torch.int64)))


def test_with_the_temperature_last_a_peer_is_held_to_the_cuts_at_temperature_one():
    check_a_peer_that_draws_the_runner_up("temperature-last")
    with pytest.raises(Failure, match="rules out"):
        check_a_peer_that_draws_the_runner_up("top-k-top-p")


def test_numpys_penalty_window_is_the_references():
    inputs = workload(case("apply_penalty_window", "penalty-window"))
    edited, penalize = inputs.logits.clone(), penalizing_windows(inputs)
    OPS["apply_penalty_window"].reference(**inputs.arguments("apply_penalty_window"))
    assert not torch.equal(edited, inputs.logits)
    for index, row in enumerate(edited.numpy()):
        penalize(index, row)
    torch.testing.assert_close(edited, inputs.logits)
