"""The two passes of `replay_logprobs`. Each reads the logits once, and skips the words of a mask that are 0."""

import math

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import MAX_TEMPERATURE

from ..native.entry import Jobs
from ..native.functions import Float32, float32, inlined, native
from ..native.kernels import LaunchSpec, kernel
from ..native.vectors import (
    LANES,
    LOWEST_POWER,
    Vector,
    exp2,
    flags_of,
    largest,
    load,
    maximum,
    minimum,
    prefetch_ahead,
    store,
    total,
    vector,
    where,
)
from ..native.views import Floats, Indices, IntMatrix, Ints, LogitRow, Logits, reuse_as_floats
from ..rows.bitsets import ALL, WORD
from ..rows.values import BANNED, LOWEST, clean, clean_lanes, is_greedy

_LN2 = math.log(2.0)
#: The forward pass reads this many logits for their maximum, and again from the cache for their exponentials.
_BLOCK = 512


def _spec(given: Arguments, *results: str) -> LaunchSpec:
    rows, vocab_size = given["logits"].shape
    return LaunchSpec(
        results=dict.fromkeys(results, (torch.float32, (rows,))), scratch=_BLOCK, jobs=rows, work=vocab_size
    )


@native
def _divisor(temperature: Float32) -> float:
    return 1.0 if is_greedy(temperature) else min(float(temperature), MAX_TEMPERATURE)


@inlined
def _bits(mask: Ints, token: int) -> int:
    """The word of the mask that holds a token's bit."""
    if not mask.given:
        return ALL
    return int(mask[token >> 5]) if token >> 5 < len(mask) else 0


@native
def _kept_logit(logits: LogitRow, mask: Ints, token: int) -> Float32:
    return clean(logits[token]) if token < len(logits) and _bits(mask, token) >> (token & 31) & 1 else BANNED


@inlined
def _kept_lanes(logits: LogitRow, first: int, bits: int) -> Vector:
    prefetch_ahead(logits, first)
    values = clean_lanes(load(logits, first))
    return values if bits == ALL else where(flags_of(bits, first & LANES), values, BANNED)


@inlined
def _collect(logits: LogitRow, mask: Ints, start: int, block: Floats) -> tuple[int, Float32]:
    """Copy one block's logits, without the words that the mask bans. Returns how many those are, and their maximum."""
    end, size = min(start + _BLOCK, len(logits)), 0
    whole, low, high = end - end % WORD, vector(BANNED), vector(BANNED)
    for first in range(start, whole, WORD):
        bits = _bits(mask, first)
        if bits:
            one, other = _kept_lanes(logits, first, bits), _kept_lanes(logits, first + LANES, bits)
            store(block, size, one)
            store(block, size + LANES, other)
            size, low, high = size + WORD, maximum(one, low), maximum(other, high)
    top = largest(maximum(low, high))
    if whole < end:
        for token in range(whole, whole + WORD):
            block[size] = _kept_logit(logits, mask, token)
            size, top = size + 1, max(top, block[size])
    return size, top


@inlined
def _moments(logits: LogitRow, mask: Ints, scale: Float32, block: Floats) -> tuple[Float32, float, float]:
    """The best logit, the sum of the weights, and the sum of weight times power. A weight is 2 to its power."""
    best, mass, moment = BANNED, 0.0, 0.0
    for start in range(0, len(logits), _BLOCK):
        size, top = _collect(logits, mask, start, block)
        if top > best:
            shift = max((float(best) - float(top)) * scale, 10 * LOWEST_POWER)
            factor = math.exp(shift * _LN2)
            best, mass, moment = top, mass * factor, (moment + shift * mass) * factor
        if (top - best) * scale > LOWEST_POWER:
            weights, products = vector(0.0), vector(0.0)
            for at in range(0, size, LANES):
                power = maximum((load(block, at) - best) * scale, LOWEST_POWER)
                weight = where(power > LOWEST_POWER, exp2(power), 0.0)
                weights, products = weights + weight, products + weight * power
            mass, moment = mass + total(weights), moment + total(products)
    return best, max(mass, 1.0), moment


@kernel(lambda given: _spec(given, "logprobs", "entropies", "best", "log_mass"))
def replay_forward(
    jobs: Jobs,
    logits: Logits,
    tokens: Indices,
    row_temperature: Floats,
    mask: IntMatrix,
    logprobs: Floats,
    entropies: Floats,
    best: Floats,
    log_mass: Floats,
    scratch: Ints,
) -> None:
    for row in jobs:
        logprobs[row] = entropies[row] = best[row] = log_mass[row] = 0.0
        if tokens[row] >= 0:
            divisor = _divisor(row_temperature[row])
            top, mass, moment = _moments(logits[row], mask[row], 1 / (_LN2 * divisor), reuse_as_floats(scratch))
            logit = _kept_logit(logits[row], mask[row], tokens[row])
            logprobs[row] = (float(logit) - float(max(top, LOWEST))) / divisor - math.log(mass)
            entropies[row], best[row], log_mass[row] = math.log(mass) - _LN2 * moment / mass, top, math.log(mass)


@inlined
def _gradient(values: Vector, best: Float32, scale: Float32, slope: Float32, offset: Float32) -> Vector:
    power = maximum(minimum((values - best) * scale, 0.0), LOWEST_POWER)
    return where(power > LOWEST_POWER, exp2(power), 0.0) * (power * slope + offset)


@kernel(_spec)
def replay_backward(
    jobs: Jobs,
    logits: Logits,
    tokens: Indices,
    row_temperature: Floats,
    entropies: Floats,
    best: Floats,
    log_mass: Floats,
    logprob_gradient: Floats,
    entropy_gradient: Floats,
    gradient: Logits,
    mask: IntMatrix,
) -> None:
    whole = logits.width - logits.width % LANES
    for row in jobs:
        source, target, words, token = logits[row], gradient[row], mask[row], tokens[row]
        divisor, share = _divisor(row_temperature[row]), math.exp(-log_mass[row])
        of_logprob, of_entropy = float32(logprob_gradient[row] / divisor), entropy_gradient[row] / divisor
        # Apart from the row's own token, the gradient is weight * (slope * power + offset).
        slope = float32(-share * of_entropy * _LN2)
        offset = float32(-share * (of_logprob + of_entropy * (entropies[row] - log_mass[row])))
        top, scale = max(best[row], LOWEST), float32(1 / (_LN2 * divisor))
        for first in range(0, whole, LANES):
            bits = _bits(words, first) if token >= 0 else 0
            if bits:
                store(target, first, _gradient(_kept_lanes(source, first, bits), top, scale, slope, offset))
            else:
                store(target, first, vector(0.0))
        for at in range(whole, len(source)):
            value = largest(_gradient(_kept_logit(source, words, at), top, scale, slope, offset))
            target[at] = value if token >= 0 else 0.0
        if 0 <= token < len(source):
            own = of_logprob + largest(_gradient(_kept_logit(source, words, token), top, scale, slope, offset))
            target[token] = math.nan if math.isnan(own) else own  # Rounding to 16 bits keeps only this NaN for sure.
