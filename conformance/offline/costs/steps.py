"""The sampler steps whose work is counted on every backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import portable_sampling as ps

from ...bench.results import STEP, Case, Source
from ...bench.workload import Workload
from .results import VOCAB


@dataclass(frozen=True)
class Step:
    name: str
    #: The name of a setting of the benchmark, and the changes to its sampling parameters.
    setting: str
    changes: Mapping[str, Any] = field(default_factory=dict)

    def case(self, source: Source) -> Case:
        return Case(op=STEP, setting=self.setting, source=source, vocab=VOCAB, dtype="bfloat16", batch=1)

    def call(self, ops: ps.Ops, workload: Workload, vocab: int = VOCAB) -> Callable[[], object]:
        """Returns a function that makes the step for one request, on the first `vocab` of the workload's logits."""
        params = replace(workload.params[0], seed=0, **self.changes)
        sampler = ps.Sampler(ops, vocab, 1, workload.max_length, max_logprobs=params.logprobs)
        sampler.add((workload.history[0, : workload.held[0]] % vocab).tolist(), params)
        mask = workload.mask if "mask" in workload.uses else None
        return partial(sampler.step, workload.logits[:, :vocab], workload.slots, mask=mask)


TEMPERATURE = Step("temperature", "temperature")
TOP_K_TOP_P = Step("top-k and top-p", "top-k-top-p")
TOP_P = Step("top-p alone", "top-p")
PENALTIES = Step("with a mask and penalties", "mask-penalties")
BIASES = Step("with 300 biases", "biases")
LOGPROBS = Step("with 20 log-probabilities", "top-k-top-p", {"logprobs": 20})
LARGE_K = Step("top-k 4,000", "top-k-top-p", {"top_k": 4000, "temperature": 1.0})
