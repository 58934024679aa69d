"""A sampling mask as a set of ids, stored in little memory whatever its size."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import values
from ..ops.tensors import MAX_VOCAB

_GROUP = 8  # This many flags are tested at once, as one int64.
_PAIR_BYTES = 8


class KeptIds(Sequence[int]):
    """The ids that one draw could have given, in rising order. It is a read-only sequence, and equals a list of them.

    It takes at most 8 bytes for each id, and never more than a bitmask does. The ids are decoded each time that you
    read them, so call `tolist` once if you need many by their index.

    Example:
        >>> ids = KeptIds([70, 3])
        >>> len(ids), 70 in ids, ids.tolist()
        (2, True, [3, 70])
    """

    __slots__ = ("_data", "_is_bitmask")

    def __init__(self, ids: Iterable[int]) -> None:
        words: dict[int, int] = {}
        for token in values.items("ids", ids, "token ids"):
            place, bit = divmod(values.integer("an id", token, 0, MAX_VOCAB - 1), 32)
            words[place] = words.get(place, 0) | 1 << bit
        size = max(words, default=-1) + 1
        # The data is the words of a bitmask, or else a pair of a place and a word for each word that is not 0.
        self._is_bitmask = 2 * len(words) > size
        if self._is_bitmask:
            self._data = array("I", (words.get(place, 0) for place in range(size))).tobytes()
        else:
            self._data = array("I", (each for pair in sorted(words.items()) for each in pair)).tobytes()

    def tolist(self) -> list[int]:
        """Return the ids as a list."""
        ids = []
        for place, word in self._words():
            while word:
                lowest = word & -word
                ids.append(32 * place + lowest.bit_length() - 1)
                word ^= lowest
        return ids

    def _words(self) -> Iterator[tuple[int, int]]:
        numbers = array("I", self._data)
        return enumerate(numbers) if self._is_bitmask else zip(numbers[::2], numbers[1::2], strict=True)

    def __len__(self) -> int:
        return sum(word.bit_count() for _, word in self._words())

    def __getitem__(self, index: Any) -> Any:
        return self.tolist()[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self.tolist())

    def index(self, *arguments: Any) -> int:
        """Return the place of an id, as `list.index` does."""
        return self.tolist().index(*arguments)

    def __eq__(self, other: object) -> bool:
        return self.tolist() == list(other) if isinstance(other, KeptIds | list | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored, (self._data, self._is_bitmask)

    def __repr__(self) -> str:
        return f"KeptIds({self.tolist()})" if (size := len(self)) <= 32 else f"<KeptIds of {size} ids>"


def from_masks(masks: Tensor) -> list[KeptIds]:
    """Compact [N, W] masks on the CPU. This reads them once, and looks at no single bit."""
    num_rows, width = masks.shape
    flags = masks.bool()
    counts = flags.sum(1, dtype=torch.int32)
    is_bitmask = 2 * counts > width
    flags.index_fill_(0, is_bitmask.nonzero()[:, 0], False)
    groups = pad(flags.view(-1), (0, -num_rows * width % _GROUP)).view(-1, _GROUP)
    used = groups.view(torch.int64)[:, 0].nonzero()[:, 0]
    group, within = groups[used].nonzero(as_tuple=True)
    places = used[group] * _GROUP + within
    pairs = _bytes_of(torch.stack([(places % width).int(), masks.reshape(-1)[places]], dim=1))
    kept, start = [], 0
    for row, (count, is_whole) in enumerate(zip(counts.tolist(), is_bitmask.tolist(), strict=True)):
        end = start if is_whole else start + _PAIR_BYTES * count
        kept.append(_stored(_bytes_of(masks[row]) if is_whole else pairs[start:end], is_whole))
        start = end
    return kept


def to_words(ids: KeptIds, width: int) -> list[int]:
    """Return the signed words of the ids' bitmask."""
    words = array("I", bytes(4 * width))
    for place, word in ids._words():
        words[place] = word
    return array("i", words.tobytes()).tolist()


def _stored(data: bytes, is_bitmask: bool) -> KeptIds:
    ids = KeptIds.__new__(KeptIds)
    ids._data, ids._is_bitmask = data, is_bitmask
    return ids


def _bytes_of(words: Tensor) -> bytes:
    if data := bytearray(words.nbytes):
        torch.frombuffer(data, dtype=words.dtype).copy_(words.flatten())
    return bytes(data)
