"""Puts a `PortSampler` in the place of a model runner's own sampler."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...decode.delivery.transfer import upload
from ..compatibility import missing_fields
from ..devices import ops_for
from ..patching import call_after
from . import empty_rows
from .process import logger

#: The samplers of vLLM's Triton-free CPU runner, and of the Ascend 310P.
_KNOWN_SAMPLERS = {"CPUSampler", "Ascend310PSampler"}
_RUNNER_FIELDS = (
    *("add_requests", "sample", "sample_tokens", "device", "vllm_config.scheduler_config.max_num_seqs"),
    *(f"vllm_config.{name}_config" for name in ("speculative", "reasoning", "watermark")),
    *(f"vllm_config.model_config.{name}" for name in ("logprobs_mode", "max_logprobs", "return_sampling_mask")),
    *(f"vllm_config.model_config.{name}" for name in ("use_fp64_gumbel", "enable_trace_replay", "logits_processors")),
)


def is_port(runner: Any) -> bool:
    """Whether to replace this runner's whole sampler. Any runner can ask for that with `use_portable_sampling`."""
    kinds = {kind.__name__ for kind in type(getattr(runner, "sampler", None)).__mro__}
    return bool(getattr(runner, "use_portable_sampling", kinds & _KNOWN_SAMPLERS))


def is_taken_over(runner: Any) -> bool:
    return isinstance(runner.sampler, _Sampler)


def mismatches(runner: Any) -> list[str]:
    """Return a message for each thing that the runner lacks, and for each option that only its own sampler has."""
    if problems := missing_fields("the runner", runner, _RUNNER_FIELDS):
        return problems
    model, drafting = runner.vllm_config.model_config, runner.vllm_config.speculative_config
    in_use = {
        "custom logits processors": model.logits_processors,
        "use_fp64_gumbel": model.use_fp64_gumbel,
        "enable_trace_replay": model.enable_trace_replay,
        "processed_logits": model.logprobs_mode == "processed_logits",
        "processed_logprobs with max_logprobs=-1": (model.logprobs_mode, model.max_logprobs)
        == ("processed_logprobs", -1),
        "sampling that is sharded by batch": getattr(runner, "batch_sharder", None) is not None,
        "this method of verification": drafting is not None
        and (drafting.rejection_sample_method not in ("standard", "block") or drafting.enable_adaptive_verification),
    }
    return [f"only {type(runner.sampler).__name__} can serve {option}" for option, is_on in in_use.items() if is_on]


def take_over(runner: Any) -> Any:
    """Take over a runner that has no `mismatches`, and return its `PortSampler`. An error changes nothing."""
    from .port import PortSampler

    ours, theirs = PortSampler(runner.vllm_config, runner.device), runner.sampler
    verifier = getattr(runner, "rejection_sampler", None)
    runner.sampler = _Sampler(theirs, ours, has_drafter=verifier is not None)
    if verifier is not None:
        runner.rejection_sampler = (_Verifier310P if hasattr(verifier, "num_rejected_cpu") else _StandIn)(
            verifier, ours
        )
    if getattr(getattr(runner, "speculator", None), "draft_watermarker", None) is not None:
        runner.speculator.draft_watermarker = None  # We mark every token ourselves, and compare the drafts with those.
    if type(grammars := getattr(runner, "structured_outputs_worker", None)).__name__ == "CPUStructuredOutputsWorker":
        vars(grammars)["apply_grammar_bitmask"] = _apply_grammar_bitmask
    call_after(runner, "add_requests", ours.update)
    empty_rows.watch(runner)
    empty_rows.watch_finished_outputs(runner)
    ops = ops_for(runner.device)
    message = "portable-sampling (backend %s on %s, %s) took over from %s"
    logger.info(message, ops.backend, ops.device, ops.evidence, type(theirs).__name__)
    return ours


def _apply_grammar_bitmask(logits: Tensor, batch: Any, request_ids: list[str], masks: Any) -> None:
    """In the CPU runner a request has one row and one mask."""
    if request_ids:
        row_of = {request_id: row for row, request_id in enumerate(batch.req_ids)}
        rows = upload(torch.tensor([row_of[request_id] for request_id in request_ids], device="cpu"), logits.device)
        ops_for(logits.device).bitmask(logits, upload(torch.from_numpy(masks), logits.device), rows)


class _StandIn:
    """Sends the runner's calls to our sampler, and leaves every attribute to the object that it replaces."""

    def __init__(self, theirs: Any, ours: Any) -> None:
        self._theirs, self._ours = theirs, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> Any:
        """Drafts are verified by their tokens alone, which is exact for any drafter."""
        return self._ours(logits, input_batch)


class _Sampler(_StandIn):
    """The runner's own sampler hears of requests only if there is a drafter, which reads its temperatures and seeds."""

    penalties_state = SimpleNamespace(output_bin_counts=None)

    def __init__(self, theirs: Any, ours: Any, has_drafter: bool) -> None:
        super().__init__(theirs, ours)
        if not has_drafter:
            self.add_request = self.apply_staged_writes = lambda *_, **__: None

    def needs_cpu_token_history(self, slots: Any) -> bool:
        """For a penalty or a bad word, the 310P's runner would otherwise wait for every step's tokens."""
        return False


class _Verifier310P(_StandIn):
    """The 310P's runner keeps its books on the host. It reads each step's results from its verifier's buffers."""

    _copy_pending = False

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> Any:
        output, count = self._ours(logits, input_batch), input_batch.num_reqs
        tokens = output.sampled_token_ids.clamp_min(0).int()
        self.sampled_tokens_cpu[:count, : tokens.shape[1]].copy_(tokens, non_blocking=True)
        self.num_sampled_cpu[:count].copy_(output.num_sampled, non_blocking=True)
        self.num_rejected_cpu[:count].copy_(output.num_rejected, non_blocking=True)
        self._copy_event.record()
        self._copy_pending = True
        return output

    def synchronize_cpu(self) -> None:
        if self._copy_pending:
            self._copy_event.synchronize()
            self._copy_pending = False
