"""vLLM as on an Arm CPU without Triton, where it chooses its standalone model runner.

`python vllm_without_triton.py MODEL FILE` writes what `vllm_setups.py` does. Python stands in for the C++ functions
that keep that runner's books. Those of its sampler get no stand-in, so a call of one would fail.
"""

# ruff: noqa: E402 - vLLM reads the platform while it is imported.

import json
import os
import random
import sys

import vllm_on_cpu  # isort: skip

sys.modules["triton"] = None
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from vllm.platforms.interface import CpuArchEnum, Platform

Platform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.ARM)

import vllm_setups
from vllm import _cpu_ops
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu import sampler as cpu_sampler

from portable_sampling.engines.vllm import port_takeover


def stands_in(function):
    setattr(_cpu_ops, function.__name__, function)


def queries(slots, starts):
    """Each request's slot, and the range of its tokens in the batch."""
    return zip(slots.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


@stands_in
def gather_block_table_cpu(table, output, slots, num_blocks, num_rows):
    output[: len(slots)] = table[slots]


@stands_in
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, is_enabled, padding):
    mapping.fill_(padding)
    for slot, start, end in queries(slots, starts):
        own = positions[start:end]
        mapping[start:end] = table[slot, own // block_size] * block_size + own % block_size


@stands_in
def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, history, prefill_lengths, computed):
    for slot, start, end in queries(slots, starts):
        if computed[slot] < prefill_lengths[slot]:
            input_ids[start:end] = history[slot, computed[slot] :][: end - start]


@stands_in
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, start, end) in enumerate(queries(slots, starts)):
        positions[start:end], lengths[row] = computed[slot] + torch.arange(end - start), computed[slot] + end - start


@stands_in
def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_tokens, starts, lengths, prefill_lengths, *_):
    last_rows = starts[1 : len(slots) + 1].long() - 1
    is_decoding = lengths[: len(slots)] > prefill_lengths[slots]
    input_ids[last_rows[is_decoding]] = last_tokens[slots[is_decoding], 0].int()
    return last_rows


@stands_in
def get_prompt_logprobs_token_ids_cpu(num_tokens, starts, slots, computed, history):
    return torch.cat(
        [history[slot, computed[slot] + 1 :][: end - start] for slot, start, end in queries(slots, starts)]
    )


@stands_in
def post_update_cpu(slots, computed, last_tokens, counts, tokens, num_sampled, num_rejected, starts, history, lengths):
    """It also insists on the dtypes and the tokens that the C++ function can take."""
    assert (tokens.dtype, num_sampled.dtype, num_rejected.dtype) == (torch.int64, torch.int32, torch.int32)
    assert counts is None and tokens.min() >= 0
    for row, (slot, start, end) in enumerate(queries(slots, starts)):
        if num_sampled[row]:
            last_tokens[slot] = history[slot, lengths[slot]] = tokens[row, 0]
            lengths[slot] += 1
        computed[slot] += end - start - num_rejected[row]


def random_requests(count):
    choices = {
        "temperature": [0.6, 1.0, 1.7],
        "top_k": [1, 4, 30, 1000],
        "top_p": [1.0, 0.3, 0.8, 0.95],
        "min_p": [0.0, 0.0, 0.02, 0.3],
        "repetition_penalty": [1.0, 1.5, 0.2],
        "frequency_penalty": [0.0, 1.0, -2.0],
        "presence_penalty": [0.0, -2.0],
    }
    chance = random.Random(0)
    settings = ({name: chance.choice(values) for name, values in choices.items()} for _ in range(count))
    return {number: (f"Number {number}", own | {"logprobs": 1}) for number, own in enumerate(settings)}


def rows_that_match_vllms_own_stages(model):
    """Run random settings. In every step, compare the kept tokens and the log-probabilities with `CPUSampler`'s."""
    options = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    llm = vllm_on_cpu.start(model, kernel_config={"enable_jit_warmup": True}, **options)  # That makes up requests.
    vllm_on_cpu.runner_of(llm)._dummy_sampler_run(torch.zeros(2, 128))
    stand_in, draw, matches = vllm_on_cpu.runner_of(llm).sampler, port_takeover._Sampler.__call__, []
    del stand_in.add_request  # vLLM's own sampler now hears of the requests too.
    cpu_sampler.apply_top_k_top_p = lambda logits, k, p, **_: apply_top_k_top_p_pytorch(logits, k, p)

    def compare(self, logits, batch):
        rows = batch.positions[batch.logits_indices], batch.input_ids[batch.logits_indices], batch.expanded_local_pos
        slots = batch.expanded_idx_mapping, batch.idx_mapping, batch.idx_mapping_np
        theirs, ours = self.apply_sampling_params(logits, *slots, *rows, None).log_softmax(1), draw(self, logits, batch)
        masks, (ids, logprobs, *_) = ours.sampling_mask_tensors.tolists(), ours.logprobs_tensors
        for row, wanted in enumerate(theirs):
            kept = masks[0][masks[1][row] : masks[1][row + 1]].tolist()
            is_close = torch.allclose(logprobs[row], wanted[ids[row]], atol=1e-4)
            matches.append(is_close and kept == wanted.isfinite().nonzero().flatten().tolist())
        return ours

    port_takeover._Sampler.__call__ = compare
    vllm_on_cpu.generate(llm, random_requests(48))
    return matches


if __name__ == "__main__":
    model, path = sys.argv[1:]
    # Few tokens in a step split the prompts into chunks, and few blocks of the cache make vLLM preempt requests.
    llm = vllm_on_cpu.start(model, max_num_batched_tokens=12, block_size=32, num_gpu_blocks_override=5)
    scheduler, preempted = llm.llm_engine.engine_core.engine_core.scheduler, []
    preempt = scheduler._preempt_request
    scheduler._preempt_request = lambda request, *a, **k: preempted.append(request) or preempt(request, *a, **k)
    results = vllm_setups.results_of(llm, features=True)
    facts = {"runner": type(vllm_on_cpu.runner_of(llm)).__name__, "preemptions": len(preempted)}
    facts["marked"] = vllm_setups.marked_tokens(model)
    with open(path, "w") as file:
        json.dump(results | facts | {"matches": rows_that_match_vllms_own_stages(model)}, file)
