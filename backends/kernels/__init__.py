"""Triton code that every vendor can compile. A vendor adds a `TritonBackend`, and any kernels that must differ.

Importing any module in here imports Triton. A function marked `@implements` takes a `Runtime` and then its op's
arguments. The rules that keep this code portable are in docs/writing-a-backend.md.
"""
