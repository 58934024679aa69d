"""vLLM with the plugin, in a process of its own: `python vllm_setups.py MODEL FILE SETUP` writes its tokens."""

import importlib.util
import json
import sys
from unittest import mock

import vllm_on_cpu  # isort: skip

from vllm.v1.worker.cpu_worker import CPUWorker
from vllm_requests import COUNTING, PENALTIES, SEEDED

vllm_on_cpu.prepare()


class Worker(CPUWorker):
    """Naming it makes each worker's process import this module."""


def import_vllm_ascend(module):
    """It finds no chip here, so its kernels can be registered but not launched."""
    for name in ("torch_npu", "triton.language.extra.cann", "triton.language.extra.cann.extension"):
        sys.modules[name] = mock.MagicMock(__spec__=importlib.util.spec_from_loader(name, None))
    return importlib.import_module(f"vllm_ascend.{module}")


def with_ascend_kernels():
    """The wheel's own table, from the platform's hook, which runs after plugins have loaded."""
    from vllm.platforms.cpu import CpuPlatform

    register = CpuPlatform.register_triton_kernel_overrides

    def both():
        register()
        import_vllm_ascend("triton_kernel_overrides").register_triton_kernels()

    CpuPlatform.register_triton_kernel_overrides = staticmethod(both)
    return {}


def with_the_310p_sampler():
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    def custom_sampler(self, sampler):
        kind, requests = import_vllm_ascend("_310p.worker.v2.sampler").Ascend310PSampler, sampler.req_states
        return kind(requests.max_num_reqs, "cpu", requests.vocab_size, requests), None

    DefaultModelState.custom_sampler = custom_sampler
    return {}


SETUPS = {
    "plain": dict,
    "ascend": with_ascend_kernels,
    "310p": with_the_310p_sampler,
    "tensor": lambda: {"tensor_parallel_size": 2, "worker_cls": "vllm_setups.Worker"},
    "pipeline": lambda: {"pipeline_parallel_size": 2, "worker_cls": "vllm_setups.Worker"},
}
NEIGHBOURS = {
    "alone": {},
    "penalized": {"neighbour": (COUNTING, {"temperature": 1.0, **PENALTIES})},
    "unfused": {"neighbour": (COUNTING, {"temperature": 1.0, "extra_args": {"typical_p": 0.5}, **PENALTIES})},
}

if __name__ == "__main__":
    model, path, setup = sys.argv[1:]
    llm, tokens = vllm_on_cpu.start(model, **SETUPS[setup]()), {}
    for company, others in NEIGHBOURS.items() if setup != "310p" else ():
        requests = {"untruncated": SEEDED["untruncated"]} if company == "alone" else SEEDED | others
        tokens[company] = {
            name: got["tokens"] for name, got in vllm_on_cpu.generate(llm, requests).items() if name in SEEDED
        }
    with open(path, "w") as file:
        json.dump(tokens, file)
