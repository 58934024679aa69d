"""Readers of other formats' sampling settings. Each keeps its format's conventions out of `SamplingParams`."""
