"""Plain torch helpers that work on a whole batch, shared by `eager` and the stages.

On an accelerator they never read a value back to the host, and no shape depends on a value, so they can be captured
and compiled. The references in `ops` do not use them, so that the conformance suite can find a fault in one.
"""
