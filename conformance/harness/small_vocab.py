"""Hard cases: a few tokens whose right result is known by hand, run side by side and again spread over tiles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, clean, pack_bits, unpack_bits
from portable_sampling.ops.state import STATE_FIELDS
from portable_sampling.ops.stream import TILE
from portable_sampling.ops.tensors import Layout

from .case import case
from .context import CaseContext
from .dimensions import stage_tables
from .matching import LOGPROBS, Got
from .outcomes import Failure
from .placement import DENSE, Placement

Rows = Sequence[Sequence[float]]

_HISTORY_WIDTH = 8


def _spread_gap(size: int) -> int:
    """The distance between spread tokens: a few get a tile each, and many lie close enough to share tiles."""
    if size >= 16:
        return 11
    across_three_tiles = 2 * TILE // max(size - 1, 1)
    return max(TILE + 3, across_three_tiles)


class SmallVocab:
    """A vocabulary of `size` tokens. When spread, they lie in three or more tiles, among banned ones."""

    def __init__(self, context: CaseContext, size: int, spread: bool) -> None:
        self.context, self.op, self.size = context, context.op, size
        self._first, self._gap, banned_after = 0, 1, 0
        if spread:
            self._first, self._gap, banned_after = 3, _spread_gap(size), 5
        last = self._first + (size - 1) * self._gap
        self.vocab = context.vocab(last + 1 + banned_after)

    def at(self, tokens: Any) -> Any:
        """The real ids of these tokens, in lists of any depth. `size` is the first id past the vocabulary."""
        if isinstance(tokens, Sequence):
            return [self.at(token) for token in tokens]
        if tokens < 0:
            return tokens
        if tokens >= self.size:
            return self.vocab
        return self._first + tokens * self._gap

    def rows(self, rows: Rows, fill: float = BANNED) -> Tensor:
        """Rows of `size` values as rows of the real vocabulary."""
        wide = torch.full((len(rows), self.vocab), fill)
        wide[:, self.at(range(self.size))] = torch.tensor(rows, dtype=wide.dtype)
        return wide

    def bits(self, allowed: Sequence[Sequence[int]]) -> Tensor:
        """A mask, or `seen`, with these tokens' bits set."""
        flags = [[token in row for token in range(self.size)] for row in allowed]
        return pack_bits(self.rows(flags, fill=0))

    def tables(self, prompts: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> Arguments:
        """Each slot's history, with the `seen` and `counts` that belong to it."""
        histories = [[*prompt, *output] for prompt, output in zip(prompts, outputs, strict=True)]
        padded = [self.at(tokens) + [0] * (_HISTORY_WIDTH - len(tokens)) for tokens in histories]
        counts = [[output.count(token) for token in range(self.size)] for output in outputs]
        return {
            "history": padded,
            "prompt_lengths": [len(prompt) for prompt in prompts],
            "lengths": [len(tokens) for tokens in histories],
            "seen": self.bits(histories),
            "counts": self.rows(counts, fill=0).int(),
        }

    def run(self, placement: Placement = DENSE, /, **values: Any) -> Got:
        """Check the op against the reference. It takes the values that it has arguments for."""
        given = arguments(self.context, self.op, values)
        got = self.context.check(self.op, placement, **given)
        if "logits" in given:
            assert_no_new_nan(got.arguments["logits"], given["logits"])
        return got

    def expect(self, got: Got, logits: Rows | None = None, tokens: Sequence[int] | None = None) -> None:
        """The right logits for an op that works in place, and else the right tokens."""
        if "logits" in OPS[self.op].writes:
            assert logits is not None
            self.context.expect("logits", clean(got.arguments["logits"]), self.rows(logits))
        else:
            assert tokens is not None
            self.context.expect("tokens", drawn(got), self.at(tokens))

    def expect_kept(self, got: Got, kept: Sequence[Sequence[int]]) -> None:
        """The tokens that survive in each row, however the op shows that."""
        if "logits" in OPS[self.op].writes:
            keep = clean(got.arguments["logits"]) > BANNED
        elif isinstance(got.result, Tensor) and got.result.ndim == 2:
            keep = unpack_bits(got.result, self.vocab)
        else:
            self._expect_drawn_from(got, kept)
            return
        self.context.expect("kept", keep, unpack_bits(self.bits(kept), self.vocab))

    def _expect_drawn_from(self, got: Got, kept: Sequence[Sequence[int]]) -> None:
        tokens = drawn(got).tolist()
        for row, (token, kept_ids) in enumerate(zip(tokens, self.at(kept), strict=True)):
            allowed = kept_ids or [-1]
            if token not in allowed:
                raise Failure(f"tokens[{row}] is {token}, but must be one of {allowed}").about("result", row)

    def expect_close(self, name: str, got: Tensor, wanted: Any) -> None:
        self.context.expect(name, got, wanted, LOGPROBS)


def assert_no_new_nan(after: Tensor, before: Tensor) -> None:
    """Our ops read NaN as -inf, but an engine's own softmax would spread it over the row."""
    if (became_nan := after.isnan() & ~before.isnan()).any():
        index = became_nan.nonzero()[0].tolist()
        raise Failure(f"logits{index} became NaN, but a ban must write -inf").about("logits", *index)


def drawn(got: Got) -> Tensor:
    """The first token of each row or request."""
    if isinstance(got.result, tuple):
        runs: Tensor = got.result[0]
        return runs[:, 0]
    tokens: Tensor = getattr(got.result, "tokens", got.result)
    return tokens


def arguments(context: CaseContext, op: str, values: Arguments) -> Arguments:
    """An op's arguments from lists. By default each row is one request, at temperature 1 and with no drafts."""
    if "logits" in values:
        values = _usual_values(context, op, values) | values
    given: Arguments = {}
    for name, kind in OPS[op].kinds.items():
        if kind is SlotState:
            tables = {field: _tensor(values[field], _layout_of(field)) for field in STATE_FIELDS if field in values}
            given[name] = SlotState(**tables, stages=values.get("stages") or _stages(values))
        elif isinstance(kind, Layout) and isinstance(values.get(name), list):
            given[name] = _tensor(values[name], kind)
        elif name in values:
            given[name] = values[name]
    return given


def _stages(values: Arguments) -> dict[str, Arguments]:
    """The built-in rules whose tables are among the values."""
    return {
        stage: {name: _tensor(values[name], layout) for name, layout in tables.items()}
        for stage, tables in stage_tables().items()
        if tables.keys() <= values.keys()
    }


def _usual_values(context: CaseContext, op: str, values: Arguments) -> Arguments:
    num_rows = len(values["logits"])
    num_slots = len(values["seeds"]) if "seeds" in values else num_rows
    usual = {
        "slots": torch.arange(num_rows),
        "positions": torch.full((num_rows,), 7),
        "temperature": torch.ones(num_slots),
        "seeds": context.random.words(num_slots),
    }
    no_drafts = {"drafts": torch.full((num_rows, 1), -1), "row_starts": torch.arange(num_rows + 1)}
    required = {name: value for name, value in no_drafts.items() if name not in OPS[op].defaults}
    return usual | required


def _layout_of(field: str) -> Layout:
    """A field of `SlotState` is laid out as the argument of that name is."""
    for op in OPS.values():
        if isinstance(kind := op.kinds.get(field), Layout):
            return kind
    raise ValueError(f"no op has a tensor argument {field!r}")


def _tensor(value: Any, layout: Layout) -> Tensor:
    dtype = torch.float32 if torch.float32 in layout.dtypes else layout.dtypes[-1]
    return torch.as_tensor(value, dtype=dtype)


def hard(name: str, size: int, *ops: str, quick: bool = False) -> Callable[[Callable[[SmallVocab], None]], None]:
    """Add a hard case on `size` tokens, for each op. With `quick`, the first op's spread form is in the quick level."""

    def run(check: Callable[[SmallVocab], None], spread: bool, context: CaseContext) -> None:
        check(SmallVocab(context, size, spread))

    def add(check: Callable[[SmallVocab], None]) -> None:
        for op in ops:
            case(op, "hard", name)(partial(run, check, False))
            case(op, "hard", f"{name}-spread", quick=quick and op == ops[0])(partial(run, check, True))

    return add
