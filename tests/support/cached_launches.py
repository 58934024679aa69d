"""Checks that cached launches reach Triton's launcher as ordinary ones do: `python THIS VENDOR [CHIP [OP ...]]`.

Run it with the Python of each toolchain. Nothing is executed, so only what the launcher is handed is compared.
"""

import sys
import threading
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.ops.nested import named_tensors
from portable_sampling_backends.kernels.common import cached_launch
from portable_sampling_conformance.offline.vendors import toolchains_of
from portable_sampling_conformance.probes.launches import watching_launches

VALUES = examples.batch(1040)
QUICK_TO_COMPILE = ("begin_step", "end_step", "gumbel_sample")
PREAMBLE = 9  # The grid, the stream, the function, two records of metadata and two hooks.
thread = threading.local()


def install(vendor, chip):
    """Notes each launch and each cached allocation in its thread, whose stream is `thread.stream`."""
    driver = next(each for each in toolchains_of(vendor) if chip is None or chip in each.chips)
    driver.takes_addresses = True
    driver.launcher_cls = lambda source, metadata: lambda *args: thread.launches.append(args)
    driver.get_current_stream = lambda device=None: getattr(thread, "stream", 0)
    driver.install()
    allocator = cached_launch._allocator

    def allocate(dtype, device, *layout):
        tensor = allocator(dtype, device)(*layout)
        getattr(thread, "blocks", []).append(tensor)
        return tensor

    cached_launch._allocator = lambda dtype, device: partial(allocate, dtype, device)


def launches_of(call, given):
    thread.launches = []
    return call(**given), thread.launches


def is_cached(launches):
    return bool(launches) and not any(isinstance(value, Tensor) for launch in launches for value in launch)


def tensors_in(value):
    values = value.values() if isinstance(value, dict) else [value]
    return [tensor for each in values for _, tensor in named_tensors(each, "")]


def base(tensor):
    return tensor.untyped_storage().data_ptr()


def compare(call, given):
    with watching_launches(lambda launch: launch.run()):
        wanted, ordinary = launches_of(call, given)
    assert not is_cached(ordinary), "a watcher must see every launch"
    thread.blocks = blocks = []
    got, cached = launches_of(call, given)
    assert is_cached(cached) and type(got) is type(wanted)

    moved = {base(tensor): base(tensor) for tensor in tensors_in(given)}
    for old, new in zip(tensors_in(wanted), tensors_in(got), strict=True):
        assert (old.shape, old.stride(), old.dtype) == (new.shape, new.stride(), new.dtype)
        moved[base(old)] = base(new)
    known, scratch = set(moved), set()
    for old, new in zip(ordinary, cached, strict=True):
        assert old[:6] == new[:6], "another grid, stream or kernel"
        for value, passed in zip(old[PREAMBLE:], new[PREAMBLE:], strict=True):
            if not isinstance(value, Tensor):
                assert value == passed
            elif value.numel():
                start = passed - (value.data_ptr() - base(value))
                assert moved.setdefault(base(value), start) == start
                if base(value) not in known:
                    scratch.add((start, start + value.untyped_storage().nbytes()))
    for start, stop in scratch:
        assert start % 16 == 0 and base(blocks[-1]) <= start and stop <= base(blocks[-1]) + blocks[-1].nbytes
    assert all(stop <= start for (_, stop), (start, _) in pairwise(sorted(scratch))), "scratch overlaps"
    return cached


def shifted(tensor):
    """A copy of the tensor, at an address that allows no vector loads."""
    return torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)


def check(call, op):
    def fresh():
        return examples.arguments(op, VALUES, examples.Variant(), torch.device("cpu"))

    # The recorded call may pass one tensor as two arguments.
    first = fresh()
    if "positions" in first:
        first["positions"] = first["slots"]
    for _ in range(2):
        launches_of(call, first)

    given = fresh()
    compare(call, given)
    for tensor in tensors_in(given):
        tensor.share_memory_()  # This moves its storage.
    compare(call, given)
    if "logits" in given:
        compare(call, given | {"logits": shifted(given["logits"])})
        compare(call, given)

    streams = {}

    def on_stream(stream):
        thread.stream, own = stream, fresh()
        made = [launches_of(call, own)[1] for _ in range(50)]
        streams[stream] = {launch[3] for launches in made for launch in launches}, all(map(is_cached, made))

    threads = [threading.Thread(target=on_stream, args=(stream,)) for stream in (1, 2)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert streams == {1: ({1}, True), 2: ({2}, True)}


if __name__ == "__main__":
    vendor, chip = (*sys.argv[1:], None)[:2]
    install(vendor, chip)
    ops = ps.select("cpu", backend=vendor, verify=False)
    for name in sys.argv[3:] or QUICK_TO_COMPILE:
        check(getattr(ops, name), OPS[name])
        print(f"{name}: cached")
