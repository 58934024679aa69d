"""`sample`, from a slice of the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.rows import BANNED, GREEDY_BELOW, MAX_TEMPERATURE, in_vocabulary
from ...registry.selected import Ops
from .cutoff import below_cutoff
from .draw import draw
from .link import Link
from .sort_keys import RANKED_BITS, id_in, ranked, scores_of, value_in
from .window import Batch, Window


class Drawn(NamedTuple):
    #: int64 [N], the same on every rank.
    tokens: Tensor
    #: The window's logits after every ban, penalty and cut, not yet divided. Greedy rows are not cut.
    processed: Tensor
    #: bool [N, 1]: neither greedy nor padding.
    random: Tensor


def sample(ops: Ops, link: Link, window: Window, batch: Batch) -> Drawn:
    """Call it inside the link's guard. Local work comes first, so whatever an op refuses reaches the roll call."""
    state = batch.state
    x, firm = window.edited(ops, batch)
    link.agree(call="sample", **_facts(batch))

    def setting(table: Tensor | None) -> Tensor | None:
        return None if table is None else batch.of_rows(table)[:, None]

    own_best = ranked(x.amax(1, keepdim=True), window.low + x.argmax(1, keepdim=True))
    leader = link.max(own_best | firm.long() << RANKED_BITS)
    best, best_id = value_in(leader), id_in(leader)
    if state.min_lengths is not None:
        x.masked_fill_(~firm & (leader >> RANKED_BITS > 0), BANNED)

    live = in_vocabulary(batch.slots, len(state.temperature))[:, None]
    temperature = batch.of_rows(state.temperature)[:, None]
    random = live & (temperature >= GREEDY_BELOW)
    temperature = temperature.clamp(max=MAX_TEMPERATURE).masked_fill(~random, 1.0)
    top_k, top_p, min_p = setting(state.top_k), setting(state.top_p), setting(state.min_p)
    if min_p is not None:
        threshold = min_p.clamp(max=1).log().masked_fill(~(random & (min_p > 0)), BANNED)
        x.masked_fill_(scores_of(x, best, temperature) < threshold, BANNED)
    if top_k is not None:
        x.masked_fill_(random & (top_k == 1) & (window.ids(x.device) != best_id), BANNED)
    if top_k is not None or top_p is not None:
        x.masked_fill_(random & below_cutoff(link, x, _exact_dtype(batch), best, temperature, top_k, top_p), BANNED)

    seeds, positions = batch.of_rows(state.seeds)[:, None], batch.positions[:, None]
    tokens = torch.where(random, draw(link, window, scores_of(x, best, temperature), seeds, positions), best_id)
    return Drawn(tokens.masked_fill(~live | (best == BANNED), -1)[:, 0], x, random)


def _exact_dtype(batch: Batch) -> torch.dtype:
    """Without arithmetic on them, 16-bit logits keep their 16-bit keys, which take fewer rounds."""
    changed = batch.state.repetition is not None or batch.state.bias_ids is not None
    return torch.float32 if changed else batch.logits.dtype


def _facts(batch: Batch) -> dict[str, object]:
    """Everything that shapes the collectives, or that must be the same for the tokens to mean anything."""
    optional = {name: getattr(batch, name) for name in ("mask", "mask_rows", "drafts", "forced")}
    tensors = {name: tensor for name, tensor in optional.items() if tensor is not None} | batch.state.tensors()
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    return {"rows": len(batch.logits), "dtype": batch.logits.dtype, **shapes}
