"""Tokens never depend on the threads, and no way of using them hangs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_calls import OPS_ON_CPU, draws, normal, run_python
from eager_inputs import arguments, batch, outputs

from portable_sampling.stages.table import StageOps
from portable_sampling_backends.cpu import Cpu
from portable_sampling_backends.cpu.native import kernels, threads
from portable_sampling_conformance.harness.standard import arguments_of
from portable_sampling_conformance.inputs.batches import Batch, Shape

SHARED = [name for name, op in Cpu().implementations("cpu").items() if "jobs" in op.function.parameters]
SHARED.remove("screen_logits")  # Its threads may leave other bounds. tests/decode/head compares its true logits.
CALL = draws(normal(48, 32_000), top_p=0.9)


@pytest.fixture(params=["torch's pool", "our own pool"])
def shared_calls(request, monkeypatch):
    """The number of workers in each call that was shared out."""
    if request.param == "our own pool":
        monkeypatch.setattr(threads, "_openmp", lambda process: None)
    workers, before = [], torch.get_num_threads()

    def run_on_threads(task, argument, count, memory):
        workers.append(count)
        threads.run_on_threads(task, argument, count, memory)

    monkeypatch.setattr(kernels, "run_on_threads", run_on_threads)
    torch.set_num_threads(1)
    yield workers
    torch.set_num_threads(before)


def repetitive_histories():
    history = torch.randint(50, (12, 70_000), generator=torch.Generator().manual_seed(0)).int()
    settings = {"max_drafts": 4, "max_depth": 8, "max_spec_factor": 2.0, "min_token_prob": 0.1}
    return {"slots": torch.arange(12), "history": history, "lengths": torch.full((12,), 60_000).int(), **settings}


def with_side_outputs(values):
    """Every side output, in every mode, of a draw that verifies a draft model's drafts."""
    side = {"k": 3, "entropy": True, "sampling_mask": True, "modes": torch.arange(12).int() % 3}
    return arguments("sample", values) | side | {"draft_logits": normal(12, 70_000)[:, None]}


@pytest.mark.parametrize("name", SHARED)
def test_any_number_of_threads_gives_the_same_bits(name, shared_calls):
    sizes = {"rows": 24, "num_slots": 12, "requests": 12, "most_drafts": 1}
    values, results = repetitive_histories() if name == "suffix_drafts" else batch(3, 70_000, **sizes), []
    if name in vars(StageOps) or name.startswith(("replay_", "mark_")):
        values = arguments_of(name, Batch(Shape(vocab=70_000, rows=24, history=70_000), "threads"))
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        given = with_side_outputs(values) if name == "sample_and_score" else arguments(name, values)
        results.append(outputs(getattr(OPS_ON_CPU, name)(**given), given))
    assert len(shared_calls) == 2
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0, equal_nan=True)


def test_only_a_large_call_is_shared_and_among_no_more_than_torchs_threads(shared_calls):
    for count in (1, 3, 64):
        torch.set_num_threads(count)
        OPS_ON_CPU.sample(**CALL)
        OPS_ON_CPU.sample(**draws(CALL["logits"][:8]))
    assert shared_calls == [3, 5]


def test_python_threads_sample_at_once_beside_torchs_own_work(shared_calls):
    wanted = OPS_ON_CPU.sample(**CALL).tokens

    def work(_):
        torch.set_num_threads(2)
        return [OPS_ON_CPU.sample(**CALL | {"logits": CALL["logits"] * 1}).tokens for _ in range(10)]

    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(tokens, wanted) for results in pool.map(work, range(3)) for tokens in results)
    assert shared_calls == [2] * 30


def test_python_threads_do_not_share_the_scratch_of_small_calls():
    calls = [draws(logits, top_p=0.5) for logits in CALL["logits"].split(16)]
    wanted = [OPS_ON_CPU.sample(**call).tokens.tolist() for call in calls]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda call: OPS_ON_CPU.sample(**call).tokens.tolist(), calls * 50)) == wanted * 50


FORKING = """
import os, signal, torch
torch.set_num_threads(2)
logits = torch.randn(48, 32_000, generator=torch.Generator().manual_seed(32_000)) * 2  # Starts torch's pool.

def tokens():
    from cpu_calls import OPS_ON_CPU, draws
    return OPS_ON_CPU.sample(**draws(logits, top_p=0.9)).tokens.tolist()

def in_child(then):
    if (child := os.fork()) == 0:
        signal.alarm(300)
        print(tokens(), flush=True)
        then()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

in_child(lambda: None)  # Before the backend is imported.
print(tokens(), flush=True)
in_child(lambda: in_child(lambda: None))  # After it has used torch's pool, and then its own.
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_samples_on_several_threads():
    wanted = str(OPS_ON_CPU.sample(**CALL).tokens.tolist())
    assert run_python(FORKING).count(wanted) == 4
