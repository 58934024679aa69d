"""Reads the sampling settings in the body of an OpenAI-style request. `request_keys.py` lists the keys."""

import functools
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import Field
from typing import Any

from ... import values
from ...ops.rows import BANNED
from ...stages import user_values
from ...stages.user import Stage
from . import order, text
from .reading import Convert, Reading, Unsupported, from_text, refusal
from .request_keys import KEYS, Alias, Role, Tuning, listed_ids

_SECTIONS = [key for key, meaning in KEYS.items() if meaning is Role.SECTION]
_ALIASES = {key: meaning for key, meaning in KEYS.items() if isinstance(meaning, Alias)}
_UNSUPPORTED = {key: meaning for key, meaning in KEYS.items() if isinstance(meaning, Unsupported)}

#: Each of these fields does nothing unless one of the listed ones is on. Clients send them regardless, sometimes as
#: text that would need a tokenizer, so they are read only when they matter.
_DEPENDS_ON = {
    "penalty_last_n": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_last_n", "dry_sequence_breakers"), ("dry_multiplier",)),
    "xtc_threshold": ("xtc_probability",),
}
_TEXT_READERS = {"bad_words": text.bad_words, "logit_bias": text.logit_bias, "dry_sequence_breakers": text.dry_breakers}


def settings_of(
    body: Any,
    overrides: Mapping[str, Any],
    fields: Iterable[Field[Any]],
    defaults: Mapping[str, Any],
    tokenizer: text.Tokenizer | None,
    stages: Iterable[Stage | str],
) -> dict[str, Any]:
    """Return the arguments of `SamplingParams`. `SamplingParams.from_openai` describes the inputs."""
    if not isinstance(body, Mapping):
        raise TypeError(f"body must be a request's JSON object, parsed to a dict, not {type(body).__name__}")
    own_keys: dict[str, Any] = {}  # The keys that the user's stages take, with their neutral values.
    for stage in stages:
        if isinstance(stage, Stage):
            own_keys |= user_values.by_name("a stage's params", stage.params)
    reading = Reading(body, overrides, fields, {*KEYS, *own_keys}, _SECTIONS)
    _take_extra(reading, own_keys, defaults)
    handled = {*own_keys, *(reading.value("extra", {}) or ())}
    unsupported = _UNSUPPORTED | _unsupported_together(reading, body)
    reading.refuse({key: setting for key, setting in unsupported.items() if key not in handled})

    _take_logprobs(reading)
    _take_do_sample(reading)
    _take_max_completion_tokens(reading)
    for name in sorted(reading.names, key=_DEPENDS_ON.__contains__):
        if name not in _DEPENDS_ON or not all(reading.is_neutral(other, defaults) for other in _DEPENDS_ON[name]):
            reading.take(name, _keys_for(name, tokenizer, handled))
    if not reading.is_neutral("dry_multiplier", defaults):  # text-generation-webui has one range for DRY and penalties.
        reading.take("dry_last_n", {"repetition_penalty_range": _ALIASES["repetition_penalty_range"].convert})

    end_of_text = _take_stop_ids(reading, defaults)
    _take_bans(reading, defaults, end_of_text, tokenizer)
    _adjust_defaults(reading, defaults)
    for key in ("samplers", "sampler_priority"):
        order.follow_list(reading, key, defaults)
    return {**defaults, **reading.settings}


def _keys_for(name: str, tokenizer: text.Tokenizer | None, handled: set[str]) -> dict[str, Convert | None]:
    """Return the keys that set a field, each with its conversion. A key that a user's stage takes is not an alias."""
    keys: dict[str, Convert | None] = {}
    if name not in _ALIASES or _ALIASES[name].field == name:
        keys[name] = functools.partial(_TEXT_READERS[name], tokenizer) if name in _TEXT_READERS else None
    return keys | {key: alias.convert for key, alias in _ALIASES.items() if alias.field == name and key not in handled}


def _take_extra(reading: Reading, own_keys: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Collect the values of the keys that the user's stages take. The caller's `extra` wins over the body's values."""
    extra = dict(defaults.get("extra") or {})
    for key, neutral in own_keys.items():
        value = from_text(reading.get(key))
        if value is None or key in reading.names or _is_switched_off(reading, key):
            continue
        if isinstance(value, int | float) and value == neutral:
            extra.pop(key, None)
        else:
            extra[key] = value
    reading.settings["extra"] = extra | dict(reading.value("extra", {}) or {})


def _is_switched_off(reading: Reading, key: str) -> bool:
    """Whether the body turns off the rule that the key tunes, as `mirostat: 0` does for `mirostat_tau`."""
    switches = meaning.switches if isinstance(meaning := KEYS.get(key), Tuning) else ()
    given = {switch: value for switch in switches if (value := reading.get(switch)) is not None}
    return bool(given) and all(_UNSUPPORTED[switch].is_neutral(value) for switch, value in given.items())


def _unsupported_together(reading: Reading, body: Mapping[str, Any]) -> dict[str, Unsupported]:
    """Return the unsupported settings whose neutral value depends on another key."""
    unsupported = {"best_of": Unsupported((1, from_text(reading.get("n"))))}
    for key in ("stop_sequence", "stopping_strings"):  # Some clients send the same stop strings under several names.
        unsupported[key] = Unsupported(("", [], body.get("stop")), "send the strings as stop")
    if reading.flag("dynamic_temperature") is not False:  # TabbyAPI has no switch: two different bounds turn it on.
        for low, high in (("dynatemp_low", "dynatemp_high"), ("min_temp", "max_temp")):
            for key, other in ((low, high), (high, low)):
                bound = from_text(reading.get(other))
                unsupported[key] = Unsupported((1 if bound is None else bound,), "the temperature cannot vary")
    return unsupported


def _take_logprobs(reading: Reading) -> None:
    """Completions have a count in `logprobs`. Chat has a flag there, and Responses an entry in `include`."""
    if "logprobs" in reading.overrides:
        return
    switch = from_text(reading.get("logprobs"))

    def count_unless_flag(key: str, value: Any) -> Any:
        return None if isinstance(value, bool) else value

    def top_count(key: str, value: Any) -> Any:
        if switch is False and value:
            raise ValueError(f"{key} = {reprlib.repr(value)} needs logprobs = true, not false")
        return values.count(key, value) or None  # Clients send 0 without meaning to ask for log-probabilities.

    counts = dict.fromkeys(("top_logprobs", "n_probs", "top_logprobs_num"), top_count)
    reading.take("logprobs", {"logprobs": count_unless_flag, **counts})
    included = reading.get("include") or []
    included = [included] if isinstance(included, str) else values.items("include", included, "names")
    is_wanted = switch is True or reading.flag("return_logprob") or "message.output_text.logprobs" in included
    if is_wanted and reading.settings.get("logprobs") is None:
        reading.settings["logprobs"] = 0
    if reading.flag("post_sampling_probs"):
        reading.settings.setdefault("logprobs_mode", "processed")


def _take_do_sample(reading: Reading) -> None:
    if reading.flag("do_sample") is False:
        reading.settings.setdefault("temperature", 0.0)


def _take_max_completion_tokens(reading: Reading) -> None:
    """OpenAI's newer name wins over the other names in the body, but not over a name that the caller overrides."""
    other_names = [key for key, alias in _ALIASES.items() if alias.field == "max_tokens" and key != "max_length"]
    if all(reading.overrides.get(key) is None for key in other_names):
        reading.take("max_tokens", {"max_completion_tokens": _ALIASES["max_tokens"].convert})


def _take_stop_ids(reading: Reading, defaults: Mapping[str, Any]) -> tuple[int, ...]:
    """Join the body's stop ids with the end-of-text tokens, which come from the caller. Return the latter."""
    given = reading.overrides.get("stop_token_ids", defaults.get("stop_token_ids"))
    end_of_text = () if given is None else values.token_set("stop_token_ids", given)
    asked = reading.read("stop_token_ids", {"stop_token_ids": None}).get("stop_token_ids") or ()
    ids = asked if reading.flag("ignore_eos") else (*asked, *end_of_text)
    reading.settings["stop_token_ids"] = tuple(dict.fromkeys(ids))
    return end_of_text


def _take_bans(
    reading: Reading, defaults: Mapping[str, Any], end_of_text: tuple[int, ...], tokenizer: text.Tokenizer | None
) -> None:
    """Add the body's banned tokens to the biases. The biases and bad words of the defaults stay beside the body's."""
    banned: list[int] = []
    for key in ("banned_tokens", "custom_token_bans"):
        for path, value in reading.entries(key).items():
            banned += listed_ids(path, value) or ()
    if reading.flag("ban_eos_token"):
        if not end_of_text and (token := getattr(tokenizer, "eos_token_id", None)) is not None:
            end_of_text = (token,)
        if not end_of_text:
            raise refusal("ban_eos_token", True, "pass the end-of-text tokens as stop_token_ids")
        banned += end_of_text

    kept = {name: value for name, value in defaults.items() if name not in reading.overrides}
    biases = {**(kept.get("logit_bias") or {}), **(reading.value("logit_bias", {}) or {})}
    reading.settings["logit_bias"] = biases | dict.fromkeys(banned, BANNED) or None
    for name in ("bad_words", "banned_sequences"):
        reading.settings[name] = (*(kept.get(name) or ()), *reading.value(name, {}))


def _adjust_defaults(reading: Reading, defaults: Mapping[str, Any]) -> None:
    """Set aside the defaults that would defeat a setting of the body."""
    if "max_tokens" in reading.settings and (most := reading.value("max_tokens", {})) is not None:
        reading.settings.setdefault("max_length", None)
        reading.settings.setdefault("min_tokens", min(defaults.get("min_tokens") or 0, most))
    if reading.flag("do_sample") and defaults.get("temperature") == 0:
        reading.settings.setdefault("temperature", None)
