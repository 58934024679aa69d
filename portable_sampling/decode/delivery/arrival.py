"""Turning a step's results, once on the host, into deltas. This runs in the reader, off the launch path."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.rows import BANNED
from ...ops.step import Finish
from ..params import SamplingParams
from ..request import Request, TokenLogprobs, wants_logprobs
from .change import Change, matched_stop
from .parcel import Parcel
from .transfer import Download

_KEPT_AS_TENSORS = ("sampling_mask", "routing", "pooled")


class StepResults(Parcel):
    is_step, is_edit = True, False

    def __init__(self, requests: Sequence[Request | None], download: Download, width: int) -> None:
        super().__init__(requests, width)
        self._requests = requests
        self._download: Download | None = download

    def open(self) -> None:
        super().open()
        self._download = None

    def _plan(self) -> list[Change]:
        assert self._download is not None
        got = {name: t if name in _KEPT_AS_TENSORS else t.tolist() for name, t in self._download.wait().items()}
        return [
            _change(request, index, got)
            for index, request in enumerate(self._requests)
            if request is not None and not request._ended and (got["num_tokens"][index] or got["finish"][index])
        ]


def _change(request: Request, index: int, got: Mapping[str, Any]) -> Change:
    count, finish = got["num_tokens"][index], Finish(got["finish"][index])
    first = max(got["row_starts"][index], 0) if "row_starts" in got else index
    rows = got["tree_rows"][index][:count] if "tree_rows" in got else list(range(first, first + count))
    params, start = request._arriving_params, len(request.tokens)
    tokens, routing = got["tokens"][index][:count], None
    if count and "routing" in got:
        routing = {start: torch.stack([got["routing"][row] for row in rows])}
        if request._routing and _row_form(routing[start]) != _row_form(next(iter(request._routing.values()))):
            return Change(request, start, (), Finish.ERROR)  # As when it was imported from another model.
    return Change(
        request,
        start,
        tokens,
        finish,
        stop_reason=matched_stop(params, request.tokens + tokens) if finish == Finish.STOP and count else None,
        logprobs=[_logprobs(params, got, row) for row in rows] if wants_logprobs(params) else None,
        entropy=[got["entropy"][row] for row in rows] if "entropy" in got else None,
        sampling_mask=[got["sampling_mask"][row].clone() for row in rows] if "sampling_mask" in got else None,
        routing=routing,
        pooled=got["pooled"][index].clone() if params.pooling and "pooled" in got else None,
    )


def _row_form(rows: Tensor) -> tuple[object, ...]:
    return rows.dtype, *rows.shape[1:]


def _logprobs(params: SamplingParams, got: Mapping[str, Any], row: int) -> TokenLogprobs:
    best, named_ids = slice(1, 1 + (params.logprobs or 0)), params.logprob_token_ids
    ranked = zip(got["logprob_ids"][row][best], got["logprobs"][row][best], strict=True)
    top = {token: logprob for token, logprob in ranked if logprob > BANNED}
    named = dict(zip(named_ids, got["named_logprobs"][row], strict=False)) if named_ids else {}
    return TokenLogprobs(got["logprobs"][row][0], got["ranks"][row], top, named)
