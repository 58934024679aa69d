"""The tables in which a sampler keeps each request's settings for one stage."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..stages.base import BaseStage, Table
from .config import Config
from .delivery.transfer import upload
from .packed_tables import PackedTables
from .params import SamplingParams

_NEUTRAL = SamplingParams()


class StageTables:
    """The entries follow from a request's params alone, so they are written whenever a request gets a slot.

    The host remembers what each slot holds. Most requests leave most stages neutral, and then nothing is written.
    """

    def __init__(self, stage: BaseStage[Any], config: Config, device: torch.device) -> None:
        self._stage, self._config, self._device = stage, config, device
        with torch.inference_mode(False):  # Inference tensors could not be changed outside that mode.
            declared = {stage.switch: Table(torch.float32)} | stage.tables(config)
            self._packed = PackedTables(declared, config.max_requests, device)
            self.tensors = self._packed.tensors | {stage.switch: self._packed.with_spare_entry(stage.switch)}
        neutral = self.entries(_NEUTRAL, 0, is_used=False)
        self._packed.fill(self._upload(neutral))
        self._held: list[Mapping[str, Any] | None] = [neutral] * config.max_requests

    def entries(self, params: SamplingParams, prompt_length: int, is_used: bool) -> dict[str, Any]:
        return {**self._stage.entries(params, prompt_length, self._config), self._stage.switch: float(is_used)}

    def write(self, slot: int, entries: Mapping[str, Any]) -> None:
        if entries != self._held[slot]:
            self._held[slot] = None  # If the write is interrupted, the next one must not be skipped.
            self._packed.write(slot, self._upload(entries))
            self._held[slot] = entries

    def _upload(self, entries: Mapping[str, Any]) -> Tensor:
        return upload(torch.frombuffer(self._packed.encode(entries), dtype=torch.int32), self._device)
