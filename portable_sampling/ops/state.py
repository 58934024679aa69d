"""The per-slot tensors that `sample` reads."""

import typing
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from . import checks
from . import tensors as t
from .nested import tensor_tree

PENALTY_FIELDS = ("repetition", "frequency", "presence", "seen", "counts")
BIAS_FIELDS = ("bias_ids", "bias_values", "num_bias")
ALLOWED_FIELDS = ("allowed_ids", "num_allowed")
MIN_TOKENS_FIELDS = ("min_lengths", "stop_ids", "num_stop_ids")
BAD_WORD_FIELDS = ("bad_word_ids", "bad_word_offsets", "num_bad_words")
HISTORY_FIELDS = ("history", "prompt_lengths", "lengths")
_GROUPS = (PENALTY_FIELDS, BIAS_FIELDS, ALLOWED_FIELDS, MIN_TOKENS_FIELDS, BAD_WORD_FIELDS, HISTORY_FIELDS)


@tensor_tree
@dataclass(frozen=True, kw_only=True, eq=False)
class SlotState:
    """The settings and tables of every request, as tensors indexed by slot.

    Each field has the meaning of the argument with the same name in the single ops. A field that is `None` turns its
    feature off for every slot. The tensors are never copied, so build the state once and change its values in
    place.

    `stages` turns built-in rules on. It maps a rule's name to a dict, which holds those arguments of the rule's op that
    are not fields of this class.
    """

    temperature: t.SlotFloat
    seeds: t.Seeds

    top_k: t.SlotIndex | None = None
    top_p: t.SlotFloat | None = None
    min_p: t.SlotFloat | None = None

    repetition: t.SlotFloat | None = None
    frequency: t.SlotFloat | None = None
    presence: t.SlotFloat | None = None
    seen: t.Seen | None = None
    counts: t.Counts | None = None

    bias_ids: t.BiasIds | None = None
    bias_values: t.BiasValues | None = None
    num_bias: t.SlotInt | None = None

    allowed_ids: t.AllowedIds | None = None
    num_allowed: t.SlotInt | None = None

    min_lengths: t.SlotInt | None = None
    stop_ids: t.StopIds | None = None
    num_stop_ids: t.SlotInt | None = None

    bad_word_ids: t.BadWordIds | None = None
    bad_word_offsets: t.BadWordOffsets | None = None
    num_bad_words: t.SlotInt | None = None

    history: t.History | None = None
    prompt_lengths: t.SlotInt | None = None
    lengths: t.SlotInt | None = None

    stages: Mapping[str, Mapping[str, typing.Any]] | None = None

    def __post_init__(self) -> None:
        self.check()
        if self.stages is not None:
            object.__setattr__(self, "stages", _checked_stages(self.stages) or None)

    def check(self) -> None:
        """Raise if the fields' dtypes, shapes or devices do not fit together."""
        if not isinstance(self.temperature, Tensor):
            raise TypeError(f"temperature must be a tensor of shape [R], not {type(self.temperature).__name__}")
        sizes: checks.Sizes = {}
        for name, tensor in {**self.tensors(), "seeds": self.seeds}.items():
            checks.check_tensor(name, tensor, STATE_LAYOUTS[name], sizes, self.temperature.device)
            checks.check_writable(name, tensor)
        checks.check_related_sizes(sizes)
        checks.check_together(self.tensors(), _GROUPS)
        if self.bad_word_ids is not None and self.history is None:
            raise ValueError(f"bad_word_ids also needs {', '.join(HISTORY_FIELDS)}")

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensor fields that are not None, by name."""
        return {name: getattr(self, name) for name in STATE_FIELDS if getattr(self, name) is not None}


def _checked_stages(stages: typing.Any) -> dict[str, dict[str, typing.Any]]:
    """Check the types in `stages`, and return a copy of the mapping. `sample` checks the names and the shapes."""
    if not isinstance(stages, Mapping) or not all(isinstance(tables, Mapping) for tables in stages.values()):
        raise TypeError("stages must map each stage's name to a dict of its tables")
    for stage, tables in stages.items():
        for name, table in tables.items():
            if isinstance(table, Tensor) and table.dim():
                checks.check_writable(name, table)
            elif type(table) is not int and table is not None:
                raise TypeError(f"stages[{stage!r}][{name!r}] must be a table or an int, not {type(table).__name__}")
    return {stage: dict(tables) for stage, tables in stages.items()}


STATE_LAYOUTS = {
    name: layout
    for name, hint in typing.get_type_hints(SlotState, include_extras=True).items()
    if (layout := checks.layout_of(hint))
}
#: The names of the tensor fields. A new rule adds no field, because its tables go in `stages`.
STATE_FIELDS = tuple(STATE_LAYOUTS)
