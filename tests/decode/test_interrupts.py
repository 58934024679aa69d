"""Ctrl-C at every line of `step`, `put` and `get`: the call can be made again, and nothing is lost or doubled."""

import functools
import itertools
import sys
from pathlib import Path

import pytest
import torch
from decode_plain import VOCAB, Echo, TinyModel

import portable_sampling as ps
import portable_sampling_backends

P = ps.SamplingParams
MODEL = TinyModel(1)
SOURCE = tuple(str(Path(package.__file__).parent) for package in (ps, portable_sampling_backends))
REQUESTS = (
    P(seed=1, presence_penalty=1.0, thinking_budget=0, logprobs=1, extra={"echo": 2.0}),
    P(temperature=0, max_tokens=2),
    P(seed=2),
)


class Interrupter:
    """Raises at the first visit of the n-th distinct line of the source that a call runs."""

    def __init__(self, n):
        self.n, self.lines, self.raised = n, set(), False

    def trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line":
            self.lines.add((frame.f_code, frame.f_lineno))
            if len(self.lines) > self.n:
                self.raised = True
                raise KeyboardInterrupt
        return self.trace

    def call(self, function, between):
        earlier = sys.gettrace()
        sys.settrace(self.trace)
        try:
            return function()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        between()
        return function()


def session(ops, where=None, interrupter=None):
    """Three steps, of which the second is interrupted, with an edit between that step and its `put`."""
    options = {"think_start": [1], "think_end": [2, 3], "max_logprobs": 1, "routing": True, "stages": [Echo()]}
    sampler, deltas = ps.Sampler(ops, VOCAB, 3, 12, seed=0, max_drafts=1, **options), []
    requests = [sampler.request(sampler.add([4, 1], params)) for params in REQUESTS]
    outputs, slots = ps.OutputQueue(sampler), [0, 0, 1, 2]
    drafts = {"drafts": torch.tensor([[3], [-1], [-1]]), "row_starts": torch.tensor([0, 2, 3, 4])}

    def export_all():
        return [sampler.export_request(slot) for slot in range(3)]

    def call(name, turn, function, *args, **kwargs):
        function = functools.partial(function, *args, **kwargs)
        return interrupter.call(function, export_all) if (name, turn) == (where, 1) else function()

    for turn in range(3):
        logits, routing = MODEL(*sampler.next_inputs(slots, **drafts)[:2])
        out = call("step", turn, sampler.step, logits, slots, routing=routing, **drafts)
        if turn == 1:
            sampler.append(2, [5])
        call("put", turn, outputs.put, out, requests)
        deltas += call("get", turn, outputs.get, timeout=5)
    outputs.close()
    news = [(delta.request.slot, delta.tokens, delta.finish, delta.logprobs) for delta in (*deltas, *outputs)]
    return news, export_all(), sampler.state.counts.tolist()


@pytest.mark.parametrize(
    ("where", "backend"),
    [("put", "cpu"), ("get", "cpu"), ("step", "cpu"), pytest.param("step", "eager", marks=pytest.mark.long)],
)
def test_an_interrupt_at_any_line_loses_nothing(where, backend):
    ops = ps.select("cpu", backend=backend)
    session(ops)  # Later sessions find the same calls prepared.
    wanted = session(ops)
    assert [tokens for slot, tokens, *_ in wanted[0] if slot == 0][1] == (3, wanted[1][0]["tokens"][2])
    for n in itertools.count():
        interrupter = Interrupter(n)
        assert session(ops, where, interrupter) == wanted, f"at line {n}"
        if not interrupter.raised:
            break
    assert n > 40
