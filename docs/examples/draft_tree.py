"""Decoding with a tree of drafts on SmolLM2: the tree's attention mask, and compacting the KV cache after each step.

The drafter needs no training. For each token it remembers the model's best successors, the last time that it was read.
"""

import torch
from smol_model import SmolModel

import portable_sampling as ps

MESSAGE = "Write Python functions add, subtract, multiply and divide, each of a and b."
PARAMS = ps.SamplingParams(temperature=0.7, top_p=0.95, repetition_penalty=1.05, seed=1, max_tokens=48)
MAX_LEN, SUCCESSORS = 128, 3

#: Each draft's parent. A draft is its parent's best successor that no earlier sibling has.
SHAPES = {"plain": [], "chain": [-1, 0, 1, 2, 3, 4, 5], "tree": [-1, -1, -1, 0, 0, 1, 3]}


class TreeModel(SmolModel):
    """One request. A tree's rows take the cells from the root's on, until `keep` closes the gaps."""

    def tree(self, input_ids, positions, parents):
        sees = torch.eye(len(parents) + 1, dtype=torch.bool, device=self.device)
        for draft, parent in enumerate(parents):
            sees[draft + 1] |= sees[parent + 1]
        cells = positions[0] + torch.arange(len(sees), device=self.device)
        visible = (self.cells < positions[0]).repeat(len(sees), 1)
        visible[:, cells] = sees
        extras = {"slot_cache": self.cache, "cells": cells, "visible": visible}
        return self.model(input_ids[None], position_ids=positions[None], use_cache=False, **extras).logits[0]

    def keep(self, root, accepted_rows):
        """What the padding moves lands past the request's end."""
        cells = root + torch.arange(len(accepted_rows), device=self.device)
        self.cache[..., cells, :] = self.cache[..., root + accepted_rows.clamp(min=0), :]


def propose(successors, last_token, parents):
    nodes = [last_token]
    for draft, parent in enumerate(parents):
        nodes.append(successors[nodes[parent + 1], parents[:draft].count(parent)])
    return torch.stack(nodes)[None, 1:]


def generate(model, ops, parents, params=PARAMS):
    """The tokens, and how many steps they took."""
    prompt, device = model.chat(MESSAGE), model.device
    sampler = ps.Sampler(ops, model.vocab_size, 1, MAX_LEN, max_drafts=len(parents), max_logprobs=SUCCESSORS)
    slot = sampler.add(prompt, params)
    model.prefill(slot, prompt)
    successors = torch.zeros((model.vocab_size, SUCCESSORS), dtype=torch.int64, device=device)
    slots, tokens, steps = [slot] * (len(parents) + 1), [], 0
    shape = {
        "parents": torch.tensor([parents], dtype=torch.int64, device=device),
        "row_starts": torch.tensor([0, len(slots)], device=device),
    }
    while True:
        drafts = propose(successors, sampler.next_inputs([slot])[0][0], parents)
        input_ids, positions, _ = sampler.next_inputs(slots, drafts=drafts, **shape)
        out = sampler.step(model.tree(input_ids, positions, parents), slots, drafts=drafts, **shape)
        model.keep(positions[0], out.accepted_rows[0])
        for row in out.accepted_rows[0, : out.num_tokens[0]]:
            successors[input_ids[row]] = out.logprob_ids[row, 1:]
        tokens, steps = tokens + out.tokens[0, : out.num_tokens[0]].tolist(), steps + 1
        if out.finish[0]:
            return tokens, steps


def main():
    ops = ps.select()
    model = TreeModel(ops.device, 1, MAX_LEN)
    for name, parents in SHAPES.items():
        tokens, steps = generate(model, ops, parents)
        print(f"{name}: {len(tokens)} tokens in {steps} steps\n{model.tokenizer.decode(tokens)}\n")


if __name__ == "__main__":
    main()
