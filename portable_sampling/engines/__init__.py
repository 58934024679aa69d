"""Adapters for vLLM, SGLang and transformers. Importing this package imports none of those engines."""
