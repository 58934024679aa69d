"""Noticing native code, such as a call through ctypes, by the changes that it makes to tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .launches import Launch, watching_launches


class NativeWrites(TorchDispatchMode):
    """Keeps a copy of the memory that torch ops and Triton launches touch, and sees whether anything else writes it."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        #: By address: the bytes of a storage, and a copy of them.
        self._known: dict[int, tuple[Tensor, Tensor]] = {}
        self._found = False

    def during(self, call: Callable[[], Any], arguments: Any) -> bool:
        """Make the call, and say whether native code wrote to a tensor.

        Scratch memory is known only after a first call, and a write shows only if it changes a value. So make two
        calls with different inputs, and use the second answer.
        """
        self._remember((arguments, [memory for memory, _ in self._known.values()]))
        self._found = False
        with watching_launches(self._launch), self:
            result = call()
        self._compare((result, [memory for memory, _ in self._known.values()]))
        return self._found

    def _launch(self, launch: Launch) -> Any:
        return self._watched(launch.run, (launch.args, launch.kwargs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watched(lambda: func(*args, **(kwargs or {})), (args, kwargs))

    def _watched(self, run: Callable[[], Any], operands: Any) -> Any:
        self._compare(operands)
        result = run()
        self._remember((operands, result))
        return result

    def _compare(self, value: Any) -> None:
        for address, memory in _storages(value).items():
            if address in self._known:
                self._found |= not torch.equal(memory, self._known[address][1])
            else:  # Memory that torch cannot resize came from elsewhere, as with `torch.from_numpy`.
                self._found |= not memory.untyped_storage().resizable()

    def _remember(self, value: Any) -> None:
        self._known |= {address: (memory, memory.clone()) for address, memory in _storages(value).items()}


def _storages(value: Any) -> dict[int, Tensor]:
    """The whole storage of each tensor in `value`, as bytes."""
    storages = (leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.numel())
    return {each.data_ptr(): torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in storages}
