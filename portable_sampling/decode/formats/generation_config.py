"""The sampling settings of transformers' `GenerationConfig`, with the defaults that `generate` fills in."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import Field
from typing import Any

from ... import values
from ...ops.rows import BANNED
from .reading import Reading, Unsupported, from_text

_DEFAULT_TOP_K = 50
_DEFAULT_NEW_TOKENS = 20

#: `generate` reads these, and the next table's, only if it samples.
_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_UNSUPPORTED_CUTS = {"top_h": Unsupported(), "epsilon_cutoff": Unsupported((0,)), "eta_cutoff": Unsupported((0,))}
_UNSUPPORTED = {
    "num_beams": Unsupported((1,)),
    "stop_strings": Unsupported(("", []), "text is matched by the caller, with Sampler.finish", "stop_sequences"),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), Unsupported((1,))),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), Unsupported((0,))),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"), Unsupported(([],))),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "constraints"), Unsupported(([],))),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), Unsupported()),
    "max_time": Unsupported(),
}
_KEYS = {
    *_UNSUPPORTED,
    *_UNSUPPORTED_CUTS,
    *("do_sample", "eos_token_id", "bad_words_ids", "suppress_tokens", "sequence_bias"),
    *("max_new_tokens", "min_new_tokens", "max_length", "min_length"),
}


def settings_of(config: Any, overrides: Mapping[str, Any], fields: Iterable[Field[Any]]) -> dict[str, Any]:
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(given, Mapping):
        raise TypeError(f"config must be a GenerationConfig or its dict, not {reprlib.repr(config)}")
    reading = Reading(given, overrides, fields, _KEYS)
    samples = _samples(reading)
    reading.refuse(_UNSUPPORTED | (_UNSUPPORTED_CUTS if samples else {}) | _lengths_with_the_prompt(reading))
    reading.take("max_tokens", "max_new_tokens", "max_tokens")
    reading.take("min_tokens", "min_new_tokens", "min_tokens")
    reading.take("stop_token_ids", "eos_token_id", "stop_token_ids")
    _take_biases_and_bans(reading)
    for name in reading.names:
        if samples or name not in _SAMPLING_ONLY:
            reading.take(name, name)

    settings = {"max_tokens": _DEFAULT_NEW_TOKENS} | reading.settings
    if settings["max_tokens"] is not None and "min_tokens" in settings and "min_tokens" not in overrides:
        settings["min_tokens"] = min(settings["min_tokens"], settings["max_tokens"])  # There the maximum wins.
    return {"top_k": _DEFAULT_TOP_K} | settings if samples else settings | {"temperature": 0}


def _samples(reading: Reading) -> bool:
    """To override the temperature is to ask for sampling, unless `do_sample` is overridden too."""
    if "do_sample" not in reading.overrides and reading.overrides.get("temperature") is not None:
        return True
    return values.flag("do_sample", from_text(reading.get("do_sample")) or False)


def _lengths_with_the_prompt(reading: Reading) -> dict[str, Unsupported]:
    """They depend on the prompt's length, which is not known here. A count of new tokens supersedes each."""
    return {
        f"{end}_length": Unsupported(neutral, f"it counts the prompt: override {end}_tokens", f"{end}_tokens")
        for end, neutral in (("max", ()), ("min", (0,)))
        if reading.get(f"{end}_new_tokens") is None
    }


def _take_biases_and_bans(reading: Reading) -> None:
    biases, words = {}, []
    for sequence, bias in _sequence_biases(reading.get("sequence_bias")).items():
        if len(sequence) == 1:
            biases[sequence[0]] = bias
        elif bias == BANNED:
            words.append(sequence)
        elif bias != 0:
            raise ValueError(f"SamplingParams cannot honour sequence_bias for {reprlib.repr(sequence)}: only -inf")
    if (suppressed := reading.get("suppress_tokens")) is not None:
        biases |= dict.fromkeys(values.token_set("suppress_tokens", suppressed), BANNED)
    if (bad_words := reading.get("bad_words_ids")) is not None and "bad_words" not in reading.overrides:
        ends = reading.settings.get("stop_token_ids")
        never_banned = {(token,) for token in (() if ends is None else values.token_set("stop_token_ids", ends))}
        words += [word for word in values.token_sequences("bad_words_ids", bad_words) if word not in never_banned]
    if biases:
        reading.settings.setdefault("logit_bias", biases)
    if words:
        reading.settings.setdefault("bad_words", words)


def _sequence_biases(given: Any) -> dict[tuple[int, ...], float]:
    """A list of [ids, bias], or a dict by tuples of ids."""
    name, biases = "sequence_bias", {}
    pairs = given.items() if isinstance(given, Mapping) else () if given is None else given
    for pair in values.items(name, pairs, "[ids, bias]"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"{name} must be a list of [ids, bias], not {reprlib.repr(given)}")
        [sequence], bias = values.token_sequences(name, pair[:1]), from_text(pair[1])
        biases[sequence] = BANNED if values.is_one_of(name, bias, BANNED) else values.real(f"a bias in {name}", bias)
    return biases
