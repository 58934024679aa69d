"""Running the stages that come before the cuts, on one rank's window of the vocabulary."""

import torch
from torch import Tensor

from ...ops.rows import BANNED, LARGEST, in_vocabulary
from ...registry.api import Ops
from ...stages.bans import ForcedTokens, Mask, MinTokens
from ...stages.base import Stages
from ...stages.bias import LogitBias
from ...stages.call import SampleCall
from ...stages.penalties import Penalties
from ...stages.pipeline import apply_stages
from .window import Window


class Edited:
    """A float32 copy of the window's `logits`, after the given stages.

    The minimum length lifts its ban on stop tokens when a row has no other token. But this rank sees only its own
    slice, so it may lift the ban wrongly. `has_other_token` records, for each row, whether this rank has a token that
    the ban allows. The caller keeps a lifted ban only if no rank has one.
    """

    def __init__(self, ops: Ops, window: Window, call: SampleCall, stages: Stages) -> None:
        self._ops, self._window, self._call = ops, window, call
        # A stage that is not in IN_WINDOW indexes the logits by token id, so the buffer must span the whole vocabulary.
        # What it writes outside the window is never read.
        needs_ids = any(type(stage) not in IN_WINDOW for stage in stages)
        width = window.vocab_size if needs_ids else window.high - window.low
        buffer = call.logits.new_empty((len(call.slots), width), dtype=torch.float32)
        self.logits = buffer[:, window.low : window.high] if needs_ids else buffer
        own = self.logits[:, window.own].copy_(window.unpadded(call.logits))
        own.nan_to_num_(nan=BANNED, posinf=LARGEST, neginf=BANNED)
        window.ban_margins(self.logits)
        self.has_other_token = torch.ones_like(call.slots, dtype=torch.bool)
        for stage in stages:
            if type(stage) in IN_WINDOW:
                IN_WINDOW[type(stage)](self)
            else:
                apply_stages(vars(ops), (stage,), call.but(logits=buffer))

    def _mask(self) -> None:
        assert self._call.mask is not None
        self._ops.bitmask(self.logits, self._call.mask[:, self._window.words], self._call.mask_rows)

    def _bias(self) -> None:
        s, low = self._call.state, self._window.low
        bias_ids, allowed_ids = (None if ids is None else ids - low for ids in (s.bias_ids, s.allowed_ids))
        tables = bias_ids, s.bias_values, s.num_bias, allowed_ids, s.num_allowed
        self._ops.apply_logit_bias(self.logits, self._call.slots, *tables)

    def _min_tokens(self) -> None:
        """Apply the minimum length, and record which rows have a token here that its ban allows."""
        call, s, logits, width = self._call, self._call.state, self.logits, self.logits.shape[1]
        assert s.min_lengths is not None and s.stop_ids is not None and s.num_stop_ids is not None
        stop_ids = s.stop_ids - self._window.low
        self._ops.apply_min_tokens(logits, call.slots, call.positions, s.min_lengths, stop_ids, s.num_stop_ids)
        ids, count = call.of_rows(stop_ids).long(), call.of_rows(s.num_stop_ids)[:, None]
        listed = (torch.arange(ids.shape[1], device=logits.device) < count) & in_vocabulary(ids, width)
        survives = (listed & (logits.gather(1, ids.clamp(0, width - 1)) > BANNED)).any(1)
        self.has_other_token = (logits.amax(1) > BANNED) & ~(survives & (call.positions < call.of_rows(s.min_lengths)))

    def _penalties(self) -> None:
        call, window, tables = self._call, self._window, self._call.state.tensors()
        settings: dict[str, Tensor] = {name: tables[name] for name in ("repetition", "frequency", "presence")}
        self._ops.apply_penalties(
            self.logits,
            call.slots,
            **settings,
            seen=tables["seen"][:, window.words],
            counts=tables["counts"][:, window.low : window.high],
            drafts=None if call.drafts is None else window.columns(call.drafts),
            row_starts=call.row_starts,
            parents=call.parents,
        )

    def _forced(self) -> None:
        forced, window = self._call.forced, self._window
        assert forced is not None
        self._ops.apply_forced_tokens(self.logits, window.columns(forced))
        window.ban_margins(self.logits)
        self.has_other_token = self.has_other_token | in_vocabulary(forced, window.vocab_size)


#: These stages treat the window as a small vocabulary, with ids counted from the window's start.
IN_WINDOW = {
    Mask: Edited._mask,
    LogitBias: Edited._bias,
    MinTokens: Edited._min_tokens,
    Penalties: Edited._penalties,
    ForcedTokens: Edited._forced,
}
