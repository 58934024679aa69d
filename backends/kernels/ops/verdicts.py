"""What rejection sampling's kernels tell each other about each draft, and block verification's use of it."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.blocks import own_jobs
from ..common.drafts import RUN
from ..common.launch import kernel
from ..common.scalars import BANNED, weight
from ..sample.summary import mass_of_tiles, summary_of, tiles_in

# A draft's verdict. USUAL ends the run with the row's usual draw.
ACCEPTED = constexpr(0)
REFUSED = constexpr(1)
USUAL = constexpr(2)

# The floats that are kept for each draft. The target has three, and then the drafter: the best logit, the temperature
# and 1 / total mass.
DRAFTER = constexpr(3)
LOG_RATIO = constexpr(6)  # The logarithm of p(d) / q(d).
UNIFORM = constexpr(7)  # The random number that tests the draft. It is 0 if the draft is not tested.
SCALES = constexpr(8)


@triton.jit
def probability(x: tensor, scales: tensor) -> tensor:
    """`scales` points to the target's or the drafter's three floats."""
    return weight(x, tl.load(scales), tl.load(scales + 1)) * tl.load(scales + 2)


@triton.jit
def first_stop(verdicts: tensor, request: tensor, max_drafts: tensor) -> tuple[tensor, tensor]:
    """How many drafts were accepted, and whether the next was refused."""
    lane = tl.arange(0, RUN)
    verdict = tl.load(verdicts + request * max_drafts + lane, mask=lane < max_drafts, other=USUAL)
    first = tl.min(tl.where(verdict == ACCEPTED, 2 * RUN, 2 * lane + (verdict == REFUSED).to(tl.int32)))
    return first >> 1, (first & 1) != 0


@triton.jit
def _after_draft(log_weight: tensor, own_scales: tensor) -> tensor:
    """The logarithm of a block's weight, once a draft has joined it."""
    product = log_weight + tl.load(own_scales + LOG_RATIO)
    return tl.where(product > BANNED, tl.where(product < 0, product, 0.0), BANNED)  # -inf and inf give -inf too.


@triton.jit
def _weigh_block(scales: tensor, max_drafts: tensor, step: tensor) -> tuple[tensor, tensor, tensor]:
    """For one request's `scales`: the size of its block, the weight before `step`, and whether all of it passes."""
    size, log_weight, before, last_uniform = 0, 0.0, 0.0, 0.0
    for at in range(max_drafts):
        uniform = tl.load(scales + at * SCALES + UNIFORM)
        if (size == at) & (uniform > 0):
            before = tl.where(at == step, log_weight, before)
            size, log_weight, last_uniform = at + 1, _after_draft(log_weight, scales + at * SCALES), uniform
    return size, tl.exp(before), last_uniform < tl.exp(log_weight)


@triton.jit
def residual_of(
    number: tensor, verdicts: tensor, scales: tensor, max_drafts: tensor, block: tensor
) -> tuple[tensor, tensor, tensor]:
    """The request and the step of a residual, and the weight of the target in it. That is -1 if it is not needed.

    Token verification has one residual for each request, that of its first refused draft. Block verification has one
    for each draft.
    """
    request, step, share = number, 0, 1.0
    if block != 0:
        request, step = number // max_drafts, number % max_drafts
        size, share, passes = _weigh_block(scales + request * max_drafts * SCALES, max_drafts, step)
        is_needed = tl.load(scales + number * SCALES + UNIFORM) > 0
        if step < size:
            # A run can end before this draft only if the draft before it passes, and that has a chance of at most w.
            earlier_uniform = tl.load(scales + (number - tl.minimum(step, 1)) * SCALES + UNIFORM)
            is_needed = (passes == 0) & ((step == 0) | (earlier_uniform < share))
        share = tl.where(is_needed, share, -1.0)
    else:
        step, refused = first_stop(verdicts, number, max_drafts)
        share = tl.where(refused, 1.0, -1.0)
    return request, step, share


@kernel()
def judge_blocks(
    jobs: tensor,
    vocab: tensor,
    max_drafts: tensor,
    scales: tensor,
    residuals: tensor,
    verdicts: tensor,
    CHUNK: constexpr,
    LOOPS: constexpr,
) -> None:
    """Replace the verdicts on each request's block."""
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for request in range(tl.program_id(0), jobs_end, jobs_step):
        own = scales + request * max_drafts * SCALES
        size, _, passes = _weigh_block(own, max_drafts, 0)
        accepted, log_weight = tl.where(passes, size, 0), 0.0
        for step in range(1, tl.where(passes, 0, size)):
            log_weight = _after_draft(log_weight, own + (step - 1) * SCALES)
            share, uniform = tl.exp(log_weight), tl.load(own + (step - 1) * SCALES + UNIFORM)
            if uniform < share:
                summary = summary_of(residuals, vocab, request * max_drafts + step)
                residual = mass_of_tiles(summary, tiles_in(vocab), BANNED, 0.0, 1.0, CHUNK)
                accepted = tl.where(uniform * (residual + (1.0 - share)) < residual, step, accepted)
        lane = tl.arange(0, RUN)
        tl.store(verdicts + request * max_drafts + lane, tl.where(lane < accepted, ACCEPTED, REFUSED), mask=lane < size)
