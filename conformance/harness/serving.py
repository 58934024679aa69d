"""What an engine needs of every op besides right answers."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator

import torch

from portable_sampling import Ops, SlotState
from portable_sampling.ops import state as fields_of
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.examples import OUTPUT_LAYER
from portable_sampling.ops.nested import named_tensors

from ..inputs.batches import Shape
from ..probes import numba_calls
from ..probes.graphs import TAPE, capture
from ..probes.launches import Launch, watching_launches
from ..probes.native_writes import NativeWrites
from ..probes.syncs import watching_syncs
from .context import CaseContext
from .outcomes import Failure, Skip, located
from .placement import DENSE, Placement

_FEATURES = (
    *(("top_k",), ("top_p",), ("min_p",)),
    *(fields_of.PENALTY_FIELDS, fields_of.BIAS_FIELDS, fields_of.ALLOWED_FIELDS, fields_of.MIN_TOKENS_FIELDS),
    fields_of.BAD_WORD_FIELDS + fields_of.HISTORY_FIELDS,
)

Make = Callable[[Shape, str], Arguments]
Variants = dict[str, list[dict[str, str]]]

_SHAPE = Shape(vocab=1040, rows=12, dtype=torch.bfloat16)

_NATIVE = (
    "the op's results are right, but it runs native code that torch does not see, and this device has no graphs that "
    "could record it. To have this case run, wrap the native call in `torch.library.custom_op`, and list the tensors "
    "that it writes in `mutates_args`"
)
_ONLY_IN_A_GRAPH = (
    "A direct call with these inputs is right. A graph repeats only the device's work, so the op must not compute on "
    "the host or keep copies of its arguments, and native code must launch on torch's current stream."
)


def _shape(context: CaseContext, few_rows: int) -> Shape:
    if context.ops.backend == "reference":
        raise Skip("the reference is a definition, and not for serving")
    return dataclasses.replace(_SHAPE, rows=context.scaled(_SHAPE.rows, few_rows))


def no_host_sync(make: Make, context: CaseContext) -> None:
    """The result is checked too: a backend may take another path here than it usually does on a CPU."""
    shape = _shape(context, 1 if context.settings.quick else 2)
    call = getattr(context.ops, context.op)
    for optional in (True,) if context.settings.quick else (True, False):
        given = make(dataclasses.replace(shape, optional=optional), "sync")
        placed = context.place(context.op, given)
        if context.device.type != "cpu":  # Compiling and loading a kernel may wait.
            call(**placed.arguments)
        for _ in range(2):  # Only a first call may make constants and scratch space.
            placed.refill(given)
            with watching_syncs(context.device) as found:
                result = call(**placed.arguments)
            if not found:
                break
        else:
            raise Failure(f"host sync: {found[0]}")
        context.assert_matches(context.op, given, context.collect(context.op, placed, result))


def graph_replay(make: Make, context: CaseContext) -> None:
    """Capture with one batch, and replay with others at the same addresses."""
    shape = _shape(context, 2)
    first = make(shape, "capture")
    placed = context.place(context.op, first)
    call = functools.partial(getattr(context.ops, context.op), **placed.arguments)
    with watching_launches(lambda launch: None) if context.is_slow else contextlib.nullcontext():
        call()
    placed.refill(first)
    result, replay, means = capture(call, context.device)
    context.remark = f"replayed from {means}"
    for turn in range(context.scaled(3, 1)):
        other = make(shape, f"replay {turn}")
        given = other | {name: value for name, value in first.items() if not any(named_tensors(value, name))}
        placed.refill(given)
        try:
            replay()
        except (RuntimeError, IndexError) as error:
            _rule_out_other_causes(context, first, given, means)
            raise Failure(f"replaying {means} with other inputs raised: {error}") from None
        try:
            context.assert_matches(context.op, given, context.collect(context.op, placed, result))
        except Failure as failure:
            problem = context.explained(failure)
            _rule_out_other_causes(context, first, given, means)
            replayed = Failure(f"after replaying {means} with other inputs, {problem}\n{_ONLY_IN_A_GRAPH}")
            replayed.has_inputs = True
            raise replayed from None


def _rule_out_other_causes(context: CaseContext, first: Arguments, given: Arguments, means: str) -> None:
    """A replay also goes wrong if the op is wrong anyway, or if it runs native code, which a tape cannot record."""
    context.check(context.op, **given)
    if means != TAPE:
        return
    watcher, is_native = NativeWrites(), False
    for arguments in (first, given):
        placed = context.place(context.op, arguments).arguments
        is_native = watcher.during(functools.partial(getattr(context.ops, context.op), **placed), placed)
    if is_native:
        raise Skip(_NATIVE)


def results_outlive(make: Make, context: CaseContext) -> None:
    """A result is not a view of scratch space, and a call leaves nothing behind for the next."""
    shape = dataclasses.replace(_SHAPE, rows=context.scaled(_SHAPE.rows, 1))
    batches = [make(shape, label) for label in ("earlier", "later")]
    placed = [context.place(context.op, given) for given in batches]
    results = [getattr(context.ops, context.op)(**each.arguments) for each in placed]
    for which, given, each, result in zip(("first", "second"), batches, placed, results, strict=True):
        with located(f"after two calls, in the {which} one's result, "):
            context.assert_matches(context.op, given, context.collect(context.op, each, result))


def no_late_compile(make: Make, context: CaseContext) -> None:
    """After `warm_up`, no batch size, parameter, index type or alignment needs a kernel that is not there yet."""
    first = context.place(context.op, make(dataclasses.replace(_shape(context, 1), vocab=300), "first"))
    with _variants(context.ops):  # A backend may import its compiler only now.
        getattr(context.ops, context.op)(**first.arguments)
    warmed = _warm_up(context.ops)
    graphs, launched = _torch_graphs(), False
    for shape, placement in _later_calls():
        arguments = make(shape, "late")
        if arguments.get("k"):  # Among them 33 and 48, which outgrow a block of 32.
            arguments["k"] = shape.listed - 1
        placed = context.place(context.op, arguments, placement)
        with _variants(context.ops) as used, numba_calls.watching_compiles() as compiles:
            for given in _each_feature_alone(placed.arguments):
                getattr(context.ops, context.op)(**given)
        call = f"a call with {shape.rows} rows, {shape.drafts} drafts and lists of {shape.listed}"
        if _torch_graphs() != graphs:
            raise Failure(f"late compile: after warm_up, {call} made torch.compile compile again")
        if compiles:
            raise Failure(f"late compile: after warm_up, {call} made Numba {compiles[0]}")
        for kernel, variants in used.items():
            launched = True
            if new := [variant for variant in variants if variant not in warmed.get(kernel, [])]:
                raise Failure(f"late compile: after warm_up, {call} needs {kernel}{_news(new[0], warmed.get(kernel))}")
    if not launched and not graphs:
        raise Skip("the op uses neither Triton, Numba nor torch.compile, so there is no compile to watch")


def _each_feature_alone(given: Arguments) -> Iterator[Arguments]:
    """The call; and if it has a `SlotState`, the call with one feature at a time, since kernels specialize on them."""
    yield given
    if (state := given.get("state")) is None:
        return
    bare = {name: given[name] for name in ("logits", "slots", "positions", *OUTPUT_LAYER) if name in given}
    bare["state"] = SlotState(temperature=state.temperature, seeds=state.seeds)
    for fields in _FEATURES:
        yield bare | {"state": dataclasses.replace(bare["state"], **{name: getattr(state, name) for name in fields})}
    for names in (("mask", "mask_rows"), ("drafts", "row_starts"), ("forced",)):
        yield bare | {name: given[name] for name in names if name in given}


def _later_calls() -> Iterator[tuple[Shape, Placement]]:
    change = functools.partial(dataclasses.replace, _SHAPE)
    yield change(rows=1, drafts=1), DENSE
    yield change(rows=16, listed=16, history=32, runs=(1,)), DENSE
    yield change(rows=17, listed=34, index_dtype=torch.int32), DENSE
    yield change(rows=2, drafts=16, listed=49), Placement(padding=3, offset=1)
    yield change(rows=3, dtype=torch.float32), Placement(padding=16)
    yield change(rows=5), Placement(offset=1)
    yield change(rows=33, optional=False), DENSE
    yield change(rows=300), DENSE


def _news(variant: dict[str, str], known: list[dict[str, str]] | None) -> str:
    if not known:
        return ", which warm_up never launched"
    nearest = min(known, key=lambda other: len(variant.items() - other.items()))
    changes = (f"{name} = {value} (was {nearest.get(name)})" for name, value in variant.items() - nearest.items())
    return f" with {', '.join(sorted(changes))}"


@contextlib.contextmanager
def _variants(ops: Ops) -> Iterator[Variants]:
    """Simulated kernels are noted and not run: with no host sync, their results cannot change what is launched."""
    found: Variants = {}

    def note(name: str, variant: dict[str, str]) -> None:
        found.setdefault(name, []).append(variant)

    def watch(launch: Launch) -> object:
        note(launch.name, launch.variant())
        return launch.run() if ops.evidence == "device" else None

    with watching_launches(watch), numba_calls.watching_calls(note):
        yield found


@functools.lru_cache(maxsize=1)
def _warm_up(ops: Ops) -> Variants:
    with _variants(ops) as found:
        ops.warm_up(_SHAPE.vocab, _SHAPE.dtype, training=True, head=True, watermark=True)
    return found


def _torch_graphs() -> int:
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0
