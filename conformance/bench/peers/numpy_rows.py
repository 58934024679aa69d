"""NumPy, a row at a time so that the row stays in cache. Only the tokens that the cuts leave are exponentiated."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from portable_sampling import SamplingParams
from portable_sampling.ops.rows import BANNED

from ..routes import Route
from ..workload import LENGTH, Workload
from . import Peer

Row = NDArray[np.float32]


def _reading(w: Workload, copy: bool) -> Callable[[int], Row]:
    """A row as float32. NumPy has no bfloat16, so torch converts it, into a buffer that the rows share."""
    if w.logits.dtype == torch.float32 and not copy:
        return list(w.logits.numpy()).__getitem__
    rows, buffer = w.logits.unbind(), torch.empty(w.vocab_size)
    values = buffer.numpy()

    def read(index: int) -> Row:
        buffer.copy_(rows[index])
        return values

    return read


def _masking(w: Workload) -> Callable[[int, Row], None]:
    mask = w.mask.numpy().view(np.uint8)

    def ban(index: int, row: Row) -> None:
        row[np.flatnonzero(np.unpackbits(~mask[index], count=len(row), bitorder="little").view(bool))] = BANNED

    return ban


def _penalize(p: SamplingParams, row: Row, ids: NDArray[np.intp], count: NDArray[np.integer]) -> None:
    values = row[ids]
    values = np.where(values > 0, values / p.repetition_penalty, values * p.repetition_penalty)
    row[ids] = values - p.frequency_penalty * count - p.presence_penalty * (count > 0)


def _penalizing(w: Workload) -> Callable[[int, Row], None]:
    seen, counts = [np.unique(tokens).astype(np.intp) for tokens in w.history[:, :LENGTH].numpy()], w.counts.numpy()

    def penalize(index: int, row: Row) -> None:
        p, ids = w.params[index], seen[index]
        if (p.repetition_penalty, p.frequency_penalty, p.presence_penalty) != (1, 0, 0):
            _penalize(p, row, ids, counts[index][ids])

    return penalize


def penalizing_windows(w: Workload) -> Callable[[int, Row], None]:
    """For windows that lie within the output."""
    texts = zip(w.history[:, :LENGTH].long().numpy(), w.params, strict=True)
    windows = [np.unique(text[LENGTH - (p.penalty_last_n or 0) :], return_counts=True) for text, p in texts]
    return lambda index, row: _penalize(w.params[index], row, *windows[index])


def by_row(
    w: Workload, draws: Sequence[Callable[[Row], int]], *edits: Callable[[int, Row], None]
) -> Callable[[], Tensor]:
    """Each row's own draw, after the mask, the penalties and these edits."""
    stages = [make(w) for name, make in (("mask", _masking), ("repetition", _penalizing)) if name in w.uses]
    stages += edits
    read, tokens = _reading(w, copy=bool(stages)), torch.empty(w.num_rows, dtype=torch.int64)
    drawn = tokens.numpy()

    def draw() -> Tensor:
        for index, draw_row in enumerate(draws):
            row = read(index)
            for stage in stages:
                stage(index, row)
            drawn[index] = draw_row(row)
        return tokens

    return draw


def stepping(w: Workload, draw: Route) -> Route:
    """A draw, after which the tokens are recorded."""
    history, lengths, counts, requests = w.history.numpy(), w.lengths.numpy(), w.counts.numpy(), np.arange(w.batch)

    def step() -> Tensor:
        tokens: Tensor = draw.call()
        history[requests, lengths] = ids = tokens.numpy()
        counts[requests, ids] += 1
        np.add(lengths, 1, out=lengths)
        return tokens

    return Route(draw.name, step, ("history", "lengths", "counts"))


def _running_mass(values: Row, best: float, temperature: float) -> Row:
    weights = values - best
    if temperature != 1:
        weights *= 1 / temperature
    return np.cumsum(np.exp(weights, out=weights), out=weights)


def _cutoff(p: SamplingParams, row: Row) -> float:
    """The lowest logit kept. Values are sorted without their ids, which NumPy does several times faster."""
    if p.min_p:
        return float(row.max()) + p.temperature * math.log(p.min_p)
    ranked = np.sort(np.partition(row, -p.top_k)[-p.top_k :] if p.top_k else row)[::-1]
    mass = _running_mass(ranked, ranked[0], p.temperature)
    return float(ranked[mass.searchsorted(p.top_p * mass[-1])])


def _pick(values: Row, temperature: float, uniform: float) -> int:
    mass = _running_mass(values, values.max(), temperature)
    return int(mass.searchsorted(mass[-1] * (1 - uniform)))


def _draw(p: SamplingParams, uniform: Callable[[], float], row: Row) -> int:
    if p.temperature == 0:
        return int(row.argmax())
    if not (p.top_k or p.min_p or p.top_p < 1):
        return _pick(row, p.temperature, uniform())
    ids = np.flatnonzero(row >= _cutoff(p, row))
    return int(ids[_pick(row[ids], p.temperature, uniform())])


class NumPy(Peer):
    name = "numpy"
    allocates_with_torch = False

    def sample(self, w: Workload) -> Iterator[Route]:
        if not w.case.drafts:
            uniform = np.random.default_rng(0).random
            yield Route("by row", by_row(w, [partial(_draw, params, uniform) for params in w.params]))

    gumbel_sample = sample

    def step(self, w: Workload) -> Iterator[Route]:
        return (stepping(w, route) for route in self.sample(w))

    def apply_top_k_top_p(self, w: Workload) -> Iterator[Route]:
        def cut() -> None:
            for index, row in enumerate(rows):
                cutoff = torch.tensor(_cutoff(w.params[index], read(index)), dtype=row.dtype)
                torch.threshold_(row, float(cutoff.nextafter(lowest)), BANNED)

        read, rows, lowest = _reading(w, copy=False), w.logits.unbind(), w.logits.new_tensor(BANNED)
        yield Route("by row, torch's threshold", cut, ("logits",))

    def sampling_mask(self, w: Workload) -> Iterator[Route]:
        def packed() -> Tensor:
            words = np.zeros((w.num_rows, -(-w.vocab_size // 32)), np.int32)
            for index, row in enumerate(map(read, range(w.num_rows))):
                bits = np.packbits(row >= _cutoff(w.params[index], row), bitorder="little")
                words[index].view(np.uint8)[: len(bits)] = bits
            return torch.from_numpy(words)

        read = _reading(w, copy=False)
        yield Route("by row, packbits", packed)


PEER = NumPy
