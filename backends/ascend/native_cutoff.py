"""Top-k and top-p with torch_npu's `npu_top_k_top_p`.

The operator splits ties at top-p's boundary, and knows nothing of temperatures, greedy rows or padding. So it only
finds each row's cutoff, and we ban what lies below that.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from portable_sampling import Preparable
from portable_sampling.batched.slots import setting, temperature_of
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, LARGEST, clean

from ..eager.host_or_device import chunks
from ..eager.tiles import scores_of
from ..triton_backend import Functions

_LARGEST_K = 1024  # The operator documents no larger one.


def with_native_cutoff(kernels: Functions, fuses: Collection[str]) -> Functions:
    """The Triton ops, changed so that every draw with top-k or top-p gets its cutoff from the native operator."""
    functions = dict(kernels)
    for name in ("sample", "sample_and_score"):
        if isinstance(fused := kernels.get(name), Preparable):
            rest = [stage for stage in fused.fuses or fuses if stage not in ("top_p_over", "top_k_top_p")]
            functions[name] = Preparable(fused.function, fused.prepare, fused.compilations, fused.alignment, rest)
    search = kernels["apply_top_k_top_p"]
    assert isinstance(search, Preparable)
    return functions | {"apply_top_k_top_p": _native_op(search)}


def _native_op(search: Preparable) -> Preparable:
    """`apply_top_k_top_p`, given our own kernel for it, which still serves the values of k that the operator cannot."""

    def apply_top_k_top_p(
        logits: Tensor, slots: Tensor, temperature: Tensor, top_k: Tensor | None = None, top_p: Tensor | None = None
    ) -> None:
        given = {"logits": logits, "slots": slots, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        _cut(given, lambda few: search(**few))

    def prepare(example: Arguments) -> Callable[[Arguments], None]:
        run_search = search.prepare(_without_top_p(example))
        return lambda given: _cut(given, run_search)

    def compilations(given: Arguments) -> Any:
        return search.compilations(_without_top_p(given)) if search.compilations else {}

    return Preparable(apply_top_k_top_p, prepare, compilations)


def _without_top_p(given: Arguments) -> Arguments:
    return {name: value for name, value in given.items() if name != "top_p"}


def _cut(given: Arguments, search: Callable[[Arguments], None]) -> None:
    """Top-k ranks the logits as they are, because dividing could make distinct ones equal. So it has its own call."""
    logits, slots, temperature = given["logits"], given["slots"], given["temperature"]
    if (top_k := given.get("top_k")) is not None:
        k, vocab_size = setting(top_k, slots, 0), logits.shape[1]
        is_native = (k > 1) & (k <= _LARGEST_K) & (k < vocab_size)  # The operator keeps ties, but k = 1 must not.
        search(_without_top_p(given) | {"slots": slots.masked_fill(is_native[:, 0], -1)})
        active, k = is_native & temperature_of(temperature, slots)[1], k.masked_fill(~is_native, 1).int()
        for part in chunks(logits, logits.shape[1]):
            values = clean(logits[part])
            _ban_below(logits[part], values, torch.ops.npu.npu_top_k_top_p(values, k=k[part, 0]), active[part])
    if (top_p := given.get("top_p")) is not None:
        cut_top_p(logits, slots, temperature, top_p)


def cut_top_p(logits: Tensor, slots: Tensor, temperature: Tensor, top_p: Tensor) -> None:
    row_temperature, random = temperature_of(temperature, slots)
    share = setting(top_p, slots, 1.0).nan_to_num(1.0).clamp(0, 1)
    active = random & (share < 1)
    for part in chunks(logits, logits.shape[1]):
        values = clean(logits[part])
        scores = scores_of(values, row_temperature[part]).clamp(min=-LARGEST)  # A row with nothing left has no softmax.
        _ban_below(logits[part], values, torch.ops.npu.npu_top_k_top_p(scores, p=share[part, 0]), active[part])


def _ban_below(logits: Tensor, values: Tensor, filtered: Tensor, active: Tensor) -> None:
    """In the active rows, ban every logit whose clean value is below all that the operator left in `filtered`."""
    cutoff = values.masked_fill(~(filtered > BANNED), LARGEST).amin(1, keepdim=True).clamp(min=-LARGEST)
    logits.masked_fill_((values < cutoff) & active, BANNED)
