"""`Selection`: which backends serve each op on a device. It takes an op away from one that fails verification."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Mapping

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..ops import FUSED_OPS, OPS, Op
from ..ops.catalog import Arguments
from ..stages.base import Stages
from ..stages.pipeline import ops_of
from ..stages.table import STAGES_BY_NAME, STANDARD
from .backend import Preparable
from .devices import is_capturing, is_exporting
from .discovery import Candidate
from .errors import BackendError, FallbackWarning
from .implementation import Implementation, Refused
from .limits import Ranges
from .verification import Form, disagreement, examples_for

#: `sample` can be composed of these ops. A rule's op is optional, so it is needed only by a call that uses the rule.
_SINGLE_OPS = ops_of(tuple(STAGES_BY_NAME[name] for name in STANDARD))
_ABSENT = "does not implement it"


@dataclasses.dataclass(frozen=True)
class Choice:
    """The outcome for one op."""

    #: The winner comes first. Each later implementation gets the calls that those before it do not take.
    chain: tuple[Implementation, ...]
    #: For each other backend, the reason why it does not serve the op.
    losers: Mapping[str, str]
    #: The chain for `torch.export`. It has plain torch in place of `cpu`, whose custom ops a saved program lacks.
    exported: tuple[Implementation, ...]

    @property
    def reasons(self) -> str:
        return "; ".join(f"{backend}: {reason}" for backend, reason in self.losers.items())

    def chain_in_use(self) -> tuple[Implementation, ...]:
        return self.exported if torch.compiler.is_compiling() and is_exporting() else self.chain


class Selection:
    """The choices that one call of `select` made.

    Verifying a kernel compiles it. So unless `verify` or `strict` asks for an answer at once, a `Preparable` function
    is verified at its first call, and only in the dtype and alignment of that call.
    """

    def __init__(self, usable: list[Candidate], device: torch.device, strict: bool, verify: bool | None) -> None:
        self.usable, self.device, self._strict = usable, device, strict
        self._may_defer = verify is None and not strict
        #: The names of the backends whose ops must be verified.
        self.checked = [
            each.name for each in usable if device.type != "meta" and (not each.proven if verify is None else verify)
        ]
        self.choices: dict[str, Choice] = {}
        #: Called after an op has been taken away from a backend.
        self.on_change: Callable[[], None] = lambda: None
        # The next two are keyed by op and backend. An offer is an implementation, or the reason why there is none.
        self._offers: dict[tuple[str, str], Implementation | str] = {}
        self._verified: dict[tuple[str, str], set[Form]] = {}
        self._lock = threading.RLock()
        for op in sorted(OPS.values(), key=lambda op: op.name == "sample"):  # `sample` may be composed of the others.
            self._rank(op)
        for op in FUSED_OPS.values():
            self._rank(op)

    def __deepcopy__(self, memo: object) -> "Selection":
        return self  # A copy of a sampler shares its ops.

    def serves(self, name: str) -> bool:
        return len(self.choices[name].chain) > 0

    def require(self, *names: str) -> None:
        """Raise unless some backend serves each of these ops."""
        if unmet := [f"{name}: {self.choices[name].reasons}" for name in names if not self.serves(name)]:
            why = "strict=True allows no fallback" if self._strict else "no backend is left"
            raise BackendError(f"{why} for {unmet[0]}" if len(unmet) == 1 else "\n  ".join((f"{why} for:", *unmet)))

    def choose(self, op: Op, given: Arguments, ranges: Ranges, stages: Stages | None = None) -> Implementation:
        """The first implementation that takes the call. The last two arguments are as in `Implementation.takes`."""
        chain = self.choices[op.name].chain_in_use()
        for implementation in chain:
            if implementation.takes(op, given, ranges, stages):
                return implementation
        self.require(op.name)
        lacks = ", ".join(chain[-1].lacks)
        raise BackendError(f"{op.name}: backend {chain[-1].backend!r} lacks {lacks}, and there is no fallback")

    @property
    def bounds(self) -> Ranges:
        """The tables on whose values some implementation has bounds, with those bounds."""
        chains = (choice.chain for choice in self.choices.values())
        return {name: allowed for chain in chains for each in chain for name, allowed in each.bounds.items()}

    def verify_before(self, op: Op, given: Arguments) -> None:
        """Carry out any verification that was put off until such a call."""
        if not self.checked or not any(map(self._is_deferred, self.choices[op.name].chain)):
            return
        if self._next_unverified(op, (form := Form.of_call(op, given)).kernels) is None:
            return
        if is_capturing(self.device):  # Reading a result back would end the capture.
            warnings.warn(f"{op.name} is captured unverified: call warm_up first", RuntimeWarning, stacklevel=2)
        else:
            self.verify(op, form)

    def verify(self, op: Op, form: Form) -> None:
        """Demote the op's implementations that are wrong in this form. Raises if a required op has none left."""
        with self._lock, _disable_current_modes():
            forms = dataclasses.replace(form, rare=frozenset()), form
            while due := [(found, each) for each in forms if (found := self._next_unverified(op, each))]:
                if fault := self._find_fault(op, *due[0]):
                    self._reject(op, due[0][0].backend, fault)
                    self._rank(op)
                    self.on_change()
        if not op.optional:
            self.require(op.name)

    def verify_deferred(self) -> None:
        """Verify every op that has not been verified in any form yet."""
        for name, op in OPS.items():
            chain = self.choices[name].chain
            if any(self._is_deferred(each) and (name, each.backend) not in self._verified for each in chain):
                self.verify(op, Form())

    def _needs_check(self, implementation: Implementation) -> bool:
        return implementation.backend in self.checked and not implementation.is_composed

    def _is_deferred(self, implementation: Implementation) -> bool:
        is_compiled_late = isinstance(implementation.function, Preparable) and not implementation.traceable
        return self._may_defer and is_compiled_late and self._needs_check(implementation)

    def _next_unverified(self, op: Op, form: Form) -> Implementation | None:
        for implementation in filter(self._needs_check, self.choices[op.name].chain):
            if form not in self._verified.get((op.name, implementation.backend), ()):
                return implementation
        return None

    def _find_fault(self, op: Op, implementation: Implementation, form: Form) -> str | None:
        with torch.device("cpu"):
            is_declined = implementation.limits and not form.rare and not any(examples_for(op, implementation, form))
        if is_declined:
            message = f"{op.name} of backend {implementation.backend!r} is used unverified: it declines every example"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if fault := disagreement(op, implementation, self.device, form):
            return f"failed verification{'' if form.dtype is torch.float32 else f' in {form.dtype}'}: {fault}"
        verified = self._verified.setdefault((op.name, implementation.backend), set())
        verified |= {form, form.kernels}
        return None

    def _candidates_for(self, op: Op) -> list[Candidate]:
        """A fused op has no fallback, because a plan can call its parts instead."""
        return self.usable[:1] if self._strict or op.name in FUSED_OPS else self.usable

    def _reject(self, op: Op, backend: str, reason: str, is_served: bool = False) -> None:
        self._offers[op.name, backend] = reason
        leads_to_error = not is_served and not op.optional and backend == self._candidates_for(op)[-1].name
        if reason != _ABSENT and not leads_to_error:
            warnings.warn(f"{op.name} of backend {backend!r} is not used: {reason}", FallbackWarning, stacklevel=5)

    def _rank(self, op: Op) -> None:
        """Build the op's chain. It ends with the first implementation that takes every call."""
        chain: list[Implementation] = []
        losers: dict[str, str] = {}
        for candidate in self._candidates_for(op):
            name = candidate.name
            if chain and not chain[-1].lacks:
                losers[name] = "ranks lower" if op.name in candidate.functions else _ABSENT
                continue
            if (op.name, name) not in self._offers:
                try:
                    self._offers[op.name, name] = self._offer(op, candidate)
                except Refused as refusal:
                    self._reject(op, name, str(refusal), is_served=bool(chain))
            if isinstance(offer := self._offers[op.name, name], str):
                losers[name] = offer
            else:
                chain.append(offer)
        plain = self.in_plain_torch(op)
        exported = [plain if plain is not None and each.backend == "cpu" else each for each in chain]
        self.choices[op.name] = Choice(tuple(chain), losers, tuple(exported))

    def in_plain_torch(self, op: Op) -> Implementation | None:
        """The traceable implementation of the lowest-ranking backend, which is the one that takes every call."""
        plain = [each for each in self.usable if each.traceable and op.name in each.functions]
        try:
            return Implementation.of(op, plain[-1]) if plain else None
        except Refused:
            return None

    def _offer(self, op: Op, candidate: Candidate) -> Implementation:
        """A backend's implementation of an op. Raises `Refused` if it has none that may be used."""
        if op.name not in candidate.functions:
            return self._composed_sample(op, candidate.name)
        implementation = Implementation.of(op, candidate)
        is_due = self._needs_check(implementation) and not self._is_deferred(implementation)
        if is_due and (fault := self._find_fault(op, implementation, Form())):
            raise Refused(fault)
        return implementation

    def _composed_sample(self, op: Op, backend: str) -> Implementation:
        """A backend that has won single ops gets `sample` too, or another's fused `sample` would bypass them."""
        if op.name != "sample" or not all(map(self.serves, _SINGLE_OPS)):
            raise Refused(_ABSENT)
        if not (own := [name for name in _SINGLE_OPS if self.choices[name].chain[0].backend == backend]):
            raise Refused(_ABSENT)
        parts = "its single ops" if len(own) == len(_SINGLE_OPS) else f"the single ops, with its {', '.join(own)}"
        return Implementation(backend, op.reference, fuses=(), note=f"composed of {parts}", is_composed=True)
