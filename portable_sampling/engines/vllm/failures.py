"""Ends a request that cannot be sampled, with an error that says why. This runs in vLLM's engine core."""

from typing import Any

from . import extra_args

_NO_TOKEN = "No token is left to sample: the request's settings ban every token, or the model's logits are NaN."


def watch_request(core: Any, request: Any, *_: Any, **__: Any) -> None:
    """Check a request that the engine core is about to add.

    The first request also wraps the scheduler. vLLM loads its plugins inside `EngineCore.__init__`, which is too late
    for a plugin to wrap that method.
    """
    if not hasattr(core, "portable_sampling_failures"):
        core.portable_sampling_failures = Failures(core)
    core.portable_sampling_failures.check(request)


class Failures:
    """Wraps one scheduler's `update_from_output`, so that a failed request ends before it is given a wrong token."""

    def __init__(self, core: Any) -> None:
        self._scheduler, self._executor = core.scheduler, core.model_executor
        self._vocab_size = core.vllm_config.model_config.get_vocab_size()
        #: The reason for each request that the next update must end, by request id.
        self._reasons: dict[str, str] = {}
        #: Why the workers cannot run the rules. It is None until the first request with a rule makes us ask them.
        self._worker_problems: list[str] | None = None
        self._update_from_output = self._scheduler.update_from_output
        self._scheduler.update_from_output = self._update

    def check(self, request: Any) -> None:
        """Fail the request if the workers would ignore its extra arguments."""
        if request.sampling_params is None:
            return
        try:
            params = extra_args.params_of(request.sampling_params, self._vocab_size)
        except (TypeError, ValueError) as error:  # The request came through a front end that lacks this plugin.
            self._reasons[request.request_id] = f"in the extra arguments, {error}"
            return
        if params is None or not extra_args.uses_a_rule(params):
            return
        if self._worker_problems is None:
            # vLLM sends a lambda's code to the workers, so even one that has not loaded this plugin can answer.
            answers = self._executor.collective_rpc(
                lambda worker: getattr(worker, "portable_sampling_problem", "the plugin is not turned on in a worker")
            )
            self._worker_problems = [answer for answer in answers if answer]
        if self._worker_problems:
            problem = self._worker_problems[0]
            self._reasons[request.request_id] = f"portable-sampling cannot apply the extra arguments here: {problem}"

    def _update(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        runs = model_runner_output.sampled_token_ids
        if runs and [-1] in runs:
            for request_id, run in zip(model_runner_output.req_ids, runs, strict=True):
                if run == [-1]:
                    self._reasons.setdefault(request_id, _NO_TOKEN)
        if not self._reasons:
            return self._update_from_output(scheduler_output, model_runner_output)

        from vllm.outputs import RequestError
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
        from vllm.v1.request import RequestStatus

        # The scheduler skips the tokens of a request that has finished, so these must finish first.
        reasons, self._reasons = self._reasons, {}
        failed = self._scheduler.finish_requests(list(reasons), RequestStatus.FINISHED_ERROR)
        outputs = self._update_from_output(scheduler_output, model_runner_output)
        for request in failed:
            reason = reasons[request.request_id]
            output = EngineCoreOutput(
                request_id=request.request_id,
                new_token_ids=[],
                finish_reason=FinishReason.ERROR,
                stop_reason=reason,  # `vllm.LLM` returns this field.
                error=RequestError(code="validation_error", message=reason),  # The server answers 400 with this one.
                events=request.take_events(),
                trace_headers=request.trace_headers,
            )
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        return outputs
