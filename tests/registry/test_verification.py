"""What start-up verification is sure to notice. A new op is held to this through its `example=`."""

import pytest
import torch
from preparing_backend import Preparing
from wrong_backends import Altered

import portable_sampling as ps
from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling.ops.nested import map_tensors, named_tensors
from portable_sampling.ops.state import STATE_FIELDS
from portable_sampling.registry.implementation import Implementation
from portable_sampling.registry.verification import Form, difference, examples_for
from portable_sampling.stages.table import NOT_STANDARD

CPU = torch.device("cpu")
EVERY_OP = OPS | FUSED_OPS
NEEDED_BY = {"mask": ("mask_rows",)}


def calls_of(op):
    return list(examples_for(op, Implementation("reference", op.reference), Form()))


def outputs_of(op, given):
    """The results, and the entries that the op changed."""
    copy = map_tensors(given, torch.clone)
    outputs = dict(named_tensors(op.reference(**copy), "result"))
    return outputs | {name: copy[name] for name in op.writes if name in copy}


def is_noticed(op, calls, spoil):
    """Whether some call has other outputs once `spoil` has changed its arguments. It returns None to skip a call."""
    for given, expected in calls:
        if (spoiled := spoil(given)) is not None:
            try:
                actual = outputs_of(op, spoiled)
            except (AssertionError, IndexError):  # The other arguments make no sense without this one.
                return True
            if any(name not in actual or difference(name, actual[name], expected[name]) for name in expected):
                return True
    return False


def without(*names):
    return lambda given: {k: v for k, v in given.items() if k not in names} if names[0] in given else None


def filled(name, value):
    return lambda given: given | {name: torch.full_like(given[name], value)} if name in given else None


def in_state(spoil):
    def spoil_state(given):
        fields = spoil({name: table for name, table in vars(given["state"]).items() if table is not None})
        return fields and given | {"state": ps.SlotState(**fields)}

    return spoil_state


def without_rule(name):
    return lambda fields: fields | {"stages": without(name)(fields["stages"])} if "stages" in fields else None


def ways_to_ignore_an_argument(op):
    """An optional argument may be left out, and a tensor that the op only reads may be taken as all 0 or all 1."""
    for name, kind in op.kinds.items():
        if name in op.defaults:
            group = next((group for group in op.together if name in group), NEEDED_BY.get(name, ()))
            yield f"{name} is left out", without(name, *group)
        if hasattr(kind, "dims") and name not in op.writes:
            yield from ((f"{name} is all {value}", filled(name, value)) for value in (0, 1))
    if "state" in op.kinds:
        for name in STATE_FIELDS:
            yield from ((f"state.{name} is all {value}", in_state(filled(name, value))) for value in (0, 1))
        yield from ((f"the stage {each.name} is left out", in_state(without_rule(each.name))) for each in NOT_STANDARD)


@pytest.mark.parametrize("fault", ["a bound is too low", "a bound wins", "the bias is lost"])
def test_screening_is_verified_by_its_outcome(fault):
    """Most of its arguments only say what a backend may skip, so they do not change the reference's result."""

    def change(right, a):
        right(**{"bias": None} if fault == "the bias is lost" and a.bias is not None else {})
        a.logits[:, 600] += {"a bound is too low": -0.5, "a bound wins": 50}.get(fault, 0) * (a.slots >= 0)

    with pytest.warns(ps.FallbackWarning, match="screen_logits of backend 'altered' is not used"):
        ps.select("cpu", backend=Altered("screen_logits", change))


@pytest.mark.parametrize("name", [name for name, op in EVERY_OP.items() if op.outcome is None])
def test_every_argument_of_every_op_is_set_and_changes_a_result(name):
    op = EVERY_OP[name]
    calls = [(given, outputs_of(op, given)) for given in calls_of(op)]
    assert {name for given, _ in calls for name in given} == op.kinds.keys()
    unnoticed = [how for how, spoil in ways_to_ignore_an_argument(op) if not is_noticed(op, calls, spoil)]
    assert not unnoticed, f"{unnoticed}: change the op's `example=`, or a scene in registry/scenes.py"


@pytest.mark.parametrize("vocab_size", [1, 5, 4099, 32_000])
def test_every_example_is_a_valid_call_at_any_vocabulary_size(vocab_size):
    for op in EVERY_OP.values():
        for given in examples_for(op, Implementation("any", op.reference), Form.of(op, torch.float16, vocab_size)):
            op.check(given, CPU)


def drops_the_last_token(right, a):
    is_real = a.logits.shape[1] > 30_000
    return right(logits=a.logits[:, :-1]) if is_real else right()


@pytest.mark.parametrize("name", ["gumbel_sample", "entropy", "token_logprobs", "topk_logprobs", "apply_top_k_top_p"])
def test_warm_up_verifies_the_tail_of_the_real_vocabulary(name):
    ops = ps.select("cpu", backend=Altered(name, drops_the_last_token))
    assert ops.providers[name] == "altered"
    with pytest.warns(ps.FallbackWarning, match=f"{name} of backend 'altered' is not used"):
        ops.planner.selection.verify(OPS[name], Form.of(OPS[name], torch.bfloat16, 32_000))


def test_a_first_call_verifies_its_own_vocabulary_and_later_calls_verify_no_other():
    backend = Preparing()
    ops = ps.select("cpu", backend=backend)
    ops.entropy(torch.zeros(1, 32_000))
    assert {given["logits"].shape for _, _, given in backend.calls} == {(8, 1040), (3, 32_000), (1, 32_000)}
    backend.calls.clear()
    ops.entropy(torch.zeros(1, 64))
    assert len(backend.calls) == 1


def test_an_odd_vocabulary_is_verified_with_aligned_rows_and_with_dense_ones():
    backend = Preparing()
    ps.select("cpu", backend=backend).entropy(torch.zeros(1, 1001))
    assert {given["logits"].stride(0) % 16 == 0 for _, _, given in backend.calls[:-1]} == {True, False}


def test_a_prepared_function_is_verified_too():
    right = ps.select("cpu", backend="eager").entropy
    wrong = ps.Preparable(right, lambda first: lambda given: right(**given) + 1)
    backend = type("Toy", (ps.Backend,), {"name": "toy", "implementations": lambda self, device: {"entropy": wrong}})
    with pytest.warns(ps.FallbackWarning, match="failed verification"):
        assert ps.select("cpu", backend=backend(), verify=True).providers["entropy"] == "eager"
