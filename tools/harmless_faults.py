"""Generated faults that change no result on legal input: shell-style patterns, each with its reason."""

_BANS = ("bitmask", "apply_bad_words", "apply_forced_tokens", "apply_min_tokens", "apply_no_repeat_ngram")

HARMLESS = {
    **{f"{op} reads logits in *": "a ban does not depend on a finite logit's value" for op in _BANS},
    "apply_forced_tokens writes logits in *": "it writes only 0 and -inf",
    "apply_top_n_sigma reads temperature in *": "it asks only whether a row is greedy",
    "apply_top_n_sigma reads temperature * is 1": "it asks only whether a row is greedy",
    "post_update reads history *": "it only appends",
    "store_outputs reads store_tokens *": "it only appends",
    "store_outputs reads store_index *": "a new position is above every stored one",
    "suffix_drafts reads min_token_prob within *": "one of 32 voters is a larger share",
    **{f"bincount reads {table} *": "it overwrites them" for table in ("seen", "counts")},
}
