"""Faults that give right answers in a simple test, and hurt in an engine."""

import torch

from . import wrong


@wrong("apply_min_p/serving/no-host-sync", r"host sync: aten._local_scalar_dense.*serving.py:\d+: if \(a.min_p")
def skips_work_after_asking_the_device(right, a):
    if (a.min_p > 0).any():
        right()


@wrong("apply_min_tokens/serving/no-host-sync", "indexes with a boolean mask")
def writes_through_a_boolean_mask(right, a):
    logits = a.logits.clone()
    right(logits=logits)
    a.logits[logits.isneginf()] = -torch.inf


@wrong("post_update/serving/no-host-sync", "Tensor.tolist reads values back")
def loops_over_requests_on_the_host(right, a):
    for request, _ in enumerate(a.slots.tolist()):
        right(**{name: getattr(a, name)[request, None] for name in ("slots", "tokens", "num_tokens")})


@wrong("bincount/serving/no-host-sync", "aten.nonzero.* has a shape that depends on the data")
def compacts_the_live_slots(right, a):
    right(slots=a.slots[(a.slots >= 0).nonzero()[:, 0]])


@wrong("entropy/serving/no-host-sync", "copies from the host")
def uploads_a_constant_at_every_call(right, a):
    return right() * torch.tensor(1.0, device=a.logits.device)


_BY_ADDRESS = {}


@wrong("apply_temperature/serving/graph-replay", "after replaying .* with other inputs, logits")
def keeps_a_copy_of_the_temperatures(right, a):
    if id(a.temperature) not in _BY_ADDRESS:
        _BY_ADDRESS[id(a.temperature)] = a.temperature, a.temperature.clone()
    right(temperature=_BY_ADDRESS[id(a.temperature)][1])


_OUTPUT = torch.empty(2**14, dtype=torch.int64)


@wrong("gumbel_sample/serving/results-outlive-the-next-call", "after two calls, in the first one's result")
def returns_its_scratch_buffer(right, a):
    return _OUTPUT[: len(a.logits)].copy_(right())


def _kernel(**options):
    from triton import language as tl
    from triton.runtime.interpreter import InterpretedFunction

    def touch(logits, count, BLOCK: tl.constexpr):
        pass

    return InterpretedFunction(touch, **options)


@wrong("topk_logprobs/serving/no-late-compile", r"late compile.*touch with BLOCK = \d+ \(was 3\)", "interpreted")
def k_is_a_compile_time_constant(right, a):
    _kernel(do_not_specialize=["count"])[(1,)](a.logits, len(a.logits), BLOCK=a.k)
    return right()


@wrong("topk_logprobs/serving/no-late-compile", r"late compile.*touch with BLOCK = 64 \(was 32\)", "interpreted")
def k_is_rounded_up_to_a_block(right, a):
    if a.k:
        _kernel(do_not_specialize=["logits", "count"])[(1,)](a.logits.float(), 0, BLOCK=-(-a.k // 32) * 32)
    return right()


@wrong("entropy/serving/no-late-compile", "late compile.* 1 rows.*touch with count = 1 ", "interpreted")
def the_batch_size_is_specialized(right, a):
    _kernel()[(1,)](a.logits, len(a.logits), BLOCK=1)
    return right()
