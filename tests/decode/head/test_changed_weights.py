"""Weights that change after an `OutputLayer` has made its 8-bit copy."""

import copy
import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import portable_sampling as ps
from portable_sampling.ops.coarse_copy import AUDIT_PARTS, checksums_of
from portable_sampling_conformance.inputs.exact import Random

V, D = 3000, 40
HIDDEN = Random("hidden").bell(1, D)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def ops():
    return ps.select("cpu", backend="cpu")


@pytest.fixture
def module():
    module = torch.nn.Linear(D, V).requires_grad_(False)
    module.weight.copy_(Random("weight").bell(V, D))
    module.bias.zero_()
    return module


@pytest.fixture
def step(ops):
    sampler = ps.Sampler(ops, V, 1, 4 * AUDIT_PARTS)
    slots = torch.tensor([sampler.add([1], ps.SamplingParams(temperature=0))])
    return lambda layer: sampler.step(HIDDEN, slots, head=layer).tokens


def promoted(weight):
    """New weights in which the worst token, which no step computes, is the best."""
    token, weight = (weight @ HIDDEN[0]).argmin(), weight.clone()
    weight[token] *= -3
    return weight


CHANGES = {
    "in place": lambda module, new: module.weight.copy_(new),
    "through data": lambda module, new: module.weight.data.copy_(new),
    "through numpy": lambda module, new: module.weight.numpy().__setitem__(..., new.numpy()),
    "new memory": lambda module, new: setattr(module.weight, "data", new),
    "new parameter": lambda module, new: module.load_state_dict({"weight": new}, strict=False, assign=True),
    "new dtype": lambda module, new: module.bfloat16().weight.data.copy_(new),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_step_notices_a_change_to_one_token(ops, module, step, change):
    layer = ps.OutputLayer(ops, module)
    before, address = step(layer), layer.arguments(with_copy=True)["codes"].data_ptr()
    CHANGES[change](module, promoted(module.weight))
    wanted = (module.weight.float() @ HIDDEN[0]).argmax()
    with pytest.warns(RuntimeWarning, match="until you call refresh") as caught:
        assert step(layer) == step(layer) == wanted != before
    assert len(caught) == 1 and caught[0].filename == __file__ and layer.is_stale
    layer.refresh()
    assert step(layer) == wanted and not layer.is_stale
    assert layer.arguments(with_copy=True)["codes"].data_ptr() == address


def test_a_write_in_inference_mode_is_noticed(ops, module, step):
    with torch.inference_mode():
        layer = ps.OutputLayer(ops, weight := module.weight.clone())
        weight.copy_(promoted(weight))
        with pytest.warns(RuntimeWarning, match="have changed"):
            assert step(layer) == (weight @ HIDDEN[0]).argmax()


def test_a_replayed_step_notices_a_change_to_one_token(ops, module, step):
    layer = ps.OutputLayer(ops, module)
    replay = make_fx(lambda: step(layer))()
    module.weight.data.copy_(promoted(module.weight))
    assert replay() == module(HIDDEN).argmax()


def test_using_the_weights_is_no_change(ops, module, step):
    layer = ps.OutputLayer(ops, module)
    torch.save(module, io.BytesIO())
    module.weight.numpy()
    assert step(layer) == module(HIDDEN).argmax() == step(copy.deepcopy(layer)) and not layer.is_stale


def test_weights_that_were_offloaded_and_brought_back_give_right_tokens(ops, module, step):
    """FSDP frees a parameter in this way. Watching its storage with torch's copy-on-write mark would break it."""
    layer, new, storage = ps.OutputLayer(ops, module), promoted(module.weight), module.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(new.nbytes)
    module.weight.data.copy_(new)
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert step(layer) == module(HIDDEN).argmax()


@pytest.mark.parametrize("token", [0, 1234, V - 1])
def test_the_audit_finds_one_changed_bit_that_the_spot_check_does_not_read(ops, module, step, token):
    layer = ps.OutputLayer(ops, module)
    step(layer)
    module.weight.data.view(torch.int32)[token, -1] ^= 1
    with pytest.warns(RuntimeWarning, match="have changed"):
        for _ in range(AUDIT_PARTS):
            step(layer)


def test_is_stale_sees_any_write_at_once(ops, module):
    view = module.weight.numpy()
    layer = ps.OutputLayer(ops, module)
    view[77, -1] += 1
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert layer.is_stale


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_checksums_change_with_signs_and_with_order(module, dtype):
    weight = module.weight.to(dtype)
    for other in (-weight, weight.flip(1), weight.roll(1, 1), weight * 2):
        assert (checksums_of(other) != checksums_of(weight)).all()


def test_a_step_that_was_captured_before_a_refresh_screens_after_it(ops, module, step):
    layer = ps.OutputLayer(ops, module)
    module.weight.copy_(promoted(module.weight))
    with pytest.warns(RuntimeWarning, match="have changed"):
        replay = make_fx(lambda: step(layer))()
    assert replay() == module(HIDDEN).argmax()
    layer.refresh()
    assert replay() == module(HIDDEN).argmax() and not layer.is_stale


def test_a_changed_or_replaced_bias_needs_no_refresh(ops, module, step):
    layer = ps.OutputLayer(ops, module)
    module.bias[77] = 1000
    assert step(layer) == 77
    module.bias = torch.nn.Parameter(module.bias.roll(1))
    assert step(layer) == 78 and not layer.is_stale


def test_weights_that_move_to_shared_memory_are_followed(ops, module, step):
    layer = ps.OutputLayer(ops, module)
    module.share_memory()
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert step(layer) == module(HIDDEN).argmax()
