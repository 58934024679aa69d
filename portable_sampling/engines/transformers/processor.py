"""The logits processor that a user passes to `generate`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import transformers
from torch import Tensor

from ...decode.params import SamplingParams
from ...registry.api import Ops
from . import frames, settings
from .assisted import serve_in_assisted_decoding
from .continuous_batching import refuse_in_generate_batch
from .draw import Draw
from .seeds import Seeds
from .tables import Tables


class PortableSampling(transformers.LogitsProcessor):  # type: ignore[misc]
    """Makes `generate` draw through the ops, with the settings of its `GenerationConfig`. It can be reused and shared.

    Args:
        seed: one seed for the whole call, or a list with one for each prompt or each returned sequence. Where one seed
            serves several rows, row i of them gets `derive_seed(seed, i)`, so no two of them share their noise.
            None or -1, alone or in the list, takes a seed from torch's generator, which `set_seed` controls.
        ops: the result of `select`. The default is the best backend for the device of the scores.
        tokenizer: with it, `dry_sequence_breakers` may hold text.
        **rules: the fields of `SamplingParams` for the built-in rules and the penalties, such as `dry_multiplier`.

    Example:
        model.generate(**inputs, do_sample=True, top_p=0.9, logits_processor=[PortableSampling(7, dry_multiplier=0.8)])
    """

    def __init__(
        self,
        seed: int | Sequence[int | None] | Tensor | None = None,
        *,
        ops: Ops | None = None,
        tokenizer: Any = None,
        **rules: Any,
    ) -> None:
        if not isinstance(ops, Ops | None):
            raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
        self._seeds, self._ops, self._rules = Seeds(seed), ops, settings.rules_of(rules, tokenizer)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Run the first step of a `generate` call, and set up the later ones.

        Each call has its own list of processors. A `Draw` replaces this processor and all that follow it in that list.
        """
        if (loop := frames.loop_of(self, "_sample")) is None or loop["generation_config"].is_assistant:
            raise ValueError(
                "PortableSampling works in the logits_processor list of transformers 5's generate, when it samples or "
                "is greedy: not in beam search or a loop of your own"
            )
        draw = self.draw_for(loop, input_ids, before_forward=False)
        draw.replace_in(loop, self)  # transformers is iterating over that list, and will now stop after this call.
        return draw(input_ids, scores)

    def draw_for(self, loop: frames.Locals, input_ids: Tensor, before_forward: bool) -> Draw:
        """Return the `Draw` that does the work of this processor, and of all that follow it in the loop's list."""
        processors, samples = loop["logits_processor"], loop["generation_config"].do_sample
        later = processors[processors.index(self) + 1 :]
        if any(isinstance(processor, PortableSampling) for processor in later):
            raise ValueError("logits_processor holds more than one PortableSampling")
        normalizes = bool(later) and type(later[-1]) is transformers.LogitNormalization
        if normalizes:
            later = later[:-1]
        if samples:
            later, params = settings.split_warpers(later, self._rules)
        else:
            params = dataclasses.replace(self._rules or SamplingParams(), temperature=0)

        # Under classifier-free guidance, the scores may still have two rows for each row of `input_ids`.
        batch = frames.batch_of(loop, len(input_ids))
        seeds = self._seeds.by_row(batch, frames.place_in_pipeline(), samples)
        is_padding, offsets = frames.padding_of(loop, input_ids, before_forward)
        tables, earlier = Tables(params, seeds, is_padding), transformers.LogitsProcessorList(later)
        return Draw(self._ops, tables, offsets + input_ids.new_tensor(batch.offsets), earlier, normalizes)


serve_in_assisted_decoding(PortableSampling)
refuse_in_generate_batch(PortableSampling)
