"""Trees and reduced draft vocabularies in a `Sampler`. `test_against_plain_loop` has them among other traffic."""

import functools
import inspect

import pytest
import torch
from decode_interpreter import in_interpreter
from own_stages import TABLE, VOCAB, Mirostat, decode, sampler_with
from sharded_threads import even_slices, on_shards

import portable_sampling as ps
from portable_sampling.ops import OPS

P, EAGER = ps.SamplingParams, ps.select("cpu", backend="eager")
REQUESTS = (
    P(seed=1, temperature=0.4, frequency_penalty=3.0, bad_words=[[7, 7]], thinking_budget=3),
    P(seed=2, temperature=0.3, dry_multiplier=4.0, dry_allowed_length=1, no_repeat_ngram_size=3),
    P(seed=3, temperature=0.3, repetition_penalty=5.0, penalty_last_n=2),
)
STAGES, STEPS = ("dry", "no_repeat_ngram", "penalty_window"), 18


def seated(ops, stages=STAGES, requests=REQUESTS):
    sampler = sampler_with(ops, *stages, max_drafts=5, think_start=[1], think_end=[2, 3])
    return sampler, [sampler.add([1], params) for params in requests]


def decode_with_trees(sampler, slots, wanted, cut=lambda logits: logits):
    """Each right draft comes after a wrong sibling: the token that follows it, which a chain would count."""
    made, steps, rows = [[] for _ in slots], 0, torch.tensor(slots).repeat_interleave(6)
    tree = {"parents": torch.tensor([[-1, -1, 0, 1, 1]] * len(slots)), "row_starts": 6 * torch.arange(len(slots) + 1)}
    while min(map(len, made)) < len(wanted[0]) - 2:
        ahead = torch.tensor([(*whole[len(own) :], 0, 0, 0)[:3] for own, whole in zip(made, wanted, strict=True)])
        tree["drafts"] = ahead[:, [1, 0, 1, 2, 1]]
        out = sampler.step(cut(TABLE[sampler.next_inputs(rows, **tree)[0]]), rows, **tree)
        made = [own + run[:count] for own, run, count in zip(made, out.tokens.tolist(), out.num_tokens, strict=True)]
        steps += 1
    assert steps < len(wanted[0]) / 2
    return [own[: len(wanted[0]) - 2] for own in made]


@functools.cache
def plain():
    return decode(*seated(EAGER), STEPS)


def assert_plain(made):
    assert made == [tokens[:-2] for tokens in plain()]


@pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])
def test_every_stage_sees_ancestors_only(backend):
    assert_plain(decode_with_trees(*seated(ps.select("cpu", backend=backend)), plain()))


def test_so_does_a_users_stage_with_state():
    own = [Mirostat()], [P(seed=5, extra={"mirostat_tau": 2.0, "mirostat_eta": 0.9})]
    wanted = decode(*seated(EAGER, *own), STEPS)
    assert decode_with_trees(*seated(EAGER, *own), wanted) == [wanted[0][:-2]]


def test_across_ranks():
    wanted, slices = plain(), even_slices(VOCAB, 3)
    assert_plain(on_shards(EAGER, VOCAB, slices, lambda shard, cut: decode_with_trees(*seated(shard), wanted, cut)))


@pytest.mark.long
def test_the_triton_backends_in_the_interpreter():
    assert in_interpreter(__file__, "cuda", "ascend", "xpu").split() == ["cuda", "ascend", "xpu"]


class WithoutTrees(ps.Backend):
    """Its functions lack some of their ops' optional arguments."""

    name = "without-trees"
    LACKING = ("parents", "draft_columns", "think_close", "stops_while_thinking")

    def __init__(self):
        self.calls = []

    def implementations(self, device):
        return {name: self.narrowed(name) for name, op in OPS.items() if not op.optional}

    def narrowed(self, name):
        def function(**given):
            assert not given.keys() & self.LACKING
            self.calls.append(name)
            return getattr(EAGER, name)(**given)

        parameters = OPS[name].signature.parameters.values()
        function.__signature__ = inspect.Signature([each for each in parameters if each.name not in self.LACKING])
        return function


def test_a_backend_without_trees_keeps_its_calls_and_gets_trees_by_fallback():
    sampler, slots = seated(ps.select("cpu", backend=(backend := WithoutTrees()), verify=False))
    backend.calls.clear()
    sampler.step(TABLE[:1], [-1])
    assert {"begin_step", "sample"} <= set(backend.calls)
    assert_plain(decode_with_trees(sampler, slots, plain()))


DRAFTS = {"drafts": torch.tensor([[1, 2]]), "row_starts": torch.tensor([0, 3])}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"parents": torch.tensor([[-1]])}, "parents also needs drafts"),
        (DRAFTS | {"parents": torch.tensor([[-1]])}, "parents has S = 1"),
        (DRAFTS | {"parents": [[-1, 0]]}, "parents must be a tensor"),
        (DRAFTS | {"parents": torch.tensor([[-1, 0]]), "draft_logits": torch.zeros(4, 2, 4)}, "no draft_logits"),
        (DRAFTS | {"draft_columns": torch.zeros(VOCAB, dtype=torch.int32)}, "also needs draft_logits"),
        (DRAFTS | {"draft_columns": torch.zeros(4, dtype=torch.int32), "draft_logits": torch.zeros(4, 2, 4)}, "V = 4"),
    ],
)
def test_a_refused_step_changes_nothing(given, message):
    sampler, _ = seated(EAGER)
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.step(TABLE[:3], torch.zeros(3, dtype=torch.int64), **given)
    assert sampler.export_request(0)["tokens"] == []


if __name__ == "__main__":
    import sys

    for backend in sys.argv[1:]:
        kernels = ps.select("cpu", backend=backend, verify=False)
        assert decode_with_trees(*seated(kernels), [tokens[:8] for tokens in plain()]) == [t[:6] for t in plain()]
        print(kernels.providers["accept_tree"])


def test_draft_logits_that_are_far_narrower_than_the_vocabulary_need_their_columns():
    sampler = ps.Sampler(EAGER, 2000, 1, 8, max_drafts=2)
    logits, slots = torch.zeros(3, 2000), [sampler.add([1])] * 3
    with pytest.raises(ValueError, match=r"draft_logits lacks 1500 of the 2000 tokens.*draft_columns"):
        sampler.step(logits, slots, **DRAFTS, draft_logits=torch.zeros(1, 2, 500))
    columns = ps.DraftVocabulary(2000, token_ids=range(500)).columns
    assert sampler.step(logits, slots, **DRAFTS, draft_logits=torch.zeros(1, 2, 500), draft_columns=columns).num_tokens
    assert sampler.step(logits, slots, **DRAFTS, draft_logits=torch.zeros(1, 2, 1872)).num_tokens
