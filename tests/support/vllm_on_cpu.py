"""Runs vLLM's official CUDA wheel on a CPU, in this process, on loopback and with its telemetry off.

Import it before vLLM. Its Triton kernels run in the interpreter, and plain torch stands in for its C++ attention.
As a script it writes what vLLM makes of `COMPARED` to the file named, so that a test can run it without the plugin.
"""

import functools
import importlib.util
import json
import os
import sys

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",  # Empty rather than unset, or vLLM gives up on Triton.
    TRITON_INTERPRET="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

import torch
from vllm_requests import COMPARED, THINK_END, THINK_START

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _token_places(cache, slots):
    """Index into a [block, head, offset, dim] cache that gives [token, head, dim]."""
    return slots // cache.shape[2], slice(None), slots % cache.shape[2]


def _store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    real = slot_mapping >= 0
    places = _token_places(key_cache, slot_mapping[real])
    key_cache[places], value_cache[places] = key[: len(real)][real], value[: len(real)][real]


def _causal_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    block = key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        slots = (block_table[request, :, None] * block + torch.arange(block)).flatten()[:length]
        places = _token_places(key_cache, slots)
        heads_first = (x.transpose(0, 1) for x in (query[rows], key_cache[places], value_cache[places]))
        count = rows.stop - rows.start
        causal = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, causal, scale=scale, enable_gqa=True)
        output[rows] = attended.transpose(0, 1)


def _supply_missing_ops():
    from vllm import _cpu_ops
    from vllm.platforms import cpu

    torch.ops._C.init_cpu_memory_env = lambda *_: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = _store, _causal_attention
    # The interpreter's cost is per block. 0.34 has no such table.
    for heuristics in getattr(cpu, "_TRITON_CPU_KERNEL_HEURISTICS", {}).values():
        heuristics.update({name: 4096 for name in heuristics if name.startswith("BLOCK_SIZE")})


def _keep_flags_boolean():
    """The interpreter broadcasts a scalar comparison in its operands' type, and vLLM's kernels use it as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def create_splat(self, result_type, value):
        return splat(self, result_type, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)

    InterpreterBuilder.create_splat = create_splat


def _register_llama():
    """Otherwise vLLM starts another Python to inspect it."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


@functools.cache
def prepare():
    _register_llama()
    _supply_missing_ops()
    if importlib.util.find_spec("triton"):
        _keep_flags_boolean()


def start(model=MODEL, **options):
    from vllm import LLM

    prepare()
    small = {"max_model_len": 64, "max_num_seqs": 12, "kv_cache_memory_bytes": 2**27, "dtype": "float32"}
    uncompiled = {
        "enforce_eager": True,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {"custom_ops": ["none"]},
    }
    thinking = {"reasoning_config": {"reasoning_start_str": THINK_START, "reasoning_end_str": THINK_END}}
    return LLM(model, **(small | uncompiled | thinking | options))


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def runner_of(llm):
    return worker_of(llm).model_runner


def params(json=None, **settings):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    grammar = json and StructuredOutputsParams(json=json)
    return SamplingParams(**({"temperature": 0, "max_tokens": 6, "structured_outputs": grammar} | settings))


def generate(llm, requests):
    """Run named (prompt, settings) pairs as one batch, and give the results as plain data."""
    prompts, settings = zip(*requests.values(), strict=True)
    results = llm.generate(list(prompts), [params(**one) for one in settings], use_tqdm=False)
    return {name: _plain(result) for name, result in zip(requests, results, strict=True)}


def _plain(result):
    def table(steps):
        return [sorted([token, entry.rank, entry.logprob] for token, entry in step.items()) for step in steps if step]

    output = result.outputs[0]
    return {
        "prompt": list(result.prompt_token_ids),
        "tokens": list(output.token_ids),
        "text": output.text,
        "finish": output.finish_reason,
        "reason": output.stop_reason,
        "logprobs": table(output.logprobs or []),
        "prompt_logprobs": table(result.prompt_logprobs or []),
    }


if __name__ == "__main__":
    results = generate(start(), COMPARED)
    loaded = sorted(name for name in sys.modules if name.startswith("portable_sampling.engines.vllm"))
    with open(sys.argv[1], "w") as file:
        json.dump({"results": results, "loaded": loaded}, file)
