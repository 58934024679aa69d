"""`VocabShard`: the ops that read whole rows, for a rank that holds part of each."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ... import values
from ...ops import OPS, checks
from ...ops import tensors as t
from ...ops.state import SlotState
from ...registry.api import Ops
from ...stages.call import SampleCall
from ...stages.pipeline import SampleResult
from .exchange import Exchange, check_cover
from .link import Link

_SLICE = t.Layout("N width", *t.LOGIT_DTYPES)


class VocabShard:
    """One rank's slice of the vocabulary. A `Sampler` takes it in place of `ops`.

    Every rank of the group makes one, and then makes the same calls in the same order. `logits` are this rank's
    columns. Every other argument, and every result, is the same on all ranks and refers to the whole vocabulary.

    Args:
        ops: the result of `select`.
        vocab_size: the size of the whole vocabulary. Columns for later ids are padding, and are never read.
        start, width: column j of the logits is token `start + j`. The ranks' slices must hold every token once, in any
            order. A width may be 0.
        group: the process group that carries device tensors. The default is the group of all ranks.
        host_group: a gloo group of the same ranks. It is required if `group` cannot carry CPU tensors.
    """

    def __init__(
        self,
        ops: Ops,
        vocab_size: int,
        start: int,
        width: int,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
        host_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        self._link = Link(group, host_group)
        with self._link.guard():
            if not isinstance(ops, Ops):
                raise TypeError(f"ops must be what portable_sampling.select returns, not {type(ops).__name__}")
            vocab_size = values.integer("vocab_size", vocab_size, 1, t.MAX_VOCAB)
            start = values.integer("start", start, 0, t.MAX_STRIDE)
            self._width = values.integer("width", width, 0, t.MAX_STRIDE)
            self._link.agree({"call": "VocabShard", "vocab_size": vocab_size, "device": ops.device.type})
        #: The ops that do this rank's own work.
        self.ops = ops
        self._vocab_size = vocab_size
        bounds = self._link.gather_on_host((min(start, vocab_size), min(start + self._width, vocab_size)))
        self._slices = [range(first, stop) for first, stop in bounds]
        check_cover(self._slices, vocab_size)

    def __repr__(self) -> str:
        own = self._slices[self._link.rank]
        return f"<VocabShard {own.start}:{own.stop} of {self._vocab_size} on {self.ops.device}>"

    def sample(
        self,
        logits: Tensor,
        slots: Tensor,
        positions: Tensor,
        state: SlotState,
        mask: Tensor | None = None,
        mask_rows: Tensor | None = None,
        drafts: Tensor | None = None,
        row_starts: Tensor | None = None,
        parents: Tensor | None = None,
        forced: Tensor | None = None,
        marks: Tensor | None = None,
    ) -> SampleResult:
        """Return what `ops.sample` gives for the whole rows."""
        call = SampleCall(logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents, forced, marks)
        with self._link.guard():
            call = SampleCall(**self._agreed("sample", call.by_name()))
            exchange = Exchange(self._link, self._slices, len(logits), call.drafts)
            window = exchange.call_for_window(call, exchange.whole_rows(call.logits))
            return SampleResult(**exchange.gather({"tokens": self.ops.sample(**window.by_name()).tokens}))

    def topk_logprobs(self, logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `ops.topk_logprobs` gives for the whole rows."""
        with self._link.guard():
            given = self._agreed("topk_logprobs", {"logits": logits, "tokens": tokens, "k": k})
            exchange = Exchange(self._link, self._slices, len(logits))
            own = self.ops.topk_logprobs(exchange.whole_rows(given["logits"]), tokens[exchange.rows], k)
            ids, logprobs, ranks = exchange.gather(dict(zip(("ids", "logprobs", "ranks"), own, strict=True))).values()
            return ids, logprobs, ranks

    def token_logprobs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Return what `ops.token_logprobs` gives for the whole rows."""
        with self._link.guard():
            given = self._agreed("token_logprobs", {"logits": logits, "token_ids": token_ids})
            exchange = Exchange(self._link, self._slices, len(logits))
            own = self.ops.token_logprobs(exchange.whole_rows(given["logits"]), token_ids[exchange.rows])
            return exchange.gather({"logprobs": own})["logprobs"]

    def _agreed(self, name: str, given: dict[str, Any]) -> dict[str, Any]:
        """Run the op's own checks as if the logits were whole, and check that every rank is making this call."""
        logits = given["logits"]
        checks.check_tensor("logits", logits, _SLICE, {"width": (self._width, "the VocabShard")}, self.ops.device)
        # Rows that overlap give the shape without the memory.
        given["logits"] = logits.new_empty(self._vocab_size).expand(len(logits), -1)
        OPS[name].check(given, self.ops.device)
        facts = {"call": name, "rows": len(logits), "dtype": logits.dtype, **shapes_of(given)}
        if "k" in given:
            facts["k"] = given["k"]
        if "state" in given:
            facts |= {"stages": sorted(given["state"].stages or ()), **shapes_of(given["state"].tensors())}
        self._link.agree(facts)
        return given | {"logits": logits.detach()}


def shapes_of(given: Mapping[str, Any]) -> dict[str, list[int]]:
    """The shapes on which the ranks must agree. Those that the number of rows decides are left out."""
    left_out = "logits", "slots", "positions", "tokens", "routing", "pooled"
    return {name: list(x.shape) for name, x in given.items() if isinstance(x, Tensor) and name not in left_out}
