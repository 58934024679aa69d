"""What a stage declares, and what follows from its op's signature."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .. import values
from ..ops import OPS, checks
from ..ops.catalog import Arguments
from ..ops.state import STATE_FIELDS, STATE_LAYOUTS
from ..ops.tensors import Layout
from .call import SampleCall

Implementations = Mapping[str, Callable[..., Any]]
Params = TypeVar("Params")

Phase = Literal["edit", "override", "cut", "temperature"]
PHASES: tuple[Phase, ...] = ("edit", "override", "cut", "temperature")


def setting(neutral: Any, check: Callable[[str, Any], Any]) -> Any:
    """A field of `SamplingParams`. `check` gets its name and any other value, and returns that in its plain form."""
    return dataclasses.field(default=neutral, metadata={"check": check})


class Limits(Protocol):
    """The arguments of a `Sampler` that shape the stages' tables."""

    vocab_size: int
    max_len: int
    penalties: bool
    cuts: bool
    max_logit_bias: int
    max_allowed_token_ids: int
    max_bad_word_tokens: int


class Table(NamedTuple):
    """A tensor with an entry for each slot: one number, or a list of `width`."""

    dtype: torch.dtype
    width: int | None = None


def check_ids(name: str, ids: Collection[int], limits: Any, limit: str) -> None:
    """A request's list fits the vocabulary, and the sampler's argument called `limit`."""
    values.check_vocabulary(name, ids, limits.vocab_size)
    if len(ids) > getattr(limits, limit):
        raise ValueError(f"{name} has {len(ids)} ids, but the Sampler has {limit}={getattr(limits, limit)}")


class BaseStage(Generic[Params]):
    """One entry of the pipeline. A subclass names its op and its settings, and overrides what does not follow."""

    name: str
    phase: Phase = "edit"
    #: The reference of its op, which changes float32 logits in place.
    reference: Callable[..., None] | None = None
    #: The dataclass of its `setting`s, which `SamplingParams` inherits.
    settings: type | None = None
    #: For a stage of the first release: its fields of `SlotState` and arguments of `sample`. Any other stage is off
    #: unless a `Sampler` names it, and its tables are in `SlotState.stages`: those that only its op has.
    fields: tuple[str, ...] = ()
    #: Whether a token's result depends on no other token's logit, so that a rank can edit its own slice.
    is_local = False

    def __init__(self) -> None:
        reference = type(self).reference
        self.op = None if reference is None else OPS[reference.__name__]
        #: Its own tables and host-known sizes.
        self.kinds: dict[str, Layout | type] = {
            name: STATE_LAYOUTS[name] for name in self.fields if name in STATE_FIELDS
        }
        if self.op is not None and self.is_opt_in:
            shared = *SampleCall._fields, *STATE_FIELDS
            self.kinds = {name: kind for name, kind in self.op.kinds.items() if name not in shared}
        self._neutral = {} if self.settings is None else vars(self.settings())

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> "BaseStage[Params]":
        return self  # It holds nothing about requests, and the table's stages are known by identity.

    @property
    def is_opt_in(self) -> bool:
        return not self.fields

    # Admitting a request.

    def is_used(self, params: Params) -> bool:
        return any(getattr(params, name) != neutral for name, neutral in self._neutral.items())

    def fields_used(self, params: Params) -> tuple[str, ...]:
        """Of a request that uses the stage: the part of `fields` that it needs."""
        return self.fields

    def check(self, params: Params, limits: Limits) -> None:
        """Refuse a request that uses the stage, if it does not fit the sampler."""

    def refusal(self, params: Params, needs: str) -> ValueError:
        name = next(name for name, neutral in self._neutral.items() if getattr(params, name) != neutral)
        return ValueError(f"{name} is {getattr(params, name)!r:.80}, which needs a Sampler built with {needs}")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        """The tables that a sampler keeps for it: a list's width, or None for one number a slot."""
        return {name: None for name, kind in self.kinds.items() if isinstance(kind, Layout)}

    def tables(self, limits: Limits) -> dict[str, Table]:
        layouts: dict[str, Any] = self.kinds
        return {name: Table(layouts[name].dtypes[0], width) for name, width in self.widths(limits).items()}

    def entries(self, params: Params, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        """What a request puts in the tables. A list may be shorter than its table, which is then padded with -1."""
        return {name: getattr(params, name) for name in self.widths(limits)}

    def sizes(self, params: Params, max_length: int) -> Mapping[str, int]:
        """What a request that uses the stage needs of its op's int arguments, such as how far back it looks.

        A step passes at least the largest. One that is recorded passes none, since any request may come later.
        """
        return {}

    # Running.

    def is_on(self, call: SampleCall) -> bool:
        if self.is_opt_in:
            return call.state.stages is not None and self.name in call.state.stages
        return all(self._argument(name, call) is not None for name in self.fields)

    def apply(self, ops: Implementations, logits: Tensor, call: SampleCall) -> None:
        if self.op is not None:
            ops[self.op.name](logits, *(self._argument(name, call) for name in tuple(self.op.kinds)[1:]))

    def _argument(self, name: str, call: SampleCall) -> Any:
        if name == "temperature" and self.phase == "cut":
            return call.cut_temperature
        if name in SampleCall._fields:
            return getattr(call, name)
        if name in STATE_FIELDS:
            return getattr(call.state, name)
        assert call.state.stages is not None
        return call.state.stages[self.name].get(name)

    def check_tables(self, call: SampleCall) -> None:
        """Refuse an entry of `SlotState.stages` that its op would."""
        state, where = call.state, f"state.stages[{self.name!r}]"
        assert state.stages is not None
        given = state.stages[self.name]
        if unknown := [name for name in given if name not in self.kinds]:
            raise ValueError(f"{where} has no {unknown[0]!r}; it takes {', '.join(self.kinds)}")
        sizes = {"R": (state.temperature.shape[0], "state"), "V": (call.logits.shape[1], "logits")}
        for name, kind in self.kinds.items():
            if isinstance(kind, Layout):
                checks.check_tensor(f"{where}[{name!r}]", given.get(name), kind, sizes, state.temperature.device)
        checks.check_related_sizes(sizes)
        needed = () if self.op is None else [name for name in self.op.kinds if name in STATE_FIELDS]
        if missing := [name for name in needed if getattr(state, name) is None]:
            raise ValueError(f"{where} also needs {', '.join(missing)}")

    def example(self, vocab_size: int) -> Arguments:
        """Its entry of `SlotState.stages` for `examples.batch`."""
        assert self.op is not None and self.op.example is not None
        return {name: value for name, value in self.op.example(vocab_size).items() if name in self.kinds}


Stages = tuple[BaseStage[Any], ...]
