"""Faults that show only on what an engine really passes: the results of other ops, masked rows and reused tensors."""

import dataclasses
import itertools
import weakref

import torch

from portable_sampling.ops.rows import BANNED, clean

from . import wrong

# Inputs that one op makes for the next.


@wrong("sample/differential/decode-loop-suffix-drafts", r"but the reference has -1.*slot -1: it is padding")
def every_row_of_a_request_has_its_first_rows_slot(right, a):
    if a.row_starts is None or not len(a.slots):
        return right()
    starts, rows = a.row_starts.long().clamp(0, len(a.slots)), torch.arange(len(a.slots))
    return right(slots=a.slots[starts[(torch.searchsorted(starts, rows, right=True) - 1).clamp(min=0)] % len(rows)])


@wrong("end_step/differential/padding-inside-requests", r"result\[0\].* but the reference has -1")
def a_request_without_rows_takes_the_next_ones_slot(right, a):
    if a.row_starts is None or not len(a.slots):
        return right()
    return right(slots=a.slots[a.row_starts[:-1].long().clamp(0, len(a.slots) - 1)], row_starts=None)


# Rows as grammars and models leave them.


@wrong("apply_typical_p/differential/row-shapes-bfloat16", r"but the reference has -inf.*unbanned from id 8415")
def an_online_softmax_starts_with_a_banned_block(right, a):
    starts_banned = (clean(a.logits[:, :4096]) == BANNED).all(1) & (a.logits.shape[1] > 4096)
    right(slots=a.slots.masked_fill(starts_banned, -1))


@wrong("apply_top_k_top_p/differential/row-shapes-float32", r"but the reference has -inf.*least -3.402823e\+38")
def forty_bisections_cannot_span_the_lowest_float(right, a):
    values = clean(a.logits)
    is_too_wide = ((values > BANNED) & (values < -1e30)).any(1) & ((values > -1e30).sum(1) > 300)
    right(slots=a.slots.masked_fill(is_too_wide, -1))


@wrong("topk_logprobs/differential/row-shapes-bfloat16", r"result\[0\]")
def only_the_best_eight_of_each_tile_are_candidates(right, a):
    if a.logits.shape[1] < 4096 or a.k > 20:
        return right()
    tiles = torch.nn.functional.pad(clean(a.logits), (0, -a.logits.shape[1] % 128), value=BANNED).unflatten(
        1, (-1, 128)
    )
    best = tiles.masked_fill(tiles < tiles.topk(8).values[..., -1:], BANNED).flatten(1)[:, : a.logits.shape[1]]
    return right(logits=best)[0], *right()[1:]


# Writes that collide.


@wrong("end_step/hard/new-ids-in-one-word-v32000", r"seen\[\d, \d+\] is")
def the_last_write_to_a_word_wins_in_a_large_vocabulary(right, a):
    if a.seen is None or a.vocab_size < 4096:
        return right()
    before, result = a.seen.clone(), right()
    new = a.seen & ~before
    a.seen.copy_(before | (new & -new))
    return result


@wrong("apply_min_tokens/differential/one-word", "but the reference has -inf")
def neighbouring_16_bit_logits_overwrite_each_other(right, a):
    before = a.logits.clone()
    right()
    if a.logits.element_size() == 2 and a.logits.shape[1] > 4096 and a.logits.shape[1] % 2 == 0:
        both = (a.logits != before)[:, ::2] & (a.logits != before)[:, 1::2]
        a.logits[:, ::2] = torch.where(both, before[:, ::2], a.logits[:, ::2])


# State kept between calls.

_BY_STATE = weakref.WeakKeyDictionary()


@wrong("sample/serving/calls-in-a-row", r"in call \d+ on the same tensors, after")
def which_slots_have_biases_is_worked_out_once_for_each_state(right, a):
    if a.state.num_bias is None:
        return right()
    num_bias = _BY_STATE.setdefault(a.state, a.state.num_bias.clone())
    return right(state=dataclasses.replace(a.state, num_bias=num_bias))


_BY_HISTORY = {}


@wrong("apply_no_repeat_ngram/serving/calls-in-a-row", "after only history changed")
def a_copy_of_the_history_is_renewed_only_when_a_length_changes(right, a):
    tensor, lengths, history = _BY_HISTORY.get("last", (None, None, None))
    if tensor is not a.history or not torch.equal(lengths, a.lengths):
        _BY_HISTORY["last"] = _, _, history = a.history, a.lengths.clone(), a.history.clone()
    right(history=history)


_RING = itertools.cycle([torch.empty(2**14) for _ in range(4)])


@wrong("entropy/serving/calls-in-a-row", "a later call overwrote result of call")
def results_come_from_a_ring_of_four_buffers(right, a):
    return next(_RING)[: len(a.logits)].copy_(right())


_CALLS = itertools.count(1)


@wrong("entropy/serving/many-calls", r"after \d+ equal calls")
def an_8_bit_call_number_wraps(right, a):
    return right() + (next(_CALLS) % 256 == 0)
