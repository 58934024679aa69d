"""Lifts those checks of SGLang's server arguments that exist only because its own kernels need CUDA."""

from typing import Any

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
