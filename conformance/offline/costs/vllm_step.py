"""The host time of vLLM's own sampler, with our plugin and without. No engine starts.

It needs a Python that has vLLM, so it runs as a program: `python -m ...vllm_step FILE NAME...` writes those rows.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import portable_sampling as ps
from portable_sampling.engines import devices
from portable_sampling.ops.tensors import words_for

from ...bench.settings import SETTINGS, Setting
from ...bench.workload import LENGTH, MAX_LENGTH
from ..cuda.stub_driver import StubDriver
from ..tools import CACHE
from . import other_python
from .host_clock import Contender, host_costs
from .results import VOCAB, HostTime

#: The benchmark's setting, and the most that the time with the plugin may be of that without.
SCENARIOS = {
    "vLLM's step, temperature": ("temperature", 0.8),
    "vLLM's step, greedy": ("greedy", 0.8),
    "vLLM's step, top-k and top-p": ("top-k-top-p", 0.5),
    "vLLM's step, top-k and top-p, mask and penalties": ("mask-penalties", 0.4),
}
_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # Empty rather than unset, or vLLM gives up on Triton.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
_PARAMETERS = ("temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_MULTIPROCESSORS = 132  # An H100's.


def _runner(module: str) -> Any:
    return importlib.import_module(f"vllm.v1.worker.gpu.{module}")


def _as_on_a_gpu() -> None:
    """vLLM takes its GPU routes, and its float32 copy costs two calls and not a pass of the CPU over the logits."""
    _runner("buffer_utils").UvaBuffer = importlib.import_module("vllm.v1.worker.cpu.buffer_utils").UvaBuffer
    one, row = torch.zeros(1, 1, dtype=torch.bfloat16), torch.zeros(1, VOCAB)

    def empty_like(logits: torch.Tensor, dtype: torch.dtype) -> Any:
        torch.empty_like(one, dtype=dtype).copy_(one)
        return copied

    copied = SimpleNamespace(copy_=lambda logits: row)
    _runner("sample.sampler").torch = SimpleNamespace(**vars(torch) | {"empty_like": empty_like})
    cuts: Any = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
    cuts.num_compute_units = lambda index=0: _MULTIPROCESSORS
    cuts.current_platform = SimpleNamespace(is_cuda_alike=lambda: True)


def _step(setting: Setting, take_over: Callable[[Any], None]) -> Callable[[], None]:
    """What the model runner calls for one decoding request, from the grammar's kernel to `post_update`."""
    config = SimpleNamespace(reasoning_config=None, speculative_config=None, watermark_config=None)
    requests = _runner("states").RequestState(1, MAX_LENGTH, MAX_LENGTH, 0, VOCAB, torch.device("cpu"))
    sampler = _runner("sample.sampler").Sampler(config, 1, VOCAB, torch.device("cpu"), requests)
    runner = SimpleNamespace(sampler=sampler, rejection_sampler=None, vllm_config=config)
    runner.sample = lambda logits, batch: (sampler(logits, batch),)
    take_over(runner)
    params = {name: getattr(setting.params[0], name) for name in _PARAMETERS}
    requests.add_request("request", LENGTH, list(range(LENGTH)), LENGTH, MAX_LENGTH - LENGTH)
    sampler.add_request(0, importlib.import_module("vllm.sampling_params").SamplingParams(**params))
    requests.apply_staged_writes()
    sampler.apply_staged_writes()

    zero, starts = torch.zeros(1, dtype=torch.int32), torch.arange(2, dtype=torch.int32)
    batch = SimpleNamespace(num_reqs=1, idx_mapping=zero, expanded_idx_mapping=zero, expanded_local_pos=zero)
    vars(batch).update(idx_mapping_np=np.zeros(1, np.int32), cu_num_logits=starts, cu_num_logits_np=starts.numpy())
    vars(batch).update(input_ids=zero, logits_indices=zero.long(), positions=zero.long() + LENGTH)
    vars(batch).update(seq_lens=zero + LENGTH, seq_lens_cpu_upper_bound=zero + LENGTH, has_prefill=False)
    logits, mask = torch.zeros(1, VOCAB, dtype=torch.bfloat16), torch.zeros(1, words_for(VOCAB), dtype=torch.int32)
    grammar, inputs, masked = _runner("structured_outputs"), _runner("input_batch"), "mask" in setting.uses

    def step() -> None:
        if masked:
            launch = grammar._apply_grammar_bitmask_kernel[lambda meta: (1, -(-VOCAB // meta["BLOCK_SIZE"]))]
            launch(logits, logits.stride(0), zero, starts, mask, mask.stride(0), VOCAB, MASK_STRIDE=1)
        (out,) = runner.sample(logits, batch)
        inputs.post_update(
            *(zero, requests.num_computed_tokens.gpu, requests.last_sampled_tokens),
            *(sampler.penalties_state.output_bin_counts, out.sampled_token_ids, out.num_sampled, out.num_rejected),
            *(starts, requests.all_token_ids.gpu, requests.total_len.gpu, None, requests.draft_tokens),
        )

    return step


def _take_over() -> tuple[Callable[[], None], Callable[[], None]]:
    """Install the plugin. Returns a function that puts its hooks in, and one that takes them out again."""
    from portable_sampling.engines.vllm import hooks

    for hook in hooks.HOOKS:
        hook.host()
    holders = [module for name, module in list(sys.modules.items()) if name.startswith("vllm.v1.")]
    holders.append(_runner("sample.sampler").Sampler)
    before = [(holder, name, value) for holder in holders for name, value in vars(holder).items()]
    hooks.install()
    stock = [(holder, name, value) for holder, name, value in before if vars(holder)[name] is not value]
    hooked = [(holder, name, vars(holder)[name]) for holder, name, _ in stock]

    def assign(values: list[tuple[Any, str, Any]]) -> None:
        for holder, name, value in values:
            setattr(holder, name, value)

    return functools.partial(assign, hooked), functools.partial(assign, stock)


def _adopt(runner: Any) -> None:
    from portable_sampling.engines.vllm import mismatches, takeover

    if problems := mismatches.mismatches(runner):
        raise RuntimeError("; ".join(problems))
    takeover.take_over(runner)


def measure(names: Sequence[str]) -> list[HostTime]:
    os.environ.update(_ENVIRONMENT)
    _as_on_a_gpu()
    driver = StubDriver()
    driver.install()
    vars(devices)["select"] = functools.partial(ps.select, backend="cuda", verify=False)  # No kernel runs here.
    switches, found = _take_over(), []
    for name in names:
        setting, target = SCENARIOS[name]
        contenders = []
        for switch, take_over in zip(switches, (_adopt, lambda runner: None), strict=True):
            switch()
            contenders.append(Contender(_step(SETTINGS[setting], take_over), switch))
        ours, theirs = host_costs(driver, contenders)
        found.append(HostTime(name=name, ours=ours, vllm=theirs, target=target))
    return found


def measure_with(python: str, names: Sequence[str]) -> tuple[HostTime, ...]:
    """Runs `measure` in a Python that has vLLM."""
    kernels = os.environ.get("TRITON_CACHE_DIR", str(CACHE / "triton"))
    return other_python.rows_from(python, __name__, names, HostTime, {"TRITON_CACHE_DIR": kernels})


if __name__ == "__main__":
    other_python.serve(lambda names: measure(names or list(SCENARIOS)))
