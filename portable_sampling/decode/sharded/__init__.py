"""Sampling when each rank of a tensor-parallel group holds a slice of the vocabulary.

The collectives only add or compare integers, so no result depends on the order in which ranks are combined.
"""
