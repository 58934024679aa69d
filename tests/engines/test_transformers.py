"""The real `generate`, on small random models and on SmolLM2."""

import warnings

import pytest
import torch
import transformers
from transformers import GenerationConfig

import portable_sampling as ps
from portable_sampling.engines.transformers import PortableSampling

VOCAB = 300
PROMPTS = [[5, 6, 7, 8, 9], [11, 12], [5, 6, 7]]
SEEDS = [7, 2**64 - 1, -3]
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, initializer_range=0.3, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def run(model, seed=None, prompts=PROMPTS, ours=True, after=(), **settings):
    processors = [PortableSampling(seed), *after] if ours else list(after)
    defaults = {"max_new_tokens": 8, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(**padded(prompts), logits_processor=processors, **(defaults | settings))
    out.tokens = out.sequences[:, -len(out.logits) :].tolist()
    return out


def sampler_tokens(logits, prompts, seeds, **settings):
    """What the Sampler draws, on the reference backend, from each step's logits."""
    sampler = ps.Sampler(
        ps.select("cpu", backend="reference"), logits[0].shape[1], len(prompts), 64, stages=["typical_p"]
    )
    requests = zip(prompts, seeds, strict=True)
    slots = [sampler.add(prompt, ps.SamplingParams(seed=seed, **settings)) for prompt, seed in requests]
    return torch.cat([sampler.step(step, slots).tokens.clone() for step in logits], dim=1).tolist()


def test_greedy_is_unchanged_by_us(model):
    settings = {"do_sample": False, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2}
    assert run(model, **settings).tokens == run(model, ours=False, **settings).tokens


@pytest.mark.parametrize("cuts", [{"top_k": 0}, {"top_k": 5}, {"top_k": 0, "top_p": 0.7}, SAMPLED])
def test_padded_rows_get_the_samplers_tokens(model, cuts):
    cuts = {name: value for name, value in cuts.items() if name != "do_sample"} | {"repetition_penalty": 1.3}
    out = run(model, SEEDS, do_sample=True, **cuts)
    assert out.tokens == sampler_tokens(out.logits, PROMPTS, SEEDS, **cuts)


def test_a_row_gets_the_same_tokens_alone(model):
    together = run(model, SEEDS, **SAMPLED).tokens
    assert together == [run(model, s, [p], **SAMPLED).tokens[0] for s, p in zip(SEEDS, PROMPTS, strict=True)]


def test_settings_come_from_a_config_object_or_the_model(model, monkeypatch):
    expected = run(model, SEEDS, **SAMPLED).sequences
    config = GenerationConfig(max_new_tokens=8, pad_token_id=0, **SAMPLED)
    ours = [PortableSampling(torch.tensor([7, -1, -3]))]
    assert model.generate(**padded(PROMPTS), generation_config=config, logits_processor=ours).equal(expected)
    monkeypatch.setattr(model, "generation_config", config)
    assert model.generate(**padded(PROMPTS), logits_processor=ours).equal(expected)
    assert [type(processor) for processor in ours] == [PortableSampling]


def test_copies_of_a_prompt_count_up_from_its_seed(model):
    out = run(model, [7, 2**64 - 1], PROMPTS[:2], num_return_sequences=2, **SAMPLED)
    assert out.tokens == run(model, [7, 8, -1, 0], [PROMPTS[0]] * 2 + [PROMPTS[1]] * 2, **SAMPLED).tokens
    assert out.tokens == run(model, [7, 8, -1, 0], PROMPTS[:2], num_return_sequences=2, **SAMPLED).tokens


def test_unseeded_rows_differ_and_follow_set_seed(model):
    def unseeded(global_seed):
        transformers.set_seed(global_seed)
        return run(model, [None, None, 7], [PROMPTS[0]] * 3, **SAMPLED).tokens

    first, other = unseeded(1), unseeded(2)
    assert first == unseeded(1)
    assert first[0] != first[1] and first[0] != other[0] and first[2] == other[2]


def test_embedded_prompts_count_towards_the_position(model):
    inputs = padded(PROMPTS)
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs.pop("input_ids")), "max_new_tokens": 8}
    tokens = model.generate(**inputs, **embedded, logits_processor=[PortableSampling(SEEDS)], **SAMPLED)
    assert tokens.tolist() == run(model, SEEDS, **SAMPLED).tokens


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["padded", "a mask of ones"])
@pytest.mark.parametrize("only_the_new_id", [True, False])
def test_continuing_from_a_cache_gives_the_tokens_of_one_long_call(model, prompts, only_the_new_id):
    (ids, mask), seeds, carried = padded(prompts).values(), SEEDS[: len(prompts)], {}
    settings = SAMPLED | {"max_new_tokens": 1, "pad_token_id": 0, "return_dict_in_generate": True}
    for _ in range(8):
        given = ids[:, -1:] if carried and only_the_new_id else ids
        out = model.generate(
            given, attention_mask=mask, logits_processor=[PortableSampling(seeds)], **carried, **settings
        )
        carried = {"cache": out.cache} if "cache" in out else {"past_key_values": out.past_key_values}
        ids, mask = torch.cat((ids, out.sequences[:, -1:]), 1), torch.nn.functional.pad(mask, (0, 1), value=1)
    assert carried and ids[:, -8:].tolist() == run(model, seeds, prompts, **SAMPLED).tokens


def test_seeds_that_collide_keep_their_tokens_and_warn(model):
    with pytest.warns(UserWarning, match="two rows have the seed 8"):
        tokens = run(model, [7, 8], [PROMPTS[0]] * 2, num_return_sequences=3, **SAMPLED).tokens
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tokens == run(model, [7, 8, 9, 8, 9, 10], [PROMPTS[0]] * 6, **SAMPLED).tokens
        run(model, [7, 8], PROMPTS[:2], num_return_sequences=3, **SAMPLED)
        run(model, [7, 10], [PROMPTS[0]] * 2, num_return_sequences=3, **SAMPLED)


@pytest.fixture(scope="module")
def whisper():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 10, "max_target_positions": 32}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 16}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=VOCAB, begin_suppress_tokens=None, **sizes, **ids)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = GenerationConfig(do_sample=True, suppress_tokens=[0, 1, 2, VOCAB - 2, VOCAB - 1], **ids)
    model.generation_config.no_timestamps_token_id = VOCAB - 2
    return model


def transcribe(whisper, seed, features, **settings):
    settings = {"temperature": 1.0, "max_new_tokens": 6} | settings
    return whisper.generate(features, logits_processor=[PortableSampling(seed)], **settings).tolist()


def test_whisper_copies_its_inputs_itself_and_each_copy_gets_its_own_seed(whisper):
    features = torch.randn(2, 4, 20)
    singly = [transcribe(whisper, seed, features[:1])[0] for seed in (7, 8, 9)]
    assert transcribe(whisper, 7, features[:1], num_return_sequences=3) == singly and len(set(map(tuple, singly))) == 3
    assert transcribe(whisper, [1, 7], features.flip(0), num_return_sequences=2)[2:] == singly[:2]
    assert transcribe(whisper, [9, 7, 8], features[:1], num_return_sequences=3) == [singly[2], *singly[:2]]


def test_whispers_first_sampled_attempt_has_the_seeds_own_noise_and_a_retry_has_other(whisper):
    def last_attempt(*temperatures):
        return transcribe(whisper, 7, torch.zeros(1, 4, 20), temperature=temperatures, logprob_threshold=0.0)

    assert last_attempt(1.0) == last_attempt(0.0, 1.0) != last_attempt(1.0, 1.0)


def test_whispers_segments_get_noise_of_their_own_and_keep_their_prompts_seed(whisper, monkeypatch):
    monkeypatch.setattr(transformers.WhisperTimeStampLogitsProcessor, "__call__", lambda self, ids, scores: scores)
    silence, long = torch.zeros(2, 4, 40), {"return_timestamps": True, "condition_on_prev_tokens": False}
    mask = (torch.arange(40) < torch.tensor([[20], [40]])).long()
    _, both = transcribe(whisper, [1, 7], silence, attention_mask=mask, **long)
    assert len(both) == 12 and both[:6] != both[6:] and [both] == transcribe(whisper, 7, silence[:1], **long)


def test_codebooks_that_would_share_a_seed_are_refused(model, monkeypatch):
    monkeypatch.setattr(model, "num_codebooks", 3, raising=False)
    with pytest.raises(ValueError, match="a row for each codebook"):
        run(model, 7, **SAMPLED)
    assert len(run(model, SEEDS, **SAMPLED).tokens) == 3


def test_typical_p_is_ours(model, monkeypatch):
    monkeypatch.setattr(transformers.TypicalLogitsWarper, "__call__", None)
    out = run(model, SEEDS, do_sample=True, temperature=0.8, typical_p=0.6)
    assert out.tokens == sampler_tokens(out.logits, PROMPTS, SEEDS, temperature=0.8, top_k=50, typical_p=0.6)


def test_an_encoder_decoder_counts_the_decoders_tokens():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "eos_token_id": None}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCAB, **sizes)).eval()
    out = run(model, SEEDS, do_sample=True, top_k=20, temperature=3.0, decoder_start_token_id=1)
    assert out.tokens == sampler_tokens(out.logits, [[1]] * 3, SEEDS, top_k=20, temperature=3.0)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 30, "top_p": 0.8},
        {"top_k": 0, "min_p": 0.1, "renormalize_logits": True},
        {"temperature": 0.7, "top_p": 0.9, "typical_p": 0.5},
        {"temperature": 0.7, "min_p": 0.01, "typical_p": 0.5},
        {"temperature": 0.7, "top_h": 0.6, "top_k": 9},
        {"watermarking_config": transformers.WatermarkingConfig(bias=3.0)},
        {"after": [transformers.SuppressTokensLogitsProcessor(list(range(150)))], "suppress_tokens": [200]},
    ],
)
def test_scores_are_those_of_transformers_and_the_draw_is_from_them(model, settings):
    settings = settings | {"do_sample": True, "output_scores": True, "max_new_tokens": 2}
    out = run(model, SEEDS, **settings)
    torch.testing.assert_close(out.scores[0], run(model, ours=False, **settings).scores[0])
    assert out.tokens == sampler_tokens(out.scores, PROMPTS, SEEDS)
    assert (out.scores[-1].isfinite().sum(dim=1) > 1).any()


def test_min_p_comes_before_top_p_here_and_after_it_in_transformers(model):
    def fixed(input_ids, scores):
        return torch.tensor([0.5, 0.3] + [0.2 / (VOCAB - 2)] * (VOCAB - 2)).log().expand_as(scores)

    def kept(ours):
        settings = {"do_sample": True, "top_k": 0, "top_p": 0.6, "min_p": 0.1, "output_scores": True}
        return int(run(model, ours=ours, after=[fixed], max_new_tokens=1, **settings).scores[0][0].isfinite().sum())

    assert (kept(ours=True), kept(ours=False)) == (1, 2)


def test_a_finished_row_is_padded_and_the_others_go_on(model):
    free = run(model, SEEDS, **SAMPLED).tokens
    stop = next(token for token in free[0][:-1] if token not in free[1] + free[2])
    kept = free[0].index(stop) + 1
    assert run(model, SEEDS, eos_token_id=stop, **SAMPLED).tokens == [free[0][:kept] + [0] * (8 - kept), *free[1:]]


def test_a_streamer_gets_every_token_and_the_end(model):
    class Streamer(list):
        def put(self, ids):
            self.append(ids.flatten().tolist())

        def end(self):
            self.append("end")

    out = run(model, 7, PROMPTS[:1], streamer=(streamer := Streamer()), **SAMPLED)
    assert streamer == [PROMPTS[0], *([token] for token in out.tokens[0]), "end"]


def test_the_given_ops_are_used(model):
    eager, calls = ps.select("cpu", backend="eager"), []

    class Counting(ps.Backend):
        def implementations(self, device):
            return {"sample": lambda logits, slots, positions, state: sample(logits, slots, positions, state)}

    def sample(*arguments):
        calls.append(arguments)
        return eager.sample(*arguments)

    ours = PortableSampling(ops=ps.select("cpu", backend=Counting(), verify=False))
    model.generate(**padded(PROMPTS), logits_processor=[ours], max_new_tokens=3, pad_token_id=0)
    assert len(calls) == 3


def test_what_cannot_work_is_refused(model):
    for settings in ({"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"assistant_model": model}):
        with pytest.raises(ValueError, match="not in beam search, assisted decoding"):
            run(model, 7, PROMPTS[:1], **settings)
    with pytest.raises(ValueError, match="a loop of your own"):
        PortableSampling()(torch.zeros(1, 1), torch.zeros(1, VOCAB))
    with pytest.raises(ValueError, match='"paged" ignores logits_processor'):
        run(model, cache_implementation="paged")
    with pytest.raises(ValueError, match="2 seeds for 3 prompts"):
        run(model, [1, 2], **SAMPLED)
    with pytest.raises(ValueError, match="more than one"):
        run(model, after=[PortableSampling()])
    with pytest.raises(TypeError, match="seed"):
        PortableSampling("7")
    with pytest.raises(ValueError, match="seed"):
        PortableSampling([2**64])


@pytest.mark.slow
def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = tokenizer(["The capital of France is", "Once upon"]).input_ids
    assert run(model, prompts=prompts).tokens == run(model, prompts=prompts, ours=False).tokens
    out = run(model, [1, 2], prompts, do_sample=True, top_p=0.9, bad_words_ids=[[7042]], min_new_tokens=8)
    settings = {"top_k": 50, "top_p": 0.9, "bad_words": [[7042]], "min_tokens": 8, "stop_token_ids": [2]}
    assert out.tokens == sampler_tokens(out.logits, prompts, [1, 2], **settings)

    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=10)
    run(model, prompts=prompts[:1], streamer=streamer, stop_strings=["Paris"], tokenizer=tokenizer)
    assert "".join(streamer) == " Paris"
