"""vLLM drawing from hidden states, in a process of its own: `python vllm_head.py MODEL FILE` writes what it saw."""

import json
import sys
from unittest import mock

import vllm_on_cpu  # isort: skip

from vllm_requests import COMPARED, NGRAM, RULED, SEEDED

from portable_sampling.engines.vllm import output_layer

FIRST = dict(list(SEEDED.items())[:2])


def compare(llm, requests):
    """The results with the layer and with vLLM's own logits, and how many true logits the layer gave each row."""
    counts = []

    def counting(method, hidden):
        counts.extend((((result := screen(hidden)) - method(hidden)).abs() < 1e-3).sum(1).tolist())
        return result

    state = vllm_on_cpu.runner_of(llm).model_state
    screen, own = state.compute_sample_logits, state.compute_sample_logits.__wrapped__
    with mock.patch.object(state, "compute_sample_logits", lambda hidden: counting(own, hidden)):
        ours = vllm_on_cpu.generate(llm, requests)
    with mock.patch.object(state, "compute_sample_logits", own):
        return {"ours": ours, "theirs": vllm_on_cpu.generate(llm, requests), "true logits": counts}


def reasons_to_stay_off(llm):
    """The line that each kind of unsuitable model gets."""
    runner, lines = vllm_on_cpu.runner_of(llm), {}
    model, compute = runner.model, runner.model.compute_logits
    changes = {
        "LoRA": mock.patch.object(runner.vllm_config, "lora_config", object()),
        "sharded": mock.patch.object(runner.vllm_config.parallel_config, "tensor_parallel_size", 2),
        "quantized": mock.patch.object(model.lm_head, "quant_method", mock.Mock(wraps=model.lm_head.quant_method)),
        "soft cap": mock.patch.object(model.logits_processor, "soft_cap", 30.0),
        "scaled states": mock.patch.object(model, "compute_logits", lambda hidden: compute(hidden / 2)),
        "edited logits": mock.patch.object(model, "compute_logits", lambda hidden: compute(hidden).add_(1)),
    }
    for name, change in changes.items():
        with change, mock.patch.object(output_layer.logger, "info") as info:
            output_layer.adopt(vllm_on_cpu.worker_of(llm))
        lines[name] = [call.args[0] % call.args[1:] for call in info.call_args_list]
    return lines


if __name__ == "__main__":
    model, path = sys.argv[1:]
    llm = vllm_on_cpu.start(model, speculative_config=dict(NGRAM))
    results = {"features": compare(llm, COMPARED | RULED | SEEDED)}
    runner = vllm_on_cpu.runner_of(llm)
    runner.model.lm_head.weight.data.neg_()
    runner.on_target_weights_replaced()
    results["reloaded"] = compare(llm, FIRST)
    # Nobody tells vLLM of this write, which makes one unlikely token the likeliest for many hidden states.
    runner.model.lm_head.weight.data[4242] *= 50
    results["one row written"] = compare(llm, FIRST)
    results["reasons"] = reasons_to_stay_off(llm)
    with open(path, "w") as file:
        json.dump(results, file)
