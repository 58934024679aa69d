"""A kernel's way in from C: one pointer to a block of 64-bit words, which holds its arguments."""

from collections.abc import Callable
from typing import Annotated, Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from .cache import compile_entry
from .formats import I64
from .functions import builtin, link_callees, primitive
from .structs import StructType, load_field
from .views import View, row_of

_HEADER = ("next_job", "jobs", "finished_jobs", "next_worker", "workers")
_NOTHING = cgutils.voidptr_t(None)


class _JobsType(types.SimpleIteratorType):  # type: ignore[misc]
    pass


_JOBS = _JobsType("Jobs", types.int64)
#: `for job in jobs` gives each number below the spec's `jobs` to just one of the call's threads.
Jobs = Annotated[Any, _JOBS]


@register_model(_JobsType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    """A pointer to the header's first three words."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, I64.as_pointer())


def _take_number(builder: Any, counter: Any) -> Any:
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@lower_builtin("iternext", _JobsType)
@iternext_impl(RefType.UNTRACKED)
def _next_job(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    job = _take_number(builder, values[0])
    result.set_valid(builder.icmp_signed("<", job, builder.load(builder.gep(values[0], [I64(1)]))))
    result.yield_(job)


@primitive(types.none, _JOBS)
def finish_job(builder: Any, jobs: Any) -> Any:
    """For a kernel whose jobs form phases: count one job as finished, and publish what it wrote."""
    builder.atomic_rmw("add", builder.gep(jobs, [I64(2)]), I64(1), "release")
    return _NOTHING


@primitive(types.none, _JOBS, types.int64)
def wait_for_jobs(builder: Any, jobs: Any, count: Any) -> Any:
    """Spin until this many jobs have finished. Jobs are taken in order, so waiting for earlier ones cannot deadlock."""
    waiting, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(waiting)
    builder.position_at_end(waiting)
    finished = builder.load_atomic(builder.gep(jobs, [I64(2)]), "acquire", align=8)
    builder.cbranch(builder.icmp_signed("<", finished, count), waiting, done)
    builder.position_at_end(done)
    return _NOTHING


def block_type(name: str, parameters: dict[str, Any]) -> StructType:
    """Where each argument lies. A struct's fields lie in the block too, and `scratch` has a row for each worker."""
    fields = dict.fromkeys(_HEADER, types.int64)
    for parameter, kind in parameters.items():
        if isinstance(kind, StructType):
            fields |= {f"{parameter}.{field}": each for field, each in kind.fields.items()}
        elif parameter == "scratch":
            fields[parameter] = View(2, *kind.formats)
        elif kind != _JOBS:
            fields[parameter] = kind
    return StructType(f"Block({name})", fields)


def compile_kernel(kernel: Callable[..., None], parameters: dict[str, Any], layout: StructType) -> Any:
    """The kernel as a compiled function of the block's address. Threads beyond `workers` return at once."""

    def call(address: int) -> None:
        """Native only."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = builder.inttoptr(values[0], I64.as_pointer())
        worker = _take_number(builder, layout.pointer_to(context, builder, block, "next_worker"))

        def argument(name: str, kind: Any) -> Any:
            if kind == _JOBS:
                return layout.pointer_to(context, builder, block, "next_job")
            if isinstance(kind, StructType):
                return builder.gep(block, [I64(layout.offsets[f"{name}.{next(iter(kind.fields))}"])])
            value = load_field(context, builder, layout, block, name)
            return row_of(context, builder, layout.fields[name], value, worker) if name == "scratch" else value

        with builder.if_then(builder.icmp_signed("<", worker, load_field(context, builder, layout, block, "workers"))):
            run = context.get_function(kernel, types.none(*parameters.values()))
            run(builder, [argument(name, kind) for name, kind in parameters.items()])
        link_callees(context)
        return context.get_dummy_value()

    builtin(call, lambda address: types.none(types.int64), emit)

    def entry(address: int) -> None:
        call(address)

    return compile_entry(entry, kernel)
