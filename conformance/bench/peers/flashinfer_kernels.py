"""FlashInfer 0.7.8. It has no mask and no penalties, so those are vLLM's as in vLLM, or else plain torch's."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from flashinfer import cake_sampling, sampling, topk
from torch import Tensor

from ..routes import Route
from ..workload import Workload
from . import Peer, plain


def _stream(w: Workload) -> dict[str, Tensor]:
    """As tensors, so that each replay of a graph draws anew."""
    return {"seed": w.turn, "offset": torch.zeros_like(w.turn)}


def _on(call: Callable[..., Any], make_input: Callable[[], Tensor], *args: Any, **kwargs: Any) -> Callable[[], Any]:
    return lambda: call(make_input(), *args, **kwargs)


def _unsorted_top_k(logits: Tensor, k: int) -> Any:
    """Only a call that is neither sorted nor deterministic may take CUB's kernel. Its own samplers ask for sorted."""
    return topk.top_k(logits, k, sorted=False, deterministic=False, dsa_graph_safe=True)


def _needs_dsl() -> None:
    raise ImportError("it needs the CUTLASS DSL, which is not installed")


def _cake_declines(reason: str) -> None:
    raise NotImplementedError(f"its kernels do not serve this call ({reason})")


class FlashInfer(Peer):
    name = "flashinfer"

    def __init__(self) -> None:
        try:
            self._vllm: Any = importlib.import_module(f"{__package__}.vllm_kernels")
        except Exception:  # `load` reports why.
            self._vllm = None
        self._has_dsl = all(importlib.util.find_spec(name) for name in ("cutlass", "flashinfer.batch_invariant"))

    def _divided(self, w: Workload) -> Callable[[], Tensor]:
        if self._vllm is not None and w.uses & {"mask", "repetition"}:
            with_vllm: Callable[[], Tensor] = self._vllm.processing(w, cuts=False)
            return with_vllm
        process, temperature = plain.processing(w), w.params[0].temperature
        return process if temperature == 1 else lambda: process() / temperature

    def _draws(self, w: Workload) -> Iterator[Route]:
        """Parameters are given as plain numbers, which its quickest paths need."""
        p, divided = w.params[0], self._divided(w)
        probs = partial(sampling.softmax, w.logits, p.temperature)
        calls: list[tuple[Any, Callable[[], Tensor], tuple[float, ...]]]
        options: dict[str, Any]
        for deterministic in (True, False):
            options = {"deterministic": deterministic, **_stream(w)}
            if p.top_k:
                calls = [(sampling.top_k_top_p_sampling_from_logits, divided, (p.top_k, p.top_p))]
            elif p.top_p < 1:
                calls = [(sampling.top_p_sampling_from_probs, probs, (p.top_p,))]
            elif p.min_p:
                calls = [(sampling.min_p_sampling_from_probs, probs, (p.min_p,))]
            else:
                calls = [(sampling.sampling_from_probs, probs, ()), (sampling.sampling_from_logits, divided, ())]
            for call, make_input, cuts in calls:
                name = call.__name__ + ("" if deterministic else ", not deterministic")
                yield Route(name, _on(call, make_input, *cuts, **options))
        if p.top_k:
            yield Route("unsorted top_k, top_p_sampling_from_probs", self._after_unsorted_top_k(w))
            yield Route("cake_sampling", self._with_cake(w))
        if not w.uses & {"mask", "repetition", "min_p"} and (p.top_k or p.top_p == 1):
            call = sampling.top_k_top_p_sampling_from_logits if p.top_k else sampling.sampling_from_logits
            options = {"batch_invariant": True, "temperature": p.temperature, **_stream(w)}
            cuts = (p.top_k, p.top_p) if p.top_k else ()
            invariant = partial(call, w.logits, *cuts, **options) if self._has_dsl else _needs_dsl
            yield Route(f"{call.__name__}, batch-invariant", invariant)

    def _softmax_inputs(self, w: Workload) -> tuple[Callable[[], Tensor], float | None]:
        """The logits, and the temperature if they have not been divided by it. Only a mask or a penalty copies them."""
        if w.uses & {"mask", "repetition"}:
            return self._divided(w), None
        return lambda: w.logits, w.params[0].temperature

    def _with_cake(self, w: Workload) -> Callable[[], Any]:
        """It takes its seed by value, so every replay of a graph draws with the same random numbers."""
        p, (logits, temperature) = w.params[0], self._softmax_inputs(w)
        like_probs = w.logits.new_empty(w.logits.shape, dtype=torch.float32)
        # It would quietly hand such a call to another sampler, whose time would then carry this route's name.
        if (route := cake_sampling.cake_sampling_route(like_probs, p.top_k)) != "pipeline":
            return partial(_cake_declines, route)
        draw = cake_sampling.top_k_top_p_sampling_from_probs
        return lambda: draw(sampling.softmax(logits(), temperature), p.top_k, p.top_p)

    def _after_unsorted_top_k(self, w: Workload) -> Callable[[], Tensor]:
        """With no mask or penalty it divides only the k logits that it keeps."""
        p, options = w.params[0], {"deterministic": False, **_stream(w)}
        logits, temperature = self._softmax_inputs(w)

        def draw() -> Tensor:
            values, ids = _unsorted_top_k(logits(), p.top_k)
            place = sampling.top_p_sampling_from_probs(sampling.softmax(values, temperature), p.top_p, **options)
            tokens: Tensor = ids.gather(1, place.long()[:, None]).flatten()
            return tokens

        return draw

    def sample(self, w: Workload) -> Iterator[Route]:
        if len(w.setting.params) == 1 and w.params[0].temperature > 0 and not w.case.drafts:
            yield from self._draws(w)

    gumbel_sample = sample

    def step(self, w: Workload) -> Iterator[Route]:
        for route in self.sample(w) if self._vllm else ():
            yield self._vllm.stepping(w, route.call, route.name)

    def rejection_sample(self, w: Workload) -> Iterator[Route]:
        def chain() -> tuple[Tensor, Tensor]:
            p = sampling.softmax(w.logits).view(w.batch, w.run_length, -1)
            q = sampling.softmax(w.draft_logits.flatten(0, 1)).view(w.draft_logits.shape)
            runs, _, accepted = sampling.chain_speculative_sampling(q, w.drafts, p, **stream)
            return runs, accepted + 1

        stream = _stream(w)
        if "draft_logits" in w.uses and w.case.drafts:
            yield Route("chain_speculative_sampling", chain)
            return
        for route in self._draws(w):
            yield Route(f"{route.name}, compare", _on(plain.accepted_runs, route.call, w.drafts))

    def topk_logprobs(self, w: Workload) -> Iterator[Route]:
        def top_ids(logits: Tensor, k: int) -> Any:
            return topk.top_k(logits, k, sorted=True, deterministic=True)[1]

        def sorted_afterwards(logits: Tensor, k: int) -> Any:
            values, ids = _unsorted_top_k(logits, k)
            return ids.gather(1, values.argsort(dim=1, descending=True))

        yield Route("top_k, log_softmax", partial(plain.logprobs_with, top_ids, w))
        yield Route("unsorted top_k, sort, log_softmax", partial(plain.logprobs_with, sorted_afterwards, w))


PEER = FlashInfer
