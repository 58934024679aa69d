"""Checks that a vLLM model runner has everything that the adapter replaces or reads."""

import dataclasses
import inspect
from typing import Any

from ...registry.errors import describe
from ..compatibility import missing_fields, signature_mismatch
from . import hooks, tables

_RUNNER_FIELDS = ("rejection_sampler", "sample")
_CONFIG_FIELDS = ("speculative_config", "watermark_config")
_DRAFTING_FIELDS = ("num_speculative_tokens", "rejection_sample_method", "enable_adaptive_verification")
_SAMPLER_FIELDS = (
    *("sampling_states", "req_states", "logits_processors", "penalties_state", "thinking_budget_state.enabled"),
    *("logprobs_mode", "use_fp64_gumbel", "return_sampling_mask", "use_flashinfer", "trace_replay_state"),
    *("add_request", "apply_staged_writes", "apply_sampling_params", "_sample_random", "get_logprobs_dims"),
    *("logprob_token_ids_state.num_token_ids.gpu", "logprob_token_ids_state.token_ids.gpu"),
)
_THINKING_FIELDS = ("use_thinking_budget", "reasoning_end_token_ids", "apply")
_VERIFIER_FIELDS = ("num_speculative_steps", "synthetic_conditional_rates", "fly_window_size")
_CONTEXT_FIELDS = ("idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos", "input_ids", "pos")


def mismatches(runner: Any) -> list[str]:
    """Return a message for each way in which this runner differs from what the adapter uses. Nothing is changed."""
    try:
        from vllm.triton_utils.dispatcher import register_kernels  # noqa: F401
        from vllm.v1.worker.gpu.sample.sampler import Sampler

        own = type(runner.sampler)
        if not issubclass(own, Sampler) or overrides(own, Sampler, "sample", "__call__"):
            return [f"the runner samples with {own.__module__}.{own.__name__}, which has a draw of its own"]
        return _in_sampler(runner.sampler) + _in_runner(runner) + _in_output() + _in_hooks()
    except Exception as error:
        return [describe(error)]


def overrides(subclass: type, base: type, *methods: str) -> bool:
    return any(getattr(subclass, name) is not getattr(base, name) for name in methods)


def _in_sampler(sampler: Any) -> list[str]:
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

    if problems := missing_fields("Sampler", sampler, _SAMPLER_FIELDS):
        return problems
    problems = missing_fields("Sampler's state", tables.owners(sampler), tables.PATHS)
    if sampler.thinking_budget_state.enabled:
        problems += missing_fields("ThinkingBudgetState", sampler.thinking_budget_state, _THINKING_FIELDS)
    given = {field.name for field in dataclasses.fields(LogitsContext)}
    problems += [f"LogitsContext has no {name}" for name in _CONTEXT_FIELDS if name not in given]
    arguments = list(inspect.signature(sampler.add_request).parameters)
    if arguments != ["req_idx", "sampling_params"]:
        problems.append(f"Sampler.add_request takes other arguments: {', '.join(arguments)}")
    return problems


def _in_runner(runner: Any) -> list[str]:
    problems = missing_fields("the runner", runner, _RUNNER_FIELDS)
    problems += missing_fields("VllmConfig", runner.vllm_config, _CONFIG_FIELDS)
    if not problems and (drafting := runner.vllm_config.speculative_config) is not None:
        problems += missing_fields("SpeculativeConfig", drafting, _DRAFTING_FIELDS)
        problems += missing_fields("RejectionSampler", runner.rejection_sampler, _VERIFIER_FIELDS)
    return problems


def _in_output() -> list[str]:
    """Check the route by which a request with no token left is ended."""
    from vllm.outputs import RequestError  # noqa: F401
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    arguments = list(inspect.signature(AsyncOutput).parameters)
    if arguments[:2] != ["model_runner_output", "sampler_output"]:
        return [f"AsyncOutput takes other arguments: {', '.join(arguments)}"]
    return []


def _in_hooks() -> list[str]:
    problems = []
    for hook in hooks.HOOKS:
        try:
            theirs = getattr(hook.host(), hook.name)
            if hook.is_shortcut and hooks.package_of(theirs) != "vllm":  # That patch will get every call.
                continue
            problem = signature_mismatch(hook.path, theirs, hook.ours)
        except Exception as error:
            problem = f"{hook.path} cannot be loaded: {describe(error)}"
        problems += [problem] if problem else []
    return problems
