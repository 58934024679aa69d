"""The settings of a `generate` call: our rules, and transformers' logits warpers, such as `TopKLogitsWarper`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import transformers

from ...decode.params import SamplingParams
from ...ops.rows import BANNED
from ...stages.table import RULES
from ...values import MAX_LEN

#: For each setting, its warper and the attribute that holds its value. `generate` appends them in this order.
_WARPERS = {
    "temperature": (transformers.TemperatureLogitsWarper, "temperature"),
    "top_k": (transformers.TopKLogitsWarper, "top_k"),
    "top_p": (transformers.TopPLogitsWarper, "top_p"),
    "min_p": (transformers.MinPLogitsWarper, "min_p"),
    "typical_p": (transformers.TypicalLogitsWarper, "mass"),
}
_RULE_FIELDS = [field.name for rule in RULES if rule.settings for field in dataclasses.fields(rule.settings)]
#: The keywords that `PortableSampling` takes for our rules.
_KEYWORDS = [name for name in _RULE_FIELDS if name not in _WARPERS]


def rules_of(given: Mapping[str, Any], tokenizer: Any) -> SamplingParams | None:
    """Check the keywords of `PortableSampling`. Return None if there are none."""
    for name in given:
        if name not in _KEYWORDS:
            advice = "give it to generate" if name in _WARPERS else f"its rules take {', '.join(_KEYWORDS)}"
            raise TypeError(f"PortableSampling has no argument {name!r}: {advice}")
    if not given:
        return None
    rules = SamplingParams.from_openai({"top_p_over": "top_k", **given}, tokenizer=tokenizer)
    # The penalty window needs only the history, so it also serves the penalties that see all of the text.
    return rules if rules.penalty_last_n is not None else dataclasses.replace(rules, penalty_last_n=MAX_LEN)


def split_warpers(processors: list[Any], rules: SamplingParams | None) -> tuple[list[Any], SamplingParams]:
    """Take the warpers that the ops replace off the end of the list. Return the other processors and all settings.

    A warper that comes before any other kind of processor stays in the list, so the order does not change.
    """
    others, settings = list(processors), dict[str, Any]()
    for name, (warper_type, attribute) in reversed(_WARPERS.items()):
        if others and type(last := others[-1]) is warper_type:
            if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", BANNED) != BANNED:
                break
            if not rules and "typical_p" in settings and (name == "top_p" or (name == "top_k" and last.top_k == 1)):
                break  # The ops break ties differently in these two cuts, and typical-p would magnify the difference.
            settings[name] = getattr(others.pop(), attribute)
    if rules and (warpers := [type(each).__name__ for each in others if type(each).__name__.endswith("Warper")]):
        raise ValueError(
            f"the rules of PortableSampling must run before {warpers[0]}, but transformers has to run that itself, "
            f"because of {type(others[-1]).__name__}"
        )
    return others, dataclasses.replace(rules or SamplingParams(top_p_over="top_k"), **settings)
