"""The arguments of a step, and their checks."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops import OPS, checks
from ..ops import tensors as t
from ..ops.bans import mask_rule
from ..registry.devices import is_capturing
from .config import Config
from .delivery.transfer import upload
from .output_layer import OutputLayer

#: The layouts of the arguments that a step hands on to the ops.
_LAYOUTS: dict[str, Any] = OPS["rejection_sample"].kinds | OPS["sample"].kinds
_WEIGHT, _HIDDEN = t.Layout("V D", *t.LOGIT_DTYPES), t.Layout("N D", *t.LOGIT_DTYPES)
#: A draft model's logits may be this much narrower than the target's, because models pad their vocabularies.
_MOST_PADDING = 1024
_GROUPS = (("drafts", "row_starts"),)


@dataclass
class StepInputs:
    """The arguments of `Sampler.step`."""

    #: A tensor, or None for a model that only pools.
    logits: Any
    #: A tensor. If the caller gave a list, the step replaces it with one first.
    slots: Any
    mask: Tensor | None = None
    mask_rows: Tensor | None = None
    drafts: Tensor | None = None
    row_starts: Tensor | None = None
    parents: Tensor | None = None
    draft_logits: Tensor | None = None
    draft_columns: Tensor | None = None
    routing: Tensor | None = None
    pooled: Tensor | None = None
    #: With it, `logits` holds hidden states until the plan has computed the logits.
    head: OutputLayer | None = None


_NAMES = tuple(field.name for field in fields(StepInputs))


def checked_inputs(inputs: StepInputs, config: Config, width: int, device: torch.device) -> StepInputs:
    """Refuse wrong types and shapes. Returns the inputs as the ops take them: detached, and with contiguous rows.

    `width` is the number of columns that the logits must have.
    """
    given = {name: getattr(inputs, name) for name in _NAMES if getattr(inputs, name) is not None}
    if inputs.logits is None and list(given) != ["slots", "pooled"]:
        raise ValueError("logits is None, so the step takes pooled and nothing else")
    _check_combination(inputs, config)
    sizes: checks.Sizes = {"R": (config.max_requests, "the Sampler"), "V": (config.vocab_size, "the Sampler")}
    sizes["N"] = inputs.slots.numel(), "slots"
    if inputs.slots.numel() > t.MAX_ROWS:
        raise ValueError(f"slots has {inputs.slots.numel()} rows; the limit is 0 to {t.MAX_ROWS}")
    head = given.pop("head", None)
    for name, tensor in given.items():
        if name == "logits" and head is not None:
            given[name] = _checked_hidden(tensor, head, sizes, device)
        elif name in _LAYOUTS:
            known = sizes | {"V": (width, "the Sampler")} if name == "logits" else sizes
            checks.check_tensor(name, tensor, _LAYOUTS[name], known, device)
            given[name] = tensor if checks.has_dense_rows(name, tensor) else tensor.contiguous()
    checks.check_related_sizes(sizes)
    checks.check_together(given, _GROUPS)
    if "V'" in sizes and inputs.draft_columns is None and (missing := width - sizes["V'"][0]) > _MOST_PADDING:
        raise ValueError(
            f"draft_logits lacks {missing} of the {width} tokens, so the step cannot know which token each column "
            "stands for. Pass draft_columns=DraftVocabulary(...).columns"
        )
    if inputs.logits is not None:
        mask_rule("mask_rows")(given)
        if config.routing:
            _check_rows("routing", inputs.routing, inputs.logits.shape[0], "row of logits", device)
    if inputs.pooled is not None:
        requests = inputs.slots if inputs.drafts is None else inputs.drafts
        _check_rows("pooled", inputs.pooled, requests.shape[0], "request", device)
    given = {name: tensor.detach() if tensor.requires_grad else tensor for name, tensor in given.items()}
    return StepInputs(**given | {"logits": given.get("logits"), "head": head})


def _checked_hidden(hidden: Tensor, head: OutputLayer, sizes: checks.Sizes, device: torch.device) -> Tensor:
    checks.check_tensor("head's weight", head.weight, _WEIGHT, sizes, device)
    checks.check_tensor("hidden", hidden, _HIDDEN, sizes, device)
    return hidden if checks.has_dense_rows("hidden", hidden) else hidden.contiguous()


def _check_combination(inputs: StepInputs, config: Config) -> None:
    check_drafts(inputs.drafts, inputs.parents, config)
    if inputs.draft_logits is not None and inputs.drafts is None:
        raise ValueError("draft_logits also needs drafts")
    if inputs.draft_logits is not None and inputs.parents is not None:
        raise ValueError("a tree is verified by its tokens alone: with parents, pass no draft_logits")
    if inputs.draft_logits is not None and not config.takes_draft_logits:
        raise ValueError(
            "with draft_logits, accepted drafts would not carry this watermark. Leave draft_logits out, so that drafts "
            "are verified by their tokens, or use Watermark('vllm', ..., second_key_share=)"
        )
    if inputs.draft_columns is not None and inputs.draft_logits is None:
        raise ValueError("draft_columns also needs draft_logits: drafts hold the target's ids already")
    if inputs.routing is not None and not config.routing:
        raise ValueError("routing needs a Sampler built with routing=True")


def check_drafts(drafts: Tensor | None, parents: Tensor | None, config: Config) -> None:
    if drafts is None:
        if parents is not None:
            raise ValueError("parents also needs drafts")
        return
    if not isinstance(drafts, Tensor) or drafts.dim() != 2:
        raise TypeError(f"drafts must be a tensor of shape [B, S], not {described(drafts)}")
    if drafts.shape[1] > config.max_drafts:
        raise ValueError(
            f"drafts has {drafts.shape[1]} per request, but the Sampler has max_drafts={config.max_drafts}"
        )


def _check_rows(name: str, tensor: Tensor | None, rows: int, each: str, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor with an entry for each {each}, not {described(tensor)}")
    if tensor.shape[:1] != (rows,):
        raise ValueError(f"{name} must have an entry for each {each}, {rows} in all, but is {described(tensor)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")


def described(value: object) -> str:
    return f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def slot_list(slots: Sequence[int], device: torch.device) -> list[int]:
    """`slots` that were not given as a tensor, as a list of plain ints."""
    if is_capturing(device):
        raise TypeError("slots must be a tensor while a graph is captured: a replay could not read a list again")
    return plain_ints(slots)


def plain_ints(slots: Sequence[int]) -> list[int]:
    """`slot_list` for a caller that knows that no graph is being captured."""
    if type(slots) is list and set(map(type, slots)) <= {int}:
        return slots
    given = values.in_order("slots", slots, "ints")
    if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, given))):
        raise TypeError(f"slots must be a tensor or a list of ints, not {slots!r:.80}")
    return list(map(int, given))


def upload_slots(slots: list[int], device: torch.device) -> Tensor:
    """This does not wait for the device."""
    if not slots or torch.compiler.is_compiling():
        return upload(torch.tensor(slots, dtype=torch.int64, device="cpu"), device)
    try:
        on_host = torch.frombuffer(array("q", slots), dtype=torch.int64)  # Several times quicker than `torch.tensor`.
    except OverflowError:
        raise ValueError("slots holds a number that does not fit in 64 bits") from None
    return on_host if device.type == "cpu" else upload(on_host, device)


def read_on_host(indices: Any) -> list[int] | None:
    """The entries of a vector of indices, or None if it is none or cannot be read without a sync."""
    if type(indices) is Tensor and indices.is_cpu and indices.dtype in t.INDEX_DTYPES and indices.dim() == 1:
        return indices.tolist()
    return None


def check_values(
    inputs: StepInputs, slots: list[int] | None, max_requests: int, taken: Collection[int], is_recorded: bool
) -> None:
    """Check the values that the host can read without a device sync. The ops guard against the others.

    `slots` is the host's copy of the step's slots, if there is one, and `taken` are the slots that hold a request.
    """
    if slots:
        check_slots(slots, max_requests)
        if inputs.row_starts is not None:
            if not is_recorded and (row_starts := read_on_host(inputs.row_starts)) is not None:
                _refuse_repeats(_first_rows(slots, row_starts), taken, "row_starts gives it to several requests")
        elif len(slots) > 1 and len(set(slots)) < len(slots):
            _refuse_repeats(slots, taken, "without drafts, only a request's last row names it")
    if inputs.mask_rows is not None and not is_recorded and (mask_rows := read_on_host(inputs.mask_rows)) is not None:
        _check_mask_rows(mask_rows, inputs.slots.shape[0])


def check_slots(slots: list[int], max_requests: int) -> None:
    """The ops would take a slot beyond the tables for padding, and its request would then never get a token."""
    if slots and (highest := max(slots)) >= max_requests:
        raise ValueError(f"slots holds {highest}, but the Sampler has max_requests={max_requests}. Padding is -1")


def _first_rows(slots: list[int], row_starts: list[int]) -> list[int]:
    """Each request's slot, which its first row names."""
    if row_starts != sorted(row_starts):
        raise ValueError(f"row_starts must not decrease, but is {row_starts!r:.80}")
    return [slots[first] for first, end in pairwise(row_starts) if 0 <= first < min(end, len(slots))]


def _refuse_repeats(slots: list[int], taken: Collection[int], rule: str) -> None:
    if (repeated := _repeated([slot for slot in slots if slot in taken])) is not None:
        raise ValueError(f"slots holds {repeated} more than once: {rule}")


def _check_mask_rows(mask_rows: list[int], num_rows: int) -> None:
    if mask_rows and (highest := max(mask_rows)) >= num_rows:
        raise ValueError(f"mask_rows holds {highest}, but the step has {num_rows} rows. An unused mask has -1")
    if (repeated := _repeated([row for row in mask_rows if row >= 0])) is not None:
        raise ValueError(f"mask_rows holds {repeated} more than once: combine that row's masks with &")


def _repeated(numbers: list[int]) -> int | None:
    return Counter(numbers).most_common(1)[0][0] if len(set(numbers)) < len(numbers) else None
