"""A backend for Nova, an imaginary chip with a Triton compiler. All but two of its ops are the shared kernels."""

import torch

from portable_sampling_backends import Chip, TritonBackend


def apply_forced_tokens(logits, forced):
    """Stands for a kernel from the vendor's own library."""
    is_forced = torch.arange(logits.shape[1], device=logits.device) == forced[:, None]
    logits.masked_fill_(is_forced.any(1, keepdim=True), -torch.inf).masked_fill_(is_forced, 0)


class Nova(TritonBackend):
    name = "nova"
    device_type = "nova"
    triton_compiler = "nova"
    triton_package = "triton-nova"

    def chip(self, device):
        # Sixteen cores, each with one vector unit and no threads.
        return Chip(
            architecture="nova-1",
            max_programs=16,
            simt=False,
            has_warps=False,
            block_tiles=16,
            choices={"block_tiles": (8, 16, 32)},
        )

    def overrides(self, device, shared):
        return {"apply_forced_tokens": apply_forced_tokens, "rejection_sample": None}
