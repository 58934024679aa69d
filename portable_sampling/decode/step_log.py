"""What the host remembers about the steps that it has launched. This costs the same for any batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .output import Origin, StepOutput

#: A write to the state of a stage, which is `table[index] = values`.
_Write = tuple[Tensor, Any, Tensor]


class StepLog:
    """Counts one sampler's steps and host events, and can undo the last step.

    A host event is a call, such as `add` or `append`, that changes a slot between steps. Each step's output records how
    many events came before it, which tells the queue who held each slot in that step.

    A step is *recorded* if it is captured in a graph, traced or compiled. It can then run again without the host
    seeing it, so it reads the number of events from the device.
    """

    def __init__(self, device: torch.device) -> None:
        #: The number of steps that were not recorded.
        self.steps = 0
        #: Once this is True, any request may have changed more than the host can account for.
        self.has_recorded = False
        #: Whether steps must keep what an `OutputQueue` needs to deliver them.
        self.has_queue = False
        self.events = 0
        with torch.inference_mode(False):
            self._events_on_device = torch.zeros(1, dtype=torch.int64, device=device)
        self._undo_record: tuple[Tensor | None, Tensor | None, Sequence[_Write]] = None, None, ()

    def count_event(self) -> int:
        """Count a host event, and return its number."""
        self.events += 1
        self._events_on_device.fill_(self.events)
        return self.events

    def before_writes(
        self, live: Tensor | None, positions: Tensor | None, writes: Sequence[_Write], recorded: bool
    ) -> None:
        """Call this just before a step changes the tables. `live` and `positions` are the results of `begin_step`."""
        if recorded:
            self.has_recorded = True
            return
        old_values = [(table, index, table[index]) for table, index, _ in writes] if writes else ()
        self._undo_record = live, positions, old_values
        self.steps += 1

    def set_origin(
        self,
        output: StepOutput,
        slots: Tensor,
        slots_on_host: list[int] | None,
        live: Tensor | None,
        positions: Tensor | None,
        recorded: bool,
    ) -> None:
        """Tell the output of the step that has just been launched where it comes from."""
        arguments = {}
        if recorded or self.has_queue:  # A recorded step may run again after a queue has been opened.
            given = {name: getattr(output, name) for name in ("row_starts", "routing", "pooled")}
            given["slots"] = slots if slots_on_host is None else None
            arguments = {name: tensor.detach().clone() for name, tensor in given.items() if tensor is not None}
        events = self._events_on_device.clone() if recorded else self.events
        own_slots = None if slots_on_host is None else tuple(slots_on_host)
        output._origin = Origin(self, events, own_slots, arguments, live, positions)

    def undo_since(self, steps: int, rewind: Callable[[int, int], None]) -> None:
        """Undo a step that raised, if it had begun to write. This waits for the device.

        A request that had no row to draw stays ended, because the retry would end it in the same way.

        Args:
            steps: the value of `self.steps` before that step.
            rewind: makes a slot a running request of a given length.
        """
        live, positions, old_values = self._undo_record
        if self.steps == steps or live is None or positions is None:
            return
        lengths: dict[int, int] = {}  # The least position among a request's rows was its length before the step.
        for slot, position in zip(live.tolist(), positions.tolist(), strict=True):
            if slot >= 0:
                lengths[slot] = min(position, lengths.get(slot, position))
        for slot, length in lengths.items():
            rewind(slot, length)
        for table, index, values in old_values:
            table[index] = values
