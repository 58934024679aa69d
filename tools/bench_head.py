"""Measure drawing from hidden states on real models. docs/output-layer.md shows the results."""

import argparse
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import torch

import portable_sampling as ps
from portable_sampling_conformance.bench import output_layer, runner
from portable_sampling_conformance.bench.output_layer import Comparison
from portable_sampling_conformance.reports.files import check_writable

SMALL, LARGER, GPT2 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "distilbert/distilgpt2",
)
PROMPTS = (
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "What is 17 times 23? Show your work.",
    "Suggest a dinner that takes twenty minutes.",
    "Summarize the causes of the French Revolution.",
    "Write a poem about autumn.",
    "Draft an email that asks for a day off.",
)
STATES_PER_PROMPT, BATCHES = 32, (1, 8, 32, 256)
#: The models and batch sizes whose tokens a second are measured, and the steps of one round.
GENERATIONS, STEPS_PER_ROUND = ((SMALL, 1), (SMALL, 32), (GPT2, 1)), 4
SETTING = "top-k and top-p"


def load(name: str, batch: int):
    """The model in float32, and a batch of prompts for it."""
    import transformers  # A GPU machine that gets its layer from a file may not have it.

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts, tokenizer.pad_token = list(islice(cycle(PROMPTS), batch)), tokenizer.eos_token
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return model, tokenizer(texts, padding=True, return_tensors="pt")


def decode(model, inputs, ops, params, steps: int, layer: ps.OutputLayer | None) -> Iterator[tuple[torch.Tensor, ...]]:
    """A plain decode loop, which yields each step's hidden states and tokens."""
    ids, mask, cache = inputs["input_ids"], inputs["attention_mask"], None
    sampler = ps.Sampler(ops, model.config.vocab_size, len(ids), ids.shape[1] + steps, seed=0)
    slots = torch.tensor([sampler.add(row[real.bool()].tolist(), params) for row, real in zip(ids, mask, strict=True)])
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    for _ in range(steps):
        body = model.base_model(ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True)
        hidden, cache = body.last_hidden_state[:, -1], body.cache
        if layer is None:
            ids = sampler.step(model.lm_head(hidden), slots).tokens
        else:
            ids = sampler.step(hidden, slots, head=layer).tokens
        mask, positions = torch.nn.functional.pad(mask, (0, 1), value=1), positions[:, -1:] + 1
        yield hidden, ids


def layer_of(name: str) -> dict:
    """A model's output layer, and hidden states of its own answers in a random order."""
    model, inputs = load(name, len(PROMPTS))
    steps = decode(model, inputs, ps.select("cpu"), ps.SamplingParams(temperature=0.8), STATES_PER_PROMPT, None)
    states = torch.cat([hidden for hidden, _ in steps])
    order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
    return {"model": name.partition("/")[2], "weight": model.lm_head.weight.detach(), "states": states[order]}


def compare_generation(name: str, model, inputs, ops, rounds: int) -> Comparison:
    """The two loops take turns after every token, so that a busy machine slows them alike."""
    params, steps = output_layer.settings(model.config.vocab_size)[SETTING], 2 + rounds * STEPS_PER_ROUND
    layer = ps.OutputLayer(ops, model.lm_head)
    loops = [decode(model, inputs, ops, params, steps, head) for head in (None, layer)]
    times, tokens = torch.zeros((steps, 2), dtype=torch.float64), [[], []]
    for step in range(steps):
        for route in (0, 1) if step % 2 else (1, 0):
            began = time.perf_counter()
            tokens[route].append(next(loops[route])[1])
            times[step, route] = (time.perf_counter() - began) * 1e6
    if not torch.equal(*(torch.cat(each[:STEPS_PER_ROUND]) for each in tokens)):
        raise RuntimeError("the two loops drew different tokens")
    by_round = times[2:].unflatten(0, (rounds, -1)).mean(1).tolist()  # The first two steps read the prompt and compile.
    return Comparison.of(by_round, name.rpartition("/")[2], "float32", SETTING, len(inputs["input_ids"]))


def comparisons(options: argparse.Namespace, ops: ps.Ops) -> Iterator[Comparison]:
    if options.scope == "generation":
        for name, batch in GENERATIONS:
            yield compare_generation(name, *load(name, batch), ops, options.rounds)
        return
    dtypes = (torch.float32, torch.bfloat16) if ops.device.type == "cpu" else (torch.bfloat16,)
    for saved in map(torch.load, options.layer) if options.layer else map(layer_of, (SMALL, LARGER)):
        for dtype in dtypes:
            weight, states = (saved[name].to(ops.device, dtype) for name in ("weight", "states"))
            yield from output_layer.compare_steps(ops, saved["model"], weight, states, options.batch, options.rounds)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("scope", choices=("steps", "generation", "save-layer"), help="what to time, or else save a file for --layer")
    add("file", type=Path, help="where to write the result")
    add("--device", default="cpu", help="for steps (default: %(default)s)")
    add("--layer", action="append", metavar="FILE", help="for steps: use this saved layer, and download no model")
    add("--batch", type=int, nargs="+", default=BATCHES, metavar="N", help="for steps (default: %(default)s)")
    add("--rounds", type=int, default=24, metavar="N", help="default: %(default)s")
    add("--commit", help="the commit to record (default: the checkout's)")
    options = parser.parse_args()
    if options.rounds < 2 or not all(1 <= batch <= len(PROMPTS) * STATES_PER_PROMPT for batch in options.batch):
        parser.error(f"--rounds must be at least 2, and --batch from 1 to {len(PROMPTS) * STATES_PER_PROMPT}")
    check_writable(options.file)
    if options.scope == "save-layer":
        saved = layer_of(LARGER)
        options.file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(saved | {name: saved[name].bfloat16() for name in ("weight", "states")}, options.file)
        return
    ops = ps.select(options.device if options.scope == "steps" else "cpu")
    if ops.evidence != "device":
        parser.error(f"only a real device can be timed, and this one is {ops.evidence}")
    where, found = runner.heading(ops, options.scope, options.commit or runner.current_commit()), ()
    names = {name: getattr(where, name) for name in ("backend", "hardware", "created", "commit", "environment")}
    for each in comparisons(options, ops):
        found += (each,)  # A run that is stopped keeps what it has.
        output_layer.write_layer_speed(
            options.file, output_layer.LayerSpeed(scope=options.scope, comparisons=found, **names)
        )
        gain = f"{each.whole / each.screened:.2f} times quicker ({each.low:.2f} to {each.high:.2f})"
        print(f"{each.model}, {each.dtype}, {each.setting}, batch {each.batch}: {gain}", flush=True)


if __name__ == "__main__":
    main()
