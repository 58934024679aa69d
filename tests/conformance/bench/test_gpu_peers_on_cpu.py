"""The GPU peers' routes against their real packages, on a CPU. `make test-peers` installs them and runs this."""

import inspect
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from bench_helpers import case, small_cases, workload
from triton_interpreter import require_interpreter

from portable_sampling_conformance.bench.checking import Examiner
from portable_sampling_conformance.bench.settings import (
    DEEP_CUTS,
    LONG_LISTS,
    RULES,
    SIDE_OUTPUTS,
    SOFT_CAPS,
    WATERMARKED,
)

pytestmark = pytest.mark.peers("vllm", "flashinfer")

CASES = {each.title: each for each in small_cases(batch=6, dtype="float16")}  # The interpreter cannot compare bfloat16.
OPS_WITHOUT_VLLM = {"apply_forced_tokens", "entropy", "accept_drafts", "gather_inputs", "begin_step", "end_step"}
OPS_WITHOUT_VLLM |= {"store_outputs", "suffix_drafts", "accept_tree", "replay_forward", "replay_backward"}
OPS_WITHOUT_VLLM |= {"apply_soft_cap", "find_repetitions", "mark_rows", "screen_logits"}
# vLLM has none of the built-in rules. The rest are compared with our own draws.
SETTINGS_WITHOUT_VLLM = {*RULES, *LONG_LISTS, "chain", "tree", "draft-model", "repetition-stop"}
SETTINGS_WITHOUT_VLLM |= {*DEEP_CUTS, *SIDE_OUTPUTS, *SOFT_CAPS, *WATERMARKED}
CASES["apply_top_k_top_p, float32"] = case("apply_top_k_top_p", "cuts")


@pytest.fixture(autouse=True)
def mended_interpreter(monkeypatch):
    """Three things that vLLM's kernels use and that only the compiler has."""
    require_interpreter()
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    binary_op, patch_core = interpreter.InterpreterBuilder.binary_op, interpreter._patch_lang_core

    def typed_comparison(self, left, right, op):
        result = binary_op(self, left, right, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def with_tensor_counters(language, scope):
        patch_core(language, scope)
        plain = language.range
        scope.set_attr(language, "range", lambda *a, **k: (tl.full((), i, tl.int32) for i in plain(*a, **k)))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", typed_comparison)
    monkeypatch.setattr(interpreter, "_patch_lang_core", with_tensor_counters)
    monkeypatch.setattr(libdevice, "log1p", lambda x: tl.log(x + 1))


def check(peer, each):
    inputs = workload(each)
    examiner, routes = Examiner(inputs), peer.routes(inputs)
    for route in routes:
        examiner.check_peer(route)
    return routes


@pytest.mark.parametrize("title", CASES)
def test_vllm_routes_do_the_ops_job_in_the_interpreter(title):
    from portable_sampling_conformance.bench.peers import vllm_kernels

    assert bool(check(vllm_kernels.Vllm(), CASES[title])) == (
        CASES[title].op not in OPS_WITHOUT_VLLM and CASES[title].setting not in SETTINGS_WITHOUT_VLLM
    )


def draw(probs):
    return torch.multinomial(probs.float(), 1).flatten().int()


def nucleus(probs, top_p):
    ranked, ids = probs.sort(descending=True)
    return probs.scatter(1, ids, ranked * (ranked.cumsum(1) - ranked < top_p))


def chain(draft_probs, draft_token_ids, target_probs):
    """Refuses every first draft."""
    assert target_probs.shape[1] - 1 == draft_probs.shape[1] == draft_token_ids.shape[1]
    runs = torch.full(target_probs.shape[:2], -1, dtype=torch.int32)
    runs[:, 0] = draw(target_probs[:, 0])
    return runs, torch.zeros(len(runs), dtype=torch.int32), torch.zeros(len(runs), dtype=torch.int32)


def top_k_top_p(logits, top_k, top_p, temperature):
    values, ids = (logits.float() / (temperature or 1)).topk(top_k)
    return ids.gather(1, draw(nucleus(values.softmax(1), top_p)).long()[:, None]).flatten().int()


def cake(probs, top_k, top_p):
    assert probs.dtype == torch.float32 and torch.allclose(probs.sum(1), torch.ones(len(probs)))
    return top_k_top_p(probs.log(), top_k, top_p, None)


def cake_route(probs, top_k):
    assert probs.dtype == torch.float32 and probs.is_contiguous() and type(top_k) is int
    return "pipeline"


CAKE_FAKES = {"top_k_top_p_sampling_from_probs": cake, "cake_sampling_route": cake_route}
# FlashInfer's kernels only run on a GPU. These take its place, and get their arguments by its own parameter names.
FAKES = {
    "softmax": lambda logits, temperature: (logits.float() / (temperature or 1)).softmax(1),
    "sampling_from_probs": draw,
    "sampling_from_logits": lambda logits, temperature: draw((logits.float() / (temperature or 1)).softmax(1)),
    "top_p_sampling_from_probs": lambda probs, top_p: draw(nucleus(probs, top_p)),
    "min_p_sampling_from_probs": lambda probs, min_p: draw(probs * (probs >= min_p * probs.amax(1, keepdim=True))),
    "top_k_top_p_sampling_from_logits": top_k_top_p,
    "chain_speculative_sampling": chain,
    "top_k": lambda input, k, sorted: tuple(part if sorted else part.flip(1) for part in input.topk(k)),
    **CAKE_FAKES,
}


@pytest.mark.parametrize("with_vllm", [True, False])
def test_flashinfer_routes_fit_its_signatures(monkeypatch, with_vllm):
    from flashinfer import cake_sampling, sampling, topk

    from portable_sampling_conformance.bench.peers import flashinfer_kernels

    calls, by_cub = Counter(), set()

    def replace(module, name):
        signature, fake = inspect.signature(getattr(module, name)), FAKES[name]

        def call(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            calls[name] += 1
            if name == "top_k":
                asked = given["input"], given["tie_break"], given["deterministic"], given["sorted"]
                by_cub.add(topk.can_use_cub_topk(None, *asked))
            if "seed" in given:
                sampling._validate_and_convert_seed_offset(given["seed"], given["offset"], torch.device("cpu"), 6)
                assert isinstance(given["seed"], torch.Tensor), "a graph would replay one draw"
                assert given.get("temperature") is None or given["batch_invariant"]
            return fake(*(given[parameter] for parameter in inspect.signature(fake).parameters))

        call.__name__ = name
        monkeypatch.setattr(module, name, call)

    for name in FAKES:
        replace(cake_sampling if name in CAKE_FAKES else topk if name == "top_k" else sampling, name)
    peer = flashinfer_kernels.FlashInfer()
    peer._has_dsl, peer._vllm = True, peer._vllm if with_vllm else None
    for each in CASES.values():
        check(peer, each)
    assert calls.keys() == FAKES.keys() and by_cub == {False, True}


@pytest.mark.parametrize(
    ("name", "error", "reason"),
    [("batch-invariant", ImportError, "CUTLASS DSL"), ("cake_sampling", NotImplementedError, "fallback:device")],
)
def test_a_flashinfer_route_that_cannot_run_says_why(name, error, reason):
    from portable_sampling_conformance.bench.peers import flashinfer_kernels

    peer = flashinfer_kernels.FlashInfer()
    peer._has_dsl = False
    (route,) = (route for route in peer.routes(workload(case())) if route.name.endswith(name))
    with pytest.raises(error, match=reason):
        route.call()


def test_the_pack_has_what_cake_sampling_reads_to_find_its_library(tmp_path):
    program = "from flashinfer.jit.cake_sampling import gen_cake_sampling_module as spec; print(spec().aot_path)"
    settings = {"FLASHINFER_CUDA_ARCH_LIST": "9.0a", "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    path = subprocess.check_output([sys.executable, "-c", program], env=os.environ | settings, text=True)
    assert "flashinfer/data/aot/cake_sampling_" in path
