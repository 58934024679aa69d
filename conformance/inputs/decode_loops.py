"""The arguments that a `Sampler` really passes to each op, recorded from small decode loops on the references.

The loops run as an engine does. Requests join and leave, and their slots are reused. A finished request stays in one
more step, as it does when steps overlap, and a new one first spends a step on its prefill.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import map_tensors
from portable_sampling.ops.rows import pack_bits
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import processed
from portable_sampling.stages.table import STAGES_BY_NAME

from .exact import Random

LOOPS = ("plain", "suffix-drafts", "tree", "draft-model")

_VOCAB, _SLOTS, _DRAFTS, _STEPS = 1200, 4, 3, 14
#: The model's text mostly cycles through these. Some share a word of a bitset, and some lie at the ends.
_WORDS = (1199, 1190, 1185, 0, 31, 640, 127)
_STOP, _OPEN, _CLOSE = 128, _WORDS[1], (_WORDS[5], 900)
_P = functools.partial(ps.SamplingParams, max_tokens=7, stop_token_ids=[_STOP])
_REQUESTS = (
    _P(temperature=0, repetition_penalty=1.3, frequency_penalty=0.4, max_tokens=12),
    _P(temperature=0.8, top_k=20, top_p=0.9, min_tokens=2, stop_token_ids=_WORDS[2:4], presence_penalty=0.5),
    _P(dry_multiplier=0.8, dry_allowed_length=1, dry_sequence_breakers=[31], typical_p=0.9, max_tokens=10),
    _P(temperature=1.2, min_p=0.05, thinking_budget=2, stops_while_thinking=False, logit_bias={_STOP: 5, 0: -2}),
    _P(allowed_token_ids=[5, 7]),  # A grammar leaves it no token.
    _P(no_repeat_ngram_size=3, bad_words=[_WORDS[:2], _WORDS[4:5]], top_n_sigma=3.0, max_tokens=4),
    _P(temperature=0.7, stop_sequences=[_WORDS[3:5]], frequency_penalty=1.0, penalty_last_n=5),
    _P(xtc_probability=0.7, xtc_threshold=0.02, top_p=0.95, temperature_last=True, temperature=1.5, max_tokens=3),
    _P(temperature=0, allowed_token_ids=_WORDS[:2], repetition_stop=(1, 2, 2)),
)


class _Recorder(ps.Backend):
    """The references, which keep a copy of each call's arguments. `sample` calls the single ops."""

    name = "recorder"
    fuses = tuple(STAGES_BY_NAME)

    def __init__(self) -> None:
        self.calls: dict[str, list[Arguments]] = defaultdict(list)
        self._functions = {name: self._recording(name) for name in OPS}

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        return self._functions

    def _recording(self, op: str) -> Callable[..., Any]:
        @functools.wraps(OPS[op].reference)
        def function(**arguments: Any) -> Any:
            given = map_tensors({name: value for name, value in arguments.items() if value is not None}, torch.clone)
            self.calls[op].append(given)
            if op == "sample":
                return self._sample(SampleCall(**arguments))
            result = OPS[op].reference(**arguments)
            if op == "end_step":  # An engine with stops of its own would call `post_update` here.
                slots = given["slots"][given["row_starts"][:-1]] if "row_starts" in given else given["slots"]
                run = {"slots": slots, "tokens": result[0].clone(), "num_tokens": result[1].clone()}
                self.calls["post_update"].append({name: (given | run)[name] for name in OPS["post_update"].kinds})
            return result

        return function

    def _sample(self, call: SampleCall) -> ps.SampleResult:
        logits, state = processed(self._functions, call), call.state
        tables = {"temperature": state.temperature, "seeds": state.seeds}
        draw = self._functions["gumbel_sample"]
        return ps.SampleResult(draw(logits=logits, slots=call.slots, positions=call.positions, **tables))


def _next_words(ids: Tensor, ahead: int = 1) -> Tensor:
    words = torch.tensor(_WORDS)
    return words[((ids[..., None] == words).int().argmax(-1) + ahead) % len(words)]


def _model(ids: Tensor, random: Random) -> Tensor:
    logits = random.bell(len(ids), _VOCAB) * 1.5 - 4
    logits[:, [*_WORDS, _STOP]] += 8
    return logits.scatter(1, _next_words(ids)[:, None], 7.5).bfloat16()


def _grammar(rows: Tensor, random: Random) -> Arguments:
    """Masks for some rows. They allow the text's words, a stretch of the vocabulary, or just one token."""
    ids = torch.arange(_VOCAB)
    kinds = torch.stack(
        [torch.isin(ids, torch.tensor(_WORDS)), ids >= 1100, ids >= 8, ids == 0, (ids > 7) & (ids < 200)]
    )
    return {"mask": pack_bits(kinds[random.integers(0, len(kinds), len(rows))]), "mask_rows": rows}


class _Loop:
    def __init__(self, kind: str, ops: ps.Ops) -> None:
        self.kind, self.ops, self.random = kind, ops, Random(f"decode loop {kind}")
        self.sampler = ps.Sampler(
            ops,
            _VOCAB,
            _SLOTS,
            max_len=20,
            seed=LOOPS.index(kind),
            max_drafts=0 if kind == "plain" else _DRAFTS,
            drafter=ps.SuffixDrafter(ops, max_drafts=_DRAFTS, store_tokens=64) if kind == "suffix-drafts" else None,
            think_start=[_OPEN],
            think_end=_CLOSE,
            think_close=[[_WORDS[6]]],
            max_logit_bias=4,
            max_allowed_token_ids=4,
            max_stop_token_ids=4,
            max_stop_sequence_tokens=6,
            max_bad_word_tokens=6,
            **self._side_outputs(),
        )
        self.waiting = itertools.islice(itertools.cycle(_REQUESTS), 2 * LOOPS.index(kind), None)
        self.running: list[int] = []
        self.finished: set[int] = set()

    def _side_outputs(self) -> dict[str, Any]:
        scores: Arguments = {"max_logprobs": 3, "max_logprob_token_ids": 2, "entropy": True}
        processed = scores | {"logprobs_mode": "processed", "sampling_mask": True}
        return {"plain": scores, "draft-model": processed}.get(self.kind, {})

    def step(self) -> None:
        sampler, random = self.sampler, self.random
        ended = {slot for slot in self.running if sampler.request(slot).finish}
        for slot in sorted(self.finished):
            sampler.remove(slot)
            self.running.remove(slot)
        self.finished = ended - self.finished
        named = list(self.running)
        while sampler.num_free_slots:
            first, length = random.choice(_WORDS, 1), int(random.integers(1, 11))
            prompt = torch.cat([_next_words(first, ahead) for ahead in range(length)])
            self.running.append(sampler.add(prompt.tolist(), next(self.waiting)))
            named.append(-1 if len(prompt) > 6 else self.running[-1])
        slots = torch.tensor(named)[random.permutation(len(named))]
        rows: Arguments = {"slots": slots} if self.kind == "plain" else self._with_drafts(slots)
        drafter = {name: rows.pop(name) for name in ("draft_logits", "draft_columns") if name in rows}
        ids, _, live = sampler.next_inputs(**rows)
        masked = ((live >= 0) & random.chance(0.35, len(live))).nonzero().flatten()
        sampler.step(_model(ids, random), **rows, **drafter, **(_grammar(masked, random) if len(masked) else {}))

    def _with_drafts(self, slots: Tensor) -> Arguments:
        """With a draft model each request has only the rows that it needs. Otherwise the shapes are a graph's."""
        random, sizes, extra = self.random, torch.full_like(slots, _DRAFTS + 1), {}
        last, positions, live = self.sampler.next_inputs(slots)
        if self.kind == "suffix-drafts":
            drafts = self.sampler.draft(slots)
        elif self.kind == "tree":  # The first draft is a poor guess, and the third continues either of the first two.
            drafts = torch.stack([_next_words(last, ahead) for ahead in (3, 1, 2)], dim=1)
            drafts[random.chance(0.2, *drafts.shape)] = -1
            extra["parents"] = random.choice(torch.tensor([[-1, -1, 1], [-1, -1, 1], [-1, -1, 0]]), len(slots))
        else:
            sizes = random.integers(1, _DRAFTS + 2, len(slots))
            drafts, extra["draft_logits"] = self._draft_model(last, positions, live)
            drafts[torch.arange(_DRAFTS) >= sizes[:, None] - 1] = -1
        row_starts = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        return {"slots": slots.repeat_interleave(sizes), "drafts": drafts, "row_starts": row_starts, **extra}

    def _draft_model(self, ids: Tensor, positions: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        state, drafts = self.sampler.state, []
        by_slot = torch.zeros((_SLOTS, _DRAFTS, _VOCAB), dtype=torch.bfloat16)
        for step in range(_DRAFTS):
            logits = _model(ids, self.random)
            by_slot[slots[slots >= 0], step] = logits[slots >= 0]
            ids = self.ops.gumbel_sample(
                logits, slots, state.temperature, state.seeds, positions + 1 + step, drafting=True
            )
            drafts.append(ids)
        return torch.stack(drafts, dim=1), by_slot


@functools.cache
def recorded_calls(loop: str) -> Mapping[str, list[Arguments]]:
    """By op: its calls in one of `LOOPS`, in order. Do not change them."""
    recorder = _Recorder()
    running = _Loop(loop, ps.select("cpu", backend=recorder, verify=False))
    for _ in range(_STEPS):
        running.step()
    return dict(recorder.calls)
