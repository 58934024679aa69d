"""The class that a vendor subclasses."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch

from .tuning import Tuning

Evidence = Literal["device", "simulated", "compiled", "interpreted"]


class Backend:
    """Implementations of some or all ops, for some devices.

    Name a subclass in the entry-point group `portable_sampling.backends`. Its module is imported at every `select`, so
    import vendor packages inside the methods.
    """

    #: What `backend=` takes. It must equal the entry point's name.
    name: str = ""

    #: The highest available priority wins each op. `eager` has 0 and our Triton backends have 50.
    priority: int = 100

    #: The stages that this backend's `sample` applies. When a call uses another, those up to that one run as single
    #: ops on a float32 copy, and `sample` gets the rest. The default never grows, so no later stage is ever skipped.
    fuses: Collection[str] = (
        *("mask", "logit_bias", "min_tokens", "penalties", "bad_words", "forced_tokens"),
        *("min_p", "top_k_top_p"),
    )

    #: The `SlotState` fields that its `sample` honours. A call that uses any other goes to the next backend.
    state_fields: Collection[str] = (
        *("temperature", "seeds", "top_k", "top_p", "min_p"),
        *("repetition", "frequency", "presence", "seen", "counts"),
        *("bias_ids", "bias_values", "num_bias", "allowed_ids", "num_allowed"),
        *("min_lengths", "stop_ids", "num_stop_ids"),
        *("bad_word_ids", "bad_word_offsets", "num_bad_words", "history", "prompt_lengths", "lengths"),
    )

    #: Whether the functions are plain torch, which `torch.compile` can trace. It calls any others as custom ops.
    traceable: bool = False

    def unavailable(self, device: torch.device) -> str | None:
        """What is missing for this device and how to get it, or None if the backend can run there."""
        return None

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        """Functions by op name, each with its op's signature.

        They are called by keyword, with checked arguments: shapes agree, and last dimensions are contiguous.
        `accepts` marks one that takes only some calls, and `select(device, below=self)` gives the next backend's.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define implementations()")

    def evidence(self, device: torch.device) -> Evidence:
        """What a run on this device shows. Anything but "device" is a stand-in, used only when asked for by name."""
        return "device"

    def proven(self, device: torch.device) -> bool:
        """Whether the conformance suite has passed on this kind of chip. If not, `select` verifies by default."""
        return False

    def notes(self, device: torch.device) -> Mapping[str, str]:
        """Remarks for `explain()`, by op name."""
        return {}

    def tuning(self, device: torch.device) -> Tuning | None:
        """The launch shapes that `portable-sampling tune` may try on this device, if there are any."""
        return None
