"""vLLM with the plugin, in a process of its own: `python vllm_setups.py MODEL FILE SETUP` writes its tokens."""

import functools
import importlib.util
import json
import sys
from unittest import mock

import vllm_on_cpu  # isort: skip

from vllm.v1.worker.cpu_worker import CPUWorker
from vllm_requests import CITY, COUNTING, PENALTIES, SEEDED

from portable_sampling.engines.vllm.hooks import HOOKS

vllm_on_cpu.prepare()


class Worker(CPUWorker):
    """Naming it makes each worker's process import this module."""


def stand_in_for(*names):
    for name in names:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.util.spec_from_loader(name, None))


def import_vllm_ascend(module):
    """It finds no chip here, so its kernels can be registered but not launched."""
    stand_in_for("torch_npu", "triton.language.extra.cann", "triton.language.extra.cann.extension")
    # This package's own code imports the model's layers, which need the chip.
    sys.modules["vllm_ascend.ops"] = importlib.util.module_from_spec(importlib.util.find_spec("vllm_ascend.ops"))
    return importlib.import_module(f"vllm_ascend.{module}")


def register_ascend_kernels_late():
    """The wheel's own table, from the platform's hook, which runs after plugins have loaded."""
    from vllm.platforms.cpu import CpuPlatform

    register = CpuPlatform.register_triton_kernel_overrides

    @functools.cache  # The CPU's hook cannot retune kernels that are no longer its own.
    def both():
        register()
        import_vllm_ascend("triton_kernel_overrides").register_triton_kernels()

    CpuPlatform.register_triton_kernel_overrides = staticmethod(both)


def start_a_310p(model):
    """It must leave no hook behind."""
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    def custom_sampler(self, sampler):
        kind, requests = import_vllm_ascend("_310p.worker.v2.sampler").Ascend310PSampler, sampler.req_states
        return kind(requests.max_num_reqs, "cpu", requests.vocab_size, requests), None

    with mock.patch.object(DefaultModelState, "custom_sampler", custom_sampler):
        vllm_on_cpu.start(model)
    assert all(hook.installed is None for hook in HOOKS)


OPTIONS = {
    "plain": {},
    "ascend": {},
    "tensor": {"tensor_parallel_size": 2, "worker_cls": "vllm_setups.Worker"},
    "pipeline": {"pipeline_parallel_size": 2, "worker_cls": "vllm_setups.Worker"},
}
NEIGHBOUR = {"seed": 5, "temperature": 1.0, "logprobs": 1, **PENALTIES}
BATCHES = {
    "alone": {"untruncated": SEEDED["untruncated"]},
    "penalized": SEEDED | {"neighbour": (COUNTING, NEIGHBOUR | {"json": CITY})},
    "unfused": SEEDED | {"neighbour": (COUNTING, NEIGHBOUR | {"extra_args": {"typical_p": 0.5}})},
}

if __name__ == "__main__":
    model, path, setup = sys.argv[1:]
    stand_in_for("lmformatenforcer")  # 0.34 imports it for any grammar.
    if setup == "ascend":
        register_ascend_kernels_late()
        start_a_310p(model)
    llm, tokens = vllm_on_cpu.start(model, **OPTIONS[setup]), {}
    for company, requests in BATCHES.items():
        tokens[company] = {name: got["tokens"] for name, got in vllm_on_cpu.generate(llm, requests).items()}
    contradiction = {"allowed_token_ids": [7042], "extra_args": {"no_repeat_ngram_size": 2}}
    empty = vllm_on_cpu.generate(llm, {"empty": ("Hi", contradiction)})["empty"]
    tokens["empty"] = [empty["tokens"], empty["finish"]]
    with open(path, "w") as file:
        json.dump(tokens, file)
