"""Watermarks: finding each row's mark, and the draws with its noise."""

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.marks import MARK_WORDS, SGLANG, VLLM, marked_uniform
from portable_sampling.ops.rows import BANNED
from portable_sampling.stages.watermark import IN_ALL, IN_OUTPUT, MAX_CONTEXT_WIDTH, NOWHERE

from ..harness import serving
from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.dimensions import vary
from ..harness.small_vocab import arguments, drawn
from ..harness.standard import VARIANTS, cover
from ..inputs.batches import Batch, Shape
from .decode_step import Scene, build, hard
from .distributions import Lab, add_experiment, requests_from

_OP = "mark_rows"
_KEYS = 0x0123_4567_89AB_CDEF, -0x7EDC_BA98_7654_3210
_NAMES = {VLLM: "vllm", SGLANG: "sglang"}

# The marks.


def _build(batch: Batch) -> Arguments:
    """Tokens come from three ids, so that some contexts repeat. The settings follow from the vocabulary's size."""
    given, number = build(batch), batch.shape.vocab
    output = batch.random("output").deal([0, 2, 3, 5, 9, *[batch.shape.history] * 3], batch.num_slots)
    return given | {
        "marked": batch.by_slot("marked", (0, 1, 1, 1, 1), -1, 256, -(2**31)).int(),
        "prompt_lengths": batch.spoiled("prompt", (given["lengths"].long() - output).clamp(min=-1), 2**31 - 1).int(),
        "keys": batch.random("keys").words(2),
        "scheme": VLLM + number % 2,
        "context_width": 2 + number % 3,
        "first_key_share": 0.6,
    }


cover(_OP, _build)
vary("scheme", sglang=SGLANG)
vary("context_width", short=1, large=7)
vary("deduplicate", nowhere=NOWHERE, everywhere=IN_ALL)
vary("max_history", short=5)


def _every_setting(scheme: int, context: CaseContext) -> None:
    for width, deduplicate, max_history in product((1, 3, 5), (NOWHERE, IN_OUTPUT, IN_ALL), (0, 4)):
        settings = {"scheme": scheme, "context_width": width, "deduplicate": deduplicate, "max_history": max_history}
        batch = Batch(Shape(vocab=300, rows=context.scaled(48, 6)), f"marks {settings}")
        context.check(_OP, **batch.arguments(_OP, **_build(batch) | settings))


def _long_histories(scheme: int, context: CaseContext) -> None:
    """Each history's end occurs once before, at some distance. In every second one, that copy's first token differs."""
    distances, length = torch.tensor([70, 256, 257, 1024, 1025, 2000, 2001, 2300]).repeat_interleave(2), 2400
    for width in (4, MAX_CONTEXT_WIDTH):
        history = context.random.integers(0, 50_000, len(distances), length)
        history.scatter_(1, length - distances[:, None] - width + torch.arange(width), history[:, -width:].clone())
        history[torch.arange(1, len(distances), 2), (length - distances - width)[1::2]] += 65_536
        ones = torch.ones(len(distances), dtype=torch.int32)
        tables = {"marked": ones, "seeds": distances, "history": history.int(), "lengths": ones * length}
        given = {"slots": torch.arange(len(distances)), "prompt_lengths": ones, "keys": torch.tensor(_KEYS), **tables}
        got = context.check(_OP, **given, vocab_size=2**17, scheme=scheme, context_width=width, max_history=2000)
        context.expect("the scheme of row ", got.result[:, 0], [0, scheme] * 6 + [scheme] * 4)


for _scheme, _name in _NAMES.items():
    case(_OP, "differential", f"every-setting-{_name}")(partial(_every_setting, _scheme))
    case(_OP, "hard", f"long-histories-{_name}")(partial(_long_histories, _scheme))


def _schemes(scene: Scene, histories: list[list[int]], prompt_lengths: list[int], **settings: int) -> Tensor:
    count = len(histories)
    tables = {"marked": [1] * count, "seeds": torch.arange(count), "prompt_lengths": prompt_lengths}
    got = scene.check(_OP, histories, **tables, keys=torch.tensor(_KEYS), context_width=2, **settings)
    schemes: Tensor = got.result[:, 0]
    return schemes


@hard(_OP, "contexts-at-the-start", quick=True)
def _(scene: Scene) -> None:
    """vLLM waits for a whole context of output. SGLang reads the prompt, and needs only one token."""
    start = partial(_schemes, scene, [[], [1], [1, 2, 3], [1, 2, 3, 4]], [0, 1, 2, 2])
    scene.context.expect("vLLM's scheme of row ", start(scheme=VLLM), [0, 0, 0, VLLM])
    scene.context.expect("SGLang's scheme of row ", start(scheme=SGLANG), [0, SGLANG, SGLANG, SGLANG])


@hard(_OP, "repeats-in-the-prompt")
def _(scene: Scene) -> None:
    """The pair (1, 2) came before position 2, which is in the prompt, just after it, and two tokens after it."""
    repeats = partial(_schemes, scene, [[1, 2, 3, 1, 2]] * 3, [3, 2, 0])
    scene.context.expect("vLLM's scheme of row ", repeats(scheme=VLLM), [VLLM, VLLM, 0])
    scene.context.expect("SGLang's scheme of row ", repeats(scheme=SGLANG), [SGLANG, 0, 0])
    scene.context.expect("with the prompt searched, the scheme of row ", repeats(deduplicate=IN_ALL), [0, 0, 0])


# The draws.

_DRAWS = ("gumbel_sample", "sample", "rejection_sample")
_VARIANTS = (
    *("v1", "v1000", "v4096-peaked-float16", "v4099-flat", "v4099-tied-bfloat16", "v151936-bfloat16"),
    *("v1048576-bfloat16", "strided-bfloat16-int32", "not-finite", "garbage-int64", "empty-batch"),
)


def _marked(op: str, shape: Shape, label: str, **own: object) -> Arguments:
    batch = Batch(shape, f"{op} marked {label}")
    return batch.arguments(op, **own) | {"marks": batch.marks}


def _differential(name: str, context: CaseContext) -> None:
    variant = VARIANTS[name]
    context.check(context.op, variant.placement, **_marked(context.op, variant.sized_for(context), name))


def _with_other_arguments(own: Arguments, context: CaseContext) -> None:
    shape = dataclasses.replace(VARIANTS["v4099-flat"].sized_for(context), rare=True, styles=("broad", "peaked"))
    context.check(context.op, **_marked(context.op, dataclasses.replace(shape, rows=shape.rows + 4), "other", **own))


def _serving(check: Callable[[serving.Make, CaseContext], None], context: CaseContext) -> None:
    check(lambda shape, label: context.nearest(_marked(context.op, shape, label)), context)


_FAR_TOKEN = 8300
#: Under each of these marks, `_FAR_TOKEN` has the largest noise that the scheme can give.
_LUCKIEST = [VLLM, 0, 0, 8_563_156, 0, 0, 0, 0], [SGLANG, 0, 0, 1_057_593_645, 0, 0, 0, 0]


def _luckiest_token(context: CaseContext) -> None:
    """A token about 17 or 23 nats below the best one, and far from it, just wins or just loses."""
    marks = torch.tensor(_LUCKIEST, dtype=torch.int32).repeat_interleave(2, dim=0)
    noise = torch.stack([-(-marked_uniform(mark, torch.tensor([0, _FAR_TOKEN])).log()).log() for mark in marks])
    logits = torch.full((4, context.vocab(_FAR_TOKEN + 9)), BANNED)
    logits[:, 0], logits[:, _FAR_TOKEN] = 3, 3 + 0.5 * (noise[:, 0] - noise[:, 1] + torch.tensor([0.01, -0.01] * 2))
    values = {"logits": logits, "temperature": [0.5] * 4, "marks": marks}
    context.expect(
        "tokens", drawn(context.check(context.op, **arguments(context, context.op, values))), [_FAR_TOKEN, 0] * 2
    )


@case("rejection_sample", "hard", "marked-replacements", quick=True)
def _replacements(context: CaseContext) -> None:
    """Each request's draft is banned. Its replacement is one of many equally likely tokens, so only noise picks it."""
    vocab, marks = context.vocab(700), torch.arange(8 * MARK_WORDS, dtype=torch.int32).view(8, -1)
    marks[:, 0] = torch.tensor([VLLM, VLLM, SGLANG, SGLANG, 0, VLLM, SGLANG, 0])
    values = requests_from(0, 4, rows_each=2) | {
        "logits": torch.zeros(8, vocab).index_fill(1, torch.tensor([5]), BANNED),
        "temperature": torch.ones(4),
        "drafts": torch.full((4, 1), 5),
        "row_starts": torch.arange(0, 9, 2),
        "marks": marks,
    }
    for drafter in ({}, {"draft_logits": (torch.arange(vocab) % 2 * 3.0).repeat(4, 1, 1)}):
        context.check(context.op, **values, **drafter)


for _op in _DRAWS:
    for _name in _VARIANTS:
        case(_op, "differential", f"marked-{_name}", quick=_name == "v1000")(partial(_differential, _name))
    for _check in (serving.no_host_sync, serving.graph_replay, serving.no_late_compile):
        case(_op, "serving", f"marked-{_check.__name__.replace('_', '-')}")(partial(_serving, _check))
for _op, _name, _own in (
    ("gumbel_sample", "scaled-drafts", {"scaled": True, "drafting": True}),
    ("sample", "tree", {}),
    ("rejection_sample", "draft-columns", {}),
    ("rejection_sample", "block", {"block": True}),
):
    case(_op, "differential", f"marked-{_name}")(partial(_with_other_arguments, _own))
for _op in _DRAWS[:2]:
    case(_op, "hard", "marked-luckiest-token", quick=_op == "sample")(_luckiest_token)


def _draws(scheme: int, target: list[float], lab: Lab, first: int, count: int) -> Tensor:
    """Every request has one seed and one position, so that only its context makes its noise."""
    marks = torch.tensor([scheme, 5, 7, 0, 0, 0, 0, 0], dtype=torch.int32).repeat(count, 1)
    marks[:, 3] = first + torch.arange(count)
    values = requests_from(0, count) | dict.fromkeys(("seeds", "positions"), torch.zeros(count, dtype=torch.int64))
    return lab.indices(drawn(lab.run("sample", logits=lab.rows(target, count), marks=marks, **values)))[:, None]


_TARGET = [0.4, 0.3, 0.2, 0.1]
_OUTCOMES: dict[tuple[int, ...], float] = {(token,): probability for token, probability in enumerate(_TARGET)}
for _scheme, _name in _NAMES.items():
    add_experiment("sample", f"marked-by-{_name}-follows-the-target", partial(_draws, _scheme, _TARGET), _OUTCOMES)
