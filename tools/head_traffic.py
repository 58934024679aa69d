"""Count the memory traffic of steps from hidden states, in Triton's interpreter: `head_traffic.py LAYER RESULT`.

LAYER comes from `bench_head.py save-layer`. Each launch is charged for every 32-byte sector that it reads, and for
every sector that it writes. A launch that reads a sector again is taken to find it in a cache.
"""

import contextlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch

import portable_sampling as ps
from portable_sampling_conformance.bench import output_layer
from portable_sampling_conformance.probes.launches import Launch, watching_launches
from portable_sampling_conformance.reports.files import check_writable, write_text

FORMAT = "portable-sampling output layer traffic"
BATCHES, SECTOR = (1, 8), 32
#: Every setting is slow to interpret. Each of these takes the same launches as one that is counted.
LEFT_OUT = "greedy", "min-p", "the same with 300 biases", output_layer.WIDE
#: The interpreter's time goes into the number of operations, so the loops over the channels take one turn each. That
#: changes no address that a launch reads or writes.
ONE_TURN = {"WORDS": 256, "CHANNELS": 1024}


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """Yields the bytes of each kernel, by its name."""
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    def watched(method, sectors, place_of_mask):
        def access(builder, pointers, *rest):
            own = pointers.data[rest[place_of_mask].data.astype(bool)] // SECTOR
            sectors.append(own[np.flatnonzero(np.diff(own, prepend=np.uint64(0)))])
            return method(builder, pointers, *rest)

        return access

    def counted(launch: Launch) -> None:
        launch.run(**{name: size for name, size in ONE_TURN.items() if name in launch.kwargs})
        for sectors in (read, written):
            kernels[launch.kernel.fn.__name__] += SECTOR * len(np.unique(np.concatenate(sectors))) if sectors else 0
            sectors.clear()

    kernels, read, written = Counter(), [], []
    load, store = watched(Builder.create_masked_load, read, 0), watched(Builder.create_masked_store, written, 1)
    with mock.patch.multiple(Builder, create_masked_load=load, create_masked_store=store), watching_launches(counted):
        yield kernels


def traffic(ops: ps.Ops, layer: ps.OutputLayer, hidden: torch.Tensor, params: ps.SamplingParams) -> float:
    """A whole step's, as a share of the bytes of the layer's weights."""
    sampler, slots = output_layer.sampler_with(ops, len(layer.weight), params, len(hidden))
    with counting() as kernels:
        sampler.step(hidden, slots, head=layer)
    print(*(f"{name} {size / layer.weight.nbytes:.3f}" for name, size in kernels.most_common(8)), sep=", ")
    return kernels.total() / layer.weight.nbytes


def main(layer_file: str, path: str) -> None:
    check_writable(path)
    os.environ["TRITON_INTERPRET"] = "1"
    saved, ops, shares = torch.load(layer_file), ps.select("cpu", backend="cuda", verify=False), {}
    layer = ps.OutputLayer(ops, saved["weight"])
    for setting, params in output_layer.settings(len(layer.weight)).items():
        if setting in LEFT_OUT:
            continue
        shares[setting] = [round(traffic(ops, layer, saved["states"][:batch], params), 3) for batch in BATCHES]
        print(setting, *shares[setting], flush=True)
    about = {"format": FORMAT, "version": 1, "model": saved["model"], "shape": layer.weight.shape, "batches": BATCHES}
    write_text(path, json.dumps(about | {"shares": shares}, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
