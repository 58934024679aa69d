"""The logits processor that a user passes to `generate`."""

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor

from ...registry.api import Ops
from ..devices import ops_for
from . import frames, warpers
from .continuous_batching import refuse_in_generate_batch
from .draw import Draw, ScoreReport
from .seeds import Seeds


class PortableSampling(transformers.LogitsProcessor):  # type: ignore[misc]
    """Makes `generate` draw through the ops, with the settings of its `GenerationConfig`. It can be reused and shared.

    Args:
        seed: one seed for the whole call, or a list with one for each prompt or each returned sequence. Where one seed
            serves several rows, row i of them gets `derive_seed(seed, i)`, so no two of them share their noise.
            None or -1, alone or in the list, takes a seed from torch's generator, which `set_seed` controls.
        ops: the result of `select`. The default is the best backend for the device of the scores.

    Example:
        model.generate(**inputs, do_sample=True, top_p=0.9, logits_processor=[PortableSampling(seed=7)])
    """

    def __init__(self, seed: int | Sequence[int | None] | Tensor | None = None, *, ops: Ops | None = None) -> None:
        if not isinstance(ops, Ops | None):
            raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
        self._seeds, self._ops = Seeds(seed), ops

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Run the first step of a `generate` call, and set up the later ones.

        Each call has its own list of processors. A `Draw` replaces this processor and all that follow it in that list.
        """
        loop = frames.decoding_loop(self)
        processors, config = loop["logits_processor"], loop["generation_config"]
        place = processors.index(self)
        later = processors[place + 1 :]
        if any(isinstance(processor, PortableSampling) for processor in later):
            raise ValueError("logits_processor holds more than one PortableSampling")
        normalizes = bool(later) and type(later[-1]) is transformers.LogitNormalization
        if normalizes:
            later = later[:-1]

        # Under classifier-free guidance, `scores` may still have two rows for each row of `input_ids`.
        batch = frames.batch_of(loop, len(input_ids))
        self._seeds.check(batch)
        if config.do_sample:
            later, settings = warpers.split_warpers(later)
            seeds = self._seeds.by_row(batch)
        else:
            settings, seeds = {"temperature": 0.0}, [0] * len(input_ids)
        state = warpers.state_of(settings, torch.tensor(seeds, device=scores.device), scores.shape[1])
        offsets = frames.position_offsets(loop, input_ids) + input_ids.new_tensor(batch.offsets)
        draw = Draw(self._ops or ops_for(scores.device), state, offsets, later)
        if config.output_scores:
            draw.report = ScoreReport(normalizes)
            loop["stopping_criteria"].insert(0, draw.report)
        processors[place:] = [draw]  # transformers is iterating over this list, and will now stop after this call.
        return draw(input_ids, scores)


refuse_in_generate_batch(PortableSampling)
