"""Native code takes addresses, and must still behave as a torch op does."""

import dataclasses

import pytest
import torch
from cpu_calls import OPS_ON_CPU, draws, normal
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

LOGITS = normal(4, 700)


class Wrapped(torch.Tensor):
    """Has no memory of its own, like the result of an asynchronous collective."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


@pytest.mark.parametrize("first_row", [0, 1])
def test_a_subclass_with_no_memory_unwraps_itself(first_row):
    logits = LOGITS[first_row:]
    assert torch.equal(OPS_ON_CPU.entropy(Wrapped(logits)), OPS_ON_CPU.entropy(logits))
    given = draws(logits, top_k=3)
    wrapped = dataclasses.replace(given["state"], top_k=Wrapped(torch.tensor([3, 3])[first_row : first_row + 1]))
    for _ in range(3):
        assert torch.equal(OPS_ON_CPU.sample(**given).tokens, OPS_ON_CPU.sample(**given | {"state": wrapped}).tokens)


def test_function_transforms():
    wanted = OPS_ON_CPU.entropy(LOGITS)
    assert torch.equal(torch.vmap(OPS_ON_CPU.entropy)(LOGITS.view(2, 2, -1)).flatten(), wanted)
    for logits_of in (lambda x: x, lambda x: LOGITS):
        gradient = torch.func.grad(lambda x, f=logits_of: (x[:, 0] * OPS_ON_CPU.entropy(f(x))).sum())(LOGITS)
        assert torch.equal(gradient[:, 0], wanted)


def test_a_tensor_whose_memory_was_freed_is_refused():
    logits = LOGITS.clone()
    logits.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="entropy was given a tensor with no memory"):
        OPS_ON_CPU.entropy(logits)


def test_storage_may_move_between_calls():
    given = draws(LOGITS.clone(), top_k=30)
    for _ in range(3):
        before = OPS_ON_CPU.sample(**given).tokens
    given["state"].top_k.share_memory_().fill_(1)
    given["logits"].share_memory_()
    assert OPS_ON_CPU.sample(**given).tokens.tolist() == LOGITS.argmax(1).tolist() != before.tolist()


def test_tracers_see_the_call():
    assert torch.equal(make_fx(lambda x: OPS_ON_CPU.entropy(x))(LOGITS)(LOGITS * 3), OPS_ON_CPU.entropy(LOGITS * 3))
    traced = torch.jit.trace(lambda x: OPS_ON_CPU.entropy(x), LOGITS, check_trace=False)
    assert torch.equal(traced(LOGITS * 3), OPS_ON_CPU.entropy(LOGITS * 3))
    with FakeTensorMode() as mode:
        assert OPS_ON_CPU.entropy(mode.from_tensor(LOGITS)).shape == (4,)


def test_torch_compile_makes_one_graph_with_custom_ops():
    given, graphs = draws(LOGITS, top_p=0.8), []

    def step(logits):
        scaled = logits * 2
        OPS_ON_CPU.apply_temperature(scaled, given["slots"], torch.tensor([0.5]))
        return OPS_ON_CPU.sample(scaled, given["slots"], given["positions"], given["state"]).tokens

    def note(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(step, fullgraph=True, backend=note)
    for logits in (LOGITS, -LOGITS):
        assert torch.equal(compiled(logits), step(logits))
    (code,) = graphs
    assert "portable_sampling.sample" in code and "portable_sampling.apply_temperature" in code


def test_autograd_notices_a_change_in_place():
    result = LOGITS.clone().requires_grad_().exp()
    OPS_ON_CPU.apply_forced_tokens(result.detach(), torch.arange(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_inference_mode_and_another_default_device():
    with torch.inference_mode(), torch.device("meta"):
        logits = LOGITS.clone()
        OPS_ON_CPU.apply_forced_tokens(logits, torch.arange(4, device="cpu"))
        assert OPS_ON_CPU.entropy(logits).tolist() == [0] * 4
