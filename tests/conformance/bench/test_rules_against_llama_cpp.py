"""The references of the rules that llama.cpp defines, against its real library. `make test-peers` runs this."""

import ctypes
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from bench_helpers import case, workload

import portable_sampling as ps
from portable_sampling_conformance.bench.checking import Examiner
from portable_sampling_conformance.bench.peers.llama_chain import TOKEN_DATA, Chain, LlamaCpp
from portable_sampling_conformance.bench.results import STEP
from portable_sampling_conformance.bench.workload import LENGTH

pytestmark = pytest.mark.peers

VOCAB = 300
ROWS = 3 * torch.randn((12, VOCAB), generator=torch.Generator().manual_seed(0))
# Its public function takes breakers as text, and so needs a model. This one takes a vector of vectors of ids.
DRY_WITH_IDS = "_Z30llama_sampler_init_dry_testingiffiiRKSt6vectorIS_IiSaIiEESaIS1_EE"


@pytest.fixture(scope="module")
def llama():
    return LlamaCpp()


def theirs(llama, samplers, row, history=()):
    """Log-probabilities after these samplers."""
    left, _ = Chain(llama._functions, samplers, np.empty(VOCAB, TOKEN_DATA), history).run(row.numpy())
    logits = np.full(VOCAB, -np.inf, np.float32)
    logits[left["id"]] = left["logit"]
    return torch.from_numpy(logits).log_softmax(0)


def ours(stage, params, row, history=()):
    """The history is output, since llama.cpp knows no prompt."""
    options = {"stages": [stage], "logprobs_mode": "processed", "max_logprob_token_ids": VOCAB}
    sampler = ps.Sampler(ps.select("cpu", backend="reference"), VOCAB, 1, 256, **options)
    slot = sampler.add([], ps.SamplingParams(logprob_token_ids=range(VOCAB), **params))
    sampler.append(slot, history)
    return sampler.step(row[None], [slot]).named_logprobs[0]


def looping(rng):
    loop = rng.choices(range(5), k=rng.randint(1, 9))
    return [rng.randrange(5) if rng.random() < 0.1 else token for token in (loop * 60)[: rng.randint(0, 60)]]


@pytest.mark.parametrize(
    ("stage", "params"),
    [
        *(("top_n_sigma", {"top_n_sigma": n, "temperature": 1.5}) for n in (0.5, 1.0, 2.5)),
        *(("typical_p", {"typical_p": p, "temperature": 0.8}) for p in (0.2, 0.9)),
        *(("xtc", {"xtc_probability": 1.0, "xtc_threshold": threshold}) for threshold in (0.01, 0.1, 0.6)),
        ("temperature_last", {"temperature_last": True, "temperature": 2.5, "top_k": 40, "top_p": 0.8}),
        ("temperature_last", {"temperature_last": True, "temperature": 0.4, "min_p": 0.05}),
        *(
            (
                "penalty_window",
                {"penalty_last_n": n, "repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.4},
            )
            for n in (1, 7, 200)
        ),
    ],
    ids=str,
)
def test_a_rule(llama, stage, params):
    rng = random.Random(0)
    for row in ROWS:
        history, samplers = looping(rng), llama._samplers(ps.SamplingParams(**params))[:-1]  # Without its draw.
        torch.testing.assert_close(ours(stage, params, row, history), theirs(llama, samplers, row, history))


def vector_of(array):
    """A std::vector: where it begins, ends and could end."""
    start = ctypes.addressof(array)
    return start, start + ctypes.sizeof(array), start + ctypes.sizeof(array)


def test_dry(llama):
    init, rng, changed = getattr(llama._library, DRY_WITH_IDS), random.Random(1), 0
    numbers = ctypes.c_int32, ctypes.c_float, ctypes.c_float, ctypes.c_int32, ctypes.c_int32
    init.restype, init.argtypes = ctypes.c_void_p, (*numbers, ctypes.c_void_p)
    for _ in range(300):
        history, row, breakers = looping(rng), rng.choice(ROWS), rng.sample(range(8), rng.randint(0, 2))
        base, allowed, last_n = rng.choice([1.0, 1.1, 1.75]), rng.randint(1, 4), rng.choice([-1, -1, 3, 20])
        sequences = [(ctypes.c_int32 * 1)(token) for token in breakers]
        vectors = (ctypes.c_size_t * 3 * len(breakers))(*map(vector_of, sequences))
        sampler = init(256, 0.8, base, allowed, last_n, (ctypes.c_size_t * 3)(*vector_of(vectors)))
        params = {"dry_multiplier": 0.8, "dry_base": base, "dry_allowed_length": allowed, "dry_last_n": last_n}
        got = ours("dry", params | {"dry_sequence_breakers": breakers}, row, history)
        torch.testing.assert_close(got, theirs(llama, [sampler], row, history), rtol=1e-5, atol=1e-5)
        changed += not torch.allclose(got, row.log_softmax(0), atol=1e-4)
    assert changed > 100


@pytest.mark.parametrize("rule", LlamaCpp.rules)
def test_the_benchmarks_route(llama, rule):
    inputs = workload(case(STEP, rule))
    routes = llama.routes(inputs)
    assert len(routes) == (2 if rule == "penalty-window" else 1)
    for route in routes:
        Examiner(inputs).check_peer(route)


@pytest.mark.parametrize("penalty", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_both_routes_of_a_penalty_window_draw_the_same_tokens(llama, penalty):
    inputs = workload(case(setting="penalty-window"))
    inputs.logits[:, inputs.history[:, LENGTH - 8 : LENGTH].flatten().long()] = 30
    requests = [replace(params, repetition_penalty=1.0) for params in inputs.params]

    def tokens_by_route(strength):
        inputs.params = [replace(params, **{penalty: strength}) for params in requests]
        return [[route.call().tolist() for _ in range(20)] for route in llama.sample(inputs)]

    own, numpys = tokens_by_route(2.0)
    assert own == numpys
    assert own != tokens_by_route(1.001)[0]


def test_the_route_does_not_return_a_token_that_xtc_cut(llama):
    samplers = llama._samplers(ps.SamplingParams(xtc_probability=1.0))
    chain = Chain(llama._functions, samplers, np.empty(3, TOKEN_DATA), ())
    assert chain(np.array([-50, 1, 0], np.float32)) == 2
