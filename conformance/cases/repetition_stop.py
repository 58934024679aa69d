"""The repetition stop: finding a repetition, and ending the request there."""

import torch
from torch import Tensor

from portable_sampling import Finish
from portable_sampling.ops.catalog import Arguments
from portable_sampling.stages.repetition_stop import MAX_PATTERN, MAX_SPAN

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import vary
from ..harness.standard import cover
from ..inputs.batches import Batch, Shape
from .decode_step import Scene, build, hard

_OP = "find_repetitions"


def _build(batch: Batch) -> Arguments:
    """Tokens come from two ids, so that short patterns repeat often."""
    given = build(batch, alphabet=2)
    output = batch.random("output").deal([0, 2, 5, 9, batch.shape.history], batch.num_slots)
    return given | {
        "prompt_lengths": (given["lengths"].long() - output).clamp(-1, batch.shape.history).int(),
        "shortest_pattern": batch.counts_by_slot("shortest", 0, 1, 1, 2, 3),
        "longest_pattern": batch.counts_by_slot("longest", 0, 1, 2, 3, 3, 7),
        "pattern_count": batch.counts_by_slot("count", 1, 2, 2, 2, 3, 3, 4),
        "repetition_min_lengths": given["min_lengths"],
    }


cover(_OP, _build)
vary("longest_pattern", large=(300, 40_000))


@case(_OP, "differential", "long-patterns")
def _(context: CaseContext) -> None:
    """Histories that loop with a few slips, and runs that carry the loop on."""
    batch = Batch(Shape(vocab=301, rows=context.scaled(120, 12), runs=(4,), history=1500), "long patterns")
    given, slots = _build(batch), batch.num_slots
    periods = batch.random("periods").deal([1, 2, 7, 40, 129, 300], slots)
    loops = batch.random("loops").integers(0, 301, slots, 300).gather(1, torch.arange(1504) % periods[:, None])
    slips = batch.random("slips").chance(0.001, slots, 1500)
    lengths = batch.random("lengths").deal([599, 898, 1200, 1500], slots)
    own = batch.request_slots.clamp(min=0)
    given |= {
        "history": torch.where(slips, 0, loops[:, :1500]).int(),
        "lengths": lengths.int(),
        "prompt_lengths": batch.counts_by_slot("prompt", 0, 0, 1, 300),
        "tokens": loops[own].gather(1, lengths[own, None] + torch.arange(4)),
        "longest_pattern": batch.counts_by_slot("longest", 6, 128, 129, MAX_PATTERN, MAX_PATTERN),
        "pattern_count": batch.counts_by_slot("count", 2, 3, 4, 200),
    }
    context.check(_OP, **batch.arguments(_OP, **given))


def _found(scene: Scene, histories: list[list[int]], runs: list[list[int]], *rule: int, **changes: object) -> Tensor:
    tables = dict(zip(("shortest_pattern", "longest_pattern", "pattern_count"), rule, strict=True))
    tables |= {"prompt_lengths": 0, "repetition_min_lengths": 0}
    given = {name: [value] * len(runs) for name, value in tables.items()} | changes
    result: Tensor = scene.check(_OP, histories, max(map(len, histories)) + 4, tokens=runs, **given).result
    return result


@hard(_OP, "pattern-ends-inside-a-run", quick=True)
def _(scene: Scene) -> None:
    """The last two patterns are one token too short and one too long."""
    histories = [[1, 2, 1, 2], [9, 1, 2, 1], [1, 2, 3, 1, 2, 3, 1, 2], [9, 9, 8, 5], [1, 2, 3, 4] * 2 + [1, 2]]
    runs = [[1, 2, 1], [2, 1, 2], [3, 7, 7], [5, 5, 5], [3, 4, 1]]
    scene.context.expect("result", _found(scene, histories, runs, 2, 3, 3), [2, 3, 1, 0, 0])


@hard(_OP, "prompt-and-minimum-length")
def _(scene: Scene) -> None:
    limits = {"prompt_lengths": [0, 3, 0, 0], "repetition_min_lengths": [0, 0, 7, 8]}
    scene.context.expect("result", _found(scene, [[5] * 4] * 4, [[5] * 3] * 4, 1, 1, 3, **limits), [1, 2, 3, 0])


@hard(_OP, "at-the-limits")
def _(scene: Scene) -> None:
    """Each pair has a repetition just within a limit, and one just beyond it."""
    patterns = [[1] * (size - 1) + [2] for size in (MAX_PATTERN, MAX_PATTERN + 1)]
    histories = [*((pattern * 2)[:-1] for pattern in patterns), *[[2] * MAX_SPAN] * 2]
    rule = {"shortest_pattern": [2, 2, 1, 1], "pattern_count": [2, 2, MAX_SPAN, MAX_SPAN + 1]}
    scene.context.expect("result", _found(scene, histories, [[2]] * 4, 0, 9999, 0, **rule), [1, 0, 1, 0])


@hard("end_step", "repetition-among-other-ends")
def _(scene: Scene) -> None:
    """At the same token, a stop and the length limit both come before a repetition."""
    given = {"max_lengths": [16, 16, 3, 16, 16], "stop_ids": [[6]] * 5, "num_stop_ids": [0, 1, 0, 0, 0]}
    got = scene.check("end_step", [[1]] * 5, tokens=[[5, 6, 7]] * 5, repeated_after=[2, 2, 2, 0, 4], **given)
    reasons = [Finish.REPETITION, Finish.STOP, Finish.LENGTH, Finish.NONE, Finish.NONE]
    scene.expect_end(got, [[5, 6, -1]] * 3 + [[5, 6, 7]] * 2, reasons)
