"""A small OpenAI-compatible server on SmolLM2. This half speaks the protocol, and `server_engine.py` decodes."""

import argparse
import asyncio
import dataclasses
import json
import threading
import time
import uuid

import llguidance
import uvicorn
from server_engine import SLOTS, Engine, Job
from smol_model import NAME
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import portable_sampling as ps

MAX_BODY_BYTES = 2**16
MAX_STOPS = 16
REASONS = {ps.Finish.NONE: None, ps.Finish.STOP: "stop", ps.Finish.LENGTH: "length", ps.Finish.ERROR: "error"}


class Completions:
    """How one endpoint reads its prompt and writes a choice."""

    whole = chunk = "text_completion"

    def __init__(self, engine):
        self.engine, self.tokenizer = engine, engine.tokenizer

    def prompt_ids(self, body):
        # The tokenizer drops some control characters, so even a string that is not empty may have no token.
        if not isinstance(prompt := body.get("prompt"), str) or not (ids := self.tokenizer.encode(prompt)):
            raise ValueError("prompt must be one string, of at least one token")
        return ids

    def choice(self, text, scored, streaming):
        logprobs = {
            "tokens": [self.tokenizer.decode(token) for token, _ in scored],
            "token_logprobs": [entry and entry.logprob for _, entry in scored],
            "top_logprobs": [entry and self.by_text(entry.top) for _, entry in scored],
        }
        return {"text": text, "logprobs": logprobs if scored else None}

    def by_text(self, logprobs):
        return {self.tokenizer.decode(token): logprob for token, logprob in logprobs.items()}

    def job(self, body, send):
        # What this server sees to itself is overridden, or `from_openai` would refuse it.
        params = ps.SamplingParams.from_openai(body, stop=None, response_format=None)
        if not body.get("ignore_eos"):
            params = dataclasses.replace(params, stop_token_ids=[*params.stop_token_ids, self.tokenizer.eos_token_id])
        n, stops = body.get("n") or 1, body.get("stop") or []
        if not isinstance(n, int) or not 1 <= n <= SLOTS:
            raise ValueError(f"n must be from 1 to {SLOTS}")
        stops = stops if isinstance(stops, list) else [stops]
        if len(stops) > MAX_STOPS or not all(stop and isinstance(stop, str) for stop in stops):
            raise ValueError(f"stop must be up to {MAX_STOPS} strings that are not empty")
        return Job(self.prompt_ids(body), params, n, stops, self.matcher(body), bool(body.get("echo")), send)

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
            job = self.job(body, lambda event: loop.call_soon_threadsafe(events.put_nowait, event))
            self.engine.jobs.put(job)
            if refusal := await events.get():
                raise refusal
        except (TypeError, ValueError, RecursionError) as error:
            return JSONResponse({"error": {"message": str(error), "type": "invalid_request_error"}}, 400)
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": NAME}
        if body.get("stream"):
            return StreamingResponse(self.stream(job, events, head), media_type="text/event-stream")
        pieces = [piece async for piece in pieces_of(job, events, http)]
        choices = [self.joined(index, [piece for piece in pieces if piece.index == index]) for index in range(job.n)]
        made = sum(len(piece.tokens) for piece in pieces if not piece.is_echo)
        usage = {"prompt_tokens": len(job.prompt_ids), "completion_tokens": made}
        usage["total_tokens"] = sum(usage.values())
        return JSONResponse(head | {"object": self.whole, "choices": choices, "usage": usage})

    async def stream(self, job, events, head):
        begun = set()
        try:
            async for piece in pieces_of(job, events):
                choice = self.joined(piece.index, [piece], streaming=True)
                if piece.index in begun and "delta" in choice:  # Clients join every string of the deltas.
                    del choice["delta"]["role"]
                begun.add(piece.index)
                yield f"data: {json.dumps(head | {'object': self.chunk, 'choices': [choice]})}\n\n"
            yield "data: [DONE]\n\n"
        finally:
            job.aborted = True

    def joined(self, index, pieces, streaming=False):
        text, finish = "".join(piece.text for piece in pieces), pieces[-1].finish if pieces else ps.Finish.NONE
        scored = [pair for piece in pieces if piece.logprobs for pair in zip(piece.tokens, piece.logprobs, strict=True)]
        return {"index": index, "finish_reason": REASONS[finish], **self.choice(text, scored, streaming)}


class Chat(Completions):
    whole, chunk = "chat.completion", "chat.completion.chunk"

    def prompt_ids(self, body):
        if body.get("echo"):
            raise ValueError("echo is for /v1/completions")
        if not isinstance(messages := body.get("messages"), list) or not messages or not all(map(is_text, messages)):
            raise ValueError("messages must be a list of objects with a role and a content, both strings")
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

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


def is_text(message):
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


async def read_json(http):
    data = b""
    async for part in http.stream():
        if len(data := data + part) > MAX_BODY_BYTES:
            raise ValueError(f"the body has more than {MAX_BODY_BYTES} bytes")
    return json.loads(data)


async def pieces_of(job, events, http=None):
    """Until every choice has finished, or the client has left."""
    unfinished = job.n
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
