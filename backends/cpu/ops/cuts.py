"""The ops that apply or report min-p, top-k and top-p."""

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.tensors import words_for

from ..native.entry import Jobs
from ..native.functions import Float32, native
from ..native.kernels import LaunchSpec, kernel
from ..native.vectors import LANES, bits_of, load
from ..native.views import Floats, Indices, IntMatrix, Ints, Logits
from ..rows.bitsets import TILE_WORDS, WORD, fill, set_bit
from ..rows.cutoff import find_cutoff, keep_between, min_p_cutoff
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, new_row, open_tile, set_up
from ..rows.summary import first_best, summarize
from ..rows.values import LARGEST, LOWEST, ban_all, is_greedy
from .launch_specs import by_row


@kernel(by_row)
def apply_min_p(jobs: Jobs, logits: Logits, slots: Indices, temperature: Floats, min_p: Floats, scratch: Ints) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot != NONE and not is_greedy(temperature[slot]) and min_p[slot] > 0:
            begin(row, logits[at], temperature[slot])
            summarize(row)
            keep_between(row, min_p_cutoff(row, min_p[slot]), LARGEST)


@kernel(by_row)
def apply_top_k_top_p(
    jobs: Jobs, logits: Logits, slots: Indices, temperature: Floats, top_k: Indices, top_p: Floats, scratch: Ints
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot == NONE or is_greedy(temperature[slot]):
            continue
        k, p = top_k[slot] if top_k.given else 0, top_p[slot] if top_p.given else 1.0
        if not (0 < k < logits.width or p < 1):
            continue
        begin(row, logits[at], temperature[slot])
        if not summarize(row):
            ban_all(row.logits)
        elif k == 1:
            token = first_best(row)
            ban_all(row.logits[:token])
            ban_all(row.logits[token + 1 :])
        else:
            keep_between(row, find_cutoff(row, LOWEST, k, p), LARGEST)


@native
def _set_bits_from(row: Row, cutoff: Float32, words: Ints) -> None:
    for tile in range(row.tiles):
        if row.maxima[tile] >= cutoff:
            values, own = open_tile(row, tile, LOWEST), words[tile * TILE_WORDS : (tile + 1) * TILE_WORDS]
            for word in range(len(own)):
                low, high = load(values, word * WORD), load(values, word * WORD + LANES)
                own[word] = bits_of(low >= cutoff) | bits_of(high >= cutoff) << LANES


def _mask_spec(given: Arguments) -> LaunchSpec:
    rows, vocab_size = given["logits"].shape
    return by_row(given, masks=(torch.int32, (rows, words_for(vocab_size))))


@kernel(_mask_spec)
def sampling_mask(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    temperature: Floats,
    top_k: Indices,
    top_p: Floats,
    min_p: Floats,
    masks: IntMatrix,
    scratch: Ints,
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        fill(masks[at], 0)
        slot = slot_of(slots, at, len(temperature))
        if slot == NONE:
            continue
        begin(row, logits[at], temperature[slot])
        if not summarize(row):
            continue
        k, p = top_k[slot] if top_k.given else 0, top_p[slot] if top_p.given else 1.0
        if is_greedy(temperature[slot]) or k == 1:
            set_bit(masks[at], first_best(row))
        else:
            floor = min_p_cutoff(row, min_p[slot] if min_p.given else 0.0)
            _set_bits_from(row, find_cutoff(row, floor, k, p), masks[at])
