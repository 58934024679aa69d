"""The real `generate`, on small random models and on SmolLM2."""

import copy
import random

import pytest
import tokenizers
import torch
import transformers
from transformers import GenerationConfig

import portable_sampling as ps
from portable_sampling.engines.transformers import PortableSampling, tables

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


def run(model, seed=None, prompts=PROMPTS, ours=True, after=(), rules=None, **settings):
    processors = [PortableSampling(seed, **rules or {}), *after] if ours else list(after)
    defaults = {"max_new_tokens": 8, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(**padded(prompts), logits_processor=processors, **(defaults | settings))
    out.tokens = out.sequences[:, -len(out.logits) :].tolist()
    return out


def sampler_tokens(logits, prompts, seeds, **settings):
    """What the Sampler draws, on the reference backend, from each step's logits."""
    sampler = ps.Sampler(ps.select("cpu", backend="reference"), logits[0].shape[1], len(prompts), 64)
    requests = zip(prompts, seeds, strict=True)
    slots = [sampler.add(prompt, ps.SamplingParams(seed=seed, **settings)) for prompt, seed in requests]
    return torch.cat([sampler.step(step, slots).tokens.clone() for step in logits], dim=1).tolist()


def test_greedy_is_unchanged_by_us(model):
    settings = {"do_sample": False, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2}
    assert run(model, **settings).tokens == run(model, ours=False, **settings).tokens


@pytest.mark.parametrize(
    "cuts", [{"top_k": 0}, {"top_k": 5, "min_p": 0.1}, {"top_k": 0, "top_p": 0.7}, {"top_k": 40, "top_p": 0.9}]
)
def test_padded_rows_get_the_samplers_tokens(model, cuts):
    cuts = cuts | {"temperature": 0.8, "repetition_penalty": 1.3}
    out = run(model, SEEDS, do_sample=True, **cuts)
    assert out.tokens == sampler_tokens(out.logits, PROMPTS, SEEDS, **cuts)


def test_a_sampler_that_reads_the_config_gets_the_same_tokens(model):
    settings = {"do_sample": True, "temperature": 0.9, "top_k": 90, "top_p": 0.5, "min_p": 0.3}
    out, params = run(model, SEEDS, **settings), ps.SamplingParams.from_generation_config(settings)
    cuts = {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    assert out.tokens == sampler_tokens(out.logits, PROMPTS, SEEDS, **cuts, top_p_over=params.top_p_over)
    assert out.tokens != sampler_tokens(out.logits, PROMPTS, SEEDS, **cuts)


def few_tokens(input_ids, scores):
    """Text made of four tokens soon repeats itself. One of them is also the padding."""
    return scores.masked_fill(~torch.isin(torch.arange(VOCAB), torch.tensor([0, 5, 6, 7])), -torch.inf)


@pytest.mark.parametrize(
    "rules",
    [
        {"dry_multiplier": 5.0, "dry_allowed_length": 1, "dry_sequence_breakers": [7]},
        {"frequency_penalty": 2.0, "repetition_penalty": 3.0},
        {"presence_penalty": 9.0, "penalty_last_n": 2},
        {"no_repeat_ngram_size": 2, "no_repeat_ngram_window": 4},
        {"top_n_sigma": 0.5},
        {"xtc_probability": 0.8},
        {"temperature_last": True},
    ],
    ids=lambda rules: next(iter(rules)),
)
def test_our_rules_give_the_samplers_tokens_and_never_see_padding(model, rules, monkeypatch):
    monkeypatch.setattr(tables, "_FIRST_CAPACITY", 4)  # The history then has to grow.
    cuts = {"temperature": 4.0, "top_p": 0.8}
    settings = cuts | {"do_sample": True, "after": [few_tokens], "max_new_tokens": 12, "output_scores": True}
    out = run(model, SEEDS, rules=rules, **settings)
    assert out.tokens == sampler_tokens(out.logits, PROMPTS, SEEDS, allowed_token_ids=[0, 5, 6, 7], **cuts, **rules)
    assert out.tokens == sampler_tokens(out.scores, PROMPTS, SEEDS) != run(model, SEEDS, **settings).tokens


@pytest.fixture(scope="module")
def assistant(model):
    """It agrees with the model about most tokens."""
    similar, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    similar.lm_head.weight.data += 0.1 * torch.randn(similar.lm_head.weight.shape, generator=generator)
    return similar


@pytest.mark.parametrize("samples", [True, False])
@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
def test_drafts_change_no_token_and_no_score_and_save_steps(model, assistant, drafter, samples):
    settings = {"do_sample": samples, "after": [few_tokens], "max_new_tokens": 24, "output_scores": True}
    settings |= {"rules": {"presence_penalty": 0.3}} | (SAMPLED if samples else {})
    drafting = {"lookup": {"prompt_lookup_num_tokens": 3}, "assistant": {"assistant_model": assistant}}[drafter]
    plain, steps = run(model, 7, PROMPTS[:1], **settings), []
    with model.register_forward_hook(lambda *_: steps.append(None)):
        drafted = run(model, 7, PROMPTS[:1], **settings, **drafting)
    assert drafted.tokens == plain.tokens and len(steps) < 24
    torch.testing.assert_close(torch.stack(drafted.scores), torch.stack(plain.scores), atol=1e-4, rtol=1e-4)


def test_an_assistant_shares_the_models_noise_so_its_twin_is_never_refused(model):
    twin, steps = copy.deepcopy(model), []
    twin.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    inputs = {key: value[1:2] for key, value in padded(PROMPTS).items()}
    settings = {"do_sample": True, "max_new_tokens": 12, "pad_token_id": 0, "logits_processor": [PortableSampling(7)]}
    plain = model.generate(**inputs, **settings)
    with model.register_forward_hook(lambda *_: steps.append(None)):
        assert model.generate(**inputs, **settings, assistant_model=twin).equal(plain) and len(steps) == 2


def test_a_pipeline_numbers_its_prompts_across_its_batches(model):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCAB)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    pipeline = transformers.pipeline("text-generation", copy.deepcopy(model), tokenizer=tokenizer, device="cpu")

    def outputs(seed, prompts, **options):
        options |= SAMPLED | {"max_new_tokens": 8, "return_tensors": True, "num_return_sequences": 2}
        results = pipeline(prompts, logits_processor=[PortableSampling(seed)], **options)
        return [one["generated_token_ids"][-8:] for copies in results for one in copies]

    for seed in (7, [7, 8, 9]):
        wanted, prompts = run(model, seed, [[5, 6]] * 3, num_return_sequences=2, **SAMPLED).tokens, ["w5 w6"] * 3
        assert outputs(seed, prompts) == outputs(seed, prompts, batch_size=2) == wanted
        assert outputs(seed, (prompt for prompt in prompts)) == wanted
    with pytest.raises(ValueError, match="2 seeds, but the pipeline has at least 3 prompts"):
        outputs([7, 8], (prompt for prompt in prompts))

    by_sequence = [7, 8, 9, 10, 11, 12]
    wanted = run(model, by_sequence, [[5, 6]] * 3, num_return_sequences=2, **SAMPLED).tokens
    assert outputs(by_sequence, prompts, batch_size=2) == wanted
    with pytest.raises(ValueError, match="4 seeds for 3 prompts"):
        outputs([7, 8, 9, 10], prompts)


def test_a_row_gets_the_same_tokens_alone(model):
    together = run(model, SEEDS, **SAMPLED).tokens
    assert together == [run(model, s, [p], **SAMPLED).tokens[0] for s, p in zip(SEEDS, PROMPTS, strict=True)]


def test_settings_come_from_a_config_object_or_the_model(model, monkeypatch):
    expected = run(model, [7, 8, -3], **SAMPLED).sequences
    config = GenerationConfig(max_new_tokens=8, pad_token_id=0, **SAMPLED)
    ours = [PortableSampling(torch.tensor([7, 8, -3]))]
    assert model.generate(**padded(PROMPTS), generation_config=config, logits_processor=ours).equal(expected)
    monkeypatch.setattr(model, "generation_config", config)
    assert model.generate(**padded(PROMPTS), logits_processor=ours).equal(expected)
    assert [type(processor) for processor in ours] == [PortableSampling]


def test_copies_of_a_prompt_get_seeds_derived_from_its_seed(model):
    out = run(model, [7, 2**64 - 1], PROMPTS[:2], num_return_sequences=2, **SAMPLED)
    by_row = [ps.derive_seed(seed, copy) for seed in (7, 2**64 - 1) for copy in range(2)]
    assert out.tokens == run(model, by_row, [PROMPTS[0]] * 2 + [PROMPTS[1]] * 2, **SAMPLED).tokens
    assert out.tokens == run(model, by_row, PROMPTS[:2], num_return_sequences=2, **SAMPLED).tokens


def test_unseeded_rows_differ_and_follow_set_seed(model):
    def unseeded(global_seed):
        transformers.set_seed(global_seed)
        return run(model, [-1, -1, 7], [PROMPTS[0]] * 3, **SAMPLED).tokens

    first, other = unseeded(1), unseeded(2)
    assert first == unseeded(1)
    transformers.set_seed(1)
    assert run(model, None, [PROMPTS[0]] * 2, **SAMPLED).tokens == first[:2]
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


@pytest.mark.parametrize(("seed", "prompts", "copies"), [(7, 6, 1), (7, 2, 3), (7, 1, 6), ([7, 8], 2, 3)])
def test_rows_of_one_prompt_are_independent_and_the_first_has_the_seed_itself(model, seed, prompts, copies):
    out = run(model, seed, [PROMPTS[0]] * prompts, num_return_sequences=copies, do_sample=True)
    assert len(set(map(tuple, out.tokens))) == 6
    assert out.tokens[:1] == sampler_tokens([step[:1] for step in out.logits], PROMPTS[:1], [7], top_k=50)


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
    seeds = [ps.derive_seed(7, copy) for copy in range(3)]
    singly = [transcribe(whisper, seed, features[:1])[0] for seed in seeds]
    assert transcribe(whisper, 7, features[:1], num_return_sequences=3) == singly and len(set(map(tuple, singly))) == 3
    assert transcribe(whisper, [1, 7], features.flip(0), num_return_sequences=2)[2:] == singly[:2]
    assert transcribe(whisper, seeds[::-1], features[:1], num_return_sequences=3) == singly[::-1]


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


@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_each_of_musicgens_codebooks_gets_its_own_seed(guidance):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_codebooks": 3}
    config = transformers.MusicgenDecoderConfig(vocab_size=VOCAB, pad_token_id=VOCAB, bos_token_id=VOCAB, **sizes)
    model = transformers.MusicgenForCausalLM(config).eval()
    model.generation_config.update(decoder_start_token_id=VOCAB, num_return_sequences=1)
    guided = []
    if guidance > 1:  # The decoder alone has no text to be guided by, so its rows are doubled here.
        guided = [transformers.ClassifierFreeGuidanceLogitsProcessor(guidance)]

    def codes(seed):
        processors = [lambda _, scores: scores.repeat(1 + len(guided), 1), PortableSampling(seed), *guided]
        starts = torch.full((6, 1), VOCAB)
        return model.generate(starts, logits_processor=processors, do_sample=True, max_new_tokens=8).tolist()

    assert codes(7) == codes([ps.derive_seed(7, row) for row in range(6)])
    assert codes([7, 8]) == codes([ps.derive_seed(seed, codebook) for seed in (7, 8) for codebook in range(3)])
    with pytest.raises(ValueError, match="must not share a seed"):
        codes([7] * 6)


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


def test_top_p_is_a_share_of_what_there_was_before_min_p(model):
    def fixed(input_ids, scores):
        return torch.tensor([0.6, 0.25, 0.07, 0.04, 0.04] + [0] * (VOCAB - 5)).log().repeat(len(scores), 1)

    out = run(model, 7, after=[fixed], do_sample=True, top_p=0.9, min_p=0.1, num_return_sequences=10)
    assert {token for row in out.tokens for token in row} == {0, 1, 2}


def test_random_settings_keep_the_tokens_that_transformers_keeps(model):
    choices = {
        "temperature": [1.0, 0.6, 1.7],
        "top_k": [0, 1, 4, 30, 1000],
        "top_p": [1.0, 0.3, 0.8, 0.95],
        "min_p": [None, 0.0, 0.02, 0.2],
        "typical_p": [1.0, 1.0, 0.7],
        "epsilon_cutoff": [0.0, 0.0, 0.0, 0.01],
        "repetition_penalty": [1.0, 1.5],
    }
    generator = random.Random(0)
    for _ in range(80):
        settings = {name: generator.choice(values) for name, values in choices.items()}
        settings |= {"do_sample": True, "output_scores": True, "max_new_tokens": 1}
        ours, theirs = run(model, SEEDS, **settings), run(model, ours=False, **settings)
        assert ours.scores[0].isfinite().equal(theirs.scores[0].isfinite()), settings
        assert ours.tokens == sampler_tokens(theirs.scores, PROMPTS, SEEDS), settings


def test_a_bad_word_may_start_in_the_prompt(model):
    settings = {"do_sample": True, "sequence_bias": [[[55], 50.0]], "max_new_tokens": 1}
    assert run(model, 7, [[5, 7], [7, 5]], bad_words_ids=[[7, 55]], **settings).tokens[0] != [55]
    assert run(model, 7, [[5, 7], [7, 5]], **settings).tokens == [[55], [55]]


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
    with pytest.raises(ValueError, match="not in beam search"):
        run(model, 7, PROMPTS[:1], num_beams=2)
    with pytest.raises(ValueError, match="cannot honour assistant_ensemble_weight"):
        run(model, 7, PROMPTS[:1], assistant_model=model, assistant_ensemble_weight=0.5)
    with pytest.raises(ValueError, match=r"must run before TopKLogitsWarper.*because of EpsilonLogitsWarper"):
        run(model, rules={"top_n_sigma": 1}, do_sample=True, epsilon_cutoff=0.1)
    with pytest.raises(TypeError, match="no argument 'top_p': give it to generate"):
        PortableSampling(top_p=0.9)
    with pytest.raises(TypeError, match=r"no argument 'dry': its rules take .*dry_multiplier"):
        PortableSampling(dry=0.8)
    with pytest.raises(ValueError, match="dry_sequence_breakers"):
        run(model, rules={"dry_multiplier": 1, "dry_sequence_breakers": [VOCAB]})
    with pytest.raises(ValueError, match="a loop of your own"):
        PortableSampling()(torch.zeros(1, 1), torch.zeros(1, VOCAB))
    with pytest.raises(ValueError, match="ignore logits_processor"):
        run(model, cache_implementation="paged")
    with pytest.raises(ValueError, match="ignore logits_processor"):
        model.generate_batch(PROMPTS, logits_processor=[PortableSampling(8)])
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
