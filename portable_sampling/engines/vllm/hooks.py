"""The table of vLLM's functions that we replace, and the code that installs ours in their place."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from . import fused, launchers
from .fallbacks import fall_back, replaced

_RUNNER = "vllm.v1.worker.gpu"


class Hook:
    """One function of ours, which replaces the function or method of the same name in vLLM.

    Args:
        module: the module of vLLM's that defines the function, or the class.
        ours: our function. It returns `NotImplemented` for a call that it cannot serve.
        cls: the name of the class, if `ours` replaces a method.
        name: the name of what it replaces, if that differs.
        is_shortcut: True if `ours` only saves time. A later patch, such as a profiler's, may then stay in its place.
    """

    def __init__(
        self, module: str, ours: Callable[..., Any], cls: str | None = None, name: str = "", is_shortcut: bool = False
    ) -> None:
        self.module, self.ours, self.cls, self.name = module, ours, cls, name or ours.__name__
        self.is_shortcut = is_shortcut
        self.label = f"{cls}.{self.name}" if cls else self.name
        self.path = f"{module}.{self.label}"
        #: The object that vLLM calls once the hook is installed.
        self.installed: Any = None
        #: The class or the modules that refer to that object. A port may later patch any of them.
        self._holders: list[Any] = []

    def host(self) -> Any:
        module = importlib.import_module(self.module)
        return getattr(module, self.cls) if self.cls else module

    def with_fallback(self) -> Callable[..., Any]:
        """Return a function that calls ours, and the replaced one whenever ours cannot serve the call."""
        ours, name, known = self.ours, self.name, inspect.signature(self.ours).parameters.keys()
        count = len(known)

        @functools.wraps(ours)
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) <= count and (not kwargs or kwargs.keys() <= known):
                result = ours(*args, **kwargs)
            elif all(x is None for x in (*args[count:], *(kwargs[key] for key in kwargs.keys() - known))):
                result = ours(*args[:count], **{key: kwargs[key] for key in kwargs.keys() & known})
            else:  # The call uses an argument that a later vLLM or a platform has added.
                result = NotImplemented
            return fall_back(name, *args, **kwargs) if result is NotImplemented else result

        return call

    def note_installed(self) -> None:
        self.installed, self._holders = getattr(self.host(), self.name), [] if self.is_shortcut else [self.host()]
        if not self.cls:
            runner = (module for name, module in list(sys.modules.items()) if name.startswith(f"{_RUNNER}.") and module)
            self._holders += [module for module in runner if self.name in vars(module)]

    def reclaim(self) -> list[Any]:
        """Reinstall the hook wherever another function replaced it. Return those functions, which become fallbacks."""
        others = []
        for holder in self._holders:
            if (theirs := getattr(holder, self.name)) is not self.installed:
                setattr(holder, self.name, self.installed)
                if theirs not in others:
                    others.append(theirs)
        replaced[self.name] += others
        return others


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
    Hook(f"{_RUNNER}.sample.sampler", fused.decode, "Sampler", "__call__", is_shortcut=True),
    Hook(f"{_RUNNER}.sample.sampler", fused.sample, "Sampler"),
    Hook(f"{_RUNNER}.spec_decode.rejection_sampler", fused._verify, "RejectionSampler"),
)


def install() -> None:
    """Install every hook, unless this process has done so already."""
    if HOOKS[0].installed is not None:
        return
    from vllm.triton_utils.dispatcher import register_kernels

    for hook in HOOKS:
        replaced[hook.name].append(getattr(hook.host(), hook.name))
    register_kernels({hook.path: hook.with_fallback() for hook in HOOKS if not hook.cls})
    for hook in HOOKS:
        if hook.cls:
            setattr(hook.host(), hook.name, hook.with_fallback())
        else:  # A platform retunes some kernels for each worker, and follows `fn` to find their heuristics.
            getattr(hook.host(), hook.name).fn = replaced[hook.name][0]
        hook.note_installed()


def package_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", "another plugin")).partition(".")[0]
