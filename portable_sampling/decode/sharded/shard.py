"""`VocabShard`: the ops that read whole rows, for a rank that holds part of each."""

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
from . import pipeline
from .link import Link
from .scores import score
from .window import Window, check_cover

_SLICE = t.Layout("N width", *t.LOGIT_DTYPES)


class VocabShard:
    """One rank's slice of the vocabulary. A `Sampler` takes it in place of `ops`.

    Every rank of the group makes one, and then makes the same calls in the same order. `logits` are this rank's
    columns. Every other argument, and every result, is the same on all ranks and speaks of the whole vocabulary.

    Args:
        start, width: column j of the logits is token `start + j`. Columns from `vocab_size` on are padding and are
            never read. The ranks' slices must hold every token once, in any order; a width may be 0.
        group: the ranks. By default all of them.
        host_group: the same ranks as a group for CPU tensors, if `group` is not one.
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
            self._link.agree(call="VocabShard", vocab_size=vocab_size, device=ops.device.type)
        #: The ops that do this rank's own work.
        self.ops = ops
        self._window = window = Window(vocab_size, start, self._width)
        slices = self._link.gather_on_host((window.start, window.stop))
        check_cover(((first, stop) for first, stop in slices), vocab_size)

    def __repr__(self) -> str:
        window = self._window
        return f"<VocabShard {window.start}:{window.stop} of {window.vocab_size} on {self.ops.device}>"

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
    ) -> SampleResult:
        """What `ops.sample` gives for the whole rows."""
        call = SampleCall(logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents, forced)
        with self._link.guard():
            return SampleResult(self._draw(call).tokens)

    def topk_logprobs(self, logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """What `ops.topk_logprobs` gives for the whole rows."""
        with self._link.guard():
            given = self._checked("topk_logprobs", logits=logits, tokens=tokens, k=k)
            self._link.agree(call="topk_logprobs", rows=len(logits), k=given["k"])
            return score(self.ops, self._link, self._window, **given)[:3]

    def token_logprobs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """What `ops.token_logprobs` gives for the whole rows."""
        with self._link.guard():
            given = self._checked("token_logprobs", logits=logits, token_ids=token_ids)
            self._link.agree(call="token_logprobs", token_ids=list(token_ids.shape))
            return score(self.ops, self._link, self._window, given["logits"], named_ids=token_ids).named

    def _draw(self, call: SampleCall, keep_uncut: bool = False) -> pipeline.Drawn:
        checked = SampleCall(**self._checked("sample", **call.by_name()))
        return pipeline.sample(self.ops, self._link, self._window, checked, keep_uncut)

    def _checked(self, name: str, logits: Tensor, **given: Any) -> dict[str, Any]:
        """The op's own checks, as if the logits were whole."""
        checks.check_tensor("logits", logits, _SLICE, {"width": (self._width, "the VocabShard")}, self.ops.device)
        # Rows that overlap give the shape without the memory.
        given["logits"] = logits.new_empty(self._window.vocab_size).expand(len(logits), -1)
        OPS[name].check(given, self.ops.device)
        return given | {"logits": logits.detach()}
