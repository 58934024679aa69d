"""One seed, one answer: in the ports, beside vllm-ascend's kernels, on two workers and in other releases of vLLM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from planting import environment_with
from vllm_requests import EOS, RULED, SEEDED, WATERMARK

import portable_sampling as ps

pytestmark = pytest.mark.engine("vllm")

ROOT = Path(__file__).parents[2]
SUPPORT, SOURCES = ROOT / "tests" / "support", ROOT / ".venvs" / "sources"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a small model, whose heads can be halved."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=49152, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    """Gives the results, the plugin's lines of the log, and the whole log."""

    def run(setup, source=None):
        paths = [SUPPORT, *([SOURCES / source] if source else [])]
        assert all(path.exists() for path in paths), "run `make test-vllm`"
        own = {"PORTABLE_SAMPLING_VLLM": "1", "PORTABLE_SAMPLING_BACKEND": "eager", "VLLM_LOGGING_LEVEL": "INFO"}
        own |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        command = [sys.executable, SUPPORT / "vllm_setups.py", folder, folder / "tokens", setup]
        if setup == "without Triton":
            own["PORTABLE_SAMPLING_BACKEND"] = "cpu"
            command = [sys.executable, SUPPORT / "vllm_without_triton.py", folder, folder / "tokens"]
        done = subprocess.run(
            command, env=environment_with(own), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout[-9000:]
        log = [line for line in done.stdout.splitlines() if "portable-sampling " in line]
        return json.loads((folder / "tokens").read_text()), log, done.stdout

    return run


@pytest.fixture(scope="module")
def plain(run):
    """In 0.34, from its own source. Every other run is compared with it."""
    results, (line, marked_line), output = run("plain", "vllm-0.34.0")
    assert marked_line.endswith(", the watermark") and str(WATERMARK["key"]) not in output
    assert "took over" in line and "(from" not in line and "v0.34.0" in output
    return results


@pytest.fixture(scope="module")
def wanted(plain):
    return plain["tokens"]


def assert_same_features(got, wanted):
    for name, expected in wanted.items():
        assert (got[name]["tokens"], got[name]["finish"]) == (expected["tokens"], expected["finish"]), name
        for table in ("logprobs", "prompt_logprobs"):
            ours, theirs = ([entry for step in one[table] for entry in step] for one in (got[name], expected))
            assert [entry[:2] for entry in ours] == [entry[:2] for entry in theirs], (name, table)
            assert [entry[2] for entry in ours] == pytest.approx([entry[2] for entry in theirs], abs=1e-3)


def test_no_neighbour_changes_a_seeded_request(wanted):
    assert all(wanted["penalized"][name] == wanted["unfused"][name] for name in SEEDED)
    assert wanted["alone"]["untruncated"] == wanted["penalized"]["untruncated"]
    assert len(set(wanted["alone"]["untruncated"])) == 6


def test_a_request_with_no_token_left_ends_with_an_error(wanted):
    assert wanted["empty"] == [[7042, 7042], "error"]


@pytest.fixture(scope="module")
def on_ascend(run):
    """Three engines: two with the 310P's sampler, of which the second has a watermark, and then one with vLLM's."""
    return run("ascend", "vllm_ascend-0.35.0rc1")


def test_we_serve_in_place_of_the_310ps_sampler_and_verifier(on_ascend, plain):
    results, (line, *_), _ = on_ascend
    assert "took over from Ascend310PSampler" in line
    assert results["310P"]["tokens"] == plain["tokens"] and results["310P"]["longest run"] > 1
    assert_same_features(results["310P"]["features"], plain["features"])


def test_we_win_over_vllm_ascend_and_its_functions_are_the_fallback(on_ascend, wanted):
    results, (*_, line), _ = on_ascend
    assert results["tokens"] == wanted
    assert line.count("(from vllm_ascend)") == 10 and "gumbel_sample (from vllm_ascend)" in line
    assert results["marked verification"] == [True, False]


@pytest.fixture(scope="module")
def without_triton(run):
    results, (line, *_), _ = run("without Triton")
    assert results["runner"] == "StandaloneCPUModelRunner"
    assert "(backend cpu on cpu, device) took over from CPUSampler" in line
    return results


def test_vllms_two_runners_give_the_same_results_through_chunks_and_preemptions(without_triton, plain):
    assert without_triton["tokens"] == plain["tokens"] and without_triton["preemptions"] > 0
    assert_same_features(without_triton["features"], plain["features"])
    endless = without_triton["features"]["endless"]["tokens"]
    assert EOS not in endless[:2] and endless[2:] == [EOS] * 4


def test_a_watermark_gives_the_same_tokens_in_every_runner(plain, without_triton, on_ascend):
    assert without_triton["marked"] == on_ascend[0]["310P"]["marked"] == plain["marked"]


def test_our_sampler_gives_those_tokens_too(without_triton, folder):
    model, tokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    model, tokenizer = model.from_pretrained(folder), tokenizer.from_pretrained(folder)
    by_name = without_triton["tokens"]["penalized"] | {
        name: without_triton["features"][name]["tokens"] for name in RULED
    }
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), model.config.vocab_size, len(by_name), 64)
    for name, (prompt, settings) in (SEEDED | RULED).items():
        params, ids = ps.SamplingParams.from_openai(settings, stop_token_ids=[EOS]), tokenizer.encode(prompt)
        slot = sampler.add(ids, params)
        for token in by_name[name]:
            assert sampler.step(model(torch.tensor([ids])).logits[:, -1].detach(), [slot]).tokens.item() == token, name
            ids.append(token)


def test_random_settings_keep_the_tokens_that_vllms_own_stages_keep(without_triton):
    assert len(without_triton["matches"]) > 200 and all(without_triton["matches"])


def test_two_tensor_parallel_workers(run, wanted):
    results, log, _ = run("tensor")
    assert results["tokens"] == wanted and ["took over" in line for line in log] == [True, True]


def test_two_pipeline_stages_in_the_next_release(run, wanted):
    results, (line,), output = run("pipeline", "vllm-0.36.0")
    assert results["tokens"] == wanted and "took over" in line and "v0.36.0" in output
