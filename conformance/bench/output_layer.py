"""Steps from hidden states beside steps that compute the whole layer, and their JSON file.

`tools/bench_head.py` runs the measurements. The manual and the dashboard both show `tables`.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

import portable_sampling as ps

from ..harness.outcomes import Failure
from ..reports.environment import Environment
from ..reports.files import PathLike, read_document, write_document
from .clocks import clock_for
from .text import figure

FORMAT = "portable-sampling output layer speed"
VERSION = 1

#: The setting whose rows are so flat that they give up screening, and take the whole product after it.
WIDE = "top-p on flat rows, the worst case"
#: A larger batch is timed only in one usual setting and in the worst, and with fewer rounds.
MOST_ROWS_IN_FULL = 32

_TIMES = "\u00d7"
_HISTORY, _BIASES, _MANY_BIASES, _ALLOWED = 2048, 32, 300, 200
_CACHE_FLUSH_WORDS = 2**25  # A model's body empties the caches between two steps. Reading this much does too.
_RESAMPLES = 1000


@dataclass(frozen=True, kw_only=True)
class Comparison:
    model: str
    dtype: str
    setting: str
    batch: int
    #: The mean microseconds of a step with the whole layer, and of one from hidden states.
    whole: float
    screened: float
    #: A 95% interval for `whole / screened`, from resampling the rounds.
    low: float
    high: float
    rounds: int

    def __post_init__(self) -> None:
        if not all(0 < value < float("inf") for value in (self.whole, self.screened, self.low, self.high, self.batch)):
            raise ValueError("a comparison's times, interval and batch must be positive")

    @classmethod
    def of(
        cls, rounds: Sequence[tuple[float, float]], model: str, dtype: str, setting: str, batch: int
    ) -> "Comparison":
        """Each round gives the microseconds of a step on both routes, taken side by side."""

        def means(some: Sequence[tuple[float, float]]) -> list[float]:
            return [sum(times) / len(some) for times in zip(*some, strict=True)]

        draw = random.Random(0).choices
        gains = sorted(a / b for a, b in (means(draw(rounds, k=len(rounds))) for _ in range(_RESAMPLES)))
        figures = *means(rounds), gains[_RESAMPLES // 40], gains[-1 - _RESAMPLES // 40]
        whole, screened, low, high = (float(f"{value:.4g}") for value in figures)
        names = {"model": model, "dtype": dtype, "setting": setting}
        return cls(**names, batch=batch, whole=whole, screened=screened, low=low, high=high, rounds=len(rounds))


@dataclass(frozen=True, kw_only=True)
class LayerSpeed:
    #: "steps" times only the output layer and the sampler. "generation" times the whole model with them.
    scope: Literal["steps", "generation"]
    backend: str
    hardware: str
    created: str
    commit: str | None = None
    environment: Environment
    comparisons: tuple[Comparison, ...]


def read_layer_speed(path: PathLike) -> LayerSpeed:
    return read_document(path, LayerSpeed, FORMAT, VERSION)


def write_layer_speed(path: PathLike, result: LayerSpeed) -> None:
    write_document(path, result, FORMAT, VERSION, as_rows=True)


def settings(vocab_size: int) -> dict[str, ps.SamplingParams]:
    truncated = ps.SamplingParams(temperature=0.7, top_k=50, top_p=0.9)
    few, many = (
        {(7 * token + 1) % vocab_size: (token % 5 - 2) * 1.5 for token in range(count)}
        for count in (_BIASES, _MANY_BIASES)
    )
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3}
    allowed = torch.linspace(0, vocab_size - 1, _ALLOWED).long().unique().tolist()
    return {
        "greedy": ps.SamplingParams(temperature=0),
        "temperature": ps.SamplingParams(temperature=0.8),
        "min-p": ps.SamplingParams(min_p=0.05),
        "top-k and top-p": truncated,
        "top-k and top-p, penalties and bias": replace(truncated, logit_bias=few, **penalties),  # type: ignore[arg-type]
        f"the same with {_MANY_BIASES} biases": replace(truncated, logit_bias=many, **penalties),  # type: ignore[arg-type]
        "top-p alone": ps.SamplingParams(temperature=0.8, top_p=0.95),
        f"{_ALLOWED} allowed tokens": ps.SamplingParams(temperature=0.8, allowed_token_ids=allowed),
        WIDE: ps.SamplingParams(temperature=4.0, top_p=0.5),
    }


def sampler_with(ops: ps.Ops, vocab_size: int, params: ps.SamplingParams, batch: int) -> tuple[ps.Sampler, Tensor]:
    """A sampler whose requests have long prompts that are skewed to low ids, as text is, and their slots."""
    sampler, generator = ps.Sampler(ops, vocab_size, batch, 2 * _HISTORY), torch.Generator().manual_seed(0)
    prompts = torch.pow(vocab_size, torch.rand((batch, _HISTORY), generator=generator)).long() - 1
    slots = [sampler.add(prompt, replace(params, seed=row)) for row, prompt in enumerate(prompts.tolist())]
    return sampler, torch.tensor(slots, device=ops.device)


def compare_steps(
    ops: ps.Ops, model: str, weight: Tensor, states: Tensor, batches: Sequence[int], rounds: int
) -> Iterator[Comparison]:
    """Time every setting on a model's own hidden states, with the caches emptied before each call."""
    layer, filler = ps.OutputLayer(ops, weight), torch.ones(_CACHE_FLUSH_WORDS, device=ops.device)
    dtype = str(weight.dtype).removeprefix("torch.")
    for setting, params in settings(len(weight)).items():
        for batch in batches:
            if batch > MOST_ROWS_IN_FULL and setting not in ("top-k and top-p", WIDE):
                continue
            own_rounds = max(rounds * MOST_ROWS_IN_FULL // max(batch, MOST_ROWS_IN_FULL), 2)
            times = _time_steps(ops, layer, params, states.split(batch)[: len(states) // batch], own_rounds, filler.sum)
            yield Comparison.of(times, model, dtype, setting, batch)


def _time_steps(
    ops: ps.Ops,
    layer: ps.OutputLayer,
    params: ps.SamplingParams,
    states: Sequence[Tensor],
    rounds: int,
    empty_caches: Callable[[], object],
) -> list[tuple[float, float]]:
    hidden, weight = states[0].clone(), layer.weight
    (plain, slots), (screening, _) = (sampler_with(ops, len(weight), params, len(hidden)) for _ in range(2))
    if not torch.equal(screening.step(hidden, slots, head=layer).tokens, plain.step(layer(hidden), slots).tokens):
        raise Failure("the step from hidden states drew other tokens than the whole product gives")
    plain.step(linear(hidden, weight), slots)  # Whatever compiles does so here.
    calls = lambda: plain.step(linear(hidden, weight), slots), lambda: screening.step(hidden, slots, head=layer)
    with clock_for(ops.device) as clock:
        whole, screened = (clock.timer(call, repeatable=False).run for call in calls)

        def cold(timed: Callable[[], float], state: Tensor) -> float:
            empty_caches()
            hidden.copy_(state)
            return timed()

        return [(cold(whole, state), cold(screened, state)) for state, _ in zip(cycle(states), range(rounds))]


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]


def tables(result: LayerSpeed) -> list[Table]:
    """The figures as text."""

    def gain(each: Comparison) -> str:
        return f"{each.whole / each.screened:.2f}{_TIMES} ({each.low:.2f} to {each.high:.2f})"

    if result.scope == "generation":
        caption = "Tokens a second of the same decode loop, with the gain's 95% interval in brackets."
        header = ["Model", "Batch", "Whole layer", "From hidden states", "Gain", "Rounds"]
        rows = [
            [
                f"{each.model}, {each.dtype}",
                str(each.batch),
                *(figure(each.batch * 1e6 / took) for took in (each.whole, each.screened)),
                gain(each),
                str(each.rounds),
            ]
            for each in result.comparisons
        ]
        return [Table(caption, header, rows)]
    by_layer: dict[tuple[str, str], dict[str, dict[int, str]]] = {}
    for each in result.comparisons:
        digits = 2 if each.setting == WIDE else 1
        cell = f"{each.whole / each.screened:.{digits}f}{_TIMES}, {figure(each.screened / 1000)} ms"
        by_layer.setdefault((each.model, each.dtype), {}).setdefault(each.setting, {})[each.batch] = cell
    batches = sorted({each.batch for each in result.comparisons})
    return [
        Table(
            f"{model} in {dtype}: how many times quicker a step from hidden states is, and its mean time.",
            ["Setting", *(f"Batch {batch}" for batch in batches)],
            [[setting, *(cells.get(batch, "") for batch in batches)] for setting, cells in by_setting.items()],
        )
        for (model, dtype), by_setting in by_layer.items()
    ]
