"""`sample`: every ban, penalty and cut on a few rows at a time, so that the logits are never copied whole."""

from typing import Any

from torch import Tensor

from portable_sampling import SampleResult, SlotState
from portable_sampling.batched.drafts import earlier_drafts

from ..collect import implements
from .bans import apply_forced_tokens, apply_logit_bias, apply_min_tokens, ban_words
from .draw import draw_tokens
from .masks import apply_mask, mask_of_each_row
from .penalties import penalize
from .settings import Cuts, Draws, Edit
from .soft_cap import apply_soft_cap


@implements
def sample(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    mask: Tensor | None = None,
    mask_rows: Tensor | None = None,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    forced: Tensor | None = None,
    marks: Tensor | None = None,
) -> SampleResult:
    edits = _edits(slots, positions, state, earlier_drafts(logits, drafts, row_starts, parents))
    if mask is not None:
        index = mask_of_each_row(logits, mask, mask_rows)
        edits.insert(0, Edit(lambda x, part: apply_mask(x, mask, index[part]), lambda row, _: int(index[row]) >= 0))
    if (caps := (state.stages or {}).get("soft_cap", {}).get("soft_cap")) is not None:
        edits.insert(0, Edit(lambda x, part: apply_soft_cap(x, slots[part], caps), lambda _, slot: caps[slot] > 0))
    if forced is not None:
        edits.append(Edit(lambda x, part: apply_forced_tokens(x, forced[part]), lambda row, _: int(forced[row]) >= 0))
    top_p_over = (state.stages or {}).get("top_p_over", {}).get("top_p_over")
    cuts = Cuts(state.top_k, state.top_p, state.min_p, top_p_over)
    draws = Draws(logits, slots, state.temperature, state.seeds, positions, cuts, edits, marks=marks)
    return SampleResult(draw_tokens(draws))


def _edits(slots: Tensor, positions: Tensor, s: Any, earlier: Tensor) -> list[Edit]:
    """The features that a `SlotState` turns on, in the pipeline's order."""

    def bias(x: Tensor, part: slice) -> None:
        apply_logit_bias(x, slots[part], s.bias_ids, s.bias_values, s.num_bias)

    def allow(x: Tensor, part: slice) -> None:
        apply_logit_bias(x, slots[part], allowed_ids=s.allowed_ids, num_allowed=s.num_allowed)

    def min_tokens(x: Tensor, part: slice) -> None:
        apply_min_tokens(x, slots[part], positions[part], s.min_lengths, s.stop_ids, s.num_stop_ids)

    def penalties(x: Tensor, part: slice) -> None:
        penalize(x, slots[part], s.repetition, s.frequency, s.presence, s.seen, s.counts, earlier[part])

    def bad_words(x: Tensor, part: slice) -> None:
        words = s.bad_word_ids, s.bad_word_offsets, s.num_bad_words
        ban_words(x, slots[part], *words, s.history, s.prompt_lengths, s.lengths, earlier[part])

    def penalized(row: int, slot: int) -> bool:
        return float(s.repetition[slot]) != 1 or float(s.frequency[slot]) != 0 or float(s.presence[slot]) != 0

    features = (
        (s.num_bias, bias, lambda _, slot: int(s.num_bias[slot]) > 0),
        (s.num_allowed, allow, lambda _, slot: int(s.num_allowed[slot]) > 0),
        (s.min_lengths, min_tokens, lambda row, slot: int(positions[row]) < int(s.min_lengths[slot])),
        (s.repetition, penalties, penalized),
        (s.num_bad_words, bad_words, lambda _, slot: int(s.num_bad_words[slot]) > 0),
    )
    return [Edit(apply, concerns) for table, apply, concerns in features if table is not None]
