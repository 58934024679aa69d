"""A way through a case: ours, a peer's, or a bare read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from portable_sampling import Ops, Sampler
from portable_sampling.ops import OPS

from .results import STEP
from .workload import Workload


@dataclass(frozen=True)
class Route:
    name: str
    #: Returns what the op does. A peer's draw returns plain tokens, or runs with their counts.
    call: Callable[[], Any]
    #: The workload's tensors that a call changes. They are put back before the next one, off the clock.
    writes: tuple[str, ...] = ()
    #: Whether a call changes something else that the next one depends on.
    stateful: bool = False

    @property
    def repeatable(self) -> bool:
        """Whether a second call does the same work as the first."""
        return not (self.writes or self.stateful)


def our_route(ops: Ops, workload: Workload) -> Route:
    op = workload.case.op
    if op != STEP:
        arguments = workload.arguments(op)
        return Route("", partial(getattr(ops, op), **arguments), tuple(n for n in OPS[op].writes if n in arguments))
    sizes, stages = (workload.vocab_size, workload.batch, workload.max_length), workload.setting.stages
    options = {"max_drafts": workload.case.drafts, **workload.setting.outputs}
    sampler = Sampler(ops, *sizes, stages=[stage.name for stage in stages], **options)
    for request, (params, seed) in enumerate(zip(workload.params, workload.seeds.tolist(), strict=True)):
        workload.add_request(sampler, request, replace(params, seed=seed))
    names = ("mask", "drafts", "row_starts", "parents", "draft_logits")
    optional = {name: getattr(workload, name) for name in names if name in workload.uses}
    return Route("", partial(sampler.step, workload.logits, workload.slots, **optional), stateful=True)


def bare_reads(workload: Workload) -> list[Route]:
    """The floor is the faster of these. Pairs of 16-bit logits are read as one word, to convert nothing."""
    flat = workload.logits.flatten()
    words = flat[: len(flat) // 2 * 2].view(torch.float32)
    if workload.device.type == "cpu":  # There torch's maximum costs several reads.
        return [Route("sum", words.sum), Route("max", words.view(torch.int32).numpy().max)]
    return [Route("sum", words.sum), Route("max", partial(workload.logits.amax, dim=1))]
