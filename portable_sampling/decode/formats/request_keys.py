"""The table of the keys that a request body may hold, and what each one means here.

The names come from the request schemas of OpenAI (chat, completions and Responses), vLLM, SGLang, llama.cpp, TabbyAPI
and text-generation-webui, and from Ollama's options. A field of `SamplingParams` is also read under its own name, and
needs an entry only if its value must be converted. The reader ignores a key that is neither a field nor in the table.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import values
from .reading import Convert, Unsupported, from_text, watermark_switch


class Alias(NamedTuple):
    """A key that sets a field of `SamplingParams`."""

    field: str
    convert: Convert | None = None


class Tuning(NamedTuple):
    """A key that only tunes an unsupported rule. It does nothing unless one of the `switches` turns that rule on."""

    switches: tuple[str, ...]


class Role(enum.Enum):
    #: The key holds a mapping with more of these keys.
    SECTION = enum.auto()
    #: The key's meaning depends on other keys, so `openai.py` has code for it.
    COMBINED = enum.auto()
    #: The key does not change the draw. It is about the prompt, the number of replies, or how a reply is sent.
    CALLER = enum.auto()


def _unlimited_at_minus_one(key: str, value: Any) -> Any:
    return None if values.is_one_of(key, value, -1) else value


def _unlimited_at_zero(key: str, value: Any) -> Any:
    return None if values.is_one_of(key, value, 0) else value


def _unlimited_in_ollama(key: str, value: Any) -> Any:
    """Ollama's -2 means "until the context is full"."""
    return None if values.is_one_of(key, value, -1, -2) else value


def listed_ids(key: str, value: Any) -> Any:
    """Read a list of ids, or text such as "1, 2". An empty list means that the setting is off."""
    if isinstance(value, str):
        parts = [part.strip() for part in value.split(",")]
        value = [int(part) if part.isdecimal() else part for part in parts if part]
    return values.token_set(key, value) or None


def _pattern_range(key: str, value: Any) -> Any:
    """vLLM's `RepetitionDetectionParams`, in which a size of 0 is the default."""
    names = ("min_pattern_size", "max_pattern_size", "min_count")
    if not isinstance(value, Mapping):
        raise TypeError(f"{key} must be an object with {', '.join(names)}, not {type(value).__name__}")
    if unknown := [name for name in value if name not in names]:
        raise ValueError(f"{key} has {unknown[0]!r:.80}, but takes only {', '.join(names)}")
    shortest, longest, count = (values.count(f"{key}.{name}", from_text(value.get(name)) or 0) for name in names)
    return (max(shortest, 1), longest, count) if shortest or longest else None


def _is_no_adaptive_target(value: Any) -> bool:
    """llama.cpp turns adaptive-p off with a negative target, text-generation-webui with 0, and TabbyAPI with 1."""
    return isinstance(value, int | float) and (value <= 0 or value == 1)


def _each(keys: str, meaning: Any) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), meaning)


_STOP_TEXT = "text is matched by the caller, with Sampler.finish"
_MARKERS = "the Sampler's think_start and think_end set the markers"
_GRAMMAR = "a grammar is a mask for Sampler.step"

KEYS: dict[str, Alias | Unsupported | Tuning | Role] = {
    **_each("vllm_xargs extra_args custom_params sampling_params options extra_body", Role.SECTION),
    #
    # Other names for the fields of `SamplingParams`. In a body, `max_length` and `min_length` are TabbyAPI's names, and
    # do not count the prompt.
    **_each("max_tokens max_output_tokens max_new_tokens", Alias("max_tokens", _unlimited_at_minus_one)),
    **_each("n_predict max_length", Alias("max_tokens", _unlimited_at_minus_one)),
    "num_predict": Alias("max_tokens", _unlimited_in_ollama),
    **_each("min_new_tokens min_length", Alias("min_tokens")),
    "sampling_seed": Alias("seed"),
    **_each("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens", Alias("thinking_budget")),
    "thinking.budget_tokens": Alias("thinking_budget"),
    "repetition_detection": Alias("repetition_stop", _pattern_range),
    **_each("repeat_penalty rep_pen", Alias("repetition_penalty")),
    **_each("repeat_last_n penalty_range repetition_range", Alias("penalty_last_n")),
    **_each("repetition_penalty_range rep_pen_range", Alias("penalty_last_n", _unlimited_at_zero)),
    "dry_penalty_last_n": Alias("dry_last_n"),
    "dry_range": Alias("dry_last_n", _unlimited_at_zero),
    "nsigma": Alias("top_n_sigma"),
    "typical": Alias("typical_p"),
    "allowed_tokens": Alias("allowed_token_ids", listed_ids),
    "token_ids_logprob": Alias("logprob_token_ids"),
    **_each("watermark watermarking", Alias("watermark", watermark_switch)),
    #
    # Settings that are honoured together with others.
    **_each("max_completion_tokens do_sample ignore_eos ban_eos_token banned_tokens custom_token_bans", Role.COMBINED),
    **_each("top_logprobs n_probs top_logprobs_num return_logprob include post_sampling_probs", Role.COMBINED),
    **_each("samplers sampler_priority best_of dynatemp_low dynatemp_high min_temp max_temp", Role.COMBINED),
    **_each("stop_sequence stopping_strings", Role.COMBINED),
    #
    # Settings that the caller can honour with other parts of this package.
    "stop": Unsupported(("", [], [""]), _STOP_TEXT, "stop_sequences"),
    "stop_regex": Unsupported(("", []), _STOP_TEXT),
    **_each("response_format text.format", Unsupported(({}, {"type": "text"}), _GRAMMAR)),
    **_each("json_schema guided_json structural_tag", Unsupported((), _GRAMMAR)),
    **_each("grammar grammar_string ebnf guided_grammar format", Unsupported(("",), _GRAMMAR)),
    **_each("regex regex_pattern guided_regex", Unsupported(("",), _GRAMMAR)),
    **_each("structured_outputs guided_choice", Unsupported(({}, []), _GRAMMAR)),
    **_each("tool_choice function_call", Unsupported(("auto", "none"), f"it forces a call, and {_GRAMMAR}")),
    "prompt_logprobs": Unsupported((), "Sampler.prompt_logprobs computes them"),
    "prompt_logprob_token_ids": Unsupported(([],)),
    "trace_decode_token_ids": Unsupported(([],), "Sampler.append adds given tokens"),
    "banned_strings": Unsupported(("", []), "bad_words bans a text's tokens, without going back"),
    **_each("reasoning_budget_start_tag reasoning_budget_end_tag", Unsupported(("",), _MARKERS)),
    "reasoning_budget_message": Unsupported(("",), _MARKERS),
    #
    # Rules that are not built in.
    **_each("logits_processors custom_logit_processor preset", Unsupported(("", []))),
    **_each("mirostat mirostat_mode top_a epsilon_cutoff eta_cutoff skew penalty_alpha", Unsupported((0,))),
    **_each("dynatemp_range smoothing_factor repetition_decay n_indent loop_detect_window", Unsupported((0,))),
    **_each("use_beam_search dynamic_temperature token_healing auto_max_new_tokens", Unsupported((False,))),
    **_each("tfs tfs_z guidance_scale encoder_repetition_penalty num_beams beam_width", Unsupported((1,))),
    "adaptive_target": Unsupported(_is_no_adaptive_target),
    "min_keep": Unsupported((0, 1)),
    "t_max_predict_ms": Unsupported((0, -1)),
    "sampler_order": Unsupported(([],), "name the steps in samplers"),
    #
    # Keys that tune one of those.
    **_each("mirostat_tau mirostat_eta", Tuning(("mirostat", "mirostat_mode"))),
    **_each("dynatemp_exponent temp_exponent", Tuning(("dynatemp_range", "dynamic_temperature"))),
    **_each("grammar_lazy grammar_triggers preserved_tokens", Tuning(("grammar",))),
    "adaptive_decay": Tuning(("adaptive_target",)),
    "smoothing_curve": Tuning(("smoothing_factor",)),
    "negative_prompt": Tuning(("guidance_scale",)),
    "length_penalty": Tuning(("use_beam_search", "num_beams")),
    "prompt_logprob_start": Tuning(("prompt_logprobs",)),
    #
    # Keys that engines keep beside their sampling settings.
    **_each("n n_cmpl echo stream stream_interval text thinking tools cache_salt", Role.CALLER),
    **_each("include_stop_str_in_output no_stop_trim skip_special_tokens spaces_between_special_tokens", Role.CALLER),
    **_each("detokenize flat_logprobs routed_experts_prompt_start skip_reading_prefix_cache", Role.CALLER),
}
