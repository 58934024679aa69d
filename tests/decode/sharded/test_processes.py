"""Real processes over gloo on loopback. They start once, and sharded_rank.py says what they do."""

import os
import subprocess
import sys

import pytest
import sharded_rank
import torch
from sharded_rank import SHORT_TIME_OUT, WORLD, generate, serving_batch

import portable_sampling as ps

REFERENCE = ps.select("cpu", backend="reference")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, sharded_rank.__file__]
    processes = [subprocess.Popen([*command, str(rank), str(folder)], env=env) for rank in range(WORLD)]
    try:
        assert [process.wait(600) for process in processes] == [0] * WORLD
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(WORLD)]


@pytest.fixture(scope="module")
def one_process():
    logits, arguments = serving_batch()
    tokens = REFERENCE.sample(logits, **arguments).tokens
    return tokens, REFERENCE.topk_logprobs(logits, tokens, 5)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_processes_give_the_single_process_results(ranks, one_process, size):
    for seen in ranks[:size]:
        assert torch.equal(seen[size]["tokens"], one_process[0])
        torch.testing.assert_close(seen[size]["logprobs"], one_process[1])
        torch.testing.assert_close(seen[size]["logprobs"], ranks[0][size]["logprobs"], rtol=0, atol=0)


def test_a_sampler_without_a_seed_shares_one(ranks):
    seed, _ = ranks[0]["sampler"]
    assert [seen["sampler"] for seen in ranks] == [generate(REFERENCE, seed=seed)] * WORLD


def test_ranks_that_disagree_all_raise_and_can_go_on(ranks):
    refusal = "logits has width = 251, but the VocabShard has width = 250"
    for rank, seen in enumerate(ranks):
        assert seen["other rows"][0] == "ValueError: the ranks disagree: rank 0, 2, 3: rows=2; rank 1: rows=3"
        told = refusal if rank == 2 else f"the ranks disagree: rank 2: refused the call ({refusal})"
        assert seen["other width"][0] == f"ValueError: {told}"
        assert "ranks disagree: rank 0, 1, 2: checksum of the requests=" in seen["other prompt"][0]
        assert seen["no rows"][0] == []
        assert seen["afterwards"][0] == [999, 999]


@pytest.mark.parametrize(("case", "survivors"), [("silent", 3), ("dies inside", 3), ("dies before", 2)])
def test_a_lost_rank_is_an_error_within_the_time_out(ranks, case, survivors):
    for seen in ranks[:survivors]:
        message, seconds = seen[case]
        assert message.startswith("RuntimeError: another rank has died or did not answer")
        assert seconds < 3 * SHORT_TIME_OUT  # The time-out, and room for a busy machine to notice it.


def test_calls_after_a_lost_rank_are_refused(ranks):
    assert all("out of step since an earlier error" in seen["after silence"][0] for seen in ranks[:3])
