"""The result of `select`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NoReturn

import torch

from ..ops import OPS
from ..stages.table import STAGES_BY_NAME
from .backend import Evidence
from .choices import Choice, Chooser
from .limits import promise
from .typed import TypedOps
from .warming import LONG_K, warm_up


class Ops(TypedOps):
    """One implementation of every op for one device, as attributes: `ops.sample(...)`. Immutable; made by `select`."""

    #: The device that every tensor must be on.
    device: torch.device
    #: The name of the backend that was asked for, or of the best available one.
    backend: str
    #: What a run of that backend shows: "device", "simulated", "compiled" or "interpreted".
    evidence: Evidence

    _chooser: Chooser
    _preamble: tuple[str, ...]

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    @property
    def providers(self) -> Mapping[str, str]:
        """The name of the backend that won each op."""
        return MappingProxyType({name: choice.chain[0].backend for name, choice in self._choices.items()})

    @property
    def _choices(self) -> Mapping[str, Choice]:
        self._chooser.settle()
        return {name: choice for name, choice in self._chooser.choices.items() if name in OPS and choice.chain}

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Ops is immutable: call select() again for another choice")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __deepcopy__(self, memo: object) -> "Ops":
        return self

    def __repr__(self) -> str:
        return f"<Ops {self.backend} on {self.device}>"

    def explain(self) -> str:
        """For people: which backends were found, and for each op who won, who lost and why."""
        choices = self._choices
        lines, width = [*self._preamble, "Ops:"], max(map(len, OPS))
        for name, choice in choices.items():
            winner = choice.chain[0]
            remarks = [winner.note] if winner.note else []
            if name == "sample" and (unfused := [stage for stage in STAGES_BY_NAME if stage not in winner.fuses]):
                remarks.append(f"single ops run before it for {', '.join(unfused)}")
            for implementation, fallback in zip(choice.chain, (*choice.chain[1:], None), strict=True):
                if implementation.lacks:
                    fate = f"go to {fallback.backend}" if fallback else "are refused"
                    remarks.append(f"calls with {', '.join(implementation.lacks)} {fate}")
            remarks += [f"{backend}: {reason}" for backend, reason in choice.losers.items()]
            lines.append(f"  {name:<{width}}  {winner.backend}" + (f"  ({'; '.join(remarks)})" if remarks else ""))
        for name in OPS:
            if name not in choices:
                lines.append(f"  {name:<{width}}  nobody, so a call raises  ({self._chooser.choices[name].reasons})")
        return "\n".join(lines)

    def within(self, **bounds: range | int) -> AbstractContextManager[None]:
        """Inside `with ops.within(top_k=range(1, 65))`, you promise that of every slot that this thread's calls name.

        A kernel that `accepts` only such values can then serve them. A captured call keeps relying on the promise.
        """
        return promise(bounds)

    def warm_up(self, vocab_size: int, dtype: torch.dtype) -> None:
        """Run every op in every variant, so that no later call with this vocabulary and dtype compiles anything.

        The backends that `select` verifies are verified in this dtype too.
        """
        every = self._chooser.choices
        warm_up(self._chooser, vocab_size, dtype, every, every, most_logprobs=LONG_K, rare=True)
