"""SGLang's own requests, parameter pool and sampling pipeline, on a CPU. `make test-sglang` runs this.

Its server cannot take part: on a CPU it resets the sampling backend.
"""

import argparse
import collections
import contextlib
import importlib.util
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import portable_sampling as ps

pytestmark = pytest.mark.engine("sglang")

if importlib.util.find_spec("sglang"):  # Without it, the marker fails each test that is selected.
    from sglang_on_cpu import LOADED_BY_THE_PLUGIN, VOCAB, configured, finish_reasons, seat  # isort: skip

    import sglang
    from sglang.srt.layers import sampler as stock
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.sampling.sampling_pipeline import SamplingPipeline
    from sglang.srt.server_args import ServerArgs

    from portable_sampling.engines.sglang import register
    from portable_sampling.registry import sample_plan

SEEDED = [
    {"sampling_seed": 1},
    {"sampling_seed": -2, "temperature": 0.7, "top_k": 20},
    {"sampling_seed": 2**63 - 1, "temperature": 1.4, "top_p": 0.8, "frequency_penalty": 0.9, "presence_penalty": 0.4},
    {"sampling_seed": 4, "top_k": 50, "min_p": 0.05, "logit_bias": {"9": 5.0}},
    {"temperature": 0},
]
UNSEEDED = [settings | {"sampling_seed": None} for settings in SEEDED]  # SGLang's own seeded draw needs CUDA.


def prompt(row):
    return list(range(3, 5 + 2 * row))


def logits_of(step, rows):
    shared = 3 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(99))  # So that tokens repeat.
    return shared + torch.randn(8, VOCAB, generator=torch.Generator().manual_seed(step))[rows]


def sampler_for(backend):
    with configured(backend):
        return stock.create_sampler()


def decode(backend, settings, steps=1, rows=None, logits=logits_of, top=None, named=None, masks=False):
    """A prefill step and then decode steps, as the scheduler sets them up. Gives tokens by row, and the last output."""
    rows = list(range(len(settings))) if rows is None else rows
    with configured(backend):
        asks = {"return_sampling_mask": True, "sampling_logprobs_mode": "support"} if masks else {}
        info_for = seat(map(prompt, rows), [settings[row] for row in rows], **asks)
        pipeline, tokens = SamplingPipeline(stock.create_sampler(), None), []
        for step in range(steps):
            lengths = torch.tensor([len(prompt(row)) + step for row in rows])
            batch = SimpleNamespace(
                sampling_info=info_for(is_prefill=not step),
                forward_mode=ForwardMode.DECODE if step else ForwardMode.EXTEND,
                seq_lens=lengths,
                positions=lengths - 1 if step else torch.cat([torch.arange(length) for length in lengths]),
                return_logprob=top is not None,
                top_logprobs_nums=top,
                token_ids_logprobs=named,
            )
            output = LogitsProcessorOutput(next_token_logits=logits(step, rows))
            tokens.append(pipeline.sample(output, batch, observer=None, graph_token_ids=None))
    return torch.stack(tokens, dim=1).tolist(), output


def test_the_plugin_only_adds_a_choice():
    assert "portable_sampling.engines.sglang" in LOADED_BY_THE_PLUGIN
    assert not {"portable_sampling.engines.sglang.sampler", stock.__name__} & LOADED_BY_THE_PLUGIN
    assert type(sampler_for("pytorch")) is stock.Sampler
    assert type(sampler_for("portable")).__name__ == "PortableSampler"
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--model-path", "m", "--sampling-backend", "portable"]).sampling_backend == "portable"
    assert parser.parse_args(["--model-path", "m"]).sampling_backend is None


def test_it_also_registers_when_the_sampler_module_is_already_loaded(monkeypatch):
    monkeypatch.setattr(stock, "_CUSTOM_SAMPLER_FACTORIES", {})
    register()
    assert type(sampler_for("portable")).__name__ == "PortableSampler"


def test_greedy_equals_sglangs_own_with_its_penalties_and_bias():
    greedy = [{}, {"repetition_penalty": 1.8, "frequency_penalty": 1.0}, {"logit_bias": {"9": 50.0}}]
    settings = [{"temperature": 0} | one for one in greedy]
    tokens, _ = decode("portable", settings, steps=8)
    assert tokens == decode("pytorch", settings, steps=8)[0]
    assert tokens[2] == [9] * 8 and len(set(tokens[1])) > len(set(tokens[0]))


def test_seeded_requests_get_our_samplers_tokens_in_any_batch():
    sampler, slots = ps.Sampler(ps.select("cpu", backend="reference"), VOCAB, len(SEEDED), 64), []
    for row, settings in enumerate(map(dict, SEEDED)):
        bias = {int(token): value for token, value in settings.pop("logit_bias", {}).items()}
        params = ps.SamplingParams(seed=settings.pop("sampling_seed", 0), logit_bias=bias, **settings)
        slots.append(sampler.add(prompt(row), params))
    expected = torch.cat([sampler.step(logits_of(step, slots), slots).tokens.clone() for step in range(12)], 1).tolist()
    assert decode("portable", SEEDED, steps=12)[0] == expected
    assert decode("portable", SEEDED, steps=12, rows=[3, 0])[0] == [expected[3], expected[0]]


def test_unseeded_requests_follow_the_distribution_and_torchs_generator():
    def three_tokens(step, rows):
        return torch.tensor([0.6, 0.3, 0.1] + [0] * (VOCAB - 3)).log().repeat(len(rows), 1)

    def run(seed):
        torch.manual_seed(seed)
        return torch.tensor(decode("portable", [{"top_k": 2}] * 100, steps=20, logits=three_tokens)[0])

    tokens = run(0)
    assert (tokens.flatten().bincount(minlength=3) / 2000).tolist() == pytest.approx([2 / 3, 1 / 3, 0], abs=0.04)
    assert tokens.equal(run(0)) and not tokens.equal(run(1)) and len(tokens.unique(dim=0)) > 90


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("settings", [UNSEEDED, [{"temperature": 0}] * 5])
def test_logprobs_are_those_of_sglang(settings, original, monkeypatch):
    monkeypatch.setattr(stock, "SGLANG_RETURN_ORIGINAL_LOGPROB", original)

    def one_banned(step, rows):
        return logits_of(step, rows).index_fill(1, torch.tensor([5]), -torch.inf)

    asked = {"logits": one_banned, "top": [0, 3, 1, 5, 2]}
    tokens, ours = decode("portable", settings, named=[None, [5, 6], [], [699], None], **asked)
    _, theirs = decode("pytorch", settings, named=[None, [5, 6], [], [699], None], **asked)
    for field in ("top_logprobs_val", "top_logprobs_idx", "token_ids_logprobs_val", "token_ids_logprobs_idx"):
        torch.testing.assert_close(getattr(ours, f"next_token_{field}"), getattr(theirs, f"next_token_{field}"))
    _, of_our_tokens = decode("pytorch", settings, named=tokens, **asked)
    torch.testing.assert_close(ours.next_token_logprobs, torch.cat(of_our_tokens.next_token_token_ids_logprobs_val))


def test_sampling_masks_are_those_of_sglang():
    settings = [{}, {"top_k": 5, "temperature": 0.7}, {"top_k": 30, "min_p": 0.1}, {"temperature": 0}]
    (tokens, ours), (_, theirs) = (decode(backend, settings, masks=True) for backend in ("portable", "pytorch"))
    ours, theirs = ours.sampling_mask_output, theirs.sampling_mask_output
    assert ours.lengths.tolist() == theirs.lengths.tolist() and ours.statuses.equal(theirs.statuses)
    for row, length in enumerate(ours.lengths.tolist()):
        ids, logprobs = ours.token_ids[row, :length].tolist(), ours.support_logprobs[row, :length]
        assert ids == theirs.token_ids[row, :length].tolist()
        torch.testing.assert_close(logprobs, theirs.support_logprobs[row, :length])
        torch.testing.assert_close(ours.selected_logprobs[row], logprobs[ids.index(tokens[row + 1][0])])


def kept_sets(backend, settings, logits=logits_of):
    """The tokens that each request could have drawn."""
    masks = decode(backend, [{}, *settings], logits=logits, masks=True)[1].sampling_mask_output
    return [set(ids[:length].tolist()) for ids, length in zip(masks.token_ids, masks.lengths, strict=True)]


def test_top_p_is_a_share_of_the_whole_row():
    def row(step, rows):
        return torch.tensor([0.6, 0.25, 0.07, 0.04, 0.04] + [0] * (VOCAB - 5)).log().repeat(len(rows), 1)

    settings = [{"top_p": 0.9, "top_k": 3}, {"top_p": 0.9, "min_p": 0.1}]
    assert kept_sets("portable", settings, row) == kept_sets("pytorch", settings, row) == [{0, 1, 2}] * 2
    for one in settings:
        tokens, _ = decode("portable", [one | {"sampling_seed": seed} for seed in range(8)], steps=20, logits=row)
        assert {token for own in tokens for token in own} == {0, 1, 2}


def test_random_settings_keep_the_tokens_that_sglang_keeps():
    choices = {
        "temperature": [0, 0.6, 1, 1, 1.7],
        "top_k": [-1, -1, 1, 4, 30, 1000],
        "top_p": [1, 0.3, 0.8, 0.95],
        "min_p": [0, 0, 0.05, 0.3],
    }
    generator = random.Random(0)

    def flatter(step, rows):
        """Even at `top_p=1`, SGLang drops a tail that is below the rounding error of its float32 running sum."""
        return logits_of(step, rows) / 4

    for size in [1, 2, 3, 7] * 15:
        settings = [{name: generator.choice(values) for name, values in choices.items()} for _ in range(size)]
        theirs = kept_sets("pytorch", settings, flatter)
        assert kept_sets("portable", settings, flatter) == theirs, settings
        tokens, _ = decode("portable", [{}, *settings], logits=flatter)
        assert all(token in kept for (token,), kept in zip(tokens[1:], theirs, strict=True)), settings


def test_a_request_that_combines_the_cuts_gets_our_samplers_tokens_with_no_copy(monkeypatch):
    cuts = {"temperature": 3.0, "top_p": 0.3, "top_k": 30, "min_p": 0.05}
    sampler = ps.Sampler(ps.select("cpu", backend="reference"), VOCAB, 1, 64)
    slots = [sampler.add(prompt(0), ps.SamplingParams(seed=1, top_p_over="all", **cuts))]
    expected = [int(sampler.step(logits_of(step, slots), slots).tokens) for step in range(12)]
    monkeypatch.setattr(sample_plan, "float32_copy", None)
    assert decode("portable", [cuts | {"sampling_seed": 1}], steps=12)[0] == [expected]


@pytest.mark.parametrize("route", ["direct", "overlap", "pipeline"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_request_with_no_token_left_is_aborted_and_harms_no_other(value, route):
    def first_is_empty(step, rows):
        return logits_of(step, rows).index_fill(0, torch.tensor([0]), value)

    tokens, output = decode("portable", SEEDED, logits=first_is_empty)
    assert tokens == [[0], *decode("portable", SEEDED)[0][1:]]
    reason, *others = finish_reasons(output, torch.tensor(tokens).flatten(), route=route)
    assert (reason["type"], reason["status_code"]) == ("abort", 400) and "No token is left" in reason["message"]
    assert others == [None] * 4


def test_a_prefill_server_sends_no_token_early_for_a_request_that_has_none_left():
    from sglang.srt.managers.scheduler_pp_mixin import SchedulerPPMixin
    from sglang.srt.managers.utils import GenerationBatchResult

    class LastStage(SchedulerPPMixin):
        pp_group, forward_stream_ctx = SimpleNamespace(is_last_rank=True), contextlib.nullcontext()
        device_module, _send_kv, _pp_pd_early_send_eligible = mock.Mock(), mock.Mock(), mock.Mock()

    def empty_and_zero(step, rows):
        logits = logits_of(step, rows)
        logits[0], logits[1, 1:] = -torch.inf, -torch.inf
        return logits

    tokens, output = decode("portable", SEEDED[:3], logits=empty_and_zero)
    result = GenerationBatchResult(logits_output=output, next_token_ids=torch.tensor(tokens).flatten())
    stage, requests = LastStage(), [mock.MagicMock(rid=row) for row in range(3)]
    stage.disagg_prefill_early_send_pending, stage.disagg_prefill_early_sent_rids = collections.deque(), set()
    stage.disagg_prefill_early_send_stats = collections.Counter()
    stage._pp_pd_early_send_last_chunks(SimpleNamespace(reqs=requests, forward_iter=0), result, None)
    stage._pp_pd_flush_early_sends()
    sent = {call.args[0].rid: call.kwargs["first_output_id"] for call in stage._send_kv.call_args_list}
    assert sent == {1: 0, 2: tokens[2][0]} and stage.disagg_prefill_early_sent_rids == {1, 2}
    assert result.next_token_ids.min() == 0


def test_another_sglang_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(stock.Sampler, "forward", lambda self, logits_output: None)
    with pytest.raises(RuntimeError, match=r"Sampler\.forward lacks the argument sampling_info"):
        sampler_for("portable")


def test_start_up_warms_and_logs_once_and_warns_of_an_untested_version(monkeypatch, caplog):
    from portable_sampling.engines.sglang import start as sglang_start

    warmed = []
    monkeypatch.setattr(ps.Ops, "warm_up", lambda ops, *arguments, **_: warmed.append(arguments))
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    sglang_start._prepare.cache_clear()
    with caplog.at_level("INFO", "sglang.portable_sampling"):
        sampler_for("portable"), sampler_for("portable")
    warning, choice = caplog.messages
    assert warmed == [(VOCAB, torch.float32)]
    assert "fits SGLang 1.1.0" in warning and "on cpu, device) samples" in choice
