"""Making a native function an op: packing its arguments, allocating its results, and choosing its threads."""

import functools
import math
import struct
import threading
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numba
import torch
from numba.core.types.function_type import CompileResultWAP
from torch import Tensor

from portable_sampling import Preparable
from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.state import SlotState
from portable_sampling.registry.custom_ops import as_custom_op
from portable_sampling.stages.sample_and_score import from_parts

from ... import eager
from ...collect import functions_in, implements
from .entry import block_type, compile_kernel
from .formats import CODES
from .functions import inlined, parameter_types
from .separate import Separate
from .threads import Task, run_on_threads

# Takes a shape, strides and a dtype. Inductor's generated code allocates with it, in half the time of `new_empty`.
_empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_WORK_PER_THREAD = 2**18  # In logits. With less work than this, waking a thread costs more than it saves.
_CACHE_LINE_WORDS = 16
_dispatch_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing


class _KeptScratch(threading.local):
    """Scratch memory that each thread keeps for its small calls, where allocating would take a tenth of the time."""

    WORDS = 2**16

    def __init__(self) -> None:
        self._words = array("i", bytes(4 * (self.WORDS + _CACHE_LINE_WORDS)))
        start = self._words.buffer_info()[0]
        self.address = start + -start % (4 * _CACHE_LINE_WORDS)


_kept_scratch = _KeptScratch()


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    """The results, the scratch memory and the jobs of a call. They follow from its signature alone."""

    #: The dtype and shape of each result, in order, by the name of the kernel's parameter. The kernel fills them.
    results: Mapping[str, tuple[torch.dtype, tuple[int, ...]]] = field(default_factory=dict)
    #: How many int32 words each worker gets as `scratch`.
    scratch: int = 0
    #: For a kernel that takes `jobs`: how many there are, and the logits that each reads.
    jobs: int = 1
    work: int = 0
    #: The separately compiled functions that the call may reach.
    needs: tuple[Separate, ...] = ()


class Kernel:
    """A native function that is named after an op, and takes that op's arguments by name."""

    def __init__(self, function: Callable[..., None], spec: Callable[[Arguments], LaunchSpec], result: Any) -> None:
        self.function, self.spec, self.result = inlined(function), spec, result
        self.op = (OPS | FUSED_OPS)[function.__name__]
        self.parameters = parameter_types(function)
        self.layout = block_type(function.__name__, self.parameters)
        #: For each field of the kernel's `state`: where it lies in the block.
        self.state_offsets = {name[6:]: at for name, at in self.layout.offsets.items() if name.startswith("state.")}
        self.result_names = self.parameters.keys() - {*self.op.kinds, "jobs", "scratch"}

    @functools.cached_property
    def entries(self) -> tuple[Any, Any]:
        """The compiled kernel, as a function for Python and as a task for other threads."""
        entry = compile_kernel(self.function, self.parameters, self.layout)
        return entry, Task(CompileResultWAP(*entry.overloads.values()).__wrapper_address__())

    @functools.cached_property
    def custom_op(self) -> Callable[..., Any]:
        """The same call through torch's dispatcher, where a tracer sees it and a tensor subclass can unwrap itself."""

        def run(**given: Any) -> Any:
            return Launch(self, given, may_dispatch=False).run(given)

        plain = functions_in(eager.__name__)
        return as_custom_op(self.op, run, from_parts(plain) if self.op.name in FUSED_OPS else plain[self.op.name])

    def prepare(self, given: Arguments) -> Callable[[Arguments], Any]:
        return Launch(self, given).run

    def __call__(self, **given: Any) -> Any:
        """A call that was not prepared. Only such a call can have a tensor subclass, which must unwrap itself."""
        tensors = *given.values(), *(_tables(given["state"]).values() if "state" in given else ())
        if any(isinstance(each, Tensor) and type(each) is not Tensor for each in tensors):
            return self.custom_op(**given)
        return Launch(self, given).run(given)


def _tables(state: SlotState) -> Mapping[str, Any]:
    """A state's fields and its stages' tables, by name."""
    if state.stages is None:
        return vars(state)
    tables = vars(state).copy()
    for own in state.stages.values():
        tables.update(own)
    return tables


def _sizes(state: SlotState) -> Mapping[str, int]:
    """The int arguments of a state's stages. Stages share their names, so DRY's `reach` becomes `dry_reach`."""
    named = ((f"{stage}_{name}", value) for stage, own in (state.stages or {}).items() for name, value in own.items())
    return {name: value for name, value in named if isinstance(value, int)}


class Launch:
    """Runs the calls of one signature.

    The kernel reads its arguments from one array, the *block*. Everything but the tensors' addresses is written there
    in advance.
    """

    def __init__(self, kernel: Kernel, given: Arguments, may_dispatch: bool = True) -> None:
        self._kernel, self._may_dispatch = kernel, may_dispatch
        given, offsets = kernel.op.defaults | given, kernel.layout.offsets
        spec = kernel.spec(given)
        if unknown := kernel.result_names - spec.results.keys():
            raise TypeError(f"{kernel.op.name}'s kernel takes {min(unknown)!r}, which is no argument and no result")
        for function in spec.needs:
            function.load()
        self._block = array("q", bytes(8 * kernel.layout.size))
        self._block[offsets["jobs"]] = spec.jobs
        self._arguments = self._describe_all(given, offsets)
        tables = {**_tables(given["state"]), **_sizes(given["state"])} if "state" in given else {}
        self._tables = self._describe_all(tables, kernel.state_offsets)
        self._results = []
        for name, (dtype, shape) in spec.results.items():
            strides = tuple(math.prod(max(size, 1) for size in shape[dim:]) for dim in range(1, len(shape) + 1))
            self._results.append((offsets[name], tuple(shape), strides, dtype))
            self._describe(offsets[name], dtype, shape, strides)

        # A failed bounds check can raise only in the calling thread.
        worth_waking = 1 if numba.config.BOUNDSCHECK else spec.jobs * spec.work // _WORK_PER_THREAD
        self._most_workers = max(min(spec.jobs, worth_waking), 1)
        self._workers_at, self._scratch_at = offsets["workers"], offsets.get("scratch", 0)
        self._block[self._workers_at] = 1
        self._scratch_words = words = -(-spec.scratch // _CACHE_LINE_WORDS) * _CACHE_LINE_WORDS
        self._is_small = self._most_workers == 1 and words <= _KeptScratch.WORDS
        if self._scratch_at:
            self._describe(self._scratch_at, torch.int32, (self._most_workers, words), (words, 1))

    def _describe_all(self, values: Mapping[str, Any], offsets: Mapping[str, int]) -> list[tuple[int, str]]:
        """Write the plain values and the tensors' layouts into the block. Returns each address's word and name."""
        places = []
        for name, value in values.items():
            if value is None or (offset := offsets.get(name)) is None:
                continue
            if isinstance(value, Tensor):
                self._describe(offset, value.dtype, shape := value.shape, value.stride())
                if 0 not in shape:
                    places.append((offset, name))
            elif isinstance(value, float):
                self._block[offset] = struct.unpack("q", struct.pack("d", value))[0]
            else:
                self._block[offset] = int(value)
        return places

    def _describe(self, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> None:
        self._block[offset + 1 : offset + 2 + 2 * len(shape)] = array("q", (CODES[dtype], *shape, *strides))

    def run(self, given: Arguments) -> Any:
        if self._may_dispatch and (_dispatch_modes() or _is_tracing()):
            return self._dispatch(given)
        block, results = self._block[:], []
        try:
            for offset, name in self._arguments:
                block[offset] = given[name].data_ptr() or _no_address()
            if self._tables:
                tables = _tables(given["state"])
                for offset, name in self._tables:
                    block[offset] = tables[name].data_ptr() or _no_address()
            for offset, shape, strides, dtype in self._results:
                results.append(result := _empty(shape, strides, dtype))
                block[offset] = result.data_ptr()
        except RuntimeError:  # Inside `torch.func`, for example, a tensor has no address.
            return self._dispatch(given)

        kernel = self._kernel
        if self._is_small:
            if self._scratch_at:
                block[self._scratch_at] = _kept_scratch.address
            kernel.entries[0](block.buffer_info()[0])  # This calls the compiled kernel.
        else:
            self._run_large(block, (given, results))
        return kernel.result(*results)

    def _run_large(self, block: "array[int]", tensors: object) -> None:
        """Run a call that needs scratch memory of its own, and perhaps several threads."""
        block[self._workers_at] = workers = min(self._most_workers, torch.get_num_threads())
        scratch = None
        if self._scratch_at:
            scratch = _empty((workers * self._scratch_words,), (1,), torch.int32)
            block[self._scratch_at] = scratch.data_ptr()
        entry, task = self._kernel.entries
        if workers == 1:
            entry(block.buffer_info()[0])
        else:
            run_on_threads(task, block.buffer_info()[0], workers, (block, tensors, scratch))

    def _dispatch(self, given: Arguments) -> Any:
        if not self._may_dispatch:
            raise TypeError(f"{self._kernel.op.name} was given a tensor with no memory of its own")
        return self._kernel.custom_op(**given)


def _no_address() -> NoReturn:
    raise RuntimeError("a tensor has no memory")


def _as_returned(*results: Tensor) -> Any:
    return results[0] if len(results) == 1 else results or None


def kernel(
    spec: Callable[[Arguments], LaunchSpec] = lambda given: LaunchSpec(), result: Callable[..., Any] = _as_returned
) -> Callable[[Callable[..., None]], Preparable]:
    """Implement the op of the function's name. `result` makes what the op returns out of the spec's results.

    Besides the op's arguments and the results, the function may take `scratch` and `jobs`. With `jobs` it may run on
    several threads at once. A call that uses an argument which it does not name goes to the next backend.
    """

    def define(function: Callable[..., None]) -> Preparable:
        made = Kernel(implements(function), spec, result)
        taken = [each for name, each in made.op.signature.parameters.items() if name in made.parameters]
        made.__signature__ = made.op.signature.replace(parameters=taken)  # type: ignore[attr-defined]
        implementation = Preparable(made, made.prepare)
        implementation.__module__ = function.__module__
        return implementation

    return define
