"""Turns transformers' logits warpers, such as `TopKLogitsWarper`, into a `SlotState`."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ...ops.rows import BANNED
from ...ops.state import SlotState

#: For each setting, its warper and the attribute that holds its value. `generate` appends them in this order.
_WARPERS = {
    "temperature": (transformers.TemperatureLogitsWarper, "temperature"),
    "top_k": (transformers.TopKLogitsWarper, "top_k"),
    "top_p": (transformers.TopPLogitsWarper, "top_p"),
    "min_p": (transformers.MinPLogitsWarper, "min_p"),
    "typical_p": (transformers.TypicalLogitsWarper, "mass"),
}


def split_warpers(processors: list[Any]) -> tuple[list[Any], dict[str, float]]:
    """Take the warpers that the ops replace off the end of the list. Return the other processors and the settings.

    A warper that comes before any other kind of processor stays in the list, so the order does not change.
    """
    others, settings = list(processors), {}
    for name, (warper_type, attribute) in reversed(_WARPERS.items()):
        if others and type(last := others[-1]) is warper_type:
            if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", BANNED) != BANNED:
                break
            if "typical_p" in settings and (name == "top_p" or (name == "top_k" and last.top_k == 1)):
                break  # The ops break ties differently in these two cuts, and typical-p would magnify the difference.
            settings[name] = getattr(others.pop(), attribute)
    if settings.get("min_p") == 0:
        del settings["min_p"]
    return others, settings


def state_of(settings: dict[str, float], seeds: Tensor, vocab_size: int) -> SlotState:
    """Return a state in which every row has these settings."""
    tables: dict[str, Any] = {}
    for name, value in ({"temperature": 1.0} | settings).items():
        if name == "top_k":
            tables[name] = torch.full_like(seeds, min(value, vocab_size), dtype=torch.int32)
        else:
            tables[name] = torch.full_like(seeds, value, dtype=torch.float32)
    stages = {"typical_p": {"typical_p": tables.pop("typical_p")}} if "typical_p" in tables else None
    return SlotState(seeds=seeds, stages=stages, **tables)
