"""The measurements of steps from hidden states, their file, and where they are shown."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from runpy import run_path

import pytest
import torch
import transformers

import portable_sampling as ps
from portable_sampling_conformance.bench import output_layer
from portable_sampling_conformance.bench.output_layer import Comparison
from portable_sampling_conformance.cli import main

ROOT, SAMPLE = Path(__file__).parents[3], Path(__file__).with_name("samples") / "output-layer-v1.json"


def test_the_interval_holds_the_gain_and_narrows_with_more_rounds():
    rounds = [(30.0, 10.0), (20.0, 10.0), (40.0, 20.0), (30.0, 20.0)]
    few, many = (Comparison.of(rounds * count, "a model", "float32", "greedy", 1) for count in (1, 25))
    assert (few.whole, few.screened, many.rounds) == (30, 15, 100)
    assert few.low < many.low < 2 < many.high < few.high


def test_every_setting_is_checked_and_timed(monkeypatch):
    monkeypatch.setattr(output_layer, "_CACHE_FLUSH_WORDS", 1)
    torch.manual_seed(0)
    weight, states = torch.randn(900, 16), torch.randn(64, 16)
    found = list(output_layer.compare_steps(ps.select("cpu"), "a model", weight, states, [2, 64], 4))
    rounds = [{each.setting: each.rounds for each in found if each.batch == batch} for batch in (2, 64)]
    assert rounds == [dict.fromkeys(output_layer.settings(900), 4), {"top-k and top-p": 2, output_layer.WIDE: 2}]


def test_the_worst_setting_gives_up_screening():
    ops, generator = ps.select("cpu"), torch.Generator().manual_seed(0)
    weight, hidden = torch.randn(8000, 16, generator=generator), torch.randn(8, 16, generator=generator)
    layer, logits = ps.OutputLayer(ops, weight), torch.empty(8, 8000)
    sampler, slots = output_layer.sampler_with(ops, 8000, output_layer.settings(8000)[output_layer.WIDE], 8)
    ops.screen_logits(logits, slots, slots, sampler.state, hidden, **layer.arguments(with_copy=True))
    assert ((logits - layer(hidden)).abs().amax(1) < 1e-4).sum() >= 6


def test_the_manual_names_the_worst_cells(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    extremes, result = run_path(str(ROOT / "tools/head_figures.py"))["extremes"], output_layer.read_layer_speed(SAMPLE)
    costs = (output_layer.WIDE, 1.1), (output_layer.WIDE, 1.4), ("greedy", 0.7), ("min-p", 0.2)
    cells = tuple(replace(result.comparisons[0], setting=name, whole=1.0, screened=cost) for name, cost in costs)
    (text,) = extremes(replace(result, comparisons=cells))
    assert "flat rows takes at most 1.40 times" in text and "other step takes at most 0.70 times" in text


@torch.no_grad()
def test_the_two_decode_loops_agree_and_are_timed():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=999, initializer_range=1.0, **sizes))
    inputs = {"input_ids": (ids := torch.tensor([[0, 0, 5], [3, 4, 5]])), "attention_mask": (ids > 0).long()}
    compare = run_path(str(ROOT / "tools/bench_head.py"))["compare_generation"]
    found = compare("a/model", model.eval(), inputs, ps.select("cpu"), 2)
    assert (found.model, found.batch, found.rounds) == ("model", 2, 2)


def test_the_dashboard_shows_the_newest_run_of_a_version_1_file(tmp_path):
    result = output_layer.read_layer_speed(SAMPLE)
    older = replace(result, created="2020-01-01T00:00:00Z", comparisons=(replace(result.comparisons[0], low=0.5),))
    output_layer.write_layer_speed(tmp_path / "older.json", older)
    assert main(["dashboard", str(SAMPLE), str(tmp_path / "older.json"), "--out", str(tmp_path / "site")]) == 0
    page = (tmp_path / "site/backend-cpu.html").read_text()
    assert "1.25\u00d7 (1.20 to 1.30)" in page and ">40.0<" in page and "0.50 to" not in page
    assert "a &lt;b&gt; model" in page


def test_a_time_of_zero_is_refused():
    with pytest.raises(ValueError, match="must be positive"):
        replace(output_layer.read_layer_speed(SAMPLE).comparisons[0], screened=0.0)


def test_the_manuals_figures_are_those_of_the_stored_results():
    done = subprocess.run([sys.executable, ROOT / "tools/head_figures.py", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
