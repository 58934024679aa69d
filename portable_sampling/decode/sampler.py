"""The `Sampler`: request slots, and the decode step over them."""

import collections
import secrets
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops import checks
from ..ops import tensors as t
from ..ops.state import SlotState
from ..registry.devices import is_capturing, may_be_recorded
from ..registry.selection import Ops
from ..stages.choosing import chosen_stages
from ..stages.user import Stage
from .config import Config
from .delivery.transfer import upload
from .lifecycle import Lifecycle
from .output import StepOutput
from .params import LogprobsMode
from .prompt_logprobs import chunked_logprobs
from .sharded.shard import VocabShard
from .sharded.step import ShardedStep
from .step import Given, Step
from .suffix_drafter import SuffixDrafter
from .tables import SlotTables

_LOGITS = t.Layout("N V", *t.LOGIT_DTYPES)
_SLOTS = t.Layout("N", *t.INDEX_DTYPES)


class Sampler(Lifecycle):
    """Everything between a batch's logits and its next input, on the device of `ops`.

    The constructor fixes every shape and limit, and `add` refuses a request beyond them. A limit of 0 turns its feature
    off. A captured or compiled step makes the same calls whatever the requests ask for, so it honours later ones.
    Only `export_request` waits for the device. Use a sampler from one thread and one stream.

    Args:
        ops: from `select`; or a `VocabShard`, and then each step takes this rank's slice of the logits.
        max_len: the most tokens that a request's prompt and output may hold together.
        max_drafts: the most drafts per request in a step.
        drafter: makes the drafts of `draft`, and learns each output at `remove`. It raises `max_drafts` to its own.
        seed: gives a seed to each request that has none. Random by default; ranks must share it.
        max_logprobs: how many of the best tokens every step reports. None is no log-probabilities at all.
        max_logprob_token_ids: the most ids whose log-probabilities a request may name.
        logprobs_mode: "raw" reports the model's own distribution, "tempered" the one before any cut, and "processed"
            the one drawn from. A request may ask for a mode that is listed before the sampler's.
        entropy, sampling_mask: report these for every token.
        routing: every step is given the mixture-of-experts choices of its rows.
        think_start, think_end: the token sequences that open and close a thinking block.
        think_close: other sequences that close one, such as a tool call's start. They are never forced.
        penalties: False saves the table of `max_requests * vocab_size` counts.
        stages: the opt-in stages that requests may use, such as "dry", and instances of your own `Stage`s.
        cuts: False refuses top-k, top-p and min-p, which saves a sharded step most of its collectives.
    """

    def __init__(
        self,
        ops: Ops | VocabShard,
        vocab_size: int,
        max_requests: int,
        max_len: int,
        *,
        max_drafts: int = 0,
        drafter: SuffixDrafter | None = None,
        seed: int | None = None,
        max_logprobs: int | None = None,
        max_logprob_token_ids: int = 0,
        logprobs_mode: LogprobsMode = "raw",
        entropy: bool = False,
        sampling_mask: bool = False,
        routing: bool = False,
        think_start: Sequence[int] = (),
        think_end: Sequence[int] = (),
        think_close: Sequence[Sequence[int]] = (),
        penalties: bool = True,
        cuts: bool = True,
        max_logit_bias: int = 1024,
        max_allowed_token_ids: int = 1024,
        max_stop_token_ids: int = 128,
        max_stop_sequence_tokens: int = 128,
        max_bad_word_tokens: int = 256,
        stages: Sequence[str | Stage] = (),
    ) -> None:
        shard, ops = (ops, ops.ops) if isinstance(ops, VocabShard) else (None, ops)
        if not isinstance(ops, Ops):
            raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
        with nullcontext() if shard is None else shard._link.guard():
            config = Config(
                vocab_size=vocab_size,
                max_requests=max_requests,
                max_len=max_len,
                max_drafts=max_drafts,
                max_logprobs=max_logprobs,
                max_logprob_token_ids=max_logprob_token_ids,
                logprobs_mode=logprobs_mode,
                entropy=entropy,
                sampling_mask=sampling_mask,
                routing=routing,
                think_start=think_start,
                think_end=think_end,
                think_close=think_close,
                can_ignore_stops=ops._chooser.takes_keyword("end_step", "stops_while_thinking"),
                penalties=penalties,
                cuts=cuts,
                max_logit_bias=max_logit_bias,
                max_allowed_token_ids=max_allowed_token_ids,
                max_stop_token_ids=max_stop_token_ids,
                max_stop_sequence_tokens=max_stop_sequence_tokens,
                max_bad_word_tokens=max_bad_word_tokens,
                stages=chosen_stages(stages),
            )
            for stage in config.stages:
                if stage.op is not None:
                    ops._chooser.require(stage.op.name)
            if drafter is not None:
                if not isinstance(drafter, SuffixDrafter):
                    raise TypeError(f"drafter must be a SuffixDrafter, not {type(drafter).__name__}")
                if drafter.ops.device != ops.device:
                    raise ValueError(f"drafter is on {drafter.ops.device}, but must be on {ops.device}")
                config.max_drafts = max(config.max_drafts, drafter.max_drafts)
            own_seed = secrets.randbits(64) if seed is None else values.seed("seed", seed)
            with torch.inference_mode(False):  # Inference tensors could not be changed outside that mode.
                tables = SlotTables(ops, config)
            self._step = Step(ops, config, tables) if shard is None else ShardedStep(shard, config, tables)
            if isinstance(self._step, ShardedStep):
                own_seed = self._step.shared_seed(own_seed, given=seed is not None)
        group = None if shard is None else shard._link._group
        super().__init__(ops, config, tables, self._step.features, drafter, own_seed, self._step.log, group)

    @property
    def state(self) -> SlotState:
        """The per-slot tensors, to read: a draft model draws with these temperatures and seeds."""
        return self._tables.state

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile all that this sampler can launch on logits of this dtype, so that no request waits for it.

        It changes no state. The backends that `select` verifies are verified in this dtype too.
        """
        self._step.warm_up(dtype)
        if self._drafter is not None:
            self._drafter._warm_up(self._config.vocab_size)

    def step(
        self,
        logits: Tensor | None,
        slots: Tensor | Sequence[int],
        *,
        mask: Tensor | None = None,
        mask_rows: Tensor | None = None,
        drafts: Tensor | None = None,
        row_starts: Tensor | None = None,
        draft_logits: Tensor | None = None,
        routing: Tensor | None = None,
        pooled: Tensor | None = None,
        parents: Tensor | None = None,
        draft_columns: Tensor | None = None,
    ) -> StepOutput:
        """Draw, verify drafts, cut at stops and limits, and record the tokens. The logits are left untouched.

        `slots` has an entry for each row of logits: -1 for padding and for an unfinished prefill chunk. A request may
        appear only once, with one row or with the consecutive rows that `row_starts` gives it. A list is uploaded
        without a wait, but a captured step needs a tensor. `mask`, `mask_rows`, `drafts`, `row_starts` and `parents`
        are as in `ops.sample`, and `draft_logits` and `draft_columns` as in `ops.rejection_sample`.

        `routing` is [N, ...], by row. `pooled` is [B, ...], by request, and is read for pooling requests only. A model
        that only pools passes None for `logits`. A step that raises, even on Ctrl-C, has changed nothing.
        """
        optional = mask, mask_rows, drafts, row_starts, draft_logits, routing, pooled, parents, draft_columns
        if torch.compiler.is_compiling():
            return self._checked_step(logits, slots, optional)
        step = self._step
        steps = self._log.steps
        try:
            if step.repeats:
                if type(slots) is not Tensor:
                    slots = self._on_device(slots, distinct=True, row_starts=row_starts)
                if (output := step.repeat((logits, slots, *optional))) is not None:
                    return output
            return self._checked_step(logits, slots, optional)
        except BaseException:
            self._log.undo_since(steps, self._tables.rewind)
            raise

    def _checked_step(self, logits: Tensor | None, slots: Tensor | Sequence[int], optional: Given) -> StepOutput:
        mask, mask_rows, drafts, row_starts, draft_logits, routing, pooled, parents, draft_columns = optional
        with self._step.guard():
            slots = self._on_device(slots, distinct=True, row_starts=row_starts)
            if logits is None:
                if pooled is None or sum(given is not None for given in optional) > 1:
                    raise ValueError("logits is None, so the step takes pooled and nothing else")
                checks.check_tensor("slots", slots, _SLOTS, {}, self.ops.device)
                self._check_rows("pooled", pooled, len(slots), "slot")
                return self._step.pool(slots, pooled)

            sizes = {"V": (self._step.width, "the Sampler"), "N": (slots.numel(), "slots")}
            checks.check_tensor("logits", logits, _LOGITS, sizes, self.ops.device)
            self._check_drafts(drafts, parents)
            if draft_logits is not None and drafts is None:
                raise ValueError("draft_logits also needs drafts")
            if draft_logits is not None and parents is not None:
                raise ValueError("a tree is verified by its tokens alone: with parents, pass no draft_logits")
            if draft_columns is not None and draft_logits is None:
                raise ValueError("draft_columns also needs draft_logits: drafts hold the target's ids already")
            if mask_rows is not None and mask is None:
                raise ValueError("mask_rows also needs mask")
            if self._config.routing:
                self._check_rows("routing", routing, len(logits), "row of logits")
            elif routing is not None:
                raise ValueError("routing needs a Sampler built with routing=True")
            if pooled is not None:
                self._check_rows("pooled", pooled, len(logits if drafts is None else drafts), "request")
            return self._step.run((logits.detach() if logits.requires_grad else logits, slots, *optional))

    def draft(self, slots: Tensor | Sequence[int]) -> Tensor:
        """The drafter's drafts for the next step, int64 [B, S] padded with -1. `slots` has one entry per request."""
        if self._drafter is None:
            raise ValueError("draft needs a Sampler built with drafter=")
        tables = self._tables.named(("history", "lengths", "max_lengths", "finish", "stop_ids", "num_stop_ids"))
        return self._drafter.propose(self._on_device(slots), **tables)

    def next_inputs(
        self,
        slots: Tensor | Sequence[int],
        *,
        drafts: Tensor | None = None,
        row_starts: Tensor | None = None,
        parents: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The model's input ids, their positions and their slots, each int64 [N], for the `step` with these arguments.

        A request's first row is its last token, even if that has not reached the host, and its drafts follow. A row
        that the model need not run, such as a finished request's or one past the drafts, has id 0 and slot -1. In a
        tree, a draft's position is the root's plus its depth.
        """
        self._check_drafts(drafts, parents)
        input_ids, positions, live = self.ops.gather_inputs(
            self._on_device(slots), drafts=drafts, row_starts=row_starts, parents=parents, **self._step.input_tables
        )
        return input_ids, positions, live

    def prompt_logprobs(
        self,
        slot: int,
        hidden: Tensor,
        head: Callable[[Tensor], Tensor] | None = None,
        *,
        k: int = 0,
        start: int = 0,
        chunk_rows: int = 256,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Raw log-probabilities of a prompt's tokens, in the three tensors that `ops.topk_logprobs` returns.

        `hidden` holds the states of the prompt's positions from `start` on, and `head` turns at most `chunk_rows` of
        them at a time into logits; without a head they are logits already. Row i of the results is for the token at
        `start + i + 1`. The prompt's last position predicts no token of the prompt, so it gets no row.
        """
        with self._step.guard():
            request = self.request(slot)
            start = values.integer("start", start, 0, length := len(request.prompt_ids))
            k = values.integer("k", k, 0, self._config.vocab_size)
            chunk_rows = values.integer("chunk_rows", chunk_rows, 1, t.MAX_ROWS)
            if not isinstance(hidden, Tensor) or hidden.dim() == 0:
                raise TypeError(f"hidden must be a tensor with a row for each position, not {_described(hidden)}")
            if start + (rows := len(hidden)) > length:
                raise ValueError(f"hidden has {rows} rows from start = {start}, but the prompt has {length} tokens")
            tokens = self._tables["history"][request.slot, start + 1 : min(start + 1 + rows, length)]
            self._step.agree(call="prompt_logprobs", start=start, rows=len(tokens), k=k, chunk_rows=chunk_rows)
        return chunked_logprobs(self._step, hidden, head, tokens, k, chunk_rows)

    def _on_device(self, slots: Tensor | Sequence[int], distinct: bool = False, row_starts: Any = None) -> Tensor:
        if isinstance(slots, Tensor):
            return slots
        if is_capturing(self.ops.device):
            raise TypeError("slots must be a tensor while a graph is captured: a replay could not read a list again")
        numbers = slots
        if type(slots) is not list or not set(map(type, slots)) <= {int}:
            given = values.in_order("slots", slots, "ints")
            if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, given))):
                raise TypeError(f"slots must be a tensor or a list of ints, not {slots!r:.80}")
            numbers = list(map(int, given))
        if numbers and (max(numbers) >= 2**63 or min(numbers) <= -(2**63)):
            raise ValueError("slots holds a number that does not fit in 64 bits")
        if distinct and len(set(numbers)) < len(numbers):
            self._check_distinct(numbers, row_starts)
        if not numbers or torch.compiler.is_compiling():
            return upload(torch.tensor(numbers, dtype=torch.int64, device="cpu"), self.ops.device)
        on_host = torch.frombuffer(array("q", numbers), dtype=torch.int64)  # Several times quicker than `torch.tensor`.
        return on_host if self.ops.device.type == "cpu" else upload(on_host, self.ops.device)

    def _check_distinct(self, numbers: Sequence[int], row_starts: Any) -> None:
        rule = "without drafts, only a request's last row names it"
        if row_starts is not None:
            if not _can_read(row_starts):
                return
            bounds = row_starts.clamp(0, len(numbers)).tolist()
            numbers = [numbers[first] for first, end in pairwise(bounds) if first < end]
            rule = "row_starts gives it to several requests"
        if len(held := list(filter(self._requests.__contains__, numbers))) > len(set(held)):
            raise ValueError(f"slots holds {collections.Counter(held).most_common(1)[0][0]} more than once: {rule}")

    def _check_drafts(self, drafts: Tensor | None, parents: Tensor | None) -> None:
        if drafts is None:
            if parents is not None:
                raise ValueError("parents also needs drafts")
            return
        if not isinstance(drafts, Tensor) or drafts.dim() != 2:
            raise TypeError(f"drafts must be a tensor of shape [B, S], not {_described(drafts)}")
        if drafts.shape[1] > (most := self._config.max_drafts):
            raise ValueError(f"drafts has {drafts.shape[1]} per request, but the Sampler has max_drafts={most}")

    def _check_rows(self, name: str, tensor: Tensor | None, rows: int, each: str) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor with an entry for each {each}, not {_described(tensor)}")
        if tensor.shape[:1] != (rows,):
            raise ValueError(f"{name} must have an entry for each {each}, {rows} in all, but is {_described(tensor)}")
        if tensor.device != self.ops.device:
            raise ValueError(f"{name} is on {tensor.device}, but must be on {self.ops.device}")


def _can_read(row_starts: Any) -> bool:
    """Without a wait. One of the wrong kind is refused later."""
    if torch.compiler.is_compiling() or may_be_recorded("cpu") or not isinstance(row_starts, Tensor):
        return False
    return row_starts.is_cpu and row_starts.dim() == 1 and row_starts.dtype in t.INDEX_DTYPES


def _described(value: object) -> str:
    return f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
