"""For `check --setup missing_barrier:install`: the real kernels on the emulator, each with one barrier taken out.

It is one that Triton adds to a reduction, so it is taken from the PTX.
"""

import re

from portable_sampling_conformance.offline import vendors
from portable_sampling_conformance.offline.cuda import toolchain
from portable_sampling_conformance.offline.cuda.emulator import Emulator


def _without_a_barrier(name, ptx, *rest):
    """The first after a store to shared memory."""
    return Emulator(name, re.sub(r"(st\.shared.*?)\bbar\.sync\s+0;", r"\1", ptx, count=1, flags=re.DOTALL), *rest)


def install():
    toolchain.Emulator = _without_a_barrier
    vendors.cuda()
