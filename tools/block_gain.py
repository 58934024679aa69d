"""Print how many drafts block and token verification accept, with SmolLM2-135M drafting for SmolLM2-360M.

One decode loop makes the drafts. Both methods then judge the same drafts under many seeds, so that their difference has
little noise. It takes about a minute, and the result does not depend on the machine's load.
"""

import runpy
from pathlib import Path

import torch

import portable_sampling as ps

SmolModel = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / "smol_model.py"))["SmolModel"]

PROMPTS = (
    "Tell me a story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Plan a three-day trip to Lisbon.",
    "What are the pros and cons of remote work?",
    "Write a poem about winter.",
    "How does a vaccine work?",
    "Draft an email that asks for a meeting.",
)
DRAFTS, STEPS, SEEDS, MAX_LEN = 8, 20, 8, 256
COUNTS = (2, 4, DRAFTS)


def accepted(ops: ps.Ops, given: dict[str, torch.Tensor], count: int, block: bool) -> torch.Tensor:
    """For each request, the mean number of its first `count` drafts that are accepted."""
    shorter = {"drafts": given["drafts"][:, :count], "draft_logits": given["draft_logits"][:, :count]}
    seeds = (given["seeds"] + 1000 * turn for turn in range(SEEDS))
    made = [ops.rejection_sample(**given | shorter | {"seeds": each}, block=block)[1] for each in seeds]
    return torch.stack(made).float().mean(dim=0) - 1


@torch.inference_mode()
def main() -> None:
    ops, batch = ps.select("cpu"), len(PROMPTS)
    drafter, target = (
        SmolModel("cpu", batch, MAX_LEN, f"HuggingFaceTB/SmolLM2-{size}-Instruct") for size in ("135M", "360M")
    )
    sampler = ps.Sampler(ops, target.vocab_size, batch, MAX_LEN, max_drafts=DRAFTS, verification="block")
    for seed, prompt in enumerate(map(target.chat, PROMPTS)):
        slot = sampler.add(prompt, ps.SamplingParams(seed=seed))
        drafter.prefill(slot, prompt)
        target.prefill(slot, prompt)

    slots, state = torch.arange(batch), sampler.state
    rows, row_starts = slots.repeat_interleave(DRAFTS + 1), torch.arange(batch + 1) * (DRAFTS + 1)
    results: dict[tuple[int, bool], list[torch.Tensor]] = {}
    for _ in range(STEPS):
        token, position, _ = sampler.next_inputs(slots)
        tokens, logits = [], []
        for step in range(DRAFTS + 1):  # The last turn only fills the drafter's cache.
            logits.append(drafter(token, position + step, slots))
            token = ops.gumbel_sample(
                logits[-1], slots, state.temperature, state.seeds, position + 1 + step, drafting=True
            )
            tokens.append(token)
        run = {"drafts": torch.stack(tokens[:-1], dim=1), "row_starts": row_starts}
        inputs = sampler.next_inputs(rows, **run)
        run |= {"logits": target(*inputs), "slots": rows, "draft_logits": torch.stack(logits[:-1], dim=1)}
        given = run | {"temperature": state.temperature, "seeds": state.seeds, "positions": inputs[1]}
        for key in ((count, block) for count in COUNTS for block in (False, True)):
            results.setdefault(key, []).append(accepted(ops, given, *key))
        sampler.step(**run)

    for count in COUNTS:
        by_token, by_block = (torch.cat(results[count, block]) for block in (False, True))
        error = (by_block - by_token).std() / len(by_token) ** 0.5
        gain = by_block.mean() - by_token.mean()
        print(
            f"{count} drafts: token {by_token.mean():.2f}, block {by_block.mean():.2f}, gain {gain:.2f} ± {error:.2f}"
        )


if __name__ == "__main__":
    main()
