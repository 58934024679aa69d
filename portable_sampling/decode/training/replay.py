"""`replay_logprobs` computes the sampler's log-probabilities again from a trainer's logits, with a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import values
from ...batched.devices import on_host
from ...batched.training import divisors_of
from ...ops import tensors as t
from ...ops.rows import GREEDY_BELOW, in_vocabulary
from ...registry.api import Ops
from .autograd import Replay
from .head import Layer
from .kept_masks import listed_tokens, mask_of
from .passes import Rows

_ALL_BITS = -1
#: The rows that a `head` which is not a plain linear layer gets at a time.
_CALLED_ROWS = 128
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def replay_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    kept_ids: Tensor | None = None,
    head: Tensor | Callable[[Tensor], Tensor] | None = None,
    chunk_rows: int | None = None,
    ops: Ops | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each token and the entropy of its row. Both are differentiable.

    The results have the shape of `tokens`. They are float32, or float64 if the logits are. The function runs on any
    device. It waits for the device only if it gets both `head` and `kept_ids`, to learn how much of the layer it needs.

    Args:
        logits: [..., V], with any strides. NaN counts as -inf. A row in which every token is banned has entropy 0.
            With `head`, pass the [..., D] hidden states here.
        tokens: [...]. An id outside the vocabulary, such as -100, is padding: both results are 0, with no gradient.
        temperature: a number, or a tensor that broadcasts to `tokens`. As in the sampler's log-probabilities, a greedy
            row has temperature 1 and is never cut, so its `mask` or `kept_ids` is not used.
        mask: int32 [..., W], the sampling masks as the sampler returns them, with one bit for each token. Each row's
            distribution covers only the tokens in its mask.
        kept_ids: [..., M], in place of `mask`. Each row lists its kept ids in any order, padded with -1.
        head: the output layer, as a `torch.nn.Linear`, its [V, D] weight, or any function from hidden states to logits.
            The logits then exist only a part at a time, and the backward pass computes them again.
        chunk_rows: the most rows that are computed at a time, in both passes. The default suits the backend.
        ops: the result of `select`. By default, and always under `torch.compile`, it is `select(logits.device)`.

    Example:
        logits = torch.randn(2, 100, requires_grad=True)
        logprobs, entropy = ps.replay_logprobs(logits, torch.tensor([4, 7]), temperature=0.7)
        (-logprobs - 0.01 * entropy).sum().backward()
    """
    _check_rows(logits, tokens, mask, kept_ids, ops)
    if chunk_rows is not None:
        chunk_rows = values.integer("chunk_rows", chunk_rows, 1)
    temperature = _by_row(temperature, logits)
    if head is None:
        return _replay(logits, None, chunk_rows, ops, tokens, temperature, mask, kept_ids)
    given = {"tokens": tokens, "temperature": temperature, "mask": mask, "kept_ids": kept_ids}
    num_dims, num_rows = tokens.dim(), tokens.numel()
    hidden = logits.reshape(num_rows, logits.shape[-1])
    flat = {name: x.reshape(num_rows, *x.shape[num_dims:]) for name, x in given.items() if x is not None}
    if (layer := _as_layer(head)) is None:
        logprobs, entropy = _through_function(hidden, head, chunk_rows or _CALLED_ROWS, ops, flat)
    else:
        logprobs, entropy = _replay(_ready_for(layer, hidden), layer, chunk_rows, ops, **flat)
    return logprobs.view(tokens.shape), entropy.view(tokens.shape)


def _replay(
    inputs: Tensor,
    layer: Layer | None,
    chunk_rows: int | None,
    ops: Ops | None,
    tokens: Tensor,
    temperature: Tensor,
    mask: Tensor | None = None,
    kept_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`inputs` are the logits, or the layer's hidden states."""
    vocab_size = inputs.shape[-1] if layer is None else layer.weight.shape[0]
    _check_kept(mask, kept_ids, vocab_size)
    # The backward pass gets copies of its own. Autograd cannot save a tensor that was made under `inference_mode`, and
    # a later step may write over a `StepOutput`.
    tokens = tokens.long().masked_fill(~in_vocabulary(tokens, vocab_size), -1)
    is_greedy = ~(temperature >= GREEDY_BELOW)
    if mask is not None:
        mask = torch.where(is_greedy[..., None], _ALL_BITS, mask).contiguous()
    elif kept_ids is not None:
        places = None
        if layer is not None:
            layer, places = _needed_first(layer, kept_ids, needs_all=(is_greedy & (tokens >= 0)).any())
            tokens = torch.where(tokens < 0, tokens, places[tokens.clamp(min=0)])
        mask = mask_of(kept_ids, vocab_size, places).masked_fill_(is_greedy[..., None], _ALL_BITS)
    rows = Rows(tokens.contiguous(), divisors_of(temperature).contiguous(), mask)
    fields = [None] * len(Layer._fields) if layer is None else layer
    logprobs, entropy = Replay.apply(chunk_rows, ops, inputs, *fields, *rows)  # type: ignore[no-untyped-call]
    return logprobs, entropy


def _needed_first(layer: Layer, kept_ids: Tensor, needs_all: Tensor) -> tuple[Layer, Tensor]:
    """Return the layer with the tokens that some row keeps as its first columns, and the column of each token."""
    is_needed = listed_tokens(kept_ids, layer.weight.shape[0]) | needs_all
    tokens, needed_so_far = torch.arange(len(is_needed), device=is_needed.device), is_needed.cumsum(0)
    places = torch.where(is_needed, needed_so_far - 1, needed_so_far[-1] + tokens - needed_so_far)
    return Layer(layer.weight, layer.bias, tokens.scatter(0, places, tokens), is_needed.sum()), places


def _as_layer(head: Any) -> Layer | None:
    """Return the weights of a head that does nothing but multiply by them. Any other head must be called."""
    if isinstance(head, Tensor):
        return Layer(head, None)
    if not callable(head):
        raise TypeError(f"head must be a torch.nn.Linear, its weight or a function, not {type(head).__name__}")
    # Adapters, offloading and FSDP work through subclasses, hooks or a replaced `forward`.
    if type(head) is not torch.nn.Linear or "forward" in head.__dict__ or any(getattr(head, name) for name in _HOOKS):
        return None
    return Layer(head.weight, head.bias) if type(head.weight) in (Tensor, torch.nn.Parameter) else None


def _ready_for(layer: Layer, hidden: Tensor) -> Tensor:
    """Check the hidden states, and return them in the dtype in which the layer would multiply them."""
    weight, device_type = layer.weight, hidden.device.type
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[1] or weight.shape[0] == 0:
        raise ValueError(
            f"head's weight has shape {list(weight.shape)}, but these hidden states need [V, {hidden.shape[1]}]"
        )
    if weight.device != hidden.device:
        raise ValueError(f"head is on {weight.device}, but the hidden states are on {hidden.device}")
    can_cast = weight.dtype in t.LOGIT_DTYPES and hidden.dtype in t.LOGIT_DTYPES and device_type != "meta"
    if can_cast and torch.is_autocast_enabled(device_type):
        return hidden.to(torch.get_autocast_dtype(device_type))
    if weight.dtype != hidden.dtype:
        raise TypeError(f"head's weight is {weight.dtype}, but the hidden states are {hidden.dtype}")
    return hidden


def _through_function(
    hidden: Tensor, head: Any, chunk_rows: int, ops: Ops | None, given: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Call the head on a chunk of rows at a time. Autograd calls it again in the backward pass."""

    def of_chunk(states: Tensor, *by_row: Tensor) -> tuple[Tensor, Tensor]:
        logits = head(states)
        if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != len(states):
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise TypeError(f"head must turn [n, D] hidden states into [n, V] logits, but it gave {found}")
        if states.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
            raise ValueError("head gave logits without a gradient: pass the torch.nn.Linear or its weight instead")
        return _replay(logits, None, None, ops, **dict(zip(given, by_row, strict=True)))

    from torch.utils.checkpoint import checkpoint  # On torch 2.6 it imports SymPy, which would slow every start.

    chunks = zip(hidden.split(chunk_rows), *(each.clone().split(chunk_rows) for each in given.values()), strict=True)
    results = [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat([logprobs for logprobs, _ in results]), torch.cat([entropy for _, entropy in results])


def _check_rows(logits: Tensor, tokens: Tensor, mask: Tensor | None, kept_ids: Tensor | None, ops: Any) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.shape[-1:] in ((), (0,)):
        raise TypeError(f"logits must be a floating-point tensor of shape [..., V], not {logits!r:.80}")
    if ops is not None and not isinstance(ops, Ops):
        raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
    if mask is not None and kept_ids is not None:
        raise ValueError("mask and kept_ids are two forms of the same thing: pass only one of them")
    _check_tensor("tokens", tokens, t.INDEX_DTYPES, logits)
    rows = list(logits.shape[:-1])
    if list(tokens.shape) != rows:
        raise ValueError(f"tokens has shape {list(tokens.shape)}, but these logits need {rows}")
    for name, tensor, dtypes in (("mask", mask, (torch.int32,)), ("kept_ids", kept_ids, t.INDEX_DTYPES)):
        if tensor is not None:
            _check_tensor(name, tensor, dtypes, logits)
            if tensor.dim() == 0 or list(tensor.shape[:-1]) != rows:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs one row for each of {rows} tokens")


def _check_kept(mask: Tensor | None, kept_ids: Tensor | None, vocab_size: int) -> None:
    words = t.words_for(vocab_size)
    # An output layer may be padded beyond the sampler's vocabulary, but the padding is never half of it.
    if mask is not None and not words // 2 < mask.shape[-1] <= words:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but these logits need {[*mask.shape[:-1], words]}. "
            "A mask holds one bit for each token, and is not a list of ids: pass those as kept_ids"
        )
    if kept_ids is not None and on_host(kept_ids) and kept_ids.numel() and int(kept_ids.max()) >= vocab_size:
        raise ValueError(f"kept_ids holds the id {int(kept_ids.max())}, but there are only {vocab_size} tokens")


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
