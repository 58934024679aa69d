"""Prompts and settings for vLLM, as plain data."""

COUNTING = "one two three four one two three four one two"
THINK_START, THINK_END = " Think", " So, done."
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}

# Greedy requests, whose results do not depend on whose sampler runs.
COMPARED = {
    "plain": (COUNTING, {"logprobs": 3, "prompt_logprobs": 2}),
    "penalized": (COUNTING, {"repetition_penalty": 1.3, "frequency_penalty": 1.5, "presence_penalty": 0.5}),
    "bad words": (COUNTING, {"bad_words": ["four one"], "logprob_token_ids": [5, 1296]}),
    "biased": ("Hi", {"logit_bias": {2: 100.0, 7042: 50.0}, "min_tokens": 3}),
    "allowed": ("Hi", {"allowed_token_ids": [300, 400, 500], "max_tokens": 3}),
    # These ids are not in the prompt, so vLLM's own bitset would not have them.
    "output only": ("Hi", {"allowed_token_ids": [300, 400, 500], "frequency_penalty": 2, "repetition_penalty": 2}),
    # The forced tokens win over the list.
    "thinking": (f"Now{THINK_START}", {"thinking_token_budget": 2, "allowed_token_ids": [300], "max_tokens": 8}),
    "schema": ("France's capital, in JSON: ", {"json": CITY, "max_tokens": 10}),
}

EOS = 2
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
CUTS = {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.01}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.7, "presence_penalty": 0.3}
SEEDED = {
    "untruncated": ("Once upon a time", {"seed": 1, "temperature": 1.0}),
    "everything": ("Once upon a time", {"seed": -2, "min_tokens": 3, "logit_bias": {EOS: 9.0}, **CUTS, **PENALTIES}),
    "draftable": (COUNTING, {"seed": 3, "temperature": 0.5, "top_p": 0.9, "frequency_penalty": 0.2}),
}
_RULES = {
    "window": {"temperature": 0.5, "repetition_penalty": 4.0, "extra_args": {"penalty_last_n": 2}},
    "repeats": {"temperature": 0.1, "extra_args": {"dry_multiplier": 3.0, "no_repeat_ngram_size": 5}},
    "cuts": {"temperature": 2.0, "min_p": 1e-4, "top_k": 90, "extra_args": {"top_n_sigma": 4.0, "typical_p": 0.6}},
    "last": {"temperature": 2.0, "top_p": 0.9, "extra_args": {"temperature_last": 1, "xtc_probability": 0.7}},
    "total": {"temperature": 2.0, "top_p": 0.2, "top_k": 90, "extra_args": {"top_p_over": "all"}},
}
RULED = {name: (COUNTING, own | {"seed": seed}) for seed, (name, own) in enumerate(_RULES.items(), start=20)}

WATERMARK = {"key": 2**63 + 12345, "algorithm": "dual_key_gumbel", "alpha": 0.4, "context_width": 2}
_MARKED = {
    "free": {"temperature": 1.0},
    "cut": {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 1},
    "repeating": {"temperature": 2.0, "allowed_token_ids": [300, 400]},
    "opted out": {"temperature": 1.0, "watermarking": False},
    "greedy": {"temperature": 0},
}
MARKED = {
    name: ("Once upon a time", own | {"seed": seed, "max_tokens": 10})
    for seed, (name, own) in enumerate(_MARKED.items(), start=30)
}
