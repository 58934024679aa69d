"""Matchers for the ops whose result may differ from the reference's within the rounding margins: cuts and draws."""

from collections.abc import Callable
from functools import cache, partial

from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.marks import mark_in
from portable_sampling.ops.rows import BANNED, GREEDY_BELOW, clean, request_rows, unpack_bits
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import PIPELINE, processed, turned_on
from portable_sampling.stages.table import STAGES, STAGES_BY_NAME

from ..reports.text import ANOTHER_STREAM
from .axes import one_request, rows_by_request
from .margins import Row, may_emit
from .matching import KEPT_BIT, Comparison, Matcher, for_each_row, outputs
from .op_names import known_ops

#: Given a call's arguments, a row and the tokens that the backend kept there: whether rounding can explain them.
MayKeep = Callable[[Arguments, int, Tensor], bool]

_MOST_EXAMINED = 8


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
    comparison.fail_on(KEPT_BIT, wrong, got.int(), wanted.int())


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
    seeds = given["state"].seeds if "state" in given else given["seeds"]

    @cache
    def settings_of(row: int) -> Row | None:
        if "state" not in given:
            return Row.of(given["logits"][row], int(given["slots"][row]), given)
        for request, rows in enumerate(rows_by_request(comparison.op, given)):
            if row in rows:  # The reference is slow, so it gets only this request.
                alone = one_request(comparison.op, given, request)
                logits, tables = _before_the_cuts(alone, comparison.own_stream)
                return Row.of(logits[rows.index(row)], int(alone["slots"][rows.index(row)]), tables)
        logits, tables = _before_the_cuts(given, comparison.own_stream)
        return Row.of(logits[row], int(given["slots"][row]), tables)

    def is_possible(row: int) -> bool:
        if mark_in(given.get("marks"), row) is not None:  # A watermark leaves no room for another stream.
            return is_within_margin(row)
        return (settings := settings_of(row)) is not None and _is_possible(settings, int(got[row]))

    def is_within_margin(row: int) -> bool:
        if (settings := settings_of(row)) is None:
            return False
        if given.get("scaled"):
            settings = Row(settings.logits, temperature=1.0)
        seed, position = int(seeds[given["slots"][row]]), int(given["positions"][row])
        stream = DRAFT_STREAM if given.get("drafting") else DRAW_STREAM
        return settings.may_draw(int(got[row]), seed, position, stream, mark_in(given.get("marks"), row))

    _match_tokens(comparison, name, got, wanted, is_possible, is_within_margin)


def sample_may_keep(given: Arguments, row: int, keep: Tensor) -> bool:
    """The `MayKeep` of all the stages of a call to `sample`."""
    logits, tables = _before_the_cuts(given, own_stream=False)
    settings = Row.of(logits[row], int(given["slots"][row]), tables)
    return settings is not None and settings.may_keep(keep)


def _before_the_cuts(given: Arguments, own_stream: bool) -> tuple[Tensor, Arguments]:
    """For a call to `sample`: the logits after every step but the cuts that `Row` applies itself, and its tables.

    Where a later cut follows those, they have been applied too, with no margin.
    """
    steps, call = {step: OPS[step].reference for step in PIPELINE}, SampleCall.of(given)
    tables = vars(call.state) | {"cut_temperature": call.cut_temperature}
    tables["top_p_over"] = call.argument("top_p_over", "top_p_over")
    if own_stream:  # Its coin may fall either way.
        steps["apply_xtc"] = lambda **_: None
    later = STAGES[STAGES.index(STAGES_BY_NAME["top_k_top_p"]) + 1 :]
    if any(stage.op is not None for stage in turned_on(later, call)):
        return processed(steps, call), tables | dict.fromkeys(("top_k", "top_p", "min_p"))
    for step in known_ops(("apply_min_p", "apply_top_k_top_p")):
        steps[step] = lambda **_: None
    return processed(steps, call), tables


def runs(comparison: Comparison) -> None:
    """For an op that returns each request's run of tokens, padded with -1, and their counts."""
    given = comparison.given
    got, counts = comparison.got.result
    wanted, _ = comparison.wanted.result

    def run_is(allowed: Callable[[Arguments, int, list[int]], bool], request: int) -> bool:
        run = got[request].tolist()
        length = run.index(-1) if -1 in run else len(run)
        return all(token == -1 for token in run[length:]) and allowed(given, request, run[:length])

    _match_tokens(comparison, "result[0]", got, wanted, partial(run_is, _is_possible_run), partial(run_is, may_emit))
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
    comparison: Comparison,
    name: str,
    got: Tensor,
    wanted: Tensor,
    is_possible: Callable[[int], bool],
    is_within_margin: Callable[[int], bool],
) -> None:
    """The two tests are asked about rows that differ. The tally counts only draws from our own stream."""
    wrong = got != wanted
    wrong_rows = wrong.nonzero()[:, 0].unique().tolist()
    if comparison.own_stream:
        wrong[[row for row in wrong_rows if is_possible(row)]] = False
        comparison.fail_on(name, wrong, got, wanted, "no random stream could give it")
        return
    comparison.tally.compared += int((wanted >= 0).sum())
    for row in wrong_rows:
        if not is_within_margin(row):
            could_be = f", but {ANOTHER_STREAM}" * all(map(is_possible, wrong_rows[:_MOST_EXAMINED]))
            comparison.fail_on(name, wrong, got, wanted, f"beyond the rounding margin{could_be}")
        comparison.tally.excused += 1
        wrong[row] = False
