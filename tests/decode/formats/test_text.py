"""Text in a request's bans, biases and DRY breakers."""

import math

import pytest
import tokenizers
import transformers

import portable_sampling as ps

P = ps.SamplingParams
PIECES = ["a", "f", "i", "v", "e", "_", "\n", ":", "fi", "ve", "five", "_five", ":\n", "7"]
MERGES = [("f", "i"), ("v", "e"), ("fi", "ve"), ("_", "five"), (":", "\n")]
ID = {piece: token for token, piece in enumerate(PIECES)}


@pytest.fixture(scope="module")
def tokenizer():
    """Like SentencePiece, it drops the space that starts a decoded text."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ID, MERGES))
    inner.normalizer = tokenizers.normalizers.Replace(" ", "_")
    decoders = tokenizers.decoders
    inner.decoder = decoders.Sequence([decoders.Replace("_", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("words", [["five"], [" five"], "five"], ids=repr)
def test_a_word_is_banned_with_and_without_a_space(tokenizer, words):
    assert P.from_openai({"bad_words": words}, tokenizer=tokenizer) == P(bad_words=[[ID["five"]], [ID["_five"]]])


def test_words_and_ids_mix(tokenizer):
    params = P.from_openai({"bad_words": ["7a", [1, 2]]}, tokenizer=tokenizer)
    assert params == P(bad_words=[[ID["7"], ID["a"]], [ID["_"], ID["7"], ID["a"]], [1, 2]])


@pytest.mark.parametrize(
    ("breakers", "pieces"),
    [
        (["\n"], ["\n", ":\n"]),
        ('["\\n"]', ["\n", ":\n"]),
        ('"\\n", ":"', ["\n", ":", ":\n"]),
        ([" ", 0], ["a", "_", "_five"]),
        (["a7"], ["7"]),
        ("", []),
    ],
)
def test_a_breaker_is_every_token_that_contains_it(tokenizer, breakers, pieces):
    params = P.from_openai({"dry_multiplier": 1, "dry_sequence_breakers": breakers}, tokenizer=tokenizer)
    assert [PIECES[token] for token in params.dry_sequence_breakers] == pieces


def test_a_bias_on_text_goes_to_each_of_its_tokens(tokenizer):
    params = P.from_openai({"logit_bias": {"five:": False, "2": 1}}, tokenizer=tokenizer)
    assert params == P(logit_bias={ID["five"]: -math.inf, ID[":"]: -math.inf, 2: 1})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"bad_words": [""]}, "bad_words holds the text '', which has no tokens"),
        ({"dry_sequence_breakers": "\n"}, "must be a list, or the JSON text of one"),
        ({"dry_sequence_breakers": ":"}, "must be a list, or the JSON text of one"),
        ({"dry_sequence_breakers": ["a"] * 257}, "the limit is 256"),
        ({"logit_bias": {"-1": 5}}, "each id in logit_bias must be an int"),
    ],
)
def test_bad_text_is_refused(tokenizer, body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        P.from_openai(body | {"dry_multiplier": 1}, tokenizer=tokenizer)
