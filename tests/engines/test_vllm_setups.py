"""One seed, one answer: beside vllm-ascend's kernels, on two workers, and in other releases of vLLM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from planting import environment_with
from vllm_requests import SEEDED

pytestmark = pytest.mark.engine("vllm")

ROOT = Path(__file__).parents[2]
SUPPORT, SOURCES = ROOT / "tests" / "support", ROOT / ".venvs" / "sources"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the tokens, and the plugin's lines of the log. The model is small, and its heads can be halved."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=49152, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)

    def run(setup, source=None):
        paths = [SUPPORT, *([SOURCES / source] if source else [])]
        assert all(path.exists() for path in paths), "run `make test-vllm`"
        own = {"PORTABLE_SAMPLING_VLLM": "1", "PORTABLE_SAMPLING_BACKEND": "eager", "VLLM_LOGGING_LEVEL": "INFO"}
        own |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        command = [sys.executable, SUPPORT / "vllm_setups.py", folder, folder / "tokens", setup]
        done = subprocess.run(
            command, env=environment_with(own), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout[-9000:]
        log = [line for line in done.stdout.splitlines() if "portable-sampling " in line]
        return json.loads((folder / "tokens").read_text()), log, done.stdout

    return run


@pytest.fixture(scope="module")
def wanted(run):
    """In 0.34, from its own source. Every other run is compared with it."""
    tokens, (line,), output = run("plain", "vllm-0.34.0")
    assert "took over" in line and "(from" not in line and "v0.34.0" in output
    return tokens


def test_no_neighbour_changes_a_seeded_request(wanted):
    assert all(wanted["penalized"][name] == wanted["unfused"][name] for name in SEEDED)
    assert wanted["alone"]["untruncated"] == wanted["penalized"]["untruncated"]
    assert len(set(wanted["alone"]["untruncated"])) == 6


def test_a_request_with_no_token_left_ends_with_an_error(wanted):
    assert wanted["empty"] == [[7042, 7042], "error"]


@pytest.fixture(scope="module")
def on_ascend(run):
    """Two engines: one with the 310P's sampler, and then one with vLLM's."""
    return run("ascend", "vllm_ascend-0.35.0rc1")


def test_the_310ps_sampler_is_left_whole(on_ascend):
    _, (line, _), _ = on_ascend
    assert "is off" in line and "Ascend310PSampler, which has a draw of its own" in line


def test_we_win_over_vllm_ascend_and_its_functions_are_the_fallback(on_ascend, wanted):
    tokens, (_, line), _ = on_ascend
    assert tokens == wanted
    assert line.count("(from vllm_ascend)") == 10 and "gumbel_sample (from vllm_ascend)" in line


def test_two_tensor_parallel_workers(run, wanted):
    tokens, log, _ = run("tensor")
    assert tokens == wanted and ["took over" in line for line in log] == [True, True]


def test_two_pipeline_stages_in_the_next_release(run, wanted):
    tokens, (line,), output = run("pipeline", "vllm-0.36.0")
    assert tokens == wanted and "took over" in line and "v0.36.0" in output
