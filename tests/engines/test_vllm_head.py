"""vLLM with `PORTABLE_SAMPLING_VLLM_HEAD=1` gives the tokens that it gives from its own float32 logits."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from planting import environment_with

from portable_sampling.engines import vllm as plugin

SUPPORT, VOCAB = Path(__file__).parents[1] / "support", 49152
in_vllm = pytest.mark.engine("vllm")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    own = {plugin.SWITCH: "1", plugin.HEAD_SWITCH: "1", "PORTABLE_SAMPLING_BACKEND": "cpu"}
    own |= {"PYTHONPATH": str(SUPPORT), "VLLM_LOGGING_LEVEL": "INFO", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    command = [sys.executable, SUPPORT / "vllm_head.py", folder, folder / "results"]
    done = subprocess.run(
        command, env=environment_with(own), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-9000:]
    return json.loads((folder / "results").read_text()) | {"log": done.stdout}


@in_vllm
@pytest.mark.parametrize("part", ["features", "reloaded", "one row written"])
def test_the_tokens_are_vllms_and_most_logits_are_skipped(run, part):
    ours, theirs = run[part]["ours"], run[part]["theirs"]
    for name, wanted in theirs.items():
        assert (ours[name]["tokens"], ours[name]["finish"]) == (wanted["tokens"], wanted["finish"]), name
        for got, step in zip(ours[name]["logprobs"], wanted["logprobs"], strict=True):
            torch.testing.assert_close(torch.tensor(got), torch.tensor(step), atol=1e-4, rtol=0)
    assert statistics.median(run[part]["true logits"]) < VOCAB / 20
    assert run["log"].count("have changed") == 1


@in_vllm
def test_the_log_has_one_line_on_the_layer(run):
    assert run["log"].count("draws from hidden states, through an output layer of [49152, 128]") == 1
    causes = {"LoRA": "LoRA", "sharded": "sharded", "quantized": "quantized", "soft cap": "not a linear function"}
    for name, (line,) in run["reasons"].items():
        assert "leaves the output layer to vLLM" in line and causes.get(name, "code of its own") in line


@pytest.mark.parametrize(("switch", "head", "message"), [("0", "1", "also needs"), ("1", "yes", "must be 1 or 0")])
def test_a_bad_setting_stops_start_up(monkeypatch, switch, head, message):
    monkeypatch.setenv(plugin.SWITCH, switch)
    monkeypatch.setenv(plugin.HEAD_SWITCH, head)
    with pytest.raises(ValueError, match=f"{plugin.HEAD_SWITCH}.* {message}"):
        plugin.register()
