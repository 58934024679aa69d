"""The SGLang plugin. It adds the choice `--sampling-backend portable`, and loads nothing more until that is chosen."""

from .registration import register

__all__ = ["register"]
