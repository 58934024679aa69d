"""What a vendor writes: a `Backend`, and perhaps `Preparable` functions for it."""

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Literal

import torch

from ..ops.catalog import Arguments
from ..stages.table import STANDARD
from .tuning import Tuning

Evidence = Literal["device", "simulated", "compiled", "interpreted"]


class Backend:
    """Implementations of some or all ops, for some devices.

    Name a subclass in the entry-point group `portable_sampling.backends`. Every `select` imports its module, so import
    your vendor's packages inside the methods.
    """

    #: The name that `select(backend=)` takes. It must equal the entry point's name.
    name: str = ""

    #: For each op, the available backend with the highest priority wins. `eager` has 0, `cpu` has 1, and our Triton
    #: backends have 50. Names break a tie.
    priority: int = 100

    #: The stages that this backend's `sample` applies. If a call uses another stage, the stages up to that one run as
    #: single ops on a float32 copy, and `sample` gets the rest. Later releases will not add stages to the default.
    fuses: Collection[str] = STANDARD

    #: True if the functions are plain torch, which `torch.compile` can trace. Otherwise it calls them as custom ops.
    traceable: bool = False

    def unavailable(self, device: torch.device) -> str | None:
        """Say what is missing for this device and how to get it. Return None if the backend can run there."""
        return None

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        """Return your functions by op name. Each has its op's argument names.

        They are called by keyword, with checked arguments: shapes agree, and last dimensions are contiguous. Mark a
        function that takes only some calls with `accepts`. `select(device, below=self)` gives the next backend's ops.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define implementations()")

    def evidence(self, device: torch.device) -> Evidence:
        """Return the evidence label for this device. Unless it is "device", the backend is used only when named."""
        return "device"

    def proven(self, device: torch.device) -> bool:
        """Say whether the conformance suite has passed on this kind of chip. If not, ops are verified before use."""
        return False

    def notes(self, device: torch.device) -> Mapping[str, str]:
        """Return remarks for `Ops.explain`, by op name."""
        return {}

    def tuning(self, device: torch.device) -> Tuning | None:
        """Return the launch shapes that `portable-sampling tune` may try on this device, if there are any."""
        return None


class Preparable:
    """An op's implementation that saves host time by doing part of its work only once for each call signature.

    Two calls have the same signature if they have the same arguments, their plain values are equal, and their tensors
    agree in dtype, shape and strides. That includes the tensors of a `SlotState`. Addresses and values may differ.

    Return one from `Backend.implementations` in place of the function. By default, `select` does not verify a
    `Preparable`, because that would compile its kernels. Any verification waits until warm-up or the first call.

    Args:
        function: the implementation itself, for calls that are not worth preparing.
        prepare: gets a dict with the arguments of a checked call, and does not run that call. Its tensors may be
            uninitialized. It returns a function that runs any call with that signature, given such a dict. That
            function must not keep or change the dict, and must read every address anew. Several threads may call it.
        compilations: gets such a dict, and returns a dict of functions, each of which compiles one kernel that the call
            needs. Use the same key for the same kernel. `warm_up` runs the functions in several threads.
        alignment: logits are aligned if their address and row stride are multiples of this number. If the vocabulary
            size is such a multiple too, a `Sampler` copies unaligned logits, to avoid compiling more kernels for them.
        fuses: the stages that this `sample` fuses, if they differ from `Backend.fuses`.
    """

    # This is a class and not an attribute of the function, because `functools.wraps` would copy an attribute to a
    # wrapper, and the planner would then bypass that wrapper.

    def __init__(
        self,
        function: Callable[..., Any],
        prepare: Callable[[Arguments], Callable[[Arguments], Any]],
        compilations: Callable[[Arguments], Mapping[Hashable, Callable[[], object]]] | None = None,
        alignment: int = 1,
        fuses: Collection[str] | None = None,
    ) -> None:
        self.function, self.prepare, self.compilations, self.alignment = function, prepare, compilations, alignment
        #: The stages that this `sample` fuses, or None for those of `Backend.fuses`.
        self.fuses = fuses
        self.__signature__ = inspect.signature(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
