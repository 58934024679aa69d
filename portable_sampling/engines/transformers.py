"""Sampling in transformers: `model.generate(..., logits_processor=[PortableSampling(seed=7)])`."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import values
from ..ops.rows import BANNED
from ..ops.state import SlotState
from ..registry.selected import Ops
from .devices import ops_for

__all__ = ["PortableSampling"]

# In the order in which `generate` appends them. Each has its setting in the attribute of this name.
_FILTERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


class PortableSampling(transformers.LogitsProcessor):  # type: ignore[misc]
    """Makes `generate` draw through the ops, with the settings of its `GenerationConfig`. It can be reused and shared.

    Args:
        seed: one for all prompts, or one for each. Copy j of a prompt under `num_return_sequences` gets `seed + j`.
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
        loop = _decoding_loop(self)
        processors, config = loop["logits_processor"], loop["generation_config"]
        place = processors.index(self)
        later = processors[place + 1 :]
        if any(isinstance(processor, PortableSampling) for processor in later):
            raise ValueError("logits_processor holds more than one PortableSampling")
        normalizes = bool(later) and type(later[-1]) is transformers.LogitNormalization
        later, settings = _without_filters(later[:-1] if normalizes else later)
        if not config.do_sample:
            settings["temperature"] = 0.0

        seeds = self._row_seeds(len(scores), config.num_return_sequences or 1, bool(config.do_sample))
        tables = {name: _by_row(name, value, scores) for name, value in ({"temperature": 1.0} | settings).items()}
        state = SlotState(seeds=torch.tensor(seeds, device=scores.device), stages=None, **tables)
        draw = _Draw(self._ops or ops_for(scores.device), state, _hidden_tokens(loop, input_ids), later)
        if config.output_scores:
            draw.report = _ScoreReport(normalizes)
            loop["stopping_criteria"].insert(0, draw.report)
        processors[place:] = [draw]  # The list is being iterated, and now ends here.
        return draw(input_ids, scores)

    def _row_seeds(self, rows: int, copies: int, draws: bool) -> list[int]:
        prompts = rows // copies
        if self._per_prompt and len(self._seeds) != prompts:
            raise ValueError(f"seed lists {len(self._seeds)} seeds for {prompts} prompts")
        seeds = self._seeds if self._per_prompt else self._seeds * prompts
        if not draws:
            return [0] * rows
        chosen = [int(torch.randint(2**62, (), device="cpu")) if seed is None else seed for seed in seeds]
        return [(seed + copy + 2**63) % 2**64 - 2**63 for seed in chosen for copy in range(copies)]


def _decoding_loop(processor: PortableSampling) -> dict[str, Any]:
    """The arguments of the loop that called us.

    A logits processor is told neither the call's settings nor its padding. A `custom_generate` callable is, but loses
    the streamer and the tokenizer that stop strings need. So we are a processor, and read the caller's frame.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_sample":
        frame = frame.f_back
    loop = {} if frame is None else frame.f_locals
    needed = {"self", "logits_processor", "stopping_criteria", "generation_config", "model_kwargs"}
    if not needed <= loop.keys() or processor not in loop["logits_processor"] or loop["generation_config"].is_assistant:
        raise ValueError(
            "PortableSampling works in the logits_processor list of transformers 5's generate, when it samples or is "
            "greedy: not in beam search, assisted decoding or a loop of your own"
        )
    return loop


def _without_filters(processors: list[Any]) -> tuple[list[Any], dict[str, float]]:
    """Take our filters off the end of the list. Those before any other processor stay, to keep their order."""
    left, settings = list(processors), {}
    for name, kind in reversed(_FILTERS.items()):
        if left and type(last := left[-1]) is kind:
            if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", BANNED) != BANNED:
                break
            settings[name] = getattr(left.pop(), name)
    return left, settings


def _by_row(name: str, value: float, scores: Tensor) -> Tensor:
    if name == "top_k":
        return scores.new_full((len(scores),), min(value, scores.shape[1]), dtype=torch.int32)
    return scores.new_full((len(scores),), value, dtype=torch.float32)


def _hidden_tokens(loop: dict[str, Any], input_ids: Tensor) -> Tensor:
    """By row, what to add to the width of `input_ids` for a position: embedded prompts count, and padding does not."""
    inputs, decoder_only = loop["model_kwargs"], not loop["self"].config.is_encoder_decoder
    embedded = inputs.get("inputs_embeds") if decoder_only and input_ids.shape[1] == 0 else None
    hidden = input_ids.new_full((len(input_ids),), 0 if embedded is None else embedded.shape[1])
    mask = inputs.get("attention_mask" if decoder_only else "decoder_attention_mask")
    if isinstance(mask, Tensor):
        width = input_ids.shape[1] if embedded is None else embedded.shape[1]
        hidden -= (mask[:, :width] == 0).sum(dim=1).to(hidden.device)
    return hidden


class _ScoreReport:
    """A stopping criterion that never stops. Called once the token is taken, it puts the real scores in the output."""

    def __init__(self, normalizes: bool) -> None:
        self._normalizes = normalizes
        self._swap: tuple[Tensor, Tensor] | None = None

    def prepare(self, ops: Ops, state: SlotState, rows: Tensor, scores: Tensor, certain: Tensor) -> None:
        real = scores.clone()
        if state.min_p is not None:
            ops.apply_min_p(real, rows, state.temperature, state.min_p)
        ops.apply_top_k_top_p(real, rows, state.temperature, state.top_k, state.top_p)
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
