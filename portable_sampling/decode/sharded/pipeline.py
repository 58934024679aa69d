"""The `sample` op for a rank that holds a slice of the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...batched.slots import is_live, temperature_of
from ...ops.rows import BANNED
from ...registry.api import Ops
from ...stages.base import Stages
from ...stages.call import SampleCall
from ...stages.cuts import MinP, TopKTopP
from ...stages.pipeline import turned_on
from ...stages.table import RULES, STAGES
from ...stages.temperature_last import TemperatureLast
from .cutoff import below_cutoff
from .draw import draw
from .edits import IN_WINDOW, Edited
from .link import Link
from .sort_keys import RANKED_BITS, id_in, ranked, scores_of, value_in
from .window import Window

#: The stages that need collectives. `sample` runs them itself.
_ACROSS_RANKS = MinP, TopKTopP, TemperatureLast


class Drawn(NamedTuple):
    #: int64 [N], the same on every rank.
    tokens: Tensor
    #: The window's logits after every ban, penalty and cut, before the temperature. Greedy rows are not cut.
    processed: Tensor
    #: bool [N, 1]: true for the rows that are neither greedy nor padding.
    random: Tensor
    #: [N, 1]: the best logit of all ranks.
    best: Tensor
    #: The window's logits before the cuts, if `keep_uncut` was set.
    uncut: Tensor | None


def unshardable(stages: Stages = STAGES) -> Stages:
    """Those of the stages that need whole rows."""
    return tuple(stage for stage in stages if type(stage) not in (*IN_WINDOW, *_ACROSS_RANKS) and not stage.is_local)


def check_stages(stages: Stages) -> None:
    if refused := [stage.name for stage in unshardable(stages)]:
        raise ValueError(
            f"a VocabShard cannot run {', '.join(refused)}: it needs whole rows, so gather the logits first"
        )


def sample(ops: Ops, link: Link, window: Window, call: SampleCall, keep_uncut: bool = False) -> Drawn:
    """Draw the tokens. The caller must be inside `link.guard()`.

    This rank's own stages run before the consistency check, so that the other ranks learn of any error that they raise.
    """
    state, stages = call.state, turned_on(STAGES, call)
    check_stages(stages)
    edited = Edited(ops, window, call, tuple(stage for stage in stages if type(stage) not in _ACROSS_RANKS))
    x, has_other_token = edited.logits, edited.has_other_token[:, None]
    link.agree(call="sample", **_facts(call))

    def setting(table: Tensor | None) -> Tensor | None:
        return None if table is None else call.of_rows(table)[:, None]

    own_best = ranked(x.amax(1, keepdim=True), window.low + x.argmax(1, keepdim=True))
    # The top bit makes a rank that has another token beat every rank that lifted the minimum length's ban.
    leader = link.max(own_best + has_other_token * 2**RANKED_BITS)
    best, best_id = value_in(leader), id_in(leader)
    if state.min_lengths is not None:
        x.masked_fill_(~has_other_token & (leader >= 2**RANKED_BITS), BANNED)

    uncut = x.clone() if keep_uncut else None
    live = is_live(call.slots, state.temperature)[:, None]
    temperature, random = temperature_of(state.temperature, call.slots)
    top_k, top_p, min_p = setting(state.top_k), setting(state.top_p), setting(state.min_p)
    cuts, cut_temperature = random, temperature
    if call.cut_temperature is not state.temperature:
        cut_temperature, cuts = temperature_of(call.cut_temperature, call.slots)
        cuts = cuts & random
    if min_p is not None:
        threshold = min_p.clamp(max=1).log().masked_fill(~(cuts & (min_p > 0)), BANNED)
        x.masked_fill_(scores_of(x, best, cut_temperature) < threshold, BANNED)
    if top_k is not None:
        x.masked_fill_(cuts & (top_k == 1) & (window.ids(x.device) != best_id), BANNED)
    if top_k is not None or top_p is not None:
        x.masked_fill_(cuts & below_cutoff(link, x, _exact_dtype(call), best, cut_temperature, top_k, top_p), BANNED)

    seeds, positions = call.of_rows(state.seeds), call.positions
    tokens = torch.where(random, draw(link, window, scores_of(x, best, temperature), seeds, positions), best_id)
    return Drawn(tokens.masked_fill(~live | (best == BANNED), -1)[:, 0], x, random, best, uncut)


def _exact_dtype(call: SampleCall) -> torch.dtype:
    """The narrowest dtype that holds the edited logits exactly. The search for a cutoff is shorter with 16 bits."""
    state = call.state
    has_other_edits = any(stage in RULES and stage.phase == "edit" for stage in turned_on(STAGES, call))
    changed = state.repetition is not None or state.bias_ids is not None or has_other_edits
    return torch.float32 if changed else call.logits.dtype


def _facts(call: SampleCall) -> dict[str, object]:
    """What the ranks must agree on, because it sets the size of a collective or affects the tokens."""
    optional = {name: getattr(call, name) for name in ("mask", "mask_rows", "drafts", "forced", "parents")}
    tensors = {name: tensor for name, tensor in optional.items() if tensor is not None} | call.state.tensors()
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    return {"rows": len(call.logits), "dtype": call.logits.dtype, "stages": sorted(call.state.stages or ()), **shapes}
