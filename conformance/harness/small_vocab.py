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
from .matching import LOGPROBS, Got
from .outcomes import Failure
from .placement import DENSE, Placement

Rows = Sequence[Sequence[float]]


class SmallVocab:
    """A vocabulary of `size` tokens. When spread, they lie in three or more tiles, among banned ones."""

    def __init__(self, context: CaseContext, size: int, spread: bool) -> None:
        self.context, self.op, self.size = context, context.op, size
        self._first, self._gap = (
            (3, max(TILE + 3, 2 * TILE // max(size - 1, 1)) if size < 16 else 11) if spread else (0, 1)
        )
        self.vocab = context.vocab(self.at(size - 1) + 1 + 5 * spread)

    def at(self, tokens: Any) -> Any:
        """The real ids of these tokens, in lists of any depth. `size` is the first id past the vocabulary."""
        if isinstance(tokens, Sequence):
            return [self.at(token) for token in tokens]
        return tokens if tokens < 0 else self.vocab if tokens >= self.size else self._first + tokens * self._gap

    def rows(self, rows: Rows, fill: float = BANNED) -> Tensor:
        wide = torch.full((len(rows), self.vocab), fill)
        wide[:, self.at(range(self.size))] = torch.tensor(rows, dtype=wide.dtype)
        return wide

    def bits(self, allowed: Sequence[Sequence[int]]) -> Tensor:
        """A mask, or `seen`, with these tokens' bits set."""
        return pack_bits(self.rows([[token in row for token in range(self.size)] for row in allowed], fill=0))

    def tables(self, prompts: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> Arguments:
        """Each slot's history, with the `seen` and `counts` that belong to it."""
        histories = [[*prompt, *output] for prompt, output in zip(prompts, outputs, strict=True)]
        return {
            "history": [self.at(tokens) + [0] * (8 - len(tokens)) for tokens in histories],
            "prompt_lengths": [len(prompt) for prompt in prompts],
            "lengths": [len(tokens) for tokens in histories],
            "seen": self.bits(histories),
            "counts": self.rows([[output.count(token) for token in range(self.size)] for output in outputs], 0).int(),
        }

    def run(self, placement: Placement = DENSE, /, **values: Any) -> Got:
        """Check the op against the reference. It takes the values that it has arguments for."""
        given = arguments(self.context, self.op, values)
        got = self.context.check(self.op, placement, **given)
        # Our ops read NaN as -inf, but an engine's own softmax would spread it over the row.
        if "logits" in given and (made := got.arguments["logits"].isnan() & ~given["logits"].isnan()).any():
            raise Failure(f"logits{made.nonzero()[0].tolist()} became NaN, but a ban must write -inf")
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
        if self.op in ("sample", "gumbel_sample"):
            for row, (token, allowed) in enumerate(zip(drawn(got).tolist(), self.at(kept), strict=True)):
                if token not in (allowed or [-1]):
                    raise Failure(f"tokens[{row}] is {token}, but must be one of {allowed or [-1]}")
            return
        keep = (
            unpack_bits(got.result, self.vocab) if got.result is not None else clean(got.arguments["logits"]) > BANNED
        )
        self.context.expect("kept", keep, unpack_bits(self.bits(kept), self.vocab))

    def expect_close(self, name: str, got: Tensor, wanted: Any) -> None:
        self.context.expect(name, got, wanted, LOGPROBS)


def drawn(got: Got) -> Tensor:
    """The first token of each row or request."""
    tokens: Tensor = got.result[0][:, 0] if isinstance(got.result, tuple) else getattr(got.result, "tokens", got.result)
    return tokens


def arguments(context: CaseContext, op: str, values: Arguments) -> Arguments:
    """An op's arguments from lists. By default each row is one request, at temperature 1 and with no drafts."""
    if "logits" in values:
        rows = len(values["logits"])
        slots = len(values["seeds"]) if "seeds" in values else rows
        usual = {"slots": torch.arange(rows), "positions": torch.full((rows,), 7), "temperature": torch.ones(slots)}
        if op == "rejection_sample":
            usual |= {"drafts": torch.full((rows, 1), -1), "row_starts": torch.arange(rows + 1)}
        values = usual | {"seeds": context.random.words(slots)} | values
    given: Arguments = {}
    for name, kind in OPS[op].kinds.items():
        if kind is SlotState:
            given[name] = SlotState(
                **{field: _field(field, values[field]) for field in STATE_FIELDS if field in values}
            )
        elif name in values:
            is_list = isinstance(kind, Layout) and isinstance(values[name], list)
            given[name] = _field(name, values[name], kind) if is_list else values[name]
    return given


def _field(name: str, value: Any, kind: Any = None) -> Tensor:
    kind = kind or next(op.kinds[name] for op in OPS.values() if name in op.kinds)
    return torch.as_tensor(value, dtype=torch.float32 if torch.float32 in kind.dtypes else kind.dtypes[-1])


def hard(name: str, size: int, *ops: str, quick: bool = False) -> Callable[[Callable[[SmallVocab], None]], None]:
    """Add a hard case on `size` tokens, for each op. With `quick`, the first op's spread form is in the quick level."""

    def run(check: Callable[[SmallVocab], None], spread: bool, context: CaseContext) -> None:
        check(SmallVocab(context, size, spread))

    def add(check: Callable[[SmallVocab], None]) -> None:
        for op in ops:
            case(op, "hard", name)(partial(run, check, False))
            case(op, "hard", f"{name}-spread", quick=quick and op == ops[0])(partial(run, check, True))

    return add
