"""Known answers for Philox and for the random stream, so that a port can get its generator right before any op."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from portable_sampling.ops import stream

from ..inputs.exact import Random
from ..reports.files import write_document
from .index import STREAM, VERSION
from .recording import Recording

#: The vectors treat the generator as one more op.
PHILOX = "philox"
CASE = f"{PHILOX}/hard/known-answers"

_FORMAT = "portable-sampling random stream"
# Random123's known answers for Philox4x32-10: counter, key, output.
_PUBLISHED = (
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
)
_FURTHER_ROWS = 61
# Seed, position, stream and index. They reach both words of the key, and each of the generator's four outputs.
_DRAWS = (
    (0, 0, 0, 0),
    (42, 7, 1, 5),
    (-1, 2**31 - 1, 2, 0),
    (2**32, 100, 3, 8190),
    (0x0123456789ABCDEF, 4096, 6, 2**20 - 1),
)


def philox(counter: Tensor, key: Tensor) -> Tensor:
    """Each row's four outputs. All three tensors are uint32."""
    rows = zip(counter.long(), key.long().tolist(), strict=True)
    return torch.stack([stream.philox(tuple(words), tuple(pair)) for words, pair in rows]).to(torch.uint32)


def record_philox() -> Recording:
    """The published answers come first, and rows of random words follow."""
    counter, key, published = (torch.tensor(column).to(torch.uint32) for column in zip(*_PUBLISHED, strict=True))
    further = Random(CASE).integers(0, 2**32, _FURTHER_ROWS, 6).to(torch.uint32).split((4, 2), dim=1)
    inputs = {"counter": torch.cat([counter, further[0]]), "key": torch.cat([key, further[1]])}
    recording = Recording(needs_our_stream=True)
    recording.add({}, inputs, {"result": torch.cat([published, philox(*further)])})
    return recording


@dataclass(frozen=True)
class _Answers:
    philox: list[dict[str, list[str]]]
    draws: list[dict[str, object]]


def write_answers(folder: Path) -> None:
    """Words and seeds are hexadecimal text, because many JSON readers lose the low bits of a large number."""
    known = [
        {
            name: [f"0x{word:08x}" for word in words]
            for name, words in zip(("counter", "key", "output"), row, strict=True)
        }
        for row in _PUBLISHED
    ]
    draws: list[dict[str, object]] = []
    for seed, position, number, index in _DRAWS:
        at = seed, position, number, torch.tensor(index)
        given = {"seed": f"0x{seed % 2**64:016x}", "position": position, "stream": number, "index": index}
        draws.append({**given, "uniform": float(stream.uniform(*at)), "gumbel": round(float(stream.gumbel(*at)), 9)})
    write_document(folder / STREAM, _Answers(known, draws), _FORMAT, VERSION)
