"""One whole GRPO iteration on SmolLM2: sample groups of answers, score them, and update the model."""

import argparse

import torch
from smol_model import NAME, SmolModel
from transformers import AutoModelForCausalLM

import portable_sampling as ps

QUESTIONS = ("Describe the sea.", "What is a lighthouse for?")
PROMPT_ROOM = 64
CLIP = 0.2


def reward(text):
    """A real reward would check the answer. This one prefers short words."""
    return len(text.split()) / max(len(text), 1)


def sample_groups(engine, ops, group_size, max_tokens):
    """Return `group_size` finished requests for each question. Each group shares one pass over its prompt."""
    options = {"max_logprobs": 0, "logprobs_mode": "processed", "sampling_mask": "ids"}
    sampler = ps.Sampler(ops, engine.vocab_size, len(QUESTIONS) * group_size, engine.max_len, seed=0, **options)
    limits = {"max_tokens": max_tokens, "stop_token_ids": [engine.tokenizer.eos_token_id]}
    params, slots = ps.SamplingParams(temperature=0.9, top_p=0.9, logprobs=0, **limits), []
    for question in QUESTIONS:
        prompt_ids = engine.chat(question)
        slots.append(first := sampler.add(prompt_ids, params))
        engine.prefill(first, prompt_ids)
        for _ in range(group_size - 1):
            slots.append(sampler.fork(first))
            engine.copy(first, slots[-1])

    requests, slots = [sampler.request(slot) for slot in slots], torch.tensor(slots, device=ops.device)
    with ps.OutputQueue(sampler) as outputs:  # Side outputs reach the requests only through a queue.
        while not all(request.finish for request in requests):
            outputs.put(sampler.step(engine(*sampler.next_inputs(slots)), slots), requests)
            outputs.get()
    return requests


def advantages_of(rewards, group_size):
    """How much better each answer is than the others to the same question, as [B, 1]."""
    groups = rewards.view(-1, group_size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).view(-1, 1)


def ratios_of(policy, batch):
    """Each token's probability now, divided by its probability when it was sampled. It is 1 for padding."""
    inputs = {"attention_mask": batch.attention_mask, "position_ids": batch.position_ids, "use_cache": False}
    hidden = policy.model(batch.input_ids, **inputs).last_hidden_state[:, batch.predicting]
    logprobs, _ = ps.replay_logprobs(
        hidden, batch.tokens, temperature=batch.temperature, kept_ids=batch.kept_ids, head=policy.lm_head
    )
    return (logprobs - batch.logprobs).exp()


def objective(ratios, advantages, batch):
    """The clipped objective, as a mean over the tokens."""
    terms = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return terms[batch.tokens >= 0].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the default is this machine's accelerator, or else its CPU")
    parser.add_argument("--group-size", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()
    if options.group_size < 2:
        parser.error("--group-size must be at least 2, because the answers in a group are compared with each other")

    # As in an RL framework, an engine generates, and a trainer holds its own copy of the model.
    ops = ps.select(options.device)
    engine = SmolModel(ops.device, len(QUESTIONS) * options.group_size, PROMPT_ROOM + options.max_tokens)
    policy = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(ops.device)
    optimizer = torch.optim.SGD(policy.parameters(), options.learning_rate)

    requests = sample_groups(engine, ops, options.group_size, options.max_tokens)
    texts = [engine.tokenizer.decode(request.tokens, skip_special_tokens=True) for request in requests]
    advantages = advantages_of(torch.tensor([reward(text) for text in texts], device=ops.device), options.group_size)
    for advantage, text in zip(advantages.flatten().tolist(), texts, strict=True):
        print(f"{advantage:+.2f} {text!r}")
    sizes = sorted(len(ids) for request in requests for ids in request.sampling_ids)
    print(f"Kept ids for each token: median {sizes[len(sizes) // 2]}, most {sizes[-1]}")

    batch = ps.pad_requests(requests).to(ops.device)
    ratios = ratios_of(policy, batch)
    print(f"Before the update, the ratios differ from 1 by at most {(ratios - 1).abs().max():.6f}")
    before = objective(ratios, advantages, batch)
    (-before).backward()
    optimizer.step()
    engine.model.load_state_dict(policy.state_dict())  # The next iteration would sample from the new weights.

    with torch.no_grad():
        print(f"The objective went from {before:.4f} to {objective(ratios_of(policy, batch), advantages, batch):.4f}")


if __name__ == "__main__":
    main()
