"""Reads the sampling settings in transformers' `GenerationConfig`, or in a model's `generation_config.json`."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field
from typing import Any

from ... import values
from ...ops.rows import BANNED
from ...stages.top_p_over import changes_the_total
from .reading import Reading, Unsupported, from_text, watermark_switch

_DEFAULT_TOP_K = 50
_DEFAULT_NEW_TOKENS = 20

#: `generate` runs these steps only if it samples.
_SAMPLING_STEPS = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_UNSUPPORTED_CUTS = {"top_h": Unsupported(), "epsilon_cutoff": Unsupported((0,)), "eta_cutoff": Unsupported((0,))}
_UNSUPPORTED = {
    "num_beams": Unsupported((1,)),
    "stop_strings": Unsupported(("", []), "text is matched by the caller, with Sampler.finish", "stop_sequences"),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), Unsupported((1,))),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), Unsupported((0,))),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"), Unsupported(([],))),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "constraints"), Unsupported(([],))),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), Unsupported()),
    **dict.fromkeys(("max_time", "assistant_ensemble_weight"), Unsupported()),
}
#: The keys that this reader knows, besides the fields of `SamplingParams`.
KEYS = {
    *_UNSUPPORTED,
    *_UNSUPPORTED_CUTS,
    *("do_sample", "eos_token_id", "bad_words_ids", "suppress_tokens", "sequence_bias"),
    *("max_new_tokens", "min_new_tokens", "min_length"),
}


def settings_of(
    config: Any, overrides: Mapping[str, Any], fields: Iterable[Field[Any]], prompt_ids: Sequence[int] | None
) -> tuple[dict[str, Any], bool]:
    """Return the arguments of `SamplingParams` that do what `generate` does with this config, its defaults included.

    The second result is True if no length was stated, so that `max_tokens` is only the default of `generate`.
    """
    reading = _reading_of("config", config, overrides, fields)
    # To override the temperature is to ask for sampling, unless `do_sample` is overridden too.
    is_tempered = "do_sample" not in overrides and overrides.get("temperature") is not None
    samples = is_tempered or bool(reading.flag("do_sample"))
    prompt = None if prompt_ids is None else values.prompt_ids("prompt_ids", prompt_ids, values.MAX_LEN)
    _take_settings(reading, samples, prompt)

    settings = reading.settings
    if samples:
        settings.setdefault("top_k", _DEFAULT_TOP_K)
    else:
        settings["temperature"] = 0.0
    is_length_implied = settings.get("max_length") is None and "max_tokens" not in settings
    if is_length_implied:
        settings["max_tokens"] = _DEFAULT_NEW_TOKENS
    _limit_min_tokens(reading)
    if samples and changes_the_total("top_k", *(reading.value(name, {}) for name in ("top_k", "top_p", "min_p"))):
        settings.setdefault("top_p_over", "top_k")  # `generate` runs top-p before min-p.
    return settings, is_length_implied


def defaults_in(config: Any, fields: Iterable[Field[Any]]) -> dict[str, Any]:
    """Return only the settings that the config states, as a server's defaults for its requests.

    `generate`'s own defaults would make every reply greedy and 20 tokens long, so they are left out, as in vLLM.
    """
    reading = _reading_of("defaults", config, {}, fields)
    _take_settings(reading, samples=True, prompt=None)
    _limit_min_tokens(reading)
    return reading.settings | ({"temperature": 0.0} if reading.flag("do_sample") is False else {})


def _reading_of(name: str, config: Any, overrides: Mapping[str, Any], fields: Iterable[Field[Any]]) -> Reading:
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a GenerationConfig or its dict, not {type(config).__name__}")
    return Reading(given, overrides, fields, KEYS)


def _take_settings(reading: Reading, samples: bool, prompt: tuple[int, ...] | None) -> None:
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_CUTS if samples else {})
    if prompt is None and reading.get("min_new_tokens") is None:
        advice = "it counts the prompt: pass prompt_ids, or override min_tokens"
        unsupported["min_length"] = Unsupported((0,), advice, "min_tokens")
    reading.refuse(unsupported)

    reading.take("max_tokens", dict.fromkeys(("max_new_tokens", "max_tokens")))
    reading.take("min_tokens", dict.fromkeys(("min_new_tokens", "min_tokens")))
    reading.take("stop_token_ids", dict.fromkeys(("eos_token_id", "stop_token_ids")))
    reading.take("watermark", {"watermark": watermark_switch})
    # In `generate`, a count of new tokens replaces the length that includes the prompt.
    if "max_tokens" in reading.settings:
        reading.settings.setdefault("max_length", None)
    if prompt is not None:
        length = len(prompt)
        reading.take("min_tokens", {"min_length": lambda key, value: max(values.count(key, value) - length, 0)})
    _take_biases_and_bans(reading)
    for name in reading.names:
        if samples or name not in _SAMPLING_STEPS:
            reading.take(name, {name: None})


def _limit_min_tokens(reading: Reading) -> None:
    """In `generate`, the maximum length wins over the minimum."""
    if "min_tokens" not in reading.overrides and (most := reading.value("max_tokens", {})) is not None:
        reading.settings["min_tokens"] = min(reading.value("min_tokens", {}), most)


def _take_biases_and_bans(reading: Reading) -> None:
    biases: dict[int, float] = {}
    words: list[tuple[int, ...]] = []
    for sequence, bias in _sequence_biases(reading.get("sequence_bias")).items():
        if len(sequence) == 1:
            biases[sequence[0]] = bias
        elif bias == BANNED:
            words.append(sequence)
        elif bias != 0:
            raise ValueError(f"SamplingParams cannot honour sequence_bias for {reprlib.repr(sequence)}: only -inf")
    if (suppressed := reading.get("suppress_tokens")) is not None:
        biases |= dict.fromkeys(values.token_set("suppress_tokens", suppressed), BANNED)
    if biases and "logit_bias" not in reading.overrides:
        reading.take("logit_bias", {"logit_bias": None})
        reading.settings["logit_bias"] = {**(reading.value("logit_bias", {}) or {}), **biases}

    if "bad_words" in reading.overrides:
        return
    if (bad_words := reading.get("bad_words_ids")) is not None:
        never_banned = {(token,) for token in reading.value("stop_token_ids", {})}
        words += [word for word in values.token_sequences("bad_words_ids", bad_words) if word not in never_banned]
    # In `generate`, a sequence of several tokens may start in the prompt.
    for name, is_long in (("bad_words", False), ("banned_sequences", True)):
        if name not in reading.overrides:
            reading.take(name, {name: None})
            own = dict.fromkeys(word for word in words if (len(word) > 1) == is_long)
            reading.settings[name] = (*reading.value(name, {}), *own)


def _sequence_biases(given: Any) -> dict[tuple[int, ...], float]:
    """Read `sequence_bias`, which is a list of [ids, bias], or a dict whose keys are tuples of ids."""
    name, biases = "sequence_bias", {}
    pairs = given.items() if isinstance(given, Mapping) else () if given is None else given
    for pair in values.items(name, pairs, "[ids, bias]"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"{name} must be a list of [ids, bias], not {reprlib.repr(given)}")
        [sequence], bias = values.token_sequences(name, pair[:1]), from_text(pair[1])
        biases[sequence] = BANNED if values.is_one_of(name, bias, BANNED) else values.real(f"a bias in {name}", bias)
    return biases
