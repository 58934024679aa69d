"""What can be shown of the plugins with no engine installed."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from portable_sampling.engines.compatibility import is_of_series, signature_mismatch
from portable_sampling.engines.vllm import layouts, register
from portable_sampling.engines.vllm.tables import Tables
from portable_sampling.ops.rows import earlier_drafts


@pytest.mark.parametrize("setting", [None, "0", ""])
def test_the_vllm_plugin_is_off_until_asked_for_and_refuses_an_unclear_switch(setting, monkeypatch):
    monkeypatch.setitem(sys.modules, "portable_sampling.engines.vllm.attach", None)  # Importing it would raise.
    monkeypatch.delenv("PORTABLE_SAMPLING_VLLM", raising=False)
    if setting is not None:
        monkeypatch.setenv("PORTABLE_SAMPLING_VLLM", setting)
    register()
    monkeypatch.setenv("PORTABLE_SAMPLING_VLLM", "on")
    with pytest.raises(ValueError, match="must be 1 or 0, not 'on'"):
        register()


def test_loading_the_entry_points_imports_no_engine_and_no_backend():
    code = """
import sys, portable_sampling.engines.sglang, portable_sampling.engines.vllm
print(*{"vllm", "sglang", "transformers", "triton", "portable_sampling_backends"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_versions():
    assert all(is_of_series(found, "0.35") for found in ("0.35.0", "0.35.2rc1.dev4", "0.35.0+cpu"))
    assert not any(is_of_series(found, "0.35") for found in ("0.34.9", "0.350.0", "10.35.0", "0135", "dev"))


def test_signatures():
    assert signature_mismatch("f", lambda a, b=1: 0, lambda a, b: 0) is None
    assert (
        signature_mismatch("f", lambda a, b=1: 0, lambda a: 0)
        is signature_mismatch("f", lambda a: 0, lambda a, b=1: 0)
        is None
    )
    assert signature_mismatch("f", lambda a, b, c: 0, lambda a, b: 0) == "f has a new argument c"
    assert signature_mismatch("f", lambda b, a: 0, lambda a, b: 0) == "f takes its arguments in another order: b, a"


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.lists(st.integers(-1, 9), max_size=3), min_size=1, max_size=5))
def test_each_row_sees_the_drafts_before_it_and_none_of_its_neighbours(runs):
    inputs = torch.tensor([token for run in runs for token in (7, *run)])
    offsets = torch.tensor([offset for run in runs for offset in range(len(run) + 1)])
    row_starts = torch.tensor([0] + [len(run) + 1 for run in runs]).cumsum(0).int()
    expected = [run[: min(row, [*run, -1].index(-1))] for run in runs for row in range(len(run) + 1)]
    logits = torch.empty(len(inputs), 10)
    assert earlier_drafts(logits, layouts.drafts_of(inputs, row_starts, 3), row_starts) == expected
    assert earlier_drafts(logits, *layouts.drafts_by_offset(inputs, offsets, 3)) == expected


def test_a_mask_for_a_dropped_draft_has_no_row():
    keys, row_starts = torch.tensor([0, 1, 2, 6, 7, 8]).int(), torch.tensor([0, 2, 3, 6]).int()
    assert layouts.mask_rows(keys, row_starts, 3).tolist() == [0, 1, -1, 3, 4, 5]


def test_vllms_settings_are_followed_whoever_applies_an_admission():
    """A port's sampler may apply its writes itself, without the method that we watch."""

    def buffer(*values, dtype=np.float32):
        return SimpleNamespace(np=(host := np.array(values, dtype)), gpu=torch.tensor(host))

    unused = SimpleNamespace(use_logit_bias=np.zeros(1, bool), use_penalty=np.zeros(1, bool), num_bad_words=buffer(0))
    settings = SimpleNamespace(vocab_size=9, seeds=buffer(0, dtype=np.int64), top_p=buffer(1), min_p=buffer(0))
    sampler = SimpleNamespace(sampling_states=settings, logits_processors=[unused] * 3, req_states=None)
    sampler.thinking_budget_state, tables = SimpleNamespace(enabled=False), Tables(knows_call=False)
    for top_k in (9, 2, 9):
        settings.temperature, settings.top_k = buffer(1), buffer(top_k, dtype=np.int32)
        state = tables.state(sampler, np.arange(1)).state
        assert state.temperature is settings.temperature.gpu
        assert state.top_k is (settings.top_k.gpu if top_k < 9 else None)
