"""Loads SGLang's official wheel and its plugins on a CPU, with no server. Import it before SGLang."""

import contextlib
import importlib.util
import os
import sys
from array import array
from types import SimpleNamespace
from unittest import mock

os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_TELEMETRY="1", TRITON_INTERPRET="1")

import torch
import transformers

VOCAB = 700


def _load_plugins():
    """Returns the modules that this loaded."""
    # SGLang imports its vision models' helpers, and torchvision's wheel does not load beside a CPU-only torch.
    assert not transformers.utils.is_torchvision_available()  # Asked first, so that it remembers the truth.
    for name in ("torchvision", "torchvision.io", "torchvision.transforms", "torchvision.transforms.functional"):
        sys.modules[name] = mock.MagicMock(__spec__=importlib.util.spec_from_loader(name, None))
    sys.modules["einops"] = mock.MagicMock(__spec__=importlib.util.spec_from_loader("einops", None))  # Never called.
    importlib.import_module("sglang.srt.runtime_context")
    plugins = importlib.import_module("sglang.srt.plugins")
    before = set(sys.modules)
    plugins.load_plugins()
    return set(sys.modules) - before


LOADED_BY_THE_PLUGIN = _load_plugins()


@contextlib.contextmanager
def configured(backend, **arguments):
    from sglang.srt import runtime_context

    one_rank, model = SimpleNamespace(device_group=None, world_size=1), SimpleNamespace(vocab_size=VOCAB)
    with (
        runtime_context.get_context().override_server_args(sampling_backend=backend, device="cpu", **arguments),
        runtime_context.get_parallel().override(tp_group=one_rank),
        mock.patch.object(runtime_context, "process_model_config", lambda: model),
    ):
        yield


def seat(prompts, settings, **asks):
    """Admit requests. Returns a function that makes their batch's `SamplingBatchInfo` for a step."""
    from sglang.srt.managers.req import Req
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool

    requests = []
    for row, (prompt, own) in enumerate(zip(prompts, settings, strict=True)):
        params = SamplingParams(**own)
        params.verify(VOCAB)
        requests.append(Req(str(row), "", array("q", prompt), params, **asks if row else {}))
        requests[-1].kv.req_pool_idx = row + 1
        # As the scheduler leaves a request whose whole prompt is in this step.
        requests[-1].full_untruncated_fill_ids, requests[-1].extend_end = array("q", prompt), len(prompt)
    pool, slots = SamplingParamsPool(len(requests) + 1, VOCAB, "cpu"), torch.arange(1, len(requests) + 1)
    pool.admit(requests)

    def info(is_prefill):
        made = SamplingBatchInfo(vocab_size=VOCAB, device="cpu")
        made.set_launch_state(requests, pool.gather(slots, slots), num_prefill_rows=len(requests) * is_prefill)
        return made

    return info


def _in_another_stage(result, batch):
    """The result as a pipeline stage rebuilds it from the tensors that the last stage sends."""
    from sglang.srt.managers.scheduler_pp_mixin import SchedulerPPMixin
    from sglang.srt.model_executor.forward_batch_info import PPProxyTensors

    scheduler = mock.Mock(_pp_spec_relay=False, **{"pp_group.is_first_rank": False})
    vars(batch).update(return_logprob=False, req_pool_indices=None)
    sent = SchedulerPPMixin._pp_prepare_tensor_dict(scheduler, result, batch)
    received = PPProxyTensors({name: tensor.clone() for name, tensor in sent.items()})
    metadata = mock.Mock(linker_load_reqs=None, routed_experts_slots=None)
    rebuilt = SchedulerPPMixin._pp_prep_batch_result(scheduler, batch, metadata, received)
    assert rebuilt.logits_output is None and received.tensors.keys() == sent.keys()
    return rebuilt


def finish_reasons(logits_output, tokens, counts=None, route="overlap"):
    """Hand a decode step's result to SGLang's own result processing. Returns each request's finish reason as JSON."""
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor
    from sglang.srt.managers.utils import GenerationBatchResult
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    size = len(tokens if counts is None else counts)
    params = SamplingParams()
    params.normalize(None)
    requests = [Req(str(row), "", array("q", [1]), params) for row in range(size)]
    algorithm = SpeculativeAlgorithm.NONE if counts is None else SpeculativeAlgorithm.EAGLE
    batch = SimpleNamespace(reqs=requests, chunked_req=None, forward_mode=ForwardMode.DECODE, spec_algorithm=algorithm)
    result = GenerationBatchResult(logits_output=logits_output, next_token_ids=tokens, accept_lens=counts)
    result.speculative_num_draft_tokens = len(tokens) // size
    if route == "pipeline":
        result = _in_another_stage(result, batch)
    if route == "overlap":
        result.copy_done = mock.Mock()
        result.copy_to_cpu(return_logprob=False)
    processor = SimpleNamespace(_rows_still_in_batch=lambda batch: [True] * size)
    runs = SchedulerBatchResultProcessor.resolve_output_ids(processor, result, batch)
    for request, run in zip(requests, runs, strict=True):
        request.output_ids.extend(run)
        request.update_finish_state(len(run))
    return [request.finished_reason and request.finished_reason.to_json() for request in requests]
