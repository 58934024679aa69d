"""Requests as the padded tensors that a trainer takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ... import values
from ...ops.tensors import MAX_VOCAB
from ..request import Request
from ..request_output import BY_TOKEN

#: The token that `replay_logprobs` and torch's own losses ignore.
_IGNORED = -100


@dataclass(frozen=True, eq=False)
class Rollouts:
    """B requests as padded tensors. `pad_requests` makes it.

    P is the length of the longest prompt, and T that of the longest output. Prompts are padded on the left and outputs
    on the right, so every output starts at column P of `input_ids`. A side output is None if no token has it. Its
    padding is 0, unless its description says otherwise.
    """

    #: int64 [B, P+T]: each request's prompt and output.
    input_ids: Tensor
    #: int64 [B, P+T]: 1 for a token, and 0 for padding.
    attention_mask: Tensor
    #: int64 [B, P+T]: each token's position in its own request.
    position_ids: Tensor
    #: The T positions that predict the output. `logits[:, rollouts.predicting]` lines up with `tokens`.
    predicting: slice
    #: int64 [B, T]: the tokens to train on. It is -100 for padding, and for a token that lacks a side output which the
    #: request's other tokens have, as an appended token does.
    tokens: Tensor
    #: float32 [B, 1]: the temperature in each request's current params.
    temperature: Tensor
    #: float32 [B, T]: the log-probability that the sampler reported for each token.
    logprobs: Tensor | None
    #: float32 [B, T]: the entropy that the sampler reported for each token.
    entropy: Tensor | None
    #: int32 [B, T, W], with `Sampler(sampling_mask=True)`.
    mask: Tensor | None
    #: int32 [B, T, M], with `Sampler(sampling_mask="ids")`. M is the size of the largest set, and the padding is -1.
    kept_ids: Tensor | None
    #: [B, T, ...], with `Sampler(routing=True)`.
    routing: Tensor | None

    def to(self, device: torch.device | str) -> "Rollouts":
        """Return the same rollouts on another device."""
        moved: dict[str, Any] = {name: each.to(device) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **moved)


def pad_requests(requests: Sequence[Request], pad_token_id: int = 0) -> Rollouts:
    """Return the prompts, the outputs and the side outputs of finished requests, as padded tensors on the CPU.

    Args:
        requests: each must have finished, and have a prompt. To train on a part of an output, call `Sampler.finish`
            first. Either all of them or none must have asked for log-probabilities.
        pad_token_id: the token that pads `input_ids`.

    Example:
        >>> sampler = Sampler(select("cpu"), vocab_size=4, max_requests=1, max_len=8)
        >>> slot = sampler.add([1, 2], SamplingParams(temperature=0, max_tokens=1))
        >>> out = sampler.step(torch.tensor([[0.0, 0.0, 0.0, 9.0]]), [slot])
        >>> pad_requests([sampler.request(slot)]).input_ids
        tensor([[1, 2, 3]])
    """
    requests = _checked(requests)
    pad_token_id = values.integer("pad_token_id", pad_token_id, 0, MAX_VOCAB - 1)
    start, length = max(len(each.prompt_ids) for each in requests), max(len(each.tokens) for each in requests)
    entries = {name: _of_every_request(requests, name) for name in BY_TOKEN}
    with torch.device("cpu"):
        input_ids = torch.full((len(requests), start + length), pad_token_id)
        attention_mask = torch.zeros_like(input_ids)
        for row, request in enumerate(requests):
            columns = slice(start - len(request.prompt_ids), start + len(request.tokens))
            input_ids[row, columns] = torch.tensor([*request.prompt_ids, *request.tokens])
            attention_mask[row, columns] = 1
        tokens = input_ids[:, start:].masked_fill(attention_mask[:, start:] == 0, _IGNORED)
        for row, own in (pair for by_request in entries.values() for pair in enumerate(by_request)):
            tokens[row, [place for place, entry in enumerate(own) if entry is None]] = _IGNORED
        logprobs = [[entry and entry.logprob for entry in own] for own in entries["logprobs"]]
        return Rollouts(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0),
            predicting=slice(start - 1, start + length - 1),
            tokens=tokens,
            temperature=torch.tensor([[each.params.temperature] for each in requests], dtype=torch.float32),
            logprobs=_padded_numbers(logprobs, length),
            entropy=_padded_numbers(entries["entropy"], length),
            mask=_padded_tensors("sampling_mask", entries["sampling_mask"], length),
            kept_ids=_padded_ids(entries["sampling_ids"], length),
            routing=_padded_tensors("routing", _of_every_request(requests, "routing"), length),
        )


def _checked(given: Any) -> Sequence[Request]:
    if not (requests := values.in_order("requests", given, "requests")):
        raise ValueError("requests is empty")
    for place, request in enumerate(requests):
        if not isinstance(request, Request):
            raise TypeError(f"requests must hold what Sampler.request returns, not {type(request).__name__}")
        if not request.finish:
            raise ValueError(f"requests[{place}] has not finished: read its last delta, or call Sampler.finish")
        if not request.prompt_ids:
            raise ValueError(f"requests[{place}] has no prompt, so no position predicts its first token")
    return requests


def _of_every_request(requests: Sequence[Request], name: str) -> list[Sequence[Any]]:
    """Return each request's entries of a side output. Padding must not stand in for those of a whole request."""
    entries = [() if (own := getattr(request, name)) is None else own for request in requests]
    lacking = [place for place, own in enumerate(entries) if len(own) < len(requests[place].tokens)]
    if lacking and any(map(len, entries)):
        raise ValueError(f"requests[{lacking[0]}] has no {name}, but other requests have")
    return entries


def _padded_numbers(entries: Sequence[Sequence[float | None]], length: int) -> Tensor | None:
    rows = [[entry or 0.0 for entry in own] + [0.0] * (length - len(own)) for own in entries]
    return torch.tensor(rows, dtype=torch.float32) if any(entries) else None


def _padded_tensors(name: str, entries: Sequence[Sequence[Tensor | None]], length: int) -> Tensor | None:
    if not (found := _by_place(entries)):
        return None
    if len({(entry.dtype, entry.shape) for entry in found.values()}) > 1:
        raise ValueError(f"the requests' {name} differs in shape or dtype, so they come from different models")
    first: Tensor = next(iter(found.values()))
    padded = first.new_zeros((len(entries), length, *first.shape))
    for place, entry in found.items():
        padded[place] = entry
    return padded


def _padded_ids(entries: Sequence[Sequence[Sequence[int] | None]], length: int) -> Tensor | None:
    if not (found := _by_place(entries)):
        return None
    padded = torch.full((len(entries), length, max(map(len, found.values()))), -1, dtype=torch.int32)
    for (row, place), entry in found.items():
        ids = torch.tensor(list(entry), dtype=torch.int32)
        padded[row, place, : len(ids)] = ids
    return padded


def _by_place(entries: Sequence[Sequence[Any]]) -> dict[tuple[int, int], Any]:
    return {(row, at): entry for row, own in enumerate(entries) for at, entry in enumerate(own) if entry is not None}
