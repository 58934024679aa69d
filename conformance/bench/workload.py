"""One case's inputs on the device. Every route gets these same tensors, and an op takes its arguments by name."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from portable_sampling import Sampler, SamplingParams, SlotState
from portable_sampling.batched.training import replay_forward
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.coarse_copy import CoarseCopy, coarse_copy
from portable_sampling.ops.state import STATE_FIELDS
from portable_sampling.ops.tensors import words_for
from portable_sampling.stages.base import BaseStage
from portable_sampling.stages.table import REPETITION_STOP, RULES

from .logits import Pool
from .results import STEP, Case
from .settings import SETTINGS

#: Tokens that each request holds; half are its prompt. The history has room for every step that a case takes.
LENGTH, MAX_LENGTH = 2048, 8192
_TOKEN_IDS = 20
_ALLOWED_SHARE, _EDITED_SHARE = 0.9, 0.03
_MASKS = 8  # Different masks; a larger batch repeats them.
_LAYER_WIDTH = 128
_RENAMED = {"slots [B]": "request_slots", "tokens [B, n]": "runs", "tokens [B, S+1]": "runs", "sampled [N]": "tokens"}

_FLOAT, _INT = torch.float32, torch.int32
#: The tables that follow from a request's parameters alone.
_TABLES: dict[str, tuple[torch.dtype, Callable[[SamplingParams], Any]]] = {
    "temperature": (_FLOAT, lambda p: p.temperature),
    "top_k": (_INT, lambda p: p.top_k),
    "top_p": (_FLOAT, lambda p: p.top_p),
    "min_p": (_FLOAT, lambda p: p.min_p),
    "repetition": (_FLOAT, lambda p: p.repetition_penalty),
    "frequency": (_FLOAT, lambda p: p.frequency_penalty),
    "presence": (_FLOAT, lambda p: p.presence_penalty),
    "bias_ids": (_INT, lambda p: list(p.logit_bias or {})),
    "bias_values": (_FLOAT, lambda p: list((p.logit_bias or {}).values())),
    "num_bias": (_INT, lambda p: len(p.logit_bias or {})),
    "allowed_ids": (_INT, lambda p: p.allowed_token_ids or ()),
    "num_allowed": (_INT, lambda p: len(p.allowed_token_ids or ())),
    "min_lengths": (_INT, lambda p: LENGTH // 2 + p.min_tokens),
    "stop_ids": (_INT, lambda p: p.stop_token_ids),
    "num_stop_ids": (_INT, lambda p: len(p.stop_token_ids)),
    "stop_sequences": (_INT, lambda p: [entry for ids in p.stop_sequences for entry in (*ids, -1)]),
    "num_stop_entries": (_INT, lambda p: sum(len(ids) + 1 for ids in p.stop_sequences)),
    "bad_word_ids": (_INT, lambda p: list(chain(*p.bad_words))),
    "bad_word_offsets": (_INT, lambda p: list(accumulate(map(len, p.bad_words), initial=0))),
    "num_bad_words": (_INT, lambda p: len(p.bad_words)),
    "finish": (_INT, lambda p: 0),
}
#: The built-in rules, by the names of their tables and sizes.
_STAGE_OF = {name: stage for stage in (*RULES, REPETITION_STOP) for name in stage.own}


def _uniform(seed: int, *shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _frequent_ids(vocab: int, seed: int, *shape: int) -> Tensor:
    """Skewed to low ids, as text is."""
    return torch.pow(vocab, _uniform(seed, *shape)).long().clamp(1, vocab) - 1


def _padded(entries: list[Any]) -> list[Any]:
    """Lists are made as long as the longest."""
    if not isinstance(entries[0], Sequence):
        return entries
    width = max(map(len, entries))
    return [[*entry, *[0] * (width - len(entry))] for entry in entries]


@lru_cache(maxsize=1)
def _layer(vocab: int, dtype: torch.dtype, device: torch.device) -> Arguments:
    """A narrow random layer and its 8-bit copy. `bench/output_layer.py` times real ones against the whole product."""
    weight = (_uniform(0, vocab, _LAYER_WIDTH) - 0.5).to(dtype)
    return {name: tensor.to(device) for name, tensor in {"weight": weight, **coarse_copy(weight)._asdict()}.items()}


def _source(op: str, name: str) -> str:
    if (op, name) == ("screen_logits", "logits"):
        return "float_logits"
    return _RENAMED.get(f"{name} {getattr(OPS[op].kinds[name], 'shape', '')}", name)


def lacking(op: str) -> list[str]:
    """The op's required arguments that a workload cannot make. Add each to `Workload` to have the op timed."""
    required = (name for name in OPS[op].kinds if name not in OPS[op].defaults)
    known = *_TABLES, *_STAGE_OF
    return [name for name in required if name not in known and not hasattr(Workload, _source(op, name))]


class Workload:
    """Each attribute is the argument of that name, made when first asked for. Request b has slot b."""

    max_drafts, max_depth, max_spec_factor, min_token_prob = 8, 24, 1.0, 0.1  # A `SuffixDrafter`'s defaults.

    def __init__(self, case: Case, pool: Pool) -> None:
        self.case, self.setting, self.device = case, SETTINGS[case.setting], pool.rows.device
        self.batch, self.run_length = case.batch, case.drafts + 1
        self.num_rows = self.batch * self.run_length
        self.uses = self.setting.uses | ({"drafts", "row_starts"} if case.drafts else set())
        self.params = self.setting.requests(self.batch, case.vocab)
        #: How many tokens each request holds.
        self.held = [self.setting.first_length or LENGTH, *[LENGTH] * (self.batch - 1)]
        self.max_length = self.held[0] + MAX_LENGTH - LENGTH
        self._pool, self._originals = pool, dict[str, Tensor]()
        self._pool_rows = self._arange(self.num_rows) % len(pool.rows)

    def __getattr__(self, name: str) -> Any:
        if name in _STAGE_OF:
            used = (stage for stage in (*RULES, REPETITION_STOP) if stage.is_used(self.params[0]))
            stage = next(stage for stage in (*used, _STAGE_OF[name]) if name in stage.own)
            vars(self).update(self._tables_of(stage))
            return vars(self)[name]
        if name in CoarseCopy._fields:
            return _layer(self.vocab_size, self._pool.rows.dtype, self.device)[name]
        if name not in _TABLES:
            raise AttributeError(f"a workload has no {name!r}")
        dtype, value_of = _TABLES[name]
        entries = _padded([value_of(params) for params in self.params])
        vars(self)[name] = torch.tensor(entries, dtype=dtype, device=self.device)
        return vars(self)[name]

    def _tables_of(self, stage: BaseStage[Any]) -> Arguments:
        """Its tables and sizes, as a `Sampler` would make them."""
        limits: Any = SimpleNamespace(vocab_size=self.vocab_size, max_len=self.max_length)
        entries = [stage.entries(params, self.prompt_length, limits) for params in self.params]
        tables = {
            name: torch.tensor([own[name] for own in entries], dtype=table.dtype, device=self.device)
            for name, table in stage.tables(limits).items()
        }
        return tables | dict(stage.sizes(self.params[0], self.max_length))

    def arguments(self, op: str) -> Arguments:
        """The required arguments, and the optional ones that the setting uses."""
        names = (name for name in OPS[op].kinds if name not in OPS[op].defaults or name in self.uses)
        return {name: getattr(self, _source(op, name)) for name in names}

    def advance(self, turn: int) -> None:
        """Give the same tensors the rows and positions of this turn. The logits are written last, as by a model."""
        pool, made = self._pool, vars(self)
        self._pool_rows = (self._arange(self.num_rows) + turn * (self.num_rows | 1)) % len(pool.rows)
        self.turn.fill_(turn)
        torch.add(self._first_positions, turn, out=self.positions)
        for name in ("drafts", "input_ids", "draft_logits"):
            if name in made:
                made[name].copy_(getattr(Workload, name).func(self))
        if "logits" in made:
            torch.index_select(pool.rows, 0, self._pool_rows, out=self.logits)

    def add_request(self, sampler: Sampler, request: int, params: SamplingParams, vocab: int | None = None) -> None:
        """Give a sampler one of the requests, with its tokens. `vocab` folds their ids into a smaller vocabulary."""
        tokens = (self.history[request, : self.held[request]] % (vocab or self.vocab_size)).tolist()
        slot = sampler.add(tokens[: (length := int(self.prompt_lengths[request]))], params)
        if tokens[length:]:
            sampler.append(slot, tokens[length:])

    def restore(self, names: Iterable[str]) -> None:
        """Undo the writes to these tables, and to any that were named before. The first call must precede them."""
        for name in set(names) - {"logits"} - set(self._originals):
            self._originals[name] = getattr(self, name).clone()
        for name, original in self._originals.items():
            getattr(self, name).copy_(original)

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def _ids(self, seed: int, *shape: int) -> Tensor:
        return _frequent_ids(self.case.vocab, seed, *shape).to(self.device)

    def _bitset(self, bits: Tensor) -> Tensor:
        weights = 1 << torch.arange(32, dtype=_INT, device=self.device)
        return (bits.view(len(bits), -1, 32) * weights).sum(dim=2, dtype=_INT)

    @cached_property
    def marked(self) -> Tensor:
        return torch.ones(self.batch, dtype=_INT, device=self.device)

    @cached_property
    def keys(self) -> Tensor:
        return self._arange(2)

    @cached_property
    def soft_cap(self) -> Tensor:
        return torch.full((self.batch,), self.setting.outputs["soft_cap"], dtype=_FLOAT, device=self.device)

    @property
    def vocab_size(self) -> int:
        return self.case.vocab

    @property
    def k(self) -> int:
        return min(self.setting.k, self.case.vocab)

    @cached_property
    def logits(self) -> Tensor:
        return self._pool.rows[self._pool_rows]

    @cached_property
    def float_logits(self) -> Tensor:
        return torch.zeros((self.num_rows, self.vocab_size), dtype=_FLOAT, device=self.device)

    @cached_property
    def hidden(self) -> Tensor:
        """With `weight`, it gives logits whose standard deviation is about 3."""
        return (_uniform(1, self.num_rows, _LAYER_WIDTH) * 3 - 1.5).to(self.device)

    @property
    def weight(self) -> Tensor:
        weight: Tensor = _layer(self.vocab_size, self._pool.rows.dtype, self.device)["weight"]
        return weight

    @cached_property
    def request_slots(self) -> Tensor:
        return self._arange(self.batch).int()

    @cached_property
    def slots(self) -> Tensor:
        return (self._arange(self.num_rows) // self.run_length).int()

    @cached_property
    def row_starts(self) -> Tensor:
        return (self._arange(self.batch + 1) * self.run_length).int()

    @cached_property
    def steps(self) -> Tensor:
        """Each row's place among its request's rows."""
        return self._arange(self.num_rows) % self.run_length

    @cached_property
    def _first_positions(self) -> Tensor:
        depths = (self.steps + 1).float().log2().long() if "parents" in self.uses else self.steps
        return depths + torch.tensor(self.held, device=self.device)[self.slots]

    @cached_property
    def positions(self) -> Tensor:
        return self._first_positions.clone()

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor(self.held, dtype=_INT, device=self.device)

    @cached_property
    def max_lengths(self) -> Tensor:
        return torch.full_like(self.request_slots, self.max_length)

    @cached_property
    def turn(self) -> Tensor:
        """int64 [1], for a peer whose random stream has one seed for the batch."""
        return self._arange(1)

    def _draft_rows(self) -> Tensor:
        return self._pool_rows.view(self.batch, self.run_length)[:, :-1]

    @cached_property
    def drafts(self) -> Tensor:
        return self._pool.drafts[self._draft_rows()]

    @cached_property
    def parents(self) -> Tensor:
        """Each node has two children. The drafts are a chain's, so only a request's first is likely."""
        return (self._arange(self.case.drafts) // 2 - 1).repeat(self.batch, 1)

    @cached_property
    def draft_logits(self) -> Tensor:
        return self._pool.draft_rows[self._draft_rows()]

    @cached_property
    def input_ids(self) -> Tensor:
        """What the model read for each row: the last token, and then the drafts."""
        last = self.history[:, LENGTH - 1 : LENGTH]
        return (torch.cat([last, self.drafts.int()], dim=1) if self.case.drafts else last).flatten().clone()

    @cached_property
    def mask(self) -> Tensor:
        bits = _uniform(1, _MASKS, words_for(self.case.vocab) * 32).to(self.device) < _ALLOWED_SHARE
        return self._bitset(bits)[self._arange(self.num_rows) % _MASKS]

    @cached_property
    def tokens(self) -> Tensor:
        return self._ids(2, self.num_rows)

    @cached_property
    def token_ids(self) -> Tensor:
        return self._ids(3, self.num_rows, _TOKEN_IDS)

    @cached_property
    def forced(self) -> Tensor:
        return self.tokens.masked_fill(self._arange(self.num_rows) % 8 > 0, -1)

    @cached_property
    def runs(self) -> Tensor:
        return self.tokens.view(self.batch, self.run_length)

    @cached_property
    def num_tokens(self) -> Tensor:
        return torch.full_like(self.request_slots, self.run_length)

    @cached_property
    def seeds(self) -> Tensor:
        return torch.randint(2**62, (self.batch,), generator=torch.Generator().manual_seed(4)).to(self.device)

    @cached_property
    def history(self) -> Tensor:
        ids = self._ids(5, self.batch, LENGTH).int()
        if self.case.op == "suffix_drafts":  # Its work depends on finding matches, so the output repeats the prompt.
            prompt, output = ids.chunk(2, dim=1)
            output.copy_(torch.where(_uniform(7, *output.shape).to(self.device) < _EDITED_SHARE, output, prompt))
        if ending := self.setting.ending:
            ids[:, -len(ending) :] = torch.tensor(ending, device=self.device)
        history = torch.nn.functional.pad(ids, (0, self.max_length - LENGTH))
        history[0, LENGTH : self.held[0]] = self._ids(8, self.held[0] - LENGTH)
        return history

    @property
    def prompt_length(self) -> int:
        """A step's requests are all prompt, unless a watermark needs output to take its context from."""
        return LENGTH if self.case.op == STEP and "watermark" not in self.setting.outputs else LENGTH // 2

    @cached_property
    def prompt_lengths(self) -> Tensor:
        lengths = self.held if self.prompt_length == LENGTH else [self.prompt_length] * self.batch
        return torch.tensor(lengths, dtype=_INT, device=self.device)

    @cached_property
    def seen(self) -> Tensor:
        bits = torch.zeros((self.batch, words_for(self.case.vocab) * 32), dtype=torch.bool, device=self.device)
        bits[0].index_fill_(0, self.history[0, LENGTH : self.held[0]].long(), True)
        return self._bitset(bits.scatter_(1, self.history[:, :LENGTH].long(), True))

    @cached_property
    def counts(self) -> Tensor:
        output = self.history[:, self.prompt_length : LENGTH]
        counts = torch.zeros((self.batch, self.case.vocab), dtype=_INT, device=self.device)
        if self.case.op != STEP:
            more = self.history[0, LENGTH : self.held[0]]
            counts[0].scatter_add_(0, more.long(), torch.ones_like(more))
        return counts.scatter_add_(1, output.long(), torch.ones_like(output))

    @cached_property
    def state(self) -> SlotState:
        stages = {stage.name: self._tables_of(stage) for stage in self.setting.stages}
        if "soft_cap" in self.setting.outputs:
            stages["soft_cap"] = {"soft_cap": self.soft_cap}
        return SlotState(**{name: getattr(self, name) for name in STATE_FIELDS if name in self.uses}, stages=stages)

    @cached_property
    def _store(self) -> dict[str, Tensor]:
        """A `SuffixDrafter`'s, holding two earlier outputs."""
        sizes = {"store_tokens": (2**18, _INT), "store_index": (2**21, torch.int64), "store_total": (1, torch.int64)}
        store = {name: torch.zeros(size, dtype=dtype) for name, (size, dtype) in sizes.items()}
        earlier, lengths = _frequent_ids(self.case.vocab, 6, 2, 256).int(), torch.full((2,), 256)
        OPS["store_outputs"].reference(torch.arange(2), earlier, torch.zeros_like(lengths), lengths, **store)
        return {name: tensor.to(self.device) for name, tensor in store.items()}

    store_tokens = property(lambda self: self._store["store_tokens"])
    store_index = property(lambda self: self._store["store_index"])
    store_total = property(lambda self: self._store["store_total"])

    @cached_property
    def row_temperature(self) -> Tensor:
        temperature: Tensor = self.temperature[self.slots]
        return temperature

    @cached_property
    def _replayed(self) -> Tensor:
        """The results of `replay_forward` for the first turn's logits, as [4, N]."""
        parts = zip(*(each.split(8) for each in (self.logits, self.tokens, self.row_temperature)), strict=True)
        return torch.cat([torch.stack(replay_forward(*part)) for part in parts], dim=1)

    entropies = property(lambda self: self._replayed[1])
    best = property(lambda self: self._replayed[2])
    log_mass = property(lambda self: self._replayed[3])

    @cached_property
    def logprob_gradient(self) -> Tensor:
        return _uniform(9, self.num_rows).to(self.device) - 0.5

    @cached_property
    def entropy_gradient(self) -> Tensor:
        return torch.full_like(self.logprob_gradient, -0.01)

    @cached_property
    def gradient(self) -> Tensor:
        return torch.zeros_like(self.logits)

    def rows_of(self, requests: Sequence[int]) -> list[int]:
        return [request * self.run_length + step for request in requests for step in range(self.run_length)]
