"""`replay_logprobs` on each backend, with any layout, with kept ids, through an output layer, and compiled."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import portable_sampling as ps
from portable_sampling.decode.training import head as tiles
from portable_sampling.decode.training import kept_masks, passes
from portable_sampling.ops.rows import pack_bits

VOCAB, WIDTH = 300, 8


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """A tile has 128 columns, so the vocabulary takes three, and the kept ids are converted in several parts."""
    monkeypatch.setattr(tiles, "_TILE_BYTES", 1)
    monkeypatch.setattr(kept_masks, "_CHUNK_IDS", 20)
    torch.manual_seed(0)


def plain(logits, tokens, temperature=1.0, keep=None):
    """The same results in float64, through torch's own autograd."""
    temperature = torch.as_tensor(temperature).double().expand(tokens.shape)[..., None]
    scores = logits.double() / temperature.masked_fill(temperature == 0, 1)
    if keep is not None:
        scores = scores.masked_fill(~keep & (temperature > 0), -1e9)
    logprobs, is_token = scores.log_softmax(-1), tokens >= 0
    own = logprobs.gather(-1, tokens.clamp(min=0)[..., None])[..., 0]
    return own * is_token, -(logprobs.exp() * logprobs).sum(-1) * is_token


def outcome(results, *leaves):
    logprobs, entropy = results
    weights = torch.linspace(-1, 2, logprobs.numel()).view(logprobs.shape)
    gradients = torch.autograd.grad((weights * logprobs + 0.3 * entropy).sum(), leaves)
    return [each.float() for each in (logprobs, entropy, *gradients)]


def assert_same(got, wanted, *leaves, tolerance=2e-5):
    torch.testing.assert_close(outcome(got, *leaves), outcome(wanted, *leaves), rtol=tolerance, atol=tolerance)


def rollout():
    """[2, 5] tokens with padding, their kept ids with gaps and repeats, and the same ids as flags."""
    kept_ids = torch.randint(VOCAB, (2, 5, 7))
    kept_ids[..., 3], kept_ids[..., 5], kept_ids[0, 0, 1:3] = -1, kept_ids[..., 0], torch.tensor([31, VOCAB - 1])
    tokens = kept_ids[..., 2].clone()
    tokens[1, 3:] = -100
    return tokens, kept_ids, (kept_ids[..., None] == torch.arange(VOCAB)).any(2)


LAYOUTS = {
    "whole": lambda x: x,
    "without the last position": lambda x: x[:, :-1],
    "time first": lambda x: x.transpose(0, 1),
    "short sequences": lambda x: x[:, :2],
    "every other column": lambda x: x[..., ::2],
    "four dimensions": lambda x: x.view(3, 2, 3, VOCAB)[:, :, 1:],
    "one row": lambda x: x[0, 0],
    "one row repeated": lambda x: x[:1, :1].expand(2, 4, -1),
    "no rows": lambda x: x[:, :0],
}


@pytest.mark.parametrize("backend", ["eager", "cpu"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, backend):
    leaf = (3 * torch.randn(3, 6, VOCAB)).requires_grad_()
    logits = LAYOUTS[layout](leaf)
    dims = [*reversed(range(logits.dim() - 1))]  # The tokens and the temperatures are not contiguous either.
    tokens = torch.randint(-30, 100, logits.shape[:-1][::-1]).permute(dims)
    temperature = (torch.rand(logits.shape[:-1][::-1]) + 0.5).permute(dims)
    got = ps.replay_logprobs(logits, tokens, temperature=temperature, ops=ps.select("cpu", backend=backend))
    assert_same(got, plain(logits, tokens, temperature), leaf)


def test_more_rows_than_an_op_takes():
    logits, tokens = torch.randn(20_000, 3, requires_grad=True), torch.randint(3, (20_000,))
    assert_same(ps.replay_logprobs(logits, tokens), plain(logits, tokens), logits)


def test_rows_further_apart_than_an_op_takes():
    logits = torch.empty(2**30 + 8, dtype=torch.bfloat16).as_strided((2, 8), (2**30, 1)).zero_().requires_grad_()
    logprobs, _ = ps.replay_logprobs(logits, torch.tensor([0, 7]))
    assert logprobs.tolist() == pytest.approx([-math.log(8)] * 2)
    assert torch.autograd.grad(logprobs.sum(), logits)[0][:, 0].tolist() == [7 / 8, -1 / 8]


def test_a_backend_that_the_environment_names_for_another_device_is_passed_over(monkeypatch):
    monkeypatch.setenv("PORTABLE_SAMPLING_BACKEND", "ascend")
    monkeypatch.setattr(passes, "_default_provider", passes._default_provider.__wrapped__)
    assert float(ps.replay_logprobs(torch.zeros(4), torch.tensor(1))[0]) == pytest.approx(-math.log(4))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_kept_ids_are_a_set(dtype):
    (tokens, kept_ids, keep), logits = rollout(), torch.randn(2, 5, VOCAB, requires_grad=True)
    temperature = torch.tensor([[0.6], [0.0]])
    got = ps.replay_logprobs(logits, tokens, temperature=temperature, kept_ids=kept_ids.to(dtype))
    assert_same(got, plain(logits, tokens, temperature, keep), logits)


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("kept_ids", [[[3, 200], [-1, -1]], [[], []]])
def test_a_token_that_was_not_kept_is_impossible_and_gives_no_nan(kept_ids, has_head):
    inputs = torch.zeros(2, VOCAB, requires_grad=True)
    options = {"kept_ids": torch.tensor(kept_ids, dtype=torch.int64), "head": torch.eye(VOCAB) if has_head else None}
    logprobs, entropy = ps.replay_logprobs(inputs, torch.tensor([4, 299]), **options)
    assert logprobs.tolist() == [-math.inf] * 2
    assert entropy.tolist() == pytest.approx([math.log(2) if kept_ids[0] else 0, 0])
    assert not torch.autograd.grad([logprobs, entropy], inputs, [torch.ones(2)] * 2)[0].abs().gt(1e-6).any()


@pytest.mark.parametrize("chunk_rows", [None, 3])
@pytest.mark.parametrize("temperature", [0.7, torch.tensor([[0.0], [1.3]])], ids=["random", "some greedy"])
@pytest.mark.parametrize("cut", [None, "mask", "kept_ids"])
@pytest.mark.parametrize("form", ["linear", "weight", "function"])
def test_through_a_head(form, cut, temperature, chunk_rows):
    (tokens, kept_ids, keep), hidden = rollout(), (3 * torch.randn(2, 5, WIDTH)).requires_grad_()
    layer = torch.nn.Linear(WIDTH, VOCAB, bias=form != "weight")
    whole = (lambda states: 2 * torch.tanh(layer(states))) if form == "function" else layer
    options = {None: {}, "mask": {"mask": pack_bits(keep)}, "kept_ids": {"kept_ids": kept_ids}}[cut]
    head = layer.weight if form == "weight" else whole
    got = ps.replay_logprobs(hidden, tokens, temperature=temperature, head=head, chunk_rows=chunk_rows, **options)
    assert_same(got, plain(whole(hidden), tokens, temperature, keep if cut else None), hidden, *layer.parameters())


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
def test_only_one_of_the_inputs_may_be_trained(trained):
    hidden, layer, tokens = torch.randn(4, WIDTH), torch.nn.Linear(WIDTH, VOCAB), torch.tensor([0, 127, 128, 299])
    leaf = getattr(layer.requires_grad_(False), trained, hidden).requires_grad_()
    assert_same(ps.replay_logprobs(hidden, tokens, head=layer), plain(layer(hidden), tokens), leaf)


@pytest.mark.parametrize("form", ["logits", "weight", "function"])
def test_a_second_derivative_raises_instead_of_being_wrong(form):
    root, hidden, tokens = torch.randn(9, WIDTH, requires_grad=True), torch.randn(3, WIDTH), torch.tensor([1, 2, 3])
    weight = root * root  # This product has a second derivative of its own, which must not pass for the whole.
    head = {"logits": None, "weight": weight, "function": lambda states: states @ weight.T}[form]
    logprobs, _ = ps.replay_logprobs(hidden @ weight.T if head is None else hidden, tokens, head=head)
    [gradient] = torch.autograd.grad(logprobs.sum(), root, create_graph=True)
    [wanted] = torch.autograd.grad(plain(hidden @ (root * root).T, tokens)[0].sum(), root)
    torch.testing.assert_close(gradient, wanted, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.sum(), root)


def test_a_head_with_a_hook_is_called():
    hidden, layer, tokens = torch.randn(2, WIDTH), torch.nn.Linear(WIDTH, VOCAB), torch.tensor([5, 6])
    layer.register_forward_hook(lambda module, inputs, logits: logits * 5)
    assert_same(ps.replay_logprobs(hidden, tokens, head=layer), plain(layer(hidden), tokens), layer.weight)


@pytest.mark.parametrize("head", [torch.nn.Linear(WIDTH, VOCAB), torch.nn.Sequential(torch.nn.Linear(WIDTH, VOCAB))])
def test_no_rows_give_the_head_a_gradient_of_zero(head):
    logprobs, _ = ps.replay_logprobs(torch.zeros(2, 0, WIDTH), torch.zeros(2, 0, dtype=torch.int64), head=head)
    assert logprobs.shape == (2, 0) and not torch.autograd.grad(logprobs.sum(), next(head.parameters()))[0].any()


def test_under_autocast_the_head_multiplies_as_the_layer_does():
    hidden, layer = (8 * torch.randn(6, WIDTH)).requires_grad_(), torch.nn.Linear(WIDTH, VOCAB)
    tokens = torch.randint(VOCAB, (6,))
    with torch.autocast("cpu"):
        got, logits = ps.replay_logprobs(hidden, tokens, head=layer), layer(hidden)
        assert ps.replay_logprobs(logits, tokens)[0].dtype == torch.float32
    wanted = plain(logits, tokens)
    torch.testing.assert_close(got[0], wanted[0].float())
    assert_same(got, wanted, hidden, layer.weight, layer.bias, tolerance=0.05)


def test_a_backward_pass_under_autocast_still_recomputes_the_same_logits():
    hidden, layer, tokens = 8 * torch.randn(6, WIDTH), torch.nn.Linear(WIDTH, VOCAB), torch.randint(VOCAB, (6,))
    got, wanted = ps.replay_logprobs(hidden, tokens, head=layer), outcome(plain(layer(hidden), tokens), layer.weight)
    with torch.autocast("cpu"):
        torch.testing.assert_close(outcome(got, layer.weight), wanted, rtol=2e-5, atol=2e-5)


def test_the_logits_of_a_head_never_exist_whole():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    sizes, layer, tokens = [], torch.nn.Linear(WIDTH, 1024), torch.randint(1024, (100,))
    with Sizes():
        outcome(ps.replay_logprobs(torch.ones(100, WIDTH), tokens, head=layer), layer.weight)
    assert max(sizes) == 100 * 128


def test_with_kept_ids_only_their_rows_of_the_head_are_multiplied(monkeypatch):
    widths, (tokens, kept_ids, _) = [], rollout()
    monkeypatch.setattr(tiles, "linear", lambda x, weight, bias: (widths.append(len(weight)), x @ weight.T)[1])
    weight = torch.randn(50_000, WIDTH, requires_grad=True)
    outcome(ps.replay_logprobs(torch.ones(2, 5, WIDTH), tokens, kept_ids=kept_ids * 100, head=weight), weight)
    assert widths == [128, 128]


@pytest.mark.parametrize("form", ["logits", "mask", "head", "head and kept_ids"])
def test_it_compiles_into_one_graph(form):
    (tokens, kept_ids, keep), layer = rollout(), torch.nn.Linear(WIDTH, VOCAB)
    leaf = torch.randn(2, 6, WIDTH if "head" in form else VOCAB, requires_grad=True)
    options = {"temperature": 0.7, "head": layer if "head" in form else None}
    options |= {"mask": pack_bits(keep)} if form == "mask" else {"kept_ids": kept_ids} if "kept_ids" in form else {}

    def replay(inputs):
        return ps.replay_logprobs(inputs[:, :-1], tokens, **options)

    torch.compiler.reset()
    compiled = torch.compile(replay, fullgraph=True, backend="aot_eager")
    assert_same(compiled(leaf), replay(leaf), leaf, *(layer.parameters() if "head" in form else ()))


def test_an_exported_program_holds_no_op_of_ours():
    class Scorer(torch.nn.Module):
        def forward(self, logits, tokens):
            return ps.replay_logprobs(logits, tokens, temperature=0.5)

    inputs = torch.randn(3, VOCAB), torch.tensor([1, -100, 7])
    program = torch.export.export(Scorer(), inputs, strict=False)
    assert not [node for node in program.graph.nodes if "portable_sampling" in str(node.target)]
    torch.testing.assert_close(program.module()(*inputs), Scorer()(*inputs))


def test_tensors_without_values_give_the_shapes():
    with torch.device("meta"):
        layer, ids = torch.nn.Linear(WIDTH, VOCAB), torch.zeros((2, 3), dtype=torch.int64)
        logprobs, _ = ps.replay_logprobs(torch.zeros(2, WIDTH), ids[:, 0], kept_ids=ids, head=layer)
    assert torch.autograd.grad(logprobs.sum(), layer.weight)[0].shape == (VOCAB, WIDTH)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kept_ids": torch.zeros((3, 4), dtype=torch.int64)}, r"kept_ids has shape \[3, 4\]"),
        ({"kept_ids": torch.zeros((2, 4))}, "kept_ids must be a tensor of torch.int32 or torch.int64"),
        ({"kept_ids": torch.tensor([[0], [5]])}, "holds the id 5, but there are only 5 tokens"),
        ({"kept_ids": torch.tensor([[0], [1]]), "mask": torch.ones((2, 1), dtype=torch.int32)}, "only one of them"),
        ({"head": torch.zeros(5, 9)}, r"has shape \[5, 9\], but these hidden states need \[V, 5\]"),
        ({"head": torch.zeros(9, 5).bfloat16()}, "weight is torch.bfloat16, but the hidden states are torch.float32"),
        ({"head": torch.zeros(9, 5, device="meta")}, "head is on meta"),
        ({"head": "lm_head"}, "head must be a torch.nn.Linear"),
        ({"head": lambda states: (states,)}, "but it gave tuple"),
        ({"head": lambda states: states.detach()}, "logits without a gradient"),
        ({"ops": "cpu"}, "ops must be what portable_sampling.select returns"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ps.replay_logprobs(torch.zeros(2, 5, requires_grad=True), torch.tensor([0, 1]), **changes)
