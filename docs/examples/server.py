"""A small OpenAI-compatible server on SmolLM2. This half speaks the protocol, and `server_engine.py` decodes."""

import argparse
import asyncio
import json
import threading
import time
import uuid

import llguidance
import msgspec
import uvicorn
from server_engine import SLOTS, Engine, Job
from smol_model import NAME
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import portable_sampling as ps

MAX_BODY_BYTES = 2**16
MAX_STOPS = 16
REASONS = {
    ps.Finish.NONE: None,
    ps.Finish.STOP: "stop",
    ps.Finish.LENGTH: "length",
    ps.Finish.ERROR: "error",
    ps.Finish.REPETITION: "repetition",
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False


class Options(msgspec.Struct):
    """The keys of a body that this server handles itself. `SamplingParams.from_openai` reads the others."""

    n: int = 1
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)


class Completions:
    """The completions endpoint. `Chat` changes how it reads a prompt and writes a choice."""

    whole = chunk = "text_completion"

    def __init__(self, engine):
        self.engine, self.tokenizer = engine, engine.tokenizer

    def prompts(self, body, options):
        """A prompt is a string or a list of token ids, and a body holds one prompt or a list of them."""
        given = body.get("prompt")
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = [
            self.tokenizer.encode(each) if isinstance(each, str) else each for each in (given if is_batch else [given])
        ]
        known = range(self.engine.model.vocab_size)
        # The tokenizer drops some control characters, so even a string that is not empty may have no token.
        if not all(
            isinstance(ids, list) and ids and all(type(i) is int and i in known for i in ids) for ids in prompts
        ):
            raise ValueError("each prompt must be a string or a list of the model's token ids, of at least one token")
        return prompts

    def choice(self, text, scored, streaming):
        logprobs = {
            "tokens": [self.tokenizer.decode(token) for token, _ in scored],
            "token_logprobs": [entry and entry.logprob for _, entry in scored],
            "top_logprobs": [entry and self.by_text(entry.top | {token: entry.logprob}) for token, entry in scored],
        }
        return {"text": text, "logprobs": logprobs if scored else None}

    def by_text(self, logprobs):
        """Tokens can have the same text, as parts of a character do. The most likely of them gives the value."""
        texts = {}
        for token in sorted(logprobs, key=logprobs.get, reverse=True):
            texts.setdefault(self.tokenizer.decode(token), logprobs[token])
        return texts

    def job(self, body, options, send):
        # `from_openai` would refuse the two keys that are overridden here, because it cannot honour them itself.
        params = ps.SamplingParams.from_openai(
            body, defaults=self.engine.defaults, tokenizer=self.tokenizer, stop=None, response_format=None
        )
        prompts = self.prompts(body, options)
        if not 1 <= options.n * len(prompts) <= SLOTS:
            raise ValueError(f"n must be at least 1, and all prompts together may have at most {SLOTS} choices")
        stops = [options.stop] if options.stop and isinstance(options.stop, str) else list(options.stop)
        if len(stops) > MAX_STOPS or not all(stops):
            raise ValueError(f"stop must be up to {MAX_STOPS} strings that are not empty")
        keeps_stop = options.include_stop_str_in_output or options.no_stop_trim
        matcher = self.matcher(body)
        return Job(
            prompts, params, options.n, stops, keeps_stop, options.skip_special_tokens, options.echo, matcher, send
        )

    def matcher(self, body):
        match body.get("response_format"):
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                schema = {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                pass
            case _:
                raise ValueError("response_format must be text, json_object, or json_schema with a schema")
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})
        if (matcher := llguidance.LLMatcher(self.engine.grammar_tokenizer, grammar, log_level=0)).is_error():
            raise ValueError(f"response_format has a schema that cannot be used: {matcher.get_error()}")
        return matcher

    async def respond(self, http):
        loop, events = asyncio.get_running_loop(), asyncio.Queue()
        try:
            body = await read_json(http)
            options = msgspec.convert({key: x for key, x in body.items() if x is not None}, Options, strict=False)
            job = self.job(body, options, lambda event: loop.call_soon_threadsafe(events.put_nowait, event))
            self.engine.jobs.put(job)
            if refusal := await events.get():
                raise refusal
        except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
            return JSONResponse({"error": {"message": str(error), "type": "invalid_request_error"}}, 400)
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": NAME}
        if options.stream:
            chunks = self.stream(job, events, head | {"object": self.chunk}, options.stream_options.include_usage)
            return StreamingResponse(chunks, media_type="text/event-stream")
        pieces = [piece async for piece in pieces_of(job, events, http)]
        choices = [self.joined(i, [piece for piece in pieces if piece.index == i]) for i in range(job.num_choices)]
        return JSONResponse(head | {"object": self.whole, "choices": choices, "usage": usage_of(job, pieces)})

    async def stream(self, job, events, head, includes_usage):
        pieces, begun = [], set()
        try:
            async for piece in pieces_of(job, events):
                choice = self.joined(piece.index, [piece], streaming=True)
                if piece.index in begun and "delta" in choice:  # A client joins the strings of all deltas, roles too.
                    del choice["delta"]["role"]
                begun.add(piece.index)
                pieces.append(piece)
                yield f"data: {json.dumps(head | {'choices': [choice]})}\n\n"
            if includes_usage:
                yield f"data: {json.dumps(head | {'choices': [], 'usage': usage_of(job, pieces)})}\n\n"
            yield "data: [DONE]\n\n"
        finally:
            job.aborted = True

    def joined(self, index, pieces, streaming=False):
        text, finish = "".join(piece.text for piece in pieces), pieces[-1].finish if pieces else ps.Finish.NONE
        scored = [pair for piece in pieces if piece.logprobs for pair in zip(piece.tokens, piece.logprobs, strict=True)]
        return {"index": index, "finish_reason": REASONS[finish], **self.choice(text, scored, streaming)}


class Chat(Completions):
    whole, chunk = "chat.completion", "chat.completion.chunk"

    def prompts(self, body, options):
        if options.echo:
            raise ValueError("echo is for /v1/completions")
        if not isinstance(messages := body.get("messages"), list) or not messages:
            raise ValueError("messages must be a list of at least one message")
        conversation = [as_text(message) for message in messages]
        return [self.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)]

    def choice(self, text, scored, streaming):
        content = [
            self.entry(token, entry.logprob) | {"top_logprobs": [self.entry(*pair) for pair in entry.top.items()]}
            for token, entry in scored
        ]
        message = {"delta" if streaming else "message": {"role": "assistant", "content": text}}
        return message | {"logprobs": {"content": content} if scored else None}

    def entry(self, token, logprob):
        token_bytes = self.engine.grammar_tokenizer.decode_bytes([token])
        return {"token": self.tokenizer.decode(token), "logprob": logprob, "bytes": list(token_bytes)}


def as_text(message):
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": str(role), "content": [*parts]} if all(isinstance(part, dict) for part in parts):
            if all(isinstance(part.get("text"), str) for part in parts):
                return {"role": role, "content": "\n".join(part["text"] for part in parts)}
    raise ValueError("each of messages must have a role, and a content that is a string or a list of text parts")


def usage_of(job, pieces):
    read, made = sum(map(len, job.prompts)), sum(len(piece.tokens) for piece in pieces if not piece.is_echo)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


async def read_json(http):
    data = b""
    async for part in http.stream():
        if len(data := data + part) > MAX_BODY_BYTES:
            raise ValueError(f"the body has more than {MAX_BODY_BYTES} bytes")
    if not isinstance(body := json.loads(data), dict):
        raise ValueError("the body must be a JSON object")
    return body


async def pieces_of(job, events, http=None):
    """Yield the job's pieces until every choice has finished, or the client has left."""
    unfinished = job.num_choices
    while unfinished and not job.aborted:
        yield (piece := await events.get())
        unfinished -= bool(piece.finish)
        job.aborted = http is not None and await http.is_disconnected()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    port, engine = parser.parse_args().port, Engine()
    threading.Thread(target=engine.run, daemon=True).start()
    routes = [
        Route("/v1/completions", Completions(engine).respond, methods=["POST"]),
        Route("/v1/chat/completions", Chat(engine).respond, methods=["POST"]),
        Route("/v1/models", lambda _: JSONResponse({"object": "list", "data": [{"id": NAME, "object": "model"}]})),
        Route("/health", lambda _: JSONResponse({"running": len(engine.running), "steps": engine.steps})),
    ]
    uvicorn.run(Starlette(routes=routes), host="127.0.0.1", port=port, access_log=False)


if __name__ == "__main__":
    main()
