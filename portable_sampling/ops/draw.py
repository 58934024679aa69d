"""The seeded draw."""

import torch
from torch import Tensor

from . import tensors as t
from .catalog import op
from .rows import BANNED, is_greedy, live_rows, scores
from .stream import DRAFT_STREAM, DRAW_STREAM, TILE, gumbel


def as_tiles(log_weights: Tensor) -> Tensor:
    return torch.nn.functional.pad(log_weights, (0, -len(log_weights) % TILE), value=BANNED).view(-1, TILE)


def draw(log_weights: Tensor, seed: int, position: int, stream: int) -> int:
    """Gumbel-max twice: a tile by its mass, then a token in it. Exact, with V / 128 + 128 random numbers."""
    if log_weights.max() == BANNED:
        return -1
    tiles = as_tiles(log_weights)
    tile = int((tiles.logsumexp(dim=1) + gumbel(seed, position, stream, torch.arange(len(tiles)))).argmax())
    tokens = tile * TILE + torch.arange(TILE)
    return int(tokens[(tiles[tile] + gumbel(seed, position, stream + 1, tokens)).argmax()])


@op()
def gumbel_sample(
    logits: t.Logits,
    slots: t.RowIndex,
    temperature: t.SlotFloat,
    seeds: t.Seeds,
    positions: t.RowIndex,
    scaled: bool = False,
    drafting: bool = False,
) -> Tensor:
    """Draw one token per row from `softmax(logits / temperature)`. Returns int64 [N].

    The token depends only on the row, its seed and its position: the number of tokens before the one being drawn.
    A temperature below 1e-5 is greedy: the lowest id among the best. Padding rows and rows with nothing left give -1.
    `scaled` says that `apply_temperature` has already divided. A drafter passes `drafting`, for noise of its own.
    """
    tokens = torch.full((len(logits),), -1)
    for row, slot in live_rows(slots, temperature):
        row_temperature = float(temperature[slot])
        if is_greedy(row_temperature):
            plain = scores(logits[row])
            tokens[row] = -1 if plain.max() == BANNED else plain.argmax()
        else:
            stream = DRAFT_STREAM if drafting else DRAW_STREAM
            tokens[row] = draw(
                scores(logits[row], 1.0 if scaled else row_temperature), int(seeds[slot]), int(positions[row]), stream
            )
    return tokens
