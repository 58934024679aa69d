"""Reads the settings of our built-in rules, such as DRY, from a request's `extra_args` (`vllm_xargs` over HTTP)."""

import dataclasses
from typing import Any

from ...decode.formats.reading import letters_of
from ...decode.formats.request_keys import KEYS, Alias
from ...decode.params import SamplingParams
from ...stages.table import RULES, STAGES
from ..stage_limits import limits_for

#: The rules that vLLM lacks, and the cuts among which some of them run.
RULES_AND_CUTS = [stage for stage in STAGES if stage in RULES or stage.phase == "cut"]

#: The settings that the rules read from vLLM's own `SamplingParams`.
_VLLM_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_FIELDS = {field.name for stage in RULES_AND_CUTS if stage.settings for field in dataclasses.fields(stage.settings)}
_FIELDS -= set(_VLLM_FIELDS)
_ALIASES = [key for key, meaning in KEYS.items() if isinstance(meaning, Alias) and meaning.field in _FIELDS]
#: Keys are compared by their letters, so that the reader can refuse a misspelt one.
_KEYS = set(map(letters_of, (*_FIELDS, *_ALIASES)))


def params_of(vllm_params: Any, vocab_size: int, tokenizer: Any = None) -> SamplingParams | None:
    """Return the request's checked settings, or None if its extra arguments name none of ours."""
    params = _read(vllm_params, tokenizer)
    if params is not None:
        for stage in RULES_AND_CUTS:
            if stage.is_used(params):
                stage.check(params, limits_for(vocab_size))
    return params


def _ours_among(vllm_params: Any) -> dict[str, Any]:
    """The other extra arguments may belong to custom logits processors."""
    return {key: value for key, value in (vllm_params.extra_args or {}).items() if letters_of(str(key)) in _KEYS}


def _read(vllm_params: Any, tokenizer: Any) -> SamplingParams | None:
    if not (named := _ours_among(vllm_params)):
        return None
    own = {name: getattr(vllm_params, name) for name in _VLLM_FIELDS}
    return SamplingParams.from_openai(named, tokenizer=tokenizer, **own)


def with_vllms_fields(vllm_params: Any, **others: Any) -> SamplingParams:
    """Return the request's temperature, cuts, penalties and rules, together with these other settings."""
    if (params := _read(vllm_params, None)) is not None:
        return dataclasses.replace(params, **others)
    return SamplingParams(**{name: getattr(vllm_params, name) for name in _VLLM_FIELDS}, **others)


def uses_a_rule(params: SamplingParams) -> bool:
    return any(rule.is_used(params) for rule in RULES)


def verify(
    vllm_params: Any,
    model_config: Any,
    speculative_config: Any = None,
    structured_outputs_config: Any = None,
    tokenizer: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    """Refuse a request whose extra arguments are bad. This runs after vLLM's own `SamplingParams.verify`."""
    try:
        params_of(vllm_params, model_config.get_vocab_size(), tokenizer)
    except (TypeError, ValueError) as error:
        from vllm.exceptions import VLLMValidationError

        # vLLM's server would answer any other type of error with a 500, and without the reason.
        raise VLLMValidationError(f"in the extra arguments, {error}") from None


def tokenize(vllm_params: Any, tokenizer: Any) -> None:
    """Turn DRY's sequence breakers from text into ids, because the workers have no tokenizer.

    This runs where vLLM tokenizes `bad_words`, on its private copy of the request's settings.
    """
    if "dry_sequence_breakers" in (vllm_params.extra_args or {}) and (params := _read(vllm_params, tokenizer)):
        vllm_params.extra_args = vllm_params.extra_args | {"dry_sequence_breakers": list(params.dry_sequence_breakers)}
