"""Lets a worker draw from hidden states, if `PORTABLE_SAMPLING_VLLM_HEAD=1`.

Only the call that computes a step's logits is replaced. vLLM then applies its grammar and calls its sampler as usual,
on float32 logits that are true wherever they can matter.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...decode.delivery.transfer import upload
from ...decode.output_layer import OutputLayer, place_of
from ...ops.tensors import MAX_DRAFTS
from ...stages.screening import EVERYTHING, SCREENED, TOKEN
from ..compatibility import missing_fields
from ..devices import ops_for
from ..patching import call_after, call_before, call_instead
from . import fused, layouts
from .process import logger, process

_FIELDS = "sample", "model_state.compute_sample_logits", "on_target_weights_replaced", "model_memory_usage"
_LEFT, _NO_MEMORY = "portable-sampling leaves the output layer to vLLM: %s", "there is no memory for its 8-bit copy"


class _Source(NamedTuple):
    """The module that holds the layer's weight, and the rest of what vLLM's logits processor gets."""

    module: Any
    bias: Tensor | None
    vocab_size: int
    scale: float


class _Unsuitable(Exception):
    """The message says why the model's logits must come from vLLM."""


def adopt(worker: Any) -> None:
    """Compute this worker's logits with an `OutputLayer`, or else log why not."""
    runner = worker.model_runner
    try:
        if problems := missing_fields("the model runner", runner, _FIELDS):
            raise _Unsuitable(problems[0])
        head = _Head(runner, _source_of(runner))
    except (_Unsuitable, TypeError, ValueError) as reason:
        logger.info(_LEFT, reason)
        return
    call_instead(runner, "sample", head.sample)
    call_instead(runner.model_state, "compute_sample_logits", head.logits)
    # Sleeping can discard both the weights and the 8-bit copy.
    for owner, method in ((runner, "on_target_weights_replaced"), (worker, "wake_up")):
        call_after(owner, method, lambda *_, **__: head.forget_layer())
    call_before(worker, "compile_or_warm_up_model", lambda *_, **__: head.warm_up())
    logger.info("portable-sampling draws from hidden states, through an output layer of %s", list(head.shape))


def _source_of(runner: Any) -> _Source:
    config = runner.vllm_config
    obstacles = {
        "LoRA can change it": config.lora_config is not None,
        "it is sharded": config.parallel_config.tensor_parallel_size > 1,
        "some token ids are masked": getattr(runner, "masked_token_ids", None) is not None,
        "the sampler is a port's, has stages of its own, or is of an untested vLLM": not fused.is_adopted(
            runner.sampler
        ),
        "a watermark reads every logit": config.watermark_config is not None,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise _Unsuitable(reason)
    processor, module, bias = _watch_one_call(runner)
    if not type(module.quant_method).__name__.startswith("Unquantized"):
        raise _Unsuitable("it is quantized")
    if processor.soft_cap is not None or processor.logits_as_input:
        raise _Unsuitable("the model's logits are not a linear function of its hidden states")
    if (vocab_size := min(processor.org_vocab_size, len(module.weight))) != runner.sampler.sampling_states.vocab_size:
        raise _Unsuitable("its weight does not cover the vocabulary")
    return _Source(module, bias, vocab_size, processor.scale)


def _watch_one_call(runner: Any) -> tuple[Any, Any, Tensor | None]:
    """A model computes its logits in code of its own. This checks that the code only calls vLLM's processor."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    def note(processor: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logits: Tensor) -> None:
        given = dict(zip(("lm_head", "hidden_states", "embedding_bias"), args, strict=False)) | kwargs
        calls.append((processor, given, logits, logits.clone()))

    calls: list[tuple[Any, dict[str, Any], Tensor, Tensor]] = []
    config = runner.vllm_config.model_config
    probe = torch.linspace(-1, 1, config.get_hidden_size(), device=runner.device).to(config.dtype)[None]
    processors = (each for each in runner.model.modules() if type(each).forward is LogitsProcessor.forward)
    hooks = [processor.register_forward_hook(note, with_kwargs=True) for processor in processors]
    try:
        with torch.inference_mode():
            logits = runner.model_state.compute_sample_logits(hidden := probe.clone())
    except Exception as error:
        raise _Unsuitable(f"it does not take plain hidden states ({error!r:.200})") from error
    finally:
        for hook in hooks:
            hook.remove()
    if len(calls) == 1:
        ((processor, given, result, values),) = calls
        is_same = given["hidden_states"] is hidden and result is logits
        if is_same and torch.equal(hidden, probe) and torch.equal(logits, values):
            return processor, given["lm_head"], given.get("embedding_bias")
    raise _Unsuitable("the model changes its hidden states or its logits in code of its own")


class _Layer(OutputLayer):
    def _warn(self) -> None:
        """vLLM's users cannot call `refresh`, so `_Head` remakes the layer."""
        logger.info("portable-sampling found that the output layer's weights have changed, and remakes its copy")


class _Head:
    """One runner's layer, and the step that is being sampled."""

    def __init__(self, runner: Any, source: _Source) -> None:
        self._runner, self._source, self._ops = runner, source, ops_for(source.module.weight.device)
        self._step: tuple[Any, Any] | None = None
        self._marks: object = None
        self._layer: OutputLayer | None = None
        self._is_adopted = False
        layer = self._current_layer()
        assert layer is not None
        self.shape, self._is_adopted = layer.weight.shape, True
        runner.model_memory_usage += layer.nbytes  # vLLM sizes its KV cache by what is left.

    def warm_up(self) -> None:
        vocab_size, dtype = self._source.vocab_size, self._source.module.weight.dtype
        self._ops.warm_up(vocab_size, dtype, drafts=process.max_drafts > 0, head=True)

    def forget_layer(self) -> None:
        """The next step makes a new one."""
        self._marks = None

    def _current_layer(self) -> OutputLayer | None:
        """Remake the layer if its weights have changed. None means that it could not be made."""
        module, bias, vocab_size, scale = self._source
        weight, bias = module.weight, None if bias is None else getattr(module, "bias", bias)
        if (marks := (place_of(weight), place_of(bias))) == self._marks:
            if self._layer is None:
                return None
            self._layer.notice_changes()
            if not self._layer.needs_refresh:
                return self._layer
        self._marks, self._layer = marks, None  # The old copy's memory is freed first.
        try:
            own_bias = None if bias is None else bias.detach()[:vocab_size]
            self._layer = _Layer(self._ops, weight.detach()[:vocab_size], own_bias, scale)
        except (torch.OutOfMemoryError, TypeError, ValueError) as error:
            reason = _NO_MEMORY if isinstance(error, torch.OutOfMemoryError) else error
            if not self._is_adopted:
                raise _Unsuitable(reason) from error
            logger.warning(_LEFT, reason)
        return self._layer

    def sample(self, method: Any, hidden_states: Tensor, input_batch: Any, grammar_output: Any, **more: Any) -> Any:
        """vLLM passes only the hidden states on to `logits`, which needs the batch and the grammar too."""
        self._step = input_batch, grammar_output
        try:
            return method(hidden_states, input_batch, grammar_output, **more)
        finally:
            self._step = None

    def logits(self, method: Any, hidden: Tensor) -> Any:
        """A step that cannot be screened still gets float32 logits, so that its tokens do not depend on the route."""
        if self._step is None or (layer := self._current_layer()) is None:
            return method(hidden)
        if not layer.screens(len(hidden)) or (given := self._arguments(len(hidden), *self._step)) is None:
            return layer(hidden)
        logits = hidden.new_empty((len(hidden), self._source.vocab_size), dtype=torch.float32)
        self._ops.screen_logits(logits, hidden=hidden.float(), **given, **layer.arguments(with_copy=True))
        layer.notice_staleness()
        return logits

    def _arguments(self, num_rows: int, batch: Any, grammar: Any) -> dict[str, Any] | None:
        """Describe the draw that will follow. Returns None if it may read logits in a way that we do not know."""
        runner, sampler = self._runner, self._runner.sampler
        if num_rows == 0 or (found := fused.state_of_batch(sampler, batch.idx_mapping_np)) is None:
            return None
        given = {"slots": batch.expanded_idx_mapping, "state": found.state}
        given["positions"] = batch.positions[batch.logits_indices] + 1
        if batch.num_draft_tokens:
            verifier = runner.rejection_sampler
            is_plain = process.standard_verification and runner.speculator.draft_logits is None
            if verifier is None or not is_plain or verifier.num_speculative_steps > MAX_DRAFTS:
                return None
            tokens, starts = batch.input_ids[batch.logits_indices], batch.cu_num_logits
            given |= {"drafts": layouts.drafts_of(tokens, starts, verifier.num_speculative_steps), "row_starts": starts}
        if grammar is not None and grammar.structured_output_request_ids:
            if (masks := self._masks(batch, grammar)) is None:
                return None
            given |= masks
        if found.has_logprobs or not {stage.name for stage in SCREENED}.issuperset(found.state.stages or ()):
            given["needs"] = self._needs()
        return given

    def _masks(self, batch: Any, grammar: Any) -> dict[str, Tensor] | None:
        stride, device = getattr(self._runner.structured_outputs_worker, "mask_stride", 0), self._ops.device
        places = {request: place for place, request in enumerate(batch.req_ids)}
        entries = [
            places[each] * stride + row for each in grammar.structured_output_request_ids for row in range(stride)
        ]
        if len(entries) != len(grammar.grammar_bitmask):
            return None
        numbers = upload(torch.tensor(entries, dtype=torch.int32, device="cpu"), device)
        mask = upload(torch.from_numpy(grammar.grammar_bitmask), device)
        return {"mask": mask, "mask_rows": layouts.mask_rows(numbers, batch.cu_num_logits, stride)}

    def _needs(self) -> Tensor:
        """Log-probabilities need every logit of their rows, and so do the rules that screening does not know."""
        sampler = self._runner.sampler
        is_whole = (sampler.sampling_states.num_logprobs >= 0) | (sampler.logprob_token_ids_state.num_token_ids.np != 0)
        for slot, use in getattr(sampler.logits_processors[-1], "used", {}).items():
            is_whole[slot] |= any(stage not in SCREENED for stage, _ in use)
        return upload(torch.where(torch.from_numpy(is_whole), EVERYTHING, TOKEN).int(), self._ops.device)
