"""Real vLLM generates with SmolLM2 through the plugin. `make test-vllm` builds the environment and runs this."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from vllm_requests import COMPARED, COUNTING, EOS, MARKED, NGRAM, RULED, SEEDED, THINK_END, WATERMARK

import portable_sampling as ps

pytestmark = pytest.mark.engine("vllm")

LOG = []

if importlib.util.find_spec("vllm"):  # Without it, the marker fails each test that is selected.
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"

    import vllm_on_cpu  # isort: skip

    import vllm
    from vllm.exceptions import VLLMClientError
    from vllm.plugins import load_general_plugins
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.v1.worker.gpu import structured_outputs
    from vllm.v1.worker.gpu.sample import gumbel, penalties
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext, LogitsProcessor
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler, rejection_sampler_utils
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
    from vllm_on_cpu import generate, runner_of, worker_of

    from portable_sampling.engines import devices
    from portable_sampling.engines.patching import call_with_result
    from portable_sampling.engines.vllm import fused, hooks, launchers, register, takeover
    from portable_sampling.engines.vllm.fallbacks import replaced
    from portable_sampling.engines.vllm.process import logger, process
    from portable_sampling.engines.vllm.watermark import watermark_of

    DRAFT_MODEL = {"method": "draft_model", "model": vllm_on_cpu.MODEL, "num_speculative_tokens": 2}
    DRAFT_MODEL["draft_sample_method"] = "probabilistic"

    # A filter, because vLLM removes its loggers' handlers whenever an engine starts.
    logger.addFilter(lambda record: LOG.append((record.levelname, record.getMessage())) or True)

    class Insist(LogitsProcessor):
        """A custom logits processor: `extra_args={"insist": token}` makes that token certain."""

        def __init__(self, vllm_config, req_states):
            self.tokens = torch.full((req_states.max_num_reqs,), -1)

        def add_request(self, req_idx, sampling_params):
            self.tokens[req_idx] = token = (sampling_params.extra_args or {}).get("insist", -1)
            return token >= 0

        def apply(self, logits, ctx):
            for row, token in enumerate(self.tokens[ctx.expanded_idx_mapping].tolist()):
                if token >= 0:
                    logits[row, token] = 1000
            return logits


SINGLE_OPS = {"apply_logit_bias", "apply_min_tokens", "apply_penalties", "apply_bad_words", "apply_temperature"}
SINGLE_OPS |= {"apply_min_p", "apply_top_k_top_p", "gumbel_sample"}
ON_EITHER_PATH = {"bitmask", "bincount", "post_update", "topk_logprobs", "token_logprobs"}


def warnings_from(action):
    start = len(LOG)
    action()
    return [text for level, text in LOG[start:] if level == "WARNING"]


class Watch:
    """Stands between the plugin and the real ops, and notes each call and each row of the model's logits."""

    def __init__(self, ops):
        self.ops, self.calls = ops, defaultdict(list)
        self.logits = defaultdict(dict)  # By seed, then by position. A later step overwrites a refused draft's row.
        self.steps = []
        vars(self).update({name: self.noting(name) for name in (*ops.providers, "sample_and_score")})

    def __getattr__(self, name):
        return getattr(self.ops, name)

    def noting(self, name):
        def call(*args, **kwargs):
            result = getattr(self.ops, name)(*args, **kwargs)
            first = args[0] if args else kwargs["logits"]
            self.calls[name].append(SimpleNamespace(address=first.data_ptr(), args=args, named=kwargs, result=result))
            return result

        return call

    def around(self, step):
        def watched(owner, logits, batch, *rest):
            seeds = getattr(owner, "sampler", owner).sampling_states.seeds.np[batch.expanded_idx_mapping.numpy()]
            for row, seed, position in zip(logits, seeds, batch.positions[batch.logits_indices].tolist(), strict=True):
                self.logits[seed][position + 1] = row.clone()
            self.steps.append(logits.data_ptr())
            return step(owner, logits, batch, *rest)

        return watched

    def assert_every_step_was_fused(self):
        """The draw was given the model's own tensor, so vLLM made no float32 copy."""
        draws = *self.calls.get("sample", ()), *self.calls.get("sample_and_score", ())
        assert sorted(call.address for call in draws) == sorted(self.steps)
        assert not SINGLE_OPS & self.calls.keys()


@functools.cache
def selected(backend):
    return ps.select("cpu", backend=backend, verify=False)


@pytest.fixture
def watch(backend, monkeypatch):
    watch = Watch(selected(backend))
    monkeypatch.setattr(devices, "select", lambda device: watch)
    for owner in (Sampler, RejectionSampler):
        monkeypatch.setattr(owner, "__call__", watch.around(owner.__call__))
    devices.ops_for.cache_clear()
    yield watch
    devices.ops_for.cache_clear()
    assert {watch.ops.providers[name] for name in watch.calls.keys() - {"sample_and_score"}} <= {watch.ops.backend}


eager_only = pytest.mark.parametrize("backend", ["eager"])


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """vLLM with the plugin installed but not turned on."""
    path = tmp_path_factory.mktemp("vllm") / "stock.json"
    environment = {name: value for name, value in os.environ.items() if name != "PORTABLE_SAMPLING_VLLM"}
    subprocess.run([sys.executable, vllm_on_cpu.__file__, path], env=environment, check=True, timeout=1200)
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def plugin():
    vllm_on_cpu.prepare()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PORTABLE_SAMPLING_VLLM", "1")
        patch.setenv("PORTABLE_SAMPLING_BACKEND", "eager")  # Engines then start quickly. `watch` picks a test's own.
        load_general_plugins()
        yield


@pytest.fixture(scope="module")
def start(plugin):
    """Starts a test's own engine, and keeps it. Freeing an engine tears down state that the others share."""
    engines = []
    return lambda **options: engines.append(vllm_on_cpu.start(**options)) or engines[-1]


@pytest.fixture(scope="module")
def plain(plugin):
    return vllm_on_cpu.start()


@pytest.fixture(scope="module")
def ngram(plugin):
    return vllm_on_cpu.start(speculative_config=dict(NGRAM))


@pytest.fixture(scope="module")
def unused(plugin):
    """vLLM's warm-up needs every slot free."""
    return vllm_on_cpu.start(speculative_config=dict(NGRAM), max_num_seqs=2)


@pytest.fixture(scope="module")
def staged(plugin):
    """All that needs vLLM's own stage-by-stage path at once: a draft model's probabilities, and a custom processor."""
    return vllm_on_cpu.start(speculative_config=dict(DRAFT_MODEL), logits_processors=[Insist])


def assert_equals_stock(results, stock):
    for name, expected in stock["results"].items():
        assert (results[name]["tokens"], results[name]["text"]) == (expected["tokens"], expected["text"]), name
        for table in ("logprobs", "prompt_logprobs"):
            got, wanted = ([entry for step in one[table] for entry in step] for one in (results[name], expected))
            assert [entry[:2] for entry in got] == [entry[:2] for entry in wanted], (name, table)
            assert [entry[2] for entry in got] == pytest.approx([entry[2] for entry in wanted], abs=1e-3)


def assert_equals_our_sampler(results, watch, requests=SEEDED, watermark=None):
    for name, (_, settings) in requests.items():
        settings = {key: value for key, value in settings.items() if key != "extra_args"} | settings.get(
            "extra_args", {}
        )
        settings |= {"watermark": settings.pop("watermarking", None), "logprobs": None}
        prompt, tokens = results[name]["prompt"], results[name]["tokens"]
        rows = [watch.logits[settings["seed"]][len(prompt) + step][None] for step in range(len(tokens))]
        sampler = ps.Sampler(selected("reference"), rows[0].shape[1], max_requests=1, max_len=64, watermark=watermark)
        slot = sampler.add(prompt, ps.SamplingParams(stop_token_ids=[EOS], **settings))
        assert tokens == [int(sampler.step(row, [slot]).tokens) for row in rows], name


def test_stock_vllm_loads_only_the_switch_and_each_compared_feature_has_an_effect(stock):
    assert stock["loaded"] == ["portable_sampling.engines.vllm"]
    results = stock["results"]
    assert results["plain"]["text"].startswith(" three four one two")
    assert all(results[name]["tokens"] != results["plain"]["tokens"] for name in COMPARED if name != "plain")
    assert "four one" not in results["bad words"]["text"]
    assert len(set(results["output only"]["tokens"][:3])) > len(set(results["allowed"]["tokens"]))
    assert results["biased"]["tokens"] == [7042] * 3 + [EOS]
    assert results["thinking"]["tokens"][:2] == [300, 300] and THINK_END in results["thinking"]["text"]
    assert json.loads(results["schema"]["text"]) == {"city": "Paris"}
    assert len(results["plain"]["prompt_logprobs"]) == 9 and len(results["bad words"]["logprobs"]) == 6


@pytest.mark.parametrize("backend", ["eager", "cpu", "ascend", "cuda"])
def test_decoding(plain, watch, stock):
    results = generate(plain, COMPARED | SEEDED)
    assert_equals_stock(results, stock)
    assert_equals_our_sampler(results, watch)
    assert watch.calls.keys() - {"sample_and_score", "token_logprobs"} == {"sample"} | ON_EITHER_PATH - {
        "token_logprobs"
    }
    watch.assert_every_step_was_fused()


@eager_only
def test_without_penalties_only_the_draw_is_ours_and_a_later_penalty_still_works(plain, watch, stock):
    for name, called in (("allowed", {"sample"}), ("output only", {"sample", "bincount", "post_update"})):
        assert generate(plain, {name: COMPARED[name]})[name]["tokens"] == stock["results"][name]["tokens"]
        assert watch.calls.keys() == called


@eager_only
def test_a_plain_decoding_step_is_only_the_draw_and_gives_the_same_tokens(plain, watch, monkeypatch):
    """vLLM's own `__call__` calls `get_logprobs_dims` and our shortcut does not, so that shows who serves a step."""
    sampler, served = runner_of(plain).sampler, []
    dims = sampler.get_logprobs_dims
    monkeypatch.setattr(sampler, "get_logprobs_dims", lambda slots: served.append(len(watch.steps)) or dims(slots))
    seeded = {name: SEEDED[name] for name in ("untruncated", "everything")}
    for asking, vllms_steps in (({}, [1]), ({"logprobs": 0}, [1, 2, 3]), ({"logprob_token_ids": [5]}, [1, 2, 3])):
        del served[:], watch.steps[:]
        results = generate(plain, seeded | {"short": ("Hi", {"max_tokens": 3, **asking})})
        assert_equals_our_sampler(results, watch, seeded)
        assert sorted(set(served)) == vllms_steps and len(watch.steps) > 3
        assert len(results["short"]["logprobs"]) == 3 * bool(asking)


@eager_only
@pytest.mark.parametrize("change", [None, "version", "earlier patch", "compute_nans"])
def test_a_call_that_may_do_more_than_we_know_is_left_to_vllm(plain, watch, change, monkeypatch):
    runner, zero = unadopted(plain), torch.zeros(1, dtype=torch.int32)
    if change == "version":
        monkeypatch.setattr(vllm, "__version__", "0.99.0")
    if change == "earlier patch":
        monkeypatch.setitem(replaced, "__call__", [functools.wraps(replaced["__call__"][0])(lambda *_: None)])
    monkeypatch.setattr(runner.sampler, "compute_nans", change == "compute_nans")
    monkeypatch.setattr(runner.sampler.req_states, "req_id_to_index", {"request": 0})
    load(runner)
    runner.sampler.add_request(0, vllm.SamplingParams(temperature=0))
    runner.sampler.apply_staged_writes()
    batch = SimpleNamespace(num_reqs=1, has_prefill=False, idx_mapping_np=zero.numpy(), expanded_idx_mapping=zero)
    batch.seq_lens = torch.tensor([4, 0], dtype=torch.int32)
    output = fused.decode(runner.sampler, (torch.arange(49152) == 7).float()[None], batch)
    if change:
        assert output is NotImplemented
    else:
        got = output.sampled_token_ids, output.num_sampled, output.num_rejected
        assert [each.tolist() for each in got] == [[[7]], [1], [0]]


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_token_only_drafts(ngram, watch, stock):
    results = generate(ngram, COMPARED | SEEDED)
    assert_equals_stock(results, stock)
    assert_equals_our_sampler(results, watch)
    assert watch.calls.keys() - {"sample_and_score"} == {"sample", "accept_drafts"} | ON_EITHER_PATH
    watch.assert_every_step_was_fused()
    assert max(int(call.result[1].max()) for call in watch.calls["accept_drafts"]) == 4


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_a_draft_model_and_a_custom_processor_reach_every_single_op(staged, watch, stock):
    custom = {"custom": ("Hi", {"extra_args": {"insist": 777}, "max_tokens": 3})}
    results = generate(staged, COMPARED | {"everything": SEEDED["everything"]} | custom)
    assert_equals_stock(results, stock)
    assert results["custom"]["tokens"] == [777] * 3
    assert watch.calls.keys() == {"rejection_sample"} | SINGLE_OPS | ON_EITHER_PATH
    assert {call.named["drafting"] for call in watch.calls["gumbel_sample"]} == {False, True}
    assert all(call.args[7] is not None for call in watch.calls["rejection_sample"])


@eager_only
def test_a_model_that_drafts_for_itself_is_never_refused(staged, watch):
    """Only if the draft logits that we store are the ones that we verify against."""
    generate(staged, {"untruncated": SEEDED["untruncated"]})
    assert [call.result[1].tolist() for call in watch.calls["rejection_sample"]][:1] == [[3]]


@pytest.mark.parametrize("backend", ["cpu"])
@pytest.mark.parametrize(("engine", "mode"), [("plain", "raw"), ("plain", "processed"), ("ngram", "processed")])
def test_logprobs_come_with_the_draw_and_equal_those_of_vllms_stages(engine, mode, watch, request, monkeypatch):
    llm = request.getfixturevalue(engine)
    monkeypatch.setattr(runner_of(llm).sampler, "logprobs_mode", f"{mode}_logprobs")
    del watch.steps[:]
    watch.calls.clear()
    asking = {
        "top 2": ("Once upon a", {"seed": 9, "temperature": 2.0, "top_k": 2, "logprobs": 2}),
        "named": (COUNTING, {"seed": 8, "temperature": 0.5, "logprob_token_ids": [5, 1296, 1876], "max_tokens": 3}),
        "ruled": (COUNTING, RULED["repeats"][1] | {"logprobs": 1}),
    }
    results = generate(llm, {"everything": SEEDED["everything"]} | asking)
    assert_equals_our_sampler(results, watch, {"everything": SEEDED["everything"]})
    assert [call.address for call in watch.calls["sample_and_score"]] == watch.steps
    assert watch.calls.keys() <= {"sample_and_score", "accept_drafts", "bincount", "post_update"}
    for step in results["top 2"]["logprobs"] if mode == "processed" else ():
        assert float(torch.tensor([entry[2] for entry in step]).exp().sum()) == pytest.approx(1)
    # A backend without the fused op computes them from vLLM's own copy of the logits.
    monkeypatch.setattr(fused, "takes_sample_and_score", lambda *_: False)
    assert_equals_stock(results, {"results": generate(llm, {"everything": SEEDED["everything"]} | asking)})
    assert "topk_logprobs" in watch.calls or "token_logprobs" in watch.calls


NOTHING_LEFT = {
    "at once": {"allowed_token_ids": [7042], "bad_words": [" Paris"], "logprobs": 2},
    "with named logprobs": {"allowed_token_ids": [7042], "bad_words": [" Paris"], "logprob_token_ids": [5]},
    "by a rule": {"allowed_token_ids": [7042], "extra_args": {"no_repeat_ngram_size": 3}, "temperature": 1.0},
}


@eager_only
@pytest.mark.parametrize("engine", ["plain", "ngram", "staged", "watermarked"])
def test_a_request_with_no_token_left_ends_with_the_reason_and_harms_no_other(engine, watch, request):
    llm = request.getfixturevalue(engine)
    for name, settings in NOTHING_LEFT.items():
        zeros = "Hi", {"allowed_token_ids": [0], "max_tokens": 2}
        results = generate(llm, {"empty": ("Hi", settings), "zeros": zeros})
        assert (results["zeros"]["tokens"], results["zeros"]["finish"]) == ([0, 0], "length")
        empty = results["empty"]
        assert (empty["tokens"], empty["finish"]) == ([7042] * 3 * (name == "by a rule"), "error"), name
        assert "No token is left" in empty["reason"]


@pytest.fixture(scope="module")
def watermarked(plugin):
    return vllm_on_cpu.start(watermark_config=dict(WATERMARK))


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_a_watermark_runs_through_us_and_gives_our_samplers_tokens(watermarked, watch, monkeypatch):
    """`test_vllm_watermark.py` compares those with the tokens of vLLM's own code."""
    watermark = watermark_of(runner_of(watermarked).vllm_config.watermark_config)
    results = generate(watermarked, MARKED)
    assert_equals_our_sampler(results, watch, MARKED, watermark)
    watch.assert_every_step_was_fused()
    schemes = torch.cat([call.result[:, 0] for call in watch.calls["mark_rows"]])
    assert 0.2 < schemes.float().mean() < 0.8
    monkeypatch.setattr(fused, "_adopted", {})  # As with a custom processor, the steps now go stage by stage.
    assert generate(watermarked, MARKED) == results and "gumbel_sample" in watch.calls
    assert any(text.endswith(", the watermark") for _, text in LOG)
    assert not any(str(WATERMARK["key"]) in text for _, text in LOG)


@eager_only
def test_with_a_drafter_each_of_the_two_keys_marks_the_tokens_that_it_does_in_vllm(start, watch, monkeypatch):
    from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

    monkeypatch.setattr(SpeculatorConfig, "supports_watermarking", True)  # SmolLM2 has no EAGLE head to draft with.
    llm = start(speculative_config=dict(DRAFT_MODEL), watermark_config=dict(WATERMARK))
    runner, drafts, replacements = runner_of(llm), [], []
    key_a, key_b = runner.speculator.draft_watermarker.watermarker, runner.sampler.watermarker

    def compare_drafts(ours, logits, contexts, skip_mask, random_sampler):
        theirs = key_a._sample_watermarked(logits, contexts)
        drafts.extend((ours.token_ids == theirs.token_ids)[~skip_mask].tolist())

    def compare_last_tokens(runs, logits, cache, inputs, starts, *rest, contexts, watermarking_skip_mask, **_):
        (tokens,), (count,), temperature = runs[0].tolist(), runs[1].tolist(), rest[4][rest[1]]
        if not watermarking_skip_mask[row := count - 1]:
            weights = logits[row].softmax(0)
            if count < len(logits):
                weights -= (cache.values[rest[1][0], row] / temperature).softmax(0)
            theirs = key_b._sample_watermarked(weights.clamp(min=0).log()[None], contexts[row, None])
            replacements.append((count < len(logits), tokens[row] == theirs.token_ids.item()))

    call_with_result(key_a, "_try_sample_mixed", compare_drafts)
    monkeypatch.setattr(rejection_sampler, "rejection_sample", rejection_sampler.rejection_sample)
    call_with_result(rejection_sampler, "rejection_sample", compare_last_tokens)
    monkeypatch.setattr(hooks.Hook, "reclaim", lambda hook: [])
    watch.calls.clear()
    generate(llm, {"marked": ("Once upon a time", {"seed": 1, "temperature": 1.0, "top_k": 8, "max_tokens": 20})})
    assert len(drafts) > 8 and all(drafts) and set(replacements) == {(False, True), (True, True)}
    assert all(call.named["marks"] is not None for call in watch.calls["rejection_sample"])


@eager_only
def test_a_watermark_that_we_do_not_know_stays_with_vllm(start, watch):
    engines = []
    (warning,) = warnings_from(lambda: engines.append(start(watermark_config=WATERMARK | {"context_width": 65})))
    assert "leaves the watermark's draws to vLLM: context_width" in warning
    watch.calls.clear()
    assert generate(engines[0], {"free": MARKED["free"]})["free"]["finish"] == "length"
    assert not {"mark_rows", "sample"} & watch.calls.keys()


@eager_only
@pytest.mark.parametrize("draw", ["fp64", "fly"])
def test_a_request_with_no_token_left_also_ends_where_vllm_keeps_its_own_draw(draw, watch, request, monkeypatch):
    llm = request.getfixturevalue("plain" if draw == "fp64" else "ngram")
    if draw == "fp64":
        monkeypatch.setattr(fused, "_adopted", {})
        monkeypatch.setattr(runner_of(llm).sampler, "use_fp64_gumbel", True)
    if draw == "fly":
        monkeypatch.setattr(runner_of(llm).rejection_sampler, "fly_window_size", 2)
    zeros = "Hi", {"allowed_token_ids": [0], "max_tokens": 4, "temperature": 1.0}
    results = generate(llm, {"empty": ("Hi", NOTHING_LEFT["by a rule"]), "zeros": zeros})
    assert [(got["tokens"], got["finish"]) for got in results.values()] == [([7042] * 3, "error"), ([0] * 4, "length")]
    assert "rejection_sample" not in watch.calls and "accept_drafts" not in watch.calls


@pytest.mark.parametrize(("block", "wanted"), [(False, 10 / 9), (True, 11 / 9)])
def test_block_verification_runs_through_us_and_accepts_more(plain, block, wanted):
    """The example of Sun et al.: the target is (1/3, 2/3), the drafter (2/3, 1/3), and there are two drafts."""
    count, target = 4000, torch.tensor([1 / 3, 2 / 3]).log()
    inputs = (torch.rand(3 * count, generator=torch.Generator().manual_seed(0)) < 1 / 3).int()
    slots, steps = torch.arange(count), torch.arange(3).repeat(count)
    cache = SimpleNamespace(values=target.flip(0).repeat(count, 2, 1), row_mapping=None)
    rows = 3 * torch.arange(count + 1).int(), steps, slots, slots.repeat_interleave(3), steps
    _, num_tokens = launchers.rejection_sample(
        target.repeat(3 * count, 1), cache, inputs, *rows, torch.ones(count), slots, 2, use_block_verification=block
    )
    assert num_tokens.float().mean() - 1 == pytest.approx(wanted, abs=0.05)


@eager_only
def test_under_block_verification_we_draft_too_with_new_noise_in_every_step(staged, watch, monkeypatch):
    monkeypatch.setattr(process, "standard_verification", False)
    monkeypatch.setattr(runner_of(staged).rejection_sampler, "use_block_verification", True)
    generate(staged, {"refused often": ("Hi", {"seed": 1, "temperature": 2.0, "top_k": 2, "max_tokens": 5})})
    assert {call.named["block"] for call in watch.calls["rejection_sample"]} == {True}
    drafted = [int(call.args[4]) for call in watch.calls["gumbel_sample"] if call.named["drafting"]]
    assert len({position % 2**24 for position in drafted}) < len(drafted) == len(set(drafted))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("slots", [[1, -1, 0, 2], [2, -1, 1, -1], [-1] * 4])
@pytest.mark.parametrize("steps", [0, [1, 0, 0, 1]])
def test_the_drafters_draw_fills_the_cache_as_vllms_does(plain, slots, steps, sharded):
    generator = torch.Generator().manual_seed(0)
    logits, bias = torch.randn(2, 4, 200, generator=generator).half()
    slots, temperature, seeds, pos = torch.tensor(slots), torch.tensor([0.7, 0, 1.2]), torch.arange(3), torch.arange(4)
    extras = {"logits_cache_col": torch.tensor(steps), "bias": bias}
    if sharded:
        extras["logits_cache_row_mapping"] = torch.tensor([-1, 0, 1], dtype=torch.int32)
    ours, theirs = (DraftLogitsCache(3, 2, 256, dtype=torch.half, fill=-9, device="cpu").values for _ in range(2))
    given = logits, slots, temperature, seeds, pos, True, True
    tokens = gumbel.gumbel_sample(*given, logits_cache=ours, **extras)
    replaced["gumbel_sample"][0](*given, logits_cache=theirs, **extras)
    assert ours.equal(theirs)
    expected = selected("reference").gumbel_sample(logits + bias, slots, temperature, seeds, pos + 1, drafting=True)
    assert tokens.equal(expected.clamp(min=0))


@eager_only
def test_what_we_lack_goes_to_vllms_own_functions(plain, watch):
    logits, zero = torch.randn(3, 200, generator=torch.Generator().manual_seed(0)), torch.zeros(3, dtype=torch.long)
    temperature, seeds, pos = torch.ones(1), torch.tensor([5]), torch.arange(3)
    draw = logits, zero, temperature, seeds, pos, True, True
    assert gumbel.gumbel_sample(*draw, use_fp64=True).equal(replaced["gumbel_sample"][0](*draw, use_fp64=True))
    verify = logits, None, pos.int(), torch.tensor([0, 3]).int(), pos, zero[:1], zero, pos.int(), temperature, seeds, 2
    _, count = rejection_sampler_utils.rejection_sample(*verify, synthetic_conditional_rates=torch.ones(2))
    assert count.tolist() == [3] and not watch.calls


@pytest.mark.parametrize("block", [{}, {"BLOCK_SIZE": 32}], ids=["0.35", "0.34"])
def test_a_grammar_mask_beyond_our_limits_goes_to_vllms_kernel(plain, block, monkeypatch):
    name = "_apply_grammar_bitmask_kernel"
    if block:  # Without the heuristic that chooses a block.
        monkeypatch.setitem(replaced, name, [replaced[name][0].fn])
    logits, first = torch.zeros(1, 64, dtype=torch.float64), torch.tensor([0, 1], dtype=torch.int32)
    mask = torch.tensor([[4, 1]], dtype=torch.int32)
    getattr(structured_outputs, name)[(1, 2)](logits, 64, first[:1], first, mask, 2, 64, MASK_STRIDE=1, **block)
    assert logits[0].isfinite().nonzero().flatten().tolist() == [2, 32]


@eager_only
def test_vllms_own_warm_up_runs_through_us(unused, watch):
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    worker = worker_of(unused)
    warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
    assert {"sample", "accept_drafts", "bitmask"} <= watch.calls.keys()


def test_an_eager_engine_has_run_every_op_and_rule_before_it_is_ready(start, monkeypatch):
    """The engine has a custom processor, so none of its steps is fused."""
    called, eager = set(), selected("eager")

    def noting(name):
        function = getattr(eager, name)
        return functools.wraps(function)(lambda *args, **kwargs: called.add(name) or function(*args, **kwargs))

    class Noting(ps.Backend):
        def implementations(self, device):
            return {name: noting(name) for name in eager.providers}

    monkeypatch.setattr(devices, "select", lambda device: ps.select(device, backend=Noting(), verify=False))
    devices.ops_for.cache_clear()
    llm = start(logits_processors=[Insist])
    devices.ops_for.cache_clear()
    assert not runner_of(llm).vllm_config.kernel_config.enable_jit_warmup
    assert called >= SINGLE_OPS | ON_EITHER_PATH | {"sample", "apply_dry", "apply_xtc", "apply_typical_p"}


@pytest.mark.parametrize(("engine", "backend"), [("plain", "eager"), ("plain", "cpu"), ("ngram", "cpu")])
def test_built_in_rules_come_as_extra_arguments_and_leave_with_their_request(engine, watch, request, monkeypatch):
    llm = request.getfixturevalue(engine)
    results = generate(llm, RULED | SEEDED)
    assert_equals_our_sampler(results, watch, RULED | SEEDED)
    watch.assert_every_step_was_fused()
    without = {name: (prompt, own | {"extra_args": None}) for name, (prompt, own) in RULED.items()}
    without = generate(llm, without | SEEDED)
    assert [name for name in results if results[name]["tokens"] != without[name]["tokens"]] == list(RULED)
    monkeypatch.setattr(fused, "_adopted", {})  # As with a custom processor, the steps now go stage by stage.
    assert generate(llm, RULED | SEEDED) == results and "apply_dry" in watch.calls


@eager_only
def test_a_rule_may_have_another_servers_name_but_not_a_misspelt_one(plain, watch):
    extras = {"ours": {"top_n_sigma": 0.1}, "theirs": {"nsigma": 0.1}}
    results = generate(
        plain, {name: (COUNTING, {"temperature": 2.0, "extra_args": own}) for name, own in extras.items()}
    )
    assert results["ours"]["text"] == results["theirs"]["text"] == " three four one two three four"
    with pytest.raises(VLLMClientError, match="write it as top_n_sigma"):
        generate(plain, {"bad": ("Hi", {"extra_args": {"topNSigma": 1}})})


@eager_only
def test_drys_breakers_may_be_text(plain, watch):
    dry, ids = {"dry_multiplier": 9.0}, plain.get_tokenizer().encode(" two", add_special_tokens=False)
    spellings = {"list": ["two"], "json": '["two"]', "ids": ids, "none": []}
    extras = {name: dry | {"dry_sequence_breakers": breakers} for name, breakers in spellings.items()}
    results = generate(plain, {name: (COUNTING, {"extra_args": own, "max_tokens": 1}) for name, own in extras.items()})
    assert [result["text"] == " three" for result in results.values()] == [True, True, True, False]
    assert extras["list"]["dry_sequence_breakers"] == ["two"]


@pytest.mark.parametrize("extra", [{"typical_p": 3}, {"dry_multiplier": 1, "dry_sequence_breakers": [10**6]}])
def test_a_bad_extra_argument_refuses_only_its_request(plain, extra):
    """vLLM's server tells a client the reason only for this kind of error."""
    with pytest.raises(VLLMClientError, match=f"in the extra arguments, {list(extra)[-1]}"):
        generate(plain, {"bad": ("Hi", {"extra_args": extra})})
    assert generate(plain, {"good": ("Hi", {"max_tokens": 1})})["good"]["tokens"]


@eager_only
def test_a_bad_extra_argument_that_passes_the_front_end_ends_its_request(plain, watch, monkeypatch):
    monkeypatch.setattr(vllm.SamplingParams, "verify", vllm.SamplingParams.verify.__wrapped__)
    results = generate(plain, {"bad": ("Hi", {"extra_args": {"typical_p": 3}}), "good": ("Hi", {"max_tokens": 1})})
    assert (results["bad"]["tokens"], results["bad"]["finish"]) == ([], "error") and results["good"]["tokens"]
    assert "in the extra arguments, typical_p" in results["bad"]["reason"]


@eager_only
def test_the_memory_profile_sees_a_float32_copy(unused, watch, monkeypatch):
    copies, empty_like = [], torch.empty_like

    def noting(tensor, **options):
        copies.extend([tuple(tensor.shape)] * (tensor.shape[-1:] == (49152,) and "dtype" in options))
        return empty_like(tensor, **options)

    monkeypatch.setattr(torch, "empty_like", noting)
    runner_of(unused)._dummy_sampler_run(torch.zeros(2, 576))
    assert copies == [(2, 49152)]


def test_each_engine_logs_what_was_taken_over_and_registering_again_changes_nothing(plain):
    before = installed()
    register()
    assert installed() == before
    line = next(text for _, text in LOG if "took over" in text)
    assert all(hook.label in line for hook in hooks.HOOKS) and "on cpu" in line and "(from" not in line


def installed():
    return [getattr(hook.host(), hook.name) for hook in hooks.HOOKS] + [vllm.SamplingParams.verify]


def renamed(logits, expanded_idx_mapping, divisor):
    raise AssertionError("only its signature is read")


def unadopted(llm, kind=None):
    """A runner like this engine's, just after it has loaded its model."""
    runner = runner_of(llm)
    sizes = runner.max_num_reqs, runner.vocab_size, runner.device, runner.req_states
    sampler = (kind or Sampler)(runner.vllm_config, *sizes)
    methods = {"sample": lambda: None, "load_model": lambda: None}
    return SimpleNamespace(sampler=sampler, rejection_sampler=None, vllm_config=runner.vllm_config, **methods)


def load(runner):
    """Start a worker with this runner, as far as loading its model."""
    wrapper = SimpleNamespace(worker=SimpleNamespace(model_runner=runner, compile_or_warm_up_model=lambda: None))
    takeover.watch_worker(wrapper)
    runner.load_model()
    return wrapper


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda patch, _: patch.setattr(gumbel, "apply_temperature", renamed),
            "gumbel.apply_temperature has a new argument divisor and lacks the argument temperature",
        ),
        (lambda patch, _: patch.delattr(penalties, "bincount"), "penalties.bincount cannot be loaded"),
        (lambda patch, _: patch.delattr(Sampler, "_sample_random"), "Sampler has no _sample_random"),
        (lambda patch, runner: patch.delattr(runner.sampler.sampling_states, "seeds"), "has no settings.seeds.gpu"),
        (lambda patch, _: patch.setattr(Sampler, "add_request", renamed), "add_request takes other arguments"),
        (lambda patch, _: patch.delitem(LogitsContext.__dataclass_fields__, "pos"), "LogitsContext has no pos"),
        (lambda patch, runner: patch.delattr(runner, "rejection_sampler"), "the runner has no rejection_sampler"),
        (lambda patch, runner: patch.delattr(runner, "sampler"), "no attribute 'sampler'"),
        (lambda patch, runner: patch.setattr(runner, "sampler", object()), "object, which has a draw of its own"),
    ],
)
def test_a_mismatch_is_named_and_leaves_vllm_whole(plain, change, named, monkeypatch):
    runner = unadopted(plain)
    sampler = runner.sampler
    monkeypatch.setattr(hooks, "install", None)
    change(monkeypatch, runner)
    (warning,) = warnings_from(lambda: load(runner))
    assert "is off" in warning and named in warning and len(sampler.logits_processors) == 3


def test_a_subclass_that_samples_by_itself_is_left_whole(plain):
    class PortSampler(Sampler):
        def sample(self):
            raise AssertionError("it is only built")

    (warning,) = warnings_from(lambda: load(unadopted(plain, PortSampler)))
    assert "PortSampler, which has a draw of its own" in warning


@eager_only
def test_any_runner_can_ask_for_our_whole_sampler(start, watch, stock, monkeypatch):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    monkeypatch.setattr(GPUModelRunner, "use_portable_sampling", True, raising=False)
    monkeypatch.setattr(devices, "select", lambda device: watch.ops)
    assert_equals_stock(generate(llm := start(), COMPARED), stock)
    assert "took over from Sampler" in LOG[-1][1] and not watch.steps
    too_many = {"allowed_token_ids": list(range(2000))}
    assert generate(llm, {"refused": ("Hi", too_many)})["refused"]["finish"] == "error"
    assert "max_allowed_token_ids=1024" in LOG[-1][1]

    runner = unadopted(llm)
    vars(runner).update(use_portable_sampling=True, add_requests=None, sample_tokens=None, device="cpu")
    monkeypatch.setattr(runner.vllm_config.model_config, "use_fp64_gumbel", True)
    (warning,) = warnings_from(lambda: load(runner))
    assert "is off" in warning and "only Sampler can serve use_fp64_gumbel" in warning


def test_an_engine_that_we_left_alone_fails_the_requests_that_use_our_rules(start, monkeypatch):
    monkeypatch.setattr(takeover, "mismatches", lambda runner: ["it is another vLLM"])
    requests = {"rule": {"typical_p": 0.5}, "neutral": {"typical_p": 1.0}}
    results = generate(start(), {name: ("Hi", {"extra_args": own}) for name, own in requests.items()})
    assert (results["rule"]["tokens"], results["neutral"]["finish"]) == ([], "length")
    assert "cannot apply the extra arguments here: it is another vLLM" in results["rule"]["reason"]


def test_an_untested_version_that_fits_is_served_with_a_warning(plain, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    (warning,) = warnings_from(lambda: load(unadopted(plain)))
    assert "fits vLLM 0.99.0, but is tested only with" in warning and "took over" in LOG[-2][1]


@eager_only
def test_a_later_patch_becomes_the_fallback_even_if_it_calls_us(plain, watch, stock, monkeypatch):
    from vllm.v1.worker.gpu import model_runner

    ours, calls = model_runner.post_update, []

    def port_post_update(*arguments):
        calls.append("post_update")
        ours(*arguments)

    def port_draw(*arguments, **named):
        calls.append(named)

    for name in ("post_update", "gumbel_sample"):
        monkeypatch.setitem(replaced, name, list(replaced[name]))
    before, model_runner.post_update = installed(), port_post_update
    register_kernels({f"{gumbel.__name__}.gumbel_sample": port_draw})
    requests = {name: COMPARED[name] for name in ("penalized", "output only")}
    results = generate(plain, requests)
    assert all(results[name]["tokens"] == stock["results"][name]["tokens"] for name in requests)
    assert installed() == before and model_runner.post_update is ours and set(calls) == {"post_update"}
    assert sum(f"took post_update back from {__name__.partition('.')[0]}" in text for _, text in LOG) == 1

    zero = torch.zeros(1, dtype=torch.long)
    draw = torch.eye(3)[2:], zero, torch.zeros(1), zero, zero, True, False
    assert gumbel.gumbel_sample(*draw, later_argument=None).tolist() == [2]
    gumbel.gumbel_sample(*draw, later_argument=5)
    assert calls[-1] == {"later_argument": 5}
