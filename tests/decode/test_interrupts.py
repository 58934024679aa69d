"""Ctrl-C at every line of a call: the call can be made again, and nothing is lost or doubled."""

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


CALLS = {
    "add": lambda sampler: sampler.add([2]),
    "update": lambda sampler: sampler.update(0, P(seed=5, stop_token_ids=[1], frequency_penalty=1.0)),
    "fork": lambda sampler: sampler.fork(0),
    "append": lambda sampler: sampler.append(0, [5, 6]),
    "finish": lambda sampler: sampler.finish(0, keep=1),
    "preempt": lambda sampler: sampler.preempt(0),
    "remove": lambda sampler: sampler.remove(0),
}


def session_with_call(ops, call, interrupter=None):
    """Three steps, and a call between the second and its `put`."""
    sampler = ps.Sampler(ops, VOCAB, 2, 12, seed=0)
    request, outputs = sampler.request(sampler.add([4], P(presence_penalty=1.0))), ps.OutputQueue(sampler)
    for turn in range(3):
        out = sampler.step(torch.zeros(2, VOCAB), [0, 1])
        if turn == 1 and interrupter is None:
            call(sampler)
        elif turn == 1:
            interrupter.call(functools.partial(call, sampler), lambda: None)
        outputs.put(out)
    outputs.close()
    deltas = [(delta.request is request, delta.tokens, delta.finish, delta.preempted) for delta in outputs]
    return deltas, request.tokens, request.slot, sampler.num_free_slots, sampler.state.counts.tolist()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_interrupted_change_to_a_request_can_be_made_again(call):
    ops = ps.select("cpu", backend="cpu")
    wanted = session_with_call(ops, call)
    for n in itertools.count():
        interrupter = Interrupter(n)
        assert session_with_call(ops, call, interrupter) == wanted, f"at line {n}"
        if not interrupter.raised:
            break
    assert n > 20
