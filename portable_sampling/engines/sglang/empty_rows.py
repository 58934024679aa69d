"""Aborts a request whose row has no token left.

The ops draw -1 for such a row. SGLang feeds a token to the model before the host has seen it, so the sampler returns
token 0 instead. The unchanged tokens go to the host with SGLang's own results, and the scheduler checks them there.
Under pipeline parallelism they also travel to every stage, because all stages must end the request together.
"""

import copy
import functools
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.utils.device import async_d2h
from torch import Tensor

from ..patching import call_before, call_instead, call_with_result

_REASON = "No token is left to sample: the request's settings ban every token, or the model's logits are NaN."
#: The name under which a step's tokens travel. On the device they belong to its `LogitsProcessorOutput`, between
#: pipeline stages to the dict that those exchange, and on the host to its `GenerationBatchResult`.
_FIELD = "portable_sampling_tokens"


def report(logits_output: Any, tokens: Tensor) -> None:
    """Pass each request's first token of this step on to the scheduler. A request with -1 has no token left."""
    setattr(logits_output, _FIELD, tokens)


@functools.cache
def watch_results() -> None:
    """Make the scheduler check each step's result before it commits the tokens."""
    from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin
    from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor
    from sglang.srt.managers.scheduler_pp_mixin import SchedulerPPMixin
    from sglang.srt.managers.utils import GenerationBatchResult

    def before_prefill(_: Any, batch: Any, result: Any) -> None:
        _abort_empty_rows(batch, result)

    def before_decode(_: Any, result: Any, batch: Any) -> None:
        _abort_empty_rows(batch, result)

    call_before(GenerationBatchResult, "copy_to_cpu", _copy_to_cpu)
    call_with_result(SchedulerPPMixin, "_pp_prepare_tensor_dict", _send_to_other_stages)
    call_with_result(SchedulerPPMixin, "_pp_prep_batch_result", _receive_from_last_stage)
    call_instead(SchedulerPPMixin, "_pp_pd_early_send_last_chunks", _queue_early_sends)
    call_instead(SchedulerPPMixin, "_pp_pd_send_last_chunk_early", _send_early)
    call_before(SchedulerBatchResultProcessor, "resolve_output_ids", before_decode)
    call_before(SchedulerBatchResultProcessor, "process_batch_result_prefill", before_prefill)
    call_before(SchedulerDisaggregationPrefillMixin, "process_batch_result_disagg_prefill", before_prefill)


def _on_device(result: Any) -> Tensor | None:
    return getattr(getattr(result, "logits_output", None), _FIELD, None)


def _copy_to_cpu(result: Any, *_: Any, **__: Any) -> None:
    if (tokens := _on_device(result)) is not None:
        setattr(result, _FIELD, async_d2h(tokens))


def _send_to_other_stages(tensors: dict[str, Any], _: Any, result: Any, batch: Any) -> None:
    if (tokens := _on_device(result)) is not None:
        tensors[_FIELD] = tokens


def _receive_from_last_stage(result: Any, _: Any, batch: Any, mb_metadata: Any, pp_outputs: Any) -> None:
    """The tokens stay in the dict, which goes on to the next stage. SGLang waits for this stream's copies."""
    if (tokens := pp_outputs.tensors.get(_FIELD)) is not None:
        setattr(result, _FIELD, async_d2h(tokens))


def _queue_early_sends(queue: Any, scheduler: Any, batch: Any, result: Any, launch_event: Any) -> None:
    """A prefill server may send first tokens before it has processed their result. Let it queue them as drawn."""
    if (tokens := _on_device(result)) is not None:
        result = copy.copy(result)
        result.next_token_ids = tokens
    queue(scheduler, batch, result, launch_event)


def _send_early(send: Any, scheduler: Any, req: Any, wait_event: Any, first_output_id: int | None) -> None:
    """A decode server waits for the first token, so a request without one stays there until it is aborted."""
    if first_output_id is None or first_output_id >= 0:
        send(scheduler, req, wait_event, first_output_id)


def _abort_empty_rows(batch: Any, result: Any) -> None:
    if (tokens := getattr(result, _FIELD, _on_device(result))) is None:
        return
    setattr(result, _FIELD, None)  # A prefill's result passes two of the hooks.
    if result.copy_done is not None:
        result.copy_done.synchronize()  # SGLang is about to wait for the same event.
    for request, token in zip(batch.reqs, tokens.tolist(), strict=False):
        # The token of an unfinished prefill chunk is never used, and beam search picks its own tokens.
        if token < 0 and request is not batch.chunked_req and request.beam_group is None:
            reason = FINISH_ABORT(_REASON, HTTPStatus.BAD_REQUEST, "BadRequestError")
            request.request_finish(reason)
            request.request_discard(reason)  # A prefill then commits no token, and sends none to a decode server.
