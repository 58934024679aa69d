"""Tells the scheduler that a row has no token left, without an extra copy or sync.

The ops draw -1 for such a row. vLLM feeds a token to the model before the host has seen it, so the device must get
token 0 instead. The copy that goes to the host keeps the -1, and `failures.py` then ends the request.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.rows import BANNED
from ..patching import call_with_result


@dataclass
class _Step:
    #: True while the model runner's `sample` runs. Its wrapper replaces each -1 afterwards.
    is_sampling: bool = False
    #: The last step's tokens as the ops drew them, and as the device goes on to use them.
    drawn: Tensor | None = None
    clamped: Tensor | None = None
    #: The last tokens that came from our ops. Any others come from one of vLLM's own draws.
    ours: Tensor | None = None


_step = _Step()


def for_vllm(tokens: Tensor) -> Tensor:
    """Return the tokens in a form that our caller in vLLM can take. Only the model runner's step can take -1."""
    _step.ours = tokens
    return tokens if _step.is_sampling else tokens.clamp_min_(0)


def runs_for_vllm(tokens: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Do the same for verified drafts. vLLM expects a token from every request, so an empty run becomes [-1]."""
    return for_vllm(tokens), counts.clamp_min_(1)


def checked_draw(tokens: Tensor, processed_logits: Tensor) -> Tensor:
    """vLLM's own draws, such as a watermark's, give a banned token if no other is left. Turn that token into -1."""
    if tokens is _step.ours:
        return tokens
    drawn_logits = processed_logits.gather(1, tokens.long().clamp_min(0)[:, None])[:, 0]
    return for_vllm(torch.where(drawn_logits > BANNED, tokens, -1))


def checked_runs(tokens: Tensor, counts: Tensor, processed_logits: Tensor, row_starts: Tensor) -> tuple[Tensor, Tensor]:
    """Do the same for vLLM's own verification: end each run before the first of its rows that has no token left.

    A lossy rule may accept a banned draft, so here the token's own logit does not tell.
    """
    if tokens is _step.ours:
        return tokens, counts
    has_token = processed_logits.amax(1) > BANNED
    rows = row_starts[:-1, None] + torch.arange(tokens.shape[1], device=tokens.device)
    is_reached = has_token[rows.clamp_max(len(has_token) - 1)].int().cummin(1).values
    counts = torch.minimum(counts, is_reached.sum(1, dtype=counts.dtype))
    return runs_for_vllm(tokens.masked_fill(is_reached == 0, -1), counts)


def watch(runner: Any) -> None:
    """Make this model runner send its tokens to the host as they were drawn, and clamp them for every other use."""
    sample = runner.sample

    @functools.wraps(sample)
    def sample_and_clamp(*args: Any, **kwargs: Any) -> Any:
        _step.is_sampling = True
        try:
            results = sample(*args, **kwargs)
        finally:
            _step.is_sampling = False
        output = results[0]
        _step.drawn = output.sampled_token_ids
        _step.clamped = output.sampled_token_ids = output.sampled_token_ids.clamp_min(0)
        return results

    runner.sample = sample_and_clamp
    _watch_copies_to_host()


def watch_finished_outputs(runner: Any) -> None:
    """Put the -1 back for a runner that reads its tokens at once, without an `AsyncOutput`. Call `watch` first."""
    from vllm.v1.outputs import ModelRunnerOutput

    def restore(output: Any, *_: Any, **__: Any) -> None:
        drawn, _step.drawn = _step.drawn, None
        if drawn is not None and isinstance(output, ModelRunnerOutput):
            for run, token in zip(output.sampled_token_ids, drawn[:, 0].tolist(), strict=True):
                if run and token < 0:
                    run[:] = [token]

    call_with_result(runner, "sample_tokens", restore)


@functools.cache
def _watch_copies_to_host() -> None:
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    start_copy = AsyncOutput.__init__

    @functools.wraps(start_copy)
    def copy_as_drawn(self: Any, model_runner_output: Any, sampler_output: Any, *args: Any, **kwargs: Any) -> None:
        tokens = sampler_output.sampled_token_ids
        if tokens is _step.clamped:
            # The attribute on `self` keeps the tensor alive until the copy, which runs on another stream, is done.
            self.drawn_token_ids = sampler_output.sampled_token_ids = _step.drawn
        start_copy(self, model_runner_output, sampler_output, *args, **kwargs)
        sampler_output.sampled_token_ids = tokens

    AsyncOutput.__init__ = copy_as_drawn
