"""Whatever is put, or never put, a request shows the device's output or an error."""

import copy
import dataclasses
import functools
import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import portable_sampling as ps
from portable_sampling.decode.delivery import output_queue
from portable_sampling_conformance.probes.graphs import capture
from portable_sampling_conformance.probes.syncs import watching_syncs

OPS = ps.select("cpu", backend="eager")
P, VOCAB = ps.SamplingParams, 10
NONE, STOP, LENGTH = ps.Finish.NONE, ps.Finish.STOP, ps.Finish.LENGTH


def greedy(**settings):
    return P(temperature=0, **settings)


class Engine:
    """Two slots, whose requests are told which token to make. A captured engine replays one step."""

    def __init__(self, captured=False, max_len=32, **options):
        self.sampler, self.replay = ps.Sampler(OPS, VOCAB, 2, max_len, seed=0, **options), None
        self.logits, self.slots = torch.zeros(2, VOCAB), torch.full((2,), -1)
        if captured:
            self.out, self.replay, _ = capture(lambda: self.sampler.step(self.logits, self.slots), OPS.device)

    def add(self, **settings):
        return self.sampler.request(self.sampler.add([0], greedy(**settings)))

    def step(self, first, second=None):
        self.slots.copy_(torch.tensor([-1 if first is None else 0, -1 if second is None else 1]))
        self.logits.copy_(5 * torch.eye(VOCAB)[[first or 0, second or 0]])
        if self.replay is None:
            return self.sampler.step(self.logits, self.slots.clone())
        self.replay()
        return self.out


@pytest.fixture(params=["launched", "replayed"])
def engine(request):
    return Engine(captured=request.param == "replayed", max_logprobs=1)


def state(request):
    return request.tokens, request.finish, request.stop_reason


def news(deltas):
    return [(delta.request, delta.tokens, delta.finish) for delta in deltas]


def test_without_a_queue_a_request_reads_the_device(engine):
    request, seen = engine.add(max_tokens=3), []
    while not request.finish:
        engine.step(len(seen) + 1)
        seen.append(request.tokens.copy())
    assert (seen, request.finish) == ([[1], [1, 2], [1, 2, 3]], LENGTH)


@pytest.mark.parametrize("leave", ["remove", "preempt"])
def test_a_request_keeps_its_output_when_its_slot_is_reused_and_leaving_does_not_wait(engine, leave):
    request = engine.add(stop_sequences=[[2, 3]])
    for token in (1, 2, 3):
        engine.step(token)
    with watching_syncs(OPS.device) as found:
        getattr(engine.sampler, leave)(0)
        other = engine.add()
    engine.step(9)
    assert (found, state(request), state(other)) == ([], ([1, 2, 3], STOP, (2, 3)), ([9], NONE, None))


def test_a_request_follows_the_device_before_and_after_a_queue(engine):
    request = engine.add()
    engine.step(1)
    engine.sampler.preempt(0)
    with ps.OutputQueue(engine.sampler) as outputs:
        engine.sampler.resume(request)
        outputs.put(engine.step(2))
        engine.step(3)
        with watching_syncs(OPS.device) as found:
            assert request.tokens == [1]
    engine.step(4)
    assert (found, news(outputs), request.tokens) == ([], [(request, (2,), NONE), (request, (3,), NONE)], [1, 2, 3, 4])


def test_side_outputs_that_never_arrived_are_an_error():
    sampler = ps.Sampler(OPS, VOCAB, 2, 8, max_logprobs=1, entropy=True, sampling_mask=True, routing=True)
    request, pooling = (sampler.request(sampler.add([0], params)) for params in (P(logprobs=1), P(pooling=True)))
    sampler.step(torch.zeros(2, VOCAB), [0, 1], routing=torch.ones(2), pooled=torch.ones(2))
    for each, name in (
        *((request, name) for name in ("logprobs", "entropy", "sampling_mask", "routing")),
        (pooling, "pooled"),
    ):
        with pytest.raises(RuntimeError, match=f"{name} did not reach the host: put every step"):
            getattr(each, name)
    assert (pooling.logprobs, request.pooled) == ([], None)


def test_a_step_from_before_the_queue_is_an_error(engine):
    request, out = engine.add(), engine.step(1)
    with pytest.raises((ValueError, RuntimeError), match="before the OutputQueue was opened"):
        outputs = ps.OutputQueue(engine.sampler)
        outputs.put(out)
        outputs.get()
    assert request.tokens == [1]


@pytest.mark.parametrize("call", ["request", "preempt", "remove", "finish"])
def test_closing_delivers_a_last_step_that_was_left_out(engine, call):
    request = engine.add(stop_token_ids=[4], logprobs=1)
    with ps.OutputQueue(engine.sampler) as outputs:
        outputs.put(engine.step(3))
        engine.step(4)
        getattr(engine.sampler, call)(0)
    first, last = outputs
    assert news([first, last]) == [(request, (3,), NONE), (request, (4,), STOP)]
    assert (last.start, last.logprobs, request.stop_reason) == (1, (None,), 4)


def test_a_queue_that_is_dropped_closes(engine):
    request, outputs = engine.add(max_tokens=2), ps.OutputQueue(engine.sampler)
    outputs.put(engine.step(1))
    del outputs
    engine.step(2)
    assert state(request) == ([1, 2], LENGTH, None)
    ps.OutputQueue(engine.sampler).close()


@pytest.mark.parametrize("kind", ["list", "tensor", "replay"])
def test_the_arguments_of_a_step_may_be_overwritten_before_it_is_put(kind):
    sampler = ps.Sampler(OPS, VOCAB, 4, 8, max_drafts=1, routing=True)
    slots, logits = [0, 1, 2, 3] if kind == "list" else torch.full((4,), -1), torch.eye(VOCAB)[:4]
    given = {"row_starts": torch.arange(5), "routing": torch.arange(4), "pooled": torch.arange(4.0)}
    step = functools.partial(sampler.step, logits, slots, drafts=torch.full((4, 1), -1), **given)
    if kind == "replay":
        out, replay, _ = capture(step, OPS.device)
    requests = [sampler.request(sampler.add([0], each)) for each in [P(pooling=True)] * 2 + [greedy(max_tokens=1)] * 2]
    with ps.OutputQueue(sampler) as outputs:
        slots[:] = [0, 1, 2, 3] if kind == "list" else torch.arange(4)
        if kind == "replay":
            replay()
        else:
            out = step()
        slots[:] = [1, 0, 3, 2] if kind == "list" else torch.tensor([1, 0, 3, 2])
        for tensor in given.values():
            tensor.fill_(3)
        outputs.put(out)
    assert [request.pooled.item() for request in requests[:2]] == [0, 1]
    assert [(request.tokens, request.routing.tolist()) for request in requests[2:]] == [([2], [2]), ([3], [3])]


def test_a_replaced_output_keeps_the_accepted_rows_of_a_tree():
    sampler = ps.Sampler(OPS, VOCAB, 1, 8, max_drafts=2)
    tree = {"drafts": torch.tensor([[1, 2]]), "parents": torch.tensor([[-1, -1]]), "row_starts": torch.tensor([0, 3])}
    out = sampler.step(torch.eye(VOCAB)[[2, 5, 6]], [sampler.add([0], greedy())] * 3, **tree)
    assert dataclasses.replace(out, tokens=out.tokens.clone()).accepted_rows.tolist() == [[0, 2, -1]]


def test_updates_that_the_queue_has_delivered_keep_no_tensors():
    engine = Engine()
    request, outputs = engine.add(), ps.OutputQueue(engine.sampler)
    for turn in range(20):
        engine.sampler.update(0, greedy(stop_token_ids=[1 + turn % 2]))
        outputs.get()
    assert len(request._stop_changes) == 1
    engine.step(2)
    engine.sampler.update(0, greedy())
    outputs.close()
    assert state(request) == ([2], STOP, 2)


def test_a_removed_request_has_the_routing_of_its_tokens():
    sampler = ps.Sampler(OPS, VOCAB, 1, 8, routing=True)
    request = sampler.request(sampler.add([0]))
    with ps.OutputQueue(sampler) as outputs:
        outputs.put(sampler.step(torch.zeros(1, VOCAB), [0], routing=torch.tensor([7])))
        sampler.remove(0)
        assert request.routing is None
    assert request.routing.tolist() == [7]


def test_a_copy_of_a_sampler_reads_its_own_device():
    engine = Engine()
    request = engine.add()
    engine.step(1)
    twin = copy.deepcopy(engine)
    twin.step(2)
    assert (request.tokens, twin.sampler.request(0).tokens) == ([1], [1, 2])


def random_calls(engine, outputs, seed):
    """Return the final state of every request. With a queue, calls also come between a step and its `put`."""
    rng, sampler, requests, preempted = random.Random(seed), engine.sampler, [], []

    def params():
        return greedy(max_tokens=rng.randint(1, 9), stop_token_ids=[rng.randrange(5)], stop_sequences=[[1, 2]])

    def call():
        held = [request.slot for request in requests if request.slot is not None]
        slot, name = (
            rng.choice(held or [None]),
            rng.choice(["add", "add", "fork", "update", "append", "finish", "remove", "preempt"]),
        )
        if name == "add" and sampler.num_free_slots:
            if preempted:
                sampler.resume(preempted.pop())
            else:
                requests.append(sampler.request(sampler.add([0], params())))
        elif slot is None or name == "add":
            return
        elif name == "fork":
            if sampler.num_free_slots:
                requests.append(sampler.request(sampler.fork(slot, rng.choice([None, params()]))))
        elif name == "preempt":
            preempted.append(sampler.preempt(slot))
        else:
            arguments = {"update": [params()], "append": [[rng.randrange(5)]], "finish": [rng.choice([None, 1, 3])]}
            getattr(sampler, name)(slot, *arguments.get(name, ()))

    for _ in range(25):
        call()
        out = engine.step(rng.randrange(5), rng.choice([None, 1, 2]))
        for _ in range(rng.randrange(3)):
            call()
        reads = rng.randrange(3)
        if outputs is not None:
            if reads == 1 and len(outputs):
                outputs.get()
            outputs.put(out)
        elif reads == 0 and seed % 2:
            for request in requests:
                state(request)
    if outputs is None:
        return list(map(state, requests))
    while len(outputs):
        outputs.get()
    return list(map(state, requests))  # The queue is still open, so nothing here comes from the device's history.


@pytest.mark.parametrize("seed", range(12))
def test_the_queue_and_the_device_agree_after_any_calls(seed):
    wanted = random_calls(Engine(), None, seed)
    assert random_calls(Engine(captured=True), None, seed) == wanted
    for engine in (Engine(), Engine(captured=True)):
        assert random_calls(engine, ps.OutputQueue(engine.sampler, capacity=99), seed) == wanted


def test_another_samplers_step_is_refused(engine):
    request, other = engine.add(), Engine()
    other.add()
    with ps.OutputQueue(engine.sampler) as outputs, pytest.raises(ValueError, match="another Sampler"):
        outputs.put(other.step(7), [request, None])
    assert request.tokens == []


def test_a_wrong_list_changes_nothing(engine):
    first, second = engine.add(), engine.add()
    with ps.OutputQueue(engine.sampler) as outputs:
        out = engine.step(3, 4)
        with watching_syncs(OPS.device) as found:
            outputs.put(out, [second, first])
    assert (found, news(outputs)) == ([], [(first, (3,), NONE), (second, (4,), NONE)])


@pytest.mark.parametrize("max_tokens", [2, 9], ids=["the last", "a middle one"])
def test_a_step_that_is_left_out_is_an_error_and_then_the_request_reads_the_device(engine, max_tokens):
    request, outputs = engine.add(max_tokens=max_tokens), ps.OutputQueue(engine.sampler)
    outputs.put(engine.step(3))
    engine.step(4)
    outputs.put(engine.step(5))
    assert news(outputs.get()) == [(request, (3,), NONE)]
    with pytest.raises(RuntimeError, match="was not put"):
        outputs.get()
    assert request.tokens == [3, 4, 5][:max_tokens]


def test_a_repeated_error_does_not_hide_the_steps_that_were_left_out(engine):
    request, outputs = engine.add(allowed_token_ids=[7], bad_words=[[7, 7]]), ps.OutputQueue(engine.sampler)
    engine.step(7)
    engine.step(7)
    outputs.put(engine.step(7))
    with pytest.raises(RuntimeError, match="was not put"):
        outputs.get()
    assert state(request) == ([7], ps.Finish.ERROR, None)


def test_two_steps_may_be_put_late_but_not_swapped():
    engine = Engine()
    request, outputs = engine.add(), ps.OutputQueue(engine.sampler)
    first = engine.step(1)
    engine.sampler.append(0, [2])
    second, third, fourth = map(engine.step, (3, 4, 5))
    for out in (first, second, fourth, third):
        outputs.put(out)
    assert [delta.tokens for _ in range(2) for delta in outputs.get()] == [(1,), (2,), (3,)]
    with pytest.raises(RuntimeError, match="in order"):
        outputs.get()
    assert request.tokens == [1, 2, 3, 4, 5]


def test_a_replay_that_is_put_twice_counts_once():
    engine = Engine(captured=True)
    request = engine.add()
    with ps.OutputQueue(engine.sampler) as outputs:
        for token in (3, 4):
            out = engine.step(token)
            outputs.put(out)
            outputs.put(out)
    assert news(outputs) == [(request, (3,), NONE), (request, (4,), NONE)]


def test_a_preemption_between_a_step_and_its_put_is_reported_after_that_step(engine):
    request = engine.add()
    with ps.OutputQueue(engine.sampler) as outputs:
        out = engine.step(3)
        engine.sampler.preempt(0)
        other = engine.add()
        outputs.put(out)
    assert [(delta.request, delta.tokens, delta.preempted) for delta in outputs] == [
        (request, (3,), False),
        (request, (), True),
    ]
    assert other.tokens == []


def test_a_repeated_end_does_not_reach_the_slots_next_request(engine):
    engine.add(max_tokens=1)
    with ps.OutputQueue(engine.sampler) as outputs:
        outputs.put(engine.step(3))
        out = engine.step(4)
        outputs.get()
        engine.sampler.remove(0)
        successor = engine.add(max_tokens=0)
        outputs.put(out)
        assert (outputs.get(), successor.finish) == ([], NONE)


@pytest.mark.parametrize("has_queue", [False, True])
@pytest.mark.parametrize("call", ["request", "finish", "fork", "preempt", "remove"])
def test_an_error_from_next_inputs_needs_no_step_and_harms_no_neighbour(call, has_queue):
    sampler = ps.Sampler(OPS, VOCAB, 3, 8)
    failing, neighbour = (sampler.request(sampler.add(prompt, greedy())) for prompt in ([5, -200], [5]))
    outputs = ps.OutputQueue(sampler) if has_queue else None
    sampler.next_inputs([0, 1])
    getattr(sampler, call)(0)
    if has_queue:
        outputs.put(sampler.step(torch.eye(VOCAB)[[3, 4]], [0, 1]))
        ends = [delta.finish for delta in outputs.get() if delta.request is failing]
        assert (ends, neighbour.tokens) == ([ps.Finish.ERROR], [4])
    assert state(failing) == ([], ps.Finish.ERROR, None)


@pytest.mark.parametrize("captured", [False, True])
def test_the_reader_hears_of_an_error_from_next_inputs_although_no_step_names_the_request(captured):
    sampler, slots, logits = ps.Sampler(OPS, VOCAB, 1, 8), torch.tensor([0]), torch.zeros(1, VOCAB)
    if captured:
        out, replay, _ = capture(lambda: sampler.step(logits, sampler.next_inputs(slots)[2]), OPS.device)
    request, outputs = sampler.request(sampler.add([5, 150])), ps.OutputQueue(sampler)
    if captured:
        replay()
        outputs.put(out)
    else:
        sampler.next_inputs(slots)
    assert news(outputs.get(timeout=0)) == [(request, (), ps.Finish.ERROR)]


def test_a_prompt_that_ends_in_a_placeholder_runs_on_after_its_prefill():
    sampler = ps.Sampler(OPS, VOCAB, 1, 8)
    request, outputs = sampler.request(sampler.add([5, 150], greedy())), ps.OutputQueue(sampler)
    prefill = sampler.step(torch.eye(VOCAB)[[1]], [0])
    live = sampler.next_inputs([0])[2]
    outputs.put(prefill)
    outputs.put(sampler.step(torch.eye(VOCAB)[[2]], live))
    assert news(outputs.get() + outputs.get()) == [(request, (1,), NONE), (request, (2,), NONE)]


def test_a_compiled_step_is_delivered_in_order_and_compiled_once():
    sampler, graphs = ps.Sampler(OPS, VOCAB, 2, 32), []
    step = torch.compile(sampler.step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    request = sampler.request(sampler.add([0], greedy()))
    with ps.OutputQueue(sampler) as outputs:
        for token in (1, 2, 3):
            out = step(torch.eye(VOCAB)[[token]], torch.tensor([0]))
            sampler.append(0, [9])
            outputs.put(out, [request])
    step(torch.eye(VOCAB)[[4]], torch.tensor([0]))
    assert [token for delta in outputs for token in delta.tokens] == [1, 9, 2, 9, 3, 9]
    assert (request.tokens[6:], len(graphs)) == ([4], 1)


@pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])
def test_an_output_stays_valid_after_later_steps(backend):
    sampler = ps.Sampler(ps.select("cpu", backend=backend), VOCAB, 1, 16, max_logprobs=1)
    request = sampler.request(sampler.add([0], greedy(logprobs=1)))
    with ps.OutputQueue(sampler, capacity=9) as outputs:
        for out in [sampler.step(torch.eye(VOCAB)[[token]], [0]) for token in range(6)]:
            outputs.put(out)
    assert [(delta.tokens, *delta.logprobs[0].top) for delta in outputs] == [((token,), token) for token in range(6)]
    assert request.tokens == list(range(6))


@pytest.mark.parametrize("has_idle_thread", [False, True])
def test_one_thread_may_put_more_steps_than_the_capacity(has_idle_thread, monkeypatch):
    monkeypatch.setattr(output_queue, "_PATIENCE_SECONDS", 0.01)
    engine, done = Engine(), threading.Event()
    request = engine.add()
    with ThreadPoolExecutor(1) as pool, ps.OutputQueue(engine.sampler, capacity=2) as outputs:
        if has_idle_thread:
            pool.submit(done.wait, 30)
        for token in range(9):
            outputs.put(engine.step(token))
        done.set()
        assert (len(outputs), request.num_placeholders) == (9, 2)
    assert [delta.tokens for delta in outputs] == [(token,) for token in range(9)]


def test_an_idle_pool_thread_hangs_neither_put_nor_get(monkeypatch):
    monkeypatch.setattr(output_queue, "_PATIENCE_SECONDS", 0.01)
    engine, tokens = Engine(), []
    engine.add()
    outputs = ps.OutputQueue(engine.sampler, capacity=2)
    with ThreadPoolExecutor(1) as pool:
        outputs.put(engine.step(0))
        pool.submit(outputs.get).result()
        for token in range(6):
            outputs.put(engine.step(token))
        with pytest.raises(RuntimeError, match="would wait for ever"):
            for delta in outputs:
                tokens += delta.tokens
    assert tokens == list(range(6))


def test_get_raises_if_no_thread_could_put_a_step(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    with pytest.raises(RuntimeError, match="no other thread"):
        ps.OutputQueue(Engine().sampler).get()


@pytest.mark.parametrize("has_queue", [False, True])
def test_nothing_keeps_a_removed_request_that_was_never_read(engine, has_queue):
    outputs = ps.OutputQueue(engine.sampler) if has_queue else None
    parent, out = weakref.ref(engine.add()), engine.step(1)
    engine.sampler.fork(0)
    if has_queue:
        outputs.put(out)
        while len(outputs):
            outputs.get()
    engine.sampler.remove(0)
    gc.collect()
    assert parent() is None and engine.sampler.request(1).tokens == [1]


def test_a_pickled_delta_does_not_grow_with_the_output():
    engine, sizes = Engine(max_len=8192, max_logprobs=1, entropy=True), []
    engine.add(logprobs=1)
    with ps.OutputQueue(engine.sampler) as outputs:
        for appended in (1, 4000):
            engine.sampler.append(0, [1] * appended)
            outputs.put(engine.step(2))
            sizes.append(len(pickle.dumps(outputs.get()[-1])))
    assert sizes[1] < sizes[0] + 8


class LargestResult(TorchDispatchMode):
    """Finds the most elements that any torch operation writes."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and func is not torch.ops.aten.index_put_.default:  # That one returns the whole table.
            sizes = (leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            self.elements = max([self.elements, *sizes])
        return result


def test_no_call_copies_the_whole_history_table():
    sampler = ps.Sampler(OPS, VOCAB, 2, 2**20)
    sampler.step(torch.eye(VOCAB)[[1]], [sampler.add([0], greedy())])
    with LargestResult() as largest:
        sampler.append(0, [2])
        sampler.update(0, greedy(top_k=3))
        child = sampler.request(sampler.fork(0))
        sampler.resume(sampler.preempt(0))
        sampler.finish(1, keep=1)
        sampler.remove(1)
        assert (sampler.export_request(0)["tokens"], child.tokens) == ([1, 2], [1])
    assert 0 < largest.elements < 2**13
