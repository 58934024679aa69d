"""The two questions about a tensor's device that change which torch calls are made."""

import torch
from torch import Tensor


def on_host(tensor: Tensor) -> bool:
    """Whether the code may read the tensor's values to take a short cut.

    It may not under a tracer or a dispatch mode, which must see the calls that an accelerator would get.
    """
    return not torch.compiler.is_compiling() and tensor.is_cpu and not torch._C._len_torch_dispatch_stack()


def on_ascend(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"
