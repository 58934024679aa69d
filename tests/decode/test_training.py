"""What a trainer gets: log-probabilities that match the sampler's, with the right gradient or a loud refusal."""

import math

import pytest
import torch
from sharded_threads import even_slices, on_shards
from torch.utils._python_dispatch import TorchDispatchMode

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.ops.rows import pack_bits
from portable_sampling_conformance.probes.graphs import capture

P, EAGER = ps.SamplingParams, ps.select("cpu", backend="eager")


def randn(*shape, dtype=torch.float32):
    return (3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)


def test_the_recipe_divides_by_the_temperature_inside_the_mask():
    logits, mask = torch.tensor([4.0, 3, 0, 0]), torch.tensor([0b11], dtype=torch.int32)
    logprob, _ = ps.replay_logprobs(logits, torch.tensor(0), temperature=0.5, mask=mask)
    assert float(logprob) == pytest.approx(-0.127, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
def test_it_matches_what_the_sampler_reported(mode, dtype):
    options = {"max_logprobs": 0, "entropy": True, "sampling_mask": True, "logprobs_mode": "processed"}
    sampler, logits = ps.Sampler(ps.select("cpu"), 700, 4, 9, seed=0, **options), randn(4, 700, dtype=dtype)
    wishes = [
        {"temperature": 0.7, "top_k": 20},
        {"temperature": 1.4, "top_p": 0.8},
        {"temperature": 0.3, "min_p": 0.01},
        {"temperature": 0, "top_k": 2},
    ]
    out = sampler.step(logits, [sampler.add([0], P(**own, logprobs_mode=mode)) for own in wishes])
    given = {} if mode == "raw" else {"temperature": sampler.state.temperature}
    got = ps.replay_logprobs(logits, out.tokens[:, 0], mask=out.sampling_mask if mode == "processed" else None, **given)
    torch.testing.assert_close(got, (out.logprobs[:, 0], out.entropy), atol=1e-5, rtol=1e-5)


def tempered_step(ops, cut=lambda logits: logits, **options):
    sampler = ps.Sampler(ops, 4, 2, 9, seed=0, max_logprob_token_ids=4, **options)
    params = P(temperature=0.5, top_k=1, logit_bias={1: 1.0}, logprob_token_ids=range(4), logprobs_mode="tempered")
    logits, slots = cut(torch.tensor([[4.0, 2, 0, -1e38]])), torch.tensor([0])
    if ops is EAGER and options["logprobs_mode"] == "processed":
        sampler.step(logits, slots)
        out, replay, _ = capture(lambda: sampler.step(logits, slots), ops.device)
        sampler.add([0], params)
        replay()
        return out.named_logprobs[0]
    return sampler.step(logits, [sampler.add([0], params)]).named_logprobs[0]


@pytest.mark.parametrize("mode", ["tempered", "processed"])
def test_tempered_has_the_edits_and_no_cut_also_when_captured_or_sharded(mode):
    wanted = torch.tensor([8.0, 6, 0, -2e38]).log_softmax(0)
    torch.testing.assert_close(tempered_step(EAGER, logprobs_mode=mode), wanted)
    sharded = on_shards(EAGER, 4, [(0, 3), (3, 1)], lambda *rank: tempered_step(*rank, logprobs_mode=mode))
    torch.testing.assert_close(sharded, wanted)


def test_ranks_shift_a_row_that_would_overflow_together():
    def work(shard, cut):
        sampler = ps.Sampler(shard, 4, 1, 9, seed=0, max_logprob_token_ids=4, logprobs_mode="processed")
        slot = sampler.add([0], P(temperature=0.1, logprob_token_ids=range(4)))
        return sampler.step(cut(torch.tensor([[-1e38, -1e38, -3e38, -math.inf]])), [slot]).named_logprobs[0].exp()

    torch.testing.assert_close(on_shards(EAGER, 4, even_slices(4, 2), work), torch.tensor([0.5, 0.5, 0, 0]))


def test_a_mode_that_the_sampler_cannot_serve_is_refused():
    for own, wanted in (("raw", "tempered"), ("tempered", "processed")):
        with pytest.raises(ValueError, match=f"built with logprobs_mode='{wanted}'"):
            ps.Sampler(EAGER, 4, 1, 9, logprobs_mode=own).add([0], P(logprobs_mode=wanted))


@pytest.mark.parametrize("chunk_rows", [None, 1, 2, 4, 7])
def test_the_gradient(chunk_rows):
    logits, tokens = randn(2, 4, 6, dtype=torch.float64).requires_grad_(), torch.tensor([[0, 4, -100], [1, 1, 6]])
    options = {"temperature": torch.tensor([[0.5], [0.0]]), "chunk_rows": chunk_rows}
    mask = torch.tensor([0b110011], dtype=torch.int32).expand(2, 3, 1)
    assert torch.autograd.gradcheck(lambda x: ps.replay_logprobs(x[:, :-1], tokens, mask=mask, **options), logits)
    logprobs, entropy = ps.replay_logprobs(logits[:, :-1], tokens, **options)
    torch.testing.assert_close(logprobs[0, :2], (logits[0] / 0.5).log_softmax(1)[[0, 1], [0, 4]])
    assert logprobs[:, 2].tolist() == entropy[:, 2].tolist() == [0, 0]


def test_a_mask_leaves_out_the_padding_of_an_output_layer():
    mask = pack_bits(torch.ones(1, 100, dtype=torch.bool))
    logprobs, _ = ps.replay_logprobs(torch.zeros(1, 192), torch.tensor([0]), mask=mask)
    assert float(logprobs) == pytest.approx(-math.log(100))


def test_a_step_under_inference_mode_can_be_trained_on_even_after_its_output_is_overwritten():
    logits = torch.tensor([[4.0, 3, 0, 0]], requires_grad=True)
    with torch.inference_mode():
        sampler = ps.Sampler(EAGER, 4, 1, 9, sampling_mask=True)
        out = sampler.step(logits.detach(), [sampler.add([0], P(temperature=0.5, top_k=2, seed=0))])
        tokens, mask, temperature = out.tokens[:, 0].long(), out.sampling_mask, sampler.state.temperature
    wanted = torch.autograd.grad((logits[0, :2] / 0.5).log_softmax(0)[int(tokens)], logits)
    logprobs, _ = ps.replay_logprobs(logits, tokens, temperature=temperature, mask=mask)
    with torch.inference_mode():
        tokens.fill_(3), mask.fill_(-1), temperature.fill_(2)
    torch.testing.assert_close(torch.autograd.grad(logprobs.sum(), logits), wanted)


def test_rows_with_nothing_left_or_huge_logits_give_no_nan():
    logits = torch.tensor([[math.nan, -math.inf, 1], [math.nan] * 3, [3e38, -3e38, math.inf]], requires_grad=True)
    mask = pack_bits(torch.tensor([[1, 1, 1], [1, 1, 1], [1, 1, 0]]))
    logprobs, entropy = ps.replay_logprobs(logits, torch.tensor([2, 0, 2]), temperature=1e-3, mask=mask)
    (logprobs.exp() + entropy).sum().backward()
    assert logprobs.tolist() == [0, -math.inf, -math.inf] and not entropy.any() and not logits.grad.any()


def test_nothing_but_the_gradient_is_as_large_as_the_logits():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                storages[result.untyped_storage().data_ptr()] = result.untyped_storage().nbytes()
            return result

    storages, whole, tokens = {}, randn(4, 33, 500, dtype=torch.bfloat16), torch.zeros((4, 32), dtype=torch.int64)
    logits, mask = whole[:, :-1].requires_grad_(), torch.full((4, 32, 16), -1, dtype=torch.int32)
    with Sizes():
        (gradient,) = torch.autograd.grad(
            sum(ps.replay_logprobs(logits, tokens, mask=mask, chunk_rows=4)).sum(), logits
        )
    del storages[whole.data_ptr()], storages[gradient.data_ptr()]
    assert max(storages.values()) <= 4 * 512 * 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": torch.zeros(3, dtype=torch.int64)}, r"tokens has shape \[3\], but these logits need \[2\]"),
        ({"tokens": [0, 1]}, "tokens must be a tensor"),
        ({"mask": torch.ones((2, 5), dtype=torch.bool)}, "mask must be a tensor of torch.int32"),
        ({"mask": torch.tensor([[0, 3], [1, -1]], dtype=torch.int32)}, r"need \[2, 1\]. .* not a list of ids"),
        ({"logits": randn(2, 4096), "mask": torch.ones((2, 20), dtype=torch.int32)}, r"need \[2, 128\]"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": torch.ones(3)}, "does not broadcast"),
        ({"temperature": torch.ones(2, requires_grad=True)}, "gets none"),
        ({"chunk_rows": 0}, "chunk_rows must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ps.replay_logprobs(**{"logits": randn(2, 5), "tokens": torch.tensor([0, 1])} | changes)


def example(name):
    return examples.arguments(OPS[name], examples.batch(40), examples.Variant(), torch.device("cpu"))


@pytest.mark.parametrize("backend", ["eager", "cpu"])
@pytest.mark.parametrize("name", ["apply_temperature", "bitmask", "apply_min_p"])
def test_backward_through_an_op_raises_and_the_call_itself_works(name, backend):
    op, given, plain = getattr(ps.select("cpu", backend=backend), name), example(name), example(name)
    whole = given["logits"].repeat(2, 1, 1).requires_grad_() * 1
    op(**given | {"logits": whole[1]})
    op(**plain)
    op(**given | {"logits": (leaf := given["logits"].clone().requires_grad_())})
    assert whole[1].equal(plain["logits"]) and leaf.equal(plain["logits"])
    with pytest.raises(RuntimeError, match=f"{name} changed these logits in place"):
        whole.sum().backward()


def test_so_does_backward_to_a_leaf_as_in_a_loss_that_is_cut_from_its_model():
    for leaf in (torch.ones(1, 4, requires_grad=True), torch.ones(1, 6)[:, :4].requires_grad_()):
        for _ in range(2):
            EAGER.apply_temperature(leaf, torch.tensor([0]), torch.tensor([0.5]))
        assert leaf[0, 0] == 4 and len(leaf._backward_hooks) == 1
        with pytest.raises(RuntimeError, match="apply_temperature changed these logits in place"):
            leaf.sum().backward()


@pytest.mark.parametrize("detached", [False, True])
def test_a_backward_that_saved_the_logits_sees_a_kernel_change_them(detached):
    class Kernel(ps.Backend):
        name = "kernel"

        def implementations(self, device):
            def apply_temperature(logits, slots, temperature):
                logits.numpy()[:] /= float(temperature[0])

            return {"apply_temperature": apply_temperature}

    ops, logits = ps.select("cpu", backend=Kernel(), verify=False), randn(1, 4).requires_grad_() * 1
    logprobs, _ = ps.replay_logprobs(logits, torch.tensor([0]))
    with torch.no_grad():
        ops.apply_temperature(logits.detach() if detached else logits, torch.tensor([0]), torch.tensor([0.5]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logprobs.backward()


def test_a_compiled_call_gives_no_plausible_gradient_either():
    def loss(weights):
        logits = weights * 1
        EAGER.apply_temperature(logits, torch.tensor([0]), torch.tensor([0.5]))
        return logits.sum()

    torch.compiler.reset()
    total = torch.compile(loss, backend="aot_eager", fullgraph=True)(weights := torch.ones(1, 4, requires_grad=True))
    total.backward()
    assert total == 8 and weights.grad.isnan().all()


@pytest.mark.parametrize("name", ["token_logprobs", "topk_logprobs", "entropy"])
def test_a_score_that_would_be_a_silent_constant_warns(name):
    given = example(name)
    with pytest.warns(UserWarning, match="replay_logprobs") as caught:
        getattr(EAGER, name)(**given | {"logits": given["logits"].requires_grad_()})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("trained", ["head", "hidden"])
def test_backward_through_prompt_logprobs_raises_and_the_call_itself_works(trained):
    sampler, hidden, head = ps.Sampler(EAGER, 9, 1, 9), randn(4, 3), torch.nn.Linear(3, 9).requires_grad_(False)
    slot = sampler.add([1, 2, 3, 4])
    _, constant, _ = sampler.prompt_logprobs(slot, hidden, head, chunk_rows=2)
    leaf = (head.weight if trained == "head" else hidden).requires_grad_()
    _, logprobs, _ = sampler.prompt_logprobs(slot, hidden, head, chunk_rows=2)
    assert logprobs.equal(constant) and not constant.requires_grad
    with pytest.raises(RuntimeError, match=r"prompt_logprobs has no gradient.*replay_logprobs"):
        torch.autograd.grad(logprobs.sum() + leaf.sum(), leaf)
    with torch.no_grad():
        assert not sampler.prompt_logprobs(slot, hidden, head)[1].requires_grad
