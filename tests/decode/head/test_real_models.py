"""Real layers and their own hidden states, from three families of model."""

import pytest
import torch
import transformers
from head_steps import Twins, every_setting

import portable_sampling as ps

TEXT = "The old lighthouse stood on the cliff, and every night its keeper climbed the stairs to light the lamp. " * 2
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, torch.bfloat16),
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, torch.float32),
    "google/flan-t5-small": (transformers.AutoModelForSeq2SeqLM, torch.float16),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_setting_gives_the_whole_products_tokens(name):
    loader, dtype = MODELS[name]
    model, states = loader.from_pretrained(name, dtype=torch.float32), []
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    model.lm_head.register_forward_pre_hook(lambda _, given: states.append(given[0][0]))
    model(ids, **{"labels": ids} if model.config.is_encoder_decoder else {})

    ops, prompt = ps.select("cpu", backend="cpu"), ids[0].tolist()
    layer = ps.OutputLayer(ops, model.lm_head.weight.to(dtype))
    settings = every_setting(len(layer.weight), list(dict.fromkeys(prompt)))
    twins = Twins(ops, layer, settings, prompt)
    for turn in range(16):
        twins.step(states[0].roll(3 * turn, 0)[: len(settings)].to(dtype))
    assert layer.nbytes and not layer.is_stale
