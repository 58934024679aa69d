"""The sampling settings of an OpenAI request's body, with the fields that vLLM, SGLang and llama.cpp add."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field
from itertools import chain
from typing import Any

from ... import values
from ...ops.rows import BANNED
from .reading import Reading, Unsupported, from_text

_OTHER_NAMES = {
    "max_tokens": ("max_output_tokens", "n_predict"),
    "logprobs": ("top_logprobs", "n_probs"),
    "thinking_budget": ("thinking_token_budget",),
    "repetition_penalty": ("repeat_penalty",),
    "penalty_last_n": ("repeat_last_n",),
    "dry_last_n": ("dry_penalty_last_n",),
}

#: Settings that do nothing without one of these others. Clients send them all the same, some as text.
_DEPENDS_ON = {
    "penalty_last_n": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_last_n", "dry_sequence_breakers"), ("dry_multiplier",)),
    "xtc_threshold": ("xtc_probability",),
}

_GRAMMAR = "a grammar is a mask for Sampler.step"
_UNSUPPORTED = {
    "stop": Unsupported(("", [], [""]), "text is matched by the caller, with Sampler.finish", "stop_sequences"),
    "response_format": Unsupported(({}, {"type": "text"}), _GRAMMAR),
    **dict.fromkeys(("json_schema", "guided_json"), Unsupported((), _GRAMMAR)),
    **dict.fromkeys(("grammar", "regex", "ebnf", "guided_regex", "guided_grammar"), Unsupported(("",), _GRAMMAR)),
    **dict.fromkeys(("structured_outputs", "guided_choice"), Unsupported(({}, []), _GRAMMAR)),
    **dict.fromkeys(("stop_regex", "logits_processors", "custom_logit_processor"), Unsupported(("", []))),
    **dict.fromkeys(("use_beam_search", "watermarking"), Unsupported((False,))),
    **dict.fromkeys(("mirostat", "dynatemp_range", "top_a", "n_indent"), Unsupported((0,))),
    "repetition_detection": Unsupported(({},)),
    "min_keep": Unsupported((0, 1)),
    "tfs_z": Unsupported((1,)),
    "t_max_predict_ms": Unsupported((0, -1)),
    "samplers": Unsupported((), "the order of the stages is fixed"),
}
_KEYS = {
    *_UNSUPPORTED,
    *chain(*_OTHER_NAMES.values()),
    *("max_completion_tokens", "post_sampling_probs", "best_of", "ignore_eos"),
}


def _off_at_minus_one(key: str, value: Any) -> Any:
    return None if values.is_one_of(key, value, -1) else value


def _bias(key: str, given: Any) -> Any:
    """In llama.cpp, false bans a token."""
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return given
    return [(token, BANNED if bias is False else from_text(bias)) for token, bias in pairs] or None


_CONVENTIONS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("seed", "max_tokens", "top_n_sigma"), _off_at_minus_one),
    "logit_bias": _bias,
}


def settings_of(body: Any, overrides: Mapping[str, Any], fields: Iterable[Field[Any]]) -> dict[str, Any]:
    if not isinstance(body, Mapping):
        raise TypeError(f"body must be a request's JSON object, parsed to a dict, not {reprlib.repr(body)}")
    reading = Reading(body, overrides, fields, _KEYS)
    reading.refuse(_UNSUPPORTED | _unsupported_here(reading))
    _take_logprobs(reading)
    is_overridden = any(overrides.get(key) is not None for key in _OTHER_NAMES["max_tokens"])
    if reading.get("max_completion_tokens") is not None and not is_overridden:
        reading.take("max_tokens", "max_completion_tokens", convert=_off_at_minus_one)  # It supersedes the others.
        reading.settings.setdefault("max_tokens", None)
    for name in sorted(reading.names, key=_DEPENDS_ON.__contains__):
        if name not in _DEPENDS_ON or not all(map(reading.is_neutral, _DEPENDS_ON[name])):
            reading.take(name, name, *_OTHER_NAMES.get(name, ()), convert=_CONVENTIONS.get(name))
    return reading.settings


def _unsupported_here(reading: Reading) -> dict[str, Unsupported]:
    unsupported = {"best_of": Unsupported((1, from_text(reading.get("n"))))}
    if "stop_token_ids" in reading.overrides:  # Otherwise no end-of-text token stops the request anyway.
        unsupported["ignore_eos"] = Unsupported((False,), "stop_token_ids is overridden")
    return unsupported


def _take_logprobs(reading: Reading) -> None:
    """Completions have a count in `logprobs`. Chat has a flag there, and the count in `top_logprobs`."""
    if "logprobs" in reading.overrides:
        return
    switch = from_text(reading.get("logprobs"))

    def count(key: str, value: Any) -> Any:
        if key == "logprobs":
            return None if isinstance(value, bool) else value
        if switch is False and value:
            raise ValueError(f"{key} = {reprlib.repr(value)} needs logprobs = true, not false")
        return values.count(key, value) or None  # Clients send 0 without meaning to ask for any.

    reading.take("logprobs", "logprobs", *_OTHER_NAMES["logprobs"], convert=count)
    reading.settings.setdefault("logprobs", 0 if switch is True else None)
    if values.flag("post_sampling_probs", from_text(reading.get("post_sampling_probs")) or False):
        reading.settings.setdefault("logprobs_mode", "processed")
