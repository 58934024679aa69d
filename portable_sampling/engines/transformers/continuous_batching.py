"""Refuses `PortableSampling` under continuous batching, where transformers would ignore it without an error."""

from typing import Any

import transformers

from ..patching import call_before
from .frames import locals_of


def refuse_in_generate_batch(processor_type: type) -> None:
    """Make `generate_batch` raise if it is given a processor of this type.

    `generate(cache_implementation="paged")` calls `generate_batch` and does not pass its processors on. They are
    therefore also looked up in the caller's frame.
    """

    def check(*_: Any, logits_processor: Any = None, **__: Any) -> None:
        caller = locals_of("generate", "logits_processor") or {}
        given = logits_processor or caller.get("logits_processor") or ()
        if any(isinstance(each, processor_type) for each in (given if isinstance(given, list | tuple) else [given])):
            raise ValueError(
                'generate_batch and cache_implementation="paged" ignore logits_processor, so PortableSampling cannot '
                "draw. Call generate with another cache"
            )

    call_before(transformers.GenerationMixin, "generate_batch", check)
