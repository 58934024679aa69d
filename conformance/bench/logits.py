"""The rows that batches of logits are taken from."""

import functools
import warnings

import torch
from torch import Tensor

from ..reports.files import FileError, PathLike
from .results import Source

_DEVIATIONS = {"normal": 2.0, "flat": 1 / 64}
_DRAFT_NOISE = 0.5  # How far the drafter's logits are from the target's.
_MOST_ROWS = 1024
_MOST_CPU_LOGITS = 2**26


def read_model_logits(path: PathLike) -> Tensor:
    """At most the first 1,024 rows of a [rows, tokens] tensor that `torch.save` wrote."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rows = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror or error}") from None
    except Exception as error:
        raise FileError(path, f"is not a tensor written by torch.save ({type(error).__name__})") from None
    if not isinstance(rows, Tensor) or rows.dim() != 2 or not rows.is_floating_point() or not rows.numel():
        found = f"{rows.dtype} {list(rows.shape)}" if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
        raise FileError(path, f"must hold one floating-point tensor of shape [rows, tokens], not {found}")
    if not rows[:_MOST_ROWS].isfinite().all():
        raise FileError(path, "has NaN or infinite logits: save them as the model made them, before any masking")
    return rows[:_MOST_ROWS].detach()


def resized(rows: Tensor, vocab: int, generator: torch.Generator) -> Tensor:
    """Cut to the lowest ids, or widened with copies of the upper, rarer half of the ids, made 1 nat less likely."""
    width = rows.shape[1]
    if vocab <= width:
        return rows[:, :vocab]
    copied = torch.randint(width // 2, width, (vocab - width,), generator=generator).to(rows.device)
    return torch.cat([rows, rows.index_select(1, copied) - 1], dim=1)


class Pool:
    """Rows on the device, with a drafter's logits and its draft for each."""

    def __init__(self, source: Source, vocab: int, dtype: torch.dtype, device: torch.device, model: Tensor | None):
        self._generator = torch.Generator().manual_seed(0)
        if source == "model":
            assert model is not None
            count = _MOST_CPU_LOGITS // vocab if device.type == "cpu" else len(model)
            rows = resized(model[:count].to(device), vocab, self._generator)
        else:
            count = 32 if device.type == "cpu" else 256
            rows = torch.randn(count, vocab, generator=self._generator).to(device) * _DEVIATIONS[source]
        self.rows = rows.to(dtype).contiguous()

    @functools.cached_property
    def draft_rows(self) -> Tensor:
        noise = torch.randn(self.rows.shape[1], generator=self._generator).to(self.rows.device)
        return (self.rows + _DRAFT_NOISE * noise).to(self.rows.dtype)

    @functools.cached_property
    def drafts(self) -> Tensor:
        uniform = torch.rand(len(self.rows), 1, generator=self._generator).to(self.rows.device)
        below = self.draft_rows.softmax(dim=1, dtype=torch.float32).cumsum(dim=1) < uniform
        return below.sum(dim=1).clamp(max=self.rows.shape[1] - 1)
