"""Other ways to close a thinking block, and stops inside one."""

from torch import Tensor

from portable_sampling import Finish

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import vary
from ..inputs.batches import Batch, Shape
from .decode_step import Scene, build, hard

_OPEN, _NEWLINE, _END, _TOOL = 10, 13, 11, 9
_MARKERS = {"think_start": [_OPEN], "think_end": [_NEWLINE, _END], "think_close": [_END, -1, 3, _TOOL]}


def _closers(batch: Batch) -> Tensor:
    close = batch.random("close").choice(batch.favourites[1:4], 6).int()
    close[2] = -1
    return close


def _stops_while_thinking(batch: Batch) -> Tensor:
    return batch.random("stops while thinking").deal([0, 0, 1, -5], batch.num_slots).int()


def _dense(context: CaseContext) -> None:
    """Three ids, so that markers and stops overlap. The runs are short, of several warps' lanes, and with garbage."""
    shapes = (
        Shape(vocab=300, rows=context.scaled(240, 18), drafts=5, runs=(6, 3), listed=9),
        Shape(vocab=301, rows=context.scaled(640, 82), drafts=40, runs=(41,), listed=4, history=200),
        Shape(vocab=302, rows=context.scaled(240, 12), drafts=3, runs=(4, 1), listed=6, garbage=True),
    )
    for shape in shapes:
        batch = Batch(shape, f"closing {shape.vocab}")
        given = build(batch) | {"think_close": _closers(batch), "stops_while_thinking": _stops_while_thinking(batch)}
        context.check(context.op, **batch.arguments(context.op, **given))


vary("think_close", on=_closers)
vary("stops_while_thinking", on=_stops_while_thinking)
for _op in ("begin_step", "end_step"):
    case(_op, "differential", "closing-markers")(_dense)


@hard("begin_step", "closed-by-another-marker", quick=True)
def _(scene: Scene) -> None:
    """The first block is closed by a draft. In the second the marker would begin before the block."""
    state = {"thinking_budgets": [2, 1], "thinking_opened": [1, 1]}
    rows = {"slots": [0, 0, 0, 0, 1, 1], "drafts": [[5, _END, 7], [_TOOL, -1, -1]], "row_starts": [0, 4, 6]}
    got = scene.check("begin_step", [[_OPEN], [3]], **rows, **state, **_MARKERS)
    scene.expect_ids("forced", got.result[2], [-1, -1, -1, -1, -1, _NEWLINE])


@hard("end_step", "closed-by-another-marker")
def _(scene: Scene) -> None:
    runs = [[_TOOL, 5], [5, _TOOL], [_END, _OPEN]]
    got = scene.check("end_step", [[_OPEN, 3]] * 3, tokens=runs, thinking_opened=[1] * 3, **_MARKERS)
    scene.context.expect("thinking_opened", got.arguments["thinking_opened"], [-1, 1, 4])


@hard("end_step", "stop-inside-thinking", quick=True)
def _(scene: Scene) -> None:
    """A stop counts where its request says so, after the block, and on the token that closes or opens one."""
    runs = [[7, 8, _END, 7, 8, _OPEN]] * 2 + [[6, 3, _TOOL, 1, 1, 1], [_END, _OPEN, 1, 1, 1, 1], [6, 7, 8, 6, 1, 1]]
    stops = {"stop_ids": [[6, 6], [6, 6], [6, _TOOL], [6, _OPEN], [6, 6]], "num_stop_ids": [2] * 5}
    sequences = {"stop_sequences": [[7, 8]] * 5, "num_stop_entries": [2] * 5}
    state = {"thinking_opened": [1] * 5, "stops_while_thinking": [1, 0, 0, 0, 0]}
    got = scene.check("end_step", [[_OPEN]] * 5, tokens=runs, **stops, **sequences, **state, **_MARKERS)
    emitted = [run[:count] + [-1] * (6 - count) for run, count in zip(runs, (2, 5, 3, 2, 6), strict=True)]
    scene.expect_end(got, emitted, [*[Finish.STOP] * 4, Finish.NONE])
    scene.context.expect("thinking_opened", got.arguments["thinking_opened"], [1, -1, -1, 3, 1])
