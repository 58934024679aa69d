"""Reads the settings and the padding of a `generate` call from its stack frames.

transformers tells a logits processor neither. It does tell a `custom_generate` callable, but that must bring its own
decoding loop, and it gets neither the streamer nor the tokenizer that stop strings need.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Locals = Mapping[str, Any]

_LOOP_VARIABLES = ("self", "logits_processor", "stopping_criteria", "generation_config", "model_kwargs")
# Whisper restarts its positions for each segment and each retry. These offsets give each its own noise.
_ATTEMPT_POSITIONS, _SEGMENT_POSITIONS = 2**10, 2**16


def locals_of(function: str, *names: str) -> Locals | None:
    """Return the local variables of the nearest caller that has this name and these variables."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and all(name in frame.f_locals for name in names):
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


def loop_of(processor: object, function: str) -> Locals | None:
    """Return the local variables of the nearest decoding loop with this name, if `processor` is in that loop's list."""
    loop = locals_of(function, *_LOOP_VARIABLES)
    return loop if loop is not None and processor in loop["logits_processor"] else None


class PipelinePlace(NamedTuple):
    """A `pipeline` that gets several prompts calls `generate` once for each batch of them."""

    #: How many prompts went to the earlier calls.
    earlier: int
    #: How many prompts there are in all. It is None if they come from a generator, or are split into chunks.
    total: int | None


def place_in_pipeline() -> PipelinePlace | None:
    """Return where this call of `generate` stands among a pipeline's prompts, or None outside a pipeline's loop."""
    step = locals_of("__next__", "self")
    if step is None or not type(batches := step["self"]).__module__.startswith("transformers.pipelines"):
        return None
    prompts = batches.loader.dataset
    total = None if isinstance(prompts, torch.utils.data.IterableDataset) else len(prompts)
    return PipelinePlace((batches.iterator._num_yielded - 1) * batches.loader.batch_size, total)


class Batch(NamedTuple):
    """How the rows of a decoding loop relate to the prompts of the user's call."""

    prompts: int
    #: The value of `num_return_sequences`.
    copies: int
    #: The number of rows that make one sequence. It is more than 1 in audio models such as MusicGen.
    codebooks: int
    #: Each row's number in the user's call, which is `(prompt * copies + copy) * codebooks + codebook`.
    numbers: list[int]
    #: What to add to each row's positions.
    offsets: list[int]


def batch_of(loop: Locals, rows: int) -> Batch:
    """Describe the rows that the loop is decoding."""
    call = locals_of("generate", "batch_size", "num_return_sequences", "batch_idx_map", "seek")
    attempt = locals_of("generate_with_fallback", "fallback_index_map", "fallback_idx", "temperatures")
    if call is None or attempt is None or call["self"] is not loop["self"]:
        copies, codebooks = loop["generation_config"].num_return_sequences or 1, _codebooks(loop["self"])
        return Batch(rows // (copies * codebooks), copies, codebooks, list(range(rows)), [0] * rows)
    return _whisper_batch(call, attempt, rows)


def _codebooks(model: Any) -> int:
    return max(getattr(part, "num_codebooks", 1) for part in (model, getattr(model, "decoder", None)))


def _whisper_batch(call: Locals, attempt: Locals, rows: int) -> Batch:
    """Whisper copies its inputs itself. It then runs one loop for each segment, on the rows that are not done."""
    numbers = [call["batch_idx_map"][row] for row in attempt["fallback_index_map"]]
    numbers += [0] * (rows - len(numbers))  # A static cache adds padding rows.
    retries = sum(map(bool, attempt["temperatures"][: attempt["fallback_idx"]]))  # A greedy attempt used no noise.
    starts = call["seek"].tolist()
    offsets = [starts[number] * _SEGMENT_POSITIONS + retries * _ATTEMPT_POSITIONS for number in numbers]
    return Batch(call["batch_size"], call["num_return_sequences"] or 1, 1, numbers, offsets)


def padding_of(loop: Locals, input_ids: Tensor, before_forward: bool) -> tuple[Tensor, Tensor]:
    """Return which entries of `input_ids` are padding, and what to add to its width to get each row's position.

    A position counts embedded and cached tokens, which `input_ids` may lack. It does not count padding.

    Args:
        before_forward: True if the model has not run yet. After that, the mask has a column for the token to come.
    """
    inputs, decoder_only = loop["model_kwargs"], not loop["self"].config.is_encoder_decoder
    mask, widths = inputs.get("attention_mask" if decoder_only else "decoder_attention_mask"), [input_ids.shape[1]]
    is_padding, padding = input_ids.new_zeros(input_ids.shape, dtype=torch.bool), input_ids.new_zeros(len(input_ids))
    if decoder_only and (embedded := inputs.get("inputs_embeds")) is not None:
        widths.append(embedded.shape[1])
    if isinstance(mask, Tensor):
        is_masked = (mask if before_forward else mask[:, :-1]).to(input_ids.device) == 0
        widths.append(is_masked.shape[1])
        padding = is_masked.sum(dim=1)
        if shared := min(is_masked.shape[1], input_ids.shape[1]):
            is_padding[:, -shared:] = is_masked[:, -shared:]
    elif decoder_only:  # transformers drops a mask that is all ones, and keeps only its length.
        widths.append(getattr(loop["generation_config"], "_mask_length", None) or 0)
    elif (cache := inputs.get("cache", inputs.get("past_key_values"))) is not None:
        widths.append(int(cache.get_seq_length()))
    return is_padding, max(widths) - input_ids.shape[1] - padding
