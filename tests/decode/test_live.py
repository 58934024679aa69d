"""`update`, `fork`, `append` and `finish`, one situation at a time. `test_against_plain_loop` mixes them."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from decode_plain import Echo
from preparing_backend import Preparing
from sharded_threads import even_slices, on_shards

import portable_sampling as ps
from portable_sampling_conformance.probes.graphs import capture
from portable_sampling_conformance.probes.syncs import watching_syncs

OPS = ps.select("cpu", backend="eager")
P, VOCAB = ps.SamplingParams, 40
NONE, STOP, LENGTH = ps.Finish.NONE, ps.Finish.STOP, ps.Finish.LENGTH
GREEDY = P(temperature=0)


def greedy(**settings):
    return P(temperature=0, **settings)


class Engine:
    """Its requests are told which token to prefer. Nothing is read until `drain`."""

    def __init__(self, params=GREEDY, prompt=(0,), max_len=16, **options):
        self.sampler = ps.Sampler(OPS, VOCAB, 3, max_len, seed=0, **options)
        self.outputs, self.has_routing = ps.OutputQueue(self.sampler, capacity=99), "routing" in options
        self.request = self.sampler.request(self.sampler.add(prompt, params))

    def step(self, token, slot=0):
        routing = torch.tensor([[token, slot]], dtype=torch.int16) if self.has_routing else None
        return self.sampler.step(5 * torch.eye(VOCAB)[token, None], [slot], routing=routing)

    def make(self, *tokens, slot=0):
        for token in tokens:
            self.outputs.put(self.step(token, slot), [self.sampler.request(slot)])

    def drain(self):
        deltas = []
        while len(self.outputs):
            deltas += self.outputs.get()
        return deltas

    def news(self):
        return [(delta.tokens, delta.finish, delta.dropped) for delta in self.drain()]

    def on_device(self, slot=0):
        data = self.sampler.export_request(slot)
        return data["tokens"], ps.Finish[data["finish"]]


def test_finish_takes_back_delivered_tokens_and_holds_back_those_in_flight():
    engine = Engine(greedy(logprobs=1, max_tokens=5), max_logprobs=1, entropy=True, routing=True)
    engine.make(1, 2, 3)
    engine.drain()
    engine.make(4, 5)  # These reach `max_tokens`, but the stop string came first.
    engine.sampler.finish(0, keep=1)
    engine.make(6)
    request = engine.request
    assert engine.news() == [((), STOP, 2)]
    assert (request.tokens, request.finish) == engine.on_device() == ([1], STOP)
    assert (len(request.logprobs), len(request.entropy), request.routing.tolist()) == (1, 1, [[1, 0]])


def test_finish_without_keep_delivers_all_even_after_remove():
    engine = Engine(routing=True)
    engine.make(1, 2)
    engine.sampler.finish(0)
    engine.sampler.remove(0)
    assert engine.news() == [((1,), NONE, 0), ((2,), NONE, 0), ((), STOP, 0)]
    assert (engine.request.routing.tolist(), engine.request.stop_reason) == ([[1, 0], [2, 0]], None)


def test_a_waiting_reader_hears_of_finish():
    engine = Engine()
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(engine.outputs.get, 30)
        engine.sampler.finish(0)
        assert [delta.finish for delta in reader.result()] == [STOP]


@pytest.mark.parametrize("was_read", [True, False])
@pytest.mark.parametrize(("keep", "finish"), [(None, LENGTH), (10**30, LENGTH), (2, STOP), (1, STOP), (0, STOP)])
def test_a_request_that_finished_by_itself_has_one_last_delta(keep, finish, was_read):
    engine = Engine(greedy(max_tokens=2), routing=True)
    engine.make(1, 2)
    deltas = engine.drain() if was_read else []
    engine.sampler.finish(0, keep)
    deltas += engine.drain()
    assert [delta.finish for delta in deltas if delta.finish] == [deltas[-1].finish] == [LENGTH if was_read else finish]
    assert (engine.request.tokens, engine.request.finish) == engine.on_device() == ([1, 2][:keep], finish)
    assert len(engine.request.routing) == len(engine.request.tokens)


@pytest.mark.parametrize(("tokens", "reason"), [((1, 9), 9), ((7, 8), (7, 8)), ((1, 6), (6,)), ((1, 8), None)])
def test_stop_reason_is_that_of_the_params_in_force_and_moves(tokens, reason):
    engine = Engine(greedy(stop_token_ids=[9], stop_sequences=[[7, 8], [6]], max_tokens=2))
    engine.make(*tokens)
    engine.sampler.update(0, greedy(stop_token_ids=[8]))
    moved = engine.sampler.import_request(engine.sampler.export_request(0), slot=2)
    assert engine.request.stop_reason == engine.sampler.request(moved).stop_reason == reason
    assert (moved, engine.sampler.add([0])) == (2, 1)


def test_update_changes_the_log_probabilities_from_the_next_step_on():
    engine = Engine(max_logprobs=2)
    for token, logprobs in enumerate((2, None, 1, None)):
        engine.make(token)
        engine.sampler.update(0, greedy(logprobs=logprobs))
    assert [[len(entry.top) for entry in delta.logprobs] for delta in engine.drain()] == [[], [2], [], [1]]
    assert [entry and len(entry.top) for entry in engine.request.logprobs] == [None, 2, None, 1]
    moved = engine.sampler.import_request(engine.sampler.export_request(0))
    assert engine.sampler.request(moved).logprobs == engine.request.logprobs


def test_a_lower_limit_ends_a_request_at_once_and_a_higher_one_does_not_revive_it():
    engine = Engine()
    engine.make(1, 2, 3)
    engine.sampler.update(0, greedy(max_tokens=2))
    assert engine.news()[3:] == [((), LENGTH, 0)]
    assert engine.on_device(engine.sampler.import_request(engine.sampler.export_request(0))) == ([1, 2, 3], LENGTH)
    engine.sampler.update(0, GREEDY)
    engine.make(4)
    assert (engine.news(), engine.on_device()) == ([], ([1, 2, 3], LENGTH))


def test_a_budget_that_comes_later_counts_a_block_that_the_prompt_opened():
    engine = Engine(prompt=[30, 1], think_start=[30], think_end=[31])
    engine.make(2)
    engine.sampler.update(0, greedy(thinking_budget=3))
    engine.make(3, 4, 5)
    assert engine.on_device()[0] == [2, 3, 31, 5]


def test_repeated_steps_follow_an_update():
    sampler = ps.Sampler(ps.select("cpu", backend=Preparing(), verify=False), VOCAB, 1, 16)
    logits, slot = -torch.arange(float(VOCAB))[None], sampler.add([5], GREEDY)
    assert [int(sampler.step(logits, [slot]).tokens) for _ in range(3)] == [0, 0, 0]
    sampler.update(slot, greedy(presence_penalty=9))
    assert [int(sampler.step(logits, [slot]).tokens) for _ in range(3)] == [1, 2, 3]


def test_seeds():
    sampler = Engine(P()).sampler
    parent = sampler.request(0)
    seed = parent.seed
    sampler.update(0, P(top_k=30))
    twin, other = (sampler.request(sampler.fork(0, P(top_k=30, seed=named))) for named in (seed, None))
    assert seed == parent.seed == twin.seed != other.seed and other.params == parent.params == P(top_k=30)
    tokens = torch.cat([sampler.step(torch.zeros(3, VOCAB), [0, 1, 2]).tokens for _ in range(8)], dim=1).tolist()
    assert tokens[0] == tokens[1] != tokens[2]


@pytest.mark.parametrize("seed", [None, 7])
def test_each_child_gets_a_seed_of_its_own(seed):
    sampler = ps.Sampler(OPS, VOCAB, 5, 16, seed=0)
    parent = sampler.request(sampler.add([1], P(seed=seed)))
    family = [parent, *(sampler.request(sampler.fork(0)) for _ in range(3))]
    derived = {ps.derive_seed(parent.seed, index) for index in range(8)}
    assert len({each.seed for each in family[1:]} - derived) == 3
    sampler.update(1, family[1].params)
    for _ in range(8):
        sampler.step(torch.zeros(4, VOCAB), [0, 1, 2, 3])
    assert len({tuple(each.tokens) for each in family}) == 4 and family[1].seed != parent.seed

    elsewhere = ps.Sampler(OPS, VOCAB, 2, 16)
    fourth = elsewhere.fork(elsewhere.import_request(sampler.export_request(0)))
    assert elsewhere.request(fourth).seed == sampler.request(sampler.fork(0)).seed


def test_a_child_inherits_tokens_in_flight_that_its_parent_then_loses():
    engine = Engine(entropy=True, routing=True)
    engine.make(1, 2)
    child = engine.sampler.request(engine.sampler.fork(0))
    engine.sampler.finish(0, keep=1)
    engine.sampler.append(child.slot, [7])
    engine.make(3, slot=child.slot)
    engine.sampler.finish(child.slot)
    assert (child.tokens, child.num_placeholders) == ([], 4)
    assert [delta.tokens for delta in engine.drain() if delta.request is child] == [(1, 2), (7,), (3,), ()]
    assert (engine.request.tokens, [entry is None for entry in child.entropy]) == ([1], [False, False, True, False])
    assert child.routing.tolist() == [[1, 0], [2, 0], [-1, -1], [3, 1]]


def test_the_child_of_a_finished_request_is_finished():
    engine = Engine(greedy(stop_token_ids=[2]))
    engine.make(1, 2)
    engine.drain()
    child = engine.sampler.request(engine.sampler.fork(0, GREEDY))
    engine.sampler.finish(0, keep=0)
    engine.make(3, slot=child.slot)
    assert (engine.news(), child.stop_reason, engine.request.tokens) == ([((1, 2), STOP, 0)], 2, [])


def test_appended_tokens_match_no_stop_and_are_cut_at_the_limit():
    engine = Engine(greedy(stop_token_ids=[9], stop_sequences=[[7, 8]], max_tokens=150), max_len=200)
    tokens = [9, 7, 8] * 60
    for part in (tokens[:3], [], tokens[3:], [1]):
        engine.sampler.append(0, part)
    assert engine.news() == [((9, 7, 8), NONE, 0), (tuple(tokens[3:150]), LENGTH, 0)]
    assert engine.on_device() == (tokens[:150], LENGTH)
    assert engine.sampler.state.counts[0, 7:10].tolist() == [50, 50, 50]


def test_a_request_with_only_appended_tokens_moves_to_a_sampler_with_routing():
    engine = Engine(routing=True)
    engine.sampler.append(0, [7])
    moved = engine.sampler.import_request(engine.sampler.export_request(0))
    engine.make(3, slot=moved)
    engine.sampler.finish(moved)
    engine.drain()
    assert engine.sampler.request(moved).routing.tolist() == [[-1, -1], [3, 1]]


def test_calls_between_a_step_and_its_put_follow_that_step():
    engine = Engine()
    out = engine.step(1)
    engine.sampler.append(0, [2])
    child = engine.sampler.request(engine.sampler.fork(0))
    engine.outputs.put(out, [engine.request])
    engine.sampler.step(torch.zeros(1, VOCAB), [-1])  # Never put.
    engine.sampler.append(0, [3])
    engine.make(4)
    engine.drain()
    assert (engine.request.tokens, child.tokens) == ([1, 2, 3, 4], [1, 2])
    engine.sampler.step(torch.zeros(1, VOCAB), [-1])
    engine.sampler.finish(0)
    assert [delta.finish for delta in engine.outputs.get(timeout=0)] == [STOP]


def test_a_get_between_a_step_and_its_put_lets_no_call_pass_that_step():
    engine = Engine()
    out = engine.step(1)
    engine.sampler.append(0, [2])
    child = engine.sampler.request(engine.sampler.fork(0))
    assert engine.drain() == []
    with pytest.raises(TimeoutError):
        engine.outputs.get(timeout=0)
    with pytest.raises(RuntimeError, match="put the last step"):
        engine.outputs.get()
    engine.outputs.put(out, [engine.request])
    assert child.num_placeholders == 2
    engine.drain()
    assert engine.request.tokens == child.tokens == engine.on_device()[0] == [1, 2]


def test_calls_after_a_warm_up_step_come_before_the_first_replay():
    engine, logits, slots = Engine(), 5 * torch.eye(VOCAB)[[3, 4]], torch.tensor([-1, -1])
    sampler = engine.sampler
    sampler.step(logits, slots)  # Never put.
    out, replay, _ = capture(lambda: sampler.step(logits, slots), OPS.device)
    sampler.append(0, [2])
    child = sampler.request(sampler.fork(0))
    slots.copy_(torch.arange(2))
    replay()
    engine.outputs.put(out, [engine.request, child])
    engine.drain()
    assert (engine.request.tokens, child.tokens) == ([2, 3], [2, 4])


def test_a_step_from_before_the_queue_holds_nothing_back():
    sampler = ps.Sampler(OPS, VOCAB, 1, 16)
    sampler.step(torch.zeros(1, VOCAB), [sampler.add([0])])
    outputs = ps.OutputQueue(sampler)
    sampler.finish(0)
    assert len(outputs) == 1


def test_another_default_device():
    engine = Engine()
    with torch.device("meta"):
        engine.sampler.append(0, [1])
        engine.sampler.update(0, P())
        engine.sampler.finish(engine.sampler.fork(0, GREEDY), keep=1)
    assert engine.on_device(1) == ([1], STOP)


def test_without_a_queue_the_request_shows_the_calls():
    sampler = ps.Sampler(OPS, VOCAB, 2, 16)
    sampler.append(sampler.add([0]), [1, 2])
    child = sampler.request(sampler.fork(0))
    sampler.append(child.slot, [3, 4])
    sampler.finish(child.slot, keep=3)
    assert (sampler.request(0).tokens, child.tokens, child.finish) == ([1, 2], [1, 2, 3], STOP)
    assert sampler.next_inputs([0, 1])[0].tolist() == [2, 0]


class Failing(Echo):
    def advance(self, tokens, logits, rows):
        if tokens[0] == 13:
            raise ValueError("no 13")
        return super().advance(tokens, logits, rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.update(0, P(top_k=1, logprobs=3)), "max_logprobs"),
        (lambda s: s.update(0, P(pooling=True)), "cannot change"),
        (lambda s: s.update(0, {"top_k": 1}), "must be a SamplingParams"),
        (lambda s: s.update(7, GREEDY), "slot 7 holds no request"),
        (lambda s: s.fork(0, P()), "no free slot"),
        (lambda s: s.append(0, [1, VOCAB]), "outside the vocabulary"),
        (lambda s: s.append(0, [1, -1]), "at least 0"),
        (lambda s: s.append(0, "text"), "list of token ids"),
        (lambda s: s.append(0, [1, 13]), "no 13"),
        (lambda s: s.append(1, [1]), "pooling request"),
        (lambda s: s.finish(0, keep=-1), "keep must be at least 0"),
        (lambda s: s.import_request(s.export_request(0), slot=1), "slot 1 already holds"),
        (lambda s: s.import_request(s.export_request(0), slot=3), "slot must be from 0 to 2"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    engine = Engine(greedy(extra={"echo": 1.0}), stages=[Failing()])
    sampler = engine.sampler
    sampler.add([1], P(pooling=True))
    sampler.add([1])

    def standing():
        return [sampler.export_request(slot) for slot in range(3)], sampler.state.counts.tolist(), sampler._seeds_given

    before = standing()
    with pytest.raises((ValueError, TypeError), match=message):
        call(sampler)
    assert standing() == before and not len(engine.outputs)


def script(sampler, launch, params):
    """Every call, between steps of three slots. Returns each request's tokens and reason."""
    parent = sampler.request(sampler.add([1, 2], params))
    requests = [parent, None, None]
    with ps.OutputQueue(sampler, capacity=9) as outputs:
        for turn in range(6):
            outputs.put(launch(), requests)
            if turn == 0:
                requests[1] = sampler.request(sampler.fork(0))
                sampler.append(0, [3, 3])
            elif turn == 2:
                sampler.update(1, dataclasses.replace(params, top_k=2, presence_penalty=3, max_tokens=5))
                requests[2] = sampler.request(sampler.fork(0, dataclasses.replace(params, seed=9)))
            elif turn == 4:
                sampler.finish(0, keep=4)
    assert [(len(request.tokens), request.finish) for request in requests] == [(4, STOP), (5, LENGTH), (8, NONE)]
    return [request.tokens for request in requests]


LOGITS, SLOTS = torch.randn(3, VOCAB, generator=torch.Generator().manual_seed(0)), torch.arange(3)


def plainly(params, **options):
    sampler = ps.Sampler(OPS, VOCAB, 3, 16, **options)
    return script(sampler, lambda: sampler.step(LOGITS, SLOTS), params)


def test_a_captured_step_follows_every_call():
    sampler, params = ps.Sampler(OPS, VOCAB, 3, 16, stages=[Echo()]), P(seed=1, extra={"echo": 3.0})
    sampler.step(LOGITS, SLOTS)
    out, replay, _ = capture(lambda: sampler.step(LOGITS, SLOTS), OPS.device)
    assert script(sampler, lambda: replay() or out, params) == plainly(params, stages=[Echo()])


def test_ranks_follow_every_call():
    def work(shard, cut):
        sampler = ps.Sampler(shard, VOCAB, 3, 16, seed=0)
        return script(sampler, lambda: sampler.step(cut(LOGITS), SLOTS), P(seed=1))

    assert on_shards(OPS, VOCAB, even_slices(VOCAB, 2), work) == plainly(P(seed=1))


def test_no_call_waits_for_the_device():
    options = {
        "stages": [Echo()],
        "think_start": [3],
        "think_end": [4],
        "drafter": ps.SuffixDrafter(OPS, store_tokens=9),
    }
    engine = Engine(P(extra={"echo": 1.0}), **options)
    sampler = engine.sampler
    data = sampler.export_request(0)
    engine.make(1)
    with watching_syncs(OPS.device) as found:
        sampler.update(0, P(extra={"echo": 2.0}, thinking_budget=1))
        sampler.append(sampler.fork(0, engine.request.params), [3, 5])
        sampler.finish(sampler.import_request(data, slot=2), keep=0)
        sampler.remove(1)
    assert found == []


def test_a_delta_and_a_request_can_be_pickled():
    engine = Engine(greedy(logprobs=1), max_logprobs=1, sampling_mask=True, routing=True)
    engine.make(1, 2)
    engine.sampler.preempt(0)
    engine.request.name = "the engine's own"
    [first], [second] = engine.outputs.get(), engine.outputs.get()
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(first))))
    assert (copy.tokens, copy.logprobs, copy.request.params) == ((1,), first.logprobs, first.request.params)
    assert (copy.request.prompt_ids, copy.request.name, copy.request.num_placeholders) == ((0,), "the engine's own", 0)
    assert copy.sampling_mask[0].equal(first.sampling_mask[0])
    with pytest.raises(AttributeError, match="pickle the Request"):
        _ = pickle.loads(pickle.dumps(second)).request.tokens
    whole = pickle.loads(pickle.dumps(engine.request))
    assert (whole.tokens, whole.logprobs) == ([1, 2], engine.request.logprobs)
    assert engine.sampler.resume(engine.request) == 0
