"""The audit on loopback, against our example server and against llama.cpp's. Both serve a tiny random model."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import faulty_example_server
import pytest
import tiny_llama

from portable_sampling_conformance.audit.report import read_audit
from portable_sampling_conformance.audit.runner import CHECKS
from portable_sampling_conformance.cli import main

#: The fewest draws at which each check catches its fault with room to spare. The others need only 256.
DRAWS = {"later-tokens": 512, "later-tokens-unscored": 768, "logit-ban": 512, "repetition-penalty": 2048}
DRAWS |= dict.fromkeys(("temperature", "frequency-penalty", "logit-bias"), 1024)


@contextlib.contextmanager
def running(command, log, ready):
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        while not (address := re.search(ready + r" (http://127\.0\.0\.1:\d+)", log.read_text(errors="replace"))):
            assert server.poll() is None, log.read_text(errors="replace")
            time.sleep(0.1)
        yield address[1]
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    with running([sys.executable, faulty_example_server.__file__, folder], folder / "log", "running on") as url:
        yield url


@pytest.fixture
def audit(tmp_path):
    def run(url, model, *options):
        status = main(["audit", "--url", url, "--model", model, *options, "--json", str(tmp_path / "audit.json")])
        report = read_audit(tmp_path / "audit.json")
        assert status == (0 if report.ok else 1)
        return {finding.check: finding for finding in report.findings}

    return run


def not_passed(findings):
    return {name: (found.outcome, found.message) for name, found in findings.items() if found.outcome != "passed"}


@pytest.mark.slow
def test_the_example_server_passes(example, audit):
    findings = audit(example, "correct", "--draws", "1024")
    assert findings.keys() == CHECKS.keys() and not_passed(findings) == {}


@pytest.mark.slow
def test_its_chat_endpoint_passes(example, audit):
    checks = (f"--check={name}" for name in ("top-p", "logit-ban", "max-tokens"))
    assert not_passed(audit(example, "correct", "--endpoint", "chat", "--draws", "256", *checks)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_each_check_catches_its_planted_fault(example, audit, check):
    finding = audit(example, check, "--check", check, "--draws", str(DRAWS.get(check, 256)))[check]
    assert finding.outcome == "failed", finding


@pytest.mark.peers("gguf")
def test_llama_cpp_passes_except_that_it_ignores_min_tokens(audit, tmp_path):
    tiny_llama.save_as_gguf(tmp_path / "tiny.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(os.environ["LIBLLAMA"]).parents[1] / "bin/llama-server", "--model", tmp_path / "tiny.gguf"]
    command += f"--host 127.0.0.1 --port {port} --offline --no-webui --threads 1 --parallel 4 --ctx-size 1024".split()
    with running(command, tmp_path / "log", "listening on") as url:
        findings = audit(url, "tiny", "--draws", "2048")
    assert not_passed(findings) == {"min-tokens": ("failed", "min_tokens is 16, but the output ended after 1")}
    assert "llama.cpp" in findings["all-cuts"].message
