"""`portable-sampling check` and `info`, as a vendor runs them."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from portable_sampling.ops import OPS
from portable_sampling_conformance import errors
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.reports.report import read_report

UNRULY = ["check", "--device", "cpu", "--setup", "unruly_backends:by_vocabulary"]
pytestmark = pytest.mark.usefixtures("in_scratch")


def cases(*names):
    return [word for name in names for word in ("--case", f"entropy/differential/{name}")]


@pytest.mark.slow
def test_eager_passes_the_quick_level(capsys):
    assert main(["check", "--backend", "eager", "--device", "cpu", "--quick", "--json", "out/eager.json"]) == 0
    report = read_report("out/eager.json")
    assert {op: report.standing(op).verdict for op in report.providers} == dict.fromkeys(OPS, "passed")
    assert (report.evidence, report.level, report.false_alarm) == ("device", "quick", 1e-6)
    assert {"python", "torch", "portable-sampling"} <= report.environment.libraries.keys()
    shown = capsys.readouterr()
    assert "[1/" in shown.err and "PASSED" in shown.out and "total-variation bias of 0.04" in shown.out

    # The sample was written by another process and an earlier release: inputs and tokens must never drift.
    assert main(["compare", "out/eager.json", str(Path(__file__).parent / "samples/report-1.json")]) == 0
    assert "in 3 cases, with 0 disagreements" in capsys.readouterr().out


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_case(capsys):
    names = ("v1", "v2-float16", "v33-int32", "v128-one-row", "v129-bfloat16", "v4099-flat")
    assert main([*UNRULY, *cases(*names), "--timeout", "8", "--json", "r.json", "--junit", "r.xml"]) == 1
    results = {case.id.rpartition("/")[2]: case for case in read_report("r.json").cases}
    assert [results[name].outcome for name in names] == ["crashed", "timeout", "crashed", "raised", "failed", "passed"]
    assert "Segmentation fault" in results["v1"].message and "unruly_backends.py" in results["v1"].message
    assert "no answer after 8 s" in results["v2-float16"].message and "in entropy" in results["v2-float16"].message
    assert "status 7" in results["v33-int32"].message
    assert "\x1b" not in capsys.readouterr().out

    suite = ElementTree.parse("r.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["6", "1", "4", "0"]
    assert suite.find("properties/property[@name='evidence']").get("value") == "device"
    assert any("<b>launch failed</b>" in error.text for error in suite.iter("error"))

    program, *repeat = shlex.split(results["v129-bfloat16"].repeat)
    assert program == "portable-sampling" and main([*repeat, "--json", "again.json"]) == 1
    assert [case.message for case in read_report("again.json").cases] == [results["v129-bfloat16"].message]


def test_a_backend_that_cannot_start_again_leaves_a_whole_report():
    setup = ["--setup", "unruly_backends:starts_only_once"]
    assert main([*UNRULY, *setup, *cases("v1", "v1000", "v4099-flat"), "--json", "r.json"]) == 1
    assert [case.outcome for case in read_report("r.json").cases] == ["crashed", "not-run", "not-run"]


@pytest.mark.slow
def test_a_run_can_stop_at_its_first_failure_that_is_not_known(capsys):
    command = [*UNRULY, *cases("v1000", "v129-bfloat16", "v4099-flat"), "--stop-at-first", "--json", "r.json"]
    assert main(command) == 1
    assert [case.outcome for case in read_report("r.json").cases] == ["passed", "failed"]
    assert "stopped at its first failure, before 1 more" in capsys.readouterr().out
    Path("known.txt").write_text("*/v129-*: no bfloat16")
    assert main([*command, "--known-failures", "known.txt"]) == 0
    assert len(read_report("r.json").cases) == 3


def test_an_interrupt_leaves_a_whole_report():
    command = [sys.executable, "-m", "portable_sampling_conformance.cli", *UNRULY, "--json", "r.json"]
    with subprocess.Popen(
        [*command, *cases("v1000", "v2-float16"), "--timeout", "90"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores it.
    ) as process:
        assert process.stderr.readline().startswith("[1/2]")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1
    assert [case.outcome for case in read_report("r.json").cases] == ["passed", "not-run"]


def test_known_failures_pass_and_stale_entries_fail(capsys):
    listed = "# ours\r\n\r\nEntropy/*/V129-*: bug 12: no bf16\r\n"
    Path("known.txt").write_bytes(listed.encode("utf-8-sig"))
    command = [*UNRULY, *cases("v129-bfloat16", "v1000"), "--known-failures", "known.txt", "--json", "r.json"]
    assert main(command) == 0
    assert [case.known for case in read_report("r.json").cases] == [None, "bug 12: no bf16"]
    assert "1 passed, 1 known" in capsys.readouterr().out

    Path("known.txt").write_text(listed + "entropy/*/v1000: fixed\nentropy/gone/*: renamed\nsample/*: not in this run")
    assert main(command) == 1
    assert json.loads(Path("r.json").read_text())["problems"] == [
        "known.txt:4: entropy/differential/v1000 now passes: remove or narrow the entry",
        "known.txt:5: entropy/gone/* matches no case",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "eagre"], "Did you mean 'eager'"),
        (["--op", "entropi"], "there is no op 'entropi'. The ops are: accept_drafts"),
        (["--case", "entropy/differential/v100"], "Did you mean entropy/differential/v1000"),
        (["--timeout", "nan"], "the timeout must be above 0"),
        (["--json", "."], ".: cannot be written: it is a folder"),
        (["--json", "r", "--junit", "./r"], "each need a file of their own"),
        (["--known-failures", "absent.txt"], "absent.txt: cannot be read"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["check", "--device", "cpu", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_missing_extra_is_named_and_info_needs_none(monkeypatch, capsys):
    find = errors.importlib.util.find_spec
    monkeypatch.setattr(errors.importlib.util, "find_spec", lambda name: None if name == "scipy" else find(name))
    assert main(["check"]) == 2
    assert "extra's packages: pip install scipy" in capsys.readouterr().err
    assert main(["info", "--device", "cpu", "--backend", "eager"]) == 0
    assert "Backend: eager" in capsys.readouterr().out
    assert main(["info", "--device", "nonsense"]) == 2


@pytest.mark.parametrize("command", ["info", "check", "bench"])
def test_a_torch_that_cannot_be_imported_gets_one_line(command, tmp_path, monkeypatch):
    Path("torch.py").write_text("raise RuntimeError('Failed to load the backend extension: torch_npu')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    words = [sys.executable, "-m", "portable_sampling_conformance.cli", command]
    done = subprocess.run(words, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "torch cannot be imported" in line and "CANN" in line


def test_the_command_and_the_plugin_load_nothing_heavy():
    script = (
        "import sys, portable_sampling_conformance.pytest_plugin, portable_sampling_conformance.cli as cli;"
        "cli.build_parser(); print(*{'torch', 'numpy', 'scipy', 'pytest', 'triton'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
