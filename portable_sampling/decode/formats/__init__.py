"""Readers that turn a request body or a model's generation config into the arguments of `SamplingParams`.

A reader honours every setting that would change the draw, or refuses it by name. It never drops one.
"""
