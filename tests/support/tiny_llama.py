"""A random one-layer Llama for testing servers. Its tokens are made-up words, some far commoner than others."""

from itertools import product

import numpy as np

WIDTH, HEADS, CONTEXT = 32, 2, 256
WORDS = ["".join(letters) for letters in product("zqx", "aeiou", "vkjb")]
#: Ids 0 to 2 are special, the words follow, and then come the 256 bytes.
NUM_SPECIAL = 3
VOCAB = NUM_SPECIAL + len(WORDS) + 256


def weights():
    """By their names in transformers, and then in GGUF."""
    random = np.random.default_rng(0)

    def normal(scale, *shape):
        return (scale * random.standard_normal(shape)).astype(np.float32)

    embedding, output = normal(1, VOCAB, WIDTH), normal(0.3, VOCAB, WIDTH)
    embedding[:, 0] = 5  # A constant feature, through which the output layer gives each token a prior.
    output[:, 0] = -3
    output[NUM_SPECIAL : NUM_SPECIAL + len(WORDS), 0] = 2 + normal(0.4, len(WORDS))
    ones, layer = np.ones(WIDTH, dtype=np.float32), "model.layers.0."
    square = {f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"} | {"self_attn.o_proj": "attn_output"}
    square |= {f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
    return {
        ("model.embed_tokens", "token_embd"): embedding,
        ("model.norm", "output_norm"): ones,
        ("lm_head", "output"): output,
        (f"{layer}input_layernorm", "blk.0.attn_norm"): ones,
        (f"{layer}post_attention_layernorm", "blk.0.ffn_norm"): ones,
        **{(layer + name, f"blk.0.{other}"): normal(0.1, WIDTH, WIDTH) for name, other in square.items()},
    }


def save_for_transformers(folder):
    import tokenizers
    import torch
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    texts = ["<unk>", "<s>", "</s>", *(f"\u0120{word}" for word in WORDS), *sorted(byte_level.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: at for at, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{{ messages[0].content }}",
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1, num_attention_heads=HEADS
    )
    model = transformers.LlamaForCausalLM(config)
    model.load_state_dict({f"{name}.weight": torch.from_numpy(value) for (name, _), value in weights().items()})
    model.save_pretrained(folder)


def save_as_gguf(path):
    import gguf

    writer, kinds = gguf.GGUFWriter(path, "llama"), gguf.TokenType
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    words, single_bytes = [f"\u2581{word}" for word in WORDS], [f"<0x{byte:02X}>" for byte in range(256)]
    writer.add_token_list(["<unk>", "<s>", "</s>", *words, *single_bytes])
    writer.add_token_scores([0.0] * VOCAB)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.NORMAL] * len(WORDS), *[kinds.BYTE] * 256])
    for (_, name), value in weights().items():
        writer.add_tensor(f"{name}.weight", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
