"""SmolLM2 behind the interface that serving engines give a model: flat rows of token, position and slot.

Prompts, single tokens and runs of drafts all take the same call, and it never reads a value back from the device.
"""

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _attend(module, query, key, value, attention_mask, *, slot_cache, cells, visible, scaling, **_):
    keys, values = slot_cache[module.layer_idx]
    keys[:, :, cells], values[:, :, cells] = key, value
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(query, keys, values, visible, scale=scaling, enable_gqa=True).transpose(1, 2), None


transformers.AttentionInterface.register("by_slot", _attend)


class SmolModel:
    def __init__(self, device, max_requests, max_len, name=NAME):
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="by_slot"
        )
        self.model, config = model.to(device).requires_grad_(False), model.config
        self.vocab_size, self.max_len, self.device = config.vocab_size, max_len, device
        self.cells = torch.arange(max_requests * max_len + 1, device=device)  # Padding rows write to the last one.
        shape = config.num_hidden_layers, 2, 1, config.num_key_value_heads, len(self.cells), config.head_dim
        self.cache = torch.zeros(shape, device=device)

    def chat(self, message):
        """The prompt's ids for one message from the user."""
        conversation = [{"role": "user", "content": message}]
        return self.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)

    def hidden(self, input_ids, positions, slots):
        """Each row sees its own slot up to its own position, so a refused draft needs no undoing."""
        first = torch.where(slots < 0, len(self.cells) - 1, slots * self.max_len)
        cells = first + positions
        visible = (self.cells >= first[:, None]) & (self.cells <= cells[:, None])
        extras = {"slot_cache": self.cache, "cells": cells, "visible": visible}
        return self.model.model(input_ids[None], position_ids=positions[None], use_cache=False, **extras)[0][0]

    def prefill(self, slot, prompt_ids):
        """All but the prompt's last token, which `Sampler.next_inputs` gives to the first step."""
        positions = torch.arange(len(prompt_ids) - 1, device=self.device)
        self.hidden(torch.tensor(prompt_ids[:-1], device=self.device), positions, torch.full_like(positions, slot))

    def copy(self, source, target):
        """Give one slot another's KV cache, after `Sampler.fork`."""
        by_slot = self.cache[..., :-1, :].unflatten(-2, (-1, self.max_len))
        by_slot[..., target, :, :] = by_slot[..., source, :, :]

    def __call__(self, input_ids, positions, slots):
        return self.model.lm_head(self.hidden(input_ids, positions, slots))
