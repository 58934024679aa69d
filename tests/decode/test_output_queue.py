"""Delivery: order, back-pressure, errors, shutdown, ranks and the side stream."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from sharded_threads import on_ranks

import portable_sampling as ps
from portable_sampling.decode.delivery import transfer
from portable_sampling_conformance.probes.graphs import capture

OPS = ps.select("cpu", backend="eager")


class Engine:
    """One greedy request that is told which token to make."""

    def __init__(self, **queue):
        self.sampler = ps.Sampler(OPS, 50, 1, 64, max_drafts=2)
        self.outputs = ps.OutputQueue(self.sampler, **queue)
        self.add()

    def add(self):
        self.request = self.sampler.request(
            self.sampler.add([0], ps.SamplingParams(temperature=0, stop_token_ids=[49]))
        )

    def step(self, *run):
        drafts = {"drafts": torch.tensor([run[:-1]]), "row_starts": torch.tensor([0, len(run)])} if run[1:] else {}
        return self.sampler.step(torch.eye(50)[list(run)], [0] * len(run), **drafts)

    def make(self, *run):
        self.outputs.put(self.step(*run), [self.request], timeout=30)


def tokens_of(deltas):
    return [delta.tokens for delta in deltas]


def test_placeholders_are_filled_and_those_after_the_stop_are_dropped():
    engine = Engine()
    request = engine.request
    for run in ([1], [2, 49, 3], [4]):
        engine.make(*run)
    assert (request.tokens, request.num_placeholders) == ([], 5)
    assert tokens_of(engine.outputs.get()) == [(1,)]
    assert (request.tokens, request.num_placeholders) == ([1], 4)
    assert tokens_of(engine.outputs.get()) == [(2, 49)]
    assert (request.tokens, request.num_placeholders, request.finish) == ([1, 2, 49], 0, ps.Finish.STOP)
    assert engine.outputs.get() == []


def test_a_late_result_never_reaches_the_slots_next_request():
    engine = Engine()
    first, out = engine.request, engine.step(49)
    engine.sampler.remove(0)
    engine.add()
    engine.outputs.put(out, [first])
    engine.make(2)
    engine.outputs.close()
    assert (first.tokens, engine.request.tokens, engine.request.finish) == ([49], [2], ps.Finish.NONE)


def test_the_output_may_be_overwritten_once_it_is_put():
    engine = Engine()
    engine.outputs.put(out := engine.step(7), [engine.request])
    out.tokens.zero_()
    assert tokens_of(engine.outputs.get()) == [(7,)]


def test_a_slow_reader_slows_the_producer_and_loses_nothing():
    engine, lags = Engine(capacity=2), []

    def produce():
        with engine.outputs:
            for token in range(20):
                engine.make(token)
                lags.append(token + 1 - len(engine.request.tokens))

    with ThreadPoolExecutor(1) as pool:
        producer, got = pool.submit(produce), []
        while len(lags) < 2 and not producer.done():
            time.sleep(0.005)
        for delta in engine.outputs:
            got += delta.tokens
            time.sleep(0.005)
        producer.result()
    assert got == list(range(20))
    assert max(lags) == 2


def test_timeouts_lose_nothing():
    engine = Engine(capacity=1)
    with pytest.raises(TimeoutError):
        engine.outputs.get(timeout=0)
    engine.make(1)
    with pytest.raises(TimeoutError, match="1 unread steps"):
        engine.outputs.put(out := engine.step(2), [engine.request], timeout=0)
    engine.outputs.get()
    engine.outputs.put(out, [engine.request])
    engine.outputs.get()
    assert engine.request.tokens == [1, 2]


def test_the_producers_exception_reaches_the_reader_after_the_steps_before_it():
    engine = Engine()
    with pytest.raises(MemoryError), engine.outputs:
        engine.make(1)
        raise MemoryError
    assert tokens_of(engine.outputs.get()) == [(1,)]
    with pytest.raises(RuntimeError, match="closed by an error") as raised:
        engine.outputs.get()
    assert isinstance(raised.value.__cause__, MemoryError)


def test_the_readers_exception_frees_a_blocked_producer():
    engine = Engine(capacity=1)
    engine.make(1)
    with ThreadPoolExecutor(1) as pool:
        producer = pool.submit(engine.make, 2)
        with pytest.raises(BrokenPipeError), engine.outputs:
            raise BrokenPipeError
        assert isinstance(producer.exception(30).__cause__, BrokenPipeError)


def test_a_failed_download_surfaces_on_both_sides_and_no_later_token_hides_the_gap():
    engine = Engine()
    engine.make(1)
    engine.make(2)
    with (
        mock.patch.object(transfer.Download, "wait", side_effect=OSError("lost")),
        pytest.raises(OSError, match="lost"),
    ):
        engine.outputs.get()
    for call in (engine.outputs.get, lambda: engine.make(3)):
        with pytest.raises(RuntimeError) as raised:
            call()
        assert isinstance(raised.value.__cause__, OSError)
    assert engine.request.tokens == [1, 2, 3]  # They are read from the device.


def test_an_interrupted_wait_loses_nothing():
    engine = Engine()
    engine.make(1)
    with mock.patch.object(transfer.Download, "wait", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.outputs.get()
    assert tokens_of(engine.outputs.get()) == [(1,)]


def test_a_reader_that_leaves_its_loop_loses_no_other_requests_delta():
    sampler = ps.Sampler(OPS, 50, 3, 8)
    requests = [sampler.request(sampler.add([0], ps.SamplingParams(temperature=0))) for _ in range(3)]
    with ps.OutputQueue(sampler) as outputs:
        for tokens in ([1, 2, 3], [4, 5, 6]):
            outputs.put(sampler.step(torch.eye(50)[tokens], [0, 1, 2]), requests)
    assert [next(iter(outputs)).tokens for _ in range(2)] == [(1,), (2,)]
    assert tokens_of(outputs.get()) == [(3,)]
    assert tokens_of(outputs) == [(4,), (5,), (6,)]


def test_shutdown_drains_and_wakes_the_reader():
    engine = Engine()
    engine.make(1)
    engine.make(2)
    with pytest.raises(ValueError, match="already has an OutputQueue"):
        ps.OutputQueue(engine.sampler)
    engine.outputs.close()
    assert engine.request.tokens == [1, 2]
    assert tokens_of(engine.outputs) == [(1,), (2,)]
    with pytest.raises(RuntimeError, match="closed"):
        engine.make(3)
    with ThreadPoolExecutor(1) as pool, ps.OutputQueue(engine.sampler) as outputs:
        reader = pool.submit(outputs.get, 30)
    assert (reader.result(), outputs.get()) == (None, None)


def test_a_preemption_is_reported_once_in_order_and_not_after_the_end():
    engine = Engine()
    for token in (1, 2, 49):
        engine.make(token)
        engine.sampler.resume(engine.sampler.preempt(0))
    engine.outputs.close()
    got = [(delta.tokens, delta.preempted) for delta in engine.outputs]
    assert got == [((1,), False), ((), True), ((2,), False), ((), True), ((49,), False)]


def test_put_checks_its_requests():
    engine = Engine()
    out = engine.step(1)
    with pytest.raises(TypeError, match=r"what Sampler\.request returns, or None, not int"):
        engine.outputs.put(out, [0])
    with pytest.raises(ValueError, match="2 entries, but the step had 1"):
        engine.outputs.put(out, [None, None])
    with pytest.raises(ValueError, match="a request of another Sampler"):
        engine.outputs.put(out, [Engine().request])
    with pytest.raises(TypeError, match="error must be an exception or None, not str"):
        engine.outputs.close("done")
    engine.outputs.put(out, [engine.request])
    assert tokens_of(engine.outputs.get()) == [(1,)]


def test_a_slot_named_twice_in_a_replay_harms_no_other_request():
    sampler, logits, slots = ps.Sampler(OPS, 50, 2, 8), torch.eye(50)[[1, 2, 3]], torch.full((3,), -1)
    out, replay, _ = capture(lambda: sampler.step(logits, slots), OPS.device)
    twice, other = (sampler.request(sampler.add([0], ps.SamplingParams(temperature=0, max_tokens=n))) for n in (1, 2))
    slots.copy_(torch.tensor([0, 0, 1]))
    with ps.OutputQueue(sampler) as outputs:
        for _ in range(2):
            replay()
            outputs.put(out)
    assert (twice.tokens, other.tokens, twice.finish, other.finish) == ([1], [3, 3], *[ps.Finish.LENGTH] * 2)


@pytest.mark.parametrize(
    ("rank", "ranks", "has_group", "delivers"),
    [
        (1, None, False, True),
        (1, None, True, False),
        (0, "first", False, True),
        (1, "first", False, False),
        (1, "all", True, True),
    ],
)
def test_ranks(rank, ranks, has_group, delivers):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    try:
        engine = Engine(ranks=ranks, group=torch.distributed.group.WORLD if has_group else None)
    finally:
        torch.distributed.destroy_process_group()
    engine.make(5)
    assert engine.outputs.delivers == len(engine.outputs) == delivers
    assert engine.request.tokens == ([] if delivers else [5])
    engine.outputs.close()
    assert (tokens_of(engine.outputs), engine.request.tokens) == ([(5,)] * delivers, [5])


def test_a_sharded_sampler_delivers_on_the_first_rank_of_its_own_group(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: group.rank)

    def work(group):
        sampler = ps.Sampler(ps.VocabShard(OPS, 50, 25 * group.rank, 25, group=group), 50, 1, 8)
        request = sampler.request(sampler.add([0], ps.SamplingParams(temperature=0)))
        with ps.OutputQueue(sampler) as outputs:
            outputs.put(sampler.step(torch.eye(50)[[30]].chunk(2, dim=1)[group.rank], [0]))
        return tokens_of(outputs), request.tokens

    assert on_ranks(2, work) == [([(30,)], [30]), ([], [30])]


def test_the_copy_runs_on_a_mock_side_stream_and_only_the_reader_waits(monkeypatch):
    """A mock of a device's streams checks the order of calls. `test_launch_path` has the test for a real one."""
    streams = mock.Mock()

    @contextlib.contextmanager
    def on(stream):
        streams.enter(stream)
        yield
        streams.leave()

    engine, streams.stream = Engine(), on
    engine.outputs.close()
    monkeypatch.setattr(transfer, "stream_module", lambda device: streams)
    monkeypatch.setattr(transfer, "_pinned_like", torch.empty_like)
    outputs = ps.OutputQueue(engine.sampler)
    outputs.put(engine.step(7), [engine.request])
    side, main, call = streams.Stream.return_value, streams.current_stream.return_value, mock.call
    order = [call.Stream().wait_stream(main), call.enter(side), call.Event().record(side), call.leave()]
    assert streams.mock_calls[-4:] == order
    assert not any("synchronize" in name for name, *_ in streams.mock_calls)
    assert tokens_of(outputs.get()) == [(7,)]
    assert streams.mock_calls[-1] == call.Event().synchronize()


def test_a_waiting_reader_asks_a_fake_runtime_to_exempt_it_from_captures(monkeypatch):
    """The runtime's function swaps the calling thread's capture mode with its argument. 0 is global, and 1 is local."""
    engine, modes, while_waiting = Engine(), {}, []

    def exchange(pointer):
        thread = threading.get_ident()
        modes[thread], pointer._obj.value = pointer._obj.value, modes.get(thread, 0)
        return 0

    def wait(download, original=transfer.Download.wait):
        while_waiting.append(modes[threading.get_ident()])
        return original(download)

    monkeypatch.setattr(transfer, "_exchange", lambda device_type: exchange)
    monkeypatch.setattr(torch.cpu, "device", contextlib.nullcontext, raising=False)
    monkeypatch.setattr(transfer.Download, "wait", wait)
    engine.make(7)
    with ThreadPoolExecutor(1) as pool:
        assert tokens_of(pool.submit(engine.outputs.get).result()) == [(7,)]
    assert while_waiting == [1] and list(modes.values()) == [0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_capture_survives_a_reader():
    sampler, logits = ps.Sampler(ps.select("cuda"), 50, 1, 64), torch.eye(50, device="cuda")[7:8]
    request = sampler.request(sampler.add([0], ps.SamplingParams(temperature=0)))
    outputs, slots, graph = ps.OutputQueue(sampler), torch.tensor([0], device="cuda"), torch.cuda.CUDAGraph()
    outputs.put(sampler.step(logits, slots), [request])
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        out = sampler.step(logits, slots)
        assert tokens_of(pool.submit(outputs.get).result()) == [(7,)]
    graph.replay()
    assert out.tokens.tolist() == [[7]]


def test_nothing_is_put_twice():
    engine = Engine()
    request, out = engine.request, engine.step(1)
    engine.outputs.put(out, [request], timeout=float("inf"))
    with pytest.raises(ValueError, match="already put"):
        engine.outputs.put(out, [request])
    with pytest.raises(ValueError, match="more than once"):
        engine.outputs.put(engine.sampler.step(torch.zeros(2, 50), [-1, -1]), [request, request])
    with pytest.raises(ValueError, match="more than once"):
        engine.sampler.step(torch.zeros(2, 50), [0, 0], drafts=torch.tensor([[1], [1]]), row_starts=torch.arange(3))
    assert tokens_of(engine.outputs.get(timeout=float("inf"))) == [(1,)] and not len(engine.outputs)
    assert engine.sampler.export_request(0)["tokens"] == [1]


def test_nor_is_a_step_put_again_in_another_queue():
    engine = Engine()
    engine.outputs.close()
    with ps.OutputQueue(engine.sampler) as outputs:
        outputs.put(out := engine.step(1), [engine.request])
    with ps.OutputQueue(engine.sampler) as outputs, pytest.raises(ValueError, match="already put"):
        outputs.put(out, [engine.request])
    assert engine.request.tokens == [1]
