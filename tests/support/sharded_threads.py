"""Ranks as threads, with an in-process fake of `torch.distributed`."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

import portable_sampling as ps
from portable_sampling.decode.sharded import link

# Ranks take turns between collectives: Triton's interpreter cannot serve two threads at once.
_TURN = threading.Lock()


class Group:
    """One rank's view of the group. `sent` lists the kind and bytes of its collectives."""

    def __init__(self, rank, posts, barrier, backends="cpu:gloo"):
        self.rank, self.posts, self.barrier, self.backends, self.sent = rank, posts, barrier, backends, []

    def exchange(self, kind, tensor):
        """Post a tensor, and return those that all ranks have posted."""
        assert tensor.is_contiguous()
        self.sent.append((kind, tensor.numel() * tensor.element_size()))
        posts = self.posts[len(self.sent) % 2]  # Two boards, so that one barrier is enough.
        posts[self.rank] = kind, tensor.clone()
        _TURN.release()
        try:
            self.barrier.wait()
        finally:
            _TURN.acquire()
        assert all((k, t.dtype) == (kind, tensor.dtype) for k, t in posts), "gloo would abort"
        return [t for _, t in posts]


def _all_gather(output, tensor, group):
    output.copy_(torch.stack(group.exchange("all_gather", tensor)).view_as(output))


def _all_to_all(output, tensor, output_sizes, sizes, group):
    assert sizes == [len(tensor) // len(sizes)] * len(sizes)
    parts = [
        each.view(len(sizes), len(each) // len(sizes))[group.rank] for each in group.exchange("all_to_all", tensor)
    ]
    assert list(map(len, parts)) == output_sizes, "gloo would abort"
    output.copy_(torch.cat(parts))


_FAKE_DIST = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    ProcessGroup=Group,
    get_backend_config=lambda group: group.backends,
    get_process_group_ranks=lambda group: list(range(len(group.posts[0]))),
    get_rank=lambda group: group.rank,
    get_world_size=lambda group: len(group.posts[0]),
    all_gather_single=_all_gather,
    all_to_all_single=_all_to_all,
)


def _unwatched(method):
    """The host group's tensors are on the host, but a dispatch mode would take them for the device's.

    The copies in the fake collectives are hidden in the same way.
    """

    def call(*given):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return method(*given)

    return call


def on_ranks(size, work):
    """`work(group)` on every rank. Returns the results in rank order.

    The ranks make the collectives that an accelerator's would. The tests with real processes cover those of a CPU.
    """
    posts, barrier = ([None] * size, [None] * size), threading.Barrier(size, timeout=120)

    def run(rank):
        try:
            with _TURN:
                return work(Group(rank, posts, barrier))
        except BaseException:
            barrier.abort()
            raise

    on_host = {name: _unwatched(getattr(link.Link, name)) for name in ("_compare", "gather_on_host", "_run")}
    with (
        mock.patch.multiple(link, dist=_FAKE_DIST, _gathers_directly=lambda vector: False),
        mock.patch.multiple(link.Link, **on_host),
        ThreadPoolExecutor(size) as pool,
    ):
        futures = [pool.submit(run, rank) for rank in range(size)]
    if errors := [error for future in futures if (error := future.exception())]:
        raise min(errors, key=lambda error: isinstance(error.__cause__, threading.BrokenBarrierError))
    return [future.result() for future in futures]


def slices_between(*bounds):
    return [(start, stop - start) for start, stop in pairwise(bounds)]


def even_slices(vocab_size, size):
    return slices_between(*(vocab_size * rank // size for rank in range(size + 1)))


def columns(logits, start, width):
    """A rank's logits. Its padding would win every draw if it were read."""
    own = logits[:, start : start + width]
    return torch.nn.functional.pad(own, (0, width - own.shape[1]), value=6e4)


def on_shards(ops, vocab_size, slices, work, path=contextlib.nullcontext):
    """`work(shard, cut)` on a rank for each (start, width), where `cut` takes its columns from whole logits.

    Returns the result, having checked that every rank has the same bits.
    """

    def run(group):
        start, width = slices[group.rank]
        shard = ps.VocabShard(ops, vocab_size, start, width, group=group)
        with path():
            return work(shard, lambda logits: columns(logits, start, width))

    first, *others = on_ranks(len(slices), run)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first
