"""Ops whose implementations cannot be traced still compile into one graph, and all work under `inference_mode`."""

import pytest
import torch
from decode_interpreter import in_interpreter

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.ops.nested import named_tensors

VOCAB = 300


def example(name, **variant):
    return examples.arguments(OPS[name], examples.batch(VOCAB), examples.Variant(**variant), torch.device("cpu"))


def outcome(function, given):
    """Every result, and every argument after the call."""
    return dict(named_tensors((function(**given), *given.values()), "outcome"))


def assert_compiles(ops, name, compiler, **variant):
    torch.compiler.reset()
    function = getattr(ops, name)
    compiled = torch.compile(lambda **given: function(**given), fullgraph=True, backend=compiler)
    with torch.inference_mode():
        got = outcome(compiled, example(name, **variant))
    torch.testing.assert_close(got, outcome(function, example(name, **variant)), rtol=0, atol=0)


def assert_a_step_compiles(ops, compiler):
    """Results feed other ops and plain torch, state changes in place, and one graph serves every batch size."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    def step(logits, slots, state):
        tokens = ops.sample(logits * 2, slots, state.lengths[slots], state).tokens
        _, logprobs, ranks = ops.topk_logprobs(logits, tokens, 2)
        tables = state.history, state.lengths, state.seen, state.counts
        ops.post_update(slots, tokens[:, None], torch.ones_like(slots), *tables)
        return tokens, logprobs[:, 0], ranks - 1, state.lengths + 0

    torch.compiler.reset()
    compiled, (one, other) = torch.compile(step, fullgraph=True, backend=counting), map(example, ["sample"] * 2)
    for rows in (2, 3, 4):
        logits, slots = one["logits"][:rows].float().clone(), torch.arange(rows)
        torch._dynamo.mark_dynamic(logits, 0)
        torch._dynamo.mark_dynamic(slots, 0)
        got = compiled(logits, slots, one["state"])
        torch.testing.assert_close(got, step(logits, slots, other["state"]), rtol=0, atol=0)
    assert one["state"].counts.equal(other["state"].counts)
    assert not one["state"].counts.equal(example("sample")["state"].counts)
    assert len(graphs) == 1


@pytest.fixture(scope="module")
def reference():
    """It reads values and loops over them in Python, which no tracer can follow."""
    return ps.select("cpu", backend="reference")


@pytest.mark.parametrize("name", OPS)
def test_an_untraceable_op_compiles_under_inference_mode(reference, name):
    assert_compiles(reference, name, "eager")


@pytest.mark.parametrize("name", OPS)
def test_eager_takes_inference_tensors(name):
    function = getattr(ps.select("cpu", backend="eager"), name)
    with torch.inference_mode():
        got = outcome(function, example(name))
    torch.testing.assert_close(got, outcome(function, example(name)), rtol=0, atol=0)


def test_a_step_survives_functionalization(reference):
    assert_a_step_compiles(reference, "aot_eager")


def test_native_code_compiles():
    assert_a_step_compiles(ps.select("cpu", backend="cpu"), "aot_eager")


def test_absent_arguments_compile(reference):
    for name in ("sample", "post_update", "gumbel_sample"):
        assert_compiles(reference, name, "aot_eager", optional=False)


@pytest.mark.long
def test_torch_compile_takes_the_interpreted_triton_kernels():
    """In a process of its own: Triton reads the variable when it is imported."""
    in_interpreter(__file__)


if __name__ == "__main__":
    kernels = ps.select("cpu", backend="cuda", verify=False)
    for op_name in OPS:
        assert_compiles(kernels, op_name, "aot_eager")
    assert_a_step_compiles(kernels, "inductor")


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="this torch cannot say that it is exporting")
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_on_a_cpu_holds_no_op_of_ours(strict, tmp_path):
    ops, given = ps.select("cpu", backend="cpu", verify=False), example("sample")

    class Head(torch.nn.Module):
        def forward(self, logits, slots, positions, temperature, seeds, top_k):
            state = ps.SlotState(temperature=temperature, seeds=seeds, top_k=top_k)
            return ops.sample(logits, slots, positions, state).tokens, ops.entropy(logits)

    state = given["state"]
    inputs = given["logits"], given["slots"], given["positions"], state.temperature, state.seeds, state.top_k
    torch.export.save(torch.export.export(Head(), inputs, strict=strict), tmp_path / "head.pt2")
    program = torch.export.load(tmp_path / "head.pt2")
    assert not [node for node in program.graph.nodes if "portable_sampling" in str(node.target)]
    ops = ps.select("cpu", backend="eager")
    inputs = -inputs[0], *inputs[1:]
    torch.testing.assert_close(program.module()(*inputs), Head()(*inputs))
