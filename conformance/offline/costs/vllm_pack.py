"""The benchmark's pack of vLLM's kernels, made to take its GPU routes on CPU tensors."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from ...bench.peers import Peer
from ...errors import UsageError
from .results import VOCAB

_MULTIPROCESSORS = 132  # An H100's.
_ONE_LOGIT, _FLOAT_LOGITS = torch.zeros(1, 1, dtype=torch.bfloat16), torch.zeros(1, VOCAB)


class DeviceLogits(torch.Tensor):
    """Logits whose conversion to float32 costs only a torch call, as on a GPU. The CPU does not read them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_cuda = True

    def to(self, dtype: Any, copy: bool = False) -> torch.Tensor:  # type: ignore[override]
        _ONE_LOGIT.to(dtype, copy=copy)
        return _FLOAT_LOGITS


def check(pack: str) -> None:
    """Refuses any other folder, vLLM itself included: the timing relies on the pack's small fake of the engine."""
    package = Path(pack, "vllm")
    if not (package / "__init__.py").is_file() or (package / "engine").exists():
        raise UsageError(f"{pack} holds no pack of vLLM's kernels: tools/pack_peers.py makes one")


def load(pack: str) -> Peer:
    """Call it before anything else imports vLLM."""
    sys.path.insert(0, pack)
    vllm = importlib.import_module("vllm")
    vllm._REAL["vllm.utils.platform_utils"]["num_compute_units"] = lambda index=0: _MULTIPROCESSORS
    for question, answer in {"is_cuda": True, "is_cuda_alike": True, "is_cpu": False}.items():
        setattr(vllm._Platform, question, staticmethod(lambda answer=answer: answer))
    from ...bench.peers.vllm_kernels import Vllm

    return Vllm()
