"""Draws the tokens of vLLM's Gumbel watermarks with our ops.

A step without a drafter's probabilities finds its marks in vLLM's token history, with one call of `mark_rows`. The
drafter and the verifier find each row's context by themselves, so for those we only turn the contexts into marks.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...stages.watermark import MAX_CONTEXT_WIDTH, Watermark
from ..compatibility import missing_fields
from ..devices import ops_for
from ..patching import call_after, call_instead
from . import empty_rows, layouts
from .process import logger

_NOISE_VERSION = "philox4x32-10-v1"
_SEARCHES: dict[str, Any] = {"none": "none", "single_turn": "output", "all": "all"}
_CONFIG_FIELDS = ("key", "algorithm", "alpha", "prf", "context_width", "deduplicate_contexts_max_history")
_DRAW_ARGUMENTS = ["processed_logits", "expanded_idx_mapping", "idx_mapping_np", "pos", "top_k", "top_p"]


def watermark_of(config: Any) -> Watermark:
    """Translate vLLM's `WatermarkConfig`. Raise a `ValueError` if we cannot give that watermark's noise."""
    if problems := missing_fields("WatermarkConfig", config, (*_CONFIG_FIELDS, "deduplicate_contexts")):
        raise ValueError("; ".join(problems))
    if config.algorithm not in ("gumbel", "dual_key_gumbel") or config.prf != "philox" or not _knows_noise():
        raise ValueError(f"we do not know this vLLM's watermark {config.algorithm!r} with the PRF {config.prf!r}")
    return Watermark(
        "vllm",
        config.key,
        second_key_share=config.alpha if config.algorithm == "dual_key_gumbel" else None,
        context_width=config.context_width,
        deduplicate=_SEARCHES.get(config.deduplicate_contexts, config.deduplicate_contexts),
        max_history=config.deduplicate_contexts_max_history,
    )


@functools.cache
def _knows_noise() -> bool:
    from vllm.v1.watermarking.prfs import PhiloxPRF

    return getattr(PhiloxPRF, "version", None) == _NOISE_VERSION


class Marker:
    """Finds the marks of the rows that one `GPUWatermarkSampler` draws."""

    def __init__(self, sampler: Any, watermark: Watermark, has_drafter: bool) -> None:
        self._settings, self._requests, self._is_on = sampler.sampling_states, sampler.req_states, sampler.watermarking
        self._arguments = watermark.arguments(self._requests.device) | {"vocab_size": self._settings.vocab_size}
        if has_drafter:  # The first key is then the drafter's alone.
            self._arguments["first_key_share"] = 0.0
        self.read_requests()

    def read_requests(self) -> None:
        """Note which requests have opted out. Call this after each admission."""
        self._marked = self._is_on.gpu.int()
        self._marked_on_host = self._is_on.np & (self._settings.temperature.np != 0)

    def marks(
        self, slots: Tensor, slots_on_host: Any, drafts: Tensor | None = None, row_starts: Tensor | None = None
    ) -> Tensor | None:
        """Return the rows' marks, or None if no request of the batch is marked."""
        if not self._marked_on_host[slots_on_host].any():
            return None
        requests = self._requests
        tables = self._marked, self._settings.seeds.gpu, requests.all_token_ids.gpu
        lengths = requests.prompt_len.gpu, requests.total_len.gpu
        return ops_for(slots.device).mark_rows(
            slots, *tables, *lengths, drafts=drafts, row_starts=row_starts, **self._arguments
        )

    def sample_random(self, theirs: Any, *arguments: Any, **named: Any) -> Any:
        """Replace the sampler's `_sample_random`, which ends a step that goes stage by stage."""
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

        logits, slots, slots_on_host, pos, top_k, top_p = arguments[: len(_DRAW_ARGUMENTS)]
        if not layouts.fits(logits) or (marks := self.marks(slots, slots_on_host)) is None:
            return theirs(*arguments, **named)
        logits, settings = apply_top_k_top_p(logits, top_k, top_p), self._settings
        tokens = ops_for(logits.device).gumbel_sample(
            logits, slots, settings.temperature.gpu, settings.seeds.gpu, pos + 1, scaled=True, marks=marks
        )
        return empty_rows.for_vllm(tokens), logits


def adopt(runner: Any) -> Marker | None:
    """Take over the marked draws of this runner's sampler and drafter. Return None if vLLM keeps them, or has none."""
    sampler, config = runner.sampler, runner.vllm_config
    if config.watermark_config is None or sampler.use_fp64_gumbel:
        return None
    try:
        _check_sampler(sampler)
        marker = Marker(sampler, watermark_of(config.watermark_config), config.speculative_config is not None)
        if (drafter := getattr(getattr(runner, "speculator", None), "draft_watermarker", None)) is not None:
            own = drafter.watermarker
            arguments = _arguments_for(own.prf.key, own.context_width, sampler.req_states.device)
            call_instead(own, "_try_sample_mixed", functools.partial(_draw_drafts, arguments))
    except (AttributeError, ImportError, ValueError) as error:
        logger.warning("portable-sampling leaves the watermark's draws to vLLM: %s", error)
        return None
    call_after(sampler, "apply_staged_writes", lambda *_, **__: marker.read_requests())
    call_instead(sampler, "_sample_random", marker.sample_random)
    return marker


def _check_sampler(sampler: Any) -> None:
    from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler

    draw = type(sampler)._sample_random
    arguments = list(inspect.signature(draw).parameters)[1:]
    if draw is not GPUWatermarkSampler._sample_random or arguments[: len(_DRAW_ARGUMENTS)] != _DRAW_ARGUMENTS:
        raise ValueError(f"{type(sampler).__name__}._sample_random is not the method that we know")


def _draw_drafts(
    arguments: dict[str, Any], theirs: Any, logits: Tensor, contexts: Tensor, skip_mask: Tensor, random_sampler: Any
) -> Any:
    """Replace `_try_sample_mixed` of the drafter's watermarker. `random_sampler` describes the unmarked draw."""
    from vllm.v1.watermarking.watermarker import WatermarkSample

    if not layouts.fits(logits):
        return theirs(logits, contexts, skip_mask, random_sampler)
    plain = random_sampler
    slots, steps = plain.expanded_idx_mapping, plain.logits_cache_col
    layouts.store_draft_logits(plain.logits_cache, slots, steps, plain.logits_cache_source)
    positions = layouts.draft_positions(plain.positions[: len(logits)], steps) + 1
    marks = _marks_of(contexts, ~skip_mask, logits.shape[1], arguments)
    tokens = ops_for(logits.device).gumbel_sample(
        logits, slots, plain.temperatures, plain.seeds, positions, scaled=True, drafting=True, marks=marks
    )
    return WatermarkSample(empty_rows.for_vllm(tokens), logits)


def marks_of_contexts(contexts: Tensor, is_marked: Tensor, vocab_size: int, key: int) -> Tensor | None:
    """Return the marks of rows whose contexts, [N, width], vLLM has found. Return None if we cannot compute them."""
    if contexts.shape[1] > MAX_CONTEXT_WIDTH or not _knows_noise():
        return None
    return _marks_of(contexts, is_marked, vocab_size, _arguments_for(key, contexts.shape[1], contexts.device))


@functools.cache
def _arguments_for(key: int, width: int, device: torch.device) -> dict[str, Any]:
    """The cache saves an upload of the key in every step."""
    return Watermark("vllm", key, context_width=width, deduplicate="none").arguments(device)


def _marks_of(contexts: Tensor, is_marked: Tensor, vocab_size: int, arguments: dict[str, Any]) -> Tensor:
    """Each row gets a slot of its own, whose whole output is the row's context."""
    slots = torch.arange(len(contexts), device=contexts.device)
    zeros = torch.zeros_like(slots, dtype=torch.int32)
    text = contexts.int(), zeros, zeros + contexts.shape[1]
    return ops_for(slots.device).mark_rows(slots, is_marked.int(), slots, *text, vocab_size=vocab_size, **arguments)


@contextlib.contextmanager
def refusals_held_back(config: Any) -> Iterator[list[ValueError]]:
    """vLLM refuses a watermark while it loads a model whose runner has its own sampler, such as the 310P's.

    We may be about to replace that sampler. So this collects the errors, and the caller raises them if we did not.
    """
    refusals: list[ValueError] = []
    kind, name = type(config), "_check_supports_watermarking"
    if getattr(config, "watermark_config", None) is None or (check := getattr(kind, name, None)) is None:
        yield refusals
        return

    def check_later(self: Any, *arguments: Any, custom_sampler: bool = False, **named: Any) -> Any:
        is_marked = check(self, *arguments, **named)
        try:
            check(self, *arguments, custom_sampler=custom_sampler, **named)
        except ValueError as error:
            refusals.append(error)
        return is_marked

    setattr(kind, name, check_later)
    try:
        yield refusals
    finally:
        setattr(kind, name, check)
