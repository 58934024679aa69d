"""What `generate` knows and does not tell a logits processor, read from its frames.

A `custom_generate` callable is told the settings and the padding, but loses the streamer and the tokenizer that stop
strings need, and must bring its own loop. So no supported hook does the job.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import transformers
from torch import Tensor

Locals = Mapping[str, Any]

_OF_THE_LOOP = ("self", "logits_processor", "stopping_criteria", "generation_config", "model_kwargs")
# Whisper starts its positions anew for each segment and each attempt at it. These keep their noise apart.
_ATTEMPT_POSITIONS, _SEGMENT_POSITIONS = 2**10, 2**16


def _locals_of(function: str, *names: str) -> Locals | None:
    """Of the nearest caller that has this name and these variables."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and all(name in frame.f_locals for name in names):
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


def decoding_loop(processor: object) -> Locals:
    loop = _locals_of("_sample", *_OF_THE_LOOP)
    if loop is None or processor not in loop["logits_processor"] or loop["generation_config"].is_assistant:
        raise ValueError(
            "PortableSampling works in the logits_processor list of transformers 5's generate, when it samples or is "
            "greedy: not in beam search, assisted decoding or a loop of your own"
        )
    return loop


class Batch(NamedTuple):
    """The rows, as the user's call numbers them."""

    prompts: int
    copies: int
    #: For each row: `prompt * copies + copy`, and what to add to its positions.
    numbers: list[int]
    offsets: list[int]


def batch_of(loop: Locals, rows: int) -> Batch:
    """Whisper copies its inputs itself, and decodes those that are not done, a segment at a time."""
    call = _locals_of("generate", "batch_size", "num_return_sequences", "batch_idx_map", "seek")
    attempt = _locals_of("generate_with_fallback", "fallback_index_map", "fallback_idx", "temperatures")
    if call is None or attempt is None or call["self"] is not loop["self"]:
        copies = loop["generation_config"].num_return_sequences or 1
        return Batch(rows // copies, copies, list(range(rows)), [0] * rows)
    numbers = [call["batch_idx_map"][row] for row in attempt["fallback_index_map"]]
    numbers += [0] * (rows - len(numbers))  # Padding, for a static cache.
    retries = sum(map(bool, attempt["temperatures"][: attempt["fallback_idx"]]))  # A greedy attempt used no noise.
    starts = call["seek"].tolist()
    offsets = [starts[number] * _SEGMENT_POSITIONS + retries * _ATTEMPT_POSITIONS for number in numbers]
    return Batch(call["batch_size"], call["num_return_sequences"] or 1, numbers, offsets)


def has_codebooks(loop: Locals) -> bool:
    """Whether several rows together make one sequence, as in MusicGen."""
    model = loop["self"]
    return any(getattr(part, "num_codebooks", 1) > 1 for part in (model, getattr(model, "decoder", None)))


def hidden_tokens(loop: Locals, input_ids: Tensor) -> Tensor:
    """By row, what to add to the width of `input_ids`: embedded and cached tokens count, and padding does not."""
    inputs, decoder_only = loop["model_kwargs"], not loop["self"].config.is_encoder_decoder
    mask, widths = inputs.get("attention_mask" if decoder_only else "decoder_attention_mask"), [input_ids.shape[1]]
    if decoder_only and (embedded := inputs.get("inputs_embeds")) is not None:
        widths.append(embedded.shape[1])
    if isinstance(mask, Tensor):
        widths.append(mask.shape[1] - 1)  # It already has a column for the token to come.
    elif decoder_only:  # A mask of ones is dropped.
        widths.append(getattr(loop["generation_config"], "_mask_length", None) or 0)
    elif (cache := inputs.get("cache", inputs.get("past_key_values"))) is not None:
        widths.append(int(cache.get_seq_length()))
    hidden = input_ids.new_full((len(input_ids),), max(widths) - input_ids.shape[1])
    return hidden - (mask == 0).sum(dim=1).to(hidden.device) if isinstance(mask, Tensor) else hidden


def refuse_paged_cache(kind: type) -> None:
    """With a paged cache, `generate` calls `generate_batch` and never looks at its logits processors."""
    owner: Any = transformers.GenerationMixin
    generate_batch: Callable[..., Any] = owner.generate_batch

    @functools.wraps(generate_batch)
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = _locals_of("generate", "logits_processor") or {}
        if any(isinstance(processor, kind) for processor in call.get("logits_processor") or ()):
            raise ValueError('cache_implementation="paged" ignores logits_processor, so PortableSampling cannot draw')
        return generate_batch(*args, **kwargs)

    owner.generate_batch = checked
