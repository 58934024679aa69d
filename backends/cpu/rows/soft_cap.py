"""The soft cap, by the formula that `portable_sampling.batched.soft_cap` explains.

It is monotone, so the maximum of a capped tile is the capped maximum of the tile.
"""

from portable_sampling.batched import soft_cap as formula

from ..native.functions import Float32, float32, inlined, native
from ..native.separate import Separate
from ..native.vectors import LANES, Vector, load, maximum, store, where
from ..native.views import Floats
from .values import LARGEST

NO_CAP = float32(0)
_LEAST_CAP, _MOST_CAP, _MASK_LEVEL = map(float32, (formula.LEAST_CAP, formula.MOST_CAP, formula.MASK_LEVEL))
_EXPM1, _DOUBLINGS = formula.EXPM1, formula.DOUBLINGS


@native
def cap_of(soft_cap: Floats, slot: int) -> Float32:
    """The slot's cap within its range, or NO_CAP. The table need not be given."""
    return min(max(soft_cap[slot], _LEAST_CAP), _MOST_CAP) if soft_cap.given and soft_cap[slot] > 0 else NO_CAP


@inlined
def soft_capped(x: Vector, cap: Float32) -> Vector:
    """It leaves NaN and +inf as they are, because among a row's maxima they mean that a tile must be opened."""
    u = maximum(x, 0.0 - x) * (float32(0.5) / cap)
    m = u * _EXPM1[0]
    for coefficient in _EXPM1[1:]:
        m = (m + coefficient) * u
    for _ in range(_DOUBLINGS):
        m = m * (m + 2.0)
    return where((x > _MASK_LEVEL) & (x <= LARGEST), where(x < 0.0, -cap, cap) / (1.0 + 2.0 / m), x)


@Separate
def cap_values(values: Floats, cap: Float32) -> None:
    """Their number is a multiple of 16."""
    for at in range(0, len(values), LANES):
        store(values, at, soft_capped(load(values, at), cap))
