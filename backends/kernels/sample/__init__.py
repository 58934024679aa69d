"""The fused draw: the summary, the cuts and the picks."""
