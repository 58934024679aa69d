"""Rows on either side of the point where a setting decides the result, so that a slightly wrong setting shows.

A row has a best token and a rival. The reference finds the rival's logit at which the result changes.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, pack_bits
from portable_sampling.stages.xtc import coin

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import layouts_of
from ..harness.margins import SCORE_MARGIN
from ..harness.matching import outputs
from ..harness.small_vocab import arguments
from .hard_draws import EXTREME_WORDS
from .hard_speculation import SMALLEST_UNIFORM

_VOCAB = 13
# With this seed the lucky token is drawn unless it is cut, or lies 21 nats below the other.
_LUCKY_SEED, _, _LUCKY, _ = EXTREME_WORDS[2]
_OTHER, _THIRD = 5, 9
#: Times a power of two, this lies half-way between two float16 numbers.
_ODD = 1.00048
_NEAR_ONE, _NEAR_ZERO = 1.00005, 5e-5


@dataclass(frozen=True)
class Duel:
    ops: tuple[str, ...]
    #: One slot's entries.
    settings: dict[str, Any]
    #: In nats: where the rival's boundary is sought, and how far from it the two rows are.
    between: tuple[float, float] = (-32, 0)
    gap: float = 3 * SCORE_MARGIN
    rival: int = _LUCKY
    others: dict[int, float] = field(default_factory=lambda: {_OTHER: 0.0})


def _call(context: CaseContext, duel: Duel, rivals: list[float]) -> Arguments:
    """A request for each of the rival's logits."""
    settings = {"seeds": _LUCKY_SEED} | duel.settings
    values: Arguments = {name: [value] * len(rivals) for name, value in settings.items()}
    logits = torch.full((len(rivals), context.vocab(_VOCAB)), BANNED)
    if "counts" in values:
        values["counts"] = [row + [0] * (logits.shape[1] - _VOCAB) for row in values["counts"]]
    logits[:, list(duel.others)] = torch.tensor(list(duel.others.values()))
    logits[:, duel.rival] = torch.tensor(rivals)
    if "draft_logits" in values:  # The rival is the draft, and needs a row after it.
        values |= {"drafts": [[duel.rival]] * len(rivals), "row_starts": list(range(0, 2 * len(rivals) + 1, 2))}
        values["slots"], logits = torch.arange(len(rivals)).repeat_interleave(2), logits.repeat_interleave(2, 0)
    return arguments(context, context.op, values | {"logits": logits})


def _verdict(context: CaseContext, duel: Duel, rival: float) -> Tensor:
    result = next(iter(outputs(context.op, context.reference(context.op, _call(context, duel, [rival]))).values()))
    return result > BANNED if result.is_floating_point() else result


def _check(duel: Duel, context: CaseContext) -> None:
    nat = duel.settings.get("temperature", 1.0)
    if nat and "seeds" in layouts_of(context.op):
        context.needs_our_stream()
    nat = nat or 1.0
    low, high = duel.between
    at_low = _verdict(context, duel, low * nat)
    assert not torch.equal(at_low, _verdict(context, duel, high * nat)), "the case has no boundary"
    while high - low > duel.gap / 8:
        middle = (low + high) / 2
        low, high = (middle, high) if torch.equal(at_low, _verdict(context, duel, middle * nat)) else (low, middle)
    rivals = [(low - duel.gap) * nat, (high + duel.gap) * nat]
    context.check(context.op, **_call(context, duel, rivals))
    if context.op == "sample":  # An allowed list may take a route of its own.
        allowed = {"allowed_ids": [_LUCKY, _OTHER, _THIRD], "num_allowed": 3}
        context.check(context.op, **_call(context, replace(duel, settings=duel.settings | allowed), rivals))


def _edit(**settings: Any) -> Duel:
    """Edits are exact and so is a greedy draw, so the two rows may be very close."""
    return Duel(("sample",), {"temperature": 0.0, **settings}, (0, 128), 2**-16, others={_OTHER: 3.0})


def _penalty(count: int = 1, **penalties: float) -> Duel:
    counts = (torch.arange(_VOCAB) == _LUCKY) * count
    tables = {"seen": pack_bits(counts > 0).tolist(), "counts": counts.tolist()}
    return _edit(**{"repetition": 1.0, "frequency": 0.0, "presence": 0.0} | penalties, **tables)


_HISTORY = {"history": [_THIRD, _LUCKY, _THIRD], "prompt_lengths": 0, "lengths": 3}


def _window(**penalties: float) -> Duel:
    settings = {"repetition": 1.0, "frequency": 0.0, "presence": 0.0} | penalties
    return _edit(**{f"window_{name}": value for name, value in settings.items()}, penalty_last_n=-1, **_HISTORY)


def _dry(multiplier: float, base: float) -> Duel:
    fixed = {"dry_allowed_length": 0, "dry_last_n": -1, "dry_breakers": [0], **_HISTORY}
    return _edit(dry_multiplier=multiplier, dry_base=base, **fixed)


def _xtc(threshold: float, temperature: float = 1.0) -> Duel:
    """The lucky token is the best here, and goes once the rival reaches the threshold."""
    settings = {"xtc_probability": 1.0, "xtc_threshold": threshold, "temperature": temperature}
    return Duel(("apply_xtc", "sample"), settings, (-16, -0.125), rival=_OTHER, others={_LUCKY: 0.0})


def _acceptance(temperature: float) -> Duel:
    drafter = [{_OTHER: 0.0, _LUCKY: -8 * _ODD * temperature}.get(token, BANNED) for token in range(_VOCAB)]
    settings = {"temperature": temperature, "seeds": SMALLEST_UNIFORM, "draft_logits": [drafter]}
    return Duel(("rejection_sample",), settings, (-48, -16))


_MIN_P, _TOP_P = (("sampling_mask", "sample", op) for op in ("apply_min_p", "apply_top_k_top_p"))
_TYPICAL_P, _SIGMA = (("sample", op) for op in ("apply_typical_p", "apply_top_n_sigma"))
_DUELS = {
    "min-p": Duel(_MIN_P, {"min_p": _ODD / 8}),
    "min-p-slight": Duel(_MIN_P, {"min_p": _NEAR_ZERO}),
    "top-p": Duel(_TOP_P, {"top_p": 0.25 + _ODD / 2}),
    "top-p-slight": Duel(_TOP_P, {"top_p": 1 - _NEAR_ZERO}, gap=0.5),
    "typical-p": Duel(_TYPICAL_P, {"typical_p": 0.25 + _ODD / 2}),
    "typical-p-slight": Duel(_TYPICAL_P, {"typical_p": 1 - _NEAR_ZERO}, gap=0.5),
    "top-n-sigma": Duel(_SIGMA, {"top_n_sigma": _ODD}, (-4, 0), others={_OTHER: 0.0, _THIRD: -8.0}),
    "top-n-sigma-slight": Duel(_SIGMA, {"top_n_sigma": _NEAR_ZERO}, (-4, 0), others={_OTHER: 0.0, _THIRD: -8.0}),
    "xtc": _xtc(_ODD / 8),
    "xtc-slight": _xtc(_NEAR_ZERO),
    "last-temperature": Duel(("sample",), {"min_p": 0.01, "cut_temperature": _ODD}),
    "count-300": _penalty(300, frequency=2**-10),
    "count-70000": _penalty(70_000, frequency=2**-10),
}
for _name, _value in (("", _ODD / 2), ("-near-one", _NEAR_ONE), ("-near-zero", _NEAR_ZERO)):
    _DUELS |= {
        f"temperature{_name}": Duel(("gumbel_sample", "sample", "rejection_sample"), {"temperature": _value}),
        f"temperature{_name}-in-acceptance": _acceptance(_value),
        f"temperature{_name}-in-min-p": Duel(_MIN_P, {"temperature": _value, "min_p": 1e-8}),
        f"temperature{_name}-in-xtc": _xtc(1e-6, _value),
    }
for _ops, _name, _setting in ((_TOP_P, "top-p", "top_p"), (_TYPICAL_P, "typical-p", "typical_p")):
    _DUELS[f"temperature-in-{_name}"] = Duel(_ops, {"temperature": _ODD / 2, _setting: 0.85})
    # This temperature moves the boundary by just twice its margin.
    _DUELS[f"temperature-near-one-in-{_name}"] = Duel(_ops, {"temperature": 1.000099, _setting: 0.83}, gap=1.1e-4)
for _name, _factor, _term in (("", _ODD, _ODD), ("-slight", _NEAR_ONE, _NEAR_ZERO)):
    for _setting, _value in {"repetition": _factor, "frequency": _term, "presence": _term}.items():
        _DUELS[f"{_setting}{_name}"] = _penalty(1, **{_setting: _value})
        _DUELS[f"window-{_setting}{_name}"] = _window(**{_setting: _value})
    _DUELS[f"bias{_name}"] = _edit(bias_ids=[_LUCKY], bias_values=[-_term], num_bias=1)
    _DUELS[f"dry-multiplier{_name}"], _DUELS[f"dry-base{_name}"] = _dry(_term, 1.0), _dry(1.0, _factor)

for _name, _duel in _DUELS.items():
    for _op in _duel.ops:
        case(_op, "hard", f"boundary-of-{_name}")(partial(_check, _duel))

_COIN_SEED = 3
#: With that seed, XTC's coin is below 1e-4 at this position. Found by search.
_LOW_COIN = 25436


def _coins(context: CaseContext) -> None:
    """Probabilities a millionth above the coin, and below it."""
    context.needs_our_stream()
    positions = [1, 1, 2, 2, _LOW_COIN, _LOW_COIN]
    chances = [coin(_COIN_SEED, at) * (1 + (-1) ** row * 1e-6) for row, at in enumerate(positions)]
    logits = torch.full((6, context.vocab(_VOCAB)), BANNED).index_fill(1, torch.tensor([_OTHER]), 0)
    logits[:, _THIRD] = -6
    values = {"logits": logits, "seeds": [_COIN_SEED] * 6, "positions": positions}
    values |= {"xtc_probability": chances, "xtc_threshold": [0.001] * 6}
    context.check(context.op, **arguments(context, context.op, values))


for _op in ("apply_xtc", "sample"):
    case(_op, "hard", "boundary-of-the-coin")(_coins)
