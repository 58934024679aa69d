"""The audit's only contact with the network. It posts to one base URL, and keeps the API key out of every message."""

import os
import re
import ssl
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from ..errors import UsageError

KEY_VARIABLE = "PORTABLE_SAMPLING_API_KEY"
#: How often a request is sent again after HTTP 429. Without a Retry-After header, the waits add up to about a minute.
MOST_RETRIES = 10
_LONGEST_MESSAGE = 300


class Refused(Exception):
    """The server rejected a request as invalid."""


class ServerError(Exception):
    """The server did not answer a request properly."""


class NotFound(ServerError):
    """The server has no such endpoint or model."""


def base_url(url: str) -> str:
    """The URL without an endpoint's path. Errors do not repeat it, because it may hold a secret."""
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url.strip()):
        raise UsageError("--url must be an http or https address in ASCII, such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(f"--url must not have a password, a query or a fragment. Put an API key in {KEY_VARIABLE}")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _http_client() -> Any:
    import openai

    class Client(openai.DefaultHttpxClient):
        """Lets the package retry only HTTP 429. Any other failure is a finding, and may depend on the drawn tokens."""

        def send(self, request: Any, **options: Any) -> Any:
            try:
                response = super().send(request, **options)
            except Exception as error:  # The package does not retry an error of its own.
                if "Timeout" in type(error).__name__:
                    raise openai.APITimeoutError(request) from error
                raise openai.APIConnectionError(request=request) from error
            if response.status_code != 429:
                response.headers["x-should-retry"] = "false"
            return response

    # A proxy from the environment, or a redirect, would take the key to a host that the user did not name.
    return Client(trust_env=False, follow_redirects=False, verify=ssl.create_default_context())


class Connection:
    def __init__(self, url: str, key: str, timeout: float) -> None:
        self.url, self._key = base_url(url), key.strip().removeprefix("Bearer ")
        if not re.fullmatch(r"[\w.~+/=:@#$%^&*!?,-]*", self._key, re.ASCII):
            raise UsageError(f"{KEY_VARIABLE} has a space, a quote or another character that is not part of an API key")
        # The package reads keys, headers and a log level from variables that are meant for another service.
        others = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
        with mock.patch.dict(os.environ, others, clear=True):
            import openai

            self._client = openai.OpenAI(
                base_url=self.url,
                api_key=self._key or "none",
                timeout=timeout,
                max_retries=MOST_RETRIES,
                http_client=_http_client(),
            )

    def close(self) -> None:
        self._client.close()

    def redacted(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def post(self, path: str, body: dict[str, Any]) -> object:
        """The answer's JSON."""
        import openai

        try:
            return self._client.post(path, body=body, cast_to=object)
        except openai.APIStatusError as error:
            problem = self._explained(error.status_code, error.body)
        except openai.APITimeoutError:
            problem = ServerError("the server did not answer in time: raise --timeout, or lower --concurrency")
        except openai.APIConnectionError as error:
            problem = ServerError(f"the connection failed: {self._shortened(error.__cause__ or error)}")
        except (openai.OpenAIError, ValueError, RecursionError):
            problem = ServerError("the answer is not JSON")
        raise problem  # Outside the handlers, so that it does not carry the request and its headers.

    def _explained(self, status: int, body: object) -> Exception:
        if 300 <= status < 400:
            return ServerError(f"the server redirects (HTTP {status}), and the audit does not follow: give the new URL")
        if status in (401, 403):  # Such an answer often quotes a part of the key.
            return ServerError(f"the server denies access (HTTP {status}): put its API key in {KEY_VARIABLE}")
        if status == 429:
            return ServerError("the server keeps limiting the rate of requests (HTTP 429): lower --concurrency")
        text = self._shortened(body.get("message", body) if isinstance(body, dict) else body)
        kind = Refused if status in (400, 422) else NotFound if status in (404, 405, 501) else ServerError
        return kind(f"HTTP {status}: {text}")

    def _shortened(self, message: object) -> str:
        return " ".join(self.redacted(str(message)).split())[:_LONGEST_MESSAGE]
