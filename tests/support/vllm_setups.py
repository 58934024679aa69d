"""vLLM with the plugin, in a process of its own: `python vllm_setups.py MODEL FILE SETUP` writes its results."""

import importlib.util
import json
import sys
from unittest import mock

import vllm_on_cpu  # isort: skip

import torch
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm_requests import CITY, COMPARED, COUNTING, EOS, MARKED, NGRAM, PENALTIES, RULED, SEEDED, WATERMARK

from portable_sampling.engines.patching import call_with_result
from portable_sampling.engines.vllm.fallbacks import replaced
from portable_sampling.engines.vllm.hooks import HOOKS

vllm_on_cpu.prepare()


class Worker(CPUWorker):
    """Naming it makes each worker's process import this module."""


def stand_in_for(*names):
    for name in names:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.util.spec_from_loader(name, None))


stand_in_for("lmformatenforcer")  # 0.34 imports it for any grammar.


def import_vllm_ascend(module):
    """It finds no chip here, so its kernels can be registered but not launched."""
    stand_in_for("torch_npu", "triton.language.extra.cann", "triton.language.extra.cann.extension")
    # This package's own code imports the model's layers, which need the chip.
    sys.modules["vllm_ascend.ops"] = importlib.util.module_from_spec(importlib.util.find_spec("vllm_ascend.ops"))
    return importlib.import_module(f"vllm_ascend.{module}")


def register_ascend_kernels_late():
    """The wheel's own table, from the platform's hook, which runs after plugins have loaded.

    An earlier engine has run the CPU's own hook, which cannot retune kernels that are no longer its own.
    """
    from vllm.platforms.cpu import CpuPlatform

    def register():
        import_vllm_ascend("triton_kernel_overrides").register_triton_kernels()

    CpuPlatform.register_triton_kernel_overrides = staticmethod(register)


def on_a_310p(model):
    """The 310P's own sampler and verifier, in vLLM's runner with n-gram drafts. The 310P's runner needs the chip."""
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    def custom_sampler(self, sampler):
        kind, requests = import_vllm_ascend("_310p.worker.v2.sampler").Ascend310PSampler, sampler.req_states
        own = kind(requests.max_num_reqs, "cpu", requests.vocab_size, requests)
        if self.vllm_config.speculative_config is None:
            return own, None
        stand_in_for(*(f"vllm_ascend._310p.worker.v2.{name}" for name in ("input_batch", "spec_utils")))
        verifier = import_vllm_ascend("_310p.worker.v2.rejection_sampler").RejectionSampler310V2
        with mock.patch.object(torch, "npu", create=True):
            return own, verifier(own, self.vllm_config.speculative_config, "cpu")

    with mock.patch.object(DefaultModelState, "custom_sampler", custom_sampler):
        llm = vllm_on_cpu.start(model, speculative_config=dict(NGRAM))
        marked = marked_tokens(model)
    assert all(hook.installed is None for hook in HOOKS)
    runner, runs = vllm_on_cpu.runner_of(llm), []

    def check_buffers(results, hidden_states, batch, grammar):
        """These are what the 310P's runner reads after a step with drafts."""
        if batch.num_draft_tokens:
            (output, *counts), verifier = results, runner.rejection_sampler
            assert verifier._copy_pending
            verifier.synchronize_cpu()
            buffers = verifier.sampled_tokens_cpu, verifier.num_sampled_cpu, verifier.num_rejected_cpu
            for buffer, wanted in zip(buffers, (output.sampled_token_ids, *counts), strict=True):
                assert buffer[: batch.num_reqs].tolist() == wanted.tolist()
            runs.extend(counts[0].tolist())

    call_with_result(runner, "sample", check_buffers)
    return results_of(llm, features=True) | {"longest run": max(runs), "marked": marked}


ENGINES = []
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

#: Its end-of-text token is banned at first, and then does not stop it.
ENDLESS = {"ignore_eos": True, "min_tokens": 2, "logit_bias": {EOS: 100.0}}
FEATURES = COMPARED | RULED | {"endless": ("Hi", ENDLESS)}
FEATURES |= {f"long {seed}": (COUNTING * 3, {"seed": seed, "temperature": 1.0, **PENALTIES}) for seed in range(4)}


def results_of(llm, features=False):
    tokens = {}
    for company, requests in BATCHES.items():
        tokens[company] = {name: got["tokens"] for name, got in vllm_on_cpu.generate(llm, requests).items()}
    contradiction = {"allowed_token_ids": [7042], "extra_args": {"no_repeat_ngram_size": 2}}
    empty = vllm_on_cpu.generate(llm, {"empty": ("Hi", contradiction)})["empty"]
    tokens["empty"] = [empty["tokens"], empty["finish"]]
    return {"tokens": tokens, "features": vllm_on_cpu.generate(llm, FEATURES) if features else None}


def marked_tokens(model):
    """The tokens of another engine, which has a watermark. Freeing it would tear down state that the others share."""
    ENGINES.append(vllm_on_cpu.start(model, watermark_config=dict(WATERMARK)))
    return {name: got["tokens"] for name, got in vllm_on_cpu.generate(ENGINES[-1], MARKED).items()}


def marked_verification():
    """Whether each verifier takes a watermark: the one that vLLM now calls, and the one that we replaced."""
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    one, rows = torch.zeros(1, dtype=torch.int64), torch.arange(2)
    given = torch.zeros(2, 8), None, rows, rows * 2, rows, one, rows * 0, rows, torch.ones(1), one, 1
    marks = {"contexts": rows[:, None], "watermarking": torch.tensor([True]), "watermark_key": 5}
    outcomes = []
    for verify in (rejection_sampler.rejection_sample, replaced["rejection_sample"][-1]):
        try:
            outcomes.append(bool(verify(*given, **marks)[1] > 0))
        except NotImplementedError:
            outcomes.append(False)
    return outcomes


if __name__ == "__main__":
    model, path, setup = sys.argv[1:]
    results = {}
    if setup == "ascend":
        results["310P"] = on_a_310p(model)
        register_ascend_kernels_late()
    results |= results_of(llm := vllm_on_cpu.start(model, **OPTIONS[setup]), features=setup == "plain")
    if setup == "plain":
        results["marked"] = marked_tokens(model)
    if setup == "ascend":
        results["marked verification"] = marked_verification()
    with open(path, "w") as file:
        json.dump(results, file)
