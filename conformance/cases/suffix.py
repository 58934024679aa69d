"""Suffix drafts and their store: the standard cases, and hard ones with known answers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from portable_sampling import Finish
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.step import FREE
from portable_sampling.ops.suffix_drafts import MAX_DEPTH, VOTERS
from portable_sampling.ops.tensors import MAX_DRAFTS, MAX_VOCAB

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import vary
from ..harness.standard import cover
from ..inputs.batches import Batch, Shape

Tokens = Sequence[int]

_SETTINGS: Arguments = {"max_drafts": 4, "max_depth": 8, "max_spec_factor": 4.0, "min_token_prob": 0.1}


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _empty_store(capacity: int = 256, cells: int = 2**14, total: int = 0) -> Arguments:
    return {
        "store_tokens": torch.zeros(capacity, dtype=torch.int32),
        "store_index": torch.zeros(cells, dtype=torch.int64),
        "store_total": torch.tensor([total]),
    }


# The standard cases.


def _text(batch: Batch, name: str, rows: int, width: int) -> Tensor:
    """Rows that repeat a phrase of four ids with some changes, so that matches of every length compete."""
    random, ids = batch.random(name), batch.favourites[:4]
    phrase = batch.random("phrase").choice(ids, 7)
    text = phrase[(torch.arange(width) + random.integers(0, 7, rows, 1)) % 7]
    changed = random.integers(0, 100, rows, width) < random.deal([3, 15, 50], rows)[:, None]
    text = torch.where(changed, random.choice(ids, rows, width), text).int()
    return batch.spoiled_ids(name, text, MAX_VOCAB, share=0.05)


def _used_store(batch: Batch) -> Arguments:
    """Part full or wrapped, with so few cells that contexts collide. Positions may need more than 32 bits."""
    shape = batch.shape
    store = _empty_store(3 * shape.listed + 43, 701, total=(0, 2**31 - 40, 2**40 + 5)[shape.vocab % 3])
    outputs, lengths = _text(batch, "stored", 4, 30), batch.random("stored lengths").integers(5, 31, 4)
    OPS["store_outputs"].reference(torch.arange(4), outputs, torch.zeros(4), lengths, **store)
    total = int(store["store_total"])
    store["store_index"] = batch.spoiled("index", store["store_index"], -1, total, total - 1, 2**63 - 1, -(2**63))
    store["store_tokens"] = batch.spoiled_ids("ring", store["store_tokens"], MAX_VOCAB, share=0.05)
    return store


def _store_arguments(batch: Batch) -> Arguments:
    return _used_store(batch) | {"history": _text(batch, "history", batch.num_slots, batch.shape.history)}


def _output_arguments(batch: Batch) -> Arguments:
    """The reference stores token by token, so a very long history is nearly all prompt."""
    if batch.shape.history < 10_000:
        return _store_arguments(batch)
    return _store_arguments(batch) | {"prompt_lengths": (batch.lengths - batch.by_slot("output", (1, 2, 9))).int()}


def _draft_arguments(batch: Batch) -> Arguments:
    shape, most = batch.shape, batch.shape.history

    def by_slot(name: str, *values: int) -> Tensor:
        values_by_slot = batch.random(name).deal(values, batch.num_slots)
        return batch.spoiled(name, values_by_slot, -7, 2**31 - 1, -(2**31), share=0.1).int()

    return _store_arguments(batch) | {
        "lengths": by_slot("lengths", 1, 5, most // 2, most // 2 + 1, most * 2 // 3, most - 6, most - 5, most - 2),
        "max_drafts": shape.drafts,
        "max_depth": (5, 24, 1, MAX_DEPTH, 3)[shape.vocab % 5],
        "max_spec_factor": (1.0, 2.5, 0.5, float("inf"))[shape.vocab % 4],
        "min_token_prob": (0.1, 0.0, 0.5)[shape.vocab % 3],
        "max_lengths": by_slot("max lengths", most // 2 + 3, *[most] * 3, most + 5),
        "finish": by_slot("finish", FREE, Finish.STOP, *[Finish.NONE] * 14),
        "num_stop_ids": by_slot("stops", 0, 0, 0, 0, 1, shape.listed),
        "excluded_ids": torch.cat([batch.favourites[4:], batch.favourites[: int(shape.vocab % 7 == 3)]]).int(),
    }


vary("max_drafts", most=MAX_DRAFTS)
vary("max_depth", least=1, most=MAX_DEPTH)
vary("max_spec_factor", slight=0.34, strong=float("inf"))
vary("min_token_prob", none=0.0, strong=0.67)
cover("store_outputs", _output_arguments)
cover("suffix_drafts", _draft_arguments)


@case("suffix_drafts", "differential", "crowded-votes")
def _crowded_votes(context: CaseContext) -> None:
    """More occurrences than voters, under every combination of settings."""
    for vocab in range(300, context.scaled(360, 304)):
        shape = Shape(vocab=vocab, rows=context.scaled(8, 3), runs=(1,), history=300, drafts=9, listed=40)
        batch = Batch(shape, f"crowded {vocab}")
        context.check(context.op, **batch.arguments(context.op, **_draft_arguments(batch)))


# Hard cases.


def _tables(histories: Sequence[Tokens], spare: int = 0) -> Arguments:
    """One slot for each history. What lies past a length repeats its last token, and must never be read."""
    width = max(map(len, histories)) + spare
    return {
        "slots": torch.arange(len(histories)),
        "history": _ints(*([*row, *[row[-1] if row else 0] * (width - len(row))] for row in histories)),
        "lengths": _ints(*map(len, histories)),
    }


def _remember(context: CaseContext, store: Arguments, *outputs: Tokens, prompt: Tokens = ()) -> Arguments:
    tables = _tables([[*prompt, *output] for output in outputs])
    got = context.check("store_outputs", **tables, prompt_lengths=_ints(*[len(prompt)] * len(outputs)), **store)
    return {name: got.arguments[name] for name in store}


def _expect(context: CaseContext, *pairs: tuple[Tokens, Tokens], **arguments: Any) -> None:
    """Each pair is a history and its draft."""
    given = _tables([history for history, _ in pairs], spare=MAX_DRAFTS + 1) | _SETTINGS | arguments
    width = given["max_drafts"]
    wanted = [[*draft, *[-1] * (width - len(draft))] for _, draft in pairs]
    context.expect("drafts", context.check("suffix_drafts", **given).result, wanted)


def _apart(*phrases: Tokens) -> list[int]:
    """The phrases, each after a token of its own, so that no match runs into the one before."""
    return [token for number, phrase in enumerate(phrases) for token in (1000 + number, *phrase)]


_hard = partial(case, "suffix_drafts", "hard")


@_hard("draft-past-the-limit", quick=True)
def _draft_past_the_limit(context: CaseContext) -> None:
    """Accepting every draft and one more token stays within the request's limit, and within the table."""
    history = [1, 2, 3, 4, 1, 2]
    drafts = {8: [3], 7: [], 6: [], 0: [], 9: [3, 4], 11: [3, 4, 1, 2]}
    _expect(context, *((history, draft) for draft in drafts.values()), max_lengths=_ints(*drafts))
    _expect(context, (history, [3]), history=_ints([*history, 0, 0]))
    _expect(context, (history, [3]), history=_ints([*history, 0, 0]), max_lengths=_ints(100))


@_hard("remembered-miss", quick=True)
def _remembered_miss(context: CaseContext) -> None:
    store = _empty_store()
    _expect(context, ([1, 2], []), **store)
    _expect(context, ([1, 2], [3, 4, 5]), **_remember(context, store, [1, 2, 3, 4, 5]))


@_hard("finished-and-padding")
def _finished_and_padding(context: CaseContext) -> None:
    history, finish = [1, 2, 3, 1], _ints(Finish.NONE, Finish.STOP, Finish.LENGTH, Finish.ERROR, FREE, Finish.NONE)
    _expect(context, (history, [2, 3, 1]), *[(history, [])] * 5, finish=finish, slots=torch.tensor([0, 1, 2, 3, 4, -1]))


@_hard("listed-token")
def _listed_token(context: CaseContext) -> None:
    """Only a request's own stop ids count, and a listed favourite does not hand the draft to the runner-up."""
    history, favourite = [1, 2, 3, 4, 5, 1], _apart([1, 3], [1, 3], [1, 2], [1])
    stops = {"stop_ids": _ints(*[[*range(100, 140), 3, 2]] * 3), "num_stop_ids": _ints(41, 40, 41)}
    _expect(context, (history, [2]), (history, [2, 3, 4, 5]), (favourite, []), **stops)
    _expect(context, (history, [2, 3]), (history[1:5], []), excluded_ids=_ints(9, 4))


@_hard("settings-just-past-a-third")
def _just_past_a_third(context: CaseContext) -> None:
    """A match of three tokens; and three voters who disagree."""
    repeat, votes = _apart([1, 2, 3, 4], [1, 2, 3]), _apart([1, 2], [1, 3], [1, 4], [1])
    for setting, allows in ((0.3332, False), (0.33335, True)):
        _expect(context, (repeat, [4] * allows), max_spec_factor=setting)
        _expect(context, (votes, [4] * (not allows)), max_drafts=1, min_token_prob=setting)


@_hard("high-excluded-id")
def _high_excluded_id(context: CaseContext) -> None:
    _expect(context, ([1, 2, 200_000, 1], [2]), excluded_ids=_ints(200_000))


@_hard("placeholder-ids")
def _placeholder_ids(context: CaseContext) -> None:
    """An id outside every vocabulary is not drafted, and does not match even itself."""
    last = MAX_VOCAB - 1
    _expect(context, ([1, 2, -1, 3, 1], [2]), ([-1, 2, -1], []), ([1, last, last + 1, 1], [last]), ([-2, 0, -2], []))


@_hard("most-frequent-continuation")
def _most_frequent_continuation(context: CaseContext) -> None:
    """Two votes beat a newer one; then only those two vote."""
    history = _apart([1, 2, 5], [1, 2, 5], [1, 3, 6], [1, 4, 6], [1, 7, 6], [1])
    _expect(context, (history, [2, 5]), max_drafts=2)


@_hard("ties")
def _ties(context: CaseContext) -> None:
    """Between tokens, the longer match and then the newer; between proposals, the longer match and then the own."""
    newer, longer = _apart([1, 2], [1, 3], [1]), _apart([7, 1, 2], [1, 3], [7, 1])
    _expect(context, (newer, [3]), (longer, [2]), max_drafts=1)
    # Matching two tokens scores 1. Matching one scores 2/4 + 2/4.
    _expect(context, (_apart([7, 1, 2, -1], [1, 3, 4], [1, 3, 4], [1, 5], [7, 1]), [2]), max_drafts=2)
    store = _remember(context, _empty_store(), [7, 1, 3])
    _expect(context, (_apart([1, 2], [1]), [2]), (_apart([1, 2], [7, 1]), [3]), max_drafts=1, **store)


@_hard("best-sum-not-longest-match")
def _best_sum(context: CaseContext) -> None:
    """Matching two tokens scores 1, and matching one scores 2/3 + 2/3."""
    _expect(context, (_apart([7, 1, 2, -1], [1, 3, 4], [1, 3, 4], [7, 1]), [3, 4]), max_drafts=2)


@_hard("limits-at-their-edges")
def _limits_at_their_edges(context: CaseContext) -> None:
    """0.1 and 0.3 are not exact in binary, yet one vote in ten is 0.1, and ten tokens times 0.3 are three."""
    votes = [[1, token] for token in range(10, 21)]
    _expect(context, (_apart(*votes[:10], [1]), [19]), (_apart(*votes, [1]), []), max_drafts=1)
    copied = [*range(30), *range(10)]
    _expect(context, (copied, [10, 11, 12]), (copied[:-1], [9, 10]), max_depth=24, max_spec_factor=0.3)
    _expect(context, (copied, [10, 11, 12]), max_depth=3, max_spec_factor=1.0)
    _expect(context, (copied, []), max_spec_factor=0.0)
    deepest = {"max_drafts": MAX_DRAFTS, "max_depth": MAX_DEPTH, "max_spec_factor": 1.0, "min_token_prob": 1.0}
    _expect(context, ([*range(200), *range(100)], range(100, 164)), **deepest)


@_hard("voters-across-blocks")
def _voters_across_blocks(context: CaseContext) -> None:
    """The voters are the best of the whole history, wherever a kernel cuts it: an old long match is among them."""
    history = [9] * 34_000 + [7, 1]
    for number in range(VOTERS + 20):  # The older majority has no vote.
        history[-600 * number - 10 : -600 * number - 8] = [1, 2 if number <= VOTERS // 2 else 3]
    _expect(context, (history, [2]), ([7, 1, 4, *history[3:]], [4]), max_drafts=1)


@_hard("one-repeated-token")
def _one_repeated_token(context: CaseContext) -> None:
    _expect(context, ([0] * 1500, [0] * 4), ([0, 0], [0]), ([0], []), ([], []), **_empty_store())


@_hard("outputs-stay-apart")
def _outputs_stay_apart(context: CaseContext) -> None:
    """No draft and no match runs from one stored output into the next, and no prompt is stored."""
    store = _remember(context, _empty_store(), [1, 2, 3], [4, 5, 6, 7], prompt=[8, 9])
    pairs: list[tuple[Tokens, Tokens]] = [([1, 2], [3]), ([2, 3], []), ([2, 3, 4], [5]), ([8], []), ([8, 9], [])]
    _expect(context, *pairs, max_spec_factor=1.0, **store)


@_hard("evicted-output")
def _evicted_output(context: CaseContext) -> None:
    """The index still names the overwritten places, and the newest output lies across the ring's end."""
    for total in (0, 2**32 - 8):
        store = _remember(context, _empty_store(capacity=8, total=total), [1, 2, 3, 4, 5])
        store = _remember(context, store, [11, 12, 13, 14])
        _expect(context, ([1, 2], []), ([3], []), ([2, 3, 4], [5]), ([11], [12, 13, 14]), **store)


@case("store_outputs", "hard", "more-than-the-store-holds", quick=True)
def _more_than_the_store_holds(context: CaseContext) -> None:
    """The newest tokens win, whichever job runs last."""
    store = _remember(context, _empty_store(capacity=7), range(600), [7], [], [601, 602, 603])
    context.expect("store_total", store["store_total"], [605])
    context.expect("store_tokens", store["store_tokens"].roll(-605), [598, 599, -1, 601, 602, 603, -1])


@case("store_outputs", "hard", "places-past-32-bits")
def _places_past_32_bits(context: CaseContext) -> None:
    """The index has so few cells that places above 2^31, and then above 2^32, must replace places below."""
    for edge in (2**31, 2**32):
        store = _remember(context, _empty_store(capacity=16, cells=8, total=edge - 6), [1, 2, 3, 4, 5])
        _remember(context, store, [6, 7, 8, 9])


@case("store_outputs", "hard", "total-out-of-range")
def _total_out_of_range(context: CaseContext) -> None:
    for total in (-5, -(2**63), 2**63 - 1):
        store = _empty_store(capacity=7, total=total)
        context.check("suffix_drafts", **_tables([[0, 0]], spare=5), **_SETTINGS, **store)
        _remember(context, store, [1, 2, 3], [4, 5])


@case("store_outputs", "invariant", "together-or-one-by-one")
def _together_or_one_by_one(context: CaseContext) -> None:
    outputs = [context.random.integers(0, 3, length).tolist() for length in (255, 2, 256, 257)]
    store = _empty_store(capacity=600, cells=512)
    together = _remember(context, store, *outputs)
    for output in outputs:
        store = _remember(context, store, output)
    for name, tensor in store.items():
        context.expect(name, together[name], tensor)
