"""transformers' logits processors and `torch.multinomial`, in the order that `generate` calls them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process

from portable_sampling import SamplingParams

from ..routes import Route
from ..workload import LENGTH, Workload
from . import Peer, plain


def _warpers(p: SamplingParams) -> list[Any]:
    return [
        *([logits_process.TemperatureLogitsWarper(p.temperature)] if p.temperature not in (0, 1) else []),
        *([logits_process.TopKLogitsWarper(p.top_k)] if p.top_k else []),
        *([logits_process.TopPLogitsWarper(p.top_p)] if p.top_p < 1 else []),
        *([logits_process.MinPLogitsWarper(p.min_p)] if p.min_p else []),
        *([logits_process.TypicalLogitsWarper(p.typical_p)] if p.typical_p < 1 else []),
    ]


def _through(processors: list[Any], ids: Tensor | None, logits: Tensor) -> Tensor:
    for processor in processors:
        logits = processor(ids, logits)
    return logits


def _draw(p: SamplingParams) -> Callable[[Tensor], Tensor]:
    if p.temperature == 0:
        return lambda logits: logits.argmax(dim=1)
    warpers = _warpers(p)
    return lambda logits: torch.multinomial(_through(warpers, None, logits.float()).softmax(dim=1), 1).flatten()


def _written_back(processors: list[Any], ids: Tensor | None, w: Workload) -> Route:
    def process() -> None:
        w.logits.copy_(_through(processors, ids, w.logits))

    return Route("processors", process, ("logits",))


class Processors(Peer):
    """It has no grammar mask and no frequency or presence penalty, so those are plain torch's."""

    name = "transformers"
    rules = ("no-repeat-ngram", "typical-p")

    def sample(self, w: Workload) -> Iterator[Route]:
        if size := w.params[0].no_repeat_ngram_size:
            ban, draw = logits_process.NoRepeatNGramLogitsProcessor(size), _draw(w.params[0])
            ids = w.history[:, :LENGTH].long()
            yield Route("processors, multinomial", lambda: draw(ban(ids, w.logits)))
        elif not w.case.drafts:
            yield Route("processors, multinomial", plain.by_group(w, [_draw(params) for params in w.setting.params]))

    gumbel_sample = sample

    def step(self, w: Workload) -> Iterator[Route]:
        return (plain.stepping(w, route) for route in self.sample(w))

    def apply_top_k_top_p(self, w: Workload) -> Iterator[Route]:
        yield _written_back(_warpers(w.params[0]), None, w)

    apply_min_p = apply_top_k_top_p

    def apply_no_repeat_ngram(self, w: Workload) -> Iterator[Route]:
        banning = logits_process.NoRepeatNGramLogitsProcessor(w.params[0].no_repeat_ngram_size)
        yield _written_back([banning], w.history[:, :LENGTH].long(), w)

    def apply_bad_words(self, w: Workload) -> Iterator[Route]:
        banning = logits_process.NoBadWordsLogitsProcessor([list(word) for word in w.params[0].bad_words])
        yield _written_back([banning], w.history[:, :LENGTH].long(), w)


PEER = Processors
