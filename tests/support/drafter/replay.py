"""Replaying recorded requests against a drafter. Token-only drafts do not change an output, so no model is needed."""

import itertools
import json
from pathlib import Path

import torch
from drafter.plain_tree import TreeDrafter

import portable_sampling as ps

STORE = 2**14
SCENARIOS = {
    "defaults": {"store_tokens": STORE},
    "store off": {"store_tokens": 0},
    "long drafts": {"store_tokens": STORE, "max_drafts": 32, "max_depth": 64, "max_spec_factor": 4.0},
    "store alone": {"store_tokens": STORE, "prompts": False},
    # The last edit of the same code is four requests old, and by then close to eviction.
    "store alone, crowded": {"store_tokens": 4800, "prompts": False, "crowd": 900},
}


def recorded_edits():
    recording = json.loads(Path(__file__).with_name("edits.json").read_text())
    assert recording["version"] == 1
    return [(trace["prompt"], trace["output"]) for trace in recording["traces"]]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


class OneAtATime:
    """A `SuffixDrafter` that takes lists, as `TreeDrafter` does. `crowd` unrelated tokens follow each output."""

    def __init__(self, ops, crowd=0, **settings):
        self.drafter, self._crowd = ps.SuffixDrafter(ops, **settings), crowd
        self._unrelated = itertools.count(100_000)

    def propose(self, history):
        table = ints([*history, *[0] * (self.drafter.max_drafts + 1)])
        return [token for token in self.drafter.propose(ints(0), table, ints(len(history)))[0].tolist() if token >= 0]

    def finish(self, output):
        for tokens in (output, list(itertools.islice(self._unrelated, self._crowd))):
            self.drafter.remember(ints(0), ints(tokens), ints(0), ints(len(tokens)))


def replay(drafter, traces):
    """Tokens drafted, tokens accepted and steps taken. A request's first step is its prefill, which has no drafts."""
    drafted = accepted = steps = 0
    for prompt, output in traces:
        made, steps = 1, steps + 1
        while made < len(output):
            draft = drafter.propose(prompt + output[:made])
            right = [guess == token for guess, token in zip(draft, output[made:-1], strict=False)]
            run = [*right, False].index(False)
            drafted, accepted, steps, made = drafted + len(draft), accepted + run, steps + 1, made + run + 1
        drafter.finish(output)
    return drafted, accepted, steps


def compare(ops, prompts=True, crowd=0, **settings):
    """Our replay and the tree's. Without prompts there is no code to copy, except from earlier outputs."""
    traces = [(prompt if prompts else [], output) for prompt, output in recorded_edits()]
    return replay(OneAtATime(ops, crowd, **settings), traces), replay(TreeDrafter(**settings), traces)
