"""Taking over a worker's sampling, whole or not at all, once its model is loaded and every other plugin has run."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from ...ops.tensors import MAX_VOCAB
from ...registry.errors import describe
from ..compatibility import is_of_series, missing_fields, signature_mismatch
from ..devices import ops_for
from . import fused, hooks, logger, rules
from .fallbacks import replaced
from .process import process

TESTED = ("0.34", "0.35", "0.36")
_OFF = "portable-sampling is off, so sampling stays as it was and its extra arguments do nothing: %s"

_CONFIG_FIELDS = ("kernel_config.enable_jit_warmup", "speculative_config", "watermark_config")
_DRAFTING_FIELDS = ("num_speculative_tokens", "rejection_sample_method", "enable_adaptive_verification")


@functools.cache
def take_over_later() -> None:
    """A platform registers its kernels after plugins have loaded, and a model may then swap the sampler."""
    try:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        _call_after(WorkerWrapperBase, "init_device", _watch_runner)
        _call_after(SamplingParams, "verify", rules.verify)
    except Exception as error:  # vLLM does not catch what a plugin raises, and would not start.
        logger.warning(_OFF, describe(error))


def _call_after(owner: Any, name: str, follow: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        follow(*args, **kwargs)
        return result

    setattr(owner, name, both)


def _watch_runner(wrapper: Any) -> None:
    if problems := missing_fields("the worker", wrapper, ["worker.model_runner.load_model"]):
        logger.warning(_OFF, *problems)
        return
    runner = wrapper.worker.model_runner
    _call_after(runner, "load_model", lambda *_, **__: take_over(runner))


def take_over(runner: Any) -> None:
    import vllm

    if (sampler := getattr(runner, "sampler", NotImplemented)) is None:  # It pools, or is an earlier pipeline stage.
        return
    if problems := mismatches(runner):
        logger.warning(_OFF, "; ".join(problems))
        return
    if not is_of_series(vllm.__version__, *TESTED):
        tested = ", ".join(TESTED)
        logger.warning("portable-sampling fits vLLM %s, but is tested only with %s", vllm.__version__, tested)
    config = runner.vllm_config
    if (drafting := config.speculative_config) is not None:
        process.max_drafts = max(process.max_drafts, drafting.num_speculative_tokens)
        process.standard_verification = (
            drafting.rejection_sample_method == "standard"
            and not drafting.enable_adaptive_verification
            and config.watermark_config is None
        )
    hooks.install()
    _on_admission(sampler)
    _call_after(sampler, "apply_staged_writes", lambda *_, **__: _on_admission(sampler))
    fused.adopt(sampler, warms_up=config.kernel_config.enable_jit_warmup)
    rules.adopt(sampler)
    _report(runner)


def mismatches(runner: Any) -> list[str]:
    """Every way in which this runner differs from what the hooks use. It changes nothing."""
    try:
        from vllm.triton_utils.dispatcher import register_kernels  # noqa: F401
        from vllm.v1.worker.gpu.sample.sampler import Sampler

        kind = type(runner.sampler)
        if not issubclass(kind, Sampler) or any(_overrides(kind, Sampler, name) for name in ("sample", "__call__")):
            return [f"the runner samples with {kind.__module__}.{kind.__name__}, which has a draw of its own"]
        problems = missing_fields("Sampler", runner.sampler, fused.SAMPLER_FIELDS)
        problems += missing_fields("VllmConfig", runner.vllm_config, _CONFIG_FIELDS)
        if not problems:
            problems = fused.processor_mismatches(runner.sampler) + rules.mismatches(runner.sampler)
        problems += missing_fields("the runner", runner, ["rejection_sampler"])
        if (drafting := runner.vllm_config.speculative_config) is not None:
            problems += missing_fields("SpeculativeConfig", drafting, _DRAFTING_FIELDS)
            problems += missing_fields("RejectionSampler", runner.rejection_sampler, fused.VERIFIER_FIELDS)
    except Exception as error:
        return [describe(error)]
    for hook in hooks.HOOKS:
        try:
            problem = signature_mismatch(hook.path, getattr(hook.host(), hook.name), hook.ours)
        except Exception as error:
            problem = f"{hook.path} cannot be loaded: {describe(error)}"
        problems += [problem] if problem else []
    return problems


def _overrides(kind: type, base: type, name: str) -> bool:
    return getattr(kind, name) is not getattr(base, name)


def _report(runner: Any) -> None:
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    ops, taken = ops_for(runner.sampler.penalties_state.output_bin_counts.device), []
    for hook in hooks.HOOKS:
        package = hooks.package_of(replaced[hook.name][-1])
        taken.append(hook.label if package in ("vllm", "triton") else f"{hook.label} (from {package})")
    if (verifier := runner.rejection_sampler) is not None and _overrides(type(verifier), RejectionSampler, "_verify"):
        logger.warning("%s verifies drafts by itself, so portable-sampling may not", type(verifier).__name__)
        taken.pop()
    names = ", ".join(taken)
    logger.info("portable-sampling (backend %s on %s, %s) took over %s", ops.backend, ops.device, ops.evidence, names)
    if logger.isEnabledFor(logging.DEBUG):  # Explaining verifies every op, the unused ones too.
        logger.debug("%s", ops.explain())


def _on_admission(sampler: Any) -> None:
    penalties, seated = sampler.penalties_state, list(sampler.req_states.req_id_to_index.values())
    if penalties.output_bin_counts.shape[1] <= MAX_VOCAB:
        is_read = not seated or penalties.use_penalty[seated].any()  # vLLM's dummy runs seat no request.
        process.seen_of[penalties.output_bin_counts] = penalties.prompt_bin_mask, bool(is_read)
    for hook in hooks.HOOKS:
        for theirs in hook.reclaim():
            package = hooks.package_of(theirs)
            logger.info(
                "portable-sampling took %s back from %s, whose function is now its fallback", hook.label, package
            )
