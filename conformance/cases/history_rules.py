"""The rules on a window of the history: the penalty window, DRY and no-repeat n-gram."""

from functools import partial

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, LARGEST, pack_bits

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import vary
from ..harness.small_vocab import SmallVocab, arguments, hard
from ..harness.standard import cover
from ..inputs.batches import INF, NAN, Batch, Shape


def _windows(batch: Batch, name: str) -> Tensor:
    return batch.counts_by_slot(name, -1, -1, 0, 1, 2, 5, batch.shape.history // 2, batch.shape.history + 9)


def _penalty_window(batch: Batch) -> Arguments:
    penalties = {f"window_{name}": getattr(batch, name) for name in ("repetition", "frequency", "presence")}
    return penalties | {"penalty_last_n": _windows(batch, "last n")}


def _dry(batch: Batch) -> Arguments:
    is_breaker = torch.zeros((batch.num_slots, batch.shape.vocab), dtype=torch.bool)
    is_breaker[::2].scatter_(1, batch.ids("breakers", len(is_breaker[::2]), 2), True)
    return {
        "dry_multiplier": batch.by_slot("multiplier", (0.8, 0.8, 0.003, 5.0, 0.0), NAN, -1.0, INF),
        "dry_base": batch.by_slot("base", (1.75, 1.0, 1.003, 2.0, 30.0), NAN, 0.5, INF, 1e38),
        "dry_allowed_length": batch.counts_by_slot("allowed", 0, 1, 1, 2, 3),
        "dry_last_n": _windows(batch, "last n"),
        "dry_breakers": pack_bits(is_breaker),
    }


def _no_repeat_ngram(batch: Batch) -> Arguments:
    return {"ngram_size": batch.counts_by_slot("size", 0, 1, 2, 2, 3, 4, 19), "ngram_window": _windows(batch, "window")}


vary("penalty_last_n", "dry_last_n", "ngram_window", large=(300, 40_000, 70_000))
vary("dry_multiplier", slight=(5e-5, 0.005), strong=(50.3,))
vary("dry_base", slight=(1.00005, 1.005))
vary("reach", short=6, long=70_000)
vary("longest", short=2)

#: By stage: its op's own tables.
TABLES = {"penalty_window": _penalty_window, "dry": _dry, "no_repeat_ngram": _no_repeat_ngram}


def _looping(stage: str, sizes: dict[str, int], context: CaseContext) -> None:
    """Histories that repeat with short periods and a few slips, as a model's that is stuck. Repeats overlap."""
    batch = Batch(Shape(vocab=301, rows=context.scaled(60, 6), history=700), f"{stage} looping")
    periods = batch.random("periods").deal([1, 2, 3, 7, 40], batch.num_slots)
    loops = batch.history.gather(1, torch.arange(700) % periods[:, None])
    history = torch.where(batch.random("slips").chance(0.004, *loops.shape), batch.history, loops)
    own = TABLES[stage](batch) | {name: size for name, size in sizes.items() if name in OPS[context.op].kinds}
    context.check(context.op, **batch.arguments(context.op, history=history, **own))


for _stage, _tables in TABLES.items():
    cover(f"apply_{_stage}", _tables)
    case(f"apply_{_stage}", "differential", "looping", quick=True)(partial(_looping, _stage, {}))
    for _name, _sizes in {"short": {"reach": 6, "longest": 2}, "long": {"reach": 300, "longest": 37}}.items():
        case(f"apply_{_stage}", "differential", f"looping-with-{_name}-caps")(partial(_looping, _stage, _sizes))


def _long_repeat(context: CaseContext) -> None:
    """A text said twice. Limits just below its length, just above, and so far above that they wrap to 2."""
    vocab, length = context.vocab(700), 600
    text = context.random.permutation(vocab)[: length + 1].int()
    limits = torch.tensor([length - 2, length + 2, 2**16 + 2], dtype=torch.int32)
    values = {"logits": torch.zeros(3, vocab).index_fill(1, text[-1:].long(), 9), "temperature": [0.0] * 3}
    values |= {"history": torch.cat([text, text[:-1]]).repeat(3, 1), "lengths": [2 * length + 1] * 3}
    values |= {"prompt_lengths": [0] * 3, "longest": 2**16 + 2}
    dry: Arguments = {"dry_allowed_length": limits, "dry_breakers": pack_bits(torch.zeros(3, vocab, dtype=torch.bool))}
    dry |= _each(3, dry_multiplier=3.0, dry_base=2.0, dry_last_n=-1)
    ngram: Arguments = {"ngram_size": limits, "ngram_window": [-1] * 3}
    for rule in {"apply_dry": [dry], "apply_no_repeat_ngram": [ngram], "sample": [dry, ngram]}[context.op]:
        context.check(context.op, **arguments(context, context.op, values | rule))


for _op in ("apply_dry", "apply_no_repeat_ngram", "sample"):
    case(_op, "hard", "long-repeat")(_long_repeat)


def _far_back(context: CaseContext) -> None:
    """The text ends as it began, 140,000 tokens before. Windows just reach that, or just do not; one has a breaker."""
    vocab, length = 64, context.scaled(140_000, 400)
    history = torch.ones(3, length, dtype=torch.int32)
    history[:, [0, 1, -1]] = torch.tensor([63, 40, 63], dtype=torch.int32)
    windows, is_breaker = [length, length - 2, length], torch.zeros(3, vocab, dtype=torch.bool)
    is_breaker[2, 63] = True
    values = {"logits": torch.zeros(3, vocab).index_fill(1, torch.tensor([40]), 0.1), "temperature": [0.0] * 3}
    values |= {"history": history, "lengths": [length] * 3, "prompt_lengths": [0] * 3, "reach": length}
    dry = _each(3, dry_multiplier=3.0, dry_base=2.0, dry_allowed_length=1) | {"dry_breakers": pack_bits(is_breaker)}
    rules: dict[str, Arguments] = {
        "apply_dry": dry | {"dry_last_n": windows},
        "apply_no_repeat_ngram": {"ngram_size": [2] * 3, "ngram_window": windows},
        "apply_penalty_window": _each(3, window_repetition=1.0, window_frequency=0.0, window_presence=1.0),
    }
    rules["apply_penalty_window"]["penalty_last_n"] = windows
    for op, rule in rules.items():
        if context.op in (op, "sample"):
            context.check(context.op, **arguments(context, context.op, values | rule))


for _op in ("apply_dry", "apply_no_repeat_ngram", "apply_penalty_window", "sample"):
    case(_op, "hard", "far-back")(_far_back)


@case("apply_dry", "hard", "large-exponent")
def _(context: CaseContext) -> None:
    values = {"logits": torch.zeros(1, 16), "history": [[3] * 400], "lengths": [400], "dry_breakers": [[0]]}
    values |= _each(1, dry_multiplier=1.0, dry_base=1.01, dry_allowed_length=2, dry_last_n=-1)
    context.check(context.op, **arguments(context, context.op, values))


def _each(rows: int, **settings: float) -> Arguments:
    return {name: [value] * rows for name, value in settings.items()}


_PENALTIES = {"window_repetition": 2.0, "window_frequency": 0.25, "window_presence": 0.5}


@hard("the-window-cuts-into-the-prompt", 4, "apply_penalty_window", quick=True)
def _(small: SmallVocab) -> None:
    tables = small.tables([[0, 1]] * 4, [[2, 2, 3]] * 4) | _each(4, **_PENALTIES)
    got = small.run(logits=small.rows([[2] * 4] * 4), penalty_last_n=[4, 2, 0, -1], **tables)
    small.expect(got, [[2, 1, 0, 0.25], [2, 2, 0.25, 0.25], [2, 2, 2, 2], [1, 1, 0, 0.25]])


@hard("drafts-push-tokens-out", 4, "apply_penalty_window")
def _(small: SmallVocab) -> None:
    rows = {"slots": [0] * 3, "drafts": small.at([[2, 3]]), "row_starts": [0, 3]}
    tables = small.tables([[0]], [[1]]) | _each(1, **_PENALTIES)
    got = small.run(logits=small.rows([[2] * 4] * 3), penalty_last_n=[2], **rows, **tables)
    small.expect(got, [[1, 0.25, 2, 2], [2, 0.25, 0.25, 2], [2, 2, 0.25, 0.25]])


@hard("lengths-breakers-and-windows", 4, "apply_dry", quick=True)
def _(small: SmallVocab) -> None:
    """Token 3 would extend a repeat of three tokens, which begins in the prompt."""
    tables = small.tables([[0, 1]] * 6, [[2, 3, 0, 1, 2]] * 6) | _each(6, dry_multiplier=0.5, dry_base=2.0)
    tables |= {"dry_allowed_length": [2, 3, 4, 2, 2, 2], "dry_last_n": [-1, -1, -1, -1, -1, 6]}
    got = small.run(logits=small.rows([[0] * 4] * 6), dry_breakers=small.bits([[], [], [], [0], [3], []]), **tables)
    small.expect(got, [[0, 0, 0, -penalty] for penalty in (1, 0.5, 0, 0.5, 0, 0.5)])


@hard("an-overflow-is-no-ban", 2, "apply_dry")
def _(small: SmallVocab) -> None:
    """A grammar may allow nothing else. A token that was banned stays so."""
    tables = small.tables([[0] * 8] * 2, [[]] * 2) | _each(2, dry_multiplier=1.0, dry_base=1e30, dry_allowed_length=1)
    logits = small.rows([[-1e38, BANNED], [BANNED, 1]])
    got = small.run(logits=logits, dry_last_n=[-1] * 2, dry_breakers=small.bits([[]] * 2), **tables)
    small.expect(got, [[-LARGEST, BANNED], [BANNED, 1]])


@hard("sizes-and-windows", 4, "apply_no_repeat_ngram", quick=True)
def _(small: SmallVocab) -> None:
    tables = small.tables([[0, 1, 2]] * 5, [[0, 1, 3, 0, 1]] * 5)
    got = small.run(
        logits=small.rows([[0] * 4] * 5), ngram_size=[3, 3, 3, 1, 9], ngram_window=[-1, 5, 4, 2, -1], **tables
    )
    small.expect_kept(got, [[0, 1], [0, 1, 2], [0, 1, 2, 3], [2, 3], [0, 1, 2, 3]])


@hard("a-placeholder-matches-but-is-not-banned", 3, "apply_no_repeat_ngram")
def _(small: SmallVocab) -> None:
    tables = small.tables([[-200, 1, -200, -200, 2, -7, 0, -200]], [[]])
    small.expect_kept(small.run(logits=small.rows([[0] * 3]), ngram_size=[2], ngram_window=[-1], **tables), [[0]])
