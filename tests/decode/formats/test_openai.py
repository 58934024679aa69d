"""`SamplingParams.from_openai`."""

import dataclasses
import json
import math
from types import MappingProxyType

import pytest
import torch
import transformers
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from request_keys import unknown_among

import portable_sampling as ps

P = ps.SamplingParams

#: The sampling fields of llama.cpp's server, turned off as its clients do it.
LLAMA_CPP_NEUTRAL = json.loads("""{
    "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "n_predict": -1, "seed": -1, "stop": [], "grammar": "",
    "typical_p": 1.0, "repeat_penalty": 1.0, "repeat_last_n": 64, "top_n_sigma": -1.0, "min_keep": 0,
    "dry_multiplier": 0.0, "dry_base": 2, "dry_penalty_last_n": 64, "dry_sequence_breakers": [":", "*"],
    "xtc_probability": 0.0, "xtc_threshold": 0.2, "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1,
    "logit_bias": [], "n_probs": 0, "ignore_eos": false, "post_sampling_probs": false, "cache_prompt": true
}""")
#: Those of text-generation-webui and of TabbyAPI, with each server's own defaults.
WEBUI_NEUTRAL = json.loads(r"""{
    "dynatemp_low": 1, "dynatemp_high": 1, "dynatemp_exponent": 1, "smoothing_factor": 0, "smoothing_curve": 1,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "tfs": 1, "top_a": 0, "adaptive_target": 0, "adaptive_decay": 0.9,
    "encoder_repetition_penalty": 1, "repetition_penalty_range": 1024, "penalty_alpha": 0, "guidance_scale": 1,
    "mirostat_mode": 0, "mirostat_tau": 5, "do_sample": true, "dynamic_temperature": false, "temperature_last": false,
    "auto_max_new_tokens": false, "ban_eos_token": false, "custom_token_bans": "", "negative_prompt": "",
    "dry_sequence_breakers": "\"\\n\", \":\"", "grammar_string": "", "preset": null, "seed": -1,
    "sampler_priority": "repetition_penalty\ntemperature\nquadratic_sampling\ntop_k\ntop_p\nmin_p\nno_repeat_ngram"
}""")
TABBY_NEUTRAL = json.loads("""{
    "stop": [], "banned_strings": [], "banned_tokens": [], "allowed_tokens": [], "token_healing": false,
    "typical": 1.0, "skew": 0.0, "penalty_range": -1, "repetition_decay": 0, "dry_base": 0.0, "dry_range": 0,
    "max_temp": 1.0, "min_temp": 1.0, "temp_exponent": 1.0, "adaptive_target": 1.0, "loop_detect_window": 0
}""")
BANNED = -math.inf


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ({"model": "m", "messages": [], "stream": True, "n": 3, "best_of": 3, "echo": True, "user": "u"}, {}),
        ({"stop": None, "response_format": {"type": "text"}, "use_beam_search": False, "top_logprobs": 0}, {}),
        ({"pooling": True, "extra": "anything", "ignore_eos": True, "bad_words": [], "logit_bias": {}}, {}),
        (LLAMA_CPP_NEUTRAL, {}),
        (WEBUI_NEUTRAL, {}),
        (TABBY_NEUTRAL, {}),
        ({"adaptive_target": -0.01, "dynamic_temperature": False, "dynatemp_low": 0, "dynatemp_high": 2}, {}),
        ({"text": {"format": {"type": "text"}}, "tool_choice": "auto", "options": {"num_ctx": 9}, "include": []}, {}),
        ({"max_new_tokens": 5, "min_new_tokens": 2}, {"max_tokens": 5, "min_tokens": 2}),
        ({"max_length": 5, "min_length": 2}, {"max_tokens": 5, "min_tokens": 2}),
        ({"sampling_seed": 3, "seed": -1}, {"seed": 3}),
        ({"sampling_params": {"top_k": 2}, "return_logprob": True}, {"top_k": 2, "logprobs": 0}),
        ({"vllm_xargs": {"no_repeat_ngram_size": 3, "a_plugins_own": "x"}}, {"no_repeat_ngram_size": 3}),
        ({"custom_params": {"thinking_budget": 8}, "thinking": {"budget_tokens": 8}}, {"thinking_budget": 8}),
        ({"options": {"temperature": 0, "num_predict": 7}}, {"temperature": 0, "max_tokens": 7}),
        ({"nsigma": 1, "typical": 0.5}, {"top_n_sigma": 1, "typical_p": 0.5}),
        ({"rep_pen": 1.1, "repetition_penalty_range": 2}, {"repetition_penalty": 1.1, "penalty_last_n": 2}),
        ({"rep_pen": 1.1, "repetition_penalty_range": 0}, {"repetition_penalty": 1.1}),
        ({"dry_multiplier": 1, "repetition_penalty_range": 9}, {"dry_multiplier": 1, "dry_last_n": 9}),
        ({"dry_multiplier": 1, "dry_range": 0, "repetition_penalty_range": 9}, {"dry_multiplier": 1}),
        ({"dry_multiplier": 1, "dry_sequence_breakers": "[4]"}, {"dry_multiplier": 1, "dry_sequence_breakers": [4]}),
        ({"custom_token_bans": "1, 4,", "logit_bias": {"1": 5, "2": 5}}, {"logit_bias": {1: BANNED, 2: 5, 4: BANNED}}),
        ({"banned_tokens": [3], "allowed_tokens": "3,4"}, {"logit_bias": {3: BANNED}, "allowed_token_ids": [3, 4]}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"include": ["message.output_text.logprobs"], "top_logprobs": 0}, {"logprobs": 0}),
        ({"include": ["message.output_text.logprobs"], "top_logprobs": 4}, {"logprobs": 4}),
        ({"temperature": 0.7, "top_p": None, "top_k": 20.0, "seed": 0}, {"temperature": 0.7, "top_k": 20, "seed": 0}),
        ({"temperature": "0.7", "max_tokens": " 16 ", "seed": "-1"}, {"temperature": 0.7, "max_tokens": 16}),
        ({"seed": -2}, {"seed": -2}),
        ({"max_tokens": 5, "max_completion_tokens": 9}, {"max_tokens": 9}),
        ({"max_tokens": 5, "max_completion_tokens": None}, {"max_tokens": 5}),
        ({"max_tokens": 5, "max_completion_tokens": -1}, {}),
        ({"max_output_tokens": 0}, {"max_tokens": 0}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"logprobs": 0}, {"logprobs": 0}),
        ({"logprobs": 1}, {"logprobs": 1}),
        ({"top_logprobs": 2}, {"logprobs": 2}),
        ({"n_probs": 2, "post_sampling_probs": True}, {"logprobs": 2, "logprobs_mode": "processed"}),
        ({"logit_bias": {"5": 100, "6": "-1.5"}}, {"logit_bias": {5: 100, 6: -1.5}}),
        ({"logit_bias": [[5, False], [6, 0]]}, {"logit_bias": {5: BANNED, 6: 0}}),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"thinking_token_budget": 8, "stop_token_ids": 2}, {"thinking_budget": 8, "stop_token_ids": [2]}),
    ],
)
def test_a_body(body, wanted):
    assert P.from_openai(body) == P(**wanted)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"stop": "\n"}, r"cannot honour stop = '\\n' .*Sampler.finish"),
        ({"stop": "0"}, "cannot honour stop = '0'"),
        ({"response_format": {"type": "json_object"}}, "cannot honour response_format"),
        ({"stopping_strings": ["x"]}, "cannot honour stopping_strings"),
        ({"json_schema": {}}, "cannot honour json_schema"),
        ({"use_beam_search": True, "mirostat": 2}, "cannot honour mirostat = 2, use_beam_search = True"),
        ({"text": {"format": {"type": "json_schema", "schema": {}}}}, "cannot honour text.format"),
        ({"options": {"mirostat": 1}, "format": "json"}, "cannot honour format = 'json' .*, options.mirostat = 1"),
        ({"options": "top_k=1"}, "options must be an object of settings"),
        ({"top_k": 1, "vllm_xargs": {"top_k": 2}}, "top_k = 1 and vllm_xargs.top_k = 2 are the same setting"),
        ({"topP": 0.5}, "'topP' is no setting: write it as top_p"),
        ({"custom_token_bans": "1;2"}, r"custom_token_bans\[0\] must be an int, not '1;2'"),
        ({"ban_eos_token": True}, "cannot honour ban_eos_token"),
        ({"do_sample": ""}, "do_sample must be True or False"),
        ({"best_of": 3}, "cannot honour best_of = 3"),
        ({"bad_words": ["7"]}, "bad_words holds the text '7': give token ids, or pass tokenizer="),
        ({"stop_token_ids": "2"}, "stop_token_ids must be a list of token ids, not '2'"),
        ({"max_completion_tokens": -5}, "max_completion_tokens must be at least 0, not -5"),
        ({"temperature": "0,7"}, "temperature must be a number, not '0,7'"),
        ({"temperature": "[" * 10**5}, "temperature must be a number"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty = 1.2 and repeat_penalty = 1.1 are"),
        ({"logprobs": 1, "top_logprobs": 5}, "logprobs = 1 and top_logprobs = 5 are the same setting"),
        ({"logprobs": False, "top_logprobs": 5}, "top_logprobs = 5 needs logprobs = true"),
        ('{"seed": 1}', "body must be a request's JSON object, parsed to a dict"),
    ],
)
def test_a_refusal_names_the_field(body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        P.from_openai(body)


def test_overrides():
    body = {"stop": ["x"], "temperature": "hot", "seed": 1, "max_completion_tokens": 9, "top_logprobs": 2}
    assert P.from_openai(body, stop=None, temperature=0, seed=-1, max_tokens=3, logprobs=None) == P(
        temperature=0, seed=-1, max_tokens=3
    )
    assert P.from_openai({"stop": ["x"], "stopping_strings": ["x"]}, stop=None) == P()
    assert P.from_openai({"stop": "x"}, stop_sequences=[[4, 5]]) == P(stop_sequences=[[4, 5]])
    assert P.from_openai({"max_tokens": 5, "n_predict": 6}, n_predict=None) == P(max_tokens=5)
    with pytest.raises(TypeError, match="the override temprature is no setting"):
        P.from_openai({}, temprature=1)
    body = {"text": {"format": {"type": "json_object"}}, "prompt_logprobs": 1}
    assert P.from_openai(body, text=None, prompt_logprobs=None) == P()
    with pytest.raises(ValueError, match=r"cannot honour options\.stop"):  # The caller has seen only the outer `stop`.
        P.from_openai({"options": {"stop": ["x"]}}, stop=None, stop_sequences=[[4, 5]])
    assert P.from_openai({"max_length": 5}, max_length=9) == P(max_tokens=5, max_length=9)


@pytest.mark.parametrize("ends", [{"stop_token_ids": [2]}, {"defaults": {"eos_token_id": 2}}], ids=list)
def test_the_end_of_text_token_joins_the_bodys_stop_ids(ends):
    assert P.from_openai({"stop_token_ids": [9]}, **ends) == P(stop_token_ids=[9, 2])
    assert P.from_openai({"stop_token_ids": [9], "ignore_eos": True}, **ends) == P(stop_token_ids=[9])
    assert P.from_openai({"ban_eos_token": True}, **ends) == P(stop_token_ids=[2], logit_bias={2: BANNED})


QWEN3 = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": [5, 3], "pad_token_id": 3}


@pytest.mark.parametrize(
    "defaults",
    [QWEN3, transformers.GenerationConfig(**QWEN3), P.from_generation_config(QWEN3)],
    ids=lambda defaults: type(defaults).__name__,
)
def test_a_models_file_gives_what_the_body_does_not_send(defaults):
    stops = {"stop_token_ids": [5, 3]}
    assert P.from_openai({"top_k": None}, defaults=defaults) == P(temperature=0.6, top_k=20, top_p=0.95, **stops)
    assert P.from_openai({"temperature": 1, "top_k": 0, "top_p": 1}, defaults=defaults) == P(**stops)


@pytest.mark.parametrize(
    ("body", "defaults", "wanted"),
    [
        ({}, {"bos_token_id": 1}, {}),
        ({}, P.from_generation_config({"max_new_tokens": 20}), {"temperature": 0, "max_tokens": 20}),
        ({}, {"do_sample": False, "max_length": 4096}, {"temperature": 0, "max_length": 4096}),
        ({"do_sample": True}, {"do_sample": False, "top_k": 5}, {"top_k": 5}),
        ({"max_tokens": 3}, {"max_length": 20, "min_new_tokens": 8}, {"max_tokens": 3, "min_tokens": 3}),
        ({"max_tokens": -1, "seed": -1, "logprobs": False}, P(max_tokens=5, seed=1, logprobs=2), {}),
        ({"dry_base": 2}, P(dry_multiplier=0.8), {"dry_multiplier": 0.8, "dry_base": 2}),
        ({"logit_bias": {"1": 2}}, {"suppress_tokens": [7]}, {"logit_bias": {1: 2, 7: BANNED}}),
        ({"bad_words": [[1]]}, {"bad_words_ids": [[7]]}, {"bad_words": [[7], [1]]}),
    ],
)
def test_a_body_over_defaults(body, defaults, wanted):
    assert P.from_openai(body, defaults=defaults) == P(**wanted)


class TopA(ps.Stage):
    phase = "cut"
    params = MappingProxyType({"top_a": 0.0})

    def apply(self, logits, rows):
        probabilities = logits.softmax(1)
        least = rows.values["top_a"][:, None] * probabilities.amax(1, keepdim=True) ** 2
        logits.masked_fill_(probabilities < least, -math.inf)


def test_a_key_that_a_users_stage_takes_reaches_that_stage():
    stages = ["dry", TopA()]
    params = P.from_openai({"vllm_xargs": {"top_a": "1.0"}}, stages=stages)
    assert params == P(extra={"top_a": 1.0}) == P.from_openai({"top_a": 0.5}, extra={"top_a": 1.0})
    assert P.from_openai({"top_a": 0}, stages=stages, defaults=params) == P()
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), 4, 1, 8, sampling_mask=True, stages=stages)
    assert sampler.step(torch.tensor([[2.0, 1, 0, 0]]), [sampler.add([1], params)]).sampling_mask.item() == 0b1
    with pytest.raises(ValueError, match="runs top_a before top_k"):
        P.from_openai({"top_a": 0.5, "top_k": 5, "sampler_priority": "top_a,top_k"}, stages=stages)


def test_a_stage_gets_no_tuning_for_a_rule_that_the_body_turns_off():
    class Mirostat(ps.Stage):
        params = MappingProxyType({"mirostat": 0, "mirostat_tau": 0.0})

    assert P.from_openai(LLAMA_CPP_NEUTRAL, stages=[Mirostat()]) == P()
    body = {"mirostat": 2, "mirostat_tau": 5.0}
    assert P.from_openai(body, stages=[Mirostat()]) == P(extra=body)


def test_an_engines_own_fields_are_not_a_clients():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Own(P):
        priority: int = 0
        tenant: str = ""

    assert Own.from_openai({"priority": 9, "top_k": 2}, tenant="a") == Own(top_k=2, tenant="a")


@pytest.mark.parametrize(
    "setting",
    {
        "adaptive_target": 0.4,
        "mirostat_mode": 2,
        "tfs": 0.9,
        "top_a": 0.1,
        "smoothing_factor": 0.3,
        "epsilon_cutoff": 3,
        "prompt_logprobs": 0,
        "max_temp": 1.5,
        "dynamic_temperature": True,
        "tool_choice": "required",
        "banned_strings": ["x"],
        "watermark": {"key": "0"},
        "beam_width": 4,
    }.items(),
    ids=str,
)
def test_a_rule_that_is_not_built_in_is_refused_in_any_section(setting):
    for body in (dict([setting]), {"vllm_xargs": dict([setting])}):
        with pytest.raises(ValueError, match=f"cannot honour (vllm_xargs.)?{setting[0]} = "):
            P.from_openai(body)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ({"watermarking": False}, False),
        ({"watermarking": "true"}, True),
        ({"watermarking": None, "watermark": {}}, None),
        ({"watermark": {"enabled": True, "key": None}}, True),
        ({"sampling_params": {"watermark": {"enabled": False, "context_window": 2}}}, False),
        ({"extra_body": {"vllm_xargs": {"watermarking": 0}}}, False),
    ],
    ids=str,
)
def test_a_request_turns_the_watermark_on_or_off_as_in_vllm_and_sglang(body, wanted):
    assert P.from_openai(body).watermark is wanted
    assert P.from_openai(body, watermark=True).watermark is True


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"watermark": {"key": "7531"}}, "cannot honour watermark = .*Watermark sets the key"),
        ({"watermark": {"enabled": False, "key": "7531"}}, "cannot honour watermark = "),
        ({"watermark": {"enabled": True, "context_window": 2}}, "cannot honour watermark = "),
        ({"watermark": {"enabled": "7531"}}, "true or false"),
        ({"watermarking": 7531}, "cannot honour watermarking = .*true or false"),
        ({"watermarking": True, "watermark": {"enabled": False}}, "disagree"),
        ({"sampling_params": [{"watermark": {"key": "7531"}}]}, "must be an object"),
        ({"options": {"options": {"options": {"watermark": {"key": "7531"}}}}}, "nested too deeply"),
        ('{"watermark": {"key": "7531"}}', "parsed to a dict"),
    ],
    ids=str,
)
def test_any_other_wish_for_a_watermark_is_refused_without_showing_a_key(body, message):
    with pytest.raises((TypeError, ValueError), match=message) as refusal:
        P.from_openai(body)
    assert "7531" not in str(refusal.value)


def test_the_numbers_of_a_repetition_stop_may_be_in_quotes():
    body = {"repetition_detection": {"min_pattern_size": "2", "max_pattern_size": "4", "min_count": "3"}}
    assert P.from_openai(body).repetition_stop == (2, 4, 3)


#: OpenAI's fields that are about the prompt, the account or the kind of reply.
NOT_SAMPLING = """
    access_programs audio background background_options context_management conversation functions image input
    instructions max_tool_calls messages metadata modalities model moderation parallel_tool_calls prediction
    previous_response_id prompt prompt_cache_key prompt_cache_options prompt_cache_retention reasoning reasoning_effort
    safety_identifier service_tier storage_routing store stream_options suffix truncation user verbosity
    web_search_options
"""


@pytest.mark.parametrize(
    "schema",
    [
        completion_create_params.CompletionCreateParamsBase,
        chat_create_params.CompletionCreateParamsBase,
        response_create_params.ResponseCreateParamsBase,
    ],
    ids=["completions", "chat", "responses"],
)
def test_every_sampling_field_of_openais_client_is_known(schema):
    names = set(schema.__annotations__)
    assert "top_p" in names and not unknown_among(names - set(NOT_SAMPLING.split()))
    assert P.from_openai(dict.fromkeys(names)) == P()
