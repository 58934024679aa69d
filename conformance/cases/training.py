"""The two passes of `replay_logprobs`."""

import math

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, LARGEST, in_vocabulary
from portable_sampling.ops.tensors import words_for
from portable_sampling.ops.training import divisor_of, kept_logits, replay_forward, row_scores

from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import vary
from ..harness.matching import LOGPROBS, Comparison, Tolerance, allow
from ..harness.placement import Placement
from ..harness.standard import arguments_of, cover
from ..inputs.batches import INF, NAN, Batch, Shape
from ..inputs.exact import logs

_ENTROPY = Tolerance(1e-4, 1e-5, "a float32 sum of terms of up to 14 nats")
_EXACT = Tolerance(0, 0, "a maximum is one of the logits")
#: The error that an element of the gradient may have, as a share of the terms that are added up in it. An exponential
#: magnifies the rounding of its argument up to 80-fold.
_GRADIENT_ERROR = 5e-5
#: A smaller probability may count as 0.
_NEGLIGIBLE = 1e-29


def _match_forward(comparison: Comparison) -> None:
    results = zip((LOGPROBS, _ENTROPY, _EXACT, LOGPROBS), comparison.got.result, comparison.wanted.result, strict=True)
    for place, (tolerance, got, wanted) in enumerate(results):
        # Beside a logit of +inf, a log-probability is at the edge of float32, and may round either way.
        lowest = BANNED if place else -LARGEST
        wrong = tolerance.misses(got.clamp(min=lowest), wanted.clamp(min=lowest))
        comparison.fail_on(f"result[{place}]", wrong, got, wanted, tolerance.reason)


def _term_sizes(given: Arguments, row: int) -> Tensor:
    """For each element of a row's gradient, the sum of the magnitudes of its terms. They may cancel each other."""
    names = "row_temperature", "best", "log_mass", "entropies", "logprob_gradient", "entropy_gradient"
    temperature, best, log_mass, entropy, of_logprob, of_entropy = (float(given[name][row]) for name in names)
    scores = row_scores(kept_logits(given["logits"], given.get("mask"), row), best, temperature)
    probabilities = (scores - log_mass).exp() + (scores > BANNED) * _NEGLIGIBLE / _GRADIENT_ERROR
    sizes = probabilities * (abs(of_logprob) + abs(of_entropy) * (entropy + log_mass - scores.clamp(min=-200)))
    if (token := int(given["tokens"][row])) < len(sizes):
        sizes[token] += abs(of_logprob)
    return sizes / divisor_of(temperature)


def _match_backward(comparison: Comparison) -> None:
    given, got, wanted = comparison.given, comparison.got.arguments["gradient"], comparison.wanted.arguments["gradient"]
    kind, wrong = torch.finfo(got.dtype), got != wanted
    is_finite = (given["logprob_gradient"] + given["entropy_gradient"]).isfinite()
    for row in (wrong.any(1) & (given["tokens"] >= 0)).nonzero().flatten().tolist():
        if is_finite[row]:
            ours, theirs = (each[row].double().clamp(kind.min, kind.max) for each in (wanted, got))
            # Some chips flush float32's subnormal numbers to 0.
            rounding = kind.eps * (ours.abs() + kind.tiny) + torch.finfo(torch.float32).tiny
            wrong[row] = ~((theirs - ours).abs() <= rounding + _GRADIENT_ERROR * _term_sizes(given, row))
        else:
            wrong[row] = False
    comparison.fail_on("gradient", wrong, got, wanted, "beyond the rounding of its terms")
    for row in (~is_finite & in_vocabulary(given["tokens"], got.shape[1])).nonzero().flatten().tolist():
        token = int(given["tokens"][row])
        wrong[row, token] = got[row, token].isfinite()
    comparison.fail_on("gradient", wrong, got, wanted, "an incoming gradient that is not finite must show")


def _by_row(batch: Batch, name: str, usual: tuple[float, ...], *garbage: float) -> Tensor:
    return batch.spoiled(name, batch.random(name).deal(usual, batch.shape.rows), *garbage)


def _forward_arguments(batch: Batch) -> Arguments:
    """With garbage, the mask is wider or narrower than the vocabulary."""
    shape, random = batch.shape, batch.random("row masks")
    words = words_for(shape.vocab) + shape.garbage * (2 if shape.index_dtype == torch.int32 else -1)
    plain = random.choice([-1, -1, 0, 0, -(2**31)], shape.rows, words)
    turn = torch.arange(shape.rows).flip(0)
    tokens = batch.tokens.masked_fill(turn % 7 == 2, -100).masked_fill(turn % 7 == 5, shape.vocab)
    return {
        "tokens": tokens,
        "row_temperature": _by_row(batch, "temperature", (1.0, 0.7, 0.0, 0.3, 1.3, 2.0), NAN, -1.0, INF, 9e-6, 1e20),
        "mask": torch.where(random.chance(0.5, shape.rows, words), random.words(shape.rows, words), plain).int(),
    }


def _backward_arguments(batch: Batch) -> Arguments:
    forward = _forward_arguments(batch)
    _, entropies, best, log_mass = replay_forward(**batch.arguments("replay_forward", **forward))
    return forward | {
        "entropies": entropies,
        "best": best,
        "log_mass": log_mass,
        "logprob_gradient": _by_row(batch, "of logprobs", (1.0, -0.37, 0.0, 2.3, -1.1), NAN, INF, -INF),
        "entropy_gradient": _by_row(batch, "of entropies", (0.0, 0.013, -0.7, 1.0), NAN, INF),
        "gradient": torch.full_like(batch.logits, 3),
    }


allow("replay_forward", tolerance=_ENTROPY, matcher=_match_forward)
allow("replay_backward", matcher=_match_backward)
vary("row_temperature", slight=(1.00005, 0.99995, 5e-5, 0.004), strong=(0.05, 9.1, 100.3))
vary("logprob_gradient", "entropy_gradient", slight=(5e-5, -3e-7, 0.005), strong=(300.7, -1000.1))
cover("replay_forward", _forward_arguments)
cover("replay_backward", _backward_arguments)

_TEMPERATURE = 0.5
_ROW = [_TEMPERATURE * value for value in logs([0.5, 0.25, 0.25, 9.0])]


def _known_rows(tokens: list[int]) -> Arguments:
    """In each row, the first three tokens are in the mask and have the probabilities 1/2, 1/4 and 1/4."""
    count = len(tokens)
    return {
        "logits": torch.tensor([_ROW] * count),
        "tokens": torch.tensor(tokens),
        "row_temperature": torch.full((count,), _TEMPERATURE),
        "mask": torch.full((count, 1), 0b0111, dtype=torch.int32),
    }


@case("replay_forward", "hard", "the-temperature-applies-inside-the-mask", quick=True)
def _(context: CaseContext) -> None:
    logprobs, entropies, _, _ = context.check("replay_forward", **_known_rows([1, 3, 4, -100])).result
    context.expect("logprobs", logprobs, [math.log(0.25), BANNED, BANNED, 0], LOGPROBS)
    context.expect("entropies", entropies, [1.5 * math.log(2)] * 3 + [0], LOGPROBS)


@case("replay_forward", "hard", "the-best-logit-keeps-rising")
def _(context: CaseContext) -> None:
    """A kernel that keeps a running maximum must rescale both of its sums each time."""
    ramp = torch.arange(context.vocab(20_001)) / 4096
    given = {"logits": torch.stack([ramp, ramp * 64 - 300]), "tokens": torch.tensor([5, 19_999])}
    context.check("replay_forward", **given, row_temperature=torch.tensor([1.0, 0.6]))


def _known_gradient(context: CaseContext, tokens: list[int], of_logprobs: list[float], dtype: torch.dtype) -> Tensor:
    given = _known_rows(tokens)
    given["logits"] = given["logits"].to(dtype)
    _, entropies, best, log_mass = replay_forward(**given)
    given |= {"entropies": entropies, "best": best, "log_mass": log_mass, "gradient": torch.ones_like(given["logits"])}
    given |= {"logprob_gradient": torch.tensor(of_logprobs), "entropy_gradient": torch.zeros(len(tokens))}
    gradient: Tensor = context.check("replay_backward", **given).arguments["gradient"]
    return gradient


@case("replay_backward", "hard", "a-token-among-other-columns-and-padding", quick=True)
def _(context: CaseContext) -> None:
    gradient = _known_gradient(context, [1, 4, -100], [1.0, 1.0, NAN], torch.float32)
    context.expect("gradient", gradient, [[-1, 1.5, -0.5, 0], [-1, -0.5, -0.5, 0], [0, 0, 0, 0]], LOGPROBS)


@case("replay_backward", "hard", "an-overflow-reaches-the-loss-scaler")
def _(context: CaseContext) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        _known_gradient(context, [1, 3, 0], [NAN, INF, -INF], dtype)


@case("replay_backward", "hard", "some-columns-of-a-longer-row")
def _(context: CaseContext) -> None:
    batch = Batch(Shape(vocab=context.vocab(1201), rows=context.scaled(24, 3), optional=False), "some columns")
    given = arguments_of("replay_backward", batch)
    context.check("replay_backward", **given | {name: given[name][:, :128] for name in ("logits", "gradient")})


@case("replay_backward", "hard", "32-bit-offsets-gradient")
def _(context: CaseContext) -> None:
    batch = Batch(Shape(vocab=context.vocab(300), rows=4, dtype=torch.bfloat16), "far gradient")
    context.check("replay_backward", Placement(far="gradient"), **arguments_of("replay_backward", batch))
