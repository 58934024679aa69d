"""Masks written by a real grammar engine mean to us what they mean to it."""

import itertools
import re
import string

import llguidance
import llguidance.numpy
import pytest
import torch

import portable_sampling as ps

PATTERN = "[a-f]{3}-[0-9]{4}"
PAIRS = ["".join(pair).encode() for pair in itertools.product(string.hexdigits[:16] + "-x", repeat=2)]
TOKENS = [bytes([byte]) for byte in range(255)] + PAIRS + [b"\xff<end>"]
END = len(TOKENS) - 1
VOCAB = len(TOKENS) + 70  # Models pad their vocabulary past the tokenizer's, and so past the mask.


class Tokenizer:
    eos_token_id, bos_token_id, tokens, special_token_ids = END, None, TOKENS, (END,)

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


def could_match(text):
    return re.fullmatch(PATTERN.encode(), text + b"aaa-0000"[len(text) :])


@pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])
@pytest.mark.parametrize("seed", range(3))
def test_a_constrained_generation(backend, seed):
    ops, tokenizer = ps.select("cpu", backend=backend), llguidance.LLTokenizer(llguidance.TokenizerWrapper(Tokenizer()))
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex(PATTERN))
    words = llguidance.numpy.allocate_token_bitmask(1, tokenizer.vocab_size)
    state, slots = ps.SlotState(temperature=torch.ones(1), seeds=torch.tensor([seed])), torch.arange(1)
    text = b""
    for position in range(9):
        llguidance.numpy.fill_next_token_bitmask(matcher, words)
        mask, logits = torch.from_numpy(words), torch.zeros(1, VOCAB)
        token = int(ops.sample(logits, slots, slots + position, state, mask).tokens)

        ops.bitmask(logits, mask)
        allowed = set(logits[0].isfinite().nonzero().flatten().tolist())
        by_llguidance = {token for token, bias in enumerate(matcher.compute_logit_bias()) if bias}
        assert allowed == by_llguidance and token in allowed
        assert all(could_match(text + TOKENS[other]) for other in allowed - {END})
        if token == END:
            break
        assert matcher.consume_token(token)
        text += TOKENS[token]
    assert token == END and re.fullmatch(PATTERN.encode(), text)
