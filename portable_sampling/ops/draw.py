"""The seeded draw."""

import torch
from torch import Tensor

from . import tensors as t
from .catalog import op
from .marks import mark_in, marked_uniform
from .rows import BANNED, is_greedy, live_rows, scores
from .stream import DRAFT_STREAM, DRAW_STREAM, TILE, gumbel


def as_tiles(log_weights: Tensor) -> Tensor:
    return torch.nn.functional.pad(log_weights, (0, -len(log_weights) % TILE), value=BANNED).view(-1, TILE)


def draw(log_weights: Tensor, seed: int, position: int, stream: int, mark: Tensor | None = None) -> int:
    """Draw a token with the Gumbel-max trick, used twice: pick a tile by its total mass, then a token in that tile.

    With a watermark's mark, the trick is used once, over all tokens, and the noise comes from the mark alone.
    """
    if log_weights.max() == BANNED:
        return -1
    if mark is not None:
        return int((log_weights - (-marked_uniform(mark, torch.arange(len(log_weights))).log()).log()).argmax())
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
    marks: t.Marks | None = None,
) -> Tensor:
    """Draw one token for each row from `softmax(logits / temperature)`.

    Returns int64 [N]. A token depends only on the row's logits, its temperature, its seed and its position. The
    position is the number of tokens before the one being drawn.

    A temperature below 1e-5 makes the row greedy, and it gets the lowest id among its best tokens. A padding row gets
    -1, and so does a row in which every token is banned.

    Pass `scaled=True` if `apply_temperature` has already divided the logits. A draft model passes `drafting=True`, so
    that its noise is independent of the target model's.

    With `marks`, a marked row that is not greedy takes [a watermark's noise](#the-noise-of-a-watermark) instead of its
    seed's.
    """
    tokens = torch.full((len(logits),), -1)
    for row, slot in live_rows(slots, temperature):
        row_temperature = float(temperature[slot])
        if is_greedy(row_temperature):
            plain = scores(logits[row])
            tokens[row] = -1 if plain.max() == BANNED else plain.argmax()
        else:
            stream = DRAFT_STREAM if drafting else DRAW_STREAM
            row_scores = scores(logits[row], 1.0 if scaled else row_temperature)
            tokens[row] = draw(row_scores, int(seeds[slot]), int(positions[row]), stream, mark_in(marks, row))
    return tokens
