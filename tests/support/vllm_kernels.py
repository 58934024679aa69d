"""vLLM's own sampling kernels as a backend, and a run of the cases that apply to them: `make check-vllm-kernels`.

The wrappers do what vLLM's sampler does around its kernels: they drop padding rows and work on a float32 copy.
Each disagreement is listed, with who is right, in vllm_kernels.txt.
"""

import argparse
import contextlib
import importlib
import os
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch
from mended_interpreter import mend_interpreter

import portable_sampling as ps
from portable_sampling.ops.rows import BANNED, GREEDY_BELOW, earlier_drafts, request_rows, run_of
from portable_sampling_conformance.execution.runner import Run
from portable_sampling_conformance.harness.settings import Settings
from portable_sampling_conformance.reports.known_failures import matches
from portable_sampling_conformance.reports.report import write_report
from portable_sampling_conformance.reports.text import render

FOLDER = "VLLM_KERNELS"

# vLLM validates on the host what we guard on the device, and the wrappers sync, copy and compact.
NOT_APPLICABLE = (
    *("*/serving/*", "*/seeded/*", "*/garbage-*", "*/32-bit-offsets-*", "*/most-rows", "*/long-lists"),
    *("sample/*", "*-wide", "*/v1048576-*", "*/v262144", "*/large-batch"),
)
ENGINE_MODULES = (
    *("envs", "sampling_params", "utils.torch_utils", "distributed.parallel_state", "v1.worker.gpu.input_batch"),
    *("v1.worker.gpu.buffer_utils", "v1.worker.gpu.sample.batch_shard"),
    "v1.worker.gpu.sample.logits_processor.interface",
)


def install():
    """Import the kernels' files from an unpacked wheel, with fakes of the engine around them."""
    import triton

    libdevice = mend_interpreter()

    def module(name, **members):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)

    def anything(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else MagicMock()

    root = Path(os.environ[FOLDER])
    for folder, _, _ in os.walk(root / "vllm"):
        module(".".join(Path(folder).relative_to(root).parts), __path__=[folder])
    for name in ENGINE_MODULES:
        module(f"vllm.{name}", __getattr__=anything)
    sys.modules["vllm"].envs = sys.modules["vllm.envs"]
    platform = MagicMock(**{f"is_{name}.return_value": False for name in ("cuda", "cuda_alike", "rocm", "xpu")})
    module("vllm.platforms", current_platform=platform)
    module("vllm.triton_utils", HAS_TRITON=True, triton=triton, tl=triton.language, tldevice=libdevice)
    module("vllm.utils.platform_utils", num_compute_units=lambda *_: 2)
    module("vllm.utils.gpu_sync_debug", gpu_sync_allowed=contextlib.nullcontext)
    module("vllm.v1.outputs", LogprobsTensors=types.SimpleNamespace)
    return VllmKernels()


def theirs(name):
    return importlib.import_module(f"vllm.v1.worker.gpu.{name}")


@contextlib.contextmanager
def editing(logits, live):
    # A spare row on each side, so that a write through an id outside the vocabulary spoils no other case.
    copy = torch.nn.functional.pad(logits[live].float(), (0, 0, 1, 1))[1:-1]
    yield copy
    changed = ~((copy == logits[live]) | (copy.isnan() & logits[live].isnan()))
    logits[live] = torch.where(changed, copy.to(logits.dtype), logits[live])


def their_temperature(temperature):
    return torch.where(temperature >= GREEDY_BELOW, temperature, 0)


def each_row(logits, slots, drafts, row_starts, launch):
    """Each live row as the last of a request whose earlier rows carry its drafts."""
    for row, run in enumerate(earlier_drafts(logits, drafts, row_starts)):
        if slots[row] >= 0:
            with editing(logits, torch.tensor([row])) as copy:
                rows = copy.repeat(len(run) + 1, 1)
                launch(rows, slots[row].repeat(len(rows)), torch.tensor([0, *run]), torch.arange(len(rows)))
                copy.copy_(rows[-1:])


def apply_penalties(logits, slots, repetition, frequency, presence, seen, counts, drafts=None, row_starts=None):
    def launch(*rows):
        theirs("sample.penalties").apply_penalties(*rows, repetition, frequency, presence, seen, counts)

    each_row(logits, slots, drafts, row_starts, launch)


def apply_bad_words(
    logits,
    slots,
    bad_word_ids,
    bad_word_offsets,
    num_bad_words,
    history,
    prompt_lengths,
    lengths,
    drafts=None,
    row_starts=None,
):
    def launch(rows, row_slots, *inputs):
        tables = bad_word_ids, bad_word_offsets, num_bad_words, history, prompt_lengths, lengths
        theirs("sample.bad_words").apply_bad_words(rows, row_slots, *tables, *inputs, int(num_bad_words.max()))

    each_row(logits, slots, drafts, row_starts, launch)


def bincount(slots, history, prompt_lengths, lengths, seen, counts):
    """vLLM's bits cover the prompt only, so a second pass takes the whole history as the prompt."""
    count, live = theirs("sample.penalties").bincount, slots[slots >= 0]
    count(live, history, prompt_lengths, lengths, seen.clone(), counts, history.shape[1])
    count(live, history, lengths, lengths, seen, counts.clone(), history.shape[1])


def bitmask(logits, mask, rows=None):
    rows, starts = torch.arange(len(mask)) if rows is None else rows, torch.arange(len(logits) + 1)
    with editing(logits, starts[:-1]) as copy:
        kernel, mask = theirs("structured_outputs")._apply_grammar_bitmask_kernel, mask.contiguous()
        grid = len(mask), -(-copy.shape[1] // 8192)
        kernel[grid](copy, copy.stride(0), rows, starts, mask, mask.shape[1], copy.shape[1], MASK_STRIDE=1)


def bias_and_minimum(logits, slots, positions, allowed=None, bias=None, minimum=None):
    off = torch.zeros(max([0, *slots.tolist()]) + 1, dtype=torch.int32)
    lengths, count, stops = minimum or (off, off, off[:, None])
    with editing(logits, slots >= 0) as copy:
        theirs("sample.logit_bias").apply_logit_bias(
            *(copy, slots[slots >= 0], positions[slots >= 0] - 1),
            *(allowed or (off, off[:, None])),
            *(bias or (off, off[:, None], off[:, None].float())),
            *(lengths, count, torch.ones_like(count), stops),
            check_all_masked_rows=True,
        )


def apply_logit_bias(logits, slots, bias_ids=None, bias_values=None, num_bias=None, allowed_ids=None, num_allowed=None):
    allowed = None if allowed_ids is None else (num_allowed, allowed_ids)
    bias_and_minimum(logits, slots, slots, allowed, None if bias_ids is None else (num_bias, bias_ids, bias_values))


def apply_min_tokens(logits, slots, positions, min_lengths, stop_ids, num_stop_ids):
    bias_and_minimum(logits, slots, positions, minimum=(min_lengths, num_stop_ids, stop_ids))


def apply_temperature(logits, slots, temperature):
    with editing(logits, slots >= 0) as copy:
        theirs("sample.gumbel").apply_temperature(copy, slots[slots >= 0], their_temperature(temperature))


def cut(logits, slots, temperature, launch):
    """vLLM cuts after it has divided. Only the bans come back."""
    live = (slots >= 0) & (their_temperature(temperature)[slots] > 0)
    if live.any():
        scaled = logits[live].float()
        apply_temperature(scaled, slots[live], temperature)
        launch(scaled, slots[live])
        logits[live] = logits[live].masked_fill(scaled == BANNED, BANNED)


def apply_min_p(logits, slots, temperature, min_p):
    cut(logits, slots, temperature, lambda rows, live: theirs("sample.min_p").apply_min_p(rows, live, min_p))


def apply_top_k_top_p(logits, slots, temperature, top_k=None, top_p=None):
    def launch(rows, live):
        k = None if top_k is None else torch.where(top_k > 0, top_k, rows.shape[1]).clamp(max=rows.shape[1])[live]
        kernels = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
        rows.copy_(kernels.apply_top_k_top_p_triton(rows, k, None if top_p is None else top_p[live]))

    cut(logits, slots, temperature, launch)


def gumbel_sample(logits, slots, temperature, seeds, positions, scaled=False, drafting=False):
    draw = theirs("sample.gumbel").gumbel_sample
    tokens = draw(logits.float(), slots, their_temperature(temperature), seeds, positions - 1, not scaled, drafting)
    return tokens.masked_fill(slots < 0, -1)


def rejection_sample(logits, slots, temperature, seeds, positions, drafts, row_starts, draft_logits=None, scaled=False):
    requests, rows, inputs, steps = [], [], [], []
    for request, owned in enumerate(request_rows(row_starts, len(logits))):
        if owned and slots[owned[0]] >= 0:
            run = run_of(drafts[request], logits.shape[1])[: len(owned) - 1]
            requests.append(request)
            rows += owned[: len(run) + 1]
            inputs += [0, *run]
            steps += range(len(run) + 1)
    tokens = torch.full((len(drafts), drafts.shape[1] + 1), -1)
    if requests:
        target, steps = logits[rows].float(), torch.tensor(steps)
        if not scaled:
            apply_temperature(target, slots[rows], temperature)
        starts, cache = torch.cat([(steps == 0).nonzero()[:, 0], torch.tensor([len(rows)])]), None
        if draft_logits is not None and drafts.shape[1]:
            padding = 0, logits.shape[1] - draft_logits.shape[2]
            values = torch.nn.functional.pad(draft_logits.float(), padding, value=BANNED)
            cache = types.SimpleNamespace(values=values, row_mapping=None)
        sampled, counts = theirs("spec_decode.rejection_sampler_utils").rejection_sample(
            *(target, cache, torch.tensor(inputs), starts, positions[rows] - 1, slots[rows][starts[:-1]], slots[rows]),
            *(steps, their_temperature(temperature), seeds, drafts.shape[1]),
        )
        tokens[requests] = sampled.masked_fill(torch.arange(tokens.shape[1]) >= counts[:, None], -1)
    return tokens, (tokens >= 0).sum(1, dtype=torch.int32)


def token_logprobs(logits, token_ids):
    return theirs("sample.logprob").compute_token_logprobs(logits.float(), token_ids.contiguous())


def topk_logprobs(logits, tokens, k):
    result = theirs("sample.logprob").compute_topk_scores(logits.float(), k, tokens.long())
    return result.logprob_token_ids, result.logprobs, result.selected_token_ranks


WRAPPERS = (
    *(apply_penalties, apply_bad_words, bincount, bitmask, apply_logit_bias, apply_min_tokens, apply_temperature),
    *(apply_min_p, apply_top_k_top_p, gumbel_sample, rejection_sample, token_logprobs, topk_logprobs),
)


class VllmKernels(ps.Backend):
    name = "vllm-kernels"

    def evidence(self, device):
        return "interpreted"

    def implementations(self, device):
        return {wrapper.__name__: wrapper for wrapper in WRAPPERS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an unpacked vLLM wheel")
    parser.add_argument("--case", action="append", default=[])
    parser.add_argument("--draws", type=int, help="for each statistical case; without it they are skipped")
    parser.add_argument("--json")
    options, here = parser.parse_args(), Path(__file__).resolve()
    os.environ |= {FOLDER: options.folder, "TRITON_INTERPRET": "1", "PYTHONPATH": str(here.parent)}
    settings = Settings(
        device="cpu",
        setup=f"{here.stem}:install",
        ops=tuple(wrapper.__name__ for wrapper in WRAPPERS),
        patterns=tuple(options.case),
        known_failures=os.path.relpath(here.with_suffix(".txt")),
        own_stream=True,
        draws=options.draws,
    )
    with contextlib.closing(Run(settings)) as run:
        ids = [case for case in run.ids if not any(matches(case, pattern) for pattern in NOT_APPLICABLE)]
        for case in ids:
            print(case, run.run(case).outcome, file=sys.stderr, flush=True)
        report = run.report(ids)
    if options.json:
        write_report(options.json, report)
    print(render(report))
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
