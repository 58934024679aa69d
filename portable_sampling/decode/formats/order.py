"""Compares the order in which another program runs its sampling steps with our fixed order.

A step is named here by the field of `SamplingParams` that turns it on. Another order is accepted if it must give the
same distribution as ours. That is so if the two differ only in steps that are off, or in steps that commute.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

from ... import values
from ...ops.rows import GREEDY_BELOW
from .reading import Reading, letters_of, refusal

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_EDITS = (*_PENALTIES, "dry_multiplier", "no_repeat_ngram_size")
#: For each value of `top_p_over`, an order of the cuts that gives that total.
_ORDERS = {
    "kept": ("min_p", "top_k", "top_p"),
    "top_k": ("top_k", "top_p", "min_p"),
    "all": ("top_p", "top_k", "min_p"),
}
_CUTS_THAT_KEEP_THE_BEST = ("top_n_sigma", *_ORDERS["kept"])
_LAST_CUTS = ("typical_p", "xtc_probability")
_CUTS = (*_CUTS_THAT_KEEP_THE_BEST, *_LAST_CUTS)
_STEPS = (*_EDITS, "temperature", *_CUTS)

#: Two steps of one group give the same result in either order.
_COMMUTING = (
    {"frequency_penalty", "presence_penalty", "dry_multiplier"},
    *({"no_repeat_ngram_size", other} for other in (*_EDITS, "temperature")),
    *({"temperature", other} for other in ("top_k", "top_n_sigma")),
    {"top_k", "min_p"},
)

#: The steps that each name in a list stands for, by the name's letters.
_NAMES: dict[str, Sequence[str]] = {
    **{letters_of(step): [step] for step in _STEPS},
    "penalties": _PENALTIES,
    "dry": ["dry_multiplier"],
    "norepeatngram": ["no_repeat_ngram_size"],
    "temp": ["temperature"],
    "nucleus": ["top_p"],
    "typp": ["typical_p"],
    "typ": ["typical_p"],
    "typical": ["typical_p"],
    "xtc": ["xtc_probability"],
    # The reader has already refused a body that turns one of these on.
    **dict.fromkeys(("adaptivep", "mirostat", "tfs", "tfsz", "topa", "epsiloncutoff", "etacutoff"), ()),
    **dict.fromkeys(("dynamictemperature", "quadraticsampling", "encoderrepetitionpenalty"), ()),
}
#: llama.cpp also takes the list as one string, with a letter for each step.
_LETTERS = {"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p", "p": "top_p", "m": "min_p"}
_LETTERS |= {"x": "xtc", "t": "temperature", "a": "adaptive_p"}


def follow_list(reading: Reading, key: str, defaults: Mapping[str, Any]) -> None:
    """Make the settings follow llama.cpp's `samplers` or text-generation-webui's `sampler_priority`, or refuse it."""
    if not (given := reading.get(key)):
        return
    steps = _listed_steps(key, given, reading.value("extra", defaults) or {})
    is_greedy = reading.value("temperature", defaults) < GREEDY_BELOW
    if reading.value("temperature_last", defaults) or (is_greedy and "temperature" not in steps):
        steps = [*(step for step in steps if step != "temperature"), "temperature"]
    left_out = [step for step in _STEPS if step not in steps]
    if key == "samplers":  # llama.cpp does not run a step that the list leaves out. It has no n-gram step to list.
        off = [step for step in left_out if step != "no_repeat_ngram_size" and step not in reading.overrides]
        reading.settings |= dict.fromkeys(off)
    else:  # text-generation-webui runs it first.
        steps = left_out + steps

    # Two settings change our order. Each is tried as it stands first, and then with the values that it may still take.
    temperature_places = [{}] if "temperature_last" in reading.overrides else [{}, {"temperature_last": True}]
    totals = [{}] if "top_p_over" in reading.settings else [{}, *({"top_p_over": total} for total in _ORDERS)]
    settings, problems = reading.settings, []
    for temperature_place, total in product(temperature_places, totals):
        reading.settings = {**settings, **temperature_place, **total}
        if (problem := _conflict(reading, steps, defaults)) is None:
            return
        problems.append(problem)
    raise refusal(key, given, problems[0])


def _conflict(reading: Reading, steps: Sequence[str], defaults: Mapping[str, Any]) -> str | None:
    """Say why running the steps in this order could give another distribution than ours, or return None."""
    steps = [step for step in steps if _is_on(reading, step, defaults)]
    is_greedy = reading.value("temperature", defaults) < GREEDY_BELOW
    picker = "temperature" if is_greedy else "top_k" if reading.value("top_k", defaults) == 1 else None
    if picker in steps:  # This step leaves one token, so only the steps that can change the best token matter.
        for step in steps[: steps.index(picker)]:
            if step not in (*_EDITS, "temperature", *_CUTS_THAT_KEEP_THE_BEST):
                return f"it runs {step} before {picker} picks the best token, which cannot be done here"
        while steps and steps[-1] not in _EDITS:
            steps.pop()

    cuts = ["top_n_sigma", *_ORDERS[reading.value("top_p_over", defaults)], *_LAST_CUTS]
    cuts += [step for step in steps if step not in _STEPS]  # A user's stages run after the built-in cuts.
    is_last = reading.value("temperature_last", defaults)
    ours = [*_EDITS, *cuts, "temperature"] if is_last else [*_EDITS, "temperature", *cuts]
    for first, second in combinations(steps, 2):
        if first == second:
            return f"it runs {first} twice"
        if ours.index(first) > ours.index(second) and not any({first, second} <= group for group in _COMMUTING):
            return f"it runs {first} before {second}, but the order here is the reverse: turn one of them off"
    return None


def _is_on(reading: Reading, step: str, defaults: Mapping[str, Any]) -> bool:
    if step == "top_k":
        return bool(reading.value(step, defaults) > 0)
    return step not in _STEPS or not reading.is_neutral(step, defaults)


def _listed_steps(key: str, given: Any, extra: Mapping[str, Any]) -> list[str]:
    known = _NAMES | {letters_of(name): [name] for name in extra}
    names = given
    if isinstance(given, str):
        is_letters = set(given) <= _LETTERS.keys() and given not in known
        names = [_LETTERS[letter] for letter in given] if is_letters else re.findall(r"[^\s,;]+", given)
    names = values.in_order(key, names, "names")
    if len(names) > len(known):
        raise ValueError(f"{key} has {len(names)} names, which is more than there are steps")
    for name in names:
        if not isinstance(name, str) or letters_of(name) not in known:
            raise refusal(key, given, f"there is no step {reprlib.repr(name)} here")
    return [step for name in names for step in known[letters_of(name)]]
