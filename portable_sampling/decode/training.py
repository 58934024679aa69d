"""`replay_logprobs` computes the sampler's log-probabilities again from a trainer's logits, with a gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import values
from ..batched.bits import unpack_bits
from ..ops import tensors as t
from ..ops.rows import BANNED, GREEDY_BELOW, LARGEST, MAX_TEMPERATURE, in_vocabulary

_CHUNK_LOGITS = 2**23
_ALL_BITS = -1


def replay_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each token and the entropy of its row. Both are differentiable.

    The results have the shape of `tokens`. They are float32, or float64 if the logits are. The function is plain torch,
    runs on any device, and never waits for the device.

    Args:
        logits: [..., V], with any strides. NaN counts as -inf. A row in which every token is banned has entropy 0.
        tokens: [...]. An id outside the vocabulary, such as -100, is padding: both results are 0, with no gradient.
        temperature: a number, or a tensor that broadcasts to `tokens`. As in the sampler's log-probabilities, a greedy
            row has temperature 1 and is never cut, so its mask is not used.
        mask: int32 [..., W], the sampling masks as the sampler returns them, with one bit for each token. Each row's
            distribution covers only the tokens in its mask.
        chunk_rows: how many rows are computed at a time, in both passes. The default is as many as hold 2^23 logits.

    Example:
        logits = torch.randn(2, 100, requires_grad=True)
        logprobs, entropy = ps.replay_logprobs(logits, torch.tensor([4, 7]), temperature=0.7)
        (-logprobs - 0.01 * entropy).sum().backward()
    """
    _check(logits, tokens, mask)
    if chunk_rows is None:
        chunk_rows = max(_CHUNK_LOGITS // logits.shape[-1], 1)
    chunk_rows = values.integer("chunk_rows", chunk_rows, 1)
    temperature = _by_row(temperature, logits)
    is_random = temperature >= GREEDY_BELOW
    # The backward pass gets copies of its own. Autograd cannot save a tensor that was made under `inference_mode`, and
    # a later step may write over a `StepOutput`.
    rows = _Rows(
        tokens=tokens.to(torch.int64, copy=True),
        temperature=torch.where(is_random, temperature.clamp(max=MAX_TEMPERATURE), 1.0),
        mask=None if mask is None else torch.where(is_random[..., None], mask, _ALL_BITS),
        chunk_rows=chunk_rows,
    )
    logprobs, entropy = _Replay.apply(logits, rows)  # type: ignore[no-untyped-call]
    return logprobs, entropy


def _check(logits: Tensor, tokens: Tensor, mask: Tensor | None) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.shape[-1:] in ((), (0,)):
        raise TypeError(f"logits must be a floating-point tensor of shape [..., V], not {logits!r:.80}")
    _check_tensor("tokens", tokens, t.INDEX_DTYPES, logits)
    rows, words = list(logits.shape[:-1]), t.words_for(logits.shape[-1])
    if list(tokens.shape) != rows:
        raise ValueError(f"tokens has shape {list(tokens.shape)}, but these logits need {rows}")
    if mask is None:
        return
    _check_tensor("mask", mask, (torch.int32,), logits)
    # An output layer may be padded beyond the sampler's vocabulary, but the padding is never half of it.
    if mask.dim() == 0 or list(mask.shape[:-1]) != rows or not words // 2 < mask.shape[-1] <= words:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but these logits need {[*rows, words]}. "
            "A mask holds one bit for each token, and is not a list of ids"
        )


def _check_tensor(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], logits: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")
    if tensor.device != logits.device:
        raise ValueError(f"{name} is on {tensor.device}, but the logits are on {logits.device}")


def _by_row(temperature: float | Tensor, logits: Tensor) -> Tensor:
    """Return the temperature of each row, as float32."""
    if not isinstance(temperature, Tensor):
        temperature = logits.new_full((), values.real("temperature", temperature, 0), dtype=torch.float32)
    elif temperature.requires_grad:
        raise ValueError("temperature requires a gradient, but gets none: divide the logits by it yourself")
    try:
        return temperature.to(logits.device, torch.float32).expand(logits.shape[:-1])
    except RuntimeError:
        shapes = list(temperature.shape), list(logits.shape[:-1])
        raise ValueError("temperature has shape {}, which does not broadcast to {}".format(*shapes)) from None


def _chunks(shape: torch.Size, most_rows: int) -> Iterator[tuple[Any, ...]]:
    """Yield indices that together cover the rows. Each gives a view, whereas flattening `logits[:, :-1]` copies it."""
    if shape.numel() <= most_rows:
        yield (...,)
    elif step := most_rows // shape[1:].numel():
        yield from ((slice(first, first + step),) for first in range(0, shape[0], step))
    else:
        yield from ((first, *rest) for first in range(shape[0]) for rest in _chunks(shape[1:], most_rows))


class _Rows(NamedTuple):
    """Everything about the rows except their logits."""

    tokens: Tensor
    temperature: Tensor
    mask: Tensor | None
    chunk_rows: int

    def log_softmax(self, logits: Tensor, chunk: tuple[Any, ...]) -> Tensor:
        """The best logit is subtracted before the division, which could otherwise overflow."""
        x = logits[chunk].to(_result_dtype(logits), copy=True).nan_to_num_(nan=BANNED, posinf=LARGEST, neginf=BANNED)
        if self.mask is not None:
            x.masked_fill_(~unpack_bits(self.mask[chunk], x.shape[-1]), BANNED)
        x.sub_(x.amax(-1, keepdim=True).clamp(min=-LARGEST)).div_(self.temperature[chunk][..., None])
        return x.sub_(x.exp().sum(-1, keepdim=True).clamp(min=1).log())

    def columns(self, chunk: tuple[Any, ...], vocab_size: int) -> Tensor:
        return self.tokens[chunk][..., None].clamp(0, vocab_size - 1)


def _result_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


class _Replay(torch.autograd.Function):
    """The backward pass computes each chunk's softmax again, so that no second tensor of the logits' size is saved."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: _Rows) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (logits.new_empty(rows.tokens.shape, dtype=_result_dtype(logits)) for _ in range(2))
        for chunk in _chunks(rows.tokens.shape, rows.chunk_rows):
            row_logprobs = rows.log_softmax(logits, chunk)
            logprobs[chunk] = row_logprobs.gather(-1, rows.columns(chunk, logits.shape[-1]))[..., 0]
            entropy[chunk] = -row_logprobs.exp().mul_(row_logprobs.nan_to_num_(neginf=0.0)).sum(-1)
        padding = ~in_vocabulary(rows.tokens, logits.shape[-1])
        results = logprobs.masked_fill_(padding, 0), entropy.masked_fill_(padding, 0)
        context.save_for_backward(logits, *results, rows.tokens, rows.temperature, rows.mask)
        context.chunk_rows = rows.chunk_rows
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, of_logprobs: Tensor, of_entropy: Tensor) -> tuple[Tensor, None]:
        logits, logprobs, entropy, *by_row = context.saved_tensors
        rows, vocab_size = _Rows._make((*by_row, context.chunk_rows)), logits.shape[-1]
        is_token = in_vocabulary(rows.tokens, vocab_size)
        of_logprobs = torch.where(is_token & (logprobs > BANNED), of_logprobs / rows.temperature, 0)[..., None]
        of_entropy = torch.where(is_token, of_entropy / rows.temperature, 0)[..., None]
        gradient = logits.new_empty(logits.shape)
        for chunk in _chunks(rows.tokens.shape, rows.chunk_rows):
            row_logprobs = rows.log_softmax(logits, chunk)
            probabilities = row_logprobs.exp()
            # d logprob = onehot - p, and d entropy = -p * (log p + entropy).
            part = row_logprobs.nan_to_num_(neginf=0.0).add_(entropy[..., None][chunk])
            part.mul_(probabilities).mul_(-of_entropy[chunk]).sub_(probabilities.mul_(of_logprobs[chunk]))
            gradient[chunk] = part.scatter_add_(-1, rows.columns(chunk, vocab_size), of_logprobs[chunk])
        return gradient, None
