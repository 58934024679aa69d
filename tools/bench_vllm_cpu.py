"""Times the sampler of vLLM's Triton-free CPU runner beside ours. Run it with a Python that has vLLM.

    .venvs/vllm/bin/python tools/bench_vllm_cpu.py --source FOLDER

That runner's sampler calls C++ kernels which only vLLM's builds for Arm and other non-x86 CPUs have. On any other
build, `--source` names vLLM's unpacked source release, and the first run compiles those kernels for this CPU. On Arm
vLLM's draw uses NEON, and elsewhere portable C++, so figures from x86 do not predict those of Arm.
Both samplers are called as the runner calls them, with the same requests and logits. No engine starts.
"""

import argparse
import functools
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_LOGGING_LEVEL="ERROR")
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # torch looks for ninja there.

import numpy as np
import torch
from torch.utils.cpp_extension import load_inline

VOCAB, PROMPT, TARGET = 151_936, 1024, 3
CUTS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.7},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k and top-p": CUTS,
    "top-k, top-p and penalties": CUTS | {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
}
BINDINGS = """
#include "cpu/sampling_kernels.cpp"
#include "cpu/topk_topp_sampler.cpp"
TORCH_LIBRARY_FRAGMENT(_C, ops) {
  ops.def("gumbel_sample_cpu", &gumbel_sample_cpu);
  ops.def("cpu_topp_sampling", &cpu_topp_sampling);
  ops.def("cpu_topk_sampling", &cpu_topk_sampling);
  ops.def("cpu_topk_topp_sampling", &cpu_topk_topp_sampling);
}
"""


def compile_kernels(source):
    flags = ["-O3", "-march=native", "-fopenmp", "-DVLLM_CPU_EXTENSION"]
    options = {"extra_include_paths": [str(source / "csrc")], "extra_cflags": flags, "extra_ldflags": ["-fopenmp"]}
    load_inline("vllm_cpu_sampling", BINDINGS, is_python_module=False, no_implicit_headers=True, **options)


def contenders(settings, batch_size, rows):
    """vLLM's sampler and ours, each as a function that runs one decode step."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.cpu.input_batch import InputBatch, InputBuffers
    from vllm.v1.worker.cpu.sampler import CPUSampler
    from vllm.v1.worker.cpu.states import CPURequestState

    from portable_sampling.engines.vllm.port import PortSampler

    cpu, max_len = torch.device("cpu"), 2**16
    model = SimpleNamespace(get_vocab_size=lambda: VOCAB, max_model_len=max_len, logprobs_mode="raw_logprobs")
    model.return_sampling_mask = False
    config = SimpleNamespace(model_config=model, speculative_config=None, reasoning_config=None, watermark_config=None)
    config.scheduler_config = SimpleNamespace(max_num_seqs=batch_size)
    state = CPURequestState(batch_size, max_len, batch_size, VOCAB, cpu)
    theirs, ours = CPUSampler(config, batch_size, VOCAB, cpu, state), PortSampler(config, cpu)
    batch, new = InputBatch.make_dummy(batch_size, batch_size, InputBuffers(batch_size, batch_size, cpu)), []
    for number, name in enumerate(batch.req_ids):
        tokens = np.random.default_rng(number).zipf(1.2, PROMPT).clip(max=VOCAB - 1).tolist()
        params = SamplingParams(**settings, seed=number)
        state.add_request(name, PROMPT // 2, tokens, PROMPT, max_len)
        theirs.add_request(state.req_id_to_index[name], params)
        new.append(
            SimpleNamespace(req_id=name, prompt_len=PROMPT // 2, prefill_token_ids=tokens, sampling_params=params)
        )
    ours.update(SimpleNamespace(scheduled_new_reqs=new, finished_req_ids=(), preempted_req_ids=()))
    batch.seq_lens.fill_(PROMPT)

    def step(sampler):
        batch.positions += 1
        logits = rows[int(batch.positions[0]) % (len(rows) // batch_size) * batch_size :][:batch_size]
        start = time.perf_counter()
        tokens = sampler(logits, batch).sampled_token_ids
        elapsed = time.perf_counter() - start
        assert tokens.min() >= 0
        return elapsed

    return functools.partial(step, theirs), functools.partial(step, ours)


def median_times(steps, seconds):
    """The contenders take turns, so that other load on the machine slows them alike."""
    for step in steps * 3:
        step()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        times.append([step() for step in steps])
    return np.median(times, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--source", type=Path, help="vLLM's unpacked source, if this vLLM lacks the C++ kernels")
    parser.add_argument("--logits", help="a model's logits, as tools/model_logits.py saves them; default: random ones")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each row (default: 1.5)")
    arguments = parser.parse_args()

    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_cpu
    from vllm.v1.worker.cpu import sampler

    from portable_sampling.engines.devices import ops_for
    from portable_sampling_conformance.bench.logits import Pool, read_model_logits

    if not hasattr(torch.ops._C, "gumbel_sample_cpu"):
        if arguments.source is None or not (arguments.source / "csrc/cpu/sampling_kernels.cpp").exists():
            parser.error("this vLLM lacks the Triton-free runner's kernels, so --source must name its unpacked source")
        compile_kernels(arguments.source.resolve())
    # This is the route that vLLM takes on Arm, POWER and IBM Z. On other CPUs without Triton it sorts, which is slower.
    sampler.apply_top_k_top_p = lambda logits, k, p, **_: apply_top_k_top_p_cpu(logits, k, p)
    cpu, model = torch.device("cpu"), arguments.logits and read_model_logits(arguments.logits)[:128]
    rows = Pool("model" if arguments.logits else "normal", VOCAB, getattr(torch, arguments.dtype), cpu, model).rows

    print(f"{arguments.dtype}, {VOCAB:,} tokens, backend {ops_for(cpu).backend}, threads: {torch.get_num_threads()}\n")
    print(f"| Setting | Batch | vLLM, µs | Ours, µs | Speed-up | Target of {TARGET} |\n|---|--:|--:|--:|--:|---|")
    for name, settings in SETTINGS.items():
        for batch_size in (1, 32):
            theirs, ours = median_times(contenders(settings, batch_size, rows), arguments.seconds) * 1e6
            verdict = "met" if theirs >= TARGET * ours else "missed"
            print(
                f"| {name} | {batch_size} | {theirs:,.0f} | {ours:,.0f} | {theirs / ours:.1f} | {verdict} |", flush=True
            )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
