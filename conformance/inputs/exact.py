"""Inputs that are bit-identical on every machine: integer arithmetic and correctly rounded operations only."""

import hashlib
import math
from collections.abc import Sequence
from decimal import Context
from typing import Any

import numpy as np
import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import named_tensors

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IN_CACHE = 2**14  # Words. A long run of them is several times quicker to make in parts.


class Random:
    """SplitMix64, seeded by a label. torch's and numpy's own generators may change between releases."""

    def __init__(self, label: str) -> None:
        self._key = np.uint64(int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "little"))
        self._used = 0

    def words(self, *shape: int) -> Tensor:
        """int64 over its whole range."""
        count = math.prod(shape)
        x = np.arange(self._used, self._used + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._key
        self._used += count
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x ^= x >> np.uint64(shift)
            x *= np.uint64(factor)
        x ^= x >> np.uint64(31)
        return torch.from_numpy(x.view(np.int64)).reshape(shape)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """int64 from `low` up to, and not including, `high`."""
        return self.words(*shape) % (high - low) + low

    def chance(self, probability: float, *shape: int) -> Tensor:
        return self.integers(0, 2**32, *shape) < int(probability * 2**32)

    def choice(self, values: Sequence[Any] | Tensor, *shape: int) -> Tensor:
        return torch.as_tensor(values)[self.integers(0, len(values), *shape)]

    def permutation(self, count: int) -> Tensor:
        return self.words(count).argsort(stable=True)

    def deal(self, values: Sequence[Any], count: int) -> Tensor:
        """Like `choice`, but no value comes twice before every one has come once: small batches stay varied."""
        order = self.permutation(len(values))[torch.arange(count) % len(values)]
        return torch.as_tensor(values)[order[self.permutation(count)]]

    def bell(self, *shape: int) -> Tensor:
        """Exact float32 in (-4, 4) with a standard deviation of 1.15: the sum of four uniform numbers."""
        values = torch.empty(math.prod(shape), dtype=torch.float32)
        for part in values.split(_IN_CACHE):
            words = self.words(len(part))
            pairs = (words & 0xFFFF0000FFFF) + (words >> 16 & 0xFFFF0000FFFF)
            part.copy_(pairs.int() + (pairs >> 32).int() - 131070)
        return values.div_(32768).view(shape)


def logs(probabilities: Sequence[float]) -> list[float]:
    """Correctly rounded logarithms, which the C library's are not."""
    context = Context(prec=30)
    return [float(context.ln(context.create_decimal_from_float(float(p)))) for p in probabilities]


def bits(tensor: Tensor) -> Tensor:
    """The same bytes as integers, so that NaN equals itself and -0.0 differs from 0.0."""
    return tensor.view(_SAME_SIZE[tensor.element_size()])


def digest(arguments: Arguments) -> str:
    hashed = hashlib.sha256()
    for name, value in sorted(arguments.items()):
        for path, tensor in named_tensors(value, name):
            array = bits(tensor.contiguous()).numpy()
            hashed.update(f"{path}{list(tensor.shape)}".encode() + array.astype(f"<i{array.itemsize}").tobytes())
    return hashed.hexdigest()[:16]
