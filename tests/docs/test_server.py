"""The example server, on loopback, through the real `openai` client."""

import ast
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
import transformers

import portable_sampling as ps

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTING = {"model": MODEL, "prompt": "one, two, three, four,", "temperature": 0, "max_tokens": 8}
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Name a city, and its country."}], "max_tokens": 8}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as output:
        server = subprocess.Popen([sys.executable, EXAMPLES / "server.py", "--port", "0"], stderr=output)
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"{address[0]}/v1", api_key="none", max_retries=0, http_client=direct, timeout=300)
        assert "Traceback" not in log.read_text()
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def health(client):
    return client.get(str(client.base_url.join("/health")), cast_to=object)


def test_it_uses_only_public_names():
    for file in ("server.py", "server_engine.py", "smol_model.py", "beam_search.py"):
        source = (EXAMPLES / file).read_text()
        attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
        assert {node.attr for node in attributes if ast.unparse(node.value) == "ps"} <= set(ps.__all__)
        assert not any(node.attr.startswith("_") for node in attributes) and "portable_sampling." not in source


def test_streaming_gives_the_whole_answer_and_neighbours_change_nothing(client):
    whole = client.chat.completions.create(**CHAT, seed=3, top_p=0.9)
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(client.completions.create, **COUNTING, frequency_penalty=0.1)
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**CHAT, seed=3, top_p=0.9, stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.finish_reason for chunk in chunks] == [None] * 7 + ["length"] and whole.usage.completion_tokens == 8
    assert neighbour.result().choices[0].text.startswith(" five, six")


def test_the_client_can_join_a_stream_into_messages(client):
    with client.chat.completions.stream(**CHAT, n=2) as stream:
        for _ in stream:
            pass
        assert [choice.message.role for choice in stream.current_completion_snapshot.choices] == ["assistant"] * 2


def test_stop_token_ids_join_the_end_of_text_unless_that_is_ignored(client, tokenizer):
    stops, ends = {"stop_token_ids": tokenizer.encode(" six")}, {"logit_bias": {str(tokenizer.eos_token_id): 100}}
    bodies = stops, stops | ends, ends | {"ignore_eos": True}
    made = [client.completions.create(**COUNTING, extra_body=body).usage.completion_tokens for body in bodies]
    assert made == [3, 1, 8]


def test_n(client):
    choices = client.chat.completions.create(**CHAT, seed=7, n=3).choices
    assert len({choice.message.content for choice in choices}) == 3
    assert choices[2].message == client.chat.completions.create(**CHAT, seed=ps.derive_seed(7, 2)).choices[0].message


@pytest.mark.parametrize("max_tokens", [5, 30])
def test_a_stop_string_across_tokens(client, max_tokens):
    given = COUNTING | {"stop": ["ix, se", "never"], "max_tokens": max_tokens}
    whole, chunks = client.completions.create(**given), list(client.completions.create(**given, stream=True))
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (" five, s", "stop")
    assert "".join(chunk.choices[0].text for chunk in chunks) == " five, s" and whole.usage.completion_tokens == 5


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"stop": ",", "min_tokens": 2}, " five, six"),
        ({"stop": "e,", "min_tokens": 1}, " fiv"),
        ({"stop": ["e, six", ", s"]}, " five"),
        ({"stop": "si", "include_stop_str_in_output": True}, " five, si"),
        ({"stop_token_ids": [28]}, " five"),  # Token 28 is the comma.
        ({"stop_token_ids": [28], "include_stop_str_in_output": True}, " five,"),
    ],
)
def test_stops_cut_the_text_as_in_vllm(client, body, text):
    whole = client.completions.create(**COUNTING, extra_body=body).choices[0]
    chunks = client.completions.create(**COUNTING, extra_body=body, stream=True)
    assert (whole.text, whole.finish_reason, "".join(chunk.choices[0].text for chunk in chunks)) == (text, "stop", text)


def test_a_reply_that_ends_inside_a_character_keeps_its_text(client, tokenizer):
    token = tokenizer.convert_tokens_to_ids("Ġâ")  # A space, and the first of a character's three bytes.
    reply = client.completions.create(**COUNTING | {"max_tokens": 2}, logit_bias={str(token): 100})
    assert reply.choices[0].text == " \ufffd \ufffd"


def test_top_tokens_with_one_text_report_the_likeliest(client):
    [choice] = client.completions.create(**COUNTING | {"prompt": "今天天气很好", "max_tokens": 2}, logprobs=20).choices
    pairs = zip(choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=True)
    assert "\ufffd" in choice.logprobs.tokens and all(best == max(top.values()) for best, top in pairs)


def test_prompts_as_lists_and_as_token_ids(client, tokenizer):
    texts = [COUNTING["prompt"], "a, b, c, d,"]
    ids = [tokenizer.encode(text) for text in texts]
    for prompt, wanted in [(ids[0], [" five"]), (ids, [" five", " e"]), (texts, [" five", " e"])]:
        choices = client.completions.create(**COUNTING | {"prompt": prompt, "max_tokens": 1}, n=2).choices
        assert [choice.text for choice in choices] == [text for text in wanted for _ in range(2)]


def test_a_message_in_parts_and_a_stream_with_usage(client):
    whole = client.chat.completions.create(**CHAT, temperature=0)
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT["messages"][0]["content"]}]}]
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**CHAT | {"messages": parts}, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (last.choices, last.usage) == ([], whole.usage)


def test_text_in_bad_words(client):
    assert "five" not in client.completions.create(**COUNTING, extra_body={"bad_words": ["five"]}).choices[0].text


def test_text_in_drys_breakers(client):
    def reply(**body):
        repeating = COUNTING | {"prompt": "a, b, a, b, a, b, a,", "max_tokens": 1}
        return client.completions.create(**repeating, extra_body={"dry_multiplier": 50, **body}).choices[0].text

    assert reply() != " b"
    assert reply(dry_sequence_breakers=[","]) == reply(dry_sequence_breakers='[","]') == " b"


def test_logprobs_and_echo_are_the_models(client):
    made = client.completions.create(**COUNTING, logprobs=2).choices[0]
    text = COUNTING["prompt"] + made.text
    scored = client.completions.create(model=MODEL, prompt=text, max_tokens=0, echo=True, logprobs=1)
    (choice,), ids = scored.choices, transformers.AutoTokenizer.from_pretrained(MODEL).encode(text, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(ids).logits[0, :-1]
    wanted = logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    assert (choice.text, choice.finish_reason, scored.usage.completion_tokens) == (text, "length", 0)
    assert choice.logprobs.token_logprobs == pytest.approx([None, *wanted], abs=1e-3)
    assert made.logprobs.token_logprobs == pytest.approx(wanted[-8:], abs=1e-3)
    for entry in (
        client.chat.completions.create(**CHAT, temperature=0, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    ):
        assert len(entry.top_logprobs) == 3 and entry.top_logprobs[0].bytes == list(entry.token.encode())


def test_logit_bias(client):
    (five,) = transformers.AutoTokenizer.from_pretrained(MODEL).encode(" five")
    assert client.completions.create(**COUNTING, logit_bias={str(five): 100}).choices[0].text == " five" * 8
    assert " five" not in client.completions.create(**COUNTING, logit_bias={str(five): -100}).choices[0].text


def test_a_json_schema(client):
    properties = {"city": {"enum": ["Paris", "Lima"]}, "large": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    for choice in client.chat.completions.create(**CHAT | {"max_tokens": 40}, n=2, response_format=wanted).choices:
        answer = json.loads(choice.message.content)
        assert choice.finish_reason == "stop" and answer["city"] in ("Paris", "Lima") and type(answer["large"]) is bool


def test_an_abort_frees_its_slots(client):
    before = health(client)["steps"]
    with client.completions.create(
        **COUNTING | {"max_tokens": 240}, extra_body={"min_tokens": 240}, n=2, stream=True
    ) as stream:
        next(stream)
        assert health(client)["running"] == 2
    while health(client)["running"]:
        time.sleep(0.05)
    assert health(client)["steps"] - before < 240


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_p": 7}, "top_p"),
        ({"logit_bias": {"999999": 1}}, "outside the vocabulary"),
        ({"prompt": "word " * 300}, "max_len"),
        ({"prompt": "a" * 70_000}, "bytes"),
        ({"prompt": "\x04"}, "at least one token"),
        ({"prompt": [1, 999999]}, "the model's token ids"),
        ({"prompt": ["a", "word " * 300]}, "max_len"),
        ({"echo": "perhaps"}, "echo"),
        ({"n": 9}, "n must be"),
        ({"extra_body": {"mirostat": 2}}, "mirostat"),
        (
            {"extra_body": {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}},
            "schema",
        ),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_server_goes_on(client, changes, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.completions.create(**COUNTING | changes)
    assert client.completions.create(**COUNTING | {"max_tokens": 1}).choices[0].text == " five"
