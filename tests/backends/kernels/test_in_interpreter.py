"""Triton reads TRITON_INTERPRET when it is imported, so the tests marked `interpreter` get a process of their own."""

from pathlib import Path

import pytest
from decode_interpreter import in_interpreter


@pytest.mark.slow
def test_the_marked_tests_of_this_folder_pass():
    assert "[100%]" in in_interpreter("-m", "pytest", "-q", "-m", "interpreter", Path(__file__).parent)
