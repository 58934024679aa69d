"""The seeded draw."""

import torch
from torch import Tensor

from portable_sampling.batched.noise import gumbels
from portable_sampling.batched.slots import is_live, rows_of, temperature_of
from portable_sampling.ops.rows import BANNED, clean
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM, TILE

from ..collect import implements
from .cuts import kept
from .host_draw import draw_row_by_row
from .host_or_device import chunks, idle, row_by_row
from .settings import Cuts, Draws
from .tiles import as_tiles, scores_of, tile_sums, weights_of
from .watermark import is_marked, with_marked_draws


def draw(scores: Tensor, seeds: Tensor, positions: Tensor, stream: int) -> Tensor:
    """A token for each row of scores, whose best is 0: first a tile by its mass, then a token in it."""
    tiles = as_tiles(scores)
    log_masses = tile_sums(weights_of(tiles)).log()
    tile = (log_masses + gumbels(seeds, positions, stream, tiles.shape[1])).argmax(1, keepdim=True)
    opened = tiles.gather(1, tile[..., None].expand(-1, -1, TILE))[:, 0]
    return tile[:, 0] * TILE + (opened + gumbels(seeds, positions, stream + 1, TILE, tile * TILE)).argmax(1)


def draw_tokens(call: Draws) -> Tensor:
    if not row_by_row(call.logits):
        return _by_chunks(call)
    if call.marks is None or idle(marked := is_marked(call.marks)):
        return draw_row_by_row(call)
    unmarked = draw_row_by_row(call._replace(slots=call.slots.masked_fill(marked, -1)))
    return torch.where(marked, _by_chunks(call._replace(slots=call.slots.masked_fill(~marked, -1))), unmarked)


def _by_chunks(call: Draws) -> Tensor:
    logits, slots = call.logits, call.slots
    tokens = logits.new_empty(logits.shape[0], dtype=torch.int64)
    temperature, random = temperature_of(call.temperature, slots)
    for part in chunks(logits, max(logits.shape[1], TILE)):
        values = clean(logits[part])
        for edit in call.edits:
            edit.apply(values, part)
        best, token = values.amax(1), values.argmax(1)
        if not idle(random[part]):
            if any(table is not None for table in call.cuts):
                values = values.masked_fill(~kept(values, slots[part], temperature[part], call.cuts), BANNED)
            scores = scores_of(values, None if call.scaled else temperature[part])
            drawn = draw(scores, rows_of(call.seeds, slots[part]), call.positions[part], call.stream)
            drawn = with_marked_draws(drawn, scores, None if call.marks is None else call.marks[part])
            token = torch.where(random[part, 0], drawn, token)
        tokens[part] = token.masked_fill(best == BANNED, -1)
    return tokens.masked_fill_(~is_live(slots, call.temperature), -1)


@implements
def gumbel_sample(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    scaled: bool = False,
    drafting: bool = False,
    marks: Tensor | None = None,
) -> Tensor:
    stream = DRAFT_STREAM if drafting else DRAW_STREAM
    return draw_tokens(Draws(logits, slots, temperature, seeds, positions, Cuts(), (), scaled, stream, marks))
