"""Putting the hooks into vLLM, all or none, and noticing when another plugin replaces one."""

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...ops.tensors import MAX_VOCAB
from ...registry.errors import describe
from ..compatibility import signature_mismatch, version_mismatch
from ..devices import ops_for
from . import fused, launchers, logger
from .process import process

SERIES = "0.35"
_RUNNER = "vllm.v1.worker.gpu"


@dataclass(frozen=True)
class Hook:
    """`ours` replaces the function of the same name in a module of vLLM's, or the method in one of its classes."""

    module: str
    ours: Callable[..., Any]
    cls: str | None = None

    @property
    def name(self) -> str:
        return self.ours.__name__

    @property
    def path(self) -> str:
        return ".".join(filter(None, (self.module, self.cls, self.name)))

    def host(self) -> Any:
        module = importlib.import_module(self.module)
        return getattr(module, self.cls) if self.cls else module


HOOKS = (
    Hook(f"{_RUNNER}.structured_outputs", launchers._apply_grammar_bitmask_kernel),
    Hook(f"{_RUNNER}.sample.logit_bias", launchers.apply_logit_bias),
    Hook(f"{_RUNNER}.sample.penalties", launchers.bincount),
    Hook(f"{_RUNNER}.sample.penalties", launchers.apply_penalties),
    Hook(f"{_RUNNER}.sample.bad_words", launchers.apply_bad_words),
    Hook(f"{_RUNNER}.sample.gumbel", launchers.apply_temperature),
    Hook(f"{_RUNNER}.sample.min_p", launchers.apply_min_p),
    Hook("vllm.v1.sample.ops.topk_topp_sampler", launchers.apply_top_k_top_p),
    Hook(f"{_RUNNER}.sample.gumbel", launchers.gumbel_sample),
    Hook(f"{_RUNNER}.sample.logprob", launchers.compute_token_logprobs),
    Hook(f"{_RUNNER}.sample.logprob", launchers.compute_topk_scores),
    Hook(f"{_RUNNER}.spec_decode.rejection_sampler_utils", launchers.rejection_sample),
    Hook(f"{_RUNNER}.input_batch", launchers.post_update),
    Hook(f"{_RUNNER}.sample.sampler", fused.sample, "Sampler"),
    Hook(f"{_RUNNER}.spec_decode.rejection_sampler", fused._verify, "RejectionSampler"),
)

_installed: dict[str, Any] = {}  # What each hook became inside vLLM, by name.
_watched: list[tuple[Any, str]] = []  # The modules and classes that should hold one, until they are seen not to.


def take_over() -> None:
    if _installed:
        return
    if problems := mismatches():
        logger.warning("portable-sampling is off, and vLLM keeps its own sampling: %s", "; ".join(problems))
        return
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    process.stock.update({hook.name: getattr(hook.host(), hook.name) for hook in HOOKS})
    register_kernels({hook.path: hook.ours for hook in HOOKS if not hook.cls})
    for hook in HOOKS:
        if hook.cls:
            setattr(hook.host(), hook.name, hook.ours)
        else:  # The platform retunes some kernels later, and follows `fn` to find their heuristics.
            getattr(hook.host(), hook.name).fn = process.stock[hook.name]
        _installed[hook.name] = getattr(hook.host(), hook.name)
    _call_after(Sampler, "__init__", _on_new_sampler)
    _call_after(Sampler, "apply_staged_writes", _on_admission)


def mismatches() -> list[str]:
    """Every way in which this vLLM differs from the one that the hooks were written for. It changes nothing."""
    import vllm

    if problem := version_mismatch(vllm.__version__, SERIES):
        return [problem]
    problems = []
    for hook in HOOKS:
        try:
            problems.append(signature_mismatch(hook.path, getattr(hook.host(), hook.name), hook.ours))
        except Exception as error:  # vLLM does not catch what a plugin raises, and would not start.
            problems.append(f"{hook.path} cannot be loaded: {describe(error)}")
    try:
        from vllm.triton_utils.dispatcher import register_kernels  # noqa: F401
        from vllm.v1.worker.gpu.sample.sampler import Sampler

        if list(inspect.signature(Sampler).parameters)[:1] != ["vllm_config"]:
            problems.append("Sampler does not take vllm_config first")
        stages = "apply_staged_writes", "apply_sampling_params", "_sample_random", "get_logprobs_dims"
        problems += [f"Sampler has no method {name}" for name in stages if not hasattr(Sampler, name)]
    except Exception as error:
        problems.append(describe(error))
    return list(filter(None, problems))


def _call_after(cls: type, name: str, follow: Callable[..., None]) -> None:
    method = getattr(cls, name)

    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        follow(*args, **kwargs)

    setattr(cls, name, both)


def _on_new_sampler(sampler: Any, vllm_config: Any, *_: Any, **__: Any) -> None:
    """Only a worker gets here, once its device is known and the platform's own patches are in."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    _note_penalties(sampler)
    ops = ops_for(sampler.penalties_state.output_bin_counts.device)
    fused.adopt(sampler, warms_up=vllm_config.kernel_config.enable_jit_warmup)
    if (drafting := vllm_config.speculative_config) is not None:
        process.max_drafts = max(process.max_drafts, drafting.num_speculative_tokens)
        process.standard_verification = (
            drafting.rejection_sample_method == "standard"
            and not drafting.enable_adaptive_verification
            and vllm_config.watermark_config is None
        )
    if not _watched:
        _watched.extend(_holders())
        names = ", ".join(f"{hook.cls}.{hook.name}" if hook.cls else hook.name for hook in HOOKS)
        logger.info(
            "portable-sampling (backend %s on %s, %s) took over %s", ops.backend, ops.device, ops.evidence, names
        )
        if logger.isEnabledFor(logging.DEBUG):  # Explaining verifies every op, the unused ones too.
            logger.debug("%s", ops.explain())
    if type(sampler).sample is not Sampler.sample:  # A port may subclass rather than patch.
        _watched.append((type(sampler), "sample"))
    _warn_of_replaced_hooks()


def _on_admission(sampler: Any, *_: Any, **__: Any) -> None:
    _note_penalties(sampler)
    _warn_of_replaced_hooks()


def _note_penalties(sampler: Any) -> None:
    penalties, seated = sampler.penalties_state, list(sampler.req_states.req_id_to_index.values())
    if penalties.output_bin_counts.shape[1] <= MAX_VOCAB:
        is_read = not seated or penalties.use_penalty[seated].any()  # vLLM's dummy runs seat no request.
        process.seen_of[penalties.output_bin_counts] = penalties.prompt_bin_mask, bool(is_read)


def _holders() -> list[tuple[Any, str]]:
    """Each hook's home, and the runner's modules that imported it: ports patch either."""
    runner = [module for name, module in list(sys.modules.items()) if name.startswith(f"{_RUNNER}.") and module]
    copies = [(module, hook.name) for module in runner for hook in HOOKS if not hook.cls and hook.name in vars(module)]
    return list(dict.fromkeys([(hook.host(), hook.name) for hook in HOOKS] + copies))


def _warn_of_replaced_hooks() -> None:
    for holder, name in [(holder, name) for holder, name in _watched if getattr(holder, name) is not _installed[name]]:
        _watched.remove((holder, name))
        theirs = getattr(holder, name)
        source = getattr(getattr(theirs, "func", theirs), "__module__", "another plugin")
        consequence = ""
        if name in ("bincount", "post_update"):
            process.bits_cover_output, consequence = False, ", and penalties go back to vLLM's own kernel"
        logger.warning(
            "%s replaced %s.%s after portable-sampling had taken it over: its version is used%s",
            source,
            holder.__name__,
            name,
            consequence,
        )
