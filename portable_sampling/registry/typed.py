"""Every op by name, with its reference's type, so that an editor shows the arguments and mypy checks the calls."""

from ..ops import bans, bias, cuts, draw, history, logprobs, penalties, speculation, step, suffix_drafts, suffix_store
from ..stages import pipeline
from ..stages.table import StageOps


class TypedOps(StageOps):
    """`select` gives each instance the chosen implementations in their place."""

    sample = staticmethod(pipeline.sample)

    bitmask = staticmethod(bans.bitmask)
    apply_logit_bias = staticmethod(bias.apply_logit_bias)
    apply_min_tokens = staticmethod(bans.apply_min_tokens)
    apply_penalties = staticmethod(penalties.apply_penalties)
    apply_bad_words = staticmethod(bans.apply_bad_words)
    apply_forced_tokens = staticmethod(bans.apply_forced_tokens)
    apply_temperature = staticmethod(cuts.apply_temperature)
    apply_min_p = staticmethod(cuts.apply_min_p)
    apply_top_k_top_p = staticmethod(cuts.apply_top_k_top_p)
    sampling_mask = staticmethod(cuts.sampling_mask)
    gumbel_sample = staticmethod(draw.gumbel_sample)

    accept_drafts = staticmethod(speculation.accept_drafts)
    accept_tree = staticmethod(speculation.accept_tree)
    rejection_sample = staticmethod(speculation.rejection_sample)
    store_outputs = staticmethod(suffix_store.store_outputs)
    suffix_drafts = staticmethod(suffix_drafts.suffix_drafts)

    token_logprobs = staticmethod(logprobs.token_logprobs)
    topk_logprobs = staticmethod(logprobs.topk_logprobs)
    entropy = staticmethod(logprobs.entropy)

    bincount = staticmethod(history.bincount)
    post_update = staticmethod(history.post_update)
    gather_inputs = staticmethod(step.gather_inputs)
    begin_step = staticmethod(step.begin_step)
    end_step = staticmethod(step.end_step)
