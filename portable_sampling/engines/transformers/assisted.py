"""Serves assisted decoding and prompt lookup, with the same tokens as plain decoding gives.

transformers passes one list of logits processors to the drafter and to the verification. The verification gets a
`Draw`. Its one-hot scores make transformers accept exactly the drafts that equal the drawn tokens. The drafter gets a
list of its own.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from ..patching import call_instead
from . import frames
from .draw import Draw


def serve_in_assisted_decoding(processor_type: Any) -> None:
    """Set up the call when transformers makes its drafter, which is before any processor has run."""

    def make_drafter(make: Callable[..., Any], model: Any, *args: Any, **given: Any) -> Any:
        processors = given.get("logits_processor") or []
        ours = next((each for each in processors if isinstance(each, processor_type)), None)
        if ours is None or (loop := frames.loop_of(ours, "_assisted_decoding")) is None:
            return make(model, *args, **given)
        config = loop["generation_config"]
        if getattr(config, "assistant_ensemble_weight", None) is not None:
            raise ValueError("PortableSampling cannot honour assistant_ensemble_weight: it verifies drafts exactly")
        draw = ours.draw_for(loop, loop["input_ids"], before_forward=True)
        if config.prompt_lookup_num_tokens is None and given.get("assistant_tokenizer") is None:
            for_drafter = [*processors[: processors.index(ours)], _DraftDraw(draw)]
        else:  # Prompt lookup only asks which tokens are banned, and another tokenizer's ids share no noise with ours.
            for_drafter = [each for each in processors if each is not ours]
        draw.replace_in(loop, ours)
        return make(model, *args, **given | {"logits_processor": transformers.LogitsProcessorList(for_drafter)})

    call_instead(transformers.GenerationMixin, "_get_candidate_generator", make_drafter)


class _DraftDraw:
    """Draws the drafts with the target's own noise, so that a drafter which agrees with the target is accepted."""

    def __init__(self, target: Draw) -> None:
        self._draw = dataclasses.replace(target, tables=copy.copy(target.tables))  # Its device may be another.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if (loop := frames.loop_of(self, "_sample")) is not None:  # An assistant model runs a `generate` of its own.
            self._draw.replace_in(loop, self)
        return self._draw(input_ids, scores)
