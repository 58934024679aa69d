"""Checking a route before it is timed. It runs on the whole batch, and the reference on a few of its requests."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from portable_sampling import Ops, SlotState, StepOutput
from portable_sampling.decode.params import LOGPROBS_MODES
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import map_tensors, to_device
from portable_sampling.ops.rows import BANNED, clean, is_greedy, unpack_bits
from portable_sampling.ops.tensors import Layout
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import PIPELINE, processed
from portable_sampling.stages.sample_and_score import sample_and_score

from ..cases import all_cases
from ..harness.matching import LOGPROBS, Comparison, Got, Tally, assert_matches, outputs
from ..harness.op_names import known_ops
from ..harness.outcomes import Failure
from .results import STEP
from .routes import Route
from .workload import Workload

_REQUESTS = 4
_DRAWS = known_ops(("sample", "gumbel_sample", "rejection_sample"))
_CUTS = known_ops(("apply_min_p", "apply_top_k_top_p", "sampling_mask"))
_SLOTS_IN_RESULT = known_ops({"begin_step": 0, "gather_inputs": 2})
# Peers break ties their own way, and some divide by the temperature in 16 bits.
_PEER_SHARE, _PEER_NATS, _PEER_TOLERANCE = 0.03, 0.3, 0.02


class Examiner:
    """Its methods raise a `Failure` for a wrong result."""

    def __init__(self, workload: Workload) -> None:
        all_cases()  # They bring each op's rules for matching.
        self._workload = workload
        self._op = "sample" if workload.case.op == STEP else workload.case.op
        # The first few cover every kind of request in a mixed batch; the last shows a grid that stops short.
        first = range(min(workload.batch, max(_REQUESTS - 1, len(workload.setting.params))))
        self._requests = sorted({*first, workload.batch - 1})
        self._rows = workload.rows_of(self._requests)
        self._arguments = workload.arguments(self._op)
        self._reset(tuple(name for name in OPS[self._op].writes if name in self._arguments))
        self._given = self._few_arguments()

    def check_ours(self, route: Route, ops: Ops) -> None:
        self._reset(route.writes)
        result = route.call()
        if any(map(self._is_shared, OPS[self._op].writes)):  # Every request leaves its mark, so only the few may run.
            few = map_tensors(self._given, lambda tensor: tensor.to(ops.device, copy=True))
            got = to_device(Got(getattr(ops, self._op)(**few), few), "cpu")
            assert_matches(Comparison(self._op, self._given, got, self._wanted, Tally()))
            return
        if self._workload.case.op == STEP and (self._workload.setting.outputs or "draft_logits" in self._workload.uses):
            self._check_whole_step(result)
            return
        drawn = ops.sample(**self._arguments) if self._workload.case.op == STEP else result
        assert_matches(Comparison(self._op, self._given, self._got(drawn), self._wanted, Tally()))
        if drawn is not result:
            runs = self._few(drawn.tokens)
            if "parents" in self._given:
                tree = {name: self._given[name] for name in ("drafts", "row_starts", "parents")}
                runs, _, _ = OPS["accept_tree"].reference(runs, **tree)
            elif "drafts" in self._given:
                runs, _ = OPS["accept_drafts"].reference(runs, self._given["drafts"], self._given["row_starts"])
            if not torch.equal(self._few(result.tokens).flatten(), runs.flatten()):
                raise Failure(f"the step gave {self._few(result.tokens).tolist()}, but `sample` gives {runs.tolist()}")

    def _check_whole_step(self, out: StepOutput) -> None:
        """For a step that has side outputs, or that verifies drafts with a draft model's logits."""
        workload = self._workload
        mode = LOGPROBS_MODES.index(workload.setting.outputs.get("logprobs_mode", "raw"))
        extra: Arguments = {
            "entropy": True,
            "sampling_mask": True,
            "modes": torch.full((len(self._requests),), mode).int(),
        }
        if "draft_logits" in workload.uses:
            extra["draft_logits"] = workload.draft_logits[self._requests].cpu()
        if (watermark := workload.setting.outputs.get("watermark")) is not None:
            names = ("marked", "seeds", "history", "prompt_lengths", "lengths")
            tables = {name: getattr(workload, name)[self._requests].cpu() for name in names}
            settings = {"vocab_size": workload.vocab_size, **watermark.arguments("cpu")}
            extra["marks"] = OPS["mark_rows"].reference(self._given["slots"], **tables, **settings)
        tokens, _, logprobs, _, _, entropy, kept = sample_and_score(**self._given, **extra)
        if "drafts" in self._given:
            tokens, _ = OPS["accept_drafts"].reference(tokens, self._given["drafts"], self._given["row_starts"])
        for name, wanted in {"tokens": tokens, "logprobs": logprobs, "entropy": entropy, "sampling_mask": kept}.items():
            if (output := getattr(out, name)) is not None:
                got = self._few(output).view(wanted.shape)
                if (LOGPROBS.misses(got, wanted) if got.is_floating_point() else got != wanted).any():
                    raise Failure(f"the step's {name} differ from the reference's")

    def check_peer(self, route: Route) -> None:
        """A peer has its own random stream and rounding, so this only asks that it does the same job."""
        self._reset(route.writes)
        got = self._got(route.call())
        if self._op in _DRAWS:
            self._check_draws(got.result)
        elif self._op == "sampling_mask":
            self._check_cut(unpack_bits(got.result, self._workload.vocab_size))
        elif self._op in _CUTS:
            self._check_cut(clean(got.arguments["logits"]) > BANNED)
        else:
            actual, wanted = outputs(self._op, got), outputs(self._op, self._wanted)
            # vLLM keeps `seen` for the prompt alone, and tied logits may be listed in any order.
            for name in wanted.keys() - {"seen", "result[0]" if self._op == "topk_logprobs" else ""}:
                tolerance = _PEER_TOLERANCE * wanted[name].is_floating_point()
                if not torch.allclose(actual[name].double(), wanted[name].double(), tolerance, tolerance):
                    raise Failure(f"{name} differs from the reference's")

    def _reset(self, writes: tuple[str, ...]) -> None:
        self._workload.restore(writes)
        self._workload.advance(0)

    def _few(self, tensor: Tensor) -> Tensor:
        """The checked requests' part of a tensor by row or by request, on the CPU."""
        return tensor[self._rows if len(tensor) == self._workload.num_rows else self._requests].cpu()

    def _few_arguments(self) -> Arguments:
        """The call as if the batch held only the checked requests."""
        few: Arguments = {}
        for name, value in self._arguments.items():
            if name == "row_starts":
                few[name] = value[: len(self._requests) + 1].cpu()
            elif name == "slots":
                few[name] = self._renumbered(self._few(value))
            elif self._is_shared(name):
                few[name] = value.to("cpu", copy=True)
            else:
                few[name] = map_tensors(value, self._few)
        return few

    def _is_shared(self, name: str) -> bool:
        """Whether an argument belongs to the whole batch, and not part by part to its requests."""
        kind = OPS[self._op].kinds[name]
        if not isinstance(kind, Layout):
            return False
        first_size, _ = kind.dims[0]
        return first_size not in ("N", "B", "R", "M")

    def _renumbered(self, slots: Tensor) -> Tensor:
        return torch.where(slots < 0, slots, torch.searchsorted(torch.tensor(self._requests), slots).to(slots.dtype))

    def _got(self, result: Any) -> Got:
        result = map_tensors(result, self._few)
        if (place := _SLOTS_IN_RESULT.get(self._op)) is not None:
            result = tuple(self._renumbered(part) if at == place else part for at, part in enumerate(result))
        if self._op == "accept_tree":  # Its rows are numbered within the whole batch.
            tokens, counts, rows = result
            result = tokens, counts, torch.where(rows < 0, rows, torch.searchsorted(torch.tensor(self._rows), rows))
        return Got(result, self._few_arguments() if OPS[self._op].writes else self._given)

    @cached_property
    def _wanted(self) -> Got:
        copies = map_tensors(self._given, Tensor.clone)
        return Got(OPS[self._op].reference(**copies), copies)

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        """For each row, the tokens that a peer must keep, and those that it may."""
        given = self._given
        logits, tables = clean(given["logits"]), given
        if isinstance(state := given.get("state"), SlotState):
            uncut = {name: (lambda **_: None) if name in _CUTS else OPS[name].reference for name in PIPELINE}
            logits = processed(uncut, call := SampleCall.of(given))
            tables = state.tensors() | {"temperature": call.cut_temperature}
        bounds = []
        for row, slot in zip(logits, given["slots"].tolist(), strict=True):
            values = {
                name: tables[name][slot].item() for name in ("temperature", "top_k", "top_p", "min_p") if name in tables
            }
            inner, outer = _cutoffs(row, **values)
            bounds.append((row > inner, (row >= outer) & (row > BANNED)))
        must, may = zip(*bounds, strict=True)
        return torch.stack(must), torch.stack(may)

    def _check_cut(self, keep: Tensor) -> None:
        must, may = self._bounds
        if (must & ~keep).any() or (keep & ~may).any() or not keep.any(dim=1).all():
            raise Failure("it keeps other tokens than the reference")

    def _check_draws(self, result: Any) -> None:
        tokens, counts = result if isinstance(result, tuple) else (result[:, None], torch.ones(len(result)))
        _, may = self._bounds
        length = self._workload.run_length
        for request, (run, count) in enumerate(zip(tokens.tolist(), counts.int().tolist(), strict=True)):
            if not 1 <= count <= length:
                raise Failure(f"it gave a request {count} tokens")
            if count > 1 and run[: count - 1] != self._given["drafts"][request, : count - 1].tolist():
                raise Failure(f"it went on after a token that was not the draft: {run[:count]}")
            for step, token in enumerate(run[:count]):
                if not (0 <= token < may.shape[1] and may[request * length + step, token]):
                    raise Failure(f"it drew token {token}, which the setting rules out")


def _cutoffs(row: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> list[float]:
    """The lowest logit kept, with the cuts a little tighter and a little looser."""
    best = float(row.max())
    if is_greedy(temperature):
        return [best, best]
    ranked = row.topk(top_k).values if top_k else row.sort(descending=True).values if top_p < 1 else row
    weights = ((ranked - best).double() / temperature).exp()
    ranked, mass = ranked[weights >= min_p], weights[weights >= min_p].cumsum(dim=0)
    cutoffs = []
    for sign in (-1, 1):
        count = int((mass < (top_p + sign * _PEER_SHARE) * mass[-1]).sum()) + 1 if top_p < 1 else len(mass)
        cutoffs.append(float(ranked[:count].min()) - sign * _PEER_NATS * temperature)
    return cutoffs
