"""The C kernel as a backend, through ctypes. It implements `bitmask`, and the other ops fall back."""

import ctypes
import functools
import importlib.util
from ctypes import c_int, c_int64, c_void_p

import torch

import portable_sampling as ps

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


@functools.cache
def kernels():
    library = ctypes.CDLL(importlib.util.find_spec("acme_c_kernels").origin)
    # Without these types, ctypes would cut every address and size to 32 bits.
    library.bitmask.argtypes = [c_void_p, c_int, *[c_int64] * 3, c_void_p, *[c_int64] * 3, c_void_p, c_int64]
    library.bitmask.restype = None
    return library


# This line is optional. It tells torch about the native call, so that the suite can also check graph replay on a CPU.
@torch.library.custom_op("acme_c::bitmask", mutates_args=["logits"])
def native_bitmask(logits: torch.Tensor, mask: torch.Tensor, rows: torch.Tensor | None) -> None:
    row_list = (None, 0) if rows is None else (rows.data_ptr(), rows.element_size())
    logits_view = logits.data_ptr(), DTYPES[logits.dtype], *logits.shape, logits.stride(0)
    kernels().bitmask(*logits_view, mask.data_ptr(), *mask.shape, mask.stride(0), *row_list)


def bitmask(logits, mask, rows=None):
    native_bitmask(logits, mask, rows)


class AcmeC(ps.Backend):
    name = "acme-c"

    def unavailable(self, device):
        return None if device.type == "cpu" else "it runs on a CPU only: pass device='cpu'"

    def implementations(self, device):
        return {"bitmask": bitmask}
