"""The `Sampler`: request slots, and the decode step over them."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from .. import values
from ..ops import tensors as t
from ..ops.state import SlotState
from ..registry.api import Ops
from ..registry.devices import may_be_recorded
from ..stages.user import Stage
from ..stages.watermark import Watermark
from .config import Config, declared_stages
from .features import Features
from .lifecycle import Lifecycle
from .output import StepOutput
from .output_layer import OutputLayer
from .params import LogprobsMode
from .prompt_logprobs import chunked_logprobs
from .sharded.requests import ShardedFeatures
from .sharded.shard import VocabShard
from .sharded.step import ShardedStepRunner
from .step import StepRunner
from .step_inputs import StepInputs, check_drafts, check_slots, described, read_on_host, slot_list, upload_slots
from .step_log import StepLog
from .suffix_drafter import SuffixDrafter
from .tables import SlotTables


class Sampler(Lifecycle):
    """Keeps each request's settings and tokens on the device, and runs the whole decode step there.

    The constructor fixes every shape and limit, and `add` refuses a request that exceeds one. A limit of 0 on a list or
    on drafts turns that feature off. Use a sampler from one thread and one stream.

    Args:
        ops: the result of `select`. With a `VocabShard` in its place, each step takes this rank's slice of the logits.
        vocab_size: the number of tokens in the vocabulary.
        max_requests: the number of slots.
        max_len: the most tokens that a request's prompt and output may hold together.
        soft_cap: the model's cap on its logits, such as Gemma's `final_logit_softcapping`. Each logit x then counts as
            `soft_cap * tanh(x / soft_cap)` everywhere, raw log-probabilities included. Pass logits that the model has
            not capped. `draft_logits` are not capped. It may be from 0.001 to 10,000, and None or 0 is off.
        max_drafts: the most drafts that a request may have in one step.
        verification: how a step with `draft_logits` judges the drafts. "block" judges each request's drafts together,
            and accepts more of them than "token" does, for the same distribution of outputs.
        watermark: marks the text of every request that is not greedy and does not opt out.
        drafter: makes the drafts that `draft` returns. `remove` adds each request's output to the drafter's store. If
            the drafter's `max_drafts` is larger than the sampler's, the sampler uses the larger value.
        seed: the source of seeds for requests that have none. It is random by default.
        max_logprobs: how many of the best tokens every step reports. None turns log-probabilities off.
        max_logprob_token_ids: the most ids in a request's `logprob_token_ids`.
        logprobs_mode: "raw" reports the model's own distribution, "tempered" the one before any cut, and "processed"
            the one that the token was drawn from. A request may ask for the sampler's mode, or for one that is listed
            before it.
        entropy: report the entropy of each token's distribution.
        sampling_mask: report, for each token, which tokens the draw could have given. With True, a request keeps them
            as a bitmask. With "ids" it keeps them in `sampling_ids`, which usually takes far less memory.
        routing: collect each token's mixture-of-experts routing. You must then pass `routing` to every step.
        think_start: the token sequence that opens a thinking block.
        think_end: the token sequence that closes a thinking block. It is forced when the budget runs out.
        think_close: other sequences that close a thinking block, such as a tool call's start. They are never forced.
        penalties: False refuses the penalties, and saves their table of `max_requests * vocab_size` counts.
        cuts: False refuses top-k, top-p and min-p, which keeps them out of a captured step.
        stops: False is for an engine that matches stops itself. No stop token or stop sequence then ends a request,
            but `min_tokens` still bans the stop tokens.
        max_logit_bias: the most ids in a request's `logit_bias`.
        max_allowed_token_ids: the most ids in a request's `allowed_token_ids`.
        max_stop_token_ids: the most stop tokens that a request may have.
        max_stop_sequence_tokens: the most tokens in all of a request's stop sequences together.
        max_bad_word_tokens: the most tokens in all of a request's bad words and banned sequences together.
        stages: your own `Stage` instances, and names of built-in rules, such as "dry". `warm_up` compiles the named
            rules, and a captured step includes them. Until a step is captured, requests may use every built-in rule.

    Example:
        >>> sampler = Sampler(select("cpu"), vocab_size=4, max_requests=1, max_len=8)
        >>> slot = sampler.add([1, 2], SamplingParams(temperature=0))
        >>> sampler.step(torch.tensor([[0.0, 0.0, 0.0, 9.0]]), [slot]).tokens
        tensor([[3]])
    """

    def __init__(
        self,
        ops: Ops | VocabShard,
        vocab_size: int,
        max_requests: int,
        max_len: int,
        *,
        soft_cap: float | None = None,
        max_drafts: int = 0,
        verification: Literal["token", "block"] = "token",
        watermark: Watermark | None = None,
        drafter: SuffixDrafter | None = None,
        seed: int | None = None,
        max_logprobs: int | None = None,
        max_logprob_token_ids: int = 0,
        logprobs_mode: LogprobsMode = "raw",
        entropy: bool = False,
        sampling_mask: bool | Literal["ids"] = False,
        routing: bool = False,
        think_start: Sequence[int] = (),
        think_end: Sequence[int] = (),
        think_close: Sequence[Sequence[int]] = (),
        penalties: bool = True,
        cuts: bool = True,
        stops: bool = True,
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
                soft_cap=soft_cap,
                max_drafts=max_drafts,
                verification=verification,
                watermark=watermark,
                max_logprobs=max_logprobs,
                max_logprob_token_ids=max_logprob_token_ids,
                logprobs_mode=logprobs_mode,
                entropy=entropy,
                sampling_mask=sampling_mask,
                routing=routing,
                think_start=think_start,
                think_end=think_end,
                think_close=think_close,
                penalties=penalties,
                cuts=cuts,
                stops=stops,
                max_logit_bias=max_logit_bias,
                max_allowed_token_ids=max_allowed_token_ids,
                max_stop_token_ids=max_stop_token_ids,
                max_stop_sequence_tokens=max_stop_sequence_tokens,
                max_bad_word_tokens=max_bad_word_tokens,
                declared=declared_stages(stages),
            )
            ops.planner.selection.require(*(stage.op.name for stage in config.declared if stage.op is not None))
            if config.soft_cap:
                ops.planner.selection.require("apply_soft_cap")
            if drafter is not None:
                if not isinstance(drafter, SuffixDrafter):
                    raise TypeError(f"drafter must be a SuffixDrafter, not {type(drafter).__name__}")
                if drafter.ops.device != ops.device:
                    raise ValueError(f"drafter is on {drafter.ops.device}, but must be on {ops.device}")
                config.max_drafts = max(config.max_drafts, drafter.max_drafts)
            own_seed = secrets.randbits(64) if seed is None else values.seed("seed", seed)
            with torch.inference_mode(False):  # Inference tensors could not be changed outside that mode.
                tables = SlotTables(ops, config)
            log = StepLog(ops.device)
            if shard is None:
                features = Features(ops.planner.selection, config, tables)
                self._runner = StepRunner(ops, config, tables, features, log)
            else:
                features = ShardedFeatures(ops.planner.selection, config, tables)
                self._runner = sharded = ShardedStepRunner(shard, config, tables, features, log)
                own_seed = sharded.shared_seed(own_seed, given=seed is not None)
        group = None if shard is None else shard._link.group
        super().__init__(ops, config, tables, features, drafter, own_seed, log, group)

    @property
    def state(self) -> SlotState:
        """The slot tables. Only read them. A draft model, for example, draws with these temperatures and seeds.

        With `verification="block"`, `seeds` is only for the draft model, and changes whenever a request grows.

        A built-in rule's tables are allocated when a request first uses it, so a `state` from before that lacks them.
        """
        return self._tables.state

    def warm_up(self, dtype: torch.dtype, head: OutputLayer | None = None) -> None:
        """Compile and verify every kernel that this sampler can launch, so that no step waits for a compiler.

        It covers a built-in rule only if you named the rule in `stages`, or if a request is using it. It changes no
        state. Call it before serving, and before a capture.

        Args:
            dtype: the dtype of the model's logits, or of its hidden states if there is a `head`.
            head: the layer that the steps will get. If some steps get logits instead, warm up for those too.
        """
        # These are the ops of `next_inputs`, `add` and `prompt_logprobs`. Those of a step come from its plans.
        config, other_ops = self._config, ["gather_inputs"]
        other_ops += ["bincount"] * config.penalties + ["topk_logprobs"] * (config.max_logprobs is not None)
        other_ops += ["apply_soft_cap"] * bool(config.soft_cap and config.max_logprobs is not None)
        self._runner.warm_up(dtype, other_ops, head)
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
        head: OutputLayer | None = None,
    ) -> StepOutput:
        """Draw each row's token, verify the drafts, apply stops and limits, and record the new tokens.

        The logits are left untouched. A step that raises has changed nothing. That includes Ctrl-C, unless the step is
        captured or compiled, or the device's torch module cannot tell whether a graph capture is running.

        Args:
            logits: [N, V], or the [N, D] hidden states if there is a `head`. Pass None if the model has no logits, and
                only serves pooling requests.
            slots: each row's slot. Pass -1 for padding and for an unfinished prefill chunk. A request may be in a step
                only once: with one row, or with the consecutive rows that `row_starts` gives it. A list is uploaded
                without a wait, but a captured step needs a tensor.
            mask: [M, W], a grammar's bitmask.
            mask_rows: [M], the row that each mask is for. Without it there is a mask for every row.
            drafts: [B, S], each request's draft tokens, padded with -1.
            row_starts: [B+1]. Request b owns the rows from `row_starts[b]` up to `row_starts[b + 1]`.
            parents: [B, S], which makes the drafts a tree.
            draft_logits: [R, S, V'], the draft model's logits by slot, as in `ops.rejection_sample`.
            draft_columns: [V], the `columns` of the draft model's `DraftVocabulary`.
            routing: [N, ...], each row's experts, if the sampler was built with `routing=True`.
            pooled: [B, ...], each request's pooled output. It is read for pooling requests only.
            head: the model's output layer. The step then computes only the logits that its requests need.
        """
        inputs = StepInputs(
            logits,
            slots,
            mask,
            mask_rows,
            drafts,
            row_starts,
            parents,
            draft_logits,
            draft_columns,
            routing,
            pooled,
            head,
        )
        if torch.compiler.is_compiling():
            return self._runner.run(inputs)
        steps = self._log.steps
        try:
            return self._runner.run(inputs)
        except BaseException:
            self._log.undo_since(steps, self._tables.rewind)
            raise

    def explain(self) -> str:
        """Describe the last step's plan, for people: each call, its backend, and the stages that are fused into it."""
        plan = self._runner.last_plan
        return "No step has run yet." if plan is None else plan.explain()

    def draft(self, slots: Tensor | Sequence[int]) -> Tensor:
        """Ask the drafter for the next step's drafts. Returns int64 [B, S], padded with -1.

        Args:
            slots: one slot for each request.
        """
        if self._drafter is None:
            raise ValueError("draft needs a Sampler built with drafter=")
        tables = self._tables.named(("history", "lengths", "max_lengths", "finish", "stop_ids", "num_stop_ids"))
        return self._drafter.propose(self._on_device(slots), **tables)

    def draft_marks(
        self, slots: Tensor | Sequence[int], drafts: Tensor | None = None, *, token_only: bool = False
    ) -> Tensor:
        """Return the `marks` with which a draft model draws each request's next draft. They hold a key.

        Args:
            slots: one slot for each request.
            drafts: [B, n], the drafts that the draft model has already drawn for this step.
            token_only: pass True if the step will get no `draft_logits`. Under vLLM's scheme with two keys, each mark
                then has the key that the step will use. Otherwise it has the first key, which is the draft model's.
        """
        if (watermark := self._config.watermark) is None:
            raise ValueError("draft_marks needs a Sampler built with watermark=")
        check_drafts(drafts, None, self._config)
        slots = self._on_device(slots)
        if slots.dim() != 1:
            raise ValueError(f"slots must be a vector with a slot for each request, not {described(slots)}")
        takes_draft_key = watermark.has_draft_key and not values.flag("token_only", token_only)
        given: dict[str, Any] = self._tables.mark_rows | ({"first_key_share": 1.0} if takes_draft_key else {})
        if drafts is None:
            return self.ops.mark_rows(slots, **given)
        if drafts.shape[0] != slots.shape[0]:
            raise ValueError(f"drafts must have a row for each of the {slots.shape[0]} slots, not {drafts.shape[0]}")
        # The row that is wanted follows all of a request's drafts. The rows before it are padding.
        width = drafts.shape[-1] + 1
        rows = torch.nn.functional.pad(slots[:, None], (width - 1, 0), value=-1).flatten()
        row_starts = torch.arange(0, rows.shape[0] + 1, width, device=slots.device)
        return self.ops.mark_rows(rows, drafts=drafts, row_starts=row_starts, **given)[width - 1 :: width]

    def next_inputs(
        self,
        slots: Tensor | Sequence[int],
        *,
        drafts: Tensor | None = None,
        row_starts: Tensor | None = None,
        parents: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gather the model's input for the `step` that will get the same arguments.

        Returns the input ids, their positions and their slots, each int64 [N]. A request's first row has its last
        token, even if that has not reached the host yet, and its drafts follow. In a tree, a draft's position is the
        root's plus its depth. A row that the model need not run, such as a finished request's, has id 0 and slot -1.

        A request whose prompt is empty or ends in a placeholder has no token to feed to the model. This call ends such
        a request with `ERROR`, so draw its first token from the prefill's logits before you name it here.
        """
        check_drafts(drafts, parents, self._config)
        input_ids, positions, live = self.ops.gather_inputs(
            self._on_device(slots), drafts=drafts, row_starts=row_starts, parents=parents, **self._tables.gather_inputs
        )
        if may_be_recorded(self.ops.device.type):
            self._log.has_recorded = True  # So `put` reports for each replay.
        else:
            self._slots.report_failed_inputs()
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
        """Compute the raw log-probabilities of a prompt's tokens. Returns the three results of `ops.topk_logprobs`.

        Row i of the results is for the token at position `start + i + 1`. The prompt's last position predicts no token
        of the prompt, so it gets no row.

        Args:
            slot: the request's slot.
            hidden: the hidden states of the prompt's positions from `start` on, or their logits if there is no `head`.
            head: turns hidden states into logits.
            k: how many of the best tokens to report at each position.
            start: the position of the first row of `hidden`, for a chunked prefill.
            chunk_rows: the most rows that `head` is given at a time.
        """
        with self._runner.guard():
            request = self.request(slot)
            start = values.integer("start", start, 0, length := len(request.prompt_ids))
            k = values.integer("k", k, 0, self._config.vocab_size)
            chunk_rows = values.integer("chunk_rows", chunk_rows, 1, t.MAX_ROWS)
            if not isinstance(hidden, Tensor) or hidden.dim() == 0:
                raise TypeError(f"hidden must be a tensor with a row for each position, not {described(hidden)}")
            if start + (rows := len(hidden)) > length:
                raise ValueError(f"hidden has {rows} rows from start = {start}, but the prompt has {length} tokens")
            tokens = self._tables["history"][request.slot, start + 1 : min(start + 1 + rows, length)]
            facts = {"slot": request.slot, "start": start, "rows": len(tokens), "k": k, "chunk_rows": chunk_rows}
            self._runner.agree(call="prompt_logprobs", **facts)
        return chunked_logprobs(self._runner, hidden, head, tokens, k, chunk_rows)

    def _on_device(self, slots: Tensor | Sequence[int]) -> Tensor:
        if isinstance(slots, Tensor):
            if not may_be_recorded(self.ops.device.type):
                check_slots(read_on_host(slots) or [], self._config.max_requests)
            return slots
        check_slots(listed := slot_list(slots, self.ops.device), self._config.max_requests)
        return upload_slots(listed, self.ops.device)
