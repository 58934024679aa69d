"""Matchers for the ops whose result may differ from the reference's within the rounding margins: cuts and draws."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, GREEDY_BELOW, clean, request_rows, unpack_bits
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM
from portable_sampling.stages.pipeline import PIPELINE, call_of, processed

from .margins import Row, may_emit
from .matching import Comparison, Matcher, for_each_row, outputs
from .op_names import known_ops

#: Given a call's arguments, a row and the tokens that the backend kept there: whether rounding can explain them.
MayKeep = Callable[[Arguments, int, Tensor], bool]


def greedy_rows(given: Arguments) -> Tensor:
    return ~(for_each_row(given, "temperature") >= GREEDY_BELOW)  # A NaN is greedy too.


def within_margins(given: Arguments, row: int, keep: Tensor) -> bool:
    """The `MayKeep` of min-p, top-k and top-p."""
    settings = Row.of(given["logits"][row], int(given["slots"][row]), given)
    return settings is not None and settings.may_keep(keep)


def cut(may_keep: MayKeep) -> Matcher:
    """For an op that bans tokens in place. `may_keep` is asked only about rows that differ from the reference's."""
    return partial(_match_cut, may_keep)


def _match_cut(may_keep: MayKeep, comparison: Comparison) -> None:
    got, wanted = comparison.got.arguments["logits"], comparison.wanted.arguments["logits"]
    keep = clean(got) > BANNED
    changed = clean(got) != clean(comparison.given["logits"])
    comparison.fail_on("logits", keep & changed, got, wanted, "a cut only writes -inf")

    wrong = clean(got) != clean(wanted)
    _excuse_rows(may_keep, comparison.given, wrong, keep)
    comparison.fail_on("logits", wrong, got, wanted)


def kept_bits(comparison: Comparison) -> None:
    """For an op that returns the tokens that min-p, top-k and top-p keep, as a bitset."""
    width = comparison.wanted.result.shape[1] * 32
    vocab_size = comparison.given["logits"].shape[1]
    got = unpack_bits(comparison.got.result, width)
    wanted = unpack_bits(comparison.wanted.result, width)
    wrong = got != wanted
    _excuse_rows(within_margins, comparison.given, wrong[:, :vocab_size], got[:, :vocab_size])
    comparison.fail_on("the bit of token ", wrong, got.int(), wanted.int())


def _excuse_rows(may_keep: MayKeep, given: Arguments, wrong: Tensor, keep: Tensor) -> None:
    """Clear the rows of `wrong` that rounding explains, up to the first that it does not."""
    for row in wrong.any(dim=1).nonzero().flatten().tolist():
        if not may_keep(given, row, keep[row]):
            return
        wrong[row] = False


def draw(comparison: Comparison) -> None:
    """For an op whose only output is a token for each row."""
    given = comparison.given
    [(name, got)] = outputs(comparison.op, comparison.got).items()
    wanted = outputs(comparison.op, comparison.wanted)[name]
    logits, tables = given["logits"], given
    if "state" in given and not torch.equal(got, wanted):
        logits, tables = _before_the_cuts(given), dict(vars(given["state"]))
        tables["cut_temperature"] = call_of(given).cut_temperature

    def allowed(row: int) -> bool:
        slot, token = int(given["slots"][row]), int(got[row])
        settings = Row.of(logits[row], slot, tables)
        if settings is None:
            return False
        if comparison.own_stream:
            return _is_possible(settings, token)
        if given.get("scaled"):
            settings = Row(logits[row], temperature=1.0)
        seed, position = int(tables["seeds"][slot]), int(given["positions"][row])
        stream = DRAFT_STREAM if given.get("drafting") else DRAW_STREAM
        return settings.may_draw(token, seed, position, stream)

    _match_tokens(comparison, name, got, wanted, allowed)


def _before_the_cuts(given: Arguments) -> Tensor:
    """The logits of a call to `sample` after every step but the cuts that `Row` applies itself."""
    steps = {step: OPS[step].reference for step in PIPELINE}
    for step in known_ops(("apply_min_p", "apply_top_k_top_p")):
        steps[step] = lambda *_: None
    return processed(steps, **given)


def runs(comparison: Comparison) -> None:
    """For an op that returns each request's run of tokens, padded with -1, and their counts."""
    given = comparison.given
    got, counts = comparison.got.result
    wanted, _ = comparison.wanted.result

    def allowed(request: int) -> bool:
        run = got[request].tolist()
        length = run.index(-1) if -1 in run else len(run)
        emitted, padding = run[:length], run[length:]
        if any(token != -1 for token in padding):
            return False
        if comparison.own_stream:
            return _is_possible_run(given, request, emitted)
        return may_emit(given, request, emitted)

    _match_tokens(comparison, "result[0]", got, wanted, allowed)
    num_emitted = (got >= 0).sum(dim=1)
    comparison.fail_on("result[1]", counts != num_emitted, counts, num_emitted, "it must count the tokens")


def _is_possible(settings: Row, token: int) -> bool:
    return 0 <= token < len(settings.logits) and bool(settings.kept(1)[token])


def _is_possible_run(given: Arguments, request: int, emitted: list[int]) -> bool:
    """Whether some random stream gives this run: accepted drafts, then one more token."""
    rows = request_rows(given["row_starts"], len(given["logits"]))[request]
    if not 0 < len(emitted) <= len(rows):
        return False
    accepted = emitted[:-1]
    if accepted != given["drafts"][request, : len(accepted)].tolist():
        return False
    for row, token in zip(rows, emitted, strict=False):
        settings = Row.of(given["logits"][row], int(given["slots"][row]), given)
        if settings is None or not _is_possible(settings, token):
            return False
    return True


def _match_tokens(
    comparison: Comparison, name: str, got: Tensor, wanted: Tensor, allowed: Callable[[int], bool]
) -> None:
    """`allowed` is asked about each row that differs. The tally counts only draws from our own stream."""
    counted = not comparison.own_stream
    if counted:
        comparison.tally.compared += int((wanted >= 0).sum())
    wrong = got != wanted
    wrong_rows = wrong.nonzero()[:, 0].unique().tolist()
    for row in wrong_rows:
        if not allowed(row):
            comparison.fail_on(name, wrong, got, wanted, "beyond the rounding margin")
        if counted:
            comparison.tally.excused += 1
        wrong[row] = False
