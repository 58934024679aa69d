"""`sample` with the built-in rules: none is skipped, and each runs in its place."""

import dataclasses

import torch

from portable_sampling.ops.rows import GREEDY_BELOW

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.small_vocab import SmallVocab, hard
from ..inputs.batches import Batch, Shape
from ..inputs.exact import logs
from .history_rules import TABLES


def _batch(context: CaseContext) -> Batch:
    return Batch(Shape(vocab=context.vocab(901), rows=context.scaled(60, 4), dtype=torch.bfloat16), "stages")


def _check_with(context: CaseContext, batch: Batch, stages: dict[str, dict[str, torch.Tensor]]) -> None:
    context.check("sample", **batch.arguments("sample", state=dataclasses.replace(batch.state, stages=stages)))


@case("sample", "differential", "rules-on-the-history", quick=True)
def _(context: CaseContext) -> None:
    batch = _batch(context)
    _check_with(context, batch, {stage: tables(batch) for stage, tables in TABLES.items()})


@case("sample", "differential", "temperature-last")
def _(context: CaseContext) -> None:
    batch = _batch(context)
    _check_with(context, batch, {"temperature_last": {"cut_temperature": (batch.temperature >= GREEDY_BELOW).float()}})


_DRAWS = 12


def _of_one_request(small: SmallVocab, logits: list[float], **settings: object) -> dict[str, object]:
    """The same row at several positions."""
    rows = {"logits": small.rows([logits] * _DRAWS), "slots": [0] * _DRAWS, "positions": list(range(_DRAWS))}
    return {"seeds": [5], **rows, **settings}


@hard("the-cuts-come-before-a-last-temperature", 4, "sample")
def _(small: SmallVocab) -> None:
    """At the request's own temperature the row is nearly flat, and top-p would keep three tokens."""
    stages = {"temperature_last": {"cut_temperature": torch.ones(1)}}
    given = _of_one_request(small, logs([0.7, 0.1, 0.1, 0.1]), temperature=[50.0], top_p=[0.6], stages=stages)
    small.expect_kept(small.run(**given), [[0]] * _DRAWS)


@hard("top-n-sigma-sees-what-top-k-will-cut", 4, "sample")
def _(small: SmallVocab) -> None:
    """After top-k the deviation would be so small that only the best token stayed."""
    stages = {"top_n_sigma": {"top_n_sigma": torch.ones(1)}}
    got = small.run(**_of_one_request(small, [0.1, 0, -9, -9], top_k=[2], stages=stages))
    if not small.context.settings.own_stream:
        small.context.expect("tokens that were drawn", got.result.tokens.unique(), small.at([0, 1]))


@hard("typical-p-sees-what-top-k-left", 8, "sample")
def _(small: SmallVocab) -> None:
    """In the whole row the second token is the most typical. Of the best two it is the first."""
    stages = {"typical_p": {"typical_p": torch.tensor([0.1])}}
    given = _of_one_request(small, logs([0.4, 0.15, *[0.075] * 6]), top_k=[2], stages=stages)
    small.expect_kept(small.run(**given), [[0]] * _DRAWS)


@hard("greedy-ties-after-typical-p", 7, "sample")
def _(small: SmallVocab) -> None:
    """Typical-p cuts the best token. Of the six that tie below it, the first wins."""
    stages = {
        "typical_p": {"typical_p": torch.tensor([0.3])},
        "temperature_last": {"cut_temperature": torch.ones(1)},
    }
    logits = small.rows([[1.5] * 6 + [3]])
    logits[0, small.at(6) - 1] = 1.5  # When the tokens are spread, this one shares the best token's tile.
    small.expect(small.run(logits=logits, temperature=[0.0], stages=stages), tokens=[0])
