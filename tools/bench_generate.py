"""SmolLM2's tokens per second on a CPU, with transformers' sampler and ours: `bench_generate.py FILE [COMMIT]`."""

import sys
import time
from collections import defaultdict
from functools import partial
from itertools import cycle, islice

import torch
import transformers

import portable_sampling as ps
from portable_sampling.engines.transformers import PortableSampling
from portable_sampling_conformance.bench import runner
from portable_sampling_conformance.bench.generation import Generation, Speed, write_generation
from portable_sampling_conformance.reports.files import check_writable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("The capital of France is", "Once upon a time", "def merge(left, right):", "To bake bread, first")
SETTINGS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
#: By batch size, how many tokens of each request are timed in a round.
TOKENS = {1: 24, 32: 12}
ROUNDS, SEED = 3, 7


def with_generate(model, inputs, processors, count):
    """The tokens, and when each column of them was ready."""

    def stamp(input_ids, scores, **_):
        ready.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)

    ready, options = [], {"logits_processor": processors, "stopping_criteria": [stamp]}
    return model.generate(**inputs, **SETTINGS, **options, do_sample=True, max_new_tokens=count)[:, -count:], ready


def with_sampler(model, inputs, ops, count):
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    sampler = ps.Sampler(ops, model.config.vocab_size, len(ids), ids.shape[1] + count)
    prompts = (row[real.bool()].tolist() for row, real in zip(ids, mask, strict=True))
    params = (ps.SamplingParams(**SETTINGS, seed=ps.derive_seed(SEED, row)) for row in range(len(ids)))
    slots = torch.tensor(list(map(sampler.add, prompts, params)))
    positions, cache = (mask.cumsum(dim=1) - 1).clamp(min=0), transformers.DynamicCache(config=model.config)
    tokens, ready = [], []
    for _ in range(count):
        logits = model(ids, mask, positions, cache, logits_to_keep=1).logits[:, -1]
        tokens.append(ids := sampler.step(logits, slots).tokens.view(-1, 1))
        mask, positions = torch.nn.functional.pad(mask, (0, 1), value=1), positions[:, -1:] + 1
        ready.append(time.perf_counter())
    return torch.cat(tokens, dim=1), ready


@torch.no_grad()
def measure(model, inputs, count, rounds, ops) -> list[Speed]:
    """The routes take turns, so that a busy machine slows them alike."""
    model.generation_config.eos_token_id = None  # Every request makes every token.
    routes = {
        "`generate`, with its own sampler": partial(with_generate, model, inputs, []),
        "`generate`, with `PortableSampling`": partial(with_generate, model, inputs, [PortableSampling(SEED, ops=ops)]),
        "a plain loop, with `Sampler`": partial(with_sampler, model, inputs, ops),
    }
    _, adapted, looped = (route(3)[0] for route in routes.values())  # Whatever compiles does so here.
    if not torch.equal(adapted, looped):
        raise RuntimeError(f"the plain loop drew {looped.tolist()}, but `generate` drew {adapted.tolist()}")
    batch, speeds = len(looped), defaultdict(list)
    for name, route in [*routes.items()] * rounds:
        _, ready = route(1 + count)
        speeds[name].append(round(batch * count / (ready[-1] - ready[0]), 2))
    return [Speed(route=name, batch=batch, rounds=tuple(found)) for name, found in speeds.items()]


def main(path: str, commit: str | None = None) -> None:
    check_writable(path)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ops, speeds = ps.select("cpu"), []
    for batch, tokens in TOKENS.items():
        inputs = tokenizer(list(islice(cycle(PROMPTS), batch)), padding=True, return_tensors="pt")
        speeds += measure(model, inputs, tokens, ROUNDS, ops)
    where = runner.heading(ops, "generation", commit or runner.current_commit())
    where.environment.libraries["transformers"] = transformers.__version__
    result = Generation(
        model=MODEL,
        backend=ops.backend,
        hardware=where.hardware,
        commit=where.commit,
        environment=where.environment,
        speeds=tuple(speeds),
    )
    write_generation(path, result)
    for speed in speeds:
        print(f"batch {speed.batch}, {speed.route}: {', '.join(map(str, speed.rounds))} tokens a second")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
