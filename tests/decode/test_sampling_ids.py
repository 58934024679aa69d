"""The sampling mask as ids, and finished requests as padded tensors."""

import copy
import json
import pickle
import sys

import pytest
import torch

import portable_sampling as ps
from portable_sampling.decode.kept_ids import from_masks, to_words
from portable_sampling.ops.rows import pack_bits, unpack_bits
from portable_sampling_conformance.probes.syncs import watching_syncs

P, OPS, VOCAB = ps.SamplingParams, ps.select("cpu", backend="eager"), 700
LOGITS = 3 * torch.randn((6, 4, VOCAB), generator=torch.Generator().manual_seed(0))
WISHES = [P(top_k=3), P(top_p=0.99, temperature=2), P(), P(temperature=0)]


def ids_in(mask):
    return unpack_bits(mask, 32 * len(mask)).nonzero().flatten().tolist()


def sampler_with(form, **options):
    return ps.Sampler(OPS, VOCAB, 5, 16, seed=0, sampling_mask=form, **options)


def run(sampler, slots, steps):
    """Return the deltas."""
    with ps.OutputQueue(sampler, capacity=9) as outputs:
        for step in steps:
            outputs.put(sampler.step(LOGITS[step, : len(slots)], slots))
    return list(outputs)


@pytest.mark.parametrize("vocab_size", [1, 33, 1000, 151_936])
def test_a_set_of_any_size_survives_and_is_small(vocab_size):
    shares = torch.tensor([0, 1e-4, 1, 0.003, 0.02, 0.03, 0])[:, None]
    keep = torch.rand((7, vocab_size), generator=torch.Generator().manual_seed(0)) < shares
    keep[-1, [0, min(31, vocab_size - 1), -1]] = True
    masks = pack_bits(keep)
    for ids, flags, mask in zip(from_masks(masks), keep, masks, strict=True):
        wanted = flags.nonzero().flatten().tolist()
        assert ids.tolist() == wanted and len(ids) == len(wanted) and to_words(ids, len(mask)) == mask.tolist()
        assert sys.getsizeof(ids) + sys.getsizeof(ids._data) <= 100 + min(8 * len(wanted), mask.nbytes)
        if len(wanted) < 5000:
            assert ps.KeptIds(wanted[::-1]) == ids == pickle.loads(pickle.dumps(ids))
    assert from_masks(masks[:0]) == []


def test_kept_ids_act_like_a_list():
    ids = ps.KeptIds([700, 31, 5, 31])
    assert ids == [5, 31, 700] == list(ids) == torch.tensor(ids).tolist() and ids != [5, 31] and ids == copy.copy(ids)
    assert (ids[-1], ids[:2], ids.index(31), 6 in ids, [*reversed(ids)]) == (700, [5, 31], 1, False, [700, 31, 5])
    assert {ids} == {(5, 31, 700)} and repr(ids) == "KeptIds([5, 31, 700])"


def test_requests_and_deltas_get_the_ids_of_the_masks():
    samplers = sampler_with(True), sampler_with("ids")
    for sampler in samplers:
        deltas = run(sampler, [sampler.add([1], params) for params in WISHES], range(3))
    for slot, size in enumerate((3, None, VOCAB, 1)):
        by_bits, by_ids = (sampler.request(slot) for sampler in samplers)
        assert by_ids.sampling_ids == [ids_in(mask) for mask in by_bits.sampling_mask]
        assert len(by_ids.sampling_ids) == 3 and size in (None, len(by_ids.sampling_ids[0]))
        assert by_ids.sampling_mask == by_bits.sampling_ids == []
        own = [pickle.loads(pickle.dumps(delta)) for delta in deltas if delta.request is by_ids]
        assert [ids for delta in own for ids in delta.sampling_ids] == by_ids.sampling_ids


def test_the_step_and_the_put_do_not_wait_for_the_device():
    sampler = sampler_with("ids")
    slots = torch.tensor([sampler.add([1], params) for params in WISHES])
    with ps.OutputQueue(sampler) as outputs, watching_syncs(OPS.device) as found:
        outputs.put(sampler.step(LOGITS[0], slots))
    assert not found and len(sampler.request(0).sampling_ids[0]) == 3


def test_each_accepted_draft_gets_the_ids_of_its_own_row():
    sampler, logits = sampler_with("ids", max_drafts=3), LOGITS[0]
    slot, best = sampler.add([1], P(top_k=1)), logits.argmax(1).tolist()
    with ps.OutputQueue(sampler) as outputs:
        drafts = torch.tensor([[best[0], best[1], best[2] ^ 1]])
        outputs.put(sampler.step(logits, [slot] * 4, drafts=drafts, row_starts=torch.tensor([0, 4])))
    assert sampler.request(slot).sampling_ids == [[token] for token in best[:3]]


def test_a_fork_shares_them_and_an_appended_token_has_none():
    sampler = sampler_with("ids")
    with ps.OutputQueue(sampler) as outputs:
        outputs.put(sampler.step(LOGITS[0, :1], [slot := sampler.add([1], P(top_k=2))]))
        sampler.append(slot, [9])
        child = sampler.fork(slot)
        outputs.put(sampler.step(LOGITS[1, :2], [slot, child]))
    top = LOGITS[:2].topk(2).indices.sort().values.tolist()
    assert sampler.request(slot).sampling_ids == [top[0][0], None, top[1][0]]
    assert sampler.request(child).sampling_ids == [top[0][0], None, top[1][1]]


def test_ids_that_never_arrived_are_an_error():
    sampler = sampler_with("ids")
    sampler.step(LOGITS[0, :1], [sampler.add([1])])
    with pytest.raises(RuntimeError, match="sampling_ids did not reach the host"):
        _ = sampler.request(0).sampling_ids


@pytest.mark.parametrize(("source", "target"), [("ids", "ids"), ("ids", True), (True, "ids")])
def test_they_move_between_samplers_of_either_form(source, target):
    samplers = {form: sampler_with(form) for form in (True, "ids")}
    for sampler in samplers.values():
        run(sampler, [sampler.add([1], params) for params in WISHES], range(2))
        sampler.append(0, [9])
    other = sampler_with(target)
    for slot in range(4):
        data = json.loads(json.dumps(samplers[source].export_request(slot)))
        moved, stayed = other.request(other.import_request(data)), samplers[target].request(slot)
        assert moved.sampling_ids == stayed.sampling_ids
        torch.testing.assert_close(moved.sampling_mask, stayed.sampling_mask)
        assert source is True or len(json.dumps(data["sampling_ids"])) < 700


@pytest.mark.parametrize("entry", [[VOCAB], [-1], "12", {"mask": [1]}, {"mask": [-1] * 22}, {}, [0.5]])
def test_damaged_ids_are_refused(entry):
    sampler = sampler_with("ids")
    run(sampler, [sampler.add([1])], [0])
    with pytest.raises(ValueError, match="bad 'sampling_ids'"):
        sampler_with("ids").import_request(sampler.export_request(0) | {"sampling_ids": [entry]})


def test_an_unknown_form_is_refused():
    with pytest.raises(ValueError, match="sampling_mask must be True, False or 'ids', not 'sparse'"):
        sampler_with("sparse")


@pytest.mark.parametrize("form", [True, "ids"])
def test_padded_requests_replay_to_the_samplers_own_values(form):
    sampler = sampler_with(form, max_logprobs=0, entropy=True, routing=True, logprobs_mode="processed")
    first = sampler.add([7, 8, 9], P(temperature=0.7, top_k=5, max_tokens=3, logprobs=0))
    second = sampler.add([6], P(temperature=0, max_tokens=2, logprobs=0))
    empty = sampler.add([5, 4], P(max_tokens=0, logprobs=0))
    with ps.OutputQueue(sampler) as outputs:
        for step in (0, 2):
            routing = torch.tensor([[step + 1], [7], [8]])
            outputs.put(sampler.step(LOGITS[step, :3], [first, second, empty], routing=routing))
            if step == 0:
                sampler.append(first, [11])
    requests = [sampler.request(slot) for slot in (first, second, empty)]
    batch, (a, _, b), (c, d) = ps.pad_requests(requests, 2).to("cpu"), requests[0].tokens, requests[1].tokens
    assert batch.input_ids.tolist() == [[7, 8, 9, a, 11, b], [2, 2, 6, c, d, 2], [2, 5, 4, 2, 2, 2]]
    assert batch.attention_mask.tolist() == [[1] * 6, [0, 0, 1, 1, 1, 0], [0, 1, 1, 0, 0, 0]]
    assert batch.position_ids[1, 2:5].tolist() == [0, 1, 2]
    assert batch.input_ids[0, batch.predicting].tolist() == [9, a, 11]
    assert batch.tokens.tolist() == [[a, -100, b], [c, d, -100], [-100] * 3]
    assert batch.routing[..., 0].tolist() == [[1, -1, 3], [7, 7, 0], [0] * 3]
    assert (batch.mask is None, batch.kept_ids is None) == (form == "ids", form is True)
    logits = torch.stack([LOGITS[:3, 0], LOGITS[[0, 2, 2], 1], LOGITS[:3, 2]])
    options = {"temperature": batch.temperature, "mask": batch.mask, "kept_ids": batch.kept_ids}
    torch.testing.assert_close(ps.replay_logprobs(logits, batch.tokens, **options), (batch.logprobs, batch.entropy))


def test_requests_that_cannot_be_padded():
    sampler = ps.Sampler(OPS, VOCAB, 4, 8, max_logprobs=0)
    prompts_and_params = ([1], P(max_tokens=1, logprobs=0)), ([1], P(max_tokens=1)), ([1], P()), ([], P(max_tokens=1))
    run(sampler, [sampler.add(*each) for each in prompts_and_params], [0])
    scored, unscored, running, promptless = map(sampler.request, range(4))
    assert ps.pad_requests([unscored]).logprobs is None
    for requests, message in (
        ([], "requests is empty"),
        ([0], "must hold what Sampler.request returns, not int"),
        ([scored, unscored], r"requests\[1\] has no logprobs"),
        ([running], r"requests\[0\] has not finished"),
        ([promptless], "has no prompt"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ps.pad_requests(requests)
