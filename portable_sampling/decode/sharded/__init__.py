"""Sampling when each rank of a tensor-parallel group holds a slice of the vocabulary.

The ranks exchange their slices, so that each has whole rows for its share of the batch. Each runs the ordinary ops on
those rows, and then they gather the results.
"""
