"""What happens when SGLang picks our backend: at start-up, before the scheduler's watchdog runs."""

import functools
import logging

import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.sampler import Sampler

from ...registry.devices import resolve_device
from ...registry.warming import warm_up
from ..compatibility import is_of_series, signature_mismatch
from ..devices import ops_for
from . import NAME
from .sampler import PortableSampler

TESTED = "1.0"
#: The speculative algorithms whose workers verify by `eagle_sample`.
_VERIFIED = ("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP", "STANDALONE", "NGRAM")

logger = logging.getLogger("sglang.portable_sampling")


def make_sampler() -> PortableSampler:
    _require(signature_mismatch("Sampler.forward", Sampler.forward, PortableSampler.forward))
    algorithm = runtime_context.get_spec().speculative_algorithm
    if algorithm in _VERIFIED:
        _take_over_verification()
    device = resolve_device(runtime_context.get_device().device)
    _prepare(device, runtime_context.process_model_config().vocab_size, algorithm)
    return PortableSampler()


def _require(mismatch: str | None) -> None:
    if mismatch is not None:
        raise RuntimeError(f"--sampling-backend {NAME} does not fit this SGLang: {mismatch}")


def _take_over_verification() -> None:
    try:
        from .verify import take_over

        mismatch = take_over()
    except (ImportError, AttributeError) as error:
        mismatch = str(error)
    _require(mismatch)


@functools.cache
def _prepare(device: torch.device, vocab_size: int, algorithm: str | None) -> None:
    """Once, although a draft model's runner makes a sampler too. SGLang's logits are float32."""
    if not is_of_series(sglang.__version__, TESTED):
        logger.warning("portable-sampling fits SGLang %s, but is tested only with %s", sglang.__version__, TESTED)
    names = ["sample", "topk_logprobs", "token_logprobs", "sampling_mask"]
    if algorithm in _VERIFIED:
        names.append("accept_tree")
    if runtime_context.get_spec().speculative_use_rejection_sampling:
        names += ["apply_min_p", "apply_top_k_top_p", "rejection_sample"]
    ops = ops_for(device)
    warm_up(ops._chooser, vocab_size, torch.float32, names, ())
    work = "samples and verifies drafts" if algorithm in _VERIFIED else "samples"
    if algorithm not in (None, *_VERIFIED):
        work = f"draws only a request's first token: {algorithm} verifies its drafts by itself"
    logger.info("portable-sampling (backend %s on %s, %s) %s", ops.backend, ops.device, ops.evidence, work)
