"""The `Sampler`: request slots, and the decode step over them."""

import collections
import hashlib
import heapq
import secrets
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops import checks
from ..ops import tensors as t
from ..ops.state import SlotState
from ..registry.capturing import is_capturing
from ..registry.selected import Ops
from ..stages.choosing import chosen_stages
from ..stages.user import Stage
from . import export
from .config import Config
from .delivery.arrival import InFlight
from .delivery.transfer import upload
from .params import LogprobsMode, SamplingParams
from .prompt_logprobs import chunked_logprobs
from .request import Request
from .sharded.shard import VocabShard
from .sharded.step import ShardedStep
from .step import Step, StepOutput
from .suffix_drafter import SuffixDrafter
from .tables import SlotTables

_LOGITS = t.Layout("N V", *t.LOGIT_DTYPES)
_SLOTS = t.Layout("N", *t.INDEX_DTYPES)
_DEFAULT_PARAMS = SamplingParams()


class Sampler:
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
        logprobs_mode: "raw" reports the model's own distribution, and "processed" the one drawn from. A "processed"
            sampler also serves requests that ask for "raw".
        entropy, sampling_mask: report these for every token.
        routing: every step is given the mixture-of-experts choices of its rows.
        think_start, think_end: the token sequences that open and close a thinking block.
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
            self._config = config = Config(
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
            self.ops, self._drafter = ops, drafter
            #: The seed that unseeded requests' seeds come from.
            self.seed = secrets.randbits(64) if seed is None else values.seed("seed", seed)
            with torch.inference_mode(False):  # Inference tensors could not be changed outside that mode.
                self._tables = SlotTables(ops, config)
            self._step = Step(ops, config, self._tables) if shard is None else ShardedStep(shard, config, self._tables)
            if isinstance(self._step, ShardedStep):
                self.seed = self._step.shared_seed(self.seed, given=seed is not None)
        self._requests: dict[int, Request] = {}
        self._free = list(range(config.max_requests))  # A heap: every rank gives a request the same slot.
        self._seeds_given = 0
        self._in_flight = InFlight(ops.device)
        self._on_preempt: Callable[[Request], None] | None = None

    @property
    def state(self) -> SlotState:
        """The per-slot tensors, to read: a draft model draws with these temperatures and seeds."""
        return self._tables.state

    @property
    def num_free_slots(self) -> int:
        return len(self._free)

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile all that this sampler can launch on logits of this dtype, so that no request waits for it.

        It changes no state. The backends that `select` verifies are verified in this dtype too.
        """
        self._step.warm_up(dtype)
        if self._drafter is not None:
            self._drafter._warm_up(self._config.vocab_size)

    def add(self, prompt_ids: Sequence[int], params: SamplingParams = _DEFAULT_PARAMS) -> int:
        """Give a request the lowest free slot, and return it. A refused request changes nothing."""
        prompt = values.prompt_ids("prompt_ids", prompt_ids, self._config.max_len)
        self._config.check_request(prompt, params)
        seed = _derived_seed(self.seed, self._seeds_given) if params.seed is None else params.seed
        request = Request(prompt, params, seed, self._in_flight)
        slot = self._seat(request, self._tables.record(request))
        self._seeds_given += params.seed is None
        return slot

    def remove(self, slot: int) -> None:
        """Free a slot, whether or not its request has finished. Until it is given out again it counts as padding."""
        request = self.request(slot)
        if self._drafter is not None:
            output = self._tables.named(("history", "prompt_lengths", "lengths"))
            self._drafter.remember(self._tables.slot_tensor(slot), **output)
        self._unseat(request)

    def request(self, slot: int) -> Request:
        """The request that holds a slot."""
        if (request := self._requests.get(values.slot_number(slot))) is None:
            raise ValueError(f"slot {slot} holds no request")
        return request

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
    ) -> StepOutput:
        """Draw, verify drafts, cut at stops and limits, and record the tokens. The logits are left untouched.

        `slots` has an entry for each row of logits: -1 for padding and for an unfinished prefill chunk. A request may
        appear only once, with one row or with the consecutive rows that `row_starts` gives it. A list is uploaded
        without a wait, but a captured step needs a tensor. `mask`, `mask_rows`, `drafts` and `row_starts` are as in
        `ops.sample`, and `draft_logits` as in `ops.rejection_sample`.

        `routing` is [N, ...], by row. `pooled` is [B, ...], by request, and is read for pooling requests only. A model
        that only pools passes None for `logits`.
        """
        optional = mask, mask_rows, drafts, row_starts, draft_logits, routing, pooled
        if not torch.compiler.is_compiling() and self._step.repeats:
            if type(slots) is not Tensor:
                slots = self._on_device(slots, distinct=row_starts is None)
            if (output := self._step.repeat((logits, slots, *optional))) is not None:
                return output

        with self._step.guard():
            slots = self._on_device(slots, distinct=row_starts is None)
            if logits is None:
                if pooled is None or any(
                    x is not None for x in (mask, mask_rows, drafts, row_starts, draft_logits, routing)
                ):
                    raise ValueError("logits is None, so the step takes pooled and nothing else")
                checks.check_tensor("slots", slots, _SLOTS, {}, self.ops.device)
                self._check_rows("pooled", pooled, len(slots), "slot")
                return self._step.pool(slots, pooled)

            sizes = {"V": (self._step.width, "the Sampler"), "N": (slots.numel(), "slots")}
            checks.check_tensor("logits", logits, _LOGITS, sizes, self.ops.device)
            self._check_drafts(drafts)
            if draft_logits is not None and drafts is None:
                raise ValueError("draft_logits also needs drafts")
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
        self, slots: Tensor | Sequence[int], *, drafts: Tensor | None = None, row_starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The model's input ids, their positions and their slots, each int64 [N], for the `step` with these arguments.

        A request's first row is its last token, even if that has not reached the host, and its drafts follow. A row
        that the model need not run, such as a finished request's or one past the drafts, has id 0 and slot -1.
        """
        self._check_drafts(drafts)
        input_ids, positions, live = self.ops.gather_inputs(
            self._on_device(slots), drafts=drafts, row_starts=row_starts, **self._step.input_tables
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

    def preempt(self, slot: int) -> Request:
        """Free a slot but keep its request, to `resume` later. Steps in flight still reach it."""
        request = self.request(slot)
        request._parked = self._tables.read(slot)
        self._unseat(request)
        if self._on_preempt is not None:
            self._on_preempt(request)
        return request

    def resume(self, request: Request) -> int:
        """Give a preempted request a slot again, and return it. It goes on as if nothing had happened."""
        slot = self._seat(request, self._parked(request))
        request._parked = None
        return slot

    def export_request(self, request: int | Request) -> dict[str, Any]:
        """A slot's request, or a preempted one, as versioned plain data for `import_request`. It stays where it is.

        This waits for the device, and for the steps that were put in the `OutputQueue`.
        """
        if not isinstance(request, Request):
            request = self.request(request)
        seated = request.slot is not None and self._requests.get(request.slot) is request
        record = self._tables.read(request.slot or 0) if seated else self._parked(request)
        self._in_flight.settle()
        return export.encode(request, self._tables.progress(record), self._config)

    def import_request(self, data: Mapping[str, Any]) -> int:
        """Take over an exported request, and return its slot. Refused data changes nothing."""
        request, stage_state = export.decode(data, self._config, self._in_flight)
        return self._seat(request, self._tables.record(request, stage_state))

    def _seat(self, request: Request, record: Tensor) -> int:
        if not self._free:
            raise ValueError(f"there is no free slot: all max_requests = {self._config.max_requests} are in use")
        use = self._step.features.use_of(request)
        self._tables.write(self._free[0], record)
        request.slot = slot = heapq.heappop(self._free)
        self._requests[slot] = request
        self._step.features.add(request, use)
        return slot

    def _unseat(self, request: Request) -> None:
        assert request.slot is not None
        self._tables.free(request.slot)
        heapq.heappush(self._free, request.slot)
        del self._requests[request.slot]
        self._step.features.remove(request)
        request.slot = None

    def _parked(self, request: Request) -> Tensor:
        if not isinstance(request, Request):
            raise TypeError(f"request must be what preempt returned, not {type(request).__name__}")
        if request._in_flight is not self._in_flight:
            raise ValueError(f"{request} belongs to another Sampler: move it with export_request and import_request")
        if request._parked is None:
            raise ValueError(f"{request} is not preempted")
        return request._parked

    def _on_device(self, slots: Tensor | Sequence[int], distinct: bool = False) -> Tensor:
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
            self._check_distinct(numbers)
        if not numbers or torch.compiler.is_compiling():
            return upload(torch.tensor(numbers, dtype=torch.int64, device="cpu"), self.ops.device)
        on_host = torch.frombuffer(array("q", numbers), dtype=torch.int64)  # Several times quicker than `torch.tensor`.
        return on_host if self.ops.device.type == "cpu" else upload(on_host, self.ops.device)

    def _check_distinct(self, numbers: Sequence[int]) -> None:
        if len(held := list(filter(self._requests.__contains__, numbers))) > len(set(held)):
            twice = collections.Counter(held).most_common(1)[0][0]
            raise ValueError(f"slots holds {twice} more than once: without drafts, only a request's last row names it")

    def _check_drafts(self, drafts: Tensor | None) -> None:
        if drafts is None:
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


def _described(value: object) -> str:
    return f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _derived_seed(seed: int, count: int) -> int:
    """Hashed, so that samplers with neighbouring seeds share no request seeds."""
    message = (seed % 2**64).to_bytes(8, "little") + count.to_bytes(8, "little")
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
