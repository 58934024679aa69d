"""What each family of Ascend chips has, by the name that `torch.npu.get_device_name` gives."""

import re

#: The unified buffer of a vector core on A2 and A3. No chip with Triton has less, so unknown ones get this too.
UNIFIED_BUFFER_BYTES = 192 * 1024
#: The number of vector cores on a 910B4, the smallest A2 chip.
A2_VECTOR_CORES = 40

# The rest of the buffer is left for the compiler's own temporaries and for alignment.
_USABLE_SHARE = 0.8


def has_triton(chip: str) -> bool:
    """False for the 310 series and the first 910s. Later chips are tried, and verified at start-up."""
    return not re.fullmatch(r"Ascend(310.*|910(Pro|Premium)?[AB]?)", chip)


def is_a2_or_a3(chip: str) -> bool:
    return bool(re.match(r"Ascend910(B\d|_93)", chip))


def block_length(live_blocks: int, capacity: int = UNIFIED_BUFFER_BYTES, element_bytes: int = 4) -> int:
    """The longest block, a power of two, of which a kernel can hold `live_blocks` in a buffer of `capacity` bytes."""
    if min(live_blocks, element_bytes) < 1:
        raise ValueError(f"live_blocks and element_bytes must be positive, not {live_blocks} and {element_bytes}")
    fits = int(capacity * _USABLE_SHARE) // (live_blocks * element_bytes)
    if fits < 1:
        raise ValueError(f"a buffer of {capacity} bytes cannot hold {live_blocks} blocks")
    return 1 << (fits.bit_length() - 1)
