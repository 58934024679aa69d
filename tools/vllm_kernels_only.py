"""The `vllm/__init__.py` of the benchmark's pack, which holds vLLM's sampling kernels but not its engine.

The kernels' modules import the engine for classes that the benchmark never builds. Any module of `vllm` that is not in
the pack is made here: the few names that the kernels do use are real, and any other is a class that cannot be called.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import logging
import sys
import types

import torch
import triton
import triton.language
from triton.language.extra import libdevice


@functools.cache
def _compute_units(index=0):
    return torch.cuda.get_device_properties(index or 0).multi_processor_count if torch.cuda.is_available() else 2


class _Platform:
    def __getattr__(self, question):
        if not question.startswith("is_"):
            raise AttributeError(question)
        return lambda: question in (("is_cuda", "is_cuda_alike") if torch.cuda.is_available() else ("is_cpu",))


_REAL = {
    "vllm.platforms": {"current_platform": _Platform()},
    "vllm.triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": triton.language, "tldevice": libdevice},
    "vllm.utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
    "vllm.utils.platform_utils": {"num_compute_units": _compute_units},
    "vllm.v1.outputs": {"LogprobsTensors": types.SimpleNamespace},
    "vllm.logger": {"init_logger": logging.getLogger},
}


def _left_out(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args, **kwargs):
        raise NotImplementedError(f"vLLM's {name} is not in the benchmark's pack")

    return type(name, (), {"__new__": refuse})


class _Engine(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("vllm.") else None

    def exec_module(self, module):
        vars(module).update(_REAL.get(module.__name__, {}), __getattr__=_left_out)


sys.meta_path.append(_Engine())  # Last, so that files in the pack win.
