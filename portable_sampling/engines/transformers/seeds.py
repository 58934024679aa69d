"""Gives each row of a `generate` call a seed of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...decode.params import SamplingParams
from ...seeds import derive_seed
from .frames import Batch, PipelinePlace


class Seeds:
    """The `seed` argument of `PortableSampling`."""

    def __init__(self, seed: int | Sequence[int | None] | Tensor | None) -> None:
        given = seed.tolist() if isinstance(seed, Tensor) else seed
        self._is_list = isinstance(given, list | tuple | range)
        listed: Any = given if self._is_list else [given]
        self._seeds = [SamplingParams(seed=one).seed for one in listed]

    def by_row(self, batch: Batch, place: PipelinePlace | None, samples: bool) -> list[int]:
        """Return each row's seed as a signed 64-bit int.

        Each given seed serves a run of consecutive rows. Row i of that run gets `derive_seed(seed, i)`.

        Args:
            place: None outside a pipeline. A pipeline's other batches count as part of this call.
            samples: False for greedy decoding, which takes nothing from torch's generator.
        """
        given, rows_per_prompt, first_row = self._seeds, batch.copies * batch.codebooks, 0
        if self._is_list:
            given = _checked(given, batch) if place is None else _part_for(given, batch, place)
        elif given == [None]:
            given = given * batch.prompts
        elif place is not None:
            first_row = place.earlier * rows_per_prompt
        if not samples:
            return [0] * len(batch.numbers)
        seeds = [int(torch.randint(2**62, (), device="cpu")) if seed is None else seed for seed in given]
        rows_per_seed = max(1, batch.prompts * rows_per_prompt // len(seeds))
        places = (divmod(number, rows_per_seed) for number in batch.numbers)
        return [(derive_seed(seeds[run], first_row + index) + 2**63) % 2**64 - 2**63 for run, index in places]


def _checked(seeds: list[int | None], batch: Batch) -> list[int | None]:
    """Refuse a list unless it has a seed for each prompt, each returned sequence or each row."""
    sequences = batch.prompts * batch.copies
    if len(seeds) not in (batch.prompts, sequences, sequences * batch.codebooks):
        raise ValueError(f"seed lists {len(seeds)} seeds for {batch.prompts} prompts")
    if len(seeds) > sequences:
        for start in range(0, len(seeds), batch.codebooks):
            named = [seed for seed in seeds[start : start + batch.codebooks] if seed is not None]
            if len(set(named)) < len(named):
                raise ValueError("the codebooks of one sequence must not share a seed: give one seed per prompt")
    return seeds


def _part_for(seeds: list[int | None], batch: Batch, place: PipelinePlace) -> list[int | None]:
    """Return this batch's part of the seeds. If the prompts cannot be counted, each of them has one seed."""
    each = 1 if place.total is None else len(_checked(seeds, batch._replace(prompts=place.total))) // place.total
    if len(seeds) < (end := place.earlier + batch.prompts):
        raise ValueError(f"seed lists {len(seeds)} seeds, but the pipeline has at least {end} prompts")
    return seeds[each * place.earlier : each * end]
