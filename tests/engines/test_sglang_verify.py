"""SGLang's own trees and verify inputs, through its `eagle_sample`. The models are tables by the last token."""

import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import portable_sampling as ps

pytestmark = pytest.mark.engine("sglang")

if importlib.util.find_spec("sglang"):  # Without it, the marker fails each test that is selected.
    from sglang_on_cpu import VOCAB, configured, finish_reasons, seat  # isort: skip

    from sglang.srt import runtime_context
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.layers.sampler import create_sampler
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.sampling import sampling_params_pool
    from sglang.srt.speculative import eagle_utils
    from sglang.srt.speculative.eagle_info import EagleVerifyInput
    from sglang.srt.speculative.ngram_info import NgramVerifyInput
    from sglang_drafts import DRAFTER, GENERATOR, STEPS, TARGET, drafted, speculating

    from portable_sampling.engines.sglang import verify as sglang_verify
    from portable_sampling.engines.sglang.trees import parents_of


#: Children of a node, and rows of a request.
CHAIN, TREE = (1, 4), (3, 9)


def verified(tree, lengths, info):
    """Each request's tokens, and the rows that gave them."""
    batch = SimpleNamespace(
        device="cpu", forward_mode=ForwardMode.TARGET_VERIFY, seq_lens=lengths, return_logprob=False
    )
    output = LogitsProcessorOutput(next_token_logits=TARGET[tree.draft_token])
    results = eagle_utils.eagle_sample(tree, batch, output, output.next_token_logits, info, watermark=False)
    assert [result.dtype for result in results] == [torch.int32] * 3
    predict, counts, rows = results
    assert rows.shape == (len(lengths), tree.max_tree_depth) and (rows >= 0).sum(1).equal(counts.long())
    return [predict[own[own >= 0].long()].tolist() for own in rows], rows.tolist()


def decode(backend, settings, shape, steps=5, **arguments):
    made, accepted = [[7, row] for row in range(len(settings))], []
    with speculating(backend, **arguments):
        info = seat(made, settings)
        for _ in range(steps):
            last, lengths = torch.tensor([[own[-1], len(own) - 1] for own in made]).T.contiguous()
            runs, rows = verified(drafted(last, lengths, *shape), lengths, info(is_prefill=False))
            made, accepted = [own + run for own, run in zip(made, runs, strict=True)], [*accepted, rows]
    assert sum(map(len, made)) > len(made) * (2 + steps)
    return [own[2:] for own in made], accepted


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
def test_greedy_verification_is_sglangs_own(shape):
    with mock.patch.object(sglang_verify, "state_of", wraps=sglang_verify.state_of) as ours:
        theirs = decode("pytorch", [{"temperature": 0}] * 3, shape)
        assert not ours.called
        assert decode("portable", [{"temperature": 0}] * 3, shape) == theirs and ours.call_count == 5


@pytest.mark.parametrize(("shape", "rejection"), [(CHAIN, False), (CHAIN, True), (TREE, False)], ids=str)
def test_a_seeded_request_gets_plain_decodings_tokens(shape, rejection):
    wishes = [{"temperature": 0.8}, {"temperature": 1.3, "top_k": 5}, {"top_p": 0.8}, {"temperature": 0}]
    seeded = [own | {"sampling_seed": 40 + row} for row, own in enumerate(wishes)]
    made, _ = decode("portable", seeded, shape, speculative_use_rejection_sampling=rejection)
    sampler = ps.Sampler(ps.select("cpu", backend="reference"), VOCAB, 4, 64)
    for row, (own, tokens) in enumerate(zip(wishes, made, strict=True)):
        slots = [sampler.add([7, row], ps.SamplingParams(seed=40 + row, **own))]
        assert [int(sampler.step(TARGET[sampler.next_inputs(slots)[0]], slots).tokens) for _ in tokens] == tokens


def repeated(tree, count):
    width, links = tree.draft_token_num, (tree.retrieve_next_token, tree.retrieve_next_sibling)
    flat = (
        tree.draft_token.repeat(count),
        None,
        tree.positions.repeat(count),
        torch.arange(count * width).view(count, -1),
    )
    return EagleVerifyInput(
        *flat, *(each.repeat(count, 1) for each in links), None, STEPS, tree.topk, width, None, 0, None
    )


@pytest.mark.parametrize("with_probabilities", [False, True], ids=["tree", "rejection sampling"])
def test_unseeded_requests_follow_the_target(with_probabilities):
    """The first token, and the second after the likeliest first."""
    count, temperature, one = 1500, 2.0, torch.ones(1, dtype=torch.int64)
    best = (TARGET / temperature).topk(4)
    target = torch.zeros_like(TARGET).scatter(1, best.indices, best.values.softmax(1))
    torch.manual_seed(0)
    with speculating("portable", speculative_use_rejection_sampling=with_probabilities):
        info = seat([[7, 1]] * count, [{"temperature": temperature, "top_k": 4}] * count)(is_prefill=False)
        tree, runs = repeated(drafted(one, one, *CHAIN if with_probabilities else TREE), count), []
        for _ in range(4):
            if with_probabilities:
                nodes, tree.draft_probs = tree.draft_token.view(count, -1), torch.empty(count, STEPS, VOCAB)
                for step in range(STEPS):
                    tree.draft_probs[:, step] = (DRAFTER[nodes[:, step]] / temperature).softmax(1)
                    nodes[:, step + 1] = tree.draft_probs[:, step].multinomial(1)[:, 0]
            runs += verified(tree, one.repeat(count), info)[0]
    likeliest = int(target[1].argmax())
    seconds = [run[1] for run in runs if run[0] == likeliest and len(run) > 1]
    assert len(seconds) > 500
    for last, tokens in ((1, [run[0] for run in runs]), (likeliest, seconds)):
        shares = torch.tensor(tokens).bincount(minlength=VOCAB) / len(tokens)
        assert (shares - target[last]).abs().max() < 2 / len(tokens) ** 0.5 and not shares[target[last] == 0].any()


@pytest.mark.parametrize("rejection", [False, True])
def test_verification_measures_top_p_against_the_whole_row_and_aborts_a_request_with_no_token_left(rejection):
    count, one = 300, torch.ones(1, dtype=torch.int64)
    row = torch.tensor([0.6, 0.25, 0.07, 0.04, 0.04] + [0] * (VOCAB - 5)).log()
    output = LogitsProcessorOutput(next_token_logits=row.repeat(count * CHAIN[1], 1))
    output.next_token_logits[CHAIN[1]] = -torch.inf
    torch.manual_seed(0)
    with speculating("portable", speculative_use_rejection_sampling=rejection):
        info = seat([[7, 1]] * count, [{"top_p": 0.9, "top_k": 3}] * count)(is_prefill=False)
        tree = repeated(drafted(one, one, *CHAIN), count)
        tree.draft_probs = torch.full((count, STEPS, VOCAB), 1 / VOCAB)
        batch = SimpleNamespace(device="cpu", forward_mode=ForwardMode.TARGET_VERIFY, seq_lens=one.repeat(count))
        tokens, counts, _ = eagle_utils.eagle_sample(
            tree, batch, output, output.next_token_logits, info, watermark=False
        )
    assert set(tokens[:: CHAIN[1]].tolist()) == {0, 1, 2} and tokens.min() == 0 and counts[1] == 1
    reasons = finish_reasons(output, tokens, counts)
    assert "No token is left" in reasons.pop(1)["message"] and not any(reasons)


@pytest.mark.parametrize(("block", "wanted"), [(False, 10 / 9), (True, 11 / 9)])
def test_block_verification_runs_through_us_and_accepts_more(block, wanted):
    """The example of Sun et al.: the target is (1/3, 2/3), the drafter (2/3, 1/3), and there are two drafts."""
    count, target = 4000, torch.tensor([1 / 3, 2 / 3] + [0] * (VOCAB - 2))
    torch.manual_seed(0)
    links = torch.tensor([[[0, 1, 2]], [[1, 2, -1]], [[-1, -1, -1]]]).repeat(1, count, 1)
    tokens, positions = (torch.rand(3 * count) < 1 / 3).long(), torch.arange(3).repeat(count)
    chain = EagleVerifyInput(tokens, None, positions, *links, None, 2, 1, 3, None, 0, None)
    chain.draft_probs = target[[1, 0, *range(2, VOCAB)]].expand(count, 2, -1)
    output = LogitsProcessorOutput(next_token_logits=target.log().repeat(3 * count, 1))
    batch = SimpleNamespace(device="cpu", forward_mode=ForwardMode.TARGET_VERIFY, seq_lens=positions[:count])
    with speculating("portable", speculative_use_rejection_sampling=True, speculative_use_block_verification=block):
        info = seat([[7, 1]] * count, [{}] * count)(is_prefill=False)
        made, counts, _ = eagle_utils.eagle_sample(
            chain, batch, output, output.next_token_logits, info, watermark=False
        )
    assert counts.float().mean() - 1 == pytest.approx(wanted, abs=0.04)
    assert made[::3].float().mean() == pytest.approx(2 / 3, abs=0.03)


def test_block_verification_is_allowed_on_any_device_where_we_verify(monkeypatch):
    from sglang.srt.arg_groups import resolution_hooks, speculative_hook
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.server_args import ServerArgs

    def resolved(backend, algorithm):
        asked = {"speculative_algorithm": algorithm, "speculative_use_block_verification": True}
        arguments = ServerArgs(model_path="dummy", device="npu", sampling_backend=backend, **asked)
        resolution_hooks.run_hook(speculative_hook.handle_speculative_decoding, arguments)
        return resolving_view(arguments)

    monkeypatch.setattr(speculative_hook, "_handle_eagle_family", lambda arguments: None)  # It reads the model.
    ours = resolved("portable", "nextn")
    assert ours.speculative_use_block_verification and ours.speculative_use_rejection_sampling
    for backend, algorithm in (("pytorch", "EAGLE"), ("portable", "DFLASH")):
        with pytest.raises(ValueError, match="only supports CUDA or ROCm"):
            resolved(backend, algorithm)


def test_a_lossy_rule_stays_with_sglang():
    with (
        speculating("portable", speculative_accept_threshold_acc=0.5),
        mock.patch.object(sglang_verify, "state_of", None),
    ):
        one = torch.ones(1, dtype=torch.int64)
        (run,), _ = verified(drafted(one, one, *TREE), one, seat([[7, 1]], [{"temperature": 0}])(is_prefill=False))
    assert run[0] == TARGET[1].argmax()


def test_an_ngram_tree_whose_spare_nodes_repeat_a_token():
    """Its depth has no limit but its size. The best path is the root's second child, and that one's child."""
    second = int(TARGET[1].argmax())
    third = int(TARGET[second].argmax())
    tokens, positions = torch.tensor([[1, 0, second, third, 0, 0], [1, 2, 2, 3, 2, 2]])
    links = torch.tensor([[[0, 1, 2, 3, 4, 5]], [[1, -1, 3, -1, -1, -1]], [[-1, 2, 4, -1, 5, -1]]])
    tree, results = NgramVerifyInput(tokens, torch.empty(0), positions, *links, 6), []
    for backend in ("pytorch", "portable"):
        with speculating(backend, "NGRAM"):
            assert (eagle_utils._tree_accept is sglang_verify.tree_accept) == (backend == "portable")
            results.append(verified(tree, positions[:1], seat([[7, 1]], [{"temperature": 0}])(is_prefill=False)))
    assert results == [([[second, third, int(TARGET[third].argmax())]], [[0, 2, 3, -1, -1, -1]])] * 2


def test_every_rank_commits_what_the_first_one_accepted():
    sent, results, one = [], [], torch.ones(1, dtype=torch.int64)
    broadcasts = (lambda packed, src: sent.append(packed.clone())), (lambda packed, src: packed.copy_(sent[src]))
    for last, broadcast in enumerate(broadcasts):
        with speculating("portable"):
            vars(runtime_context.get_parallel().tp_group).update(world_size=2, broadcast=broadcast)
            info = seat([[7, last]], [{"temperature": 0}])(is_prefill=False)
            results.append(verified(drafted(last * one, one, *TREE), one, info))
    assert results[0] == results[1] and results[1][0][0][0] == TARGET[0].argmax() != TARGET[1].argmax()


def test_another_sglangs_verification_is_refused_by_name_and_left_whole(monkeypatch):
    monkeypatch.setattr(sampling_params_pool, "_any_row_with_seed", lambda has_seed: False)
    monkeypatch.setattr(eagle_utils, "_tree_accept", sglang_verify.stock_tree_accept)
    refusal = pytest.raises(RuntimeError, match="_any_row_with_seed lacks the argument top_ks")
    with configured("portable", speculative_algorithm="EAGLE"), refusal:
        create_sampler()
    assert eagle_utils._tree_accept is sglang_verify.stock_tree_accept


def test_links_of_any_tree_become_its_parents():
    for parents in (torch.rand(30, 64, generator=GENERATOR) ** 4 * torch.arange(1, 65)).long():
        first_child, next_sibling = torch.full((2, 1, 66), -1)  # The last node is not linked.
        for node in range(64, 0, -1):
            next_sibling[0, node], first_child[0, parents[node - 1]] = first_child[0, parents[node - 1]].item(), node
        assert parents_of(first_child, next_sibling)[0].tolist() == [*(parents - 1).tolist(), -2]
