"""`SamplingParams.from_openai` knows every sampling field of the installed vLLM."""

import inspect

import pytest
from request_keys import sampling_fields, unknown_among

import portable_sampling as ps

pytestmark = pytest.mark.engine("vllm")

#: vLLM keeps these beside its sampling settings, for its own use.
INTERNAL = {"output_kind", "output_text_buffer_length", "skip_clone", "kv_transfer_params", "ec_transfer_params"}


def test_the_sampling_params():
    import vllm

    assert not unknown_among(set(vllm.SamplingParams.__struct_fields__) - INTERNAL)


def test_the_requests():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    for request in (ChatCompletionRequest(messages=[]), CompletionRequest(prompt="a"), ResponsesRequest(input="a")):
        schema = type(request)
        assert not unknown_among(sampling_fields(schema, inspect.getfile(schema), "to_sampling_params") - INTERNAL)
        assert ps.SamplingParams.from_openai(request.model_dump(), max_tokens=None) == ps.SamplingParams()
