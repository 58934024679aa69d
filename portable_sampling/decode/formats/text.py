"""Turns the text that clients send in bans, biases and DRY's breakers into token ids."""

import functools
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any, Protocol

from ... import values
from ...ops.rows import BANNED
from .reading import from_text

#: Each new breaker costs a search of the whole vocabulary, so one request may not send very many.
MAX_BREAKERS = 256

_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?\s*")


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that the readers use."""

    def __len__(self) -> int: ...

    def __hash__(self) -> int: ...

    def encode(self, text: str, /, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> str: ...


def bad_words(tokenizer: Tokenizer | None, key: str, given: Any) -> Any:
    """Read a list of token sequences or of words. A word is banned both with and without a space before it."""
    entries = [given] if isinstance(given, str) else given
    if not _holds_text(entries):
        return given
    words: list[Any] = []
    for entry in entries:
        if isinstance(entry, str):
            word = entry.lstrip(" ") or entry
            words += dict.fromkeys(_encode(tokenizer, key, text) for text in (word, f" {word}"))
        else:
            words.append(entry)
    return words


def logit_bias(tokenizer: Tokenizer | None, key: str, given: Any) -> Any:
    """Read biases as llama.cpp does: `false` is a ban, and a text stands for each of its tokens."""
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return given  # `SamplingParams` says what is wrong with it.
    biases = []
    for token, entry in pairs:
        bias = from_text(entry)
        is_text = isinstance(token, str) and not _NUMBER.fullmatch(token)
        ids = _encode(tokenizer, key, token) if is_text else [token]
        biases += [(each, BANNED if bias is False else bias) for each in ids]
    return biases or None


def dry_breakers(tokenizer: Tokenizer | None, key: str, given: Any) -> Any:
    """Read a list of ids or of strings. The list may itself be JSON text, with or without its brackets.

    A string stands for every token whose text contains it, as in llama.cpp. If no token contains it, it stands for its
    last token, as in text-generation-webui.
    """
    entries = _parsed_list(key, given) if isinstance(given, str) else given
    if not _holds_text(entries):
        return entries
    if len(entries) > MAX_BREAKERS:
        raise ValueError(f"{key} has {len(entries)} entries; with text, the limit is {MAX_BREAKERS}")
    ids = set(values.token_set(key, [entry for entry in entries if not isinstance(entry, str)]))
    for text in entries:
        if isinstance(text, str):
            last_token = _encode(tokenizer, key, text)[-1]
            assert tokenizer is not None
            ids.update(_tokens_containing(tokenizer, len(tokenizer), text) or [last_token])
    return sorted(ids)


def _holds_text(entries: Any) -> bool:
    return isinstance(entries, list | tuple) and any(isinstance(entry, str) for entry in entries)


def _parsed_list(key: str, text: str) -> Any:
    problem = f"{key} must be a list, or the JSON text of one, not {reprlib.repr(text)}"
    if text.isspace():  # This would parse as an empty list, but may well mean the breaker "\n".
        raise ValueError(problem)
    try:
        return json.loads(text if text.lstrip().startswith("[") else f"[{text}]", strict=False)
    except (ValueError, RecursionError):
        raise ValueError(problem) from None


def _encode(tokenizer: Tokenizer | None, key: str, text: str) -> tuple[int, ...]:
    if tokenizer is None:
        raise TypeError(f"{key} holds the text {reprlib.repr(text)}: give token ids, or pass tokenizer= to from_openai")
    if not text or not (ids := tokenizer.encode(text, add_special_tokens=False)):
        raise ValueError(f"{key} holds the text {reprlib.repr(text)}, which has no tokens")
    return tuple(ids)


@functools.lru_cache(maxsize=MAX_BREAKERS)
def _tokens_containing(tokenizer: Tokenizer, vocab_size: int, text: str) -> tuple[int, ...]:
    return tuple(token for token, own in enumerate(_token_texts(tokenizer, vocab_size)) if text in own)


@functools.lru_cache(maxsize=4)
def _token_texts(tokenizer: Tokenizer, vocab_size: int) -> list[str]:
    """Decode every token. Each follows another token, because some tokenizers drop a space that starts a text."""
    before = tokenizer.encode("a", add_special_tokens=False)
    start = len(tokenizer.decode(before, skip_special_tokens=False))
    return [tokenizer.decode([*before, token], skip_special_tokens=False)[start:] for token in range(vocab_size)]
