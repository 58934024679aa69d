"""Sampling in transformers: `model.generate(..., logits_processor=[PortableSampling(seed=7)])`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ... import values
from ...ops.rows import BANNED
from ...ops.state import SlotState
from ...registry.selection import Ops
from ...stages.call import SampleCall
from ...stages.pipeline import applied, turned_on
from ...stages.table import STAGES
from ..devices import ops_for
from . import frames

__all__ = ["PortableSampling"]

# In the order in which `generate` appends them, each with the attribute that holds its setting.
_FILTERS = {
    "temperature": (transformers.TemperatureLogitsWarper, "temperature"),
    "top_k": (transformers.TopKLogitsWarper, "top_k"),
    "top_p": (transformers.TopPLogitsWarper, "top_p"),
    "min_p": (transformers.MinPLogitsWarper, "min_p"),
    "typical_p": (transformers.TypicalLogitsWarper, "mass"),
}


class PortableSampling(transformers.LogitsProcessor):  # type: ignore[misc]
    """Makes `generate` draw through the ops, with the settings of its `GenerationConfig`. It can be reused and shared.

    Args:
        seed: one for all prompts, or one for each. Copy j of a prompt under `num_return_sequences` gets `seed + j`,
            unless there is a seed for each copy.
            None, alone or in the list, takes a seed from torch's generator, so `set_seed` makes a run repeatable.
        ops: what `select` returned. By default, the best backend for the device of the scores.
    """

    def __init__(self, seed: int | Sequence[int | None] | Tensor | None = None, *, ops: Ops | None = None) -> None:
        if not isinstance(ops, Ops | None):
            raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
        given = seed.tolist() if isinstance(seed, Tensor) else seed
        self._per_prompt = isinstance(given, list | tuple | range)
        listed: Any = given if self._per_prompt else [given]
        self._seeds = [None if one is None else values.seed("seed", one) for one in listed]
        self._ops = ops

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Runs once per `generate`, and leaves a `_Draw` in its place at the end of that call's own processor list."""
        loop = frames.decoding_loop(self)
        processors, config = loop["logits_processor"], loop["generation_config"]
        place = processors.index(self)
        later = processors[place + 1 :]
        if any(isinstance(processor, PortableSampling) for processor in later):
            raise ValueError("logits_processor holds more than one PortableSampling")
        normalizes = bool(later) and type(later[-1]) is transformers.LogitNormalization
        later, settings = _without_filters(later[:-1] if normalizes else later)
        if not config.do_sample:
            settings["temperature"] = 0.0

        batch = frames.batch_of(loop, len(scores))
        if self._per_prompt and len(self._seeds) == batch.prompts * batch.copies:
            batch = batch._replace(prompts=len(self._seeds), copies=1)
        seeds = self._row_seeds(batch, bool(config.do_sample))
        if config.do_sample:
            self._check_seeds(loop, batch, seeds, input_ids)
        tables = {name: _by_row(name, value, scores) for name, value in ({"temperature": 1.0} | settings).items()}
        stages = {"typical_p": {"typical_p": tables.pop("typical_p")}} if "typical_p" in tables else None
        state = SlotState(seeds=torch.tensor(seeds, device=scores.device), stages=stages, **tables)
        hidden = frames.hidden_tokens(loop, input_ids) + input_ids.new_tensor(batch.offsets)
        draw = _Draw(self._ops or ops_for(scores.device), state, hidden, later)
        if config.output_scores:
            draw.report = _ScoreReport(normalizes)
            loop["stopping_criteria"].insert(0, draw.report)
        processors[place:] = [draw]  # The list is being iterated, and now ends here.
        return draw(input_ids, scores)

    def _row_seeds(self, batch: frames.Batch, draws: bool) -> list[int]:
        if self._per_prompt and len(self._seeds) != batch.prompts:
            raise ValueError(f"seed lists {len(self._seeds)} seeds for {batch.prompts} prompts")
        seeds = self._seeds if self._per_prompt else self._seeds * batch.prompts
        if not draws:
            return [0] * len(batch.numbers)
        chosen = [int(torch.randint(2**62, (), device="cpu")) if seed is None else seed for seed in seeds]
        rows = (divmod(number, batch.copies) for number in batch.numbers)
        return [(chosen[prompt] + copy + 2**63) % 2**64 - 2**63 for prompt, copy in rows]

    def _check_seeds(self, loop: frames.Locals, batch: frames.Batch, seeds: list[int], input_ids: Tensor) -> None:
        if frames.has_codebooks(loop) and len(set(seeds)) < len(seeds):
            raise ValueError(
                f"{type(loop['self']).__name__} draws a row for each codebook, and those must not share a seed: "
                f"give a list of {len(seeds)} different ones, or None"
            )
        if self._per_prompt and batch.copies > 1:
            copy_of: dict[tuple[int, ...], int] = {}
            for number, seed, prompt in zip(batch.numbers, seeds, input_ids.tolist(), strict=True):
                if copy_of.setdefault((seed, *prompt), number % batch.copies) != number % batch.copies:
                    warnings.warn(
                        f"copy j of a prompt uses seed + j, so two rows have the seed {seed} and may be the same: "
                        f"give seeds that are at least num_return_sequences = {batch.copies} apart",
                        stacklevel=2,
                    )
                    break


frames.refuse_paged_cache(PortableSampling)


def _without_filters(processors: list[Any]) -> tuple[list[Any], dict[str, float]]:
    """Take our filters off the end of the list. Those before any other processor stay, to keep their order."""
    left, settings = list(processors), {}
    for name, (kind, attribute) in reversed(_FILTERS.items()):
        if left and type(last := left[-1]) is kind:
            if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", BANNED) != BANNED:
                break
            if "typical_p" in settings and (name == "top_p" or (name == "top_k" and last.top_k == 1)):
                break  # These two treat ties otherwise, and a seed's tokens under typical-p rest on transformers' way.
            settings[name] = getattr(left.pop(), attribute)
    return left, settings


def _by_row(name: str, value: float, scores: Tensor) -> Tensor:
    if name == "top_k":
        return scores.new_full((len(scores),), min(value, scores.shape[1]), dtype=torch.int32)
    return scores.new_full((len(scores),), value, dtype=torch.float32)


class _ScoreReport:
    """A stopping criterion that never stops. Called once the token is taken, it puts the real scores in the output."""

    def __init__(self, normalizes: bool) -> None:
        self._normalizes = normalizes
        self._swap: tuple[Tensor, Tensor] | None = None

    def prepare(self, ops: Ops, state: SlotState, rows: Tensor, scores: Tensor, certain: Tensor) -> None:
        call = SampleCall(scores, rows, rows, state)
        real = applied(vars(ops), turned_on(STAGES, call), call)
        ops.apply_temperature(real, rows, state.temperature)
        self._swap = certain, real.log_softmax(dim=1) if self._normalizes else real

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if self._swap is not None:
            self._swap[0].copy_(self._swap[1])
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


class _Draw:
    """Draws each row's token, and returns scores under which `generate` can only take that one."""

    def __init__(self, ops: Ops, state: SlotState, hidden_tokens: Tensor, earlier: list[Any]) -> None:
        self._ops, self._state, self._hidden_tokens = ops, state, hidden_tokens
        self._earlier = transformers.LogitsProcessorList(earlier)
        self._rows = torch.arange(len(hidden_tokens), device=hidden_tokens.device)
        self.report: _ScoreReport | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores, positions = self._earlier(input_ids, scores), self._hidden_tokens + input_ids.shape[1]
        tokens = self._ops.sample(scores, self._rows, positions, self._state).tokens[:, None]
        # A row with nothing left stays all -inf, and `generate` treats it as it would without us.
        best = torch.where(tokens >= 0, 0.0, BANNED).to(scores.dtype)
        certain = torch.full_like(scores, BANNED).scatter_(1, tokens.clamp(min=0), best)
        if self.report is not None:
            self.report.prepare(self._ops, self._state, self._rows, scores, certain)
        return certain
