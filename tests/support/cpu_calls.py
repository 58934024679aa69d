"""Calls for the `cpu` backend's tests, and their comparison with the reference by the conformance suite's rules."""

import subprocess
import sys
from pathlib import Path

import torch
from planting import environment_with

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.ops.nested import map_tensors
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.matching import Comparison, Got, Tally, assert_matches

OPS_ON_CPU = ps.select("cpu", backend="cpu", strict=True)
all_cases()  # They bring each op's rules for matching.


def assert_matches_reference(name, **given):
    """No token may need the rounding margin."""
    ours, theirs = (map_tensors(given, lambda x: x.new_empty_strided(x.shape, x.stride()).copy_(x)) for _ in range(2))
    got, tally = Got(getattr(OPS_ON_CPU, name)(**ours), ours), Tally()
    assert_matches(Comparison(name, given, got, Got(OPS[name].reference(**theirs), theirs), tally))
    assert tally.excused == 0


def draws(logits, **settings):
    """`sample`'s arguments, with one request that draws at a new position in each row."""
    fields = {name: torch.tensor([value]) for name, value in ({"temperature": 1.0} | settings).items()}
    return {
        "logits": logits,
        "slots": torch.zeros(len(logits), dtype=torch.int64),
        "positions": torch.arange(len(logits)),
        "state": ps.SlotState(seeds=torch.tensor([-77]), **fields),
    }


def normal(rows, vocab, deviation=2.0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(vocab)) * deviation


def run_python(code, **variables):
    """What a new process prints, with its warnings. It can import this folder's modules."""
    environment = environment_with({"PYTHONPATH": Path(__file__).parent} | variables)
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr
