"""Takes over a worker's sampling, either completely or not at all."""

import functools
import logging
from typing import Any

from ...ops.tensors import MAX_VOCAB
from ...registry.warm_up import LONG_K, warm_up
from ..compatibility import is_of_series, missing_fields
from ..devices import ops_for
from ..patching import call_after, call_before, call_instead
from . import empty_rows, fused, hooks, output_layer, port_takeover, rules, watermark
from .fallbacks import replaced
from .mismatches import mismatches, overrides
from .process import logger, process

TESTED = ("0.34", "0.35", "0.36")
_OFF = "portable-sampling is off, so vLLM samples by itself and requests that use our rules fail: %s"


def watch_worker(wrapper: Any, with_head: bool = False) -> None:
    """Take over once this worker has loaded its model, and compile before it reports that it is ready.

    Taking over cannot happen earlier. A platform registers its kernels after the plugins have loaded, and a model may
    replace the sampler. With `with_head`, the worker also draws from hidden states if it can.
    """
    worker = wrapper.worker
    wrapper.portable_sampling_problem = None  # The engine core reads here why this worker cannot run our rules.

    def load_model(load: Any, *args: Any, **kwargs: Any) -> Any:
        with watermark.refusals_held_back(getattr(worker.model_runner, "vllm_config", None)) as refusals:
            result = load(*args, **kwargs)
        after_loading()
        if refusals and not port_takeover.is_taken_over(worker.model_runner):
            raise refusals[0]
        return result

    def after_loading() -> None:
        runner = worker.model_runner
        if getattr(runner, "sampler", NotImplemented) is None:  # The model pools, or a later pipeline stage samples.
            return
        is_port = port_takeover.is_port(runner)
        if problems := port_takeover.mismatches(runner) if is_port else mismatches(runner):
            _stay_off(wrapper, problems)
            return
        if is_port:
            try:
                compile_ops = port_takeover.take_over(runner).warm_up
            except (ImportError, ValueError) as error:
                _stay_off(wrapper, [str(error)])
                return
        else:
            wrapper.portable_sampling_problem, compile_ops = take_over(runner), functools.partial(_warm_up, runner)
        if with_head:
            output_layer.adopt(worker)
        _warn_if_untested()
        call_before(worker, "compile_or_warm_up_model", lambda *_, **__: compile_ops())

    if problems := missing_fields("the worker", worker, ["model_runner.load_model", "compile_or_warm_up_model"]):
        _stay_off(wrapper, problems)
    else:
        call_instead(worker.model_runner, "load_model", load_model)


def _stay_off(wrapper: Any, problems: list[str]) -> None:
    wrapper.portable_sampling_problem = "; ".join(problems)
    logger.warning(_OFF, wrapper.portable_sampling_problem)


def _warn_if_untested() -> None:
    import vllm

    if not is_of_series(vllm.__version__, *TESTED):
        tested = ", ".join(TESTED)
        logger.warning("portable-sampling fits vLLM %s, but is tested only with %s", vllm.__version__, tested)


def take_over(runner: Any) -> str | None:
    """Take over a runner that has no `mismatches`. If it cannot run the built-in rules, return the reason."""
    import vllm

    is_tested = is_of_series(vllm.__version__, *TESTED)
    config, sampler = runner.vllm_config, runner.sampler
    if (drafting := config.speculative_config) is not None:
        process.max_drafts = max(process.max_drafts, drafting.num_speculative_tokens)
        process.standard_verification = (
            drafting.rejection_sample_method == "standard" and not drafting.enable_adaptive_verification
        )
    hooks.install()
    empty_rows.watch(runner)
    _after_admission(sampler)
    call_after(sampler, "apply_staged_writes", lambda *_, **__: _after_admission(sampler))
    (call,) = replaced["__call__"]  # An earlier patch of it must see every step.
    knows_call = is_tested and hooks.package_of(call) == "vllm" and not hasattr(call, "__wrapped__")
    fused.adopt(sampler, knows_call, marker := watermark.adopt(runner))
    _log_hooks(runner, has_watermark=marker is not None)
    return rules.adopt(sampler)


def _warm_up(runner: Any) -> None:
    """Compile every op. This ignores vLLM's `enable_jit_warmup`, which `--enforce-eager` turns off."""
    sampler, dtype = runner.sampler, runner.vllm_config.model_config.head_dtype
    if (vocab_size := sampler.sampling_states.vocab_size) > MAX_VOCAB:
        return
    ops = ops_for(sampler.req_states.device)
    marks = runner.vllm_config.watermark_config is not None
    ops.warm_up(vocab_size, dtype, drafts=process.max_drafts > 0, watermark=marks)
    if sampler.logprobs_mode == "processed_logprobs":  # Without a sampling mask, they may take other kernels.
        calls, rare = {"sample_and_score": (dtype,)}, [["modes"]] + [["modes", "marks"]] * marks
        warm_up(ops.planner.selection, vocab_size, dtype, calls, most_logprobs=LONG_K, rare=rare)


def _after_admission(sampler: Any) -> None:
    """Note whether any request now has a penalty, and take back any hook that another plugin has replaced."""
    penalties, slots = sampler.penalties_state, list(sampler.req_states.req_id_to_index.values())
    if penalties.output_bin_counts.shape[1] <= MAX_VOCAB:
        is_read = not slots or penalties.use_penalty[slots].any()  # vLLM's dummy runs give no request a slot.
        # vLLM gives `post_update` only the counts, so what else it needs travels as an attribute of that tensor.
        penalties.output_bin_counts.portable_sampling_penalties = penalties.prompt_bin_mask, bool(is_read)
    for hook in hooks.HOOKS:
        for theirs in hook.reclaim():
            package = hooks.package_of(theirs)
            logger.info(
                "portable-sampling took %s back from %s, whose function is now its fallback", hook.label, package
            )


def _log_hooks(runner: Any, has_watermark: bool) -> None:
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    ops, taken = ops_for(runner.sampler.penalties_state.output_bin_counts.device), []
    for hook in hooks.HOOKS:
        package = hooks.package_of(replaced[hook.name][-1])
        taken.append(hook.label if package in ("vllm", "triton") else f"{hook.label} (from {package})")
    if (verifier := runner.rejection_sampler) is not None and overrides(type(verifier), RejectionSampler, "_verify"):
        logger.warning("%s verifies drafts by itself, so portable-sampling leaves it alone", type(verifier).__name__)
        taken.pop()  # That hook is the last one.
    names = ", ".join(taken + ["the watermark"] * has_watermark)
    logger.info("portable-sampling (backend %s on %s, %s) took over %s", ops.backend, ops.device, ops.evidence, names)
    if logger.isEnabledFor(logging.DEBUG):  # `explain` is slow, because it verifies every op.
        logger.debug("%s", ops.explain())
