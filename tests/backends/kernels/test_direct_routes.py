"""Each route of the shared draw, at a GPU's launch shapes and at a vector unit's.

test_in_interpreter.py runs this module, in a process with TRITON_INTERPRET=1.
"""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

import portable_sampling as ps
from portable_sampling_backends.ascend import Ascend
from portable_sampling_backends.kernels.sample import direct, plans, threshold, triage
from portable_sampling_backends.xpu import Xpu

pytestmark = pytest.mark.interpreter

REFERENCE = ps.select("cpu", backend="reference")
ROUTES = {getattr(plans, name).value: name for name in ("SETTLED", "GATHERED", "IN_PLACE", "COPIED")}
VOCAB = 20_000


@pytest.fixture(params=[Ascend, Xpu], scope="module")
def ops(request):
    runtime = request.param()._untuned_runtime(torch.device("cpu"))
    return dataclasses.replace(runtime, block_tiles=32, row_tiles=32, summary_chunk=128).implementations()


@pytest.fixture
def routes(monkeypatch):
    """The routes that the triage gives to rows from now on."""
    found, run = [], direct.triage

    def watched(*args, **kwargs):
        triaged = run(*args, **kwargs)
        found.extend(ROUTES[route] for route in triaged.plans[:, plans.ROUTE.value].int().tolist())
        return triaged

    monkeypatch.setattr(direct, "triage", watched)
    return found


@pytest.fixture
def searches(monkeypatch):
    """For each search for a threshold from now on, whether its values were in "registers" or in "memory"."""
    found, search = [], threshold.search

    def watched(load, *args):
        found.append("registers" if load is threshold._load_held else "memory")
        return search(load, *args)

    monkeypatch.setattr(threshold, "search", watched)
    return found


def normal(deviation, rows=1):
    return torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0)) * deviation


def call(logits, top_k=0, top_p=1.0, min_p=0.0, biases=({},)):
    """Rows take turns at the slots, which differ only in their biases."""
    slots, width = len(biases), max(map(len, biases))
    tables = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": 1.0, "seeds": -12345678901}
    tables = {name: torch.full((slots,), value) for name, value in tables.items()}
    if width:
        tables["bias_ids"] = torch.tensor([[*each, *[0] * (width - len(each))] for each in biases]).int()
        tables["bias_values"] = torch.tensor([[*each.values(), *[0.0] * (width - len(each))] for each in biases])
        tables["num_bias"] = torch.tensor([len(each) for each in biases]).int()
    rows = torch.arange(len(logits))
    return {"logits": logits, "slots": rows % slots, "positions": rows, "state": ps.SlotState(**tables)}


def assert_draws_as_the_reference(ops, arguments):
    assert ops["sample"](**arguments).tokens.equal(REFERENCE.sample(**arguments).tokens)


def in_few_lanes():
    """The best tokens are each the first of a tile, so folding the tiles drops some of them."""
    logits = normal(1)
    logits[0, : 39 * 128 : 128] += 20
    return logits


@pytest.mark.parametrize(
    ("logits", "cuts", "route", "search"),
    [
        pytest.param(normal(3).bfloat16(), {"top_k": 20, "top_p": 0.9}, "GATHERED", ["registers"], id="few"),
        pytest.param(normal(0.01), {"top_k": 30}, "GATHERED", ["registers"], id="flat"),
        pytest.param(normal(3), {"top_p": 0.5, "min_p": 0.05}, "GATHERED", ["registers"], id="top-p-after-min-p"),
        pytest.param(in_few_lanes(), {"top_k": 38, "top_p": 0.9}, "GATHERED", ["memory"], id="in-few-lanes"),
        pytest.param(normal(1), {"top_k": 900, "top_p": 0.8}, "IN_PLACE", ["memory"], id="k-above-the-tiles"),
        pytest.param(normal(0.6).round().clamp(max=1), {"top_k": 3}, "IN_PLACE", [], id="many-ties-for-the-best"),
    ],
)
def test_cuts_are_exact(ops, routes, searches, logits, cuts, route, search):
    arguments = call(logits, **cuts)
    assert_draws_as_the_reference(ops, arguments)
    assert (routes, searches) == ([route], search)
    state = arguments["state"]
    given = {name: getattr(state, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given |= {"logits": logits, "slots": arguments["slots"]}
    assert ops["sampling_mask"](**given).equal(REFERENCE.sampling_mask(**given))


def test_a_peaked_row_is_settled_by_one_tile(ops, routes):
    logits = normal(1, rows=2).index_fill(1, torch.tensor([777]), 30.0)
    for cuts in ({"top_p": 0.9}, {"min_p": 0.1}):
        assert_draws_as_the_reference(ops, call(logits, **cuts))
    assert routes == ["SETTLED"] * 4


@pytest.mark.parametrize(("likely", "route"), [(VOCAB, "IN_PLACE"), (2000, "GATHERED")])
def test_top_p_searches_only_if_the_first_token_may_be_outside(ops, routes, searches, likely, route):
    logits = normal(1, rows=8)
    logits[:, likely:] -= 20
    assert_draws_as_the_reference(ops, call(logits, top_p=0.7))
    assert route in routes
    assert 0 < len(searches) < len(routes) - routes.count("SETTLED")


def test_a_whole_row_is_copied_only_if_it_has_edits_and_most_tiles_matter(ops, routes):
    for top_k in (20, 900):
        assert_draws_as_the_reference(ops, call(normal(2, rows=2).bfloat16(), top_k, biases=({}, {5: 9.0})))
    assert routes == ["GATHERED", "GATHERED", "IN_PLACE", "COPIED"]


def test_a_long_unsorted_list_of_biases_reaches_every_kernel(ops):
    ids = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))[:520].tolist()
    biases = dict.fromkeys(ids, -1.0) | {ids[0]: 9.0, ids[511]: 9.0, ids[512]: 9.0, ids[-1]: 9.0}
    arguments = call(normal(0.1), top_k=4, biases=(biases,))
    assert_draws_as_the_reference(ops, arguments)
    assert REFERENCE.sample(**arguments).tokens.item() in (ids[0], ids[511], ids[512], ids[-1])


def test_a_greedy_row_does_not_need_two_kernels_to_round_its_edits_alike(ops, monkeypatch):
    edited = triage.load_edited

    def one_bit_lower(*args):
        return edited(*args) * 0.99999994

    monkeypatch.setattr(triage, "load_edited", one_bit_lower)
    logits = normal(1)
    logits[0, VOCAB - 10] = 9
    assert ops["sample"](**call(logits, top_k=1, biases=({5: 1.0},))).tokens.tolist() == [VOCAB - 10]
