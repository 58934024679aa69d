"""Aborts a request whose row has no token left.

The ops draw -1 for such a row. SGLang feeds a token to the model before the host has seen it, so the sampler returns
token 0 instead. The unchanged tokens go to the host with SGLang's own results, and the scheduler checks them there.
"""

import functools
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.device import async_d2h
from torch import Tensor

from ..patching import call_before

_REASON = "No token is left to sample: the request's settings ban every token, or the model's logits are NaN."
#: The attribute that we add to a step's `LogitsProcessorOutput`.
_FIELD = "portable_sampling_tokens"


def report(logits_output: Any, tokens: Tensor, stride: int = 1) -> None:
    """Pass a step's tokens on to the scheduler. Request i has no token left if `tokens[i * stride]` is -1."""
    # Pipeline stages exchange only SGLang's own results, and one stage must not end a request alone.
    if get_parallel().pp_size == 1:
        setattr(logits_output, _FIELD, (tokens, stride))


@functools.cache
def watch_results() -> None:
    """Make the scheduler check each step's result before it commits the tokens."""
    from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin
    from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor
    from sglang.srt.managers.utils import GenerationBatchResult

    def before_prefill(_: Any, batch: Any, result: Any) -> None:
        _abort_empty_rows(batch, result)

    def before_decode(_: Any, result: Any, batch: Any) -> None:
        _abort_empty_rows(batch, result)

    call_before(GenerationBatchResult, "copy_to_cpu", _copy_to_cpu)
    call_before(SchedulerBatchResultProcessor, "resolve_output_ids", before_decode)
    call_before(SchedulerBatchResultProcessor, "process_batch_result_prefill", before_prefill)
    call_before(SchedulerDisaggregationPrefillMixin, "process_batch_result_disagg_prefill", before_prefill)


def _copy_to_cpu(result: Any, *_: Any, **__: Any) -> None:
    if (reported := getattr(result.logits_output, _FIELD, None)) is not None:
        tokens, stride = reported
        setattr(result.logits_output, _FIELD, (async_d2h(tokens), stride))


def _abort_empty_rows(batch: Any, result: Any) -> None:
    logits_output = getattr(result, "logits_output", None)
    if (reported := getattr(logits_output, _FIELD, None)) is None:
        return
    tokens, stride = reported
    delattr(logits_output, _FIELD)
    if result.copy_done is not None:
        result.copy_done.synchronize()  # SGLang is about to wait for the same event.
    for request, token in zip(batch.reqs, tokens.tolist()[::stride], strict=False):
        # The token of an unfinished prefill chunk is never used, and beam search picks its own tokens.
        if token < 0 and request is not batch.chunked_req and request.beam_group is None:
            reason = FINISH_ABORT(_REASON, HTTPStatus.BAD_REQUEST, "BadRequestError")
            request.request_finish(reason)
            request.request_discard(reason)  # A prefill then commits no token, and sends none to a decode server.
