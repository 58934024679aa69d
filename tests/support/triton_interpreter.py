"""Skipping the tests that need Triton's interpreter where it cannot run."""

import os
from unittest import mock

import pytest

from portable_sampling_backends.triton_builds import Build


def require_interpreter():
    """Skip without Triton, or with a NumPy that is too new for its interpreter."""
    pytest.importorskip("triton")  # Before the variable is set, which would change Triton for this whole process.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        problem = Build("nvidia", "triton", (3, 6)).problem()
    if problem and "NumPy" in problem:
        pytest.skip(problem)
