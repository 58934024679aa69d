"""Lifts those checks of SGLang's server arguments that exist only because its own kernels need CUDA."""

from types import ModuleType
from typing import Any

from ..patching import call_instead

NAME = "portable"


def allow_block_verification(server_args: Any, resolve: Any) -> None:
    """Wrap the step that resolves the speculative arguments, so that EAGLE may verify blocks on any device.

    SGLang resolves them as if only rejection sampling had been asked for, which has all the other requirements.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    given = resolving_view(server_args)
    is_eagle = (given.speculative_algorithm or "").upper() in ("EAGLE", "EAGLE3", "NEXTN")
    if not (given.sampling_backend == NAME and given.speculative_use_block_verification and is_eagle):
        resolve(server_args)
        return
    declare_resolution(
        server_args, __name__, speculative_use_block_verification=False, speculative_use_rejection_sampling=True
    )
    resolve(server_args)
    declare_resolution(server_args, __name__, speculative_use_block_verification=True)


def allow_watermark(validation: ModuleType) -> None:
    """Let the Gumbel watermark run with our backend, on any device. All of SGLang's other checks of it still apply."""

    def check_as_on_cuda(check: Any, server_args: Any) -> None:
        view_of = validation.resolving_view
        given = view_of(server_args)
        if given.sampling_backend == NAME and given.watermark_algorithm == "gumbel":
            vars(validation)["resolving_view"] = lambda arguments: _AsOnCuda(view_of(arguments))
        try:
            check(server_args)
        finally:
            vars(validation)["resolving_view"] = view_of

    if hasattr(validation, "check_watermark_server_args"):
        call_instead(validation, "check_watermark_server_args", check_as_on_cuda)


class _AsOnCuda:
    """A view of the server's arguments that shows a device and a backend with which SGLang allows a watermark."""

    device, sampling_backend = "cuda", "pytorch"

    def __init__(self, given: Any) -> None:
        self._given = given

    def __getattr__(self, name: str) -> Any:
        return getattr(self._given, name)
