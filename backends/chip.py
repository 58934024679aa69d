"""What the shared Triton kernels need to know of a chip and its compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from portable_sampling.ops.stream import TILE

_MOST_PROGRAMS = 2**31 - 1
#: The fields that can be tuned, and the least value of each. A summary is written four tiles at a time.
_LEAST = {"block_tiles": 4, "block_warps": 1, "row_tiles": 1, "row_warps": 1, "summary_chunk": TILE}


@dataclass(frozen=True, kw_only=True)
class Chip:
    """Describes a chip to the shared Triton kernels. The defaults suit a GPU.

    If the fields describe the chip correctly, they do not change any token beyond the rounding margin.
    """

    #: Chips with the same name here share an entry of the launch-shape table.
    architecture: str

    #: How many tiles of 128 tokens make one job, in a pass over the whole vocabulary.
    block_tiles: int = 32
    #: How many warps a program has, in a pass over the whole vocabulary.
    block_warps: int = 4
    #: How many tiles are opened at once, in a kernel with one job for each row.
    row_tiles: int = 32
    #: How many warps a program has, in a kernel with one job for each row.
    row_warps: int = 8
    #: How many tile summaries are read at once.
    summary_chunk: int = 2048
    #: The values that `portable-sampling tune` may try for any of the five fields above, by field name.
    choices: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: The largest grid. Its programs share out the jobs in a loop.
    max_programs: int = _MOST_PROGRAMS

    #: Each lane has its own address, mask and shift count. If not, as on a vector unit that is fed by DMA, a pass over
    #: the vocabulary copies whole contiguous blocks and never shifts by a vector.
    simt: bool = True
    #: A launch takes `num_warps`.
    has_warps: bool = True
    #: Loads are quicker if the compiler knows that they are aligned, which is worth a second variant of a kernel.
    vectorize: bool = True
    #: `tl.umulhi` is unsigned. If not, the random stream multiplies in 16-bit pieces.
    umulhi: bool = True
    #: `tl.join` of long vectors is cheap. If not, each lane computes four random words and keeps one.
    join: bool = True
    #: `tl.atomic_or` is cheap. If not, `bincount` takes its bits from a second pass.
    atomic_or: bool = True
    #: `tl.div_rn` takes scalars. If not, the repetition penalty uses `/`, which must then round correctly.
    div_rn: bool = True
    #: `tl.minimum` and `tl.maximum` are single instructions. If not, the summary compares and selects instead.
    min_max: bool = True
    #: A loop may carry an integer vector that an address depends on. If not, long bad words match token by token.
    carried_addresses: bool = True
    #: Keywords for every launch. Penalties must round after each operation, so multiplies and adds must not fuse.
    options: Mapping[str, Any] = field(default_factory=lambda: {"enable_fp_fusion": False})
    #: Further keywords for the kernels that need the most registers, such as the search for the cuts' thresholds.
    roomy_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.architecture, str) or not self.architecture:
            raise ValueError(f"architecture must be the chip's name, not {self.architecture!r}")
        if unknown := sorted(self.choices.keys() - _LEAST.keys()):
            raise ValueError(f"{unknown[0]!r} cannot be tuned; choices may have {', '.join(_LEAST)}")
        for name, least in _LEAST.items():
            for value in (getattr(self, name), *self.choices.get(name, ())):
                _check_power_of_two(name, value, least, _MOST_PROGRAMS)
        if type(self.max_programs) is not int or not 1 <= self.max_programs <= _MOST_PROGRAMS:
            raise ValueError(f"max_programs must be an int from 1 to {_MOST_PROGRAMS}, not {self.max_programs!r}")
        for each in fields(Chip):
            if each.type is bool and type(value := getattr(self, each.name)) is not bool:
                raise TypeError(f"{each.name} must be True or False, not {value!r}")


def traits_of(chip: Chip) -> dict[str, Any]:
    return {each.name: getattr(chip, each.name) for each in fields(Chip)}


def _check_power_of_two(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or value.bit_count() != 1 or not least <= value <= most:
        limit = "" if most == _MOST_PROGRAMS else f" and at most {most}"
        raise ValueError(f"{name} must be an int that is a power of two, at least {least}{limit}, not {value!r}")
