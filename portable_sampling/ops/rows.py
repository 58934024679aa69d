"""Helpers that the references share, for reading rows, lists and drafts.

Most of them read values on the host. Code that runs on a device uses `portable_sampling.batched`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

BANNED = float("-inf")
LARGEST = torch.finfo(torch.float32).max
GREEDY_BELOW = torch.tensor(1e-5, dtype=torch.float32, device="cpu").item()
#: A higher temperature counts as this one, so that its reciprocal is a normal float32.
MAX_TEMPERATURE = 1e30


def clean(logits: Tensor) -> Tensor:
    """Convert logits to float32, with NaN as -inf and +inf as the largest finite value."""
    return logits.float().nan_to_num(nan=BANNED, posinf=LARGEST, neginf=BANNED)


def is_greedy(temperature: float) -> bool:
    return not temperature >= GREEDY_BELOW  # NaN is greedy too.


def scores(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """`(logit - best) / temperature` for one row, in float64. A row in which every token is banned stays all -inf."""
    values = clean(logits).double()
    return (values - values.max().clamp(min=-LARGEST)) / min(temperature, MAX_TEMPERATURE)


def live_rows(slots: Tensor, table: Tensor) -> Iterator[tuple[int, int]]:
    """Yield (row, slot) for each row whose slot is in the table. The other rows are padding."""
    return ((row, slot) for row, slot in enumerate(slots.tolist()) if 0 <= slot < len(table))


def listed(table: Tensor, counts: Tensor, slot: int) -> Tensor:
    """The entries of one slot's list that are in use."""
    return table[slot, : max(int(counts[slot]), 0)]


def in_vocabulary(ids: Tensor, vocab_size: int) -> Tensor:
    return (ids >= 0) & (ids < vocab_size)


def run_of(ids: Tensor, vocab_size: int) -> list[int]:
    """The ids before the first one outside the vocabulary."""
    length = int(in_vocabulary(ids, vocab_size).cumprod(0).sum())
    return ids[:length].tolist()


def request_rows(row_starts: Tensor, num_rows: int) -> list[range]:
    """The rows that each request owns."""
    starts = row_starts.clamp(0, num_rows).tolist()
    return [range(starts[request], starts[request + 1]) for request in range(len(starts) - 1)]


def paths_of(drafts: Tensor, parents: Tensor | None, vocab_size: int) -> dict[int, list[int]]:
    """Map each of one request's rows, numbered from 0, to the drafts that lead to it. Dead drafts are left out."""
    links = range(-1, len(drafts) - 1) if parents is None else parents.tolist()
    paths: dict[int, list[int]] = {0: []}
    for index, (draft, parent) in enumerate(zip(drafts.tolist(), links, strict=True)):
        if 0 <= draft < vocab_size and parent + 1 in paths:
            paths[index + 1] = [*paths[parent + 1], draft]
    return paths


def earlier_drafts(
    logits: Tensor, drafts: Tensor | None, row_starts: Tensor | None, parents: Tensor | None = None
) -> list[list[int]]:
    """List the drafts that come before each row. In a tree, a dead draft's row and an extra row have none."""
    earlier: list[list[int]] = [[] for _ in logits]
    if drafts is not None and row_starts is not None:
        for request, rows in enumerate(request_rows(row_starts, len(logits))):
            paths = paths_of(drafts[request], None if parents is None else parents[request], logits.shape[1])
            for step, row in enumerate(rows):
                earlier[row] = list(paths.get(step, paths[max(paths)] if parents is None else []))
    return earlier


def unpack_bits(words: Tensor, vocab_size: int) -> Tensor:
    """Return a flag for each token t, which is bit `t % 32` of word `t // 32`. Tokens past the last word are False."""
    bits = ((words[..., None] >> torch.arange(32, device=words.device)) & 1).flatten(-2)[..., :vocab_size]
    return torch.nn.functional.pad(bits, (0, vocab_size - bits.shape[-1])).bool()


def pack_bits(bits: Tensor) -> Tensor:
    """The inverse of `unpack_bits`."""
    padded = torch.nn.functional.pad(bits, (0, -bits.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return torch.sum(padded.long() << torch.arange(32, device=bits.device), dim=-1).int()


def example_ids(vocab_size: int, numbers: object) -> Tensor:
    """Spread small numbers over a vocabulary, as the int32 token ids of an op's example."""
    return (torch.tensor(numbers) * 389 % vocab_size).int()
