"""Stages as users write them, a model whose logits depend on the last token, and loops that decode with it."""

import math
import re
from pathlib import Path
from types import MappingProxyType

import torch

import portable_sampling as ps

VOCAB = 48
TABLE = 2 * torch.randn((VOCAB, VOCAB), generator=torch.Generator().manual_seed(3))

_PAGE = (Path(__file__).parents[2] / "docs" / "stages.md").read_text(encoding="utf-8")
_BLOCKS = re.findall(r"```python\n(.*?)```", _PAGE, re.DOTALL)
exec(next(block for block in _BLOCKS if "class Mirostat" in block), _manual := {"math": math, "ps": ps, "torch": torch})
Mirostat = _manual["Mirostat"]


class NoEcho(ps.Stage):
    """Bans the last `no_echo` tokens, and a list of ids."""

    params = MappingProxyType({"no_echo": 0, "never": [-1] * 3})

    def check(self, values):
        if values["no_echo"] > 4:
            raise ValueError("no_echo is at most 4")

    def apply(self, logits, rows):
        too_old = torch.arange(4, 0, -1) > rows.values["no_echo"][:, None]
        banned = torch.cat((rows.last_tokens(4).masked_fill(too_old, -1), rows.values["never"]), dim=1)
        return logits.masked_fill((torch.arange(logits.shape[1])[:, None] == banned[:, None]).any(2), -torch.inf)


def sampler_with(ops, *stages, **options):
    return ps.Sampler(ops, VOCAB, 4, 64, stages=stages, **options)


def decode(sampler, slots, steps):
    """Each request's new tokens."""
    made = [sampler.step(TABLE[sampler.next_inputs(slots)[0]], slots).tokens for _ in range(steps)]
    return torch.cat(made, dim=1).tolist()


def decode_with_drafts(sampler, slots, wanted, width=3):
    """The same, with drafts taken from `wanted` of which every fifth is wrong. Returns the steps too."""
    made, steps = [[] for _ in slots], 0
    while any(len(own) < len(whole) for own, whole in zip(made, wanted, strict=True)):
        counts = [(steps + index) % (width + 1) for index in range(len(slots))]
        drafts = torch.full((len(slots), width), -1)
        for index, (own, whole, count) in enumerate(zip(made, wanted, counts, strict=True)):
            for place in range(len(own), min(len(own) + count, len(whole))):
                drafts[index, place - len(own)] = (whole[place] + (place % 5 == 4)) % VOCAB
        rows = torch.tensor(counts) + 1
        given = {"drafts": drafts, "row_starts": torch.nn.functional.pad(rows.cumsum(0), (1, 0))}
        row_slots = torch.tensor(slots).repeat_interleave(rows)
        out = sampler.step(TABLE[sampler.next_inputs(row_slots, **given)[0]], row_slots, **given)
        for own, run in zip(made, out.tokens.tolist(), strict=True):
            own += [token for token in run if token >= 0]
        steps += 1
    return [own[: len(whole)] for own, whole in zip(made, wanted, strict=True)], steps
