"""One small batch that uses every feature. Verification and warm-up take each op's arguments from it by name."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .catalog import Arguments, Op
from .coarse_copy import CoarseCopy
from .history import bincount
from .marks import SGLANG, VLLM
from .nested import map_tensors
from .rows import example_ids
from .state import BIAS_FIELDS, STATE_FIELDS, SlotState
from .stream import gumbel
from .tensors import LOGIT_DTYPES, Layout, words_for

VECTOR = 16  # Kernels specialize on addresses and sizes that are multiples of this.
#: The arguments of `sample_and_score` that ask for side outputs of the processed logits.
SIDE_OUTPUTS = ("modes", "sampling_mask")
#: The stage that counts as a rare argument of the ops which take a state, because it has kernels of its own.
SOFT_CAP = "soft_cap"
#: Optional arguments that few calls pass, and that need kernels of their own.
RARE = ("parents", "draft_columns", "top_p_over", "repeated_after", "block", "marks", *SIDE_OUTPUTS)
#: By op: the arguments that are rare in it, although other ops get them all the time.
_ALSO_RARE = {"sample_and_score": ("draft_logits",), "apply_top_k_top_p": ("min_p",)}
#: The rare arguments that come together in a call with drafts: those of a tree, a draft model and a reduced one.
WITH_DRAFTS = tuple(map(frozenset, (["parents"], ["draft_logits"], ["draft_logits", "draft_columns"])))
#: The arguments of `screen_logits` that say what its logits are computed from.
OUTPUT_LAYER = ("hidden", "weight", "bias", "scale", *CoarseCopy._fields)


@dataclasses.dataclass(frozen=True)
class Variant:
    """The properties of a call that may select another compiled kernel."""

    dtype: torch.dtype = torch.float32
    draft_dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int64
    aligned: bool = True
    optional: bool = True
    #: The op's rare arguments that are given too.
    rare: Collection[str] = ()


def dtype_of(given: Arguments) -> torch.dtype:
    """The `Variant.dtype` of a call that has logits. If the call computes them, it is the dtype of the weights."""
    dtype: torch.dtype = given["weight" if "weight" in given else "logits"].dtype
    return dtype


def rare_arguments(op: Op) -> set[str]:
    in_state = {SOFT_CAP} if "state" in op.kinds else set()
    return in_state | (op.defaults.keys() & {*RARE, *_ALSO_RARE.get(op.name, ())})


def rare_in_call(op: Op, given: Arguments) -> frozenset[str]:
    """The rare arguments that this call has."""
    present = {name for name in op.defaults.keys() & given.keys() if given[name] is not op.defaults[name]}
    return frozenset(rare_arguments(op) & {*present, *(_soft_cap_of(given["state"]) if "state" in given else ())})


def soft_caps(count: int) -> Tensor:
    """A soft cap for each slot. None is so low that rounding would decide which logits of an example tie."""
    return torch.tensor([4.0, 0.0, 24.0, 5.0], dtype=torch.float32, device="cpu").repeat(count)[:count].clone()


def _soft_cap_of(state: SlotState) -> Arguments:
    """The part of `state.stages` that is the soft cap."""
    return {name: tables for name, tables in (state.stages or {}).items() if name == SOFT_CAP}


def rare_groups(op: Op, groups: Iterable[Collection[str]]) -> list[frozenset[str]]:
    """The distinct parts of these groups of arguments that are rare arguments of the op."""
    return list(filter(None, dict.fromkeys(frozenset(rare_arguments(op).intersection(group)) for group in groups)))


def rare_in_steps(always: Collection[str], drafts: bool) -> list[frozenset[str]]:
    """The groups of rare arguments of a sampler. `always` names those that it passes with or without drafts."""
    return [group.union(always) for group in (frozenset[str](), *(WITH_DRAFTS if drafts else ()))]


def variants(
    op: Op, dtypes: Iterable[torch.dtype], draft_dtypes: Iterable[torch.dtype], rare: Iterable[Collection[str]] = ()
) -> Iterator[Variant]:
    """Yield every variant of an op that a call can reach with these dtypes and these groups of rare arguments."""
    own = dict.fromkeys(dtypes) if "logits" in op.kinds else [torch.float32]
    drafts = dict.fromkeys(draft_dtypes) if "draft_logits" in op.kinds else [torch.float32]
    optional, groups = (True, False) if op.defaults else (True,), rare_groups(op, rare)
    for fields in itertools.product(own, drafts, (torch.int64, torch.int32), (True, False), optional):
        yield (variant := Variant(*fields))
        if variant.optional:
            yield from (dataclasses.replace(variant, rare=group) for group in groups)


def batch(vocab_size: int) -> Arguments:
    """Make five requests on the CPU.

    The first uses every feature and has two drafts. The second is greedy, the third is padding, the fourth uses only
    top-p and the fifth uses top-k.
    """

    def ids(values: object) -> Tensor:
        return example_ids(vocab_size, values)

    def ints(*values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    def floats(*values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32)

    noise = gumbel(1, 0, 0, torch.arange(vocab_size)).float()
    logits = torch.stack([2 * noise.roll(131 * row) for row in range(8)])
    logits[:, ids([1, 2, 3, 4, 5])] = logits.max() - floats(0.5, 0.0, 0.25, 0.75, 0.125)
    mask = torch.full((2, words_for(vocab_size)), -1, dtype=torch.int32)
    mask[:, ::3] = 0x55555555
    schemes = ints(VLLM, SGLANG, VLLM, VLLM, 0, VLLM, SGLANG, 0)
    values: Arguments = {
        "logits": logits,
        "slots": torch.tensor([2, 2, 2, 0, 0, -1, 3, 1]),
        "slots [B]": torch.tensor([2, 0, -1, 3, 1]),
        "positions": torch.tensor([4, 5, 6, 3, 4, 0, 5, 2]),
        "drafts": torch.cat([ids([[3, 5], [2, 2]]), ints(*[[-1, -1]] * 3)]).long(),
        "parents": torch.tensor([[-1, -1], *[[-1, 0]] * 4]),
        "row_starts": torch.tensor([0, 3, 5, 6, 7, 8]),
        "draft_logits": logits.view(4, 2, vocab_size).flip(0) * 0.75,
        "draft_columns": torch.arange(vocab_size, dtype=torch.int32).flip(0) - 1,
        "mask": mask,
        "rows": torch.tensor([3, 0]),
        "mask_rows": torch.tensor([3, 0]),
        "forced": torch.tensor([-1, -1, vocab_size - 1, -1, -1, -1, -1, -1]),
        "marks": (torch.arange(64).view(8, 8) * 0x9E3779B1).int().index_copy(1, torch.tensor([0]), schemes[:, None]),
        "sampled": ids([3, 5, 1, 2, 4, 0, 7, 8]).long(),
        "tokens": ids(range(8)).long(),
        "tokens [B, n]": ids([[3, 3, 9]] * 5).long(),
        "num_tokens": torch.tensor([3, 2, 1, 0, 1]),
        "token_ids": ids([[1, 9]] * 8).long(),
        "block": True,
        "k": min(3, vocab_size),
        "temperature": floats(0.0, 1.5, 0.8, 1.0),
        "seeds": torch.tensor([1, -2, 2**62 + 3, 4]),
        "top_k": torch.tensor([0, 5, 20, 0]),
        "top_p": floats(1.0, 1.0, 0.9, 0.8),
        "min_p": floats(0.0, 0.0, 0.01, 0.0),
        "top_p_over": ints(0, 1, 2, 1),
        "repetition": floats(1.5, 1.0, 1.1, 1.0),
        "frequency": floats(0.25, 0.0, 0.2, 0.0),
        "presence": floats(0.0, 0.0, 0.3, 0.0),
        "seen": torch.zeros((4, words_for(vocab_size)), dtype=torch.int32),
        "counts": torch.zeros((4, vocab_size), dtype=torch.int32),
        "bias_ids": ids([[4, 0]] * 4),
        "bias_values": floats(*[[0.5, -1.0]] * 4),
        "num_bias": ints(0, 0, min(2, vocab_size // 1000), 1),
        "allowed_ids": ids([[1, 4, 9]] * 4),
        "num_allowed": ints(0, 3, 0, 0),
        "min_lengths": ints(4, 0, 6, 0),
        "stop_ids": ids([[5, 6]] * 4),
        "num_stop_ids": ints(2, 0, 1, 0),
        "bad_word_ids": ids([[1, 2, 3, 4]] * 4),
        "bad_word_offsets": ints(*[[0, 1, 4]] * 4),
        "num_bad_words": ints(1, 0, 2, 0),
        "history": ids([[1, 6, 2, 2, 7, 0, 0, 0]] * 4),
        "prompt_lengths": ints(2, 2, 1, 2),
        "lengths": ints(3, 2, 4, 5),
    }
    tables = (values[name] for name in ("history", "prompt_lengths", "lengths", "seen", "counts"))
    bincount(torch.arange(4), *tables)
    return values


def arguments(op: Op, values: Arguments, variant: Variant, device: torch.device) -> Arguments:
    """Make new arguments for one op on the device, with the values of a `batch`."""
    return placed(op, with_own_example(op, values, values["logits"].shape[1]), variant, device)


def on_cpu() -> AbstractContextManager[object]:
    """Make the CPU the default device. That slows every torch call, so it is done only if an engine has set another."""
    return nullcontext() if torch.empty(0).device.type == "cpu" else torch.device("cpu")


def with_own_example(op: Op, values: Arguments, vocab_size: int) -> Arguments:
    """The values of a `batch`, with those that the op adds or replaces."""
    with on_cpu():
        return values if op.example is None else values | op.example(vocab_size)


def placed(op: Op, values: Arguments, variant: Variant, device: torch.device) -> Arguments:
    """Pick the op's arguments from the values, and copy them to the device in the variant's dtypes and layout."""
    given: Arguments = {}
    for name, kind in op.kinds.items():
        if name in op.defaults and not (name in variant.rare if name in rare_arguments(op) else variant.optional):
            continue
        if isinstance(kind, Layout):
            key = f"{name} {kind.shape}"
            given[name] = _place(name, values[key if key in values else name], kind, variant, device)
        elif kind is SlotState:
            fields = STATE_FIELDS if variant.optional else ("temperature", "seeds")
            stages = dict(values.get("stages", {}))
            if SOFT_CAP in variant.rare:
                stages[SOFT_CAP] = {"soft_cap": soft_caps(len(values["seeds"]))}
            state = SlotState(**{field: values[field] for field in fields}, stages=stages)
            given[name] = map_tensors(state, lambda table: table.to(device, copy=True))
        elif name in values:
            given[name] = values[name]
    if "mask" in given and not {"rows", "mask_rows"} & given.keys():
        given["mask"] = given["mask"].repeat(4, 1)[: len(values["logits"])]
    if op.name == "end_step" and "row_starts" not in given:  # A step without drafts may take its own kernel.
        given["tokens"] = given["tokens"][:, :1]
    return given


def feature_mixes(given: Arguments) -> Iterator[Arguments]:
    """Yield the call itself, and then variations of it that may take other kernels.

    If the call's state has cuts, the variations have no feature, only the cuts, everything except the cuts, and
    only the biases. That last one has a list but never gets a rule. They all keep the call's soft cap.
    """
    yield given
    if isinstance(state := given.get("state"), SlotState) and state.top_k is not None:
        wanted = ["logits", "slots", "positions", "modes", "sampling_mask", "marks", *OUTPUT_LAYER]
        if "draft_logits" in given:
            wanted += ["drafts", "row_starts", "draft_logits", "draft_columns", "block"]
        required = {name: given[name] for name in wanted if name in given}
        cuts = {name: getattr(state, name) for name in ("top_k", "top_p", "min_p")}
        plain = SlotState(temperature=state.temperature, seeds=state.seeds, stages=_soft_cap_of(state))
        for features in ({}, cuts):
            yield required | {"state": dataclasses.replace(plain, **features)}
        yield given | {"state": dataclasses.replace(state, top_k=None, top_p=None, min_p=None)}
        biases = {name: getattr(state, name) for name in BIAS_FIELDS}
        yield required | {"state": dataclasses.replace(plain, **biases)}


def _place(name: str, tensor: Tensor, layout: Layout, variant: Variant, device: torch.device) -> Tensor:
    dtype, width = tensor.dtype, tensor.shape[-1]
    if dtype in LOGIT_DTYPES and len(layout.dtypes) > 1:
        dtype = variant.dtype
    elif len(layout.dtypes) > 1:
        dtype = variant.index_dtype
    else:
        (dtype,) = layout.dtypes
    if name == "draft_logits":  # A drafter's vocabulary may be aligned when the target's is not.
        dtype, width = variant.draft_dtype, width // VECTOR * VECTOR or width
    offset = 0 if variant.aligned else 1
    # Padding aligns the rows of logits whatever the vocabulary's size, and such rows may run another kernel.
    padding = -width % VECTOR if name in ("logits", "gradient") and variant.aligned else 0
    buffer = torch.empty((*tensor.shape[:-1], offset + width + padding), dtype=dtype, device=device)
    return buffer[..., offset : offset + width].copy_(tensor[..., :width])
