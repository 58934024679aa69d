"""Which rows with top-p alone the Triton kernels screen, and that the cases need the check of their draws.

test_in_interpreter.py runs this module, in a process with TRITON_INTERPRET=1.
"""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import portable_sampling as ps
from portable_sampling.ops.coarse_copy import coarse_copy
from portable_sampling_backends.kernels.screening import launcher
from portable_sampling_backends.kernels.screening.products import SCREENED, WHOLE
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.case import run_case
from portable_sampling_conformance.harness.settings import Settings

pytestmark = pytest.mark.interpreter

HEAVY_TAILS = "heavy-tail", "heavy-tail-with-biases", "heavy-tail-temperature-last"


@pytest.fixture(scope="module")
def ops():
    return ps.select("cpu", backend="cuda", verify=False)


@pytest.fixture
def check(monkeypatch):
    """The latest call's routes before and after its check. Set `is_ignored` to undo what the check decides."""
    seen, check_nuclei = SimpleNamespace(is_ignored=False), launcher._check_nuclei

    def watched(runtime, jobs, mixture, opened, summaries, by_row, keys):
        routes = by_row["routes"]
        seen.before = routes.clone()
        check_nuclei(runtime, jobs, mixture, opened, summaries, by_row, keys)
        seen.after = routes.clone()
        if seen.is_ignored:
            routes.copy_(seen.before)

    monkeypatch.setattr(launcher, "_check_nuclei", watched)
    return seen


def result_of(name, ops):
    return run_case(all_cases()[f"screen_logits/hard/{name}"], ops, Settings(backend="cuda", device="cpu"))


@pytest.mark.parametrize("name", HEAVY_TAILS)
def test_a_heavy_tail_leaves_some_draws_certain_and_others_in_doubt(ops, check, name):
    assert result_of(name, ops).outcome == "passed"
    checked = check.after[check.before == SCREENED.value]
    assert (checked == SCREENED.value).sum() >= 8 and (checked == WHOLE.value).sum() >= 2


@pytest.mark.parametrize("name", HEAVY_TAILS)
def test_a_heavy_tail_changes_a_token_without_the_check(ops, check, name):
    check.is_ignored = True
    assert "a bound was left where it changes the draw" in result_of(name, ops).message


def test_ordinary_rows_settle_few_tokens_and_a_flat_row_gives_up_before_it_settles_any(ops, check):
    generator, rows = torch.Generator().manual_seed(0), torch.arange(4)
    weight, hidden = torch.randn(4096, 32, generator=generator), torch.randn(4, 32, generator=generator) * 0.75
    temperature, top_p = torch.tensor([0.7, 0.8, 1.0, 50.0]), torch.tensor([0.95, 0.5, 0.0, 0.5])
    state, logits = ps.SlotState(temperature=temperature, seeds=rows, top_p=top_p), torch.empty(4, 4096)
    ops.screen_logits(logits, rows, rows, state, hidden, weight, **coarse_copy(weight)._asdict())
    assert check.before.tolist() == check.after.tolist() == [*3 * [SCREENED.value], WHOLE.value]
    settled = ((logits - hidden @ weight.T).abs() < 1e-4).float().mean(1)
    assert (settled[:3] < 0.1).all() and settled[3] == 1
