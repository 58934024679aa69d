"""Prompts and settings for vLLM, as plain data."""

COUNTING = "one two three four one two three four one two"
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
    "schema": ("France's capital, in JSON: ", {"json": CITY, "max_tokens": 10}),
}

EOS = 2
CUTS = {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.01}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.7, "presence_penalty": 0.3}
SEEDED = {
    "untruncated": ("Once upon a time", {"seed": 1, "temperature": 1.0}),
    "everything": ("Once upon a time", {"seed": -2, "min_tokens": 3, "logit_bias": {EOS: 9.0}, **CUTS, **PENALTIES}),
    "draftable": (COUNTING, {"seed": 3, "temperature": 0.5, "top_p": 0.9, "frequency_penalty": 0.2}),
}
