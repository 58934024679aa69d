"""What the `audit` command sends, and where. Every server here is a mock on loopback that the test starts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from simulated_server import Simulated

from portable_sampling_conformance.audit.connection import KEY_VARIABLE, MOST_RETRIES, Refused, base_url
from portable_sampling_conformance.audit.report import read_audit, write_audit
from portable_sampling_conformance.cli import main

KEY = "sk-secret/KEY+123"
SAMPLE = Path(__file__).parents[1] / "samples/audit-1.json"


@pytest.fixture
def serve():
    """Starts a server. `answer` gets the path and the body, and returns a status, a body and headers."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                server.seen.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
                status, body, headers = answer(
                    self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))
                )
                self.send_response(status)
                for name, value in {"content-type": "application/json", **headers}.items():
                    self.send_header(name, value)
                with contextlib.suppress(ConnectionError):  # The client may have been interrupted.
                    self.end_headers()
                    self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def correct(path, body):
    try:
        return 200, Simulated().post(path, body), {}
    except Refused as refusal:
        return 400, {"error": {"message": str(refusal)}}, {}


def audit(server, *options):
    return main(["audit", "--url", server.url, "--model", "mock", *(options or ("--check", "max-tokens"))])


def test_the_environment_sends_nothing_elsewhere_and_adds_no_secret(serve, monkeypatch):
    server, other = serve(correct), serve(correct)
    for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.setenv(name, other.url)
    for name in ("NO_PROXY", "no_proxy", KEY_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: ambient")
    assert audit(server) == 0
    assert not other.seen and "ambient" not in str(server.seen) and os.environ["OPENAI_API_KEY"] == "ambient"
    assert {path for path, _ in server.seen} == {"/v1/completions"}


@pytest.mark.parametrize("status", [301, 307, 308])
def test_a_redirect_is_not_followed(serve, status, capsys):
    other = serve(correct)
    assert audit(serve(lambda path, _: (status, {}, {"location": other.url + path}))) == 2
    assert not other.seen and "redirects" in capsys.readouterr().err


def test_the_key_is_sent_and_reaches_no_output(serve, tmp_path):
    """The server quotes the key in its errors, its headers and its text, and the package is told to log everything."""

    def echo(path, body):
        if "min_tokens" in body or "n" in body:
            return 400 if "n" in body else 500, {"error": {"message": f"{'x' * 290} {KEY}"}}, {"x-echo": KEY}
        return 200, {"choices": [{"text": KEY[:1] * 40, "finish_reason": KEY}]}, {"x-echo": KEY}

    server, path = serve(echo), tmp_path / "audit.json"
    command = [sys.executable, "-m", "portable_sampling_conformance.cli", "audit", "--url", f"{server.url}/{KEY}"]
    command += ["--model", KEY, "--json", path, "--check=n", "--check=stop", "--check=min-tokens"]
    environment = os.environ | {KEY_VARIABLE: f" {KEY}\r\n", "OPENAI_LOG": "debug"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert [finding.outcome for finding in read_audit(path).findings] == ["refused", "failed", "error"], done.stderr
    assert KEY[:6] not in done.stdout + done.stderr + path.read_text()
    assert {headers["authorization"] for _, headers in server.seen} == {f"Bearer {KEY}"}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, {"error": {"message": f"wrong key {KEY[:9]}..."}}, {}), KEY_VARIABLE),
        ((404, {"error": {"message": "no such model"}}, {}), "HTTP 404: no such model"),
        ((429, {}, {"retry-after-ms": "1"}), "lower --concurrency"),
        ((200, b"<html>", {}), "not JSON"),
        ((200, b"<html>", {"content-type": "text/html"}), "not a completion"),
        ((200, {"choices": []}, {}), "no choices"),
    ],
)
def test_a_server_that_gives_no_completion_is_explained(serve, answer, cause, monkeypatch, capsys):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert audit(serve(lambda *_: answer)) == 2
    error = capsys.readouterr().err
    assert cause in error and KEY[:6] not in error


def test_only_a_rate_limit_is_retried(serve, tmp_path, capsys):
    limited = 429, {}, {"retry-after-ms": "1"}
    server = serve(lambda path, body: limited if len(server.seen) % 3 else correct(path, body))
    assert audit(server, "--check", "max-tokens", "--json", str(tmp_path / "audit.json")) == 0
    assert len(server.seen) == 3 * read_audit(tmp_path / "audit.json").requests
    assert f"retried up to {MOST_RETRIES} times" in capsys.readouterr().err

    cut_short = 200, b"{", {"content-length": "9"}
    for answer, sent in ((limited, 1 + MOST_RETRIES), ((503, {}, {"x-should-retry": "true"}), 1), (cut_short, 1)):
        server = serve(lambda *_, answer=answer: answer)
        assert audit(server) == 2 and len(server.seen) == sent


def test_a_request_that_times_out_is_not_sent_again(serve, capsys):
    released = threading.Event()
    server = serve(lambda path, body: released.wait() and correct(path, body))
    try:
        assert audit(server, "--timeout", "1") == 2
    finally:
        released.set()
    assert len(server.seen) <= 1 and "raise --timeout" in capsys.readouterr().err


def test_chat_is_used_if_there_are_no_completions(serve, tmp_path):
    def only_chat(path, body):
        if "chat" not in path:
            return 404, {}, {}
        choice = {"message": {"content": "a"}, "finish_reason": "length"}
        return 200, {"choices": [choice], "usage": {"completion_tokens": body["max_tokens"]}}, {}

    assert audit(serve(only_chat), "--check", "Max_Tokens", "--json", str(tmp_path / "audit.json")) == 0
    assert read_audit(tmp_path / "audit.json").endpoint == "chat"


def test_a_server_that_keeps_failing_is_left_alone(serve, tmp_path, capsys):
    server = serve(lambda path, body: correct(path, body) if len(server.seen) < 12 else (500, {}, {}))
    assert audit(server, "--json", str(tmp_path / "audit.json")) == 1
    report = read_audit(tmp_path / "audit.json")
    assert report.counts == {"error": 3, "not-run": 16} and report.requests == len(server.seen) < 100
    output = capsys.readouterr()
    assert "Sending at most" in output.err and "INCOMPLETE: 16 not-run, 3 error" in output.out


def test_an_audit_with_undecided_checks_passes_only_in_part(serve, capsys):
    server = serve(lambda path, body: (400, {}, {}) if "logprobs" in body else correct(path, body))
    assert audit(server, "--check=max-tokens", "--check=top-k") == 0
    assert "PASSED IN PART: 1 unsupported, 1 passed" in capsys.readouterr().out


@pytest.mark.slow
def test_ctrl_c_writes_the_report_without_waiting_for_open_requests(serve, tmp_path):
    stuck, released = threading.Event(), threading.Event()

    def hanging(path, body):
        if body["max_tokens"] > 8:
            stuck.set()
            released.wait()
        return correct(path, body)

    command = [sys.executable, "-m", "portable_sampling_conformance.cli", "audit", "--url", serve(hanging).url]
    command += ["--model=mock", "--timeout=3600", "--json", tmp_path / "audit.json"]
    # A test run that a shell started in the background would pass on that it ignores Ctrl-C.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as client:
        try:
            assert stuck.wait(300)
            client.send_signal(signal.SIGINT)
            assert client.wait(300) == 1
        finally:
            client.kill()
            released.set()
    assert read_audit(tmp_path / "audit.json").counts == {"not-run": 19}


def test_bad_options_send_nothing(serve, monkeypatch, capsys):
    server = serve(correct)
    for url, options, cause in (
        ("", (), "must be an http or https address"),
        (server.url.removeprefix("http://"), (), "must be an http or https address"),
        (server.url.replace("//", f"//user:{KEY.replace('/', '')}@"), (), "must not have a password"),
        (f"{server.url}/v1?key={KEY}", (), "must not have a password"),
        (server.url, ("--check", "top-q"), "there is no check 'top-q'"),
    ):
        assert main(["audit", "--url", url, "--model", "mock", *options]) == 2
        error = capsys.readouterr().err
        assert cause in error and KEY[:6] not in error
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\nmore")
    assert audit(server) == 2 and KEY[:6] not in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["audit", "--model", "mock"])
    assert not server.seen


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/ ", "/v1/completions", "/v1/chat/completions"])
def test_the_url_may_be_typed_in_any_usual_way(path):
    assert base_url(f"http://localhost:8000{path}") == "http://localhost:8000/v1"


def test_the_stored_sample_opens_whole(tmp_path):
    write_audit(tmp_path / "again.json", read_audit(SAMPLE))
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAMPLE.read_text())
