"""Bad input is an error on every rank, before any rank enters a collective that depends on it."""

import pytest
import torch
from eager_inputs import AsOnAccelerator
from sharded_threads import Group, on_ranks

import portable_sampling as ps

OPS = ps.select("cpu", backend="eager")
LOGITS, ROW = torch.arange(100.0)[None], torch.zeros(1, dtype=torch.int64)


def state(**tables):
    return ps.SlotState(temperature=torch.zeros(1), seeds=ROW, **tables)


def halves(group):
    return ps.VocabShard(OPS, 200, 100 * group.rank, 100, group=group)


def refusal(call, *arguments, **keywords):
    with pytest.raises((ValueError, TypeError)) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((200, 101, 99), "no rank holds tokens 100 to 100"),
        ((200, 100, 90), "no rank holds tokens 190 to 199"),
        ((200, 90, 110), "more than one rank holds tokens 90 to 99"),
        ((200, 0, 100), "more than one rank holds tokens 0 to 99"),
        ((201, 100, 101), "rank 0: vocab_size=200; rank 1: vocab_size=201"),
        ((200, -1, 100), "start must be"),
        ((200, 100, 1.5), "width must be"),
    ],
)
def test_slices(second, message):
    def work(group):
        return refusal(ps.VocabShard, OPS, *(second if group.rank else (200, 0, 100)), group=group)

    assert all(message in error for error in on_ranks(2, work))


def test_groups():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ps.VocabShard(OPS, 200, 0, 200)

    def work(group):
        device_only, larger = Group(0, group.posts, group.barrier, "cuda:nccl"), Group(0, ([None] * 2,), None)
        assert "CPU tensors" in refusal(ps.VocabShard, OPS, 9, 0, 9, group=device_only)
        assert "same ranks" in refusal(ps.VocabShard, OPS, 9, 0, 9, group=larger, host_group=group)
        assert "belongs to" in refusal(ps.VocabShard, OPS, 9, 0, 9, group=-100)
        shard = ps.VocabShard(OPS, 100, 0, 100, group=device_only, host_group=group)
        before = len(group.sent)
        assert shard.sample(LOGITS, ROW, ROW, state()).tokens.tolist() == [99]
        assert (len(group.sent) - before, len(device_only.sent)) == (1, 2)

    on_ranks(1, work)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda shard: shard.sample(LOGITS.half(), ROW, ROW, state()), "dtype=torch.float16"),
        (lambda shard: shard.sample(LOGITS, ROW, ROW, state(top_k=ROW)), "top_k=[1]"),
        (lambda shard: shard.sample(LOGITS, ROW, ROW, state(), forced=ROW), "forced=[1]"),
        (lambda shard: shard.sample(LOGITS.repeat(1, 2), ROW, ROW, state()), "logits has width = 200"),
        (lambda shard: shard.sample(LOGITS, ROW.repeat(2), ROW, state()), "N = 2"),
        (lambda shard: shard.sample(LOGITS, ROW, ROW, state(), mask_rows=ROW), "mask_rows also needs mask"),
        (lambda shard: shard.sample(None, ROW, ROW, state()), "logits must be a tensor"),
        (lambda shard: shard.topk_logprobs(LOGITS, ROW, 3), "call=topk_logprobs"),
        (lambda shard: shard.topk_logprobs(LOGITS, ROW, 201), "the vocabulary's 200 tokens"),
    ],
)
def test_one_rank_makes_another_call(call, message):
    def work(group):
        def usual(shard):
            return shard.sample(LOGITS, ROW, ROW, state()).tokens.tolist()

        shard = halves(group)
        assert message in refusal(call if group.rank else usual, shard)
        assert usual(shard) == [99]

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 2}, "rank 0: seed=1; rank 1: seed=2"),
        ({"max_logprobs": 3}, "max_logprobs=3"),
        ({"max_len": 0}, "max_len must be from 1"),
        ({"drafter": 3}, "drafter must be a SuffixDrafter"),
        ({"vocab_size": 100}, "vocab_size is 100, but the VocabShard's is 200"),
    ],
)
def test_samplers_that_differ(other, message):
    def work(group):
        options = {"vocab_size": 200, "max_requests": 1, "max_len": 8, "seed": 1} | (other if group.rank else {})
        assert message in refusal(ps.Sampler, halves(group), **options)

    on_ranks(2, work)


def test_a_refused_step_changes_nothing_on_any_rank():
    def work(group):
        sampler = ps.Sampler(halves(group), 200, 1, 8, max_drafts=1)
        slots = [sampler.add([1], ps.SamplingParams(temperature=0))]
        assert "logits has" in refusal(sampler.step, LOGITS[:, group.rank :], slots)
        drafts = {"drafts": ROW[None], "row_starts": torch.arange(2), "draft_logits": torch.zeros(1, 1, 100)}
        assert "draft model's whole rows" in refusal(sampler.step, LOGITS, slots, **drafts)
        assert sampler.state.lengths.tolist() == [1]
        assert sampler.step(LOGITS, slots).tokens.tolist() == [[99]]

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"head": lambda rows: rows[:, 1:]}, "head gave logits of shape [2, 99]"),
        ({"head": lambda rows: rows[:, len(rows) % 2 :]}, "head gave logits of shape [1, 99]"),
        ({"head": lambda rows: (rows, None)}, "head must return a tensor of logits, not tuple"),
        ({"hidden": LOGITS.repeat(2, 1)}, "rank 0: rows=3; rank 1: rows=2"),
        ({"hidden": LOGITS.repeat(5, 1)}, "hidden has 5 rows"),
        ({"k": 201}, "k must be from 0 to 200"),
        ({"slot": 1}, "slot 1 holds no request"),
    ],
)
def test_prompt_logprobs_that_one_rank_gets_wrong(other, message):
    def work(group):
        sampler = ps.Sampler(halves(group), 200, 1, 8)
        usual = {"slot": sampler.add([1, 2, 3, 4]), "hidden": LOGITS.repeat(4, 1), "chunk_rows": 2}
        assert message in refusal(sampler.prompt_logprobs, **usual | (other if group.rank else {}))
        assert sampler.prompt_logprobs(**usual)[2].tolist() == [196, 194, 192]

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"pooled": torch.ones(2, 3)}, "pooled must have an entry for each request"),
        ({"slots": ROW.float()}, "slots must be"),
        ({"logits": LOGITS}, "call=step without logits"),
    ],
)
def test_a_pooling_step_that_one_rank_gets_wrong(other, message):
    def work(group):
        sampler = ps.Sampler(halves(group), 200, 1, 8)
        usual = {"logits": None, "slots": [sampler.add([1], ps.SamplingParams(pooling=True))], "pooled": LOGITS}
        assert message in refusal(sampler.step, **usual | (other if group.rank else {}))
        assert sampler.export_request(0)["finish"] == "NONE"
        assert sampler.step(**usual).finish.tolist() == [ps.Finish.STOP]

    on_ranks(2, work)


def exported(tokens):
    sampler = ps.Sampler(OPS, 200, 1, 8)
    sampler.append(sampler.add([1], ps.SamplingParams(seed=1)), tokens)
    return sampler.export_request(0)


@pytest.mark.parametrize(
    "change",
    [
        lambda sampler, rank: sampler.add([1, 2 + rank]),
        lambda sampler, rank: sampler.add([1], ps.SamplingParams(seed=rank)),
        lambda sampler, rank: sampler.add([1], ps.SamplingParams(top_k=5 + rank)),
        lambda sampler, rank: sampler.add([1], ps.SamplingParams(logit_bias={3: 1.0 + rank})),
        lambda sampler, rank: sampler.update(sampler.add([1]), ps.SamplingParams(max_tokens=2 + rank)),
        lambda sampler, rank: sampler.append(sampler.add([1]), [rank]),
        lambda sampler, rank: sampler.finish(sampler.add([1]), keep=rank),
        lambda sampler, rank: sampler.import_request(exported([rank])),
    ],
)
def test_ranks_whose_requests_differ_raise_until_those_are_removed(change):
    def work(group):
        sampler = ps.Sampler(halves(group), 200, 2, 8)
        slot = sampler.add([1, 2], ps.SamplingParams(temperature=0))
        change(sampler, group.rank)
        assert "checksum of the requests" in refusal(sampler.step, LOGITS, [slot])
        assert "checksum of the requests" in refusal(sampler.prompt_logprobs, slot, LOGITS)
        sampler.resume(sampler.preempt(1))
        assert "checksum of the requests" in refusal(sampler.step, LOGITS, [slot])
        sampler.remove(1)
        assert sampler.step(LOGITS, [slot]).tokens.tolist() == [[99]]

    on_ranks(2, work)


def test_the_slots_are_compared_between_the_ranks_that_can_read_them():
    def work(group):
        sampler = ps.Sampler(halves(group), 200, 2, 8)
        for _ in range(2):
            sampler.add([1], ps.SamplingParams(temperature=0))
        assert "rank 0: slots=[0]; rank 1: slots=[1]" in refusal(sampler.step, LOGITS, [group.rank])
        on_device = torch.nn.Parameter(ROW, requires_grad=False)  # The host reads only plain tensors.
        assert sampler.step(LOGITS, on_device if group.rank else [0]).tokens.tolist() == [[99]]

    on_ranks(2, work)


def step_that_differs(group, name):
    """A sampler, the usual arguments of a step that accepts a draft, and this rank's own arguments."""
    sampler = ps.Sampler(halves(group), 200, 2, 8, max_drafts=2)
    for _ in range(2):
        sampler.add([1], ps.SamplingParams(temperature=0))

    def arguments(**lists):
        given = {"slots": [0, 0, 0], "drafts": [[99, 5]], "row_starts": [0, 3], "parents": [[-1, 0]]} | lists
        tensors = {
            name: torch.tensor(each, dtype=(torch.int32, torch.int64)[group.rank]) for name, each in given.items()
        }
        on_device = torch.nn.Parameter(tensors["slots"], requires_grad=False)  # The host reads only plain tensors.
        return tensors | {"logits": LOGITS.repeat(3, 1), "slots": on_device}

    others = {"slots": [1, 1, 1], "drafts": [[98, 5]], "row_starts": [0, 4], "parents": [[-1, -1]]}
    return sampler, arguments(), arguments(**{name: others[name]} if group.rank else {})


@pytest.mark.parametrize("name", ["slots", "drafts", "row_starts", "parents"])
def test_values_that_would_give_the_ranks_different_tokens_raise_on_a_cpu(name):
    def work(group):
        sampler, usual, own = step_that_differs(group, name)
        named = "positions" if name == "parents" else name  # The second draft has another depth.
        assert f"the ranks disagree: rank 1 has other {named} than rank 0" in refusal(sampler.step, **own)
        assert sampler.step(**usual).tokens.tolist() == [[99, 99, -1]]

    on_ranks(2, work)


@pytest.mark.parametrize("name", ["slots", "drafts"])
def test_on_an_accelerator_they_end_the_requests_on_every_rank(name):
    def work(group):
        sampler, _, own = step_that_differs(group, name)
        with AsOnAccelerator():
            out = sampler.step(**own)
        assert (out.tokens.tolist(), out.finish.tolist()) == ([[-1] * 3], [ps.Finish.ERROR])

    on_ranks(2, work)


def test_ranks_whose_masks_differ_all_use_the_mask_of_the_rank_that_draws_the_row():
    def work(group):
        sampler = ps.Sampler(halves(group), 200, 2, 8)
        slots, mask = [sampler.add([1]) for _ in range(2)], torch.zeros((2, 7), dtype=torch.int32)
        mask[:, 0] = 1 << (3 + group.rank)
        return sampler.step(LOGITS.repeat(2, 1), slots, mask=mask).tokens.tolist()

    assert on_ranks(2, work) == [[[3], [4]]] * 2


class Fails(ps.Stage):
    """Raises in the method that `where` names."""

    state = {"count": 0}  # noqa: RUF012
    where = None

    def apply(self, logits, rows):
        if self.where == "apply":
            raise ValueError("apply failed")

    def advance(self, tokens, logits, rows):
        if self.where == "advance":
            raise ValueError("advance failed")
        return {}


def test_a_stage_that_raises():
    def work(group):
        sampler = ps.Sampler(halves(group), 200, 1, 8, stages=[stage := Fails()])
        slots = [sampler.add([1], ps.SamplingParams(temperature=0))]
        stage.where = "apply" if group.rank else None
        assert "apply failed" in refusal(sampler.step, LOGITS, slots)
        stage.where = "advance"
        assert "advance failed" in refusal(sampler.step, LOGITS, slots)
        stage.where = None
        sampler.step(LOGITS, slots)
        assert list(sampler.request(0).tokens) == [99]
        if group.rank:  # Nothing tells the other rank of this, so it is a step ahead afterwards.
            stage.where = "advance"
            assert "advance failed" in refusal(sampler.step, LOGITS, slots)
        else:
            sampler.step(LOGITS, slots)
        assert "rank 0: completed steps=2; rank 1: completed steps=1" in refusal(sampler.step, LOGITS, slots)

    on_ranks(2, work)
