"""`SamplingParams.from_openai` knows every sampling field of the installed SGLang."""

from pathlib import Path

import pytest
from request_keys import sampling_fields, unknown_among

import portable_sampling as ps

pytestmark = pytest.mark.engine("sglang")

#: SGLang derives these from the fields that a client sends.
INTERNAL = {"stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len", "is_normalized"}
INTERNAL |= {"ebnf_full_assistant", "chat_template_kwargs"}


def test_the_sampling_params():
    from sglang.srt.sampling.sampling_params import SamplingParams

    assert not unknown_among(set(SamplingParams.__struct_fields__) - INTERNAL)


def test_the_requests():
    from sglang.srt.entrypoints.openai import protocol

    in_protocol = protocol.__file__, "to_sampling_params"
    in_server = Path(protocol.__file__).with_name("serving_completions.py"), "_build_sampling_params"
    for request, builder in [
        (protocol.ChatCompletionRequest(messages=[{"role": "user", "content": "a"}]), in_protocol),
        (protocol.CompletionRequest(prompt="a"), in_server),
        (protocol.ResponsesRequest(input="a"), in_protocol),
    ]:
        assert not unknown_among(sampling_fields(type(request), *builder) - INTERNAL)
        params = ps.SamplingParams.from_openai(request.model_dump(), max_tokens=None, top_k=None)
        assert params == ps.SamplingParams()
