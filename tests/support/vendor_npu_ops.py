"""torch_npu's operators on a CPU, written from the descriptions in its wheel. They refuse what those rule out."""

import contextlib
import math

import torch

SCHEMAS = {
    "npu_top_k_top_p": "npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
    "npu_scatter_nd_update_": "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
}


def npu_top_k_top_p(logits, p=None, k=None):
    assert k is None, "k is only documented up to 1,024"
    assert (p.shape, p.dtype) == (logits.shape[:1], logits.dtype)
    assert ((p >= 0) & (p <= 1)).all()
    rising, order = logits.sort(dim=-1, stable=True)
    dropped = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
    dropped[:, -1] = False
    return torch.empty_like(logits).scatter_(-1, order, rising.masked_fill(dropped, -math.inf))


def npu_scatter_nd_update_(self, indices, updates):
    assert self.dtype == updates.dtype and self.dtype in (torch.float32, torch.float16)
    assert updates.shape == indices.shape[:-1] + self.shape[indices.shape[-1] :]
    assert ((indices >= 0) & (indices < torch.tensor(self.shape[: indices.shape[-1]]))).all()
    return self.index_put_(indices.unbind(-1), updates)


@contextlib.contextmanager
def registered(schemas=SCHEMAS):
    """Defines them under `torch.ops.npu`, where torch holds each call to its schema. Yields the names called."""
    called, library = set(), torch.library.Library("npu", "DEF")
    for name, function in (("npu_top_k_top_p", npu_top_k_top_p), ("npu_scatter_nd_update_", npu_scatter_nd_update_)):

        def recorded(*args, name=name, function=function):
            called.add(name)
            return function(*args)

        library.define(schemas[name])
        library.impl(name, recorded, "CPU")
    try:
        yield called
    finally:
        library._destroy()
