"""`screen_logits`: an output layer's logits, computed exactly only where they can change a row's token."""

import functools
from typing import Annotated

import torch
from torch import Tensor

from ..ops import coarse_copy as c
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.rows import clean, live_rows
from ..ops.state import SlotState
from ..ops.stream import uniform
from .call import SampleCall
from .pipeline import sample, sample_rule, turned_on, with_only
from .table import STAGES_BY_NAME

#: The entries of `needs`. A slot needs its token, or also every logit that the cuts keep, or every logit.
TOKEN, KEPT, EVERYTHING = range(3)
#: The edits that screening takes into account. Each maps a token's logit through a function that never decreases.
SCREENED_EDITS = (
    "soft_cap",
    "mask",
    "logit_bias",
    "min_tokens",
    "penalties",
    "penalty_window",
    "dry",
    "bad_words",
    "no_repeat_ngram",
)
#: All the stages that it takes into account. A new stage never joins them, or an existing backend would ignore it.
SCREENED = tuple(
    STAGES_BY_NAME[name] for name in (*SCREENED_EDITS, "top_p_over", "min_p", "top_k_top_p", "temperature_last")
)
#: A row that allows at most one token in this many computes those directly, and does not read the 8-bit copy.
FEW_ALLOWED = 32

FloatLogits = Annotated[Tensor, t.Layout("N V", torch.float32)]
Hidden = Annotated[Tensor, t.Layout("N D", torch.float32)]
Weight = Annotated[Tensor, t.Layout("V D", *t.LOGIT_DTYPES)]
Bias = Annotated[Tensor, t.Layout("V", *t.LOGIT_DTYPES)]

_EXAMPLE_WIDTH = 48
_CHUNK = 2**20  # Weights that the reference converts at a time.


def check_layer(weight: Tensor, bias: Tensor | None, scale: float) -> None:
    """The checks that the annotations cannot express."""
    if not 1 <= weight.shape[1] <= c.MAX_WIDTH:
        raise ValueError(f"weight has {weight.shape[1]} channels; the limit is 1 to {c.MAX_WIDTH}")
    if bias is not None and bias.dtype != weight.dtype:
        raise TypeError(f"bias must have the dtype of weight, {weight.dtype}, not {bias.dtype}")
    if not 1 / c.LIMIT <= scale <= c.LIMIT:
        raise ValueError(f"scale must be from 2**-30 to 2**30, not {scale}")


def _rule(given: Arguments) -> None:
    sample_rule(given)
    check_layer(given["weight"], given.get("bias"), given.get("scale", 1.0))
    for name, shape in c.shapes_of_copy(*given["weight"].shape).items():
        if given.get(name) is not None and given[name].shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)} for this weight, not {list(given[name].shape)}")


@functools.lru_cache(maxsize=1)
def _example(vocab_size: int) -> Arguments:
    """Every value is exact in all three dtypes, so one copy serves them all."""
    draws = uniform(2, 0, 0, torch.arange(10_007)).sub(0.5).mul(64).round().float() / 64
    values = draws[torch.arange((vocab_size + 8) * _EXAMPLE_WIDTH) % len(draws)].view(-1, _EXAMPLE_WIDTH)
    hidden, weight = values[:8] * 6, values[8:]
    needs = torch.tensor([TOKEN, EVERYTHING, KEPT, TOKEN], dtype=torch.int32)
    layer = {"weight": weight, "bias": weight[:, 0].flip(0), "scale": 0.75, **c.coarse_copy(weight)._asdict()}
    return {"hidden": hidden, "needs": needs, **layer}


def screened_call(given: Arguments) -> SampleCall:
    """The call of `sample` whose tokens a call of `screen_logits` must preserve."""
    call = SampleCall.of(given)
    return with_only(turned_on(SCREENED, call), call)


def _outcome(given: Arguments) -> Arguments:
    """What every right implementation agrees on: the tokens, and the logits once they are capped at the true ones."""
    whole = given["logits"].clone()
    screen_logits(**given | {"logits": whole})
    tokens = sample(**screened_call(given).by_name()).tokens
    capped = torch.minimum(clean(given["logits"]), clean(whole))
    agreed = {name: value for name, value in given.items() if name != "next_part"}
    return agreed | {"logits": capped, "the draw": tokens}


@op(
    writes=("logits", "next_part", "stale"),
    together=(("drafts", "row_starts"), c.CoarseCopy._fields),
    rule=_rule,
    example=_example,
    outcome=_outcome,
    takes_any_stage=True,
    optional=True,
)
def screen_logits(
    logits: FloatLogits,
    slots: t.RowIndex,
    positions: t.RowIndex,
    state: SlotState,
    hidden: Hidden,
    weight: Weight,
    bias: Bias | None = None,
    scale: float = 1.0,
    mask: t.Mask | None = None,
    mask_rows: t.MaskRows | None = None,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
    needs: t.SlotInt | None = None,
    codes: c.Codes | None = None,
    token_terms: c.TokenTerms | None = None,
    basis: c.Basis | None = None,
    channel_scales: c.ChannelScales | None = None,
    checksums: c.Checksums | None = None,
    next_part: c.Flag | None = None,
    stale: c.Flag | None = None,
) -> None:
    """Fill `logits` with an output layer's logits, or with upper bounds where those give the same token.

    The true logits are `(hidden @ weight.T + bias) * scale` in float32, and the reference writes all of them. A backend
    may write a higher value in place of any logit, provided that `sample` with the same arguments still draws the same
    token. Padding rows are left unchanged. Top-n-sigma, typical-p and XTC are ignored if `state` has them, and every
    repetition penalty must be positive.

    `needs` asks for more in some slots. With 1, the cuts must also keep the same tokens, and those must have their
    true logits. A greedy row keeps only its token. With 2 or more, every logit must be true.

    The last seven arguments are the layer's [8-bit copy](output-layer.md#the-bound). Without them, or if `stale` is not
    0, every logit must be true. A backend that takes bounds from the copy must also look for changed weights. It
    compares the first 16 weights of every token with `checksums[0]`, and all the weights of one part of the tokens with
    `checksums[1]`. Each part has ceil(V / 256) tokens, and `next_part` says which is next, modulo 256. The backend adds
    1 to that. If a checksum differs, or a true logit is outside the range that the copy gives, it must set `stale` to 1
    and write true logits in every row.
    """
    rows, first = [row for row, _ in live_rows(slots, state.temperature)], 0
    for part in weight.split(max(_CHUNK // weight.shape[1], 1)):
        product, tokens = (hidden[rows].double() @ part.double().T).float(), slice(first, first + len(part))
        logits[rows, tokens] = (product if bias is None else product + bias[tokens].float()) * scale
        first += len(part)
