"""Host-side checks: each names its argument, and a refused call reaches no implementation."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.ops.tensors import LOGIT_DTYPES, MAX_DRAFTS, MAX_ROWS, MAX_STRIDE, MAX_VOCAB, Layout

CPU = torch.device("cpu")
VALUES = examples.batch(70)
TENSORS = [(name, key) for name, op in OPS.items() for key, kind in op.kinds.items() if isinstance(kind, Layout)]


class Echo(ps.Backend):
    """Every op returns the arguments that reached it."""

    name = "echo"
    fuses = (*ps.Backend.fuses, "soft_cap")

    def implementations(self, device):
        return {name: functools.wraps(op.reference)(lambda **given: given) for name, op in OPS.items()}


ops, meta_ops = (ps.select(device, backend=Echo(), verify=False) for device in ("cpu", "meta"))


def example(name):
    return examples.arguments(OPS[name], VALUES, examples.Variant(rare=examples.rare_arguments(OPS[name])), CPU)


def refused(name, error, message, **changes):
    given = example(name)
    getattr(ops, name)(**given)  # A remembered good call must not let the bad one through.
    for _ in range(2):
        with pytest.raises(error, match=message):
            getattr(ops, name)(**given | changes)


def strided(tensor):
    return torch.stack((tensor, tensor), dim=-1)[..., 0]


@pytest.mark.parametrize("name", OPS)
def test_every_example_is_a_valid_call_by_keyword_and_by_position(name):
    for variant in examples.variants(OPS[name], LOGIT_DTYPES[::2], LOGIT_DTYPES[::2], examples.WITH_DRAFTS):
        given = examples.arguments(OPS[name], VALUES, variant, CPU)
        assert getattr(ops, name)(**given).keys() == given.keys()
    given = OPS[name].defaults | example(name)
    for _ in range(2):
        reached = getattr(ops, name)(*(given[key] for key in OPS[name].kinds))
        assert all(reached[key] is value for key, value in given.items())


@pytest.mark.parametrize(("name", "key"), TENSORS)
def test_every_tensor_argument(name, key):
    good, op = example(name)[key], OPS[name]
    refused(name, TypeError, f"^{key} must be a tensor", **{key: good.tolist()})
    refused(name, TypeError, f"^{key} must be .*not torch.float64", **{key: good.double()})
    refused(name, ValueError, f"^{key} is on meta", **{key: good.to("meta")})
    refused(name, ValueError, f"^{key} must have shape", **{key: good[None]})
    if key not in op.defaults:
        refused(name, TypeError, f"^{key} must be a tensor", **{key: None})
    if good.shape[-1] == 1:  # A single entry is contiguous with any stride.
        assert getattr(ops, name)(**example(name) | {key: strided(good)})[key].stride(-1) == 2
    elif key in op.writes:
        refused(name, ValueError, f"^{key} is used in place", **{key: strided(good)})
    else:
        for _ in range(2):
            reached = getattr(ops, name)(**example(name) | {key: strided(good)})[key]
            assert reached.stride(-1) == 1 and torch.equal(reached, good)
    shared = {dim for other, kind in op.kinds.items() if other != key for dim, _ in getattr(kind, "dims", ())}
    for axis, (dim, _) in enumerate(op.kinds[key].dims):
        if dim in shared:
            refused(name, ValueError, rf"\b{key}\b", **{key: torch.cat((good, good), dim=axis)})


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name, op in OPS.items() for group in op.together for key in group]
)
def test_arguments_that_go_together(name, key):
    refused(name, ValueError, f"also needs {key}", **{key: None})


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("apply_penalties", {"seen": VALUES["seen"][:, :2]}, ValueError, "seen has 2 words per row.* need 3"),
        ("rejection_sample", {"draft_logits": torch.zeros(4, 2, 71)}, ValueError, "draft_logits has 71 tokens, more"),
        ("bitmask", {"rows": None}, ValueError, "pass rows"),
        ("sample", {"mask_rows": None}, ValueError, "pass mask_rows"),
        ("sample", {"mask": None}, ValueError, "mask_rows also needs mask"),
        ("sample", {"state": {}}, TypeError, "state must be of type SlotState"),
        ("sample", {"state": None}, TypeError, "state must be of type SlotState"),
        ("sample", {"logits": torch.zeros(8, 69)}, ValueError, "state.counts has V = 70, but logits has V = 69"),
        ("apply_min_p", {"logits": torch.zeros(70).expand(8, 70)}, ValueError, "rows must not overlap"),
        ("apply_bad_words", {"bad_word_offsets": VALUES["seen"][:, :0]}, ValueError, "at least one entry"),
        ("entropy", {"logits": torch.zeros(8, 70).to_sparse()}, TypeError, "logits must be a dense tensor"),
        ("topk_logprobs", {"k": -1}, ValueError, "k must be from 0"),
        ("topk_logprobs", {"k": 71}, ValueError, "k must be from 0"),
        ("topk_logprobs", {"k": 3.0}, TypeError, "k must be of type int, not float"),
        ("topk_logprobs", {"k": True}, TypeError, "k must be of type int, not bool"),
        ("topk_logprobs", {"k": torch.tensor(3)}, TypeError, "k must be of type int, not Tensor"),
        ("gumbel_sample", {"scaled": 1}, TypeError, "scaled must be of type bool"),
        ("entropy", {"logit": None}, TypeError, "entropy has no argument 'logit'"),
    ],
)
def test_rules_between_arguments(name, changes, error, message):
    refused(name, error, message, **changes)


def test_the_wrong_number_of_arguments():
    logits = VALUES["logits"]
    with pytest.raises(TypeError, match="topk_logprobs needs 'tokens', 'k'"):
        ops.topk_logprobs(logits)
    with pytest.raises(TypeError, match="entropy takes at most 1"):
        ops.entropy(logits, logits)
    with pytest.raises(TypeError, match="'logits' both by position and by keyword"):
        ops.entropy(logits, logits=logits)


def test_each_limit_is_reached_and_not_passed():
    def logits(rows, vocab, stride=MAX_VOCAB):
        return {"logits": torch.empty_strided((rows, vocab), (stride, 1), device="meta")}

    def drafts(count):
        shapes = {"sampled": (1,), "drafts": (1, count), "row_starts": (2,)}
        return {key: torch.empty(shape, dtype=torch.int32, device="meta") for key, shape in shapes.items()}

    for op, good, bad in [
        (meta_ops.entropy, logits(MAX_ROWS, 1), logits(MAX_ROWS + 1, 1)),
        (meta_ops.entropy, logits(1, MAX_VOCAB), logits(1, MAX_VOCAB + 1)),
        (meta_ops.entropy, logits(0, 1), logits(0, 0)),
        (meta_ops.entropy, logits(2, 1, MAX_STRIDE), logits(2, 1, MAX_STRIDE + 1)),
        (meta_ops.accept_drafts, drafts(MAX_DRAFTS), drafts(MAX_DRAFTS + 1)),
    ]:
        op(**good)
        with pytest.raises(ValueError, match=r"^(logits|drafts) has .* the limit is"):
            op(**bad)


def test_implementations_get_plain_values_every_time():
    logits = VALUES["logits"].clone()
    for tensor in (logits, logits.clone().requires_grad_(), torch.nn.Parameter(logits)) * 2:
        reached = ops.topk_logprobs(tensor, VALUES["tokens"], np.int64(2))
        assert type(reached["k"]) is int and not reached["logits"].requires_grad
        assert not ops.entropy(tensor)["logits"].requires_grad


def test_a_state_on_another_device_or_of_another_vocabulary():
    state = example("sample")["state"]
    elsewhere = ps.SlotState(**{name: tensor.to("meta") for name, tensor in state.tensors().items()})
    refused("sample", ValueError, "state is on meta", state=elsewhere)
    refused(
        "sample", ValueError, "state.counts has V = 69", state=dataclasses.replace(state, counts=state.counts[:, :69])
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"temperature": 1.0}, TypeError, "temperature must be a tensor"),
        ({"seeds": None}, TypeError, "seeds must be a tensor"),
        ({"seeds": VALUES["seeds"].int()}, TypeError, "seeds must be torch.int64"),
        ({"top_p": torch.ones(5)}, ValueError, "top_p has R = 5, but temperature has R = 4"),
        ({"top_p": torch.ones(4, device="meta")}, ValueError, "top_p is on meta"),
        ({"top_p": strided(torch.ones(4))}, ValueError, "top_p is used in place"),
        ({"counts": None}, ValueError, "repetition also needs counts"),
        ({"seen": VALUES["seen"][:, :1]}, ValueError, "seen has 1 words"),
        (dict.fromkeys(("history", "prompt_lengths", "lengths")), ValueError, "bad_word_ids also needs history"),
    ],
)
def test_a_state_is_checked_when_it_is_made(changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(example("sample")["state"], **changes)
