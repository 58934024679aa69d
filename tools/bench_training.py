"""Compare `replay_logprobs` with plain torch on a CPU, for a forward and a backward pass. See docs/training.md."""

import argparse
import functools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import portable_sampling as ps

VOCAB = 151_936
TEMPERATURE, ENTROPY_BONUS = 0.8, 0.01
KEPT = 64
FORMS = ("whole logits", "head", "head and kept_ids")

Loss = Callable[[Tensor, Tensor], Tensor]


def ours(logits: Tensor, tokens: Tensor, **options: object) -> Tensor:
    logprobs, entropy = ps.replay_logprobs(logits, tokens, temperature=TEMPERATURE, **options)
    return -(logprobs + ENTROPY_BONUS * entropy).sum()


def with_log_softmax(logits: Tensor, tokens: Tensor) -> Tensor:
    logprobs = (logits.float() / TEMPERATURE).log_softmax(1)
    return ENTROPY_BONUS * (logprobs.exp() * logprobs).sum() - logprobs.gather(1, tokens[:, None]).sum()


def losses(compiled: bool) -> dict[str, Loss]:
    """Cross-entropy does less than the others. It has no temperature and no entropy, and keeps the logits' dtype."""
    plain = {"cross_entropy": functools.partial(cross_entropy, reduction="sum"), "log_softmax": with_log_softmax}
    more = {f"{name}, compiled": torch.compile(loss) for name, loss in plain.items() if compiled}
    return {"replay_logprobs": ours, **plain, **more}


def print_times(options: argparse.Namespace) -> None:
    """The ways take turns, so that a change in the machine's load affects them alike. Each keeps its best time."""
    logits = (3 * torch.randn(options.rows or 256, VOCAB)).to(getattr(torch, options.dtype)).requires_grad_()
    tokens, ways = torch.randint(VOCAB, logits.shape[:1]), losses(options.compile)
    clock = time.process_time if options.cpu_time else time.perf_counter
    seconds = dict.fromkeys(ways, float("inf"))
    for _ in range(1 + options.repeats):
        for way, loss in ways.items():
            started = clock()
            torch.autograd.grad(loss(logits, tokens), logits)
            seconds[way] = min(seconds[way], clock() - started)
    for way, each in seconds.items():
        print(f"{way}: {1000 * each:.1f} ms, {each / seconds['replay_logprobs']:.2f} times ours")


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_of(form: str, options: argparse.Namespace) -> str:
    """Measure how far the process's peak memory rises. The process must be new, because that peak never falls."""
    rows, dtype = options.rows or 2048, getattr(torch, options.dtype)
    weight = torch.empty(VOCAB, options.width, dtype=dtype).uniform_(-0.1, 0.1).requires_grad_()
    hidden = torch.randn(rows, options.width, dtype=dtype, requires_grad=True)
    kept_ids = torch.pow(VOCAB, torch.rand(rows, KEPT)).long() - 1  # Low ids are more frequent, as in text.
    ours(hidden[:1], kept_ids[:1, 0], head=weight[:128].detach()).backward()  # This loads the kernels.
    before, started = peak_bytes(), time.process_time()
    if form == "whole logits":
        loss = ours(hidden @ weight.T, kept_ids[:, 0])
    else:
        loss = ours(hidden, kept_ids[:, 0], head=weight, kept_ids=kept_ids if "kept_ids" in form else None)
    loss.backward()
    extra, seconds = peak_bytes() - before - weight.nbytes, time.process_time() - started
    return f"{form}: {extra / 1e6:,.0f} MB beyond the weights and their gradient, {seconds:.1f} s of CPU time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--rows", type=int, help="the number of tokens: 256 for times, and 2,048 for memory")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="also time plain torch under torch.compile")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a machine that is busy")
    parser.add_argument("--memory", nargs="*", choices=FORMS, help="measure the peak memory of these forms, or of all")
    parser.add_argument("--width", type=int, default=896, help="the size of a hidden state, for --memory")
    options = parser.parse_args()
    if options.memory is None:
        print_times(options)
        return
    for form in options.memory or FORMS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(memory_of, form, options).result(), flush=True)


if __name__ == "__main__":
    main()
