"""The server under test: which requests it takes, and the means to send many of them."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol

from .answers import Choice, Token, choices_of
from .connection import NotFound, Refused, ServerError

Body = Mapping[str, Any]

#: Open-ended, so that many tokens have real alternatives. The last invites repeats, which n-gram drafters need.
PROMPTS = (
    "Here is a strange story. One night,",
    "My favourite hobby is",
    "Continue with random words: river, lamp,",
    "Keep going at random: red blue blue red green blue red red green",
)
#: The tokens in one completion. With a prompt, they fit in the 64 that llama.cpp's penalties look back on.
LENGTH = 32
#: The most requests that `Server.negotiate` sends.
NEGOTIATION_REQUESTS = 20

# A server may have other defaults, so each setting is turned off by name. The first value that it accepts is used.
_NEUTRAL = {
    "temperature": (1,),
    "top_p": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
}
_NUM_LOGPROBS = (20, 5)


def _num_likeliest(token: Token) -> int:
    """A server may append the drawn token to its list of the most likely ones."""
    return len(token.top) - (bool(token.top) and token.top[-1][0] == token.text)


class Transport(Protocol):
    def post(self, path: str, body: dict[str, Any]) -> object: ...

    def redacted(self, text: str) -> str: ...


@dataclass
class Server:
    transport: Transport
    model: str
    #: None until `negotiate` has found an endpoint that works.
    chat: bool | None
    concurrency: int
    #: No request is sent after this many.
    most_requests: int
    on_request: Callable[[], object] = lambda: None

    def __post_init__(self) -> None:
        self.requests, self._lock = 0, threading.Lock()
        self.neutral: dict[str, Any] = {}
        #: How many log-probabilities it gives for each token.
        self.num_logprobs = 0

    def negotiate(self) -> None:
        """Find the endpoint, the neutral settings and the number of log-probabilities that the server takes."""
        if self.chat is None:
            try:
                self.complete(PROMPTS[0], max_tokens=1)
            except (NotFound, Refused):
                self.chat = True
        self.complete(PROMPTS[0], max_tokens=1)
        for name, values in _NEUTRAL.items():
            if (value := next((value for value in values if self._takes({name: value})), None)) is not None:
                self.neutral[name] = value
        for asked in _NUM_LOGPROBS:
            self.num_logprobs = asked
            if choice := self._takes({"max_tokens": 8}):
                self.num_logprobs = min(asked, max(map(_num_likeliest, choice.tokens), default=0))
                return
        self.num_logprobs = 0

    def _takes(self, body: Body) -> Choice | None:
        try:
            return self.complete(PROMPTS[0], **{"max_tokens": 1, **body})
        except Refused:
            return None

    def complete(self, prompt: str, **body: Any) -> Choice:
        return self.choices(prompt, **body)[0]

    def choices(self, prompt: str, *, scored: bool = True, **body: Any) -> list[Choice]:
        """Send one request. `scored` asks for log-probabilities, if the server has them."""
        with self._lock:
            if self.requests >= self.most_requests:
                raise ServerError(f"the audit has sent all of its {self.most_requests} requests")
            self.requests += 1
            self.on_request()
        body = {"model": self.model, "max_tokens": LENGTH, **self.neutral, **body}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        if scored and (count := self.num_logprobs):
            body |= {"logprobs": True, "top_logprobs": count} if self.chat else {"logprobs": count}
        return choices_of(self.transport.post("chat/completions" if self.chat else "completions", body))

    def complete_all(self, requests: Iterable[tuple[str, Body]]) -> list[Choice]:
        """Send the requests side by side. The first error cancels those that are still waiting.

        Unlike an executor, this pool lets Ctrl-C end the program while a server keeps a request open.
        """
        with ThreadPool(self.concurrency) as pool:
            try:
                return list(pool.imap(lambda request: self.complete(request[0], **request[1]), requests))
            except (Refused, ServerError):
                pool.terminate()
                pool.join()  # The next check must not add its requests to those that are still open.
                raise

    def quoted(self, text: str) -> str:
        """The server's text, for a message."""
        return repr(self.transport.redacted(text)[:60])
