"""What launching a step costs the host, with every feature on: no wait, no loop over requests, few calls."""

import gc
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from decode_interpreter import in_interpreter

import portable_sampling as ps
from portable_sampling_conformance.probes.graphs import capture
from portable_sampling_conformance.probes.launches import watching_launches
from portable_sampling_conformance.probes.syncs import watching_syncs

VOCAB, DRAFTS = 300, 2
CUTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3, "logprobs": 2}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "logit_bias": {2: -99}}
LISTS = {"stop_token_ids": [9], "stop_sequences": [[7, 8]], "bad_words": [[5, 6]], "allowed_token_ids": range(200)}
EVERYTHING = ps.SamplingParams(
    **CUTS, **PENALTIES, **LISTS, min_tokens=4, max_tokens=9, thinking_budget=2, logprob_token_ids=[3]
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
ROUTES = pytest.mark.parametrize("route", ["fused", "processed", "draft model"])


class Engine:
    """A whole step on fixed buffers: draft, gather the inputs, run a toy model, and sample."""

    def __init__(self, ops, requests, route):
        device, generator = ops.device, torch.Generator().manual_seed(0)
        self.sampler = ps.Sampler(
            ops,
            vocab_size=VOCAB,
            max_requests=requests,
            max_len=32,
            drafter=ps.SuffixDrafter(ops, max_drafts=DRAFTS, store_tokens=256),
            seed=0,
            max_logprobs=2,
            max_logprob_token_ids=1,
            logprobs_mode="processed" if route == "processed" else "raw",
            entropy=True,
            sampling_mask=route == "processed",
            routing=True,
            think_start=[1],
            think_end=[2, 3],
        )
        self.model = (4 * torch.randn(VOCAB, VOCAB, generator=generator)).to(device, torch.bfloat16)
        self.slots = torch.arange(requests, device=device)
        self.row_slots = self.slots.repeat_interleave(DRAFTS + 1)
        self.row_starts = torch.arange(requests + 1, device=device) * (DRAFTS + 1)
        self.extras = {
            "mask": torch.full((1, 10), -2, dtype=torch.int32, device=device),
            "mask_rows": self.slots[:1],
            "pooled": torch.ones(requests, 4, device=device),
            "draft_logits": self.model[:DRAFTS].repeat(requests, 1, 1) if route == "draft model" else None,
        }

    def add(self, params=EVERYTHING):
        return self.sampler.request(self.sampler.add([4, 1, 5, 6, 4, 1], params))

    def launch(self):
        run = {"drafts": self.sampler.draft(self.slots), "row_starts": self.row_starts}
        input_ids, _, _ = self.sampler.next_inputs(self.row_slots, **run)
        return self.sampler.step(self.model[input_ids], self.row_slots, routing=input_ids, **run, **self.extras)


@ROUTES
@pytest.mark.parametrize("device", DEVICES)
def test_no_torch_call_is_one_that_syncs(device, route):
    ops = ps.select(device, backend="eager" if device == "cpu" else None)
    engine = Engine(ops, 2, route)
    outputs = ps.OutputQueue(engine.sampler)

    def serve():
        requests = [engine.add(), engine.add()]
        outputs.put(engine.launch(), requests)
        engine.sampler.resume(engine.sampler.preempt(0))
        outputs.put(engine.launch(), requests)
        engine.sampler.prompt_logprobs(1, engine.model[:6], k=1, chunk_rows=4)
        for request in requests:
            engine.sampler.remove(request.slot)
        return requests[0]

    first = serve()  # Loading a kernel may wait.
    with watching_syncs(ops.device) as found:
        second = serve()
    assert found == []
    outputs.close()
    assert len(first.tokens) >= 2 and len(second.tokens) >= 2


def lines_run(function):
    """How many lines of Python a call runs, outside torch."""
    count, outside = 0, str(Path(torch.__file__).parent)

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return None if frame.f_code.co_filename.startswith(outside) else trace

    previous = sys.gettrace()
    gc.disable()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
        gc.enable()
    return count


def lines_per_step(ops, requests, route):
    engine = Engine(ops, requests, route)
    batch, outputs = [engine.add() for _ in range(requests)], ps.OutputQueue(engine.sampler)
    # Watching sends `eager` down its accelerator path. Kernels are skipped, and their results are all zeros.
    with watching_syncs(ops.device), watching_launches(lambda launch: None), mock.patch("torch.empty", torch.zeros):
        for _ in range(2):  # The first launch makes the plans.
            engine.launch()
        return lines_run(lambda: outputs.put(engine.launch(), batch))


@ROUTES
def test_no_python_loop_over_requests(route):
    """21 requests are 63 rows, which fit one of `eager`'s chunks."""
    ops = ps.select("cpu", backend="eager")
    assert lines_per_step(ops, 3, route) == lines_per_step(ops, 21, route) > 100


def test_at_default_limits_eager_takes_64_rows_at_a_time():
    ops = ps.select("cpu", backend="eager")
    one, two, full, three = (lines_per_step(ops, requests, "fused") for requests in (21, 22, 42, 43))
    assert one < two == full < three < 1.5 * one


@ROUTES
@pytest.mark.parametrize("device", DEVICES)
def test_a_step_replayed_from_a_tape_or_a_gpus_graph_serves_requests_added_later(device, route):
    """A CUDA graph, captured and replayed under sync detection; on a CPU, a tape that behaves like one."""
    ops = ps.select(device, backend="eager" if device == "cpu" else None)
    captured, plain = Engine(ops, 2, route), Engine(ops, 2, route)
    captured.launch()
    out, replay, _ = capture(captured.launch, ops.device)

    def replayed():
        with watching_syncs(ops.device) if device == "cuda" else torch.no_grad():
            replay()
        return out

    results = []
    for engine, launch in ((captured, replayed), (plain, plain.launch)):
        requests = [engine.add(), engine.add(ps.SamplingParams(temperature=0, max_tokens=4))]
        with ps.OutputQueue(engine.sampler, capacity=9) as outputs:
            for _ in range(9):
                outputs.put(launch(), requests)
        assert all(request.finish for request in requests) and requests[0].tokens[2:4] == [2, 3]
        results.append(requests)
    for got, wanted in zip(*results, strict=True):
        assert (got.tokens, got.finish, got.routing.tolist()) == (wanted.tokens, wanted.finish, wanted.routing.tolist())
        assert got.entropy == pytest.approx(wanted.entropy, abs=1e-5)
        for entry, other in zip(got.logprobs, wanted.logprobs, strict=True):
            assert entry.top | entry.named == pytest.approx(other.top | other.named, abs=1e-5)


@pytest.mark.slow
def test_interpreted_triton_kernels_need_no_sync_and_few_launches():
    report = json.loads(in_interpreter(__file__))
    assert report["syncs"] == []
    assert report["lines"][0] == report["lines"][1]
    assert report["besides sample"] == {"plain": 2, "drafts": 3}


def triton_report():
    ops = ps.select("cpu", backend="cuda", verify=False)
    engine = Engine(ops, 1, "fused")
    with watching_syncs(ops.device) as syncs:
        engine.add()
        engine.launch()

    def launches(call, *args, **kwargs):
        made = []
        with watching_launches(made.append):
            call(*args, **kwargs)
        return len(made)

    slots, logits, besides = engine.slots, engine.model[:1], {}
    for name, run in {"plain": {}, "drafts": {"drafts": slots[None], "row_starts": torch.tensor([0, 1])}}.items():
        sampler = ps.Sampler(ops, VOCAB, 1, 8, max_drafts=1)
        bare = ps.SlotState(temperature=sampler.state.temperature, seeds=sampler.state.seeds)
        whole_step = launches(sampler.step, logits, slots, **run)
        besides[name] = whole_step - launches(ops.sample, logits, slots, slots, bare, **run)
    return {
        "syncs": syncs,
        "lines": [lines_per_step(ops, count, "fused") for count in (3, 24)],
        "besides sample": besides,
    }


if __name__ == "__main__":
    print(json.dumps(triton_report()))
