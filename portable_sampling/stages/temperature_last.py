"""Temperature last: the cuts see temperature 1, as in llama.cpp's default order, and only the draw is tempered.

This stage has no op. Its table replaces the temperature in the cuts' ops, so it costs no pass of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import values
from ..ops.catalog import Arguments
from ..ops.rows import is_greedy
from ..ops.state import STATE_LAYOUTS
from .base import BaseStage, Limits, setting
from .call import TEMPERATURE_LAST


@dataclass(frozen=True, kw_only=True)
class TemperatureLastParams:
    #: The cuts weigh the tokens at temperature 1, and only the draw uses the request's temperature.
    temperature_last: bool = setting(False, values.flag)


class TemperatureLast(BaseStage[Any]):
    name = TEMPERATURE_LAST
    phase = "temperature"
    settings = TemperatureLastParams

    def __init__(self) -> None:
        super().__init__()
        self.own = {"cut_temperature": STATE_LAYOUTS["temperature"]}

    def entries(self, params: Any, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        is_last = params.temperature_last and not is_greedy(values.as_float32(params.temperature))
        return {"cut_temperature": 1.0 if is_last else params.temperature}

    def example(self, vocab_size: int) -> Arguments:
        return {"cut_temperature": torch.tensor([0.0, 1.0, 1.0, 1.0], dtype=torch.float32)}
