"""What the benchmark's requests ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from portable_sampling import SamplingParams, Watermark
from portable_sampling.ops import state
from portable_sampling.ops.coarse_copy import CoarseCopy
from portable_sampling.ops.tensors import MAX_VOCAB
from portable_sampling.stages.base import Stages
from portable_sampling.stages.table import RULES as BUILT_IN_RULES
from portable_sampling.stages.watermark import Scheme


@dataclass(frozen=True)
class Setting:
    #: Requests take these in turn.
    params: tuple[SamplingParams, ...]
    #: Optional arguments that the parameters do not imply.
    extras: tuple[str, ...] = ()
    #: If given, the first request takes these instead.
    first: SamplingParams | None = None
    #: How many tokens the first request holds, if more than the others.
    first_length: int | None = None
    #: What every request's tokens end with.
    ending: tuple[int, ...] = ()
    #: How many of the best tokens `topk_logprobs` reports, or the whole vocabulary if that is smaller.
    k: int = 20
    #: For a step: the arguments of `Sampler` that turn its side outputs, its soft cap or its watermark on.
    outputs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def uses(self) -> frozenset[str]:
        """The optional arguments and `SlotState` fields that this setting needs."""
        names = {"temperature", "seeds", *self.extras}
        for params in filter(None, (*self.params, self.first)):
            names.update(name for key, needs in _NEEDS.items() for name in needs if _is_set(params, key))
        if self.stages:
            names = {*names, *state.HISTORY_FIELDS, "reach", "longest"} - set(state.PENALTY_FIELDS)
        return frozenset(names)

    @property
    def stages(self) -> Stages:
        """The built-in rules that its requests use."""
        return tuple(stage for stage in BUILT_IN_RULES if any(map(stage.is_used, self.params)))

    def requests(self, batch: int, vocab: int) -> list[SamplingParams]:
        kinds = [_within(params, vocab) for params in self.params]
        requests = [kinds[slot % len(kinds)] for slot in range(batch)]
        return [_within(self.first, vocab), *requests[1:]] if self.first else requests


def _within(params: SamplingParams, vocab: int) -> SamplingParams:
    """Ids that are spread over a large vocabulary wrap around a smaller one, and a large k shrinks to fit."""
    bias, allowed = params.logit_bias, params.allowed_token_ids
    return replace(
        params,
        top_k=min(params.top_k, vocab // 2),
        logit_bias=bias and {token % vocab: value for token, value in bias.items()},
        allowed_token_ids=allowed and sorted({token % vocab for token in allowed}),
    )


def _is_set(params: SamplingParams, name: str) -> bool:
    return bool(getattr(params, name) != getattr(SamplingParams, name))


_NEEDS = {
    **{name: (name,) for name in ("top_k", "top_p", "min_p")},
    **{f"{kind}_penalty": state.PENALTY_FIELDS for kind in ("repetition", "frequency", "presence")},
    "logit_bias": state.BIAS_FIELDS,
    "allowed_token_ids": state.ALLOWED_FIELDS,
    "min_tokens": (*state.MIN_TOKENS_FIELDS, "stop_sequences", "num_stop_entries"),
    "bad_words": (*state.BAD_WORD_FIELDS, *state.HISTORY_FIELDS),
}

_TRUNCATED = SamplingParams(temperature=0.7, top_k=50, top_p=0.9)
_PENALIZED = replace(_TRUNCATED, repetition_penalty=1.1, frequency_penalty=0.2, presence_penalty=0.3)

#: The settings in which whole draws are compared.
DRAWS = {
    "greedy": Setting((SamplingParams(temperature=0.0),)),
    "temperature": Setting((SamplingParams(temperature=0.8),)),
    "min-p": Setting((SamplingParams(min_p=0.05),)),
    "top-k-top-p": Setting((_TRUNCATED,)),
    "mask-penalties": Setting((_PENALIZED,), ("mask",)),
    "top-p": Setting((SamplingParams(top_p=0.95),)),
}
DRAWS["mixed"] = Setting(tuple(setting.params[0] for setting in reversed(DRAWS.values())))

_LONG_WORD = tuple(range(300, 556))  # As long as a default `Sampler` allows.
_BIASED = replace(_TRUNCATED, logit_bias={499 * entry + 1: (entry % 5 - 2) * 1.5 for entry in range(300)})
_BANNING = replace(_TRUNCATED, bad_words=(_LONG_WORD,))

#: top-k-top-p, and in every request a list whose length the request controls. The bad word matches to its end.
LONG_LISTS = {
    "biases": Setting((_BIASED,)),
    "allowed-ids": Setting((replace(_TRUNCATED, allowed_token_ids=range(1, 149_000, 149)),)),
    "long-bad-word": Setting((_BANNING,), ending=_LONG_WORD[:-1]),
}
LONG_LOGPROBS = {
    "1000-logprobs": replace(DRAWS["greedy"], k=1000),
    "all-logprobs": replace(DRAWS["greedy"], k=MAX_VOCAB),
}

#: One large request among ordinary ones: the setting of its neighbours, and that of the whole batch.
ONE_LARGE = {
    "one-long-history": ("mask-penalties", replace(DRAWS["mask-penalties"], first_length=2**17)),
    "one-with-biases": ("top-k-top-p", replace(DRAWS["top-k-top-p"], first=_BIASED)),
    "one-long-bad-word": ("top-k-top-p", replace(DRAWS["top-k-top-p"], first=_BANNING, ending=_LONG_WORD[:-1])),
}

#: One built-in rule each, by its stage's name with hyphens, at the values that its authors suggest.
RULES = {
    "penalty-window": Setting((replace(_TRUNCATED, repetition_penalty=1.1, penalty_last_n=64),)),
    "dry": Setting((replace(_TRUNCATED, dry_multiplier=0.8),)),
    "no-repeat-ngram": Setting((replace(_TRUNCATED, no_repeat_ngram_size=3),)),
    "top-n-sigma": Setting((SamplingParams(top_n_sigma=1.0),)),
    "typical-p": Setting((SamplingParams(typical_p=0.9),)),
    "xtc": Setting((SamplingParams(xtc_probability=1.0),)),
    "temperature-last": Setting((replace(_TRUNCATED, temperature_last=True),)),
}

#: Cuts whose threshold lies far down the row.
DEEP_CUTS = {
    "top-k-2000": Setting((SamplingParams(top_k=2000),)),
    "top-p-temperature-last": Setting((SamplingParams(temperature=0.7, top_p=0.95, temperature_last=True),)),
}


def _scored(params: SamplingParams, mode: str) -> Setting:
    outputs = {"max_logprobs": 0, "logprobs_mode": mode, "entropy": True}
    return Setting((replace(params, logprobs=0),), outputs=outputs)


_NUCLEUS = SamplingParams(temperature=0.9, top_p=0.9)

#: What a rollout for reinforcement learning records: the token's log-probability and the entropy, or the kept tokens.
SIDE_OUTPUTS = {
    "tempered-logprobs": _scored(_TRUNCATED, "tempered"),
    "processed-logprobs": _scored(_TRUNCATED, "processed"),
    "top-p-processed-logprobs": _scored(_NUCLEUS, "processed"),
    "sampling-mask": Setting((_TRUNCATED,), outputs={"sampling_mask": True}),
    "top-p-sampling-mask": Setting((_NUCLEUS,), outputs={"sampling_mask": True}),
}

#: Gemma's cap, which the model has left to the sampler.
SOFT_CAPS = {
    "soft-cap": Setting((_TRUNCATED,), outputs={"soft_cap": 30.0}),
    "soft-cap-logprobs": Setting((replace(_TRUNCATED, logprobs=0),), outputs={"soft_cap": 30.0, "max_logprobs": 0}),
}

#: By name: a setting of `DRAWS`, and the engine whose watermark is added to it.
WATERMARKED = {
    f"{name}-marked-as-{scheme}": (name, scheme)
    for name in ("top-k-top-p", "min-p", "temperature")
    for scheme in get_args(Scheme)
}

SETTINGS = {
    **DRAWS,
    **SOFT_CAPS,
    **RULES,
    **DEEP_CUTS,
    **SIDE_OUTPUTS,
    **{
        name: replace(DRAWS[plain], outputs={"watermark": Watermark(scheme, 1)})
        for name, (plain, scheme) in WATERMARKED.items()
    },
    **LONG_LISTS,
    **LONG_LOGPROBS,
    **{name: setting for name, (_, setting) in ONE_LARGE.items()},
    # At temperature 1, since the peers' single ops expect logits that are already divided.
    "cuts": Setting((replace(_TRUNCATED, temperature=1.0),)),
    "screened": Setting((_TRUNCATED,), CoarseCopy._fields),
    "token-drafts": Setting((SamplingParams(),)),
    "draft-logits": Setting((SamplingParams(),), ("draft_logits",)),
    "repetition-stop": Setting((replace(_TRUNCATED, repetition_stop=(2, 64, 8)),), ("reach", "longest")),
    "draft-model": Setting((_TRUNCATED,), ("draft_logits",)),
    # The same requests, with their drafts as a chain and as a tree.
    "chain": Setting((_PENALIZED,)),
    "tree": Setting((_PENALIZED,), ("parents",)),
    "typical": Setting(
        (
            replace(
                _PENALIZED,
                logit_bias={7 * token + 1: (token % 5 - 2) * 1.5 for token in range(32)},
                min_tokens=2048,
                stop_token_ids=(0, 2, 200, 201),
                stop_sequences=((198, 198, 199),),
                bad_words=tuple(tuple(range(10 * word, 10 * word + word % 3 + 1)) for word in range(1, 9)),
            ),
        ),
        ("store_tokens", "store_index", "store_total"),
    ),
}
