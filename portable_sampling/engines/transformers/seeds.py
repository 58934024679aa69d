"""Gives each row of a `generate` call a seed of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...decode.params import SamplingParams
from ...seeds import derive_seed
from .frames import Batch


class Seeds:
    """The `seed` argument of `PortableSampling`."""

    def __init__(self, seed: int | Sequence[int | None] | Tensor | None) -> None:
        given = seed.tolist() if isinstance(seed, Tensor) else seed
        self._is_list = isinstance(given, list | tuple | range)
        listed: Any = given if self._is_list else [given]
        self._seeds = [SamplingParams(seed=one).seed for one in listed]

    def check(self, batch: Batch) -> None:
        """Refuse a list unless it has a seed for each prompt, each returned sequence or each row."""
        sequences = batch.prompts * batch.copies
        if self._is_list and len(self._seeds) not in (batch.prompts, sequences, sequences * batch.codebooks):
            raise ValueError(f"seed lists {len(self._seeds)} seeds for {batch.prompts} prompts")
        if len(self._seeds) > sequences:
            for start in range(0, len(self._seeds), batch.codebooks):
                named = [seed for seed in self._seeds[start : start + batch.codebooks] if seed is not None]
                if len(set(named)) < len(named):
                    raise ValueError("the codebooks of one sequence must not share a seed: give one seed per prompt")

    def by_row(self, batch: Batch) -> list[int]:
        """Return each row's seed as a signed 64-bit int.

        Each given seed serves a run of consecutive rows. Row i of that run gets `derive_seed(seed, i)`.
        """
        given = self._seeds * batch.prompts if self._seeds == [None] else self._seeds
        seeds = [int(torch.randint(2**62, (), device="cpu")) if seed is None else seed for seed in given]
        rows_per_seed = max(1, batch.prompts * batch.copies * batch.codebooks // len(seeds))
        places = (divmod(number, rows_per_seed) for number in batch.numbers)
        return [(derive_seed(seeds[run], index) + 2**63) % 2**64 - 2**63 for run, index in places]
