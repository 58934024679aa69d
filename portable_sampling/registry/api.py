"""`select`, and the `Ops` that it returns."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import NoReturn

import torch

from ..ops import (
    FUSED_OPS,
    OPS,
    Op,
    bans,
    bias,
    cuts,
    draw,
    examples,
    history,
    logprobs,
    penalties,
    speculation,
    step,
    suffix_drafts,
    suffix_store,
    training,
)
from ..ops.training import TRAINING_OPS
from ..stages import pipeline, screening
from ..stages.table import STAGES, StageOps
from .backend import Backend, Evidence
from .devices import resolve_device
from .discovery import Candidate, candidates, starting
from .dispatch import dispatcher
from .errors import BackendError, FallbackWarning, InstallHint
from .limits import declare_ranges
from .planner import Planner
from .selection import Choice, Selection
from .warm_up import LONG_K, warm_up

BACKEND_VARIABLE = "PORTABLE_SAMPLING_BACKEND"


def select(
    device: torch.device | str | None = None,
    *,
    backend: str | Backend | None = None,
    strict: bool = False,
    verify: bool | None = None,
    below: Backend | None = None,
) -> "Ops":
    """Choose the best available implementation of each op for a device. Call it once, at start-up.

    Args:
        device: where every tensor will be. By default it is this machine's accelerator, or else its CPU.
        backend: a name or an instance to put first. Ops that it lacks fall back to the other backends. By default it
            is the name in `PORTABLE_SAMPLING_BACKEND`, if that is set.
        strict: raise instead of falling back. On an accelerator, getting `eager` without naming it is a fallback too.
        verify: compare each op with its reference, and replace a wrong op with the next backend's. By default that is
            done for each backend that has not passed the conformance suite on this kind of chip.
        below: choose only among the backends that rank below this one. A backend uses it to call the next one.

    Example:
        >>> ops = select("cpu")
        >>> ops.entropy(torch.zeros(1, 2))
        tensor([0.6931])
    """
    if not isinstance(backend, str | Backend | None):
        raise TypeError(f"backend must be a name or a Backend instance, not {backend!r}")
    if not isinstance(below, Backend | None):
        raise TypeError(f"below must be a Backend instance, not {below!r}")
    device, origin = resolve_device(device), "backend="
    is_users_call = below is None and not starting.get()  # Otherwise a backend is calling.
    if backend is None and is_users_call:
        backend, origin = os.environ.get(BACKEND_VARIABLE, "").strip() or None, BACKEND_VARIABLE
    usable, found = candidates(device, backend, origin, below)
    if not usable:
        raise BackendError(f"no backend can run on {device}. Is portable-sampling installed?\n" + "\n".join(found))
    has_only_fallback = backend is None and usable[0].priority <= 0
    if strict and has_only_fallback and device.type != "cpu":
        problem = f"strict=True allows no fallback, and only the fallback {usable[0].name!r} can run on {device}:"
        raise BackendError("\n  ".join((problem, *found)))
    if is_users_call:
        _warn_of_slow_setup(device, usable, found if has_only_fallback else [])
    selection = Selection(usable, device, strict, verify)
    selection.require(*(name for name, op in OPS.items() if not op.optional))
    return Ops(Planner(selection), "the best available" if backend is None else f"named by {origin}", found)


def _warn_of_slow_setup(device: torch.device, usable: list[Candidate], passed_over: list[str]) -> None:
    for remark in (*passed_over, *usable[0].notes.values()):
        if isinstance(remark, InstallHint):
            _warn_once(f"{device.type} devices will sample in plain torch, which is slow. {remark}")
    if all(each.unused_table for each in usable):
        warnings.warn(str(usable[0].unused_table), RuntimeWarning, stacklevel=3)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=4)


class Ops(StageOps):
    """Every op for one device, as attributes such as `ops.sample(...)`. `select` makes it.

    You cannot assign to its attributes. The backend behind an op can still change. If the op is verified at a call or
    in `warm_up` and turns out wrong, the next backend takes over.
    """

    #: The device that every tensor must be on.
    device: torch.device
    #: The name of the backend that was asked for, or else of the best available one.
    backend: str
    #: That backend's evidence label: "device", "simulated", "compiled" or "interpreted".
    evidence: Evidence
    # The `Sampler`, the conformance suite and the benchmark plan their calls through this. It is not for users.
    planner: Planner
    _why: str
    _found: Sequence[str]

    # The references stand here so that editors and type checkers know the arguments. Each instance replaces them.
    sample = staticmethod(pipeline.sample)
    screen_logits = staticmethod(screening.screen_logits)

    bitmask = staticmethod(bans.bitmask)
    apply_logit_bias = staticmethod(bias.apply_logit_bias)
    apply_min_tokens = staticmethod(bans.apply_min_tokens)
    apply_penalties = staticmethod(penalties.apply_penalties)
    apply_bad_words = staticmethod(bans.apply_bad_words)
    apply_forced_tokens = staticmethod(bans.apply_forced_tokens)
    apply_temperature = staticmethod(cuts.apply_temperature)
    apply_min_p = staticmethod(cuts.apply_min_p)
    apply_top_k_top_p = staticmethod(cuts.apply_top_k_top_p)
    sampling_mask = staticmethod(cuts.sampling_mask)
    gumbel_sample = staticmethod(draw.gumbel_sample)

    accept_drafts = staticmethod(speculation.accept_drafts)
    accept_tree = staticmethod(speculation.accept_tree)
    rejection_sample = staticmethod(speculation.rejection_sample)
    store_outputs = staticmethod(suffix_store.store_outputs)
    suffix_drafts = staticmethod(suffix_drafts.suffix_drafts)

    token_logprobs = staticmethod(logprobs.token_logprobs)
    topk_logprobs = staticmethod(logprobs.topk_logprobs)
    entropy = staticmethod(logprobs.entropy)
    replay_forward = staticmethod(training.replay_forward)
    replay_backward = staticmethod(training.replay_backward)

    bincount = staticmethod(history.bincount)
    post_update = staticmethod(history.post_update)
    gather_inputs = staticmethod(step.gather_inputs)
    begin_step = staticmethod(step.begin_step)
    end_step = staticmethod(step.end_step)

    def __init__(self, planner: Planner, why: str, found: Sequence[str]) -> None:
        first, device = planner.selection.usable[0], planner.selection.device
        vars(self).update(device=device, backend=first.name, evidence=first.evidence, planner=planner)
        vars(self).update(
            {name: dispatcher(planner, op) for name, op in (OPS | FUSED_OPS).items()}, _why=why, _found=found
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("the attributes of Ops are read-only: call select() again for another choice")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __deepcopy__(self, memo: object) -> "Ops":
        return self

    def __repr__(self) -> str:
        return f"<Ops {self.backend} on {self.device}>"

    @property
    def providers(self) -> Mapping[str, str]:
        """The name of the backend that won each op. Reading this first verifies any op that is still unverified."""
        return MappingProxyType({name: choice.chain[0].backend for name, choice in self._choices.items()})

    @property
    def _choices(self) -> Mapping[str, Choice]:
        selection = self.planner.selection
        selection.verify_deferred()
        return {name: selection.choices[name] for name in OPS if selection.serves(name)}

    def explain(self) -> str:
        """Describe, for people, which backends were found, which one won each op, and why the others lost."""
        selection, choices, width = self.planner.selection, self._choices, max(map(len, OPS))
        used = {implementation.backend for choice in choices.values() for implementation in choice.chain}
        verified = [name for name in selection.checked if name in used]
        refused = [name for name in OPS if name not in choices]
        lines = [
            f"Device: {self.device}",
            f"Backend: {self.backend} ({self._why})",
            f"Verified at start-up: {'the ops taken from ' + ', '.join(verified) if verified else 'nothing'}",
            *([f"Refused when called, for want of an implementation: {', '.join(refused)}"] if refused else []),
            "Found:",
            *(f"  {line}" for line in self._found),
            "Ops:",
            *(f"  {name:<{width}}  {_describe(choice)}" for name, choice in choices.items()),
            *(f"  {name:<{width}}  nobody, so a call raises  ({selection.choices[name].reasons})" for name in refused),
        ]
        return "\n".join(lines)

    def within(self, **bounds: range | int) -> AbstractContextManager[None]:
        """Declare the range of a slot table's values, as in `with ops.within(top_k=range(1, 65))`.

        The declaration applies to the calls that this thread makes inside the block. Every slot that those calls use
        must have a value in the range. A kernel that `accepts` only such values can then serve those calls. A call that
        is captured there relies on the range in every replay.
        """
        return declare_ranges(bounds)

    def warm_up(
        self,
        vocab_size: int,
        dtype: torch.dtype,
        *,
        drafts: bool = True,
        training: bool = False,
        head: bool = False,
        watermark: bool = False,
        soft_cap: bool = False,
    ) -> None:
        """Run every op in every variant, so that no later call with this vocabulary and dtype compiles anything.

        That covers float32 copies of the logits too. If a backend needs verification, this call also verifies its ops
        in this dtype.

        Args:
            drafts: False leaves out what only speculative decoding needs.
            training: True adds the two passes of `replay_logprobs`, which serving does not need.
            head: True adds `screen_logits`, for an output layer whose weights have this dtype.
            watermark: True adds `mark_rows`, and the draws with `marks`.
            soft_cap: True adds the draws whose state has a soft cap.
        """
        names = [name for name, op in (OPS | FUSED_OPS).items() if drafts or not _is_for_drafts(op)]
        calls = {name: (dtype, torch.float32) for name in names if training or name not in TRAINING_OPS}
        if not head:
            del calls["screen_logits"]
        if not watermark:
            del calls["mark_rows"]
        rare = [*examples.rare_in_steps((), drafts), *examples.rare_in_steps(examples.SIDE_OUTPUTS, drafts)]
        rare += [group | {"marks"} for group in rare if watermark]
        warm_up(self.planner.selection, vocab_size, dtype, calls, most_logprobs=LONG_K, rare=rare)
        if soft_cap:  # The cap is the first stage, so it meets float32 logits only if a head made them.
            draws = dict.fromkeys(("sample", "sample_and_score"), (dtype, torch.float32) if head else (dtype,))
            draws |= {"screen_logits": (dtype,)} if head else {}
            rare = [group | {examples.SOFT_CAP} for group in rare]
            warm_up(self.planner.selection, vocab_size, dtype, draws, most_logprobs=LONG_K, rare=rare)


def _is_for_drafts(op: Op) -> bool:
    """Such an op requires drafts, or belongs to the suffix drafter and its store."""
    return ("drafts" in op.kinds and "drafts" not in op.defaults) or "store_tokens" in op.kinds


def _describe(choice: Choice) -> str:
    winner = choice.chain[0]
    remarks = [winner.note] if winner.note else []
    if not winner.is_composed and (unfused := winner.unfused(STAGES)):
        remarks.append(f"single ops run before it for {', '.join(stage.name for stage in unfused)}")
    for implementation, fallback in zip(choice.chain, (*choice.chain[1:], None), strict=True):
        if implementation.lacks:
            fate = f"go to {fallback.backend}" if fallback else "are refused"
            remarks.append(f"calls with {', '.join(implementation.lacks)} {fate}")
    remarks += [f"{backend}: {reason}" for backend, reason in choice.losers.items()]
    return winner.backend + (f"  ({'; '.join(remarks)})" if remarks else "")
