"""Block verification follows the target, over several steps too, and accepts more drafts than token verification."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.standard import VARIANTS
from ..inputs.batches import Batch
from .distributions import Lab, Outcomes, add_experiment, requests_from

_OP = "rejection_sample"
_DRAFTS = 2


def _differential(name: str, context: CaseContext) -> None:
    variant = VARIANTS[name]
    batch = Batch(variant.sized_for(context), f"block {name}")
    columns = {"draft_columns": batch.draft_columns} if name.startswith("garbage") else {}
    context.check(_OP, variant.placement, **batch.arguments(_OP, block=True, **columns))


for _name in (
    *("v1", "v1000", "v4096-peaked-float16", "v4099-flat", "v4099-tied-bfloat16", "v151936-bfloat16"),
    *("not-finite", "garbage-int32", "garbage-int64", "most-drafts"),
):
    case(_OP, "differential", f"block-{_name}", quick=_name == "v1000")(partial(_differential, _name))


def _step(
    target: list[list[float]], drafter: list[list[float]], lab: Lab, last: Tensor, values: dict[str, Tensor]
) -> Tensor:
    """Each request's run after its token `last`. In both models, a token's probability depends on the one before."""
    count = len(last)
    tables = [torch.cat([lab.rows(row, 1) for row in model]) for model in (target, drafter)]
    first_probabilities, inputs = torch.tensor(drafter, dtype=torch.float64)[:, 0], [last]
    for _ in range(_DRAFTS):
        inputs.append((lab.context.random.integers(0, 2**32, count) >= first_probabilities[inputs[-1]] * 2**32).long())
    read = torch.stack(inputs, dim=1)
    got = lab.run(
        _OP,
        **values,
        logits=tables[0][read.flatten()],
        drafts=lab.ids[read[:, 1:]],
        row_starts=torch.arange(count + 1) * (_DRAFTS + 1),
        draft_logits=tables[1][read[:, :-1]],
        block=True,
    )
    return lab.indices(got.result[0])


def _one_step(target: list[list[float]], drafter: list[list[float]], lab: Lab, first: int, count: int) -> Tensor:
    """How many tokens a step gives. Each count is shown as a token, so that it is an outcome."""
    runs = _step(target, drafter, lab, torch.zeros(count, dtype=torch.int64), requests_from(first, count, _DRAFTS + 1))
    return (runs >= 0).sum(dim=1, keepdim=True)


def _three_tokens(target: list[list[float]], drafter: list[list[float]], lab: Lab, first: int, count: int) -> Tensor:
    """The first three tokens, from as many steps as that takes. Later steps meet positions that earlier ones tested."""
    text, length = torch.zeros((count, 10), dtype=torch.int64), torch.zeros(count, dtype=torch.int64)
    values = {"seeds": first + torch.arange(count), "slots": torch.arange(count).repeat_interleave(_DRAFTS + 1)}
    for _ in range(3):
        places = length[:, None] + torch.arange(_DRAFTS + 1)
        last = text.gather(1, length[:, None])[:, 0].clamp(0, 1)
        runs = _step(target, drafter, lab, last, values | {"positions": places.flatten()})
        text.scatter_(1, places + 1, runs)
        length += (runs >= 0).sum(dim=1)
    return text[:, 1:4]


def _chain(model: list[list[float]]) -> Outcomes:
    return {(a, b, c): model[0][a] * model[a][b] * model[b][c] for a, b, c in product(range(2), repeat=3)}


_TARGET, _DRAFTER = [[0.3, 0.7], [0.8, 0.2]], [[0.6, 0.4], [0.3, 0.7]]
add_experiment(_OP, "block-follows-the-target", partial(_three_tokens, _TARGET, _DRAFTER), _chain(_TARGET), quick=True)
# The example of Sun et al. It accepts 11/9 drafts on average, and token verification 10/9.
add_experiment(
    _OP,
    "block-accepts-more",
    partial(_one_step, [[1 / 3, 2 / 3]] * 2, [[2 / 3, 1 / 3]] * 2),
    {(1,): 3 / 9, (2,): 1 / 9, (3,): 5 / 9},
)
