"""The sampler steps whose work is counted on every backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

import portable_sampling as ps

from ...bench.results import STEP, Case, Source
from ...bench.workload import Workload
from .results import VOCAB

#: Of a larger batch, only this many requests are counted.
COUNTED_REQUESTS = 4


@dataclass(frozen=True)
class Step:
    name: str
    #: The name of a setting of the benchmark, and the changes to its sampling parameters.
    setting: str
    changes: Mapping[str, Any] = field(default_factory=dict, compare=False)

    source: Source = "model"
    batch: int = 1
    drafts: int = 0

    def on(self, source: Source) -> "Step":
        """The same step on other logits."""
        return replace(self, name=f"{self.name}, {source} logits", source=source)

    def at_batch(self, batch: int) -> "Step":
        return replace(self, name=f"{self.name}, batch {batch}", batch=batch)

    def case(self, source: Source | None = None) -> Case:
        sizes = {"vocab": VOCAB, "batch": self.batch, "drafts": self.drafts}
        return Case(op=STEP, setting=self.setting, source=source or self.source, dtype="bfloat16", **sizes)

    def call(self, ops: ps.Ops, workload: Workload, vocab: int = VOCAB) -> Callable[[], object]:
        """Returns a function that makes the step, on the first `vocab` of the workload's logits."""
        params = replace(workload.params[0], **self.changes)
        options = {"max_logprobs": params.logprobs, "max_drafts": self.drafts, **workload.setting.outputs}
        sampler = ps.Sampler(ops, vocab, self.batch, workload.max_length, **options)
        for slot in range(min(self.batch, COUNTED_REQUESTS)):
            workload.add_request(sampler, slot, replace(params, seed=slot), vocab)
        names = ("mask", "drafts", "row_starts", "draft_logits")
        optional = {name: getattr(workload, name) for name in names if name in workload.uses}
        slots = workload.slots.masked_fill(workload.slots >= COUNTED_REQUESTS, -1)
        return partial(sampler.step, workload.logits[:, :vocab], slots, **optional)


class TrainingStep(Step):
    """The forward and the backward pass of `replay_logprobs`, in place of a sampler's step."""

    def call(self, ops: ps.Ops, workload: Workload, vocab: int = VOCAB) -> Callable[[], object]:
        temperature, mask = workload.row_temperature, workload.mask if "mask" in workload.uses else None
        tokens, gradients = workload.tokens, (workload.logprob_gradient, workload.entropy_gradient)

        def both_passes() -> object:
            logits = workload.logits[:, :vocab].detach().requires_grad_()
            results = ps.replay_logprobs(logits, tokens, temperature=temperature, mask=mask, ops=ops)
            return torch.autograd.grad(results, logits, gradients)

        return both_passes


TEMPERATURE = Step("temperature", "temperature")
TOP_K_TOP_P = Step("top-k and top-p", "top-k-top-p")
TOP_P = Step("top-p alone", "top-p")
PENALTIES = Step("with a mask and penalties", "mask-penalties")
BIASES = Step("with 300 biases", "biases")
LOGPROBS = Step("with 20 log-probabilities", "top-k-top-p", {"logprobs": 20})
LARGE_K = Step("top-k 4,000", "top-k-top-p", {"top_k": 4000, "temperature": 1.0})
RULES = tuple(
    Step(name, setting)
    for name, setting in (
        ("with a penalty window", "penalty-window"),
        ("with DRY", "dry"),
        ("with an n-gram ban", "no-repeat-ngram"),
        ("top-n-sigma", "top-n-sigma"),
        ("XTC", "xtc"),
    )
)
TYPICAL_P = Step("typical-p", "typical-p")
TOP_K_2000 = Step("top-k 2,000", "top-k-2000")
TEMPERATURE_LAST = Step("top-p with the temperature last", "top-p-temperature-last")
SIDE_OUTPUTS = (
    Step("with tempered log-probabilities", "tempered-logprobs"),
    Step("with processed log-probabilities", "processed-logprobs"),
    Step("with the sampling mask", "sampling-mask"),
    Step("top-p with processed log-probabilities", "top-p-processed-logprobs"),
    Step("top-p with the sampling mask", "top-p-sampling-mask"),
)
MIN_P = Step("min-p", "min-p")
#: Steps with a watermark, and the same steps without it.
MARKED = {
    Step("top-k and top-p, with a watermark", "top-k-top-p-marked-as-vllm"): TOP_K_TOP_P,
    Step("min-p, with a watermark", "min-p-marked-as-vllm"): MIN_P,
}
#: Steps with a soft cap, and the same steps without it.
CAPPED = {
    Step("with a soft cap", "soft-cap"): TOP_K_TOP_P,
    Step("with a soft cap and 20 log-probabilities", "soft-cap", {"logprobs": 20}): LOGPROBS,
}
DRAFT_MODEL = Step("with 3 drafts and their logits", "draft-model", drafts=3)
TRAINING = (
    TrainingStep("replay_logprobs, both passes", "temperature"),
    TrainingStep("replay_logprobs with a mask, both passes", "mask-penalties"),
)
