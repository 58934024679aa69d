"""Random batches that use every feature. An op takes its arguments from one by name."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.examples import rare_arguments
from portable_sampling.ops.marks import MARK_WORDS, SGLANG, VLLM
from portable_sampling.ops.rows import BANNED, in_vocabulary
from portable_sampling.ops.state import STATE_FIELDS
from portable_sampling.ops.tensors import INDEX_DTYPES, Layout, words_for

from .exact import Random
from .row_shapes import ROW_SHAPES

NAN, INF = float("nan"), float("inf")
_ROWS_PER_REQUEST = (3, 1, 2, 1, 4, 1)
_LISTED = 6  # The width of each slot's short lists.
# These need thinking markers in the history, so only the cases in `thinking.py` give them.
_THINKING = ("think_close", "stops_while_thinking")
# Only the cases in `watermark.py` and the generated ones give this, so that a backend without it passes the others.
_MARKS = "marks"
_RENAMED = {"slots [B]": "request_slots", "tokens [B, n]": "runs", "rows": "mask_rows"}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Everything about a batch but its values."""

    vocab: int
    rows: int
    dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int64
    #: The kinds of row, in turn: see `Batch._rows`.
    styles: tuple[str, ...] = ("peaked", "flat", "tied", "broad")
    #: Whether optional arguments are given.
    optional: bool = True
    #: Slots, ids, counts and settings outside their ranges, which a device cannot refuse.
    garbage: bool = False
    #: The shapes that the rows get, in turn: names from `ROW_SHAPES`, or "" for none.
    row_shapes: tuple[str, ...] = ()
    #: Whether every sixth request is padding.
    padding: bool = True
    #: As `begin_step` leaves them: requests have padding rows of their own, and the last row is in no request.
    padding_inside: bool = False
    drafts: int = 3
    history: int = 24
    #: Lists this long need more than one block of a kernel.
    listed: int = _LISTED
    #: The rows of each request, in turn.
    runs: tuple[int, ...] = _ROWS_PER_REQUEST
    #: Whether the optional `parents`, `draft_columns` and `top_p_over` are given too.
    rare: bool = False
    #: Nearly every id is one of three high ones, so that lists, histories and drafts keep meeting.
    crowded: bool = False
    #: The favourite ids all lie in one word of a bitset, and few of them are in the history yet.
    one_word: bool = False


class Batch:
    """Each attribute is the argument of that name, made when first asked for. Shapes depend on `shape` alone."""

    def __init__(self, shape: Shape, label: str) -> None:
        self.shape, self._label = shape, label
        sizes: list[int] = []
        left = shape.rows
        while left:
            sizes.append(min(shape.runs[len(sizes) % len(shape.runs)], left))
            left -= sizes[-1]
        self.num_requests = len(sizes)
        self.num_slots = len(sizes) + 4
        self._sizes = torch.tensor(sizes, dtype=torch.int64)[self.random("sizes").permutation(len(sizes))]
        self._starts = torch.cat([torch.zeros(1, dtype=torch.int64), self._sizes.cumsum(0)])
        self._request = torch.arange(len(sizes)).repeat_interleave(self._sizes)
        self._step = torch.arange(shape.rows) - self._starts[self._request]

    def random(self, name: str) -> Random:
        return Random(f"{self._label} {name}")

    def arguments(self, op: str, /, **own: Any) -> Arguments:
        """The op's arguments: those in `own`, and the others from this batch."""
        given: Arguments = {}
        for name, kind in OPS[op].kinds.items():
            source = _RENAMED.get(f"{name} {getattr(kind, 'shape', '')}", _RENAMED.get(name, name))
            if name in OPS[op].defaults and not self.shape.optional:
                continue
            if (
                name in OPS[op].defaults
                and name not in own
                and (name in (*_THINKING, _MARKS) or not isinstance(kind, Layout))
            ):
                continue  # These have cases of their own.
            if name in rare_arguments(OPS[op]) and not self.shape.rare and name not in own:
                continue
            value = own[name] if name in own else getattr(self, source)
            if isinstance(kind, Layout) and kind.dtypes == INDEX_DTYPES and value is not None:
                value = value.to(self.shape.index_dtype)
            given[name] = value
        return given

    def spoiled(self, name: str, values: Tensor, *garbage: float, share: float = 0.3) -> Tensor:
        """With some values replaced by garbage, if the shape asks for it."""
        if not self.shape.garbage:
            return values
        random = self.random(f"garbage {name}")
        bad = random.deal(garbage, values.numel()).to(values.dtype).view(values.shape)
        return torch.where(random.chance(share, *values.shape), bad, values)

    def spoiled_ids(self, name: str, ids: Tensor, limit: int, share: float = 0.2) -> Tensor:
        """Also as int64 values that would be valid if only their low 32 bits were read."""
        ids = self.spoiled(name, ids, -1, -2, limit, limit + 31, 2**31 - 1, -(2**31), share=share)
        if ids.dtype == self.shape.index_dtype == torch.int64:
            ids = ids + self.spoiled(f"high {name}", torch.zeros_like(ids), 2**32, -(2**32), 2**40, share=share / 2)
        return ids

    def ids(self, name: str, *shape: int) -> Tensor:
        """Mostly the favourites, so that what is done to them changes the draw."""
        random = self.random(name)
        anywhere = random.integers(0, self.shape.vocab, *shape)
        if self.shape.crowded:
            return torch.where(random.chance(0.95, *shape), random.choice(self.favourites[:3], *shape), anywhere)
        return torch.where(random.chance(0.75, *shape), random.choice(self.favourites, *shape), anywhere)

    def by_slot(self, name: str, values: tuple[float, ...], *garbage: float) -> Tensor:
        return self.spoiled(name, self.random(name).deal(values, self.num_slots), *garbage, share=0.4)

    def _list(self, name: str, width: int) -> Tensor:
        return self.spoiled_ids(name, self.ids(name, self.num_slots, width).int(), self.shape.vocab)

    def counts_by_slot(self, name: str, *values: int) -> Tensor:
        return self.by_slot(name, values, -1, max(values) + 1, 2**31 - 1, -(2**31)).int()

    # Rows and requests.

    @cached_property
    def favourites(self) -> Tensor:
        """The ends of the vocabulary, a word's sign bit, both sides of a tile's edge, and two more."""
        vocab = self.shape.vocab
        if self.shape.one_word:
            return (vocab * 3 // 4 // 32 * 32 + torch.tensor([31, 0, 1, 30, 16, 17, 2, 3])) % vocab
        if self.shape.crowded:
            return torch.tensor([vocab - 1, vocab - 3, vocab * 2 // 3, vocab * 3 // 4, 0, 31, 128]) % vocab
        return torch.cat([torch.tensor([0, vocab - 1, 31, 127, 128]), self.random("favourites").words(2)]) % vocab

    @cached_property
    def best_tokens(self) -> Tensor:
        """A likely token for each row."""
        return self.random("leaders").choice(self.favourites[: 3 if self.shape.crowded else None], self.shape.rows)

    @cached_property
    def logits(self) -> Tensor:
        shape = self.shape
        logits = self.random("logits").bell(shape.rows, shape.vocab)
        for turn, style in enumerate(shape.styles):
            rows = slice(turn, None, len(shape.styles))
            logits[rows] = self._rows(style, logits[rows], self.best_tokens[rows, None])
        for row, name in zip(logits, itertools.cycle(shape.row_shapes)):
            if name:
                ROW_SHAPES[name](row, self.favourites, torch.finfo(shape.dtype).min)
        return logits.to(shape.dtype)

    def _rows(self, style: str, noise: Tensor, best_tokens: Tensor) -> Tensor:
        random = self.random(style)
        if style == "flat":
            return noise / 64
        if style == "tied":  # Zeros of both signs are among the ties.
            return noise.round().clamp(max=random.choice([0.0, 2.0], len(noise), 1))
        if style == "broad":  # A nucleus of a tenth of the vocabulary.
            return noise * 2
        rows = noise * 2 - 12
        rows[:, self.favourites.unique()] += 12
        rows.scatter_(1, best_tokens, 5.0)
        if style == "shifted":  # exp overflows or underflows unless the maximum is subtracted.
            return rows + random.deal([-300.0, 300.0], len(rows))[:, None]
        if style == "holes":
            holes = random.chance(0.4, *rows.shape) | (torch.arange(rows.shape[1]) // 128 % 3 == 1)
            return torch.where(holes, random.choice([NAN, BANNED], *rows.shape), rows)
        if style == "infinite":
            return rows.scatter(1, random.choice(self.favourites, len(rows), 2), INF)
        return random.choice([NAN, BANNED], *rows.shape) if style == "dead" else rows

    @cached_property
    def request_slots(self) -> Tensor:
        countdown = torch.arange(self.num_requests).flip(0)  # The last request is always live.
        slots = self.random("slots").permutation(self.num_slots)[countdown]
        slots = slots.masked_fill((countdown % 6 == 2) & self.shape.padding, -1)
        return self.spoiled_ids("slots", slots, self.num_slots, share=0.15)

    @cached_property
    def slots(self) -> Tensor:
        return self.request_slots[self._request].masked_fill(self._is_padding_inside, -1)

    @cached_property
    def _is_padding_inside(self) -> Tensor:
        is_padding = (self._step > 0) & self.random("padding inside").chance(0.4, self.shape.rows)
        is_padding[-1:] = True
        return is_padding & self.shape.padding_inside

    @cached_property
    def positions(self) -> Tensor:
        first = self.random("positions").deal([0, 5, 9, 10, 11, 70_000], self.num_requests)
        first = self.spoiled("positions", first, -7, 2**31 - 5, 2**32 + 3, 2**40)
        return (first[self._request] + self._step).masked_fill(self._is_padding_inside, 0)

    @cached_property
    def row_starts(self) -> Tensor:
        starts = self._starts.clamp(max=self.shape.rows - self.shape.padding_inside)
        if self.shape.garbage:
            starts[0], starts[-1] = -3, 2**31 - 1
        return starts

    def _draft_rows(self) -> Tensor:
        return (self._starts[:-1, None] + torch.arange(self.shape.drafts)).clamp(max=self.shape.rows - 1)

    @cached_property
    def drafts(self) -> Tensor:
        """Often right. Some runs end before their rows do, and some have more drafts than rows."""
        random, size = self.random("drafts"), (self.num_requests, self.shape.drafts)
        right = random.chance(1 - 0.6 / max(self.shape.drafts, 1), *size)
        drafts = torch.where(right, self.best_tokens[self._draft_rows()], self.ids("wrong drafts", *size))
        count = self._sizes - 1 + random.deal([0, 0, 0, -1, 1], self.num_requests)
        drafts[torch.arange(self.shape.drafts) == count[:, None]] = -1
        return self.spoiled_ids("drafts", drafts, self.shape.vocab)

    @cached_property
    def parents(self) -> Tensor:
        """Mostly one of the three drafts before, so that trees are deep and have siblings."""
        own = torch.arange(self.shape.drafts).expand(self.num_requests, -1)
        parents = (own - self.random("parents").choice([1, 1, 1, 2, 3], *own.shape)).clamp(min=-1)
        if not self.shape.garbage:
            return parents
        parents = torch.where(self.random("loops").chance(0.06, *own.shape), own + own % 2, parents)
        parents = self.spoiled("parents", parents, -2, self.shape.drafts, 2**31 - 1, -(2**31), share=0.06)
        if self.shape.index_dtype == torch.int32:
            return parents
        return parents + self.spoiled("high parents", torch.zeros_like(parents), 2**32, -(2**32), share=0.06)

    @cached_property
    def draft_columns(self) -> Tensor:
        """Most favourites keep their columns, so that drafts are still accepted. A third of the others have none."""
        vocab, random = self.shape.vocab, self.random("draft columns")
        columns = random.permutation(vocab)
        columns[random.chance(0.3, vocab) | torch.isin(columns, self.favourites)] = -1
        columns[self.favourites] = self.favourites
        columns[self.favourites[2:4]] = self.favourites[2:4].flip(0)
        return self.spoiled_ids("draft columns", columns.int(), vocab, share=0.1)

    @cached_property
    def draft_logits(self) -> Tensor:
        """Near the target's. The drafter's vocabulary is smaller where the index tensors are int32."""
        shape, live = self.shape, in_vocabulary(self.request_slots, self.num_slots)
        width = max(shape.vocab - 3, 1) if shape.index_dtype == torch.int32 else shape.vocab
        logits = (self.random("draft logits").bell(width) / 2).repeat(self.num_slots, shape.drafts, 1)
        logits[self.request_slots[live]] += self.logits[self._draft_rows()[live]][..., :width].float()
        return logits.to(torch.float32 if shape.garbage else shape.dtype)

    @cached_property
    def mask_rows(self) -> Tensor:
        rows = self.random("mask rows").permutation(self.shape.rows)[: (self.shape.rows + 1) // 2]
        return self.spoiled_ids("mask rows", rows, self.shape.rows)

    @cached_property
    def mask(self) -> Tensor:
        """With garbage, wider or narrower than the vocabulary."""
        shape, random = self.shape, self.random("mask")
        rows = len(self.mask_rows) if shape.optional else shape.rows
        words = words_for(shape.vocab) + shape.garbage * (2 if shape.index_dtype == torch.int32 else -1)
        plain = random.choice([-1, -1, 0, -(2**31)], rows, words)
        return torch.where(random.chance(0.6, rows, words), random.words(rows, words), plain).int()

    @cached_property
    def forced(self) -> Tensor:
        rows = torch.arange(self.shape.rows)
        is_forced = rows.flip(0) % 5 == 0 if self.shape.crowded else rows % 4 == 3
        forced = self.ids("forced", self.shape.rows).masked_fill(~is_forced, -1)
        return self.spoiled_ids("forced", forced, self.shape.vocab)

    @cached_property
    def marks(self) -> Tensor:
        marks = self.random("marks").words(self.shape.rows, MARK_WORDS).int()
        schemes = self.random("schemes").deal([VLLM, SGLANG, 0], self.shape.rows)
        marks[:, 0] = self.spoiled("schemes", schemes, -1, 3, 256 + VLLM, -(2**31))
        return marks

    @cached_property
    def sampled(self) -> Tensor:
        return self.spoiled_ids("sampled", self.best_tokens.masked_fill(self.slots < 0, -1), 2**20)

    @cached_property
    def tokens(self) -> Tensor:
        return self.spoiled_ids("tokens", self.ids("tokens", self.shape.rows), self.shape.vocab, share=0.4)

    @cached_property
    def token_ids(self) -> Tensor:
        return self.spoiled_ids("ids", self.ids("token ids", self.shape.rows, self.shape.listed), self.shape.vocab)

    @cached_property
    def k(self) -> int:
        return min(self.shape.vocab, (self.shape.listed - 1 if self.shape.vocab % 2 else 20) * self.shape.optional)

    @cached_property
    def runs(self) -> Tensor:
        return self.spoiled_ids("runs", self.ids("runs", self.num_requests, self.shape.drafts + 1), self.shape.vocab)

    @cached_property
    def num_tokens(self) -> Tensor:
        most = self.shape.drafts + 1
        counts = self.random("num tokens").deal([most, most, most // 2, 1, 0], self.num_requests)
        return self.spoiled("num tokens", counts, -1, most + 1, 2**31 - 1, 2**32 + 1)

    # Slots.

    @cached_property
    def state(self) -> SlotState:
        fields = {name: getattr(self, name) for name in (STATE_FIELDS if self.shape.optional else STATE_FIELDS[:2])}
        if self.shape.optional:
            fields["top_k"] = fields["top_k"].to(self.shape.index_dtype)
        return SlotState(**fields)

    @cached_property
    def temperature(self) -> Tensor:
        return self.by_slot("temperature", (0.0, 1.0, 1.0, 0.7, 0.3, 1.3, 2.0), NAN, -1.0, INF, 9e-6, 1e20)

    @cached_property
    def seeds(self) -> Tensor:
        return self.spoiled("seeds", self.random("seeds").words(self.num_slots), 0, -1, 2**63 - 1, -(2**63))

    @cached_property
    def top_k(self) -> Tensor:
        vocab = self.shape.vocab
        values = (0, 0, 0, 1, 2, 5, 50, vocab // 3, vocab - 1)
        return self.by_slot("top_k", values, -1, vocab, 2**31 - 1, -(2**31), 2**32 + 2)

    @cached_property
    def top_p(self) -> Tensor:
        return self.by_slot("top_p", (1.0, 1.0, 0.9, 0.95, 0.5, 0.1, 0.999), NAN, 0.0, -1.0, 2.0, INF)

    @cached_property
    def min_p(self) -> Tensor:
        return self.by_slot("min_p", (0.0, 0.0, 0.05, 0.001, 0.3), NAN, -1.0, 1.0, 2.0, INF)

    @cached_property
    def top_p_over(self) -> Tensor:
        return self.by_slot("top_p_over", (0, 1, 2, 2, 1), -1, 3, 257, 2**31 - 1, -(2**31)).int()

    @cached_property
    def repetition(self) -> Tensor:
        return self.by_slot("repetition", (1.0, 1.1, 1.3, 0.7, 2.0), NAN, 0.0, -1.5, INF)

    @cached_property
    def frequency(self) -> Tensor:
        return self.by_slot("frequency", (0.0, 0.1, 0.7, -0.3), NAN, INF)

    @cached_property
    def presence(self) -> Tensor:
        return self.by_slot("presence", (0.0, 0.3, 1.9, -0.6), NAN, -INF)

    @cached_property
    def history(self) -> Tensor:
        history = self._list("history", self.shape.history)
        if self.shape.one_word:
            history[:, 2:] = self.random("elsewhere").integers(0, self.shape.vocab, *history[:, 2:].shape)
        return history

    @cached_property
    def lengths(self) -> Tensor:
        most = self.shape.history
        return self.counts_by_slot("lengths", 0, 7, most // 2, most - 6, most - 2, most)

    @cached_property
    def prompt_lengths(self) -> Tensor:
        wanted = self.counts_by_slot("prompt lengths", 0, 3, 6, self.shape.history // 3)
        return wanted if self.shape.garbage else wanted.minimum(self.lengths)

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor]:
        seen = torch.zeros((self.num_slots, words_for(self.shape.vocab)), dtype=torch.int32)
        counts = torch.zeros((self.num_slots, self.shape.vocab), dtype=torch.int32)
        slots = torch.arange(self.num_slots)
        OPS["bincount"].reference(slots, self.history, self.prompt_lengths, self.lengths, seen, counts)
        return seen, counts

    @property
    def seen(self) -> Tensor:
        """With garbage, also the bits past the vocabulary."""
        seen = self._tables[0].clone()
        if self.shape.garbage and self.shape.vocab % 32:
            seen[:, -1] |= -1 << self.shape.vocab % 32
        return seen

    @cached_property
    def counts(self) -> Tensor:
        """With garbage, also where the token's bit is not set."""
        return self.spoiled("counts", self._tables[1], 3, 70_000, share=0.05)

    @cached_property
    def bias_ids(self) -> Tensor:
        """Distinct in each slot. Those that a small vocabulary cannot hold are outside it."""
        width = self.shape.listed
        others = self.random("bias").permutation(min(self.shape.vocab, 4 * width)).tolist()
        pool = [*dict.fromkeys(self.favourites.tolist() + others), *[-1] * width][:width]
        ids = torch.tensor(pool)[(torch.arange(width) + torch.arange(self.num_slots)[:, None]) % width]
        return self.spoiled_ids("bias ids", ids.int(), self.shape.vocab)

    @cached_property
    def bias_values(self) -> Tensor:
        values = self.random("bias values").choice([0.1, -0.7, 3.3, -100.0, BANNED], self.num_slots, self.shape.listed)
        return self.spoiled("bias values", values, NAN, INF, share=0.1)

    @cached_property
    def num_bias(self) -> Tensor:
        return self.counts_by_slot("num bias", 0, 1, 3, self.shape.listed)

    @cached_property
    def allowed_ids(self) -> Tensor:
        return self._list("allowed", self.shape.listed)

    @cached_property
    def num_allowed(self) -> Tensor:
        return self.counts_by_slot("num allowed", 0, 0, 0, 3, self.shape.listed, *(0, 1) * self.shape.crowded)

    @cached_property
    def min_lengths(self) -> Tensor:
        return self.counts_by_slot("min lengths", 0, 10, 11, 100_000, 100_000, *(1,) * self.shape.crowded)

    @cached_property
    def stop_ids(self) -> Tensor:
        return self._list("stops", self.shape.listed)

    @cached_property
    def num_stop_ids(self) -> Tensor:
        return self.counts_by_slot("num stops", 0, 1, 3, self.shape.listed)

    @cached_property
    def bad_word_ids(self) -> Tensor:
        """Every four tokens hold a word of 1 and one of 3, which begins with the end of the output and any drafts."""
        words = self._list("bad words", 4 * self.shape.listed).clone()
        last = (self.lengths.long().clamp(0, self.shape.history)[:, None] + torch.tensor([-2, -1])).clamp(min=0)
        words[:, 1:3] = ending = self.history.gather(1, last)
        words[:, 5] = ending[:, 1]
        live = in_vocabulary(self.request_slots, self.num_slots)
        if self.shape.drafts:
            words[self.request_slots[live], 6] = self.drafts[live, 0].int()
        words[:, -3:-1] = ending
        return words

    @cached_property
    def bad_word_offsets(self) -> Tensor:
        words = torch.arange(2 * self.shape.listed + 1)
        offsets = (words // 2 * 4 + words % 2).int().repeat(self.num_slots, 1)
        return self.spoiled("offsets", offsets, -1, 0, 4 * self.shape.listed + 1, 2**31 - 1, share=0.15)

    @cached_property
    def num_bad_words(self) -> Tensor:
        return self.counts_by_slot("num bad words", 0, 2, 4, 4, 2 * self.shape.listed)
