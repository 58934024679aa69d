"""The ops of the decode step: the standard cases, and hard ones, alone and inside a `Sampler`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from portable_sampling import Finish, OutputQueue, Sampler, SamplingParams
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.step import FREE, POOLING
from portable_sampling.ops.thinking import MAX_MARKER_TOKENS

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import vary
from ..harness.matching import Got
from ..harness.outcomes import Failure
from ..harness.standard import cover
from ..harness.watched_sampler import WatchedSampler
from ..inputs.batches import Batch, Shape


def build(batch: Batch, alphabet: int = 3) -> Arguments:
    """Tokens come from so few ids that stop sequences and markers match often, across the history's end too."""
    shape, slots = batch.shape, batch.num_slots

    def ids(name: str, *size: int) -> Tensor:
        return batch.random(name).choice(batch.favourites[1 : 1 + alphabet], *size)

    def by_slot(name: str, *values: int) -> Tensor:
        return batch.spoiled(name, batch.random(name).deal(values, slots), -7, 2**31 - 1, -(2**31), share=0.1).int()

    def tokens(name: str, *size: int) -> Tensor:
        return batch.spoiled_ids(name, ids(name, *size), shape.vocab, share=0.08)

    most, entries = shape.history, 2 * shape.listed
    lengths = by_slot("lengths", 0, 1, 7, 8, most // 2, most // 2 + 1, most - 6, most - 2, most)
    separators = batch.random("separators").chance(0.25, slots, entries)
    runs = tokens("runs", batch.num_requests, shape.drafts + 1)
    cut = batch.random("cut").deal([0, 1, *[shape.drafts + 1] * 6], batch.num_requests)
    repeated_after = batch.random("repeated").deal([0, 1, 1, 2, 3, -1, shape.drafts + 2], batch.num_requests)
    return {
        "vocab_size": shape.vocab,
        "slots": batch.slots if shape.optional else batch.request_slots,
        "history": tokens("history", slots, most).int(),
        "lengths": lengths,
        "drafts": torch.where(batch.drafts == -1, -1, tokens("drafts", batch.num_requests, shape.drafts)),
        "tokens": runs.masked_fill(torch.arange(shape.drafts + 1) == cut[:, None], -1),
        "max_lengths": by_slot("max lengths", POOLING, 9, most // 2 + 3, *[most] * 5, most + 5, most + 5),
        "finish": by_slot("finish", FREE, Finish.STOP, Finish.ERROR, *[Finish.NONE] * 13),
        "num_stop_ids": by_slot("stops", 0, 0, 0, 1, shape.listed),
        "stop_sequences": tokens("sequences", slots, entries).int().masked_fill(separators, -1),
        "num_stop_entries": by_slot("entries", 0, 3, 4, entries),
        "prompt_lengths": (lengths.long() - by_slot("output", 0, 1, 2, 5)).clamp(-1, most).int(),
        "min_lengths": by_slot("min lengths", 0, 0, 0, 9, most // 2 + 2),
        "thinking_budgets": by_slot("budgets", -1, 0, 0, 1, 2, 5),
        "thinking_opened": (lengths.long() - by_slot("used", 0, 1, 2, 4, most + 1, most + 1)).clamp(-1, most).int(),
        "think_start": ids("start", 1 + shape.vocab % 2).int(),
        "think_end": ids("end", min(shape.listed // 3 + shape.vocab % 3 - 1, MAX_MARKER_TOKENS)).int(),
        "pooled": bool(shape.vocab % 2),
    } | ({"repeated_after": repeated_after.int()} if shape.rare else {})


def _dense(context: CaseContext) -> None:
    """Two ids only, so that markers overlap each other and themselves."""
    for vocab in range(300, context.scaled(312, 303)):
        batch = Batch(
            Shape(vocab=vocab, rows=context.scaled(240, 18), drafts=5, runs=(6, 3), listed=9), f"dense {vocab}"
        )
        context.check(context.op, **batch.arguments(context.op, **build(batch, alphabet=2)))


vary("thinking_budgets", large=(300, 40_000, 70_000))
for _op in ("gather_inputs", "begin_step", "end_step"):
    cover(_op, build)
    case(_op, "differential", "dense-matches")(_dense)


class Scene:
    """Hard cases are written with the ids 0 to 15, which this spreads `gap` apart."""

    def __init__(self, context: CaseContext, gap: int) -> None:
        self.context, self.gap, self.vocab = context, gap, 15 * gap + 1

    def ids(self, values: Any) -> Tensor:
        plain = torch.tensor(values, dtype=torch.int32)
        return torch.where(plain < 0, plain, plain * self.gap)

    def expect_ids(self, name: str, got: Tensor, wanted: Any) -> None:
        self.context.expect(name, got, self.ids(wanted))

    def check(self, op: str, histories: Sequence[Sequence[int]], capacity: int = 16, /, **given: Any) -> Got:
        """Slot i holds history i, all of it output, and is request i. Lists are made tensors, and ids are spread."""
        count = len(histories)
        arguments: Arguments = {
            "slots": list(range(count)),
            "history": [[*history, *[15] * (capacity - len(history))] for history in histories],
            "lengths": [len(history) for history in histories],
            "max_lengths": [capacity] * count,
            "finish": [Finish.NONE] * count,
            "vocab_size": self.vocab,
        }
        if "stop_sequences" in given:
            arguments |= {"prompt_lengths": [0] * count, "min_lengths": [0] * count}
        for name, value in (arguments := arguments | given).items():
            if isinstance(value, list):
                arguments[name] = self.ids(value) if name in _ID_ARGUMENTS else torch.tensor(value, dtype=torch.int32)
        return self.context.check(op, **{name: arguments[name] for name in OPS[op].kinds if name in arguments})

    def expect_end(self, got: Got, tokens: list[list[int]], finish: list[Finish]) -> None:
        self.expect_ids("tokens", got.result[0], tokens)
        self.context.expect("num_tokens", got.result[1], [sum(token >= 0 for token in run) for run in tokens])
        self.context.expect("finish", got.result[2], finish)

    def sampler(self, **settings: Any) -> Sampler:
        return WatchedSampler(self.context, self.vocab, 2, 32, **settings)

    def logits(self, *rankings: Sequence[int]) -> Tensor:
        """Each row likes its ids in that order, and all others much less."""
        logits = torch.full((len(rankings), self.vocab), -20.0)
        for row, ranking in enumerate(rankings):
            logits[row, self.ids(ranking).long()] = 3.0 - torch.arange(len(ranking))
        return logits.to(self.context.device)


_ID_ARGUMENTS = ("history", "tokens", "drafts", "stop_ids", "stop_sequences", "think_start", "think_end", "think_close")
_E, _OPEN, _CLOSE = 10, 11, 12
_greedy = partial(SamplingParams, temperature=0)


def hard(op: str, name: str, quick: bool = False) -> Callable[[Callable[[Scene], None]], None]:
    def add(check: Callable[[Scene], None]) -> None:
        case(op, "hard", name)(lambda context: check(Scene(context, 1)))
        case(op, "hard", f"{name}-spread", quick=quick)(lambda context: check(Scene(context, 67)))

    return add


@hard("end_step", "stop-inside-a-run", quick=True)
def _(scene: Scene) -> None:
    runs = [[4, 5, _E, 6, 7, 8], [4, 5, 6, 7, 8, _E], [4, 5, 6, 7, _E, 8]]
    stops = {"stop_ids": [[_E]] * 3, "num_stop_ids": [1] * 3}
    got = scene.check("end_step", [[1]] * 3, tokens=runs, max_lengths=[6] * 3, **stops)
    emitted = [[4, 5, _E, -1, -1, -1], [4, 5, 6, 7, 8, -1], [4, 5, 6, 7, _E, -1]]
    scene.expect_end(got, emitted, [Finish.STOP, Finish.LENGTH, Finish.STOP])


@hard("end_step", "stop-table", quick=True)
def _(scene: Scene) -> None:
    sequences = {"stop_sequences": [[8, 9], [8, 9]], "num_stop_entries": [0, 2]}
    got = scene.check("end_step", [[3, 8], [3, 8]], tokens=[[9, 1], [9, 1]], **sequences)
    scene.expect_end(got, [[9, 1], [9, -1]], [Finish.NONE, Finish.STOP])


@hard("end_step", "stop-sequence-in-the-prompt-or-too-early")
def _(scene: Scene) -> None:
    sequences = {"stop_sequences": [[2, 2, -1, 8, 9]] * 3, "num_stop_entries": [5] * 3}
    limits = {"prompt_lengths": [2, 1, 1], "min_lengths": [0, 3, 2]}
    got = scene.check("end_step", [[3, 8]] * 3, tokens=[[9, 8, 9, 1]] * 3, **sequences, **limits)
    scene.expect_end(got, [[9, 8, 9, -1], [9, 8, 9, -1], [9, -1, -1, -1]], [Finish.STOP] * 3)


@case("end_step", "hard", "stops-and-markers-after-a-long-prompt")
def _(context: CaseContext) -> None:
    """The run's first token completes a sequence whose start is just inside the limit that applies, or just outside."""
    scene, length = Scene(context, 1), 140_000
    late = partial(scene.check, "end_step", [[3] * (length - 1) + [8]] * 3, length + 2, tokens=[[9, 1]] * 3)
    sequences = {"stop_sequences": [[8, 9]] * 3, "num_stop_entries": [2] * 3}
    got = late(**sequences, prompt_lengths=[length - 1, length, 0], min_lengths=[length, 0, length + 1])
    scene.expect_end(got, [[9, -1], [9, 1], [9, 1]], [Finish.STOP, Finish.LENGTH, Finish.LENGTH])
    got = late(thinking_opened=[length - 1, length, -1], think_start=[_OPEN], think_end=[8, 9])
    context.expect("thinking_opened", got.arguments["thinking_opened"], [-1, length, -1])


@hard("end_step", "stop-sequence-of-one-token")
def _(scene: Scene) -> None:
    sequences = {"stop_sequences": [[8]] * 2, "num_stop_entries": [1] * 2, "min_lengths": [0, 1]}
    got = scene.check("end_step", [[], []], tokens=[[8], [8]], **sequences)
    scene.expect_end(got, [[8], [8]], [Finish.STOP, Finish.NONE])


@hard("end_step", "full-history")
def _(scene: Scene) -> None:
    histories = [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 7, 9], [5]]
    got = scene.check("end_step", histories, 8, slots=[0, 1], tokens=[[7, 9], [1, 2]], max_lengths=[99] * 3)
    scene.expect_end(got, [[7, 9], [1, -1]], [Finish.NONE, Finish.LENGTH])
    wanted = [[0, 1, 2, 3, 4, 7, 9, 15], [0, 1, 2, 3, 4, 7, 9, 1], [5, *[15] * 7]]
    scene.expect_ids("history", got.arguments["history"], wanted)


@hard("end_step", "finished-free-dead-and-pooling", quick=True)
def _(scene: Scene) -> None:
    state = {"finish": [Finish.LENGTH, FREE, 0, 0, 0], "max_lengths": [9, 9, 9, POOLING, 9]}
    got = scene.check("end_step", [[1]] * 5, tokens=[[4], [4], [-1], [4], [4]], pooled=True, **state)
    reasons = [Finish.LENGTH, Finish.NONE, Finish.ERROR, Finish.STOP, Finish.NONE]
    scene.expect_end(got, [[-1], [-1], [-1], [-1], [4]], reasons)
    scene.context.expect("lengths", got.arguments["lengths"], [1, 1, 1, 1, 2])


@case("end_step", "hard", "bit-31-twice-in-a-run")
def _(context: CaseContext) -> None:
    tables = {"seen": [[0, 2]], "counts": [[0] * 40], "vocab_size": 40}
    got = Scene(context, 1).check("end_step", [[33]], tokens=[[31, 33, 31, 0, 40, 5]], **tables)
    context.expect("seen", got.arguments["seen"], [[1 - 2**31, 2]])
    context.expect("counts", got.arguments["counts"][0, [0, 5, 31, 33]], [1, 0, 2, 1])


@hard("begin_step", "budget-spent-inside-a-run", quick=True)
def _(scene: Scene) -> None:
    thinking = {"thinking_budgets": [1], "thinking_opened": [-1], "think_start": [_OPEN], "think_end": [_CLOSE, 13]}
    run = {"slots": [0] * 6, "drafts": [[_OPEN, 4, _CLOSE, 13, 5]], "row_starts": [0, 6]}
    scene.expect_ids(
        "forced", scene.check("begin_step", [[1]], **run, **thinking).result[2], [-1, -1, _CLOSE, 13, -1, -1]
    )


@hard("begin_step", "end-sequence-that-repeats-itself")
def _(scene: Scene) -> None:
    """The block's own last token may begin the end sequence, and the start marker's may not."""
    markers = {"think_start": [3], "think_end": [3, 3, _CLOSE]}
    state = {"thinking_budgets": [0, 0, 0, 3], "thinking_opened": [1] * 4}
    got = scene.check("begin_step", [[3], [3, 3], [3, 3, 3], [3, 3, 3, 3]], **markers, **state)
    scene.expect_ids("forced", got.result[2], [3, 3, _CLOSE, _CLOSE])


@hard("begin_step", "draft-past-the-limit")
def _(scene: Scene) -> None:
    got = scene.check("begin_step", [[1, 2, 3, 4, 1, 2]], 8, slots=[0] * 5, drafts=[[3, 4, 1, 2]], row_starts=[0, 5])
    scene.context.expect("slots", got.result[0], [0, 0, -1, -1, -1])
    scene.context.expect("positions", got.result[1], [6, 7, 0, 0, 0])


@hard("gather_inputs", "placeholder-ids", quick=True)
def _(scene: Scene) -> None:
    """The model gets no id that an embedding would fail on, and no token is drawn from a row that it skipped.

    Slots 2 to 4 have no input. Nor have slots 5 and 6, but the first is full and the second is not in the step.
    """
    histories = [[1, 2], [3], [2, -1], [], [16], [-1], [-1]]
    rows = {
        "slots": [0, 0, 0, 1, 1, 2, 2, 3, 4, 5],
        "drafts": [[5, -1], [16, 2], *[[1, 1]] * 4],
        "row_starts": [0, 3, 5, 7, 8, 9, 10],
        "max_lengths": [9, 9, 9, 9, 9, 1, 9],
    }
    got = scene.check("gather_inputs", histories, **rows)
    scene.expect_ids("input_ids", got.result[0], [2, 5, 0, 3, *[0] * 6])
    scene.context.expect("positions", got.result[1], [1, 2, *[0] * 8])
    scene.context.expect("slots", got.result[2], [0, 0, -1, 1, *[-1] * 6])
    scene.context.expect("finish", got.arguments["finish"], [0, 0, *[Finish.ERROR] * 3, 0, 0])
    begun = scene.check("begin_step", histories, **rows, finish=got.arguments["finish"])
    scene.context.expect("begin_step's slots", begun.result[0], got.result[2])


@hard("end_step", "slot-named-twice", quick=True)
def _(scene: Scene) -> None:
    """The first entry counts, even if it ends the request. A request that owns no row names no slot."""
    stops = {"stop_ids": [[_E]] * 2, "num_stop_ids": [1] * 2}
    got = scene.check("end_step", [[1], [1]], slots=[0, 1, 0, 1], tokens=[[4], [_E], [_E], [5]], **stops)
    scene.expect_end(got, [[4], [_E], [-1], [-1]], [Finish.NONE, Finish.STOP, Finish.NONE, Finish.NONE])
    scene.context.expect("lengths", got.arguments["lengths"], [2, 2])
    rows = {"slots": [0, 1, 1, 1, 0], "row_starts": [0, 0, 2, 3, 4, 5]}
    got = scene.check("end_step", [[1], [1]], tokens=[[2, 2], [3, 4], [5, -1], [6, -1], [7, -1]], **rows)
    scene.expect_end(got, [[-1, -1], [3, 4], [5, -1], [-1, -1], [-1, -1]], [Finish.NONE] * 5)


@case("end_step", "hard", "slot-named-twice-far-apart")
def _(context: CaseContext) -> None:
    """The two entries lie in different blocks of a kernel's search."""
    slots = [0, *[-1] * 256, 1, *[-1] * 4, 0, 1]
    got = Scene(context, 1).check("end_step", [[1], [1]], slots=slots, tokens=[[4]] * len(slots))
    context.expect("lengths", got.arguments["lengths"], [2, 2])


@hard("end_step", "second-thinking-block")
def _(scene: Scene) -> None:
    sampler = scene.sampler(think_start=[_OPEN * scene.gap], think_end=[_CLOSE * scene.gap])
    slot = sampler.add([0], _greedy(thinking_budget=2))
    made = [sampler.step(scene.logits([liked]), [slot]).tokens[0, 0] for liked in (_OPEN, 1, _CLOSE, _OPEN, 2, 3, 4, 5)]
    scene.expect_ids("tokens", torch.stack(made), [_OPEN, 1, _CLOSE, _OPEN, 2, 3, _CLOSE, 5])


@hard("end_step", "grammar-against-minimum")
def _(scene: Scene) -> None:
    sampler, stop = scene.sampler(), _E * scene.gap
    slot = sampler.add([0], _greedy(min_tokens=5, stop_token_ids=[stop]))
    scene.expect_ids("the first token", sampler.step(scene.logits([_E, 1]), [slot]).tokens, [[1]])
    mask = torch.zeros((1, stop // 32 + 1), dtype=torch.int32)
    mask[0, -1] = 1 << stop % 32
    out = sampler.step(scene.logits([1]), [slot], mask=mask.to(scene.context.device))
    scene.expect_ids("the second token", out.tokens, [[_E]])
    scene.context.expect("finish", out.finish, [Finish.STOP])


@hard("begin_step", "reused-slot")
def _(scene: Scene) -> None:
    sampler, gap = scene.sampler(think_start=[_OPEN * scene.gap], think_end=[_CLOSE * scene.gap]), scene.gap
    penalized = partial(_greedy, repetition_penalty=9.0, presence_penalty=9.0, logit_bias={gap: -50.0})
    slot = sampler.add([gap, _OPEN * gap], penalized(thinking_budget=1, stop_token_ids=[gap]))
    scene.expect_ids("the first request's token", sampler.step(scene.logits([1, 2]), [slot]).tokens, [[2]])
    sampler.remove(slot)
    sampler.add([0], _greedy(presence_penalty=9.0))
    for wanted in (2, 1):
        out = sampler.step(scene.logits([2, 1, 3]), [slot])
        scene.expect_ids("the second request's token", out.tokens, [[wanted]])
        scene.context.expect("finish", out.finish, [Finish.NONE])


@case("end_step", "hard", "chunked-prefill-under-overlap")
def _(context: CaseContext) -> None:
    scene = Scene(context, 67)
    sampler = scene.sampler()
    a, b = (sampler.request(sampler.add([0] * length, _greedy())) for length in (1, 28))
    with OutputQueue(sampler, capacity=8, ranks="all") as outputs:
        outputs.put(sampler.step(scene.logits([4]), [0]), [a])
        for slot in [-1] * 6 + [1]:
            outputs.put(sampler.step(scene.logits([5]), [slot]), [b])
    got = [(delta.request is a, delta.tokens) for delta in outputs]
    if got != [(True, (4 * 67,)), (False, (5 * 67,))]:
        raise Failure(f"the deltas (is it A?, tokens) are {got}, but must be A's one token and then B's")


@hard("token_logprobs", "mixed-requests-in-a-sampler")
def _(scene: Scene) -> None:
    sampler, gap = scene.sampler(max_logprobs=2, max_logprob_token_ids=1), scene.gap
    wishes = _greedy(logprobs=2), _greedy(logprob_token_ids=[9 * gap])
    top, named = (sampler.request(sampler.add([0], params)) for params in wishes)
    with OutputQueue(sampler, ranks="all") as outputs:
        outputs.put(sampler.step(scene.logits([1, 14], [7, 2, 9]), [0, 1]), [top, named])
    got = [
        tuple({token // gap: round(value, 3) for token, value in each.items()} for each in (entry.top, entry.named))
        for entry in (*top.logprobs, *named.logprobs)
        if entry is not None
    ]
    if got != (wanted := [({1: -0.313, 14: -1.313}, {}), ({}, {9: -2.408})]):
        raise Failure(f"the requests' (top, named) log-probabilities are {got}, but must be {wanted}")
