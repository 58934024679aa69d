"""Faults made from the ops' signatures, by rule. Each wraps a right implementation and spoils one thing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations, permutations

import torch

from portable_sampling.decode.config import MAX_LIST
from portable_sampling.ops import OPS, examples
from portable_sampling.ops.nested import named_tensors
from portable_sampling.ops.suffix_drafts import MAX_DEPTH
from portable_sampling.ops.suffix_store import MAX_TOTAL
from portable_sampling.ops.tensors import MAX_DRAFTS, MAX_ROWS, MAX_VOCAB, Layout
from portable_sampling.values import MAX_LEN
from portable_sampling_conformance.harness.axes import axis_of, size_of, tensors_by_path
from portable_sampling_conformance.harness.dimensions import layouts_of
from portable_sampling_conformance.harness.placement import map_named

#: The largest legal value, by the `Sampler`'s limits. An integer that is not here is a token id.
LARGEST = {
    **dict.fromkeys(("slots", "rows", "mask_rows", "row_starts"), MAX_ROWS),
    **dict.fromkeys(("lengths", "prompt_lengths", "max_lengths", "min_lengths", "positions", "counts"), MAX_LEN - 1),
    **dict.fromkeys(("thinking_budgets", "thinking_opened", "reach", "longest", "ngram_size"), MAX_LEN - 1),
    **dict.fromkeys(("penalty_last_n", "dry_last_n", "dry_allowed_length", "ngram_window"), MAX_LEN - 1),
    **dict.fromkeys(("num_bias", "num_allowed", "num_stop_ids", "num_stop_entries", "num_bad_words"), MAX_LIST),
    **dict.fromkeys(("num_tokens", "parents", "max_drafts"), MAX_DRAFTS + 1),
    **dict.fromkeys(("store_index", "store_total"), MAX_TOTAL),
    **dict.fromkeys(("mask", "seen", "dry_breakers"), 2**32 - 1),
    "bad_word_offsets": MAX_LIST,
    "max_depth": MAX_DEPTH,
    "seeds": 2**64 - 1,
    "finish": 3,
    "stops_while_thinking": 1,
}
#: The argument whose range each integer result has, where it is not a token id.
RESULTS = {
    "gather_inputs": {"result[1]": "positions", "result[2]": "slots"},
    "begin_step": {"result[0]": "slots", "result[1]": "positions"},
    "end_step": {"result[1]": "num_tokens", "result[2]": "finish"},
    "accept_drafts": {"result[1]": "num_tokens"},
    "accept_tree": {"result[1]": "num_tokens", "result[2]": "rows"},
    "rejection_sample": {"result[1]": "num_tokens"},
    "sampling_mask": {"result": "mask"},
}
#: The value at which a slot's setting does nothing.
OFF = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition", "window_repetition"), 1),
    **dict.fromkeys(("top_k", "min_p", "frequency", "presence", "window_frequency", "window_presence"), 0),
    **dict.fromkeys(("num_bias", "num_allowed", "min_lengths", "num_stop_ids", "num_stop_entries", "num_bad_words"), 0),
    **dict.fromkeys(("penalty_last_n", "dry_multiplier", "ngram_size", "top_n_sigma", "xtc_probability"), 0),
    "thinking_budgets": -1,
    "stops_while_thinking": 1,
}
#: Other values to which small differences may be lost.
NEUTRAL = [("temperature", 0), ("bias_values", 0), ("dry_base", 1), ("xtc_threshold", 0), ("min_token_prob", 0)]
#: The options of a whole call, and the arguments that go with each.
CALL_OPTIONS = {
    "mask": ("mask", "mask_rows"),
    "drafts": ("drafts", "row_starts", "parents"),
    "draft_logits": ("draft_logits", "draft_columns"),
    "store_tokens": ("store_tokens", "store_index", "store_total"),
    **{name: (name,) for name in ("forced", "parents", "draft_columns", "think_close", "excluded_ids", "max_lengths")},
    **{name: (name,) for name in ("finish", "scaled", "drafting", "pooled", "reach", "longest")},
}
# A cap of 65,535 on these shows only after a repeat of that length, which takes too long to search for.
REPEAT_LENGTHS = ("dry_allowed_length", "ngram_size", "longest")
SIZES = {"N": (64, 256), "B": (64, 256), "V": (30_000, 2**17), "R": (256, 4096), "L": (2**17,)}
# A larger table has rows that were never touched, and copying it would cost more than the case.
MOST_COPIED = 2**23


@dataclass(frozen=True, eq=False)
class Fault:
    op: str
    kind: str
    name: str
    #: Given the arguments and a right call's result: whether the fault could show on that call.
    may_show: Callable
    #: Given the right function and the arguments: the faulty call.
    call: Callable


def by_name(given):
    return given | {path.rpartition(".")[2]: tensor for path, tensor in tensors_by_path(given).items()}


def replaced(given, name, value):
    if name in given:
        return given | {name: value}
    return map_named(given, lambda path, tensor: value if path.endswith(f".{name}") else tensor)


# What may happen to a value.


def narrowed(bits, largest, values):
    """Ids and counts keep their sign, and values that are not legal stay, so that only legal input shows the fault."""
    low_bits = values & (1 << bits) - 1
    return low_bits if largest >= 2**32 - 1 else torch.where((values > 0) & (values <= largest), low_bits, values)


def capped(bits, largest, values):
    return torch.where(values <= largest, values.clamp(max=2**bits - 1), values)


def rounded(dtype, values):
    """Not to infinity, which is easier to see."""
    return torch.where(values.abs() < 60_000, values.to(dtype).to(values.dtype), values)


def lost_near(off, distance, values):
    return values.masked_fill((values - off).abs() < distance, off)


def spoilers(name, is_float):
    """(kind, description, function of the values)"""
    if is_float:
        for dtype in (torch.float16, torch.bfloat16):
            yield "rounded to a smaller float", f"in {str(dtype).removeprefix('torch.')}", partial(rounded, dtype)
        return
    largest = LARGEST.get(name, MAX_VOCAB - 1)
    for bits in (bits for bits in (8, 15, 16, 24, 32) if 2**bits <= largest):
        yield "kept in too few bits", f"in {bits} bits", partial(narrowed, bits, largest)
        if largest < 2**32 - 1 and (bits == 8 or (bits == 16 and name not in REPEAT_LENGTHS)):
            yield "capped", f"capped at {2**bits - 1}", partial(capped, bits, largest)


def small_as_off(name, is_float):
    for off in (value for other, value in (*OFF.items(), *NEUTRAL) if other == name):
        for distance in (1e-2, 1e-4) if is_float else (1.5,) * (name != "stops_while_thinking"):
            yield (
                "small values taken as off",
                f"within {distance:g} of {off} is {off}",
                partial(lost_near, off, distance),
            )


# Faults in one argument or result.


def spoiled_argument(name, spoil, given):
    """None if the fault leaves it as it is."""
    value = by_name(given).get(name)
    if value is None or (isinstance(value, torch.Tensor) and value.numel() > MOST_COPIED):
        return None
    if not isinstance(value, torch.Tensor):
        changed = spoil(torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)).item()
        return None if changed == value else changed
    changed = spoil(value)
    return changed if ((changed != value) & (value == value)).any() else None


def with_argument(op, name, spoil, right, given):
    """What the op does not write stays as it was."""
    if (changed := spoiled_argument(name, spoil, given)) is None:
        return right(**given)
    if name not in OPS[op].writes:
        return right(**replaced(given, name, changed))
    before = changed.clone()
    result = right(**given | {name: changed})
    given[name].copy_(torch.where(changed == before, given[name], changed))
    return result


def with_written(name, spoil, right, given):
    if given.get(name) is None or given[name].numel() > MOST_COPIED:
        return right(**given)
    before, result = given[name].clone(), right(**given)
    is_written = given[name] != before
    if name == "logits":  # As when a row is stored whole.
        is_written = is_written.any(1, keepdim=True)
    given[name].copy_(torch.where(is_written, spoil(given[name]), before))
    return result


def with_result(path, spoil, right, given):
    result = right(**given)
    tensor = dict(named_tensors(result, "result"))[path]
    tensor.copy_(spoil(tensor))
    return result


def value_faults(op):
    for name, kind in layouts_of(op).items():
        if kind is bool:
            continue
        is_float = kind.dtypes[0].is_floating_point if isinstance(kind, Layout) else kind is float
        for fault_kind, how, spoil in (*spoilers(name, is_float), *small_as_off(name, is_float)):

            def changes(given, _, name=name, spoil=spoil):
                return spoiled_argument(name, spoil, given) is not None

            yield Fault(op, fault_kind, f"reads {name} {how}", changes, partial(with_argument, op, name, spoil))
            if name in OPS[op].writes and fault_kind != "small values taken as off":
                yield Fault(op, fault_kind, f"writes {name} {how}", changes, partial(with_written, name, spoil))
    example = examples.arguments(OPS[op], examples.batch(64), examples.Variant(), torch.device("cpu"))
    for path, tensor in named_tensors(OPS[op].reference(**example), "result"):
        for fault_kind, how, spoil in spoilers(RESULTS.get(op, {}).get(path), tensor.is_floating_point()):

            def changes(_, result, path=path, spoil=spoil):
                return spoiled_argument(path, spoil, dict(named_tensors(result, "result"))) is not None

            yield Fault(op, fault_kind, f"gives {path} {how}", changes, partial(with_result, path, spoil))


# One option ignored when another is set.


def is_set(name, given):
    """By slot for a slot's setting, and else for the whole call."""
    value = by_name(given).get(name)
    return (
        value != OFF[name]
        if name in OFF and value is not None
        else torch.tensor(value is not None and value is not False)
    )


def are_both_set(ignored, other, given, _):
    return bool((is_set(ignored, given) & is_set(other, given)).any())


def with_option_ignored(op, ignored, other, right, given):
    if not are_both_set(ignored, other, given, None):
        return right(**given)
    if ignored in OFF:
        return right(
            **replaced(given, ignored, by_name(given)[ignored].masked_fill(is_set(other, given), OFF[ignored]))
        )
    dropped = [name for name in CALL_OPTIONS[ignored] if name in OPS[op].defaults]
    return right(**{name: value for name, value in given.items() if name not in dropped})


def option_faults(op):
    options = [name for name in layouts_of(op) if name in OFF or (name in CALL_OPTIONS and name in OPS[op].defaults)]
    for ignored, other in permutations(options, 2):
        name, both = f"ignores {ignored} when {other} is set", partial(are_both_set, ignored, other)
        yield Fault(op, "ignored beside another option", name, both, partial(with_option_ignored, op, ignored, other))


# Wrong only where two sizes, or a size and a dtype, meet.


def dtype_of(op, allowed, given):
    layouts = layouts_of(op)
    return next(t.dtype for name, t in given.items() if getattr(layouts.get(name), "dtypes", ()) == allowed)


def extent(op, axis, given):
    layouts, values = layouts_of(op), by_name(given)
    for name, value in values.items():
        if value is not None and axis in (dims := [dim for dim, _ in getattr(layouts.get(name), "dims", ())]):
            return value.shape[dims.index(axis)] - (name == "row_starts")
    return given.get("vocab_size", 0) if axis == "V" else 0


def conditions(op):
    """(what it is about, its description, its test)"""
    required = [
        kind for name, kind in OPS[op].kinds.items() if isinstance(kind, Layout) and name not in OPS[op].defaults
    ]
    for allowed in dict.fromkeys(layout.dtypes for layout in required if len(layout.dtypes) > 1):
        for dtype in allowed:
            yield (
                allowed,
                str(dtype).removeprefix("torch."),
                lambda given, a=allowed, d=dtype: dtype_of(op, a, given) == d,
            )
    axes = {dim for kind in layouts_of(op).values() for dim, _ in getattr(kind, "dims", ())}
    for axis in (axis for axis in SIZES if axis in axes - {"B" if "N" in axes else None}):
        for size in SIZES[axis]:
            yield axis, f"{axis} > {size}", lambda given, axis=axis, size=size: extent(op, axis, given) > size


def with_last_rows_undone(op, holds, right, given):
    """The last third of the batch is left as it was, or gets zeros for a result."""
    if not holds(given, None):
        return right(**given)
    first = 2 * (size_of(op, given, "N") or size_of(op, given, "B")) // 3
    if "logits" in OPS[op].writes:
        before = given["logits"][first:].clone()
        right(**given)
        given["logits"][first:] = before
        return None
    if OPS[op].writes:
        return right(**given | {"slots": given["slots"].masked_fill(torch.arange(len(given["slots"])) >= first, -1)})
    result = right(**given)
    path, tensor = next(named_tensors(result, "result"))
    tensor[2 * size_of(op, given, axis_of(op, path)) // 3 :] = 0
    return result


def size_faults(op):
    for (about, one, first), (other_about, other, second) in combinations(conditions(op), 2):
        if about != other_about:

            def holds(given, _, first=first, second=second):
                return first(given) and second(given)

            name = f"is wrong with {one} and {other}"
            yield Fault(
                op, "wrong where two sizes or dtypes meet", name, holds, partial(with_last_rows_undone, op, holds)
            )


def faults_of(op):
    return [*value_faults(op), *option_faults(op), *size_faults(op)]
