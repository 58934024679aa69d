"""Sets up our backend once SGLang has chosen it. This runs at start-up, before the scheduler's watchdog starts."""

import functools
import logging

import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.sampler import Sampler

from ...registry.devices import resolve_device
from ..compatibility import is_of_series, signature_mismatch
from ..devices import ops_for
from . import empty_rows
from .sampler import PortableSampler

TESTED = "1.0"
#: The speculative algorithms whose workers verify drafts with `eagle_sample`.
_VERIFIED = ("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP", "STANDALONE", "NGRAM")

logger = logging.getLogger("sglang.portable_sampling")


def make_sampler() -> PortableSampler:
    """Return the sampler for one model runner. Raise if this SGLang differs from what the adapter uses."""
    _require(signature_mismatch("Sampler.forward", Sampler.forward, PortableSampler.forward))
    algorithm = runtime_context.get_spec().speculative_algorithm
    features = runtime_context.get_exec().features
    marks = features.enable_watermark and features.watermark_algorithm == "gumbel"
    _install_hooks(verifies=algorithm in _VERIFIED, marks=marks)
    device = resolve_device(runtime_context.get_device().device)
    _prepare(device, runtime_context.process_model_config().vocab_size, algorithm, marks)
    return PortableSampler()


def _require(mismatch: str | None) -> None:
    if mismatch is not None:
        raise RuntimeError(f"--sampling-backend portable does not fit this SGLang: {mismatch}")


def _install_hooks(verifies: bool, marks: bool) -> None:
    try:
        if verifies:
            from . import verify

            _require(verify.take_over())
        if marks:
            from . import watermark

            _require(watermark.take_over())
        empty_rows.watch_results()
    except (ImportError, AttributeError) as error:
        _require(str(error))


@functools.cache
def _prepare(device: torch.device, vocab_size: int, algorithm: str | None, marks: bool) -> None:
    """Compile the ops and log the choice. The cache is there because a draft model's runner makes a sampler too."""
    if not is_of_series(sglang.__version__, TESTED):
        logger.warning("portable-sampling fits SGLang %s, but is tested only with %s", sglang.__version__, TESTED)
    ops = ops_for(device)
    # SGLang's logits are always float32.
    ops.warm_up(vocab_size, torch.float32, drafts=algorithm in _VERIFIED, watermark=marks)
    work = "samples and verifies drafts" if algorithm in _VERIFIED else "samples"
    if algorithm not in (None, *_VERIFIED):
        work = f"draws only a request's first token: {algorithm} verifies its drafts by itself"
    work += ", and chooses the watermark's tokens" if marks else ""
    logger.info("portable-sampling (backend %s on %s, %s) %s", ops.backend, ops.device, ops.evidence, work)
