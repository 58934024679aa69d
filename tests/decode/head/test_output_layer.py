"""`OutputLayer` itself: its arguments, its memory and its bound."""

import copy
import warnings

import pytest
import torch
from sharded_threads import even_slices, on_shards
from torch.nn.utils.parametrizations import weight_norm

import portable_sampling as ps
from portable_sampling.ops import coarse_copy as c
from portable_sampling_conformance.inputs.exact import Random
from portable_sampling_conformance.inputs.layers import STRAINS, ranges_of

V, D = 3000, 40
GREEDY = ps.SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def ops():
    return ps.select("cpu", backend="cpu")


@pytest.fixture
def weight():
    return Random("weight").bell(V, D)


def greedy_tokens(ops, layer, hidden):
    sampler = ps.Sampler(ops, V, len(hidden), 8)
    return sampler.step(hidden, [sampler.add([1], GREEDY) for _ in hidden], head=layer).tokens[:, 0]


@pytest.mark.parametrize("strain", sorted(STRAINS.keys() - {"weights-not-finite", "states-not-finite"}))
def test_every_logit_lies_in_its_range(strain):
    hidden, weight, _ = STRAINS[strain](Random(strain), 12, 1500, 69)
    middle, radius = ranges_of(c.coarse_copy(weight), hidden, len(weight))
    share = (hidden.double() @ weight.double().T - middle).abs() / radius.clamp(min=1e-300)
    assert share.max() <= 1
    if strain == "worst-rounding":  # No valid bound of this form could be much narrower.
        assert share.max() > 0.88


def test_huge_channels_and_far_outliers_do_not_widen_the_ranges():
    def median_radius(strain):
        hidden, weight, _ = STRAINS[strain](Random("same"), 12, 4000, 64)
        return ranges_of(c.coarse_copy(weight), hidden, len(weight))[1].median()

    assert max(map(median_radius, ("huge-channels", "far-outliers"))) < 2 * median_radius("plain")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_call_gives_the_float32_product_and_its_gradients(ops, weight, dtype):
    weight, bias = torch.nn.Parameter(weight.to(dtype)), torch.nn.Parameter(Random("bias").bell(V).to(dtype))
    hidden, layer = Random("hidden").bell(2, 3, D).to(dtype).requires_grad_(), ps.OutputLayer(ops, weight, bias, 0.5)
    with torch.autocast("cpu"):
        logits = layer(hidden)
    torch.testing.assert_close(logits, ((hidden.double() @ weight.double().T + bias) * 0.5).float())
    logits[..., 7].sum().backward()
    torch.testing.assert_close(hidden.grad[0, 0], weight[7] / 2)
    assert bias.grad[7] == 3 and weight.grad[7].any() and not weight.grad[8].any()


def test_the_weights_are_shared_and_the_copy_takes_about_a_byte_for_each(ops):
    weight = Random("wide").bell(8192, 256).bfloat16()
    layer = ps.OutputLayer(ops, weight)
    assert layer.arguments(with_copy=True)["weight"].data_ptr() == weight.data_ptr()
    assert 0 < layer.nbytes - (weight.numel() + 56 * 8192 + 2 * 256**2) < 24 * 256  # As the manual states it.
    assert (
        ps.OutputLayer(ops, weight[:500]).nbytes
        == ps.OutputLayer(ps.select("cpu", backend="eager"), weight).nbytes
        == 0
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w: [torch.nn.Sequential(torch.nn.Linear(D, V))], TypeError, "a plain nn.Linear .* not Sequential"),
        (lambda w: [weight_norm(torch.nn.Linear(D, V))], TypeError, "not ParametrizedLinear"),
        (lambda w: [torch.nn.Linear(D, V), torch.zeros(V)], TypeError, "a module brings its own bias"),
        (lambda w: [w.double()], TypeError, "weight must be torch.float32 or"),
        (lambda w: [w[0]], ValueError, r"weight must have shape \[V, D\]"),
        (lambda w: [w[:, :0]], ValueError, "weight has 0 channels"),
        (lambda w: [w.T.contiguous().T], ValueError, "must have stride 1"),
        (lambda w: [w.to("meta")], ValueError, "weight is on meta"),
        (lambda w: [w, torch.zeros(V - 1)], ValueError, "bias has V = 2999, but weight has V = 3000"),
        (lambda w: [w, torch.zeros(V).half()], TypeError, "bias must have the dtype of weight"),
        (lambda w: [w, None, 0], ValueError, "scale must be from"),
        (lambda w: [w, None, float("nan")], ValueError, "scale must be from"),
    ],
)
def test_a_bad_layer_is_refused(ops, weight, change, error, message):
    with pytest.raises(error, match=message):
        ps.OutputLayer(ops, *change(weight))


def test_a_bad_step_is_refused_and_changes_nothing(ops, weight):
    layer, sampler, hidden = ps.OutputLayer(ops, weight), ps.Sampler(ops, V, 1, 8), torch.ones(1, D)
    slots = [sampler.add([1], GREEDY)]
    for given, head, error, message in (
        (hidden, torch.nn.Linear(D, V), TypeError, "head must be an OutputLayer, not Linear"),
        (torch.ones(1, V), layer, ValueError, "hidden has D = 3000, but head's weight has D = 40"),
        (hidden[None], layer, ValueError, r"hidden must have shape \[N, D\]"),
        (hidden, ps.OutputLayer(ops, weight[:-1]), ValueError, "head's weight has V = 2999, but the Sampler has"),
        (None, layer, ValueError, "logits is None"),
    ):
        with pytest.raises(error, match=message):
            sampler.step(given, slots, head=head)
    assert sampler.state.lengths.tolist() == [1]


def test_weights_that_are_not_finite_take_the_whole_product(ops, weight):
    weight[5, 0], weight[9, 0] = torch.nan, torch.inf
    with pytest.warns(RuntimeWarning, match="huge, infinite or NaN"):
        layer = ps.OutputLayer(ops, weight)
    assert greedy_tokens(ops, layer, torch.ones(1, D)).item() == 9 and not layer.is_stale


def test_a_layer_works_in_and_out_of_inference_mode_and_as_a_deep_copy(ops, weight):
    hidden = Random("hidden").bell(2, D)
    with torch.inference_mode():
        layer = ps.OutputLayer(ops, weight.clone())
    layer.refresh()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for each in (layer, copy.deepcopy(layer)):
            assert torch.equal(greedy_tokens(ops, each, hidden), (hidden @ weight.T).argmax(1))


def test_it_serves_as_the_head_of_prompt_logprobs(ops, weight):
    layer, hidden, sampler = ps.OutputLayer(ops, weight), Random("hidden").bell(3, D), ps.Sampler(ops, V, 1, 8)
    _, logprobs, _ = sampler.prompt_logprobs(sampler.add([4, 5, 6], GREEDY), hidden, layer)
    torch.testing.assert_close(logprobs[:, 0], (hidden @ weight.T).log_softmax(1)[[0, 1], [5, 6]])


def test_it_serves_as_the_head_of_replay_logprobs(ops, weight):
    hidden, tokens, weight = Random("hidden").bell(3, D), torch.tensor([4, 5, 6]), torch.nn.Parameter(weight)
    logprobs, _ = ps.replay_logprobs(hidden, tokens, head=ps.OutputLayer(ops, weight, scale=0.5))
    wanted = (hidden @ weight.T / 2).log_softmax(1)[[0, 1, 2], tokens]
    torch.testing.assert_close(*((each, *torch.autograd.grad(each.sum(), weight)) for each in (logprobs, wanted)))


def test_a_sharded_sampler_refuses_a_head(ops, weight):
    def step(shard, _):
        with pytest.raises(ValueError, match="a Sampler with a VocabShard takes no head"):
            ps.Sampler(shard, V, 1, 8).step(torch.ones(1, D), [-1], head=layer)

    layer = ps.OutputLayer(ops, weight)
    on_shards(ops, V, even_slices(V, 2), step)
