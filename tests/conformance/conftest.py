import os
from pathlib import Path

import pytest


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    """An empty current folder, and workers that find the backends of `tests/support`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=os.pathsep)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
