"""Test vectors: the cases as files, for kernels that are not written in Python."""
