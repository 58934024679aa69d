"""Attaches the adapter to the three parts of vLLM, which may run in different processes.

- The front end checks a request's extra arguments (`extra_args.py`).
- The engine core ends a request that cannot be sampled, and says why (`failures.py`).
- Each worker samples through our ops (`takeover.py`), or through a whole `Sampler` if it is a port's (`port.py`).
"""

import functools

from ..patching import call_after, call_before
from . import extra_args, failures, takeover


@functools.cache
def attach(with_head: bool = False) -> None:
    """Wrap the methods through which vLLM reaches us later. A process does not yet know which part it will be."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    call_after(SamplingParams, "verify", extra_args.verify)
    call_after(SamplingParams, "update_from_tokenizer", extra_args.tokenize)
    call_before(EngineCore, "add_request", failures.watch_request)
    call_after(WorkerWrapperBase, "init_device", functools.partial(takeover.watch_worker, with_head=with_head))
