"""The adapter for `generate` in transformers."""

from .processor import PortableSampling

__all__ = ["PortableSampling"]
