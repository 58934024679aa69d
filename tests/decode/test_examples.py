"""The examples, on the real model."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from decode_interpreter import in_interpreter

import portable_sampling as ps

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example's `main` in this process, and returns what it prints."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        __import__(name).main()
        return capsys.readouterr().out

    return run


def replay(path, backend):
    """The tokens that a backend draws from recorded logits."""
    record = torch.load(path)
    ops = ps.select("cpu", backend=backend, strict=backend != "cuda", verify=False)
    assert {ops.providers[name] for name in ("begin_step", "sample", "end_step", "bincount")} == {backend}
    sampler = ps.Sampler(ops, record["logits"].shape[2], 4, 128)
    slots = [sampler.import_request(data) for data in record["requests"]]
    steps = torch.cat([sampler.step(logits, slots).tokens for logits in record["logits"]], dim=1)
    return [[token for token in tokens if token >= 0] for tokens in steps.tolist()]


@pytest.mark.slow
def test_generate_streams_text_and_every_backend_replays_its_tokens(run_example, monkeypatch, tmp_path):
    logits, requests, exported, step = [], [], [], ps.Sampler.step

    def recording(sampler, hidden, slots, head):
        if not requests:
            requests.extend(map(sampler.request, range(4)))
            exported.extend(map(sampler.export_request, range(4)))
        logits.append(head(hidden).cpu())
        return step(sampler, hidden, slots, head=head)

    with monkeypatch.context() as patch:
        patch.setattr(ps.Sampler, "step", recording)
        printed = run_example("generate", "--max-tokens", "14")
    assert torch.accelerator.is_available() or "Sampling with cpu on cpu" in printed
    assert "greedy | A lighthouse is a structure that stands tall" in printed
    texts = dict(re.findall(r"\n(.*) \(14 tokens, LENGTH\):\n(.*)", printed))
    assert len(set(texts.values())) == 4 and "lighthouse" not in texts["min-p, bad words"]

    torch.save({"logits": torch.stack(logits), "requests": exported}, path := tmp_path / "logits.pt")
    tokens = [request.tokens for request in requests]
    assert replay(path, "reference") == tokens
    assert replay(path, "eager") == tokens
    assert replay(path, "cpu") == tokens
    assert json.loads(in_interpreter(__file__, path, "cuda")) == tokens


@pytest.mark.parametrize(
    "arguments", [["--same-logits"], pytest.param(["--max-tokens", "40"], marks=pytest.mark.slow)], ids=" ".join
)
@pytest.mark.slow
def test_editing_gives_one_text_with_and_without_drafts_and_overlap(run_example, arguments):
    printed = run_example("edit_code", *arguments)
    assert " in orders:" in printed
    rates = [float(rate) for rate in re.findall(r"([\d.]+) tokens per step, same text", printed)]
    assert rates[:2] == [1, 1] and rates[2] == rates[3] > 1.2


@pytest.mark.slow
def test_a_grpo_iteration_starts_on_policy_and_improves_its_objective(run_example):
    printed = run_example("grpo", "--group-size", "2", "--max-tokens", "6")
    assert float(re.search(r"differ from 1 by at most ([\d.]+)", printed)[1]) < 1e-3
    before, after = map(float, re.search(r"went from (\S+) to (\S+)", printed).groups())
    assert after > before + 0.001


@pytest.mark.slow
def test_beam_search_gives_transformers_text(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from beam_search import BEAMS, MAX_LEN, MESSAGE, beam_search
    from smol_model import NAME, SmolModel

    ours = SmolModel("cpu", 2 * BEAMS, MAX_LEN)
    theirs, prompt = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), ours.chat(MESSAGE)
    for most in (6, 36):
        options = {"max_new_tokens": most, "num_beams": BEAMS, "early_stopping": True}
        wanted = theirs.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        assert beam_search(ours, ps.select("cpu"), prompt, most) == wanted
    greedy = theirs.generate(torch.tensor([prompt]), max_new_tokens=most)[0, len(prompt) :].tolist()
    assert wanted != greedy and wanted[-1] == ours.tokenizer.eos_token_id


@pytest.mark.slow
def test_a_tree_gives_the_plain_runs_tokens_in_fewer_steps_than_a_chain(monkeypatch):
    """A batch's rounding differs from a single row's, so the plain run gets the very logits that the tree's had."""
    monkeypatch.syspath_prepend(EXAMPLES)
    from draft_tree import MAX_LEN, MESSAGE, PARAMS, SHAPES, TreeModel, generate

    model, ops, rows, step = TreeModel("cpu", 1, MAX_LEN), ps.select("cpu"), [], ps.Sampler.step

    def recording(sampler, logits, *args, **kwargs):
        out = step(sampler, logits, *args, **kwargs)
        rows.extend(logits[out.accepted_rows[out.accepted_rows >= 0]])
        return out

    chain, chain_steps = generate(model, ops, SHAPES["chain"])
    with monkeypatch.context() as patch:
        patch.setattr(ps.Sampler, "step", recording)
        tree, tree_steps = generate(model, ops, SHAPES["tree"])
    plain = ps.Sampler(ps.select("cpu", backend="reference"), model.vocab_size, 1, MAX_LEN)
    slot = plain.add(model.chat(MESSAGE), PARAMS)
    assert [int(plain.step(row[None], [slot]).tokens) for row in rows] == tree == chain
    assert tree_steps < chain_steps < len(tree), (tree_steps, chain_steps)


if __name__ == "__main__":
    print(json.dumps(replay(*sys.argv[1:])))
