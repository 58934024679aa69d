"""The stages of a fused draw, applied to one row. `sample` and `sample_and_score` share them."""

from collections.abc import Collection

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.cuts import OVER_KEPT
from portable_sampling.ops.stream import DRAW_STREAM

from ..native.functions import Float32, native
from ..native.separate import Separate
from ..native.structs import Struct, constructor
from ..native.views import FloatMatrix, Floats, IndexMatrix, Indices, IntMatrix, Ints, Logits, Longs, reuse_as_floats
from ..rows.cutoff import cut, finish_top_p
from ..rows.draw import bound_tiles, draw_bounded
from ..rows.edits import add_adjustments, add_biases, allow_listed, allow_only, ban, leaves_another
from ..rows.history_window import WORDS_PER_TOKEN, Window, give_room, longest_window
from ..rows.marked_draw import draw_marked, is_marked
from ..rows.mass import summarize_and_weigh
from ..rows.nucleus import draw_from_nucleus
from ..rows.penalties import PENDING, are_neutral
from ..rows.requests import NONE, PATH, completes_bad_word, earlier_drafts, find_masks, find_owners, mask_words
from ..rows.row import Row, begin, set_temperature, set_up
from ..rows.soft_cap import cap_of, cap_values
from ..rows.summary import ban_above, first_best, summarize
from ..rows.values import BANNED, is_greedy
from .dry import list_dry_penalties
from .no_repeat_ngram import list_repeated_ngrams
from .penalty_window import count_window
from .top_n_sigma import summarize_within_sigmas
from .typical_p import cut_atypical
from .xtc import is_xtc_due, xtc_ceiling

#: What `summarize_and_cut` returns if the row's token is still to be drawn.
SEVERAL = -2

#: Each rule's code is compiled only for the calls that have its tables.
_RULES = {
    "soft_cap": (cap_values,),
    "penalty_window": (count_window,),
    "dry": (list_dry_penalties,),
    "no_repeat_ngram": (list_repeated_ngrams,),
    "top_n_sigma": (summarize_within_sigmas,),
    "typical_p": (summarize_and_weigh, cut_atypical),
    "xtc": (xtc_ceiling,),
}


class State(Struct):
    """The fields of `SlotState`, and the tables of its stages, that `sample` honours."""

    temperature: Floats
    seeds: Longs
    top_k: Indices
    top_p: Floats
    min_p: Floats
    repetition: Floats
    frequency: Floats
    presence: Floats
    seen: IntMatrix
    counts: IntMatrix
    bias_ids: IntMatrix
    bias_values: FloatMatrix
    num_bias: Ints
    allowed_ids: IntMatrix
    num_allowed: Ints
    min_lengths: Ints
    stop_ids: IntMatrix
    num_stop_ids: Ints
    bad_word_ids: IntMatrix
    bad_word_offsets: IntMatrix
    num_bad_words: Ints
    history: IntMatrix
    prompt_lengths: Ints
    lengths: Ints

    soft_cap: Floats
    window_repetition: Floats
    window_frequency: Floats
    window_presence: Floats
    penalty_last_n: Ints
    penalty_window_reach: int
    dry_multiplier: Floats
    dry_base: Floats
    dry_allowed_length: Ints
    dry_last_n: Ints
    dry_breakers: IntMatrix
    dry_reach: int
    dry_longest: int
    ngram_size: Ints
    ngram_window: Ints
    no_repeat_ngram_reach: int
    no_repeat_ngram_longest: int
    top_n_sigma: Floats
    top_p_over: Ints
    typical_p: Floats
    xtc_probability: Floats
    xtc_threshold: Floats
    cut_temperature: Floats


class Call(Struct):
    """The arguments that the stages read, and one thread's scratch. The kernel makes `row` and `window`."""

    logits: Logits
    state: State
    mask: IntMatrix
    drafts: IndexMatrix
    row_starts: Indices
    parents: IndexMatrix

    row: Row
    window: Window
    path: Ints
    masks: Ints
    owners: Ints


new_call = constructor(Call)


def rules_of(given: Arguments, among: Collection[str] = _RULES) -> tuple[Separate, ...]:
    names = (name for name in given["state"].stages or () if name in among)
    return tuple(function for name in names for function in _RULES.get(name, ()))


def call_scratch(given: Arguments) -> int:
    """The words that `set_up_call` needs besides those of a `Row`."""
    state, widths = given["state"], dict.fromkeys(("penalty_window", "dry", "no_repeat_ngram"), 0)
    for name in widths.keys() & (state.stages or ()):
        widths[name] = longest_window(given, state.history.shape[1], state.stages[name].get("reach"))
    # The window's list follows DRY's. The n-gram ban is done with the room before they begin.
    listed = max(widths["dry"] + widths["penalty_window"], widths["no_repeat_ngram"])
    biases = 0 if state.bias_ids is None else state.bias_ids.shape[1]
    return PENDING + PATH + 2 * int(given["logits"].shape[0]) + biases + WORDS_PER_TOKEN * listed


@native
def set_up_call(
    call: Call,
    logits: Logits,
    state: State,
    mask: IntMatrix,
    mask_rows: Indices,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    scratch: Ints,
) -> None:
    call.logits, call.state, call.mask = logits, state, mask
    call.drafts, call.row_starts, call.parents = drafts, row_starts, parents
    row, num_rows, num_biases = call.row, len(logits), state.bias_ids.width
    scratch = set_up(row, scratch, logits.width)
    row.penalties.pending, scratch = scratch[:PENDING], scratch[PENDING:]
    row.next_bias, scratch = scratch[:num_biases], scratch[num_biases:]
    call.path, scratch = scratch[:PATH], scratch[PATH:]
    call.masks, call.owners = scratch[:num_rows], scratch[num_rows : 2 * num_rows]
    call.window.vocab_size, call.window.buckets = logits.width, row.spare_bits
    give_room(call.window, scratch[2 * num_rows :])
    find_masks(call.masks, mask, mask_rows)
    find_owners(call.owners, row_starts)


@native
def add_edits(row: Row, state: State, slot: int, position: int, drafts: Indices) -> None:
    """Note the slot's edits in `row`. They are applied when a tile is read.

    Their order does not matter, except that the minimum length must see the edits that come before it.
    """
    if state.num_bias.given:
        add_biases(row, state.bias_ids[slot][: state.num_bias[slot]], state.bias_values[slot])
    if state.num_allowed.given:
        allow_listed(row, state.allowed_ids[slot][: state.num_allowed[slot]])
    if state.min_lengths.given and position < state.min_lengths[slot]:
        ids = state.stop_ids[slot][: state.num_stop_ids[slot]]
        if leaves_another(row, ids):
            for at in range(len(ids)):
                ban(row, ids[at])
    if state.repetition.given:
        penalties = row.penalties
        penalties.repetition = state.repetition[slot]
        penalties.frequency, penalties.presence = state.frequency[slot], state.presence[slot]
        penalties.seen, penalties.counts, penalties.drafts = state.seen[slot], state.counts[slot], drafts
        row.has_penalties = not are_neutral(penalties)
    if state.num_bad_words.given:
        ids, offsets = state.bad_word_ids[slot], state.bad_word_offsets[slot][: state.num_bad_words[slot] + 1]
        output = state.history[slot][state.prompt_lengths[slot] : state.lengths[slot]]
        for word in range(len(offsets) - 1):
            ban(row, completes_bad_word(ids, offsets, word, output, drafts))


@native
def _add_history_rules(row: Row, window: Window, state: State, slot: int) -> None:
    ids, amounts, num_dry, num_counted = window.ids, window.amounts, 0, 0
    if state.ngram_size.given:
        reach, longest = state.no_repeat_ngram_reach, state.no_repeat_ngram_longest
        count = list_repeated_ngrams(window, state.ngram_size[slot], state.ngram_window[slot], reach, longest)
        for entry in range(count):
            ban(row, ids[entry])
    if state.dry_multiplier.given:
        num_dry = list_dry_penalties(
            window,
            state.dry_multiplier[slot],
            state.dry_base[slot],
            state.dry_allowed_length[slot],
            state.dry_last_n[slot],
            state.dry_breakers[slot],
            state.dry_reach,
            state.dry_longest,
        )
    if state.penalty_last_n.given:
        row.window_repetition = state.window_repetition[slot]
        row.window_frequency, row.window_presence = state.window_frequency[slot], state.window_presence[slot]
        window.ids, window.amounts = ids[num_dry:], amounts[num_dry:]
        last_n, prompt_length = state.penalty_last_n[slot], state.prompt_lengths[slot]
        num_counted = count_window(window, last_n, prompt_length, state.penalty_window_reach)
        window.ids, window.amounts = ids, amounts
    add_adjustments(row, ids[: num_dry + num_counted], reuse_as_floats(amounts), num_dry, window.work)


@native
def _apply_final_cuts(row: Row, state: State, slot: int, position: int) -> None:
    """Typical-p and XTC, which need the exact cutoff of the cuts before them."""
    if state.typical_p.given and state.typical_p[slot] < 1:
        finish_top_p(row)
        ban_above(row, cut_atypical(row, state.typical_p[slot]))
    if state.xtc_probability.given:
        threshold = state.xtc_threshold[slot]
        if is_xtc_due(row, state.xtc_probability[slot], threshold, state.seeds[slot], position):
            finish_top_p(row)
            ban_above(row, xtc_ceiling(row, threshold))


@native
def begin_row(call: Call, at: int, slot: int, position: int) -> None:
    """Begin `call.row` at the temperature of the cuts, and give it its soft cap and its edits."""
    row, state, window = call.row, call.state, call.window
    begin(row, call.logits[at], state.cut_temperature[slot] if state.cut_temperature.given else state.temperature[slot])
    if call.masks[at] != NONE:
        allow_only(row, mask_words(call.masks, call.mask, at))
    drafts = earlier_drafts(call.drafts, call.row_starts, call.parents, call.owners, at, call.logits.width, call.path)
    add_edits(row, state, slot, position, drafts)
    if state.lengths.given:
        window.history, window.drafts = state.history[slot][: state.lengths[slot]], drafts
        _add_history_rules(row, window, state, slot)
    row.soft_cap = cap_of(state.soft_cap, slot)  # No edit needs it sooner: a cap neither bans a token nor revives one.


@native
def summarize_and_cut(row: Row, state: State, slot: int, position: int, weigh_at: float, weighs_kept: bool) -> int:
    """Returns NONE if every token is banned, the best token if top-k is 1, and otherwise SEVERAL.

    The last two arguments only save time. They say that the caller will need the mass of the whole row at a positive
    temperature, and that it will need the exact cutoff or the mass of the tokens that stay.
    """
    has_cuts = not is_greedy(row.temperature)
    min_p = state.min_p[slot] if has_cuts and state.min_p.given else 0.0
    top_k = state.top_k[slot] if has_cuts and state.top_k.given else 0
    top_p = state.top_p[slot] if has_cuts and state.top_p.given else 1.0
    weighs_kept |= has_cuts and state.typical_p.given and state.typical_p[slot] < 1
    if has_cuts and state.top_n_sigma.given and state.top_n_sigma[slot] > 0:
        summarize_within_sigmas(row, state.top_n_sigma[slot])
    elif weigh_at > 0:
        summarize_and_weigh(row, weigh_at)
    elif weighs_kept and not (min_p > 0 or 0 < top_k < len(row.logits)):
        summarize_and_weigh(row, row.temperature if has_cuts else 1.0)
    else:
        summarize(row)
    if not row.best > BANNED:
        return NONE
    if top_k == 1:
        return first_best(row)
    if has_cuts:
        cut(row, min_p, top_k, top_p, state.top_p_over[slot] if state.top_p_over.given else OVER_KEPT)
        _apply_final_cuts(row, state, slot, position)
    return SEVERAL


@native
def draw(row: Row, temperature: Float32, seed: int, position: int) -> int:
    """Draw from the row that `summarize_and_cut` left."""
    if is_greedy(temperature):
        return first_best(row)
    # Without top-p's cutoff, a marked draw would open too many tiles, and a hotter one would seldom hit the nucleus.
    if is_marked(row.mark) or temperature > row.temperature:
        finish_top_p(row)
    set_temperature(row, temperature)
    if is_marked(row.mark):
        return int(draw_marked(row, row.cutoff))
    bound_tiles(row, row.cutoff, seed, position, DRAW_STREAM)
    if row.top_p < 1:
        return draw_from_nucleus(row, seed, position, DRAW_STREAM)
    return draw_bounded(row, row.cutoff, seed, position, DRAW_STREAM)
