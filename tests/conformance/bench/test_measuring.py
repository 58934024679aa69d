import dataclasses
import functools
import itertools

import pytest
import torch
from bench_helpers import BRIEF, CPU, Altered, case, distance_from_reference, small_cases, workload

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling_conformance.bench import peers, runner, suites
from portable_sampling_conformance.bench.clocks import HostClock, Timer
from portable_sampling_conformance.bench.logits import Pool, resized
from portable_sampling_conformance.bench.measuring import Effort, measure
from portable_sampling_conformance.bench.results import STEP
from portable_sampling_conformance.bench.routes import Route, bare_reads
from portable_sampling_conformance.bench.settings import ONE_LARGE
from portable_sampling_conformance.bench.workload import Workload


@pytest.fixture(scope="module")
def eager():
    return ps.select("cpu", backend="eager")


def test_every_op_has_cases():
    assert suites.uncovered() == {}
    assert {c.op for c in small_cases()} == {*OPS, STEP}


def test_an_op_without_a_workload_is_listed_as_missing(monkeypatch, eager):
    later = dataclasses.replace(OPS["entropy"], name="later", kinds={**OPS["entropy"].kinds, "novelty": int})
    monkeypatch.setitem(OPS, "later", later)
    suite = suites.Suite(name="quick", cases=(), effort=BRIEF)
    assert runner.run(eager, suite, peer_names=()).missing == {"later": "the benchmark cannot make its novelty"}


def test_the_full_suite_spans_the_stated_sizes():
    cases = suites.build("full", on_cpu=False, has_model=True).cases
    assert {c.vocab for c in cases} == {32_000, 151_936, 262_144}
    assert {c.source for c in cases} == {"model", "normal", "flat"}
    assert {c.drafts for c in cases if c.op == "rejection_sample"} == set(range(6))
    assert {1, 1024} <= {c.batch for c in cases if c.op == "sample"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_route_passes_its_check_and_is_timed(eager, dtype):
    rivals, _, errors = peers.load(CPU, set(peers.NAMES) - {"llama.cpp"})  # test_llama_cpp.py has it.
    assert not errors and {peer.name for peer in rivals} == {"torch", "numpy", "transformers"}
    extremes = [case("rejection_sample", s, drafts=n) for s in ("token-drafts", "draft-logits") for n in (0, 5)]
    for each in (
        *small_cases(dtype=dtype),
        *extremes,
        case("accept_drafts", "typical"),
        case(setting="mixed", batch=1),
        *(case(op, setting, dtype=dtype) for op in ("sample", STEP) for setting in ONE_LARGE),
    ):
        m = measure(eager, workload(each), rivals, HostClock(), BRIEF)
        for timing in (m.ours, *m.peers):
            assert timing.outcome == "passed", (str(each), timing)
            assert timing.time.samples == 2 and (timing.memory is None) == (timing.who == "numpy")
        assert (m.floor is not None) == (each.op == STEP or "logits" in OPS[each.op].kinds)


def test_an_absent_llama_cpp_is_named(eager, monkeypatch):
    monkeypatch.setenv("LIBLLAMA", "absent/libllama.so")
    result = runner.run(eager, suites.Suite(name="quick", cases=(), effort=BRIEF), peer_names=["llama.cpp"])
    assert "absent/libllama.so" in result.missing["llama.cpp"]


@pytest.mark.parametrize("setting", ["temperature", "min-p", "top-k-top-p", "mask-penalties", "top-p"])
def test_numpy_draws_from_the_references_distribution(setting):
    assert distance_from_reference(peers.load(CPU, ["numpy"])[0][0], setting) < 0.06


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_floor_reads_every_logit_where_it_lies(dtype):
    inputs = workload(case(dtype=dtype))
    for route in bare_reads(inputs):
        assert HostClock().peak_memory(route.call) < 1024
        for place in ((0, 0), (3, 501), (-1, -1)):
            inputs.logits.zero_()[place] = 2
            assert route.call() > 0


def test_the_large_request_is_the_first_alone():
    history, biases, word = (workload(case(setting=setting, vocab=151_936)) for setting in ONE_LARGE)
    assert history.lengths.tolist() == history.positions.tolist() == [2**17, *[2048] * 7]
    assert history.counts.sum(dim=1).tolist() == [2**17 - 1024, *[1024] * 7]
    assert biases.num_bias.tolist() == [300, *[0] * 7]
    OPS["apply_bad_words"].reference(**word.arguments("apply_bad_words"))
    assert word.logits.isinf().nonzero().tolist() == [[0, 555]]


def test_a_case_gets_its_threads_and_the_caller_keeps_its_own():
    def watched(real, **arguments):
        seen.append(torch.get_num_threads())
        return real(**arguments)

    seen, before = [], torch.get_num_threads()
    suite = suites.Suite(name="targets", cases=(case(threads=2), case()), effort=BRIEF, threads=3)
    assert runner.run(Altered(sample=watched).ops(), suite, peer_names=()).threads == 3
    assert list(dict.fromkeys(seen)) == [2, 3] and torch.get_num_threads() == before


def last_token_wrong(real, **arguments):
    result = real(**arguments)
    result.tokens[-1] = (result.tokens[-1] + 1) % arguments["logits"].shape[1]
    return result


def raises(real, **arguments):
    raise MemoryError("no room")


@pytest.mark.parametrize(
    ("op", "setting", "wrappers", "outcome"),
    [
        ("sample", "top-p", {"sample": last_token_wrong}, "failed"),
        (STEP, "mixed", {"sample": last_token_wrong}, "failed"),
        (STEP, "mixed", {"end_step": lambda real, **a: real(**a | {"tokens": a["tokens"] // 2})}, "failed"),
        ("apply_penalties", "typical", {"apply_penalties": lambda real, **a: None}, "failed"),
        ("store_outputs", "typical", {"store_outputs": lambda real, **a: None}, "failed"),
        ("entropy", "typical", {"entropy": raises}, "raised"),
    ],
)
def test_a_wrong_result_gets_no_timing(op, setting, wrappers, outcome):
    m = measure(Altered(**wrappers).ops(), workload(case(op, setting)), (), HostClock(), BRIEF)
    assert (m.ours.outcome, m.ours.time) == (outcome, None) and m.ours.message


class Careless(peers.Peer):
    name = "careless"

    def sample(self, w):
        yield Route("ignores the cuts", lambda: w.logits.argmin(dim=1))

    def apply_top_k_top_p(self, w):
        yield Route("does nothing", lambda: None, ("logits",))

    def entropy(self, w):
        yield Route("in bits", lambda: OPS["entropy"].reference(w.logits) * 1.4427)

    def bitmask(self, w):
        raise TypeError("a new signature")


@pytest.mark.parametrize(
    ("op", "setting", "outcome"),
    [
        ("sample", "top-p", "failed"),
        ("apply_top_k_top_p", "cuts", "failed"),
        ("entropy", "typical", "failed"),
        ("bitmask", "typical", "raised"),
    ],
)
def test_a_peer_that_does_another_job_is_not_timed(eager, op, setting, outcome):
    m = measure(eager, workload(case(op, setting)), [Careless()], HostClock(), BRIEF)
    assert [peer.outcome for peer in m.peers] == [outcome]
    assert m.ours.time and m.speedup() is None


def test_each_sample_has_new_rows_and_positions_and_a_peer_gets_the_same():
    ours, theirs = [], []

    def watched(real, **arguments):
        ours.append((int(arguments["positions"][0]), float(arguments["logits"].sum())))
        return real(**arguments)

    class Watching(peers.Peer):
        name = "watching"

        def sample(self, w):
            yield Route("", lambda: theirs.append((int(w.positions[0]), float(w.logits.sum()))) or w.logits.argmax(1))

    measure(Altered(sample=watched).ops(), workload(case(batch=1)), [Watching()], HostClock(), Effort(20, 20, 0))
    assert ours[:21] == theirs[:21]
    assert len({position for position, _ in ours}) == len({total for _, total in ours}) == 21


def test_only_an_outclassed_peer_is_cut_short(eager):
    class Scripted(HostClock):
        def timer(self, call, repeatable):
            return Timer("wall", lambda: getattr(call, "microseconds", 1000))

    class Three(peers.Peer):
        name = "three"

        def sample(self, w):
            for microseconds in (10, 20, 30):
                call = functools.partial(w.logits.argmax, 1)
                call.microseconds = microseconds
                yield Route("", call)

    m = measure(eager, workload(case()), [Three()], Scripted(), Effort(5, 9, 0, outclassed=2.5))
    assert [timing.time.samples for timing in (m.ours, *m.peers)] == [5, 5, 5, 1]


def test_an_op_that_writes_never_sees_its_own_output():
    def watched(real, **arguments):
        assert arguments["logits"].isfinite().all()
        real(**arguments)

    def appended(real, **arguments):
        assert (arguments["lengths"] == 2048).all() and (arguments["counts"].sum(1) == 1024).all()
        real(**arguments)

    ops = Altered(apply_min_p=watched, post_update=appended).ops()
    for each in (case("apply_min_p", "min-p"), case("post_update", "typical")):
        assert measure(ops, workload(each), (), HostClock(), BRIEF).ours.outcome == "passed"


def test_a_backend_without_device_evidence_is_checked_and_never_timed():
    result = runner.run(Altered("interpreted").ops(), suites.Suite(name="quick", cases=(case(),), effort=BRIEF))
    (m,) = result.measurements
    assert result.ok and (m.ours.time, m.floor, m.peers, result.bandwidth) == (None, None, (), None)


def test_cases_past_the_time_limit_are_listed(eager):
    result = runner.run(eager, suites.Suite(name="quick", cases=(case(),), effort=BRIEF, seconds=0), peer_names=())
    assert list(result.missing) == [str(case())] and not result.ok


def test_widened_rows_keep_their_best_tokens():
    rows = torch.arange(8.0).flip(0)[None]
    wide = resized(rows, 100, torch.Generator())
    assert torch.equal(wide[:, :8], rows) and set(wide[0, 8:].tolist()) <= {-1, 0, 1, 2}
    assert resized(rows, 3, torch.Generator()).tolist() == [[7, 6, 5]]


def test_a_case_without_room_for_its_inputs_fails_alone(eager, monkeypatch):
    def workload_of(each):
        return workload(each) if each.batch == 1 else torch.empty(2**60)

    monkeypatch.setattr(runner, "workloads", lambda *_: workload_of)
    result = runner.run(eager, suites.Suite(name="quick", cases=(case(), case(batch=1)), effort=BRIEF), peer_names=())
    assert [m.ours.outcome for m in result.measurements] == ["raised", "passed"] and not result.ok


def test_workloads_and_torch_routes_keep_to_the_meta_device():
    """The meta device refuses what a GPU graph would: tensors left on the host, and reads of values."""
    device, (plain,) = torch.device("meta"), peers.load(CPU, ["torch"])[0]
    for source, each in zip(itertools.cycle(("model", "normal")), small_cases(on_cpu=False), strict=False):
        inputs = Workload(each, Pool(source, each.vocab, getattr(torch, each.dtype), device, torch.zeros(4, 700)))
        op = "sample" if each.op == STEP else each.op
        OPS[op].check(inputs.arguments(op), device)
        inputs.advance(1)
        for route in plain.routes(inputs) if op != "apply_forced_tokens" else ():  # Its set-up lists the rows.
            route.call()
