"""Our backends, which `portable_sampling.select` finds, and the base of a backend for any other chip with Triton."""

from .chip import Chip
from .triton_backend import TritonBackend

__all__ = ["Chip", "TritonBackend"]
