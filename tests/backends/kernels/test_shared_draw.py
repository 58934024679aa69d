"""The shared second phase of a draw, at a GPU's traits and at a vector unit's.

test_in_interpreter.py runs this module, in a process with TRITON_INTERPRET=1.
"""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

import portable_sampling as ps
from portable_sampling_backends.ascend import Ascend
from portable_sampling_backends.cuda import Cuda
from portable_sampling_backends.kernels.sample import picks, search
from portable_sampling_backends.xpu import Xpu

pytestmark = pytest.mark.interpreter

REFERENCE = ps.select("cpu", backend="reference")
VOCAB = 4000


def kernels(backend):
    """A sweep then holds 128 lanes of six logits, which is an eighth of what it holds on a chip."""
    return dataclasses.replace(backend()._untuned_runtime(torch.device("cpu")), summary_chunk=128).implementations()


@pytest.fixture(params=[Ascend, Xpu], scope="module")
def ops(request):
    return kernels(request.param)


@pytest.fixture
def sweeps(monkeypatch):
    """One entry for each sweep from now on, be it over the logits or the tiles' maxima."""
    found, sweep = [], search.sweep
    monkeypatch.setattr(search, "sweep", lambda *args: found.append(None) or sweep(*args))
    return found


def normal(deviation, rows=1):
    return torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0)) * deviation


def call(logits, top_k=0, top_p=1.0, min_p=0.0, biases=({},), temperature=1.0, stages=None):
    """Rows take turns at the slots, which differ only in their biases."""
    slots, width = len(biases), max(map(len, biases))
    tables = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": temperature, "seeds": -12345678901}
    tables = {name: torch.full((slots,), value) for name, value in tables.items()}
    if width:
        tables["bias_ids"] = torch.tensor([[*each, *[0] * (width - len(each))] for each in biases]).int()
        tables["bias_values"] = torch.tensor([[*each.values(), *[0.0] * (width - len(each))] for each in biases])
        tables["num_bias"] = torch.tensor([len(each) for each in biases]).int()
    rows = torch.arange(len(logits))
    return {"logits": logits, "slots": rows % slots, "positions": rows, "state": ps.SlotState(**tables, stages=stages)}


def assert_draws_as_the_reference(ops, arguments):
    assert ops["sample"](**arguments).tokens.equal(REFERENCE.sample(**arguments).tokens)


def in_one_lane():
    """The best tokens are each the first of a tile, so a sweep cannot hold them all."""
    logits = normal(1)
    logits[0, ::128] += 20
    return logits


@pytest.mark.parametrize(
    ("logits", "cuts", "most_sweeps"),
    [
        pytest.param(normal(3).bfloat16(), {"top_k": 10, "top_p": 0.9}, 2, id="few"),
        pytest.param(normal(0.01), {"top_k": 100}, 1, id="flat"),
        pytest.param(normal(3), {"top_p": 0.5, "min_p": 0.05}, 1, id="top-p-after-min-p"),
        pytest.param(normal(1), {"top_k": 450}, 2, id="more-than-a-sweep-holds"),
        pytest.param(normal(1), {"top_k": 2500, "top_p": 0.8}, 9, id="most-of-the-row"),
        pytest.param(in_one_lane(), {"top_k": 20, "top_p": 0.9}, 8, id="in-one-lane"),
        pytest.param(normal(0.6).round().clamp(max=1), {"top_k": 3}, 2, id="many-ties-for-the-best"),
    ],
)
def test_cuts_are_exact_in_few_sweeps(ops, sweeps, logits, cuts, most_sweeps):
    arguments = call(logits, **cuts)
    given = {name: getattr(arguments["state"], name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given |= {"logits": logits, "slots": arguments["slots"]}
    assert ops["sampling_mask"](**given).equal(REFERENCE.sampling_mask(**given))
    assert 1 <= len(sweeps) <= most_sweeps
    assert_draws_as_the_reference(ops, arguments)


def test_the_kernels_fuse_every_built_in_rule_before_the_draw(ops):
    assert {"dry", "top_n_sigma", "top_p_over", "typical_p", "xtc", "temperature_last"} <= set(ops["sample"].fuses)


def test_a_peaked_row_needs_no_sweep(ops, sweeps):
    logits = normal(1, rows=2).index_fill(1, torch.tensor([777]), 30.0)
    for cuts in ({"top_p": 0.9}, {"min_p": 0.1}):
        assert_draws_as_the_reference(ops, call(logits, **cuts))
    assert not sweeps


def test_a_first_token_outside_the_nucleus_is_drawn_again(ops):
    logits = normal(1, rows=3)
    assert_draws_as_the_reference(ops, call(logits, top_p=0.3))
    assert not REFERENCE.sample(**call(logits, top_p=0.3)).tokens.equal(REFERENCE.sample(**call(logits)).tokens)


@pytest.mark.parametrize("backend", [Ascend, Cuda])
def test_rows_with_and_without_rules_share_a_batch(backend):
    """In the fourth row XTC leaves only tokens whose weights underflow beside the best one's."""
    stages = {
        "top_n_sigma": {"top_n_sigma": torch.tensor([0, 1.0, 0, 0, 0, 2.0])},
        "typical_p": {"typical_p": torch.tensor([1, 1, 0.4, 1, 1, 0.8])},
        "xtc": {"xtc_probability": torch.tensor([0, 0, 0, 1.0, 0, 1]), "xtc_threshold": torch.full((6,), 0.02)},
        "temperature_last": {"cut_temperature": torch.tensor([0.7, 0.7, 0.7, 1, 0.7, 1])},
        "top_p_over": {"top_p_over": torch.tensor([0, 0, 0, 0, 2, 1]).int()},
    }
    arguments = call(normal(3, rows=6)[:, :1000], 40, 0.9, 0.001, ({},) * 6, 0.7, stages)
    arguments["state"].temperature[3] = 0.001
    assert_draws_as_the_reference(kernels(backend), arguments)


def test_a_long_unsorted_list_of_biases_reaches_every_kernel(ops):
    ids = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))[:520].tolist()
    biases = dict.fromkeys(ids, -1.0) | {ids[0]: 9.0, ids[511]: 9.0, ids[512]: 9.0, ids[-1]: 9.0}
    arguments = call(normal(0.1), top_k=4, biases=(biases,))
    assert_draws_as_the_reference(ops, arguments)
    assert REFERENCE.sample(**arguments).tokens.item() in (ids[0], ids[511], ids[512], ids[-1])


def test_a_greedy_row_does_not_need_two_kernels_to_round_its_edits_alike(ops, monkeypatch):
    load = picks.load_edited
    monkeypatch.setattr(picks, "load_edited", lambda *args: load(*args) * 0.99999994)
    logits = normal(1)
    logits[0, VOCAB - 10] = 9
    assert ops["sample"](**call(logits, top_k=1, biases=({5: 1.0},))).tokens.tolist() == [VOCAB - 10]
