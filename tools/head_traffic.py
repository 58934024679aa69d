"""Count the memory traffic of steps from hidden states, in Triton's interpreter: `head_traffic.py LAYER RESULT`.

LAYER comes from `bench_head.py save-layer`. Each launch is charged for every 32-byte sector that it reads, and for
every sector that it writes. A launch that reads a sector again is taken to find it in a cache.
"""

import contextlib
import json
import os
import sys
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
#: The first two cost no more than top-k, and the last takes the whole product, which is slow to interpret.
LEFT_OUT = "greedy", "min-p", "top-p alone"


@contextlib.contextmanager
def counting() -> Iterator[list[int]]:
    """Yields a list that gets the bytes of each launch."""
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    def watched(method, sectors, place_of_mask):
        def access(builder, pointers, *rest):
            own = pointers.data[rest[place_of_mask].data.astype(bool)] // SECTOR
            sectors.append(own[np.flatnonzero(np.diff(own, prepend=np.uint64(0)))])
            return method(builder, pointers, *rest)

        return access

    def counted(launch: Launch) -> None:
        launch.run()
        for sectors in (read, written):
            launches.append(SECTOR * len(np.unique(np.concatenate(sectors))) if sectors else 0)
            sectors.clear()

    launches, read, written = [], [], []
    load, store = watched(Builder.create_masked_load, read, 0), watched(Builder.create_masked_store, written, 1)
    with mock.patch.multiple(Builder, create_masked_load=load, create_masked_store=store), watching_launches(counted):
        yield launches


def traffic(ops: ps.Ops, layer: ps.OutputLayer, hidden: torch.Tensor, params: ps.SamplingParams) -> float:
    """A whole step's, as a share of the bytes of the layer's weights."""
    sampler, slots = output_layer.sampler_with(ops, len(layer.weight), params, len(hidden))
    with counting() as launches:
        sampler.step(hidden, slots, head=layer)
    return sum(launches) / layer.weight.nbytes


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
