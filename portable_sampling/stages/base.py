"""`BaseStage`: what every stage declares, whether it is built in or wraps a user's `Stage`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .. import values
from ..ops import OPS, checks
from ..ops.catalog import Arguments
from ..ops.state import HISTORY_FIELDS, STATE_FIELDS
from ..ops.tensors import Layout
from .call import DRAFT_ARGUMENTS, SampleCall

Params = TypeVar("Params")

Phase = Literal["edit", "override", "cut", "temperature", "noise", "stop"]
PHASES: tuple[Phase, ...] = ("edit", "override", "cut", "temperature", "noise", "stop")

#: The arguments that several stages' ops share. Any other argument of an op belongs to its stage.
_SHARED = ("logits", "slots", "positions", "temperature", "seeds", *HISTORY_FIELDS, *DRAFT_ARGUMENTS)


def setting(neutral: Any, check: Callable[[str, Any], Any]) -> Any:
    """Declare a field of `SamplingParams`.

    `check` gets the field's name and any value other than `neutral`. It raises, or returns the value in plain form.
    """
    return dataclasses.field(default=neutral, metadata={"check": check})


class Limits(Protocol):
    """The arguments of a `Sampler` that decide the shapes of the stages' tables."""

    vocab_size: int
    max_len: int
    penalties: bool
    cuts: bool
    max_logit_bias: int
    max_allowed_token_ids: int
    max_stop_token_ids: int
    max_bad_word_tokens: int

    @property
    def watermark(self) -> object: ...


class Table(NamedTuple):
    """Describes a tensor with an entry for each slot. The entry is one number, or a list of `width` numbers."""

    dtype: torch.dtype
    width: int | None = None


def check_ids(name: str, ids: Collection[int], limits: Any, limit: str) -> None:
    """Refuse a request's list of ids if it leaves the vocabulary, or exceeds the sampler's argument called `limit`."""
    values.check_vocabulary(name, ids, limits.vocab_size)
    if len(ids) > getattr(limits, limit):
        raise ValueError(f"{name} has {len(ids)} ids, but the Sampler has {limit}={getattr(limits, limit)}")


class BaseStage(Generic[Params]):
    """One step of the pipeline.

    A subclass names its op and its settings. By default each of the op's own arguments is a table, which is filled
    from the setting of the same name. A subclass overrides the methods for which that does not hold.
    """

    name: str
    phase: Phase = "edit"
    #: The reference of the stage's op. If the stage `is_in_sample`, the op changes float32 logits in place.
    reference: Callable[..., Any] | None = None
    #: The dataclass of the stage's `setting`s, which `SamplingParams` inherits.
    settings: type | None = None
    #: True if the stage keeps state for each request, which a step must advance.
    keeps_state = False

    def __init__(self) -> None:
        reference = type(self).reference
        self.op = None if reference is None else OPS[reference.__name__]
        arguments = {} if self.op is None else self.op.kinds
        #: The types of the arguments that belong to this stage. A call turns the stage on by having any of them.
        self.own: dict[str, Layout | type] = {name: kind for name, kind in arguments.items() if name not in _SHARED}
        #: True if the stage looks at the tokens before a row: those in the history, and the drafts.
        self.reads_history, self.reads_drafts = "history" in arguments, "drafts" in arguments
        #: False for a stage that a step runs by itself, before or after the draw.
        self.is_in_sample = self.phase not in ("noise", "stop")
        self._neutral = {} if self.settings is None else vars(self.settings())

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> "BaseStage[Params]":
        return self  # A stage holds nothing about requests, and stages are compared by identity.

    @property
    def switch(self) -> str:
        """The name of the sampler's table that has 1 for each slot whose request uses the stage, and 0 for others.

        The table has a spare last entry, so that the slot -1 of a padding row reads 0.
        """
        return f"{self.name}: on"

    # These methods admit a request.

    def can_run(self, limits: Limits) -> bool:
        """Whether a request can turn the stage on in a sampler with these limits. It cannot if it has no tables."""
        return bool(self.widths(limits))

    def is_used(self, params: Params) -> bool:
        """Whether a request with these settings needs the stage."""
        return any(getattr(params, name) != neutral for name, neutral in self._neutral.items())

    def is_needed(self, params: Params, prompt: tuple[int, ...]) -> bool:
        """Like `is_used`, for a caller that also knows the request's prompt."""
        return self.is_used(params)

    def check(self, params: Params, limits: Limits) -> None:
        """Refuse a request that uses the stage, if the request does not fit the sampler."""

    def refusal(self, params: Params, needs: str) -> ValueError:
        """The error for a request that uses the stage on a sampler which was built without `needs`."""
        name = next(name for name, neutral in self._neutral.items() if getattr(params, name) != neutral)
        return ValueError(f"{name} is {getattr(params, name)!r:.80}, which needs a Sampler built with {needs}")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        """The tables that hold a request's settings: the width of each list, or None for one number."""
        return {name: None for name, kind in self.own.items() if isinstance(kind, Layout)}

    def tables(self, limits: Limits) -> dict[str, Table]:
        layouts: dict[str, Any] = self.own
        return {name: Table(layouts[name].dtypes[0], width) for name, width in self.widths(limits).items()}

    def entries(self, params: Params, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        """What a request puts in the tables. A list may be shorter than its table."""
        return {name: getattr(params, name) for name in self.widths(limits)}

    def tables_used(self, params: Params) -> tuple[str, ...]:
        """The part of `own` that a request needs, given that it uses the stage."""
        return tuple(self.own)

    def sizes(self, params: Params, max_length: int) -> Mapping[str, int]:
        """The values that a request needs for the op's int arguments, such as how far back the op must look.

        A step passes at least the largest value that any request needs. A captured step passes none, because it must
        serve requests that are added later.
        """
        return {}

    # These methods run the stage.

    def is_on(self, call: SampleCall) -> bool:
        return any(call.argument(self.name, name) is not None for name in self.own)

    def arguments(self, call: SampleCall) -> Arguments:
        """The arguments of the stage's op. The op changes `call.logits` in place."""
        assert self.op is not None
        given = {name: call.argument(self.name, name) for name in self.op.kinds}
        return {**given, "temperature": call.cut_temperature} if self.phase == "cut" else given

    def check_tables(self, call: SampleCall) -> None:
        """Refuse the stage's entry of `SlotState.stages` if its op would refuse those arguments."""
        state, where = call.state, f"state.stages[{self.name!r}]"
        assert state.stages is not None
        given = state.stages[self.name]
        if unknown := [name for name in given if name not in self.own]:
            raise ValueError(f"{where} has no {unknown[0]!r}; it takes {', '.join(self.own)}")
        sizes = {"R": (state.temperature.shape[0], "state"), "V": (call.logits.shape[1], "logits")}
        for name, kind in self.own.items():
            if isinstance(kind, Layout):
                checks.check_tensor(f"{where}[{name!r}]", given.get(name), kind, sizes, state.temperature.device)
                checks.check_writable(f"{where}[{name!r}]", given[name])
        checks.check_related_sizes(sizes)
        needed = () if self.op is None else [name for name in self.op.kinds if name in STATE_FIELDS]
        if missing := [name for name in needed if getattr(state, name) is None]:
            raise ValueError(f"{where} also needs {', '.join(missing)}")

    def example(self, vocab_size: int) -> Arguments:
        """The arguments that the stage adds to `examples.batch`, for verification and warm-up."""
        if self.op is None or self.op.example is None:
            return {}
        return {name: value for name, value in self.op.example(vocab_size).items() if name in self.own}


Stages = tuple[BaseStage[Any], ...]


class Write(NamedTuple):
    """`table[slots] = values`, to be carried out once the step can no longer be refused."""

    table: Tensor
    slots: Tensor
    values: Tensor


#: A stage that keeps state returns one of these. It gets each request's new tokens, [B, S+1] padded with -1.
Advance = Callable[[Tensor], list[Write]]
