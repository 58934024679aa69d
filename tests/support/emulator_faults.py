"""For `check --setup emulator_faults:NAME`: the real kernels on the PTX emulator, each with a fault."""

import os
import re

import triton
import triton.language as tl

from portable_sampling_conformance.offline import vendors
from portable_sampling_conformance.offline.cuda import toolchain
from portable_sampling_conformance.offline.cuda.emulator import Emulator


def _emulate_with(change):
    toolchain.Emulator = lambda name, ptx, *rest: Emulator(name, change(ptx), *rest)
    vendors.cuda()


def without_a_compilers_barrier():
    """The first after a store to shared memory: one that Triton adds to a reduction."""
    _emulate_with(lambda ptx: re.sub(r"(st\.shared.*?)\bbar\.sync\s+0;", r"\1", ptx, count=1, flags=re.DOTALL))


def with_unmasked_loads():
    _emulate_with(lambda ptx: re.sub(r"@!?%p\d+\s+(ld\.global)", r"\1", ptx))


@triton.jit
def _no_barrier():
    pass


def without_our_barriers():
    assert "TRITON_CACHE_DIR" in os.environ, "give it a cache of its own: Triton's keys do not show this change"
    tl.debug_barrier = _no_barrier
    vendors.cuda()
