"""Beam search on SmolLM2, by `fork` and `append`. It gives what transformers does with `early_stopping=True`."""

from smol_model import SmolModel

import portable_sampling as ps

MESSAGE = "What is a lighthouse for? Answer in one short sentence."
BEAMS, MAX_TOKENS, MAX_LEN = 3, 24, 80


def best_continuations(model, sampler, beams):
    """(score, slot, token), best first. There are twice as many as beams, since some may end the text."""
    input_ids, positions, slots = sampler.next_inputs(list(beams))
    ids, logprobs, _ = sampler.ops.topk_logprobs(model(input_ids, positions, slots), input_ids, 2 * BEAMS)
    candidates = []
    for slot, tokens, values in zip(beams, ids[:, 1:].tolist(), logprobs[:, 1:].tolist(), strict=True):
        candidates += [(beams[slot] + logprob, slot, token) for token, logprob in zip(tokens, values, strict=True)]
    return sorted(candidates, reverse=True)[: 2 * BEAMS]


def beam_search(model, ops, prompt_ids, max_tokens=MAX_TOKENS):
    sampler, end = ps.Sampler(ops, model.vocab_size, 2 * BEAMS, MAX_LEN), model.tokenizer.eos_token_id
    root = sampler.add(prompt_ids)
    model.prefill(root, prompt_ids)
    beams, finished = {root: 0.0}, []  # Each slot's sum of log-probabilities.
    for length in range(1, max_tokens + 1):
        children = {}
        for rank, (score, slot, token) in enumerate(best_continuations(model, sampler, beams)):
            if token == end or length == max_tokens:
                if rank < BEAMS:
                    finished.append((score / length, [*sampler.request(slot).tokens, token]))
            elif len(children) < BEAMS:
                child = sampler.fork(slot)
                sampler.append(child, [token])
                model.copy(slot, child)
                children[child] = score
        for slot in beams:
            sampler.remove(slot)
        beams = children
        if len(finished) >= BEAMS:
            break
    return max(finished)[1]


def main():
    ops = ps.select()
    model = SmolModel(ops.device, 2 * BEAMS, MAX_LEN)
    print(model.tokenizer.decode(beam_search(model, ops, model.chat(MESSAGE)), skip_special_tokens=True))


if __name__ == "__main__":
    main()
