"""One decode step, as calls of ops. Nothing here loops over requests or reads a value from the device."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..ops import OPS
from ..ops.state import SlotState
from ..registry.devices import may_be_recorded
from ..registry.kinds import REMEMBERED, kind_of
from ..registry.limits import promise
from ..registry.selection import Ops
from ..registry.warming import aligned, compiles_for_alignment, is_aligned, warm_up
from ..stages import fused
from ..stages.base import Implementations, Stages
from ..stages.call import SampleCall
from ..stages.choosing import user_entries
from ..stages.pipeline import before_fusion, float32_copy, ops_of, remaining, turned_on
from ..stages.table import STAGES_BY_NAME
from ..stages.user_entry import UserEntry
from ..stages.user_run import Advance, UserRun, Write
from .calls import Calls, checked_calls
from .config import Config
from .features import Features
from .output import StepOutput
from .params import LOGPROBS_MODES
from .step_log import StepLog
from .tables import SlotTables

#: The arguments of `Sampler.step`, in order.
Given = tuple[Any, ...]
#: Entries of the table `logprobs_modes`.
RAW, TEMPERED = map(LOGPROBS_MODES.index, ("raw", "tempered"))


class Step:
    """Runs steps on one sampler's tables. `end_step` comes last, so a call that any op refuses changes nothing."""

    def __init__(self, ops: Ops, config: Config, tables: SlotTables) -> None:
        self._ops, self._config, self._tables = ops, config, tables
        #: The columns of the logits.
        self.width = config.vocab_size
        self.topk_logprobs = ops.topk_logprobs
        self._bounded_tables = ops._chooser.bounded_tables
        self.features = Features(tables.state, config, self._bounded_tables)
        self._user_stages = user_entries(config.stages)
        self._checked = checked_calls(ops)
        self._device_type = ops.device.type
        self._known: dict[Hashable, Calls] = {}
        self._warm_dtypes: set[torch.dtype] = set()
        self._aligns = False
        self.log = StepLog(ops.device)

        def arguments(names: list[str]) -> tuple[Any, ...]:
            return tuple(config.vocab_size if name == "vocab_size" else tables.get(name) for name in names)

        self.input_tables: dict[str, Any] = tables.named(OPS["gather_inputs"].kinds) | {"vocab_size": config.vocab_size}
        self._progress = arguments(["history", "lengths", "max_lengths", "finish", "vocab_size"])
        self._thinking = arguments(["thinking_budgets", "thinking_opened", "think_start", "think_end", "think_close"])
        sequences = arguments(["stop_sequences", "num_stop_entries", "prompt_lengths", "min_lengths"])
        self._endings = (
            *arguments(["stop_ids", "num_stop_ids"]),
            *(sequences if "stop_sequences" in tables else (None,) * len(sequences)),
            *arguments(["seen", "counts", "thinking_opened", "think_start", "think_end"]),
        )
        self._think_close, self._stops_inside = arguments(["think_close", "stops_while_thinking"])
        self._reports_scores = config.max_logprobs is not None or config.entropy
        self._reports_processed = self._reports_scores and config.logprobs_mode != "raw"
        self._copies = config.sampling_mask or self._reports_processed
        self._look_at_backends()

    def _look_at_backends(self) -> None:
        """Only the project's own backends get other calls than the documented ones. Verification may change them."""
        own = self._ops._chooser.is_preparable
        is_plain = not self._copies and not self._bounded_tables
        self._is_own = is_plain and all(map(own, ("begin_step", "sample", "accept_drafts", "end_step")))
        self._fuses = self._ops._chooser.choices["sample"].chain[0].fuses
        self._is_fused = self._is_own and self._reports_scores and all(map(own, ("sample_and_score", *fused.PARTS)))
        if not self._is_own:
            self._known.clear()

    def warm_up(self, dtype: torch.dtype) -> None:
        config, names = self._config, ["gather_inputs", "begin_step", "end_step"]
        scores = ["topk_logprobs"] * (config.max_logprobs is not None)
        scores += ["token_logprobs"] * bool(config.max_logprob_token_ids) + ["entropy"] * config.entropy
        splits = any(stage.name not in self._fuses for stage in config.stages)
        on_copies = ["sample"] * splits
        if self._copies or config.max_drafts or splits:
            on_copies += [*ops_of(config.stages), *["rejection_sample"] * bool(config.max_drafts)]
            on_copies += ["sampling_mask"] * config.sampling_mask
            on_copies += ["apply_temperature", *scores] * self._reports_processed
        names += ["bincount"] * config.penalties + ["accept_drafts", "accept_tree"] * bool(config.max_drafts)
        if not self._copies:
            names.append("sample_and_score" if self._is_fused else "sample")
        if not self._is_fused or config.max_drafts or splits:
            names += scores
        elif config.max_logprobs is not None:
            names.append("topk_logprobs")  # For `prompt_logprobs`.
        # Rows at odd addresses are rare and would double the compiling, so they are copied instead.
        aligns = self._is_own and compiles_for_alignment(self._ops._chooser, config.vocab_size)
        draws = ("sample", "sample_and_score") if aligns else ()
        k, rare = config.max_logprobs or 0, bool(config.max_drafts)
        warm_up(self._ops._chooser, config.vocab_size, dtype, names, on_copies, draws, k, rare)
        self._aligns = aligns
        self._warm_dtypes.add(dtype)
        was_fused = self._is_fused
        self._look_at_backends()
        if self._is_fused != was_fused:  # It failed verification, so its parts will serve.
            self.warm_up(dtype)

    @property
    def repeats(self) -> bool:
        return bool(self._known)

    def repeat(self, given: Given) -> StepOutput | None:
        """The step, if one of its kind has passed the checks before and nothing records this one."""
        if may_be_recorded(self._device_type):
            return None
        state = self.features.state
        calls = self._known.get((state, kind_of(given)))
        if calls is None or (self._aligns and not is_aligned(given[0])):
            return None
        return self._run(calls, state, False, *given)

    def run(self, given: Given) -> StepOutput:
        """A step whose arguments the sampler has checked."""
        if torch.compiler.is_compiling():
            return self._run(self._checked, self._tables.state, True, *given)
        logits, draft_logits = given[0], given[6]
        if self._aligns and type(logits) is Tensor:
            given = aligned(logits), *given[1:]
        # Without `warm_up`, the first step compiles what a capture will need.
        recorded = may_be_recorded(self._device_type)
        skips = logits.dtype in self._warm_dtypes and not recorded
        repeats = skips and self._is_own and draft_logits is None
        state = self.features.state if repeats else self.features.with_every_field if skips else self._tables.state
        with promise(self.features.bounds()) if self._bounded_tables and not recorded else nullcontext():
            output = self._run(self._checked, state, recorded, *given)
        self._warm_dtypes.add(logits.dtype)
        self._look_at_backends()
        if repeats and self._is_own and (kind := kind_of(given)) is not None:
            if len(self._known) >= REMEMBERED:
                self._known.clear()
            self._known[state, kind] = Calls(self._ops)
        return output

    def _run(
        self,
        calls: Implementations,
        state: SlotState,
        recorded: bool,
        logits: Tensor,
        slots: Tensor,
        mask: Tensor | None,
        mask_rows: Tensor | None,
        drafts: Tensor | None,
        row_starts: Tensor | None,
        draft_logits: Tensor | None,
        routing: Tensor | None,
        pooled: Tensor | None,
        parents: Tensor | None,
        draft_columns: Tensor | None,
    ) -> StepOutput:
        progress = self._progress
        live, positions, forced = calls["begin_step"](slots, *progress, drafts, row_starts, *self._thinking, parents)
        forced = forced if self._config.think_start else None
        draw = logits, live, positions, state, mask, mask_rows, drafts, row_starts, forced, parents
        runs, side, writes = self._decide(calls, draw, draft_logits, draft_columns)
        stops_inside = self._stops_inside
        if not self._is_own and stops_inside is not None and not self._may_use("stops_while_thinking"):
            stops_inside = None  # A backend that was written before it keeps its calls.
        self.log.before_writes(live, positions, writes, recorded)
        tokens, num_tokens, finish = calls["end_step"](
            slots, runs, *progress, row_starts, *self._endings, pooled is not None, self._think_close, stops_inside
        )
        for table, written, values in writes:
            table[written] = values
        return self.log.output(
            tokens,
            num_tokens,
            finish,
            row_starts,
            slots,
            live,
            positions,
            recorded,
            routing=routing,
            pooled=pooled,
            **side,
        )

    def _may_use(self, setting: str) -> bool:
        """Whether a request of this step, or of a replay of it, may have the setting."""
        return torch.compiler.is_compiling() or may_be_recorded(self._device_type) or self.features.is_used(setting)

    def _needs_uncut(self) -> bool:
        return self._reports_processed and self._may_use("tempered")

    def guard(self) -> AbstractContextManager[None]:
        """Entered around a step and its checks."""
        return nullcontext()

    def agree(self, **facts: object) -> None:
        """Inside `guard`, once a call has passed its checks: every rank must be making the same one."""

    def _decide(
        self, calls: Implementations, draw: tuple[Any, ...], draft_logits: Tensor | None, draft_columns: Tensor | None
    ) -> tuple[Tensor, dict[str, Any], Sequence[Write]]:
        """Each request's run of tokens before any stop, the side outputs, and the users' state. It changes nothing.

        `draw` holds the arguments of `sample`.
        """
        logits, live, positions, state, _, _, drafts, row_starts, _, parents = draw
        side: dict[str, Any] = {}
        copy = uncut = runs = sampled = None
        advances: tuple[Advance, ...] = ()
        if draft_logits is not None or self._copies:
            stages, copy = turned_on(self._config.stages, call := SampleCall(*draw)), float32_copy(logits)
            advances = self._apply(tuple(stage for stage in stages if stage.phase != "cut"), copy, call)
            uncut = copy.clone() if self._needs_uncut() else None
            advances += self._apply(tuple(stage for stage in stages if stage.phase == "cut"), copy, call)
            on_copy = copy, live, state.temperature, state.seeds, positions
            if draft_logits is None:
                sampled = self._ops.gumbel_sample(*on_copy)
            else:
                assert drafts is not None and row_starts is not None
                runs, _ = self._ops.rejection_sample(*on_copy, drafts, row_starts, draft_logits, False, draft_columns)
                sampled = None if self._config.max_logprobs is None else _by_row(runs, row_starts, len(logits))
        elif self._user_stages and turned_on(self._user_stages, call := SampleCall(*draw)):
            first = before_fusion(self._config.stages, call, [name for name in self._fuses if name in STAGES_BY_NAME])
            advances = self._apply(first, staged := float32_copy(logits), call)
            sampled = calls["sample"](*remaining(call, first, staged)).tokens
        elif self._is_fused:
            sampled, side = self._sample_and_score(calls, draw)
        else:
            sampled = calls["sample"](*draw).tokens
        tree_rows = None
        if parents is not None:
            runs, _, tree_rows = calls["accept_tree"](sampled, drafts, row_starts, parents)
        elif runs is None:
            assert sampled is not None
            runs = sampled.unsqueeze(1) if drafts is None else calls["accept_drafts"](sampled, drafts, row_starts)[0]

        if self._config.sampling_mask:
            assert copy is not None
            side["sampling_mask"] = self._ops.sampling_mask(copy, live, state.temperature)
        if self._reports_scores and (copy is not None or not side):
            side |= self._scores(logits, uncut, copy, live, sampled)
        if tree_rows is not None:
            side["tree_rows"] = tree_rows
        return runs, side, [write for advance in advances for write in advance(runs)] if advances else ()

    def _apply(self, stages: Stages, logits: Tensor, call: SampleCall) -> tuple[Advance, ...]:
        """Run stages on a float32 copy of the logits. Returns what moves the users' state on after the draw."""
        advances = []
        for stage in stages:
            if not isinstance(stage, UserEntry):
                stage.apply(self._checked, logits, call)
            elif (advance := UserRun(stage, self._tables.by_name, call).apply(logits)) is not None:
                advances.append(advance)
        return tuple(advances)

    def _sample_and_score(self, calls: Implementations, draw: tuple[Any, ...]) -> tuple[Tensor, dict[str, Any]]:
        config, live = self._config, draw[1]
        named_ids = self._tables["named_ids"][live] if config.max_logprob_token_ids else None
        scored = calls["sample_and_score"](*draw, named_ids, config.max_logprobs or 0, config.entropy)
        sampled, ids, logprobs, ranks, named, entropy = scored
        side = {"named_logprobs": None if named_ids is None else named, "entropy": entropy if config.entropy else None}
        if config.max_logprobs is not None:
            side |= {"logprob_ids": ids, "logprobs": logprobs, "ranks": ranks}
        return sampled, side

    def pool(self, slots: Tensor, pooled: Tensor) -> StepOutput:
        """A step of a model that makes no logits."""
        self.agree(call="step without logits", rows=len(pooled))
        runs = torch.full((len(pooled), 1), -1, device=self._ops.device)
        recorded = torch.compiler.is_compiling() or may_be_recorded(self._device_type)
        self.log.before_writes(None, None, (), recorded)
        tokens, num_tokens, finish = self._checked["end_step"](slots, runs, *self._progress, None, *self._endings, True)
        return self.log.output(tokens, num_tokens, finish, None, slots, None, None, recorded, pooled=pooled)

    def _scores(
        self, logits: Tensor, uncut: Tensor | None, copy: Tensor | None, live: Tensor, sampled: Tensor | None
    ) -> dict[str, Any]:
        """Log-probabilities and entropy. Padding rows index the last slot, which harms nothing."""
        ops, config, tables = self._ops, self._config, self._tables
        if copy is not None and self._reports_processed:
            modes = tables["logprobs_modes"][live, None]
            copy = copy if uncut is None else torch.where(modes == TEMPERED, uncut, copy)
            ops.apply_temperature(copy, live, tables["temperature"])
            logits = torch.where(modes == RAW, logits, copy)
        side = {}
        if config.max_logprobs is not None:
            assert sampled is not None
            best = ops.topk_logprobs(logits, sampled, config.max_logprobs)
            side["logprob_ids"], side["logprobs"], side["ranks"] = best
        if config.max_logprob_token_ids:
            side["named_logprobs"] = ops.token_logprobs(logits, tables["named_ids"][live])
        if config.entropy:
            side["entropy"] = ops.entropy(logits)
        if sampled is not None:
            for name in side.keys() - {"logprob_ids", "ranks"}:
                side[name] = side[name].masked_fill(sampled < 0 if name == "entropy" else sampled[:, None] < 0, 0)
        return side


def _by_row(runs: Tensor, row_starts: Any, num_rows: int) -> Tensor:
    """The token that each row of logits gave, or -1."""
    rows = row_starts[:-1, None].long().clamp(0, num_rows) + torch.arange(runs.shape[1], device=runs.device)
    rows = rows.masked_fill(runs < 0, num_rows)
    return runs.new_full((num_rows + 1,), -1).scatter_(0, rows.flatten(), runs.flatten())[:-1]
