"""Call signatures that come again, and verification that waits for the dtype that will serve."""

import copy
import dataclasses
import functools
import threading
import warnings

import pytest
import torch
from preparing_backend import EAGER, Preparing

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.ops.nested import named_tensors
from portable_sampling.registry import planner, selection, warm_up

VALUES = examples.batch(300)


def example(name, **variant):
    return examples.arguments(OPS[name], VALUES, examples.Variant(**variant), torch.device("cpu"))


def offering(**functions):
    return type("Toy", (ps.Backend,), {"name": "toy", "implementations": lambda self, device: functions})()


def eager_entropy(given):
    return EAGER.entropy(**given)


def deaf_to_bfloat16(logits, mask, rows=None):
    if logits.dtype is not torch.bfloat16:
        EAGER.bitmask(logits, mask, rows)


def banned_by(bitmask, dtype):
    logits = torch.zeros(1, 32, dtype=dtype)
    bitmask(logits, torch.ones(1, 1, dtype=torch.int32))
    return int(logits.isinf().sum())


@pytest.mark.parametrize("name", OPS)
def test_a_repeated_call_is_prepared_however_its_arguments_are_passed(name):
    backend = Preparing()
    call = getattr(ps.select("cpu", backend=backend, verify=False), name)
    for optional in (True, False):
        for by_position in (0, 1):
            for _ in range(3):
                given, same = example(name, optional=optional), example(name, optional=optional)
                items = list(given.items())
                result = call(*(value for _, value in items[:by_position]), **dict(reversed(items[by_position:])))
                got = named_tensors((result, *given.values()), "")
                wanted = named_tensors((getattr(EAGER, name)(**same), *same.values()), "")
                assert all(a.equal(b) for (_, a), (_, b) in zip(got, wanted, strict=True))
            assert [prepared for _, prepared, _ in backend.calls[-3:]] == [True] * 3


def test_another_signature_is_prepared_and_checked_afresh():
    ops, given = ps.select("cpu", backend=Preparing(), verify=False), example("sample")
    state, wide = given["state"], torch.cat([given["logits"]] * 2, dim=1)
    for change in (
        {},
        {"logits": wide[:, :300]},
        {"logits": given["logits"].half()},
        {"slots": given["slots"].int()},
        {"state": dataclasses.replace(state, top_k=None)},
        {"state": dataclasses.replace(state, history=state.history[:, :6])},
        {"forced": given["forced"].repeat_interleave(2)[::2]},
    ):
        for _ in range(3):
            assert ops.sample(**given | change).tokens.equal(EAGER.sample(**given | change).tokens)
    with pytest.raises(ValueError, match="slots has N = 7"):
        ops.sample(**given | {"slots": given["slots"][:7]})


@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_a_state_that_changes_between_calls_is_checked_again(monkeypatch, backend):
    monkeypatch.undo()  # This test needs the `cpu` backend, whose kernels would read past a table.
    ops = ps.select("cpu", backend=backend)
    for table, change, message in (
        (lambda state: state.counts, lambda counts: counts[:, :10].clone(), "counts's 10 tokens"),
        (lambda state: state.counts, lambda counts: counts[:2], "counts has R = 2"),
        (lambda state: state.top_p, lambda top_p: top_p.double(), "top_p must be torch.float32"),
        (lambda state: state.history, lambda history: history[:, ::2], "history is used in place"),
        (lambda state: state.stages["top_n_sigma"]["top_n_sigma"], torch.Tensor.double, "must be torch.float32"),
    ):
        given = copy.deepcopy(example("sample"))
        given["state"] = dataclasses.replace(given["state"], stages={"top_n_sigma": {"top_n_sigma": torch.ones(4)}})
        for _ in range(3):
            ops.sample(**given)
        table(given["state"]).data = change(table(given["state"]))
        with pytest.raises((TypeError, ValueError), match=message):
            ops.sample(**given)


def test_only_the_oldest_plan_makes_room(monkeypatch):
    monkeypatch.setattr(planner, "MAX_PLANS", 3)
    prepared = []
    entropy = ps.Preparable(EAGER.entropy, lambda given: prepared.append(len(given["logits"])) or eager_entropy)
    ops = ps.select("cpu", backend=offering(entropy=entropy), verify=False)
    for rows in (1, 2, 3, 4, 2, 3, 4, 1):
        ops.entropy(torch.zeros(rows, 8))
    assert prepared == [1, 2, 3, 4, 1]


def test_a_wrapper_around_a_preparable_function_is_never_bypassed():
    inner, calls = Preparing().implementations("cpu")["entropy"], []
    wrapper = functools.wraps(inner)(lambda **given: calls.append(given) or inner(**given))
    ops = ps.select("cpu", backend=offering(entropy=wrapper), verify=False)
    for _ in range(4):
        ops.entropy(VALUES["logits"])
    assert len(calls) == 4


def test_warm_up_verifies_in_the_dtype_that_will_serve():
    ops = ps.select("cpu", backend=offering(bitmask=deaf_to_bfloat16), verify=True)
    bitmask = ops.bitmask
    assert ops.providers["bitmask"] == "toy" and banned_by(bitmask, torch.bfloat16) == 0
    with pytest.warns(ps.FallbackWarning, match="failed verification in torch.bfloat16") as caught:
        ops.warm_up(1000, torch.bfloat16)
    assert "bitmask of backend 'toy'" in str(caught[0].message)
    assert ops.providers["bitmask"] == "eager" and banned_by(bitmask, torch.bfloat16) == 31
    assert "toy: failed verification in torch.bfloat16" in ops.explain()


def test_under_strict_a_late_failure_raises_and_the_op_serves_no_more():
    ops = ps.select("cpu", backend=Preparing(bitmask=deaf_to_bfloat16), strict=True)
    for call in (lambda: ops.warm_up(1000, torch.bfloat16), lambda: banned_by(ops.bitmask, torch.bfloat16)):
        with pytest.raises(ps.BackendError, match=r"(?s)strict=True.*bitmask: preparing: failed verification"):
            call()


def test_by_default_a_preparing_backends_ops_are_verified_before_their_first_call():
    backend = Preparing(bitmask=deaf_to_bfloat16)
    ops = ps.select("cpu", backend=backend)
    assert backend.calls == []
    assert banned_by(ops.bitmask, torch.float16) == 31 and backend.names() == ["bitmask"] * 4
    with pytest.warns(ps.FallbackWarning, match="bfloat16"):
        assert banned_by(ops.bitmask, torch.bfloat16) == 31


@pytest.mark.parametrize("ask", [lambda: {"verify": True}, dict])
def test_providers_never_name_an_unverified_op(ask):
    with pytest.warns(ps.FallbackWarning, match="entropy"):
        ops = ps.select("cpu", backend=Preparing(entropy=lambda logits: None), **ask())
        assert ops.providers["entropy"] == "eager"


def test_a_fake_capture_is_warned_and_not_broken_by_verification(monkeypatch):
    backend = Preparing()
    ops = ps.select("cpu", backend=backend)
    monkeypatch.setattr(selection, "is_capturing", lambda device: True)
    with pytest.warns(RuntimeWarning, match="call warm_up first"):
        ops.entropy(VALUES["logits"])
    assert len(backend.calls) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vocab_size", [48, 49])
def test_a_right_backend_passes_in_every_form(dtype, vocab_size):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ps.FallbackWarning)
        ps.select("cpu", backend=Preparing()).warm_up(vocab_size, dtype)


def test_warm_up_compiles_in_parallel_and_each_job_once(monkeypatch):
    monkeypatch.setattr(warm_up.os, "sched_getaffinity", lambda process: {0, 1}, raising=False)
    both, done = threading.Barrier(2, timeout=30), []

    def compilations(given):
        return {key: lambda key=key: done.append((key, both.wait())) for key in "ab"}

    entropy = ps.Preparable(lambda logits: EAGER.entropy(logits), lambda given: eager_entropy, compilations)
    ps.select("cpu", backend=offering(entropy=entropy), verify=False).warm_up(16, torch.float16)
    assert sorted(key for key, _ in done) == ["a", "b"]
