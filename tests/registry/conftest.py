"""These tests are about choosing, so they choose as on a machine without Numba, where nothing has to compile."""

import pytest

from portable_sampling_backends.cpu import Cpu


@pytest.fixture(autouse=True)
def without_the_cpu_backend(monkeypatch):
    monkeypatch.setattr(Cpu, "unavailable", lambda self, device: "it is left out of these tests")
