"""SGLang's Gumbel watermark through our ops, compared with SGLang's own code and read by its own detector."""

import contextlib
import functools
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from marked_text import PROMPT, text_of
from mended_interpreter import mend_interpreter

import portable_sampling as ps

pytestmark = pytest.mark.engine("sglang")

if importlib.util.find_spec("sglang"):  # Without it, the marker fails each test that is selected.
    from sglang_on_cpu import VOCAB, configured, seat  # isort: skip

    from sglang.kernels.ops.sampling import textseal_selector
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.layers.sampler import create_sampler
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.sampling.sampling_pipeline import SamplingPipeline
    from sglang.srt.sampling.verify_accept import TreeAccept
    from sglang.srt.sampling.verify_rows import VerifyRows
    from sglang.srt.sampling.watermarking.gumbel.detector import WatermarkDetector
    from sglang.srt.sampling.watermarking.runtime import make_watermark_engine
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.speculative import eagle_utils
    from sglang_drafts import TARGET, drafted, speculating

    from portable_sampling.engines.sglang.watermark import HOOKS

    STOCK = [(owner, ours.__name__, getattr(owner, ours.__name__)) for owner, ours in HOOKS]

KEY, KEY_B = "0xfedcba9876543210", "0x1234abcd"
SERVER = {"enable_watermark": True, "watermark_key": KEY, "watermark_default_enabled": True}
SERVER["watermark_context_window"] = 3
KINDS = {
    "one key": {},
    "two keys": {"watermark_key_b": KEY_B, "watermark_mixing_probability": 0.3},
    "max_probability": {"watermark_max_probability": 0.5},
}
#: Our `Sampler` can give the tokens of the first five. The first one's prompt is shorter than a context.
WISHES = [
    {"temperature": 2.0},
    {"temperature": 3.0, "top_k": 20, "top_p": 0.6, "min_p": 0.05},
    {"temperature": 3.0, "top_k": 2, "logit_bias": {"5": 80.0, "6": 80.0}},  # Its contexts soon repeat.
    {"temperature": 0},
    {"temperature": 2.0, "watermark": {"enabled": False}},
    {"temperature": 2.0, "watermark": {"key": "0x77", "context_window": 1}},
]
PROMPTS = [[7, *range(20, 20 + row)] for row in range(len(WISHES))]
SLOTS = torch.arange(1, len(WISHES) + 1)


@contextlib.contextmanager
def stock_code():
    with contextlib.ExitStack() as stack:
        for hook in STOCK:
            stack.enter_context(mock.patch.object(*hook))
        yield


class Server:
    """Runs steps through our backend. In each, SGLang's own watermark gets the same logits and must leave the same."""

    def __init__(self):
        self.info = seat(PROMPTS, [own | {"sampling_seed": row} for row, own in enumerate(WISHES)])
        sizes = {"max_num_reqs": len(SLOTS) + 1, "max_contexts_per_req": 64, "vocab_size": VOCAB, "device": "cpu"}
        self.ours, self.theirs = make_watermark_engine(**sizes), make_watermark_engine(**sizes)
        self.pipeline = SamplingPipeline(create_sampler(), self.ours)
        self.texts, self.marked = [list(prompt) for prompt in PROMPTS], []

    def ends(self):
        return torch.tensor([[text[-1], len(text)] for text in self.texts]).T.contiguous()

    def compare(self, ours, theirs):
        assert ours.equal(theirs)
        self.marked.append(ours.isfinite().sum(1) == 1)

    def decode(self, is_prefill=False):
        (last, lengths), info = self.ends(), self.info(is_prefill)
        mode = ForwardMode.EXTEND if is_prefill else ForwardMode.DECODE
        batch = SimpleNamespace(sampling_info=info, forward_mode=mode, seq_lens=lengths, positions=lengths - 1)
        vars(batch).update(req_pool_indices=SLOTS, return_logprob=False, top_logprobs_nums=0, token_ids_logprobs=0)
        output, wanted = LogitsProcessorOutput(next_token_logits=TARGET[last]), biased(TARGET[last])
        tokens = self.pipeline.sample(output, batch, observer=None, graph_token_ids=None)
        with stock_code():
            (step := self.theirs.bind_sample(batch)).apply(wanted, keep_logits=False)
            step.commit(tokens)
        self.compare(output.next_token_logits, wanted)
        for text, token in zip(self.texts, tokens.tolist(), strict=True):
            text.append(token)

    def verify(self, shape):
        (last, lengths), info = self.ends(), self.info(False)
        tree = drafted(last, lengths - 1, *shape)
        given = {"sampling_info": info, "req_pool_indices": SLOTS, "keep_logits": True}
        given["verify_rows"], logits = VerifyRows.tree(tree, full_mask=True), biased(TARGET[tree.draft_token])
        ours, theirs = self.ours.bind_verify(info.watermark), self.theirs.bind_verify(info.watermark)
        marked = ours.apply(logits, **given)
        batch = SimpleNamespace(device="cpu", forward_mode=ForwardMode.TARGET_VERIFY, seq_lens=lengths - 1)
        output = LogitsProcessorOutput(next_token_logits=logits)
        tokens, counts, rows = eagle_utils.eagle_sample(tree, batch, output, marked, info, watermark=True)
        ours.commit(accept := TreeAccept(tokens, counts, rows))
        with stock_code():
            self.compare(marked, theirs.apply(logits, **given))
            theirs.commit(accept)
        for text, own in zip(self.texts, rows, strict=True):
            text += tokens[own[own >= 0].long()].tolist()


def biased(logits):
    logits.view(len(WISHES), -1, VOCAB)[2, :, 5:7] += 80
    return logits


def assert_equals_our_sampler(texts, kind):
    second = {"second_key": KEY_B, "second_key_share": 0.7} if kind == "two keys" else {}
    watermark = ps.Watermark("sglang", KEY, context_width=3, **second)
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), VOCAB, 5, 64, watermark=watermark)
    for row, own in enumerate(WISHES[:5]):
        params = ps.SamplingParams.from_openai(own, seed=row, top_p_over="all")
        slots, wanted = [sampler.add(PROMPTS[row], params)], texts[row][len(PROMPTS[row]) :]
        assert [int(sampler.step(TARGET[sampler.next_inputs(slots)[0]], slots).tokens) for _ in wanted] == wanted, row


@pytest.mark.parametrize("kind", KINDS)
def test_we_mark_the_rows_and_choose_the_tokens_that_sglang_does(kind):
    with configured("portable", **SERVER, **KINDS[kind]):
        server = Server()
        for step in range(16):
            server.decode(is_prefill=not step)
    counts = torch.stack(server.marked).sum(0).tolist()
    assert counts[3:5] == [0, 0] and counts[5] > 0 and counts[0] > 0 and counts[2] < 16
    assert (counts[2] == 0) == (kind == "max_probability")  # One of that request's two tokens is always above a half.
    if kind != "max_probability":
        assert_equals_our_sampler(server.texts, kind)


@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_we_verify_marked_drafts(shape):
    with speculating("portable", **SERVER, **KINDS["two keys"]):
        server = Server()
        server.decode(is_prefill=True)
        for _ in range(6):
            server.verify((1, 4) if shape == "chain" else (3, 9))
    assert any(len(server.texts[row]) > len(PROMPTS[row]) + 7 for row in (0, 1, 5)), "no marked draft was accepted"
    if shape == "chain":  # In a tree, SGLang also leaves a row unmarked if another branch has its context.
        assert_equals_our_sampler(server.texts, "two keys")


@pytest.mark.parametrize("kind", ["two keys", "max_probability"])
def test_the_functions_that_only_cuda_calls_agree_with_sglangs_kernels(kind, monkeypatch):
    """Those run here in Triton's interpreter."""
    libdevice = mend_interpreter(functools.partial(monkeypatch.setattr, raising=False))
    monkeypatch.setattr(textseal_selector, "libdevice", libdevice)
    with configured("portable", **SERVER, **KINDS[kind]):
        server = Server()
        server.decode(is_prefill=True)
        info, width = server.info(False), 3
    rows, top_ks = info.watermark, info.top_ks.clamp(max=30)
    logits = TARGET[torch.arange(len(SLOTS) * width)]

    def results(state):
        plain, drafts = logits[::width].clone(), logits.clone()
        settings = info.temperatures, top_ks, info.top_ps, info.min_ps, rows.keys, *state._dual_key_rows(SLOTS)
        tables = state.token_ids, state.lengths, state.write_positions, state.watermarked_context_hashes
        hashes, _, eligible = state._ensure_context_buffers(len(SLOTS))
        spare, gate = torch.empty(len(logits), dtype=torch.int32), state.max_probability
        textseal_selector.force_watermark_tokens_with_state_triton(
            *(plain, *tables, state.num_watermarked_contexts, SLOTS, rows.context_windows, rows.enabled),
            *(*settings, hashes, eligible, spare, 30, gate),
        )
        numbers = torch.arange(len(logits))
        tokens = textseal_selector.force_speculative_watermark_tokens_triton(
            drafts, numbers * 0x9E3779B, numbers % 6 < 3, *settings, width, 30, spare, gate
        )
        is_used = state.context_history_positions < state.num_watermarked_contexts[:, None]
        return plain, drafts, tokens.long(), state.num_watermarked_contexts, state.watermarked_context_hashes[is_used]

    ours = results(server.ours.state)
    with stock_code():
        assert all(map(torch.equal, ours, results(server.theirs.state)))
    assert ours[0].isinf().any() and ours[1].isinf().any()


def test_only_the_gumbel_watermark_is_allowed_with_our_backend_and_then_on_any_device():
    from sglang.srt.arg_groups.validation_hook import check_watermark_server_args

    def check(**changes):
        arguments = SERVER | {"model_path": "dummy", "device": "npu", "sampling_backend": "portable"} | changes
        check_watermark_server_args(ServerArgs(**arguments))

    check()
    refusals = {
        "requires --device cuda": {"sampling_backend": "pytorch"},
        "does not support custom sampling backends": {"watermark_algorithm": "synthid", "device": "cuda"},
        "PD disaggregation": {"disaggregation_mode": "prefill"},
    }
    for message, changes in refusals.items():
        with pytest.raises(ValueError, match=message):
            check(**changes)


@pytest.mark.parametrize("drafts", [None, "tokens"])
def test_sglangs_detector_finds_our_samplers_mark_in_a_real_models_text(drafts):
    def p_value(text, key=KEY, key_b=KEY_B):
        return WatermarkDetector(key, key_b=key_b).detect_tokens(text, prompt_token_ids=PROMPT).combined.p_value

    marked = text_of(ps.Watermark("sglang", KEY, second_key=KEY_B), drafts)
    found, *others = p_value(marked), p_value(marked, "0x1", "0x2"), p_value(text_of(None))
    print(f"p-values: {found:.2g} marked, {others[0]:.2g} with other keys, {others[1]:.2g} unmarked")
    assert found < 1e-6 and min(others) > 0.01
