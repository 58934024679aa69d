"""Whether a backend's kernels run in Triton's interpreter, whatever its `evidence` says."""

import contextlib
import copy
import importlib
import os
import sys
from typing import Any

from portable_sampling import Ops
from portable_sampling.ops import OPS, examples

_MODULE = "triton.runtime.interpreter"
_VOCAB = 64


class _Watch:
    """Stays on the interpreter's launches, since a backend may use its kernel for only some calls."""

    has_run = False
    is_on = False

    def start(self) -> None:
        # Not the kernel's `run`: older releases of Triton launch without it.
        executor = sys.modules[_MODULE].GridExecutor
        original = executor.__call__

        def run(*args: Any, **kwargs: Any) -> Any:
            self.has_run = True
            return original(*args, **kwargs)

        executor.__call__, self.is_on = run, True


_watch = _Watch()


def labelled(ops: Ops) -> Ops:
    """`ops`, with the evidence "interpreted" if the interpreter has run. Ask again after any call."""
    if ops.evidence != "device":
        return ops
    if not _watch.is_on and os.environ.get("TRITON_INTERPRET"):
        with contextlib.suppress(ImportError):
            importlib.import_module(_MODULE)
    if not _watch.is_on and _MODULE in sys.modules:
        _watch.start()
        _try_each_op(ops)
    if _watch.has_run:
        ops = copy.copy(ops)
        vars(ops)["evidence"] = "interpreted"
    return ops


def _try_each_op(ops: Ops) -> None:
    values = examples.batch(_VOCAB)
    for name, op in OPS.items():
        if not _watch.has_run and ops.providers[name] == ops.backend:
            with contextlib.suppress(Exception):  # The cases will report it.
                getattr(ops, name)(**examples.arguments(op, values, examples.Variant(), ops.device))
