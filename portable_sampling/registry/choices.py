"""Which backend serves each op, and taking an op away from one that fails verification."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..ops import FUSED_OPS, OPS, Op
from ..ops.catalog import Arguments
from ..ops.state import STATE_FIELDS
from ..stages import fused
from ..stages.call import DRAFT_ARGUMENTS
from ..stages.pipeline import composed, ops_of
from ..stages.table import STAGES
from .candidates import Candidate
from .devices import is_capturing
from .dispatch import Dispatcher
from .errors import BackendError, FallbackWarning
from .implementation import Implementation
from .limits import Limited, limits_of
from .prepared import Preparable
from .signatures import SignatureError, missing_keywords
from .verification import Form, disagreement, examples_for

#: The stages of a composed `sample`. An opt-in stage's op may have nobody to serve it, so it is never needed to start.
_COMPOSED = tuple(stage for stage in STAGES if not stage.is_opt_in)
_STEPS = ops_of(_COMPOSED)
_ABSENT = "does not implement it"
_PARTS = "its parts"  # In place of a backend's name, for a fused op that is not fused.


@dataclasses.dataclass(frozen=True)
class Choice:
    """One op's outcome: the winner first, then those that take the calls it cannot; and why each other lost."""

    chain: tuple[Implementation, ...]
    losers: Mapping[str, str]

    @property
    def reasons(self) -> str:
        return "; ".join(f"{backend}: {reason}" for backend, reason in self.losers.items())


class Chooser:
    """The choices of one `select`.

    Verifying an op compiles it. So unless `verify` or `strict` asks for an answer at once, the project's own kernels
    are verified when they are first needed, in the form that is needed.
    """

    def __init__(self, usable: list[Candidate], device: torch.device, strict: bool, verify: bool | None) -> None:
        self._usable, self.device, self._strict = usable, device, strict
        self._waits = verify is None and not strict
        #: The backends that are verified.
        self.doubted = [
            each.name for each in usable if device.type != "meta" and (not each.proven if verify is None else verify)
        ]
        self.choices: dict[str, Choice] = {}
        self.dispatchers: dict[str, Dispatcher] = {}
        self._calls: dict[str, Callable[..., Any]] = {}
        self._offers: dict[tuple[str, str], Implementation | str] = {}
        self._verified: dict[tuple[str, str], set[Form]] = {}
        self._lock = threading.RLock()
        for op in sorted(OPS.values(), key=lambda op: op.name == "sample"):  # `sample` may be composed of the others.
            self._choose(op)
        for op in FUSED_OPS.values():
            if op.name in usable[0].functions and all(map(self.serves, fused.PARTS)):
                self._choose(op)

    def is_preparable(self, name: str) -> bool:
        return self.serves(name) and isinstance(self.choices[name].chain[0].function, Preparable)

    def serves(self, name: str) -> bool:
        return name in self.choices and bool(self.choices[name].chain)

    def takes_keyword(self, name: str, keyword: str) -> bool:
        """Whether some backend serves the op's calls that have this argument."""
        return any(keyword not in each.missing_keywords for each in self.choices[name].chain)

    def require(self, name: str) -> None:
        """Raise if no backend serves the op."""
        if not self.serves(name):
            raise BackendError(f"{self._why_nothing} for {name}: {self.choices[name].reasons}")

    @property
    def bounded_tables(self) -> set[str]:
        """The tables on whose values some implementation has bounds."""
        return {name for choice in self.choices.values() for each in choice.chain for name in each.bounds}

    def unverified(self, op: Op, form: Form) -> Iterator[Implementation]:
        for implementation in self.choices[op.name].chain:
            backend = implementation.backend
            if backend in self.doubted and form not in self._verified.get((op.name, backend), ()):
                yield implementation

    def verify(self, op: Op, form: Form) -> None:
        """Demote the op's implementations that are wrong in this form. It raises if a required op has none left."""
        with self._lock, _disable_current_modes():
            while (implementation := next(self.unverified(op, form), None)) is not None:
                if fault := self._fault(op, implementation, form):
                    self._lose(op, implementation.backend, fault)
                    self._choose(op)
        if not (choice := self.choices[op.name]).chain and not op.optional:
            raise BackendError(self.nothing_left({op.name: choice}))

    def settle(self) -> None:
        """Verify every op that is still waiting for it."""
        for name, op in OPS.items():
            if name in self.choices and any(self._is_waiting(op, each) for each in self.choices[name].chain):
                self.verify(op, Form())

    def nothing_left(self, choices: Mapping[str, Choice]) -> str:
        unmet = "".join(f"\n  {name}: {choice.reasons}" for name, choice in choices.items())
        return f"{self._why_nothing} for:{unmet}"

    @property
    def _why_nothing(self) -> str:
        return "strict=True allows no fallback" if self._strict else "no backend is left"

    def _is_deferred(self, implementation: Implementation) -> bool:
        return (
            self._waits and implementation.backend in self.doubted and isinstance(implementation.function, Preparable)
        )

    def _is_waiting(self, op: Op, implementation: Implementation) -> bool:
        return self._is_deferred(implementation) and (op.name, implementation.backend) not in self._verified

    def _before_new_call(self, op: Op, given: Arguments) -> None:
        self.require(op.name)
        chain = self.choices[op.name].chain
        if not any(map(self._is_deferred, chain)):
            return
        form = Form.of_call(op, given)
        if not any(self.unverified(op, form)):
            return
        if is_capturing(self.device):  # Reading a result back would end the capture.
            warnings.warn(f"{op.name} is captured unverified: call warm_up first", RuntimeWarning, stacklevel=2)
        else:
            self.verify(op, form)
            self.require(op.name)

    def _fault(self, op: Op, implementation: Implementation, form: Form) -> str | None:
        if implementation.limits and not examples_for(op, implementation, torch.device("cpu"), form):
            message = f"{op.name} of backend {implementation.backend!r} is used unverified: it declines every example"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if fault := disagreement(op, implementation, self.device, form):
            return f"failed verification{'' if form.dtype is torch.float32 else f' in {form.dtype}'}: {fault}"
        self._verified.setdefault((op.name, implementation.backend), set()).update(
            {form, dataclasses.replace(form, rare=False)}
        )
        return None

    def _rivals(self, op: Op) -> list[Candidate]:
        return self._usable[:1] if self._strict or op.name in FUSED_OPS else self._usable

    def _lose(self, op: Op, backend: str, reason: str, served: bool = False) -> None:
        self._offers[op.name, backend] = reason
        is_last = not served and not op.optional and backend == self._rivals(op)[-1].name
        if reason != _ABSENT and not is_last:  # Otherwise there is an error to say so.
            warnings.warn(f"{op.name} of backend {backend!r} is not used: {reason}", FallbackWarning, stacklevel=5)

    def _choose(self, op: Op) -> None:
        chain: list[Implementation] = []
        losers: dict[str, str] = {}
        for candidate in self._rivals(op):
            name = candidate.name
            if chain and not chain[-1].lacks:
                losers[name] = "ranks lower" if op.name in candidate.functions else _ABSENT
                continue
            if (op.name, name) not in self._offers:
                offer = self._offer(op, candidate)
                if isinstance(offer, Implementation) and name in self.doubted and not self._is_deferred(offer):
                    offer = self._fault(op, offer, Form()) or offer
                if isinstance(offer, str):
                    self._lose(op, name, offer, served=bool(chain))
                else:
                    self._offers[op.name, name] = offer
            if isinstance(offer := self._offers[op.name, name], str):
                losers[name] = offer
            else:
                chain.append(offer)
        if op.name in FUSED_OPS:
            chain.append(Implementation(_PARTS, fused.from_parts(self._calls)))
        self.choices[op.name] = Choice(tuple(chain), losers)
        if op.name not in self.dispatchers:
            self.dispatchers[op.name] = Dispatcher(op, self.device, self._before_new_call, self._calls)
            self._calls[op.name] = self.dispatchers[op.name].call
        fake_impl = self._fake_impl(op, chain)
        self.dispatchers[op.name].use(chain, fake_impl, self._exported(op, chain, fake_impl))

    def _exported(self, op: Op, chain: list[Implementation], plain: Callable[..., Any] | None) -> list[Implementation]:
        """The chain with plain torch in place of `cpu`, whose custom op a saved program could not find elsewhere."""
        if plain is None or any(each.backend not in ("cpu", *self._plain(op.name)) for each in chain):
            return []
        return [dataclasses.replace(each, function=plain) if each.backend == "cpu" else each for each in chain]

    def _plain(self, name: str) -> dict[str, Callable[..., Any]]:
        """The op's traceable implementations. The last resort is the one that takes every call."""
        return {each.name: each.functions[name] for each in self._usable if each.traceable and name in each.functions}

    def _fake_impl(self, op: Op, chain: list[Implementation]) -> Callable[..., Any] | None:
        """A traceable implementation, if the chosen ones are not."""
        if op.name in FUSED_OPS:
            return fused.from_parts({part: each for part in fused.PARTS for each in self._plain(part).values()})
        plain = self._plain(op.name)
        if all(implementation.backend in plain for implementation in chain):
            return None
        return next(reversed(plain.values()), None)

    def _offer(self, op: Op, candidate: Candidate) -> Implementation | str:
        """A backend's implementation of an op, or why it has none."""
        name = candidate.name
        if op.name in candidate.functions:
            function = candidate.functions[op.name]
            if len(stated := limits_of(function)) > 1:
                return "refused for its limits: give them all in one call of accepts"
            limits = stated[0] if stated else None
            if limits is not None and (problem := limits.problem(op)):
                return f"refused for its limits: {problem}"
            if isinstance(function, Limited):
                function = function.function
            try:
                keywords = missing_keywords(op, function)
            except SignatureError as error:
                return f"refused for its signature: {error}"
            fields = frozenset(STATE_FIELDS if "state" in op.kinds else ()) - candidate.state_fields
            note = candidate.notes.get(op.name, "")
            implementation = Implementation(name, function, keywords, fields, note, limits)
            if "state" in op.kinds:
                implementation = dataclasses.replace(implementation, fuses=candidate.fuses)
            if fields:
                try:
                    examples_for(op, implementation, torch.device("cpu"), Form())
                except (TypeError, ValueError) as error:
                    return f"refused for its state_fields: {error}"
            return implementation
        if op.name != "sample" or not all(map(self.serves, _STEPS)):
            return _ABSENT
        # Another backend's fused `sample` would bypass the single ops that this one has won.
        if own := [step for step in _STEPS if self.choices[step].chain[0].backend == name]:
            steps = "its single ops" if len(own) == len(_STEPS) else f"the single ops, with its {', '.join(own)}"
            keywords = frozenset(
                keyword for keyword in DRAFT_ARGUMENTS for step in _STEPS if not self.takes_keyword(step, keyword)
            )
            fuses = tuple(stage.name for stage in _COMPOSED)
            return Implementation(name, composed(self._calls), keywords, note=f"composed of {steps}", fuses=fuses)
        return _ABSENT
