"""The ops that apply or report min-p, top-k and top-p."""

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.cuts import OVER_KEPT
from portable_sampling.ops.tensors import words_for

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import Floats, Indices, IntMatrix, Ints, Logits
from ..rows.bitsets import fill, set_bit
from ..rows.cutoff import cut, finish_top_p, keep_between, min_p_cutoff, set_kept_bits
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, new_row, set_up
from ..rows.summary import first_best, summarize
from ..rows.values import LARGEST, ban_all, is_greedy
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


@native
def _cut_row(row: Row, slot: int, top_k: Indices, top_p: Floats, min_p: Floats, top_p_over: Ints) -> None:
    k, p = top_k[slot] if top_k.given else 0, top_p[slot] if top_p.given else 1.0
    cut(row, min_p[slot] if min_p.given else 0.0, k, p, top_p_over[slot] if top_p_over.given else OVER_KEPT)
    finish_top_p(row)


@kernel(by_row)
def apply_top_k_top_p(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    temperature: Floats,
    top_k: Indices,
    top_p: Floats,
    min_p: Floats,
    top_p_over: Ints,
    scratch: Ints,
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot == NONE or is_greedy(temperature[slot]):
            continue
        k = top_k[slot] if top_k.given else 0
        if not (0 < k < logits.width or (top_p.given and top_p[slot] < 1) or (min_p.given and min_p[slot] > 0)):
            continue
        begin(row, logits[at], temperature[slot])
        if not summarize(row):
            ban_all(row.logits)
        elif k == 1:
            token = first_best(row)
            ban_all(row.logits[:token])
            ban_all(row.logits[token + 1 :])
        else:
            _cut_row(row, slot, top_k, top_p, min_p, top_p_over)
            keep_between(row, row.cutoff, LARGEST)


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
    top_p_over: Ints,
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
        if is_greedy(temperature[slot]) or (top_k.given and top_k[slot] == 1):
            set_bit(masks[at], first_best(row))
        else:
            _cut_row(row, slot, top_k, top_p, min_p, top_p_over)
            set_kept_bits(row, masks[at])
