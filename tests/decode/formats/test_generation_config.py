"""`SamplingParams.from_generation_config`, against what transformers' `generate` does with the same config."""

import dataclasses
import math
import random

import pytest
import torch
import transformers

import portable_sampling as ps
from portable_sampling.decode.formats.generation_config import KEYS

P = ps.SamplingParams
GREEDY = {"temperature": 0, "max_tokens": 20}
VOCAB, PROMPT = 64, [3, 9, 4]


@pytest.fixture(scope="module")
def model():
    sizes = {"vocab_size": VOCAB, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, tie_word_embeddings=False)
        return transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)


def generate(model, settings, **options):
    config = transformers.GenerationConfig(**settings, **options, pad_token_id=0)
    return model.generate(torch.tensor([PROMPT]), attention_mask=torch.ones(1, 3), generation_config=config)


def steps(model, params):
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), VOCAB, 1, 32, sampling_mask=True)
    slot, history, outs = sampler.add(PROMPT, params), list(PROMPT), []
    while not outs or not outs[-1].finish:
        outs.append(sampler.step(model(torch.tensor([history])).logits[:, -1], [slot]))
        history.append(int(outs[-1].tokens))
    return history[len(PROMPT) :], outs


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_greedy_text_is_that_of_generate(model):
    plain = generate(model, {})[0, len(PROMPT) :].tolist()
    first, other = list(dict.fromkeys(plain))[:2]
    pair = plain[plain.index(other) - 1 :][:2]
    assert steps(model, P.from_generation_config({}))[0] == plain
    for settings in [
        {"max_new_tokens": 5, "max_length": 30},
        {"max_length": 8},
        {"max_length": 30},
        {"eos_token_id": other},
        {"eos_token_id": [first, other], "min_length": 7},
        {"eos_token_id": [first, other], "min_new_tokens": 4},
        {"eos_token_id": first, "min_new_tokens": 25},
        {"eos_token_id": other, "bad_words_ids": [[other]]},
        {"bad_words_ids": [pair]},
        {"bad_words_ids": [[PROMPT[-1], first]]},
        {"bad_words_ids": [[*PROMPT, *plain[:3]]]},
        {"sequence_bias": [[[*PROMPT[1:], first], -math.inf]]},
        {"suppress_tokens": [first, other]},
        {"sequence_bias": [[[first], -0.9], [pair, -math.inf]]},
        {"sequence_bias": {(other,): 9.0}},
        {"repetition_penalty": 1.5},
    ]:
        wanted = generate(model, settings)[0, len(PROMPT) :].tolist()
        assert wanted != plain, settings
        for config in (settings, transformers.GenerationConfig(**settings)):
            assert steps(model, P.from_generation_config(config, prompt_ids=PROMPT))[0] == wanted, settings


def random_cuts(count):
    choices = {"temperature": [1.0, 0.6, 1.7], "top_k": [None, 0, 4, 30], "top_p": [1.0, 0.3, 0.8]}
    choices |= {"min_p": [None, 0.05, 0.3], "typical_p": [1.0, 1.0, 0.7]}
    chance = random.Random(0)
    return [{name: chance.choice(values) for name, values in choices.items()} for _ in range(count)]


@pytest.mark.parametrize("settings", [{}, *random_cuts(40)], ids=lambda settings: str(list(settings.values())))
def test_sampling_keeps_the_tokens_that_generate_keeps(model, settings):
    settings = settings | {"do_sample": True, "max_new_tokens": 1}
    [scores] = generate(model, settings, output_scores=True, return_dict_in_generate=True).scores
    _, [out] = steps(model, P.from_generation_config(settings))
    kept = (out.sampling_mask[0, :, None] >> torch.arange(32) & 1).flatten().bool()
    assert kept.tolist() == scores[0].isfinite().tolist()


@pytest.mark.parametrize(
    ("config", "overrides", "wanted"),
    [
        ({"temperature": 0.6, "top_p": 0.9, "top_h": 0.4, "length_penalty": 2.0, "use_cache": False}, {}, GREEDY),
        ({"num_beams": 1, "min_length": 0, "suppress_tokens": [], "stop_strings": [], "guidance_scale": 1}, {}, GREEDY),
        ({"num_beams": 4, "max_length": 142}, {"num_beams": 1, "max_tokens": None}, {"temperature": 0}),
        ({"max_length": 4096, "do_sample": True, "top_k": 0}, {}, {"max_length": 4096}),
        ({"top_p": 0.9, "min_p": 0.1}, {}, GREEDY),
        ({"bad_words_ids": [[7, 55]]}, {"bad_words": [[7, 55]]}, GREEDY | {"bad_words": [[7, 55]]}),
        ({"bad_words_ids": [[3], [7, 55]]}, {}, GREEDY | {"bad_words": [[3]], "banned_sequences": [[7, 55]]}),
        ({"max_length": 142}, {"max_new_tokens": 7}, GREEDY | {"max_tokens": 7}),
        ({"top_p": 0.9}, {"temperature": 0.7}, {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "max_tokens": 20}),
        ({"do_sample": True, "top_p": 0.9}, {"do_sample": False}, GREEDY),
        ({"do_sample": "true", "top_k": "0", "presence_penalty": 1.5}, {}, {"presence_penalty": 1.5, "max_tokens": 20}),
        ({"eos_token_id": 2}, {"stop_token_ids": [5]}, GREEDY | {"stop_token_ids": [5]}),
    ],
)
def test_neutral_settings_and_overrides(config, overrides, wanted):
    assert P.from_generation_config(config, **overrides) == P(**wanted)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_beams": 4, "forced_bos_token_id": 0}, "cannot honour num_beams = 4, forced_bos_token_id = 0"),
        ({"Temperature": 0.5}, "'Temperature' is no setting: write it as temperature"),
        ({"min_length": 56}, "cannot honour min_length = 56"),
        ({"begin_suppress_tokens": [220]}, "cannot honour begin_suppress_tokens"),
        ({"stop_strings": "end"}, "cannot honour stop_strings"),
        ({"do_sample": True, "eta_cutoff": 3e-4}, "cannot honour eta_cutoff"),
        ({"sequence_bias": [[[1, 2], 3.0]]}, r"cannot honour sequence_bias for \(1, 2\)"),
        ({"sequence_bias": [1, 2]}, r"sequence_bias must be a list of \[ids, bias\]"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a list of token ids, not '</s>'"),
        ({"do_sample": "perhaps"}, "do_sample must be True or False"),
        ("generation_config.json", "config must be a GenerationConfig or its dict"),
    ],
)
def test_a_refusal_names_the_setting(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        P.from_generation_config(config)


@pytest.mark.parametrize(
    "config",
    [
        transformers.GenerationConfig(watermarking_config=transformers.WatermarkingConfig(hashing_key=7531)),
        {"watermarking_config": {"keys": [7531], "ngram_len": 5}},
        {"watermark": {"key": "7531"}},
    ],
    ids=["green list", "SynthID", "SGLang"],
)
def test_a_watermark_is_refused_without_showing_its_key(config):
    for read in (P.from_generation_config, lambda given: P.from_openai({}, defaults=given)):
        with pytest.raises(ValueError, match="cannot honour watermark") as refusal:
            read(config)
        assert "7531" not in str(refusal.value)


#: The fields that do not change the draw, unless beam search is on, which is refused.
NOT_SAMPLING = """
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind bos_token_id cache_config
    cache_implementation compile_config continuous_batching_config decoder_start_token_id disable_compile
    diversity_penalty early_stopping is_assistant length_penalty low_memory max_cache_len max_matching_ngram_size
    num_assistant_tokens num_assistant_tokens_schedule num_beam_groups num_return_sequences output_attentions
    output_hidden_states output_logits output_scores pad_token_id prefill_chunk_size prompt_lookup_num_tokens
    remove_invalid_values renormalize_logits return_dict_in_generate speculation_type target_lookbehind
    transformers_version use_cache use_mtp
"""


def test_every_sampling_field_of_transformers_is_known():
    known = {*KEYS, *(field.name for field in dataclasses.fields(P)), *NOT_SAMPLING.split()}
    assert [name for name in vars(transformers.GenerationConfig()) if name not in known and name[0] != "_"] == []


@pytest.mark.slow
def test_published_configs():
    load = transformers.GenerationConfig.from_pretrained
    assert P.from_generation_config(load("HuggingFaceTB/SmolLM2-135M-Instruct")) == P(**GREEDY, stop_token_ids=2)
    with pytest.raises(ValueError, match=r"num_beams = 4, forced_bos_token_id = 0, .* min_length = 56"):
        P.from_generation_config(load("facebook/bart-large-cnn"))
    whisper = load("openai/whisper-tiny")
    params = P.from_generation_config(whisper, max_tokens=9, begin_suppress_tokens=None, forced_decoder_ids=None)
    assert params.logit_bias == dict.fromkeys(whisper.suppress_tokens, -math.inf)
