"""Each rank's rows in interpreted Triton kernels, which get slices of the slots, masks and row starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from triton_interpreter import require_interpreter

CASES = [f"test_sample_with_every_feature[{seed}]" for seed in (1, 3, 4)] + [
    "test_logprobs[2]",
    "test_the_minimum_length_yields_only_when_no_rank_has_anything_else",
    "test_requests_whose_rows_are_on_several_ranks[0-True]",
]


@pytest.mark.long
def test_in_the_interpreter():
    require_interpreter()
    module = Path(__file__).with_name("test_against_one_device.py")
    env = os.environ | {"TRITON_INTERPRET": "1", "PORTABLE_SAMPLING_BACKEND": "cuda"}
    command = [sys.executable, "-m", "pytest", "-q", *(f"{module}::{case}" for case in CASES)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout
