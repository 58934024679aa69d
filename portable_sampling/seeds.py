"""Deriving unrelated seeds from one seed."""

import hashlib

from . import values


def derive_seed(seed: int, index: int) -> int:
    """Return the seed of sequence number `index`, where one seed must serve several sequences.

    Sequences that share a seed share their noise, so copies of one prompt would all get the same text. Index 0 returns
    `seed` itself. Any other index returns an unrelated seed below 2**63, which is the same in every release.

    Args:
        seed: any 64-bit integer, signed or unsigned.
        index: the sequence's number, from 0.

    Example:
        params = [ps.SamplingParams(seed=ps.derive_seed(7, index)) for index in range(4)]
    """
    seed, index = values.seed("seed", seed), values.integer("index", index, 0, 2**64 - 1)
    return seed if index == 0 else _hash(seed, index, purpose=b"derive_seed") >> 1


def default_seed(sampler_seed: int, index: int) -> int:
    """Return the seed that a `Sampler` gives to request number `index` of those that name no seed."""
    return _hash(sampler_seed, index, purpose=b"")


def fork_seed(parent_seed: int, index: int) -> int:
    """Return the seed of a request's child number `index`. It is unrelated to those that `derive_seed` returns."""
    return _hash(parent_seed, index, purpose=b"fork") >> 1


def _hash(seed: int, index: int, purpose: bytes) -> int:
    message = (seed % 2**64).to_bytes(8, "little") + index.to_bytes(8, "little")
    return int.from_bytes(hashlib.blake2b(message, digest_size=8, person=purpose).digest(), "little")
