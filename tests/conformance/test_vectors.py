"""`vectors` and `check --results`. The expected files stand in for the results of a correct program."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.harness.case import run_case
from portable_sampling_conformance.harness.settings import Settings
from portable_sampling_conformance.reports.report import read_report
from portable_sampling_conformance.vectors.index import read_index

SAMPLE = Path(__file__).parent / "samples/vectors-1"


def answered(source, folder):
    shutil.copytree(source, folder)
    shutil.copytree(folder / "expected", folder / "results", dirs_exist_ok=True)
    return folder


@pytest.fixture
def sample(tmp_path):
    return answered(SAMPLE, tmp_path / "vectors")


def judge(folder, *options):
    status = main(["check", "--results", str(folder), "--json", str(folder.parent / "report.json"), *options])
    report = read_report(folder.parent / "report.json")
    assert status == (0 if report.ok else 1)
    return report


def failures(report):
    return [case.message for case in report.cases if case.unexpected]


def file_of(folder, op, part="results"):
    return min((folder / part).glob(f"{op}.*"))


def change(path, name, changed):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: changed(tensors[name]).contiguous()}, path)


def test_every_op_gets_vectors_that_its_reference_passes(tmp_path):
    assert main(["vectors", str(tmp_path / "written"), "--quick", "--megabytes", "12"]) == 0
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) < 12e6
    report = judge(answered(tmp_path / "written", tmp_path / "vectors"))
    assert report.ok and {case.op for case in report.cases if case.outcome == "passed"} == {*OPS, "philox"}
    assert {case.id for case in report.cases} >= {case.id for case in all_cases().values() if case.quick}
    assert all(case.message for case in report.cases if case.outcome == "skipped")


def test_seeded_tokens_compare_with_a_backends(tmp_path):
    case = ["--case", "sample/seeded/v2053"]
    main(["vectors", str(tmp_path / "written"), *case])
    ours = run_case(all_cases()[case[1]], ps.select("cpu", backend="eager"), Settings())
    (theirs,) = judge(answered(tmp_path / "written", tmp_path / "vectors"), *case).cases
    assert ours.tokens and (theirs.inputs, theirs.tokens) == (ours.inputs, ours.tokens)


def test_a_case_that_allows_more_than_the_reference_gets_no_vector(tmp_path):
    """Its vector would fail a kernel that the suite passes."""
    main(["vectors", str(tmp_path), "--case", "rejection_sample/hard/empty-residual"])
    _, case = read_index(tmp_path).cases
    assert not case.calls and "has its own rule" in case.note


def test_the_stored_sample_passes(sample):
    report = judge(sample, "--backend", "acme", "--device", "Acme X1", "--evidence", "device")
    assert report.ok and report.counts() == {"passed": 5, "skipped": 1}
    assert (report.backend, report.environment.device_name, report.ran_on_accelerator) == ("acme", "Acme X1", True)
    assert judge(sample).evidence == "simulated"


def test_the_first_philox_vectors_are_the_published_answers(tmp_path):
    main(["vectors", str(tmp_path), "--op", "philox"])
    listed = json.loads((tmp_path / "random-stream.json").read_text())
    assert listed == json.loads((SAMPLE / "random-stream.json").read_text())
    assert listed["philox"][0]["output"][0] == "0x6627e8d5"
    published = [[int(word, 16) for word in row["output"]] for row in listed["philox"]]
    assert load_file(file_of(tmp_path, "philox", "expected"))["result"][:3].tolist() == published


def test_the_suites_margins_apply(sample):
    path = file_of(sample, "topk_logprobs")
    change(path, "result[1]", lambda logprobs: logprobs + 2e-5)
    assert judge(sample).ok
    change(path, "result[1]", lambda logprobs: logprobs + 1e-3)
    (message,) = failures(judge(sample))
    assert message.startswith(f"{path}: result[1][0, 0] is") and "tolerance" in message


def test_a_ban_must_not_be_nan(sample):
    change(file_of(sample, "bitmask"), "logits", lambda logits: logits.masked_fill(logits.isneginf(), torch.nan))
    assert "became NaN" in failures(judge(sample))[0]


def test_another_random_stream_must_be_declared(sample):
    change(file_of(sample, "gumbel_sample"), "result", lambda tokens: (tokens + 1) % 4)
    assert "beyond the rounding margin" in failures(judge(sample))[0]
    report = judge(sample, "--own-stream")
    assert report.ok and report.counts("philox") == {"skipped": 1}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is cut short"),
        (lambda path: path.write_bytes(b""), "is cut short"),
        (lambda path: change(path, "logits", lambda logits: logits[:, 1:]), "logits has shape"),
        (lambda path: change(path, "logits", torch.Tensor.double), "logits has dtype torch.float64"),
        (lambda path: save_file({"output": torch.zeros(1)}, path), "it has no tensor named logits"),
    ],
)
def test_a_bad_result_is_named_and_the_others_are_judged(sample, damage, cause):
    damage(path := file_of(sample, "bitmask"))
    report = judge(sample, "--op", "bitmask", "--op", "sample")
    (message,) = failures(report)
    assert message.startswith(f"{path}: {cause}") and report.counts("sample") == {"passed": 1}


@pytest.mark.parametrize("part", ["inputs", "expected"])
def test_damaged_vectors_stop_the_run(sample, part, capsys):
    path = file_of(sample, "bitmask", part)
    for damage, cause in (
        (lambda: change(path, "logits", torch.neg), "has changed"),
        (lambda: path.write_bytes(path.read_bytes()[:20]), "is cut short"),
        (path.unlink, "is missing"),
    ):
        damage()
        assert main(["check", "--results", str(sample)]) == 2
        assert f"{path}: {cause}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 99', "has version 99"),
        ('"file": "', '"file": "../', "must be a plain file name"),
        ('"k": 2', '"k": "two"', "is not a call of topk_logprobs"),
        ("bitmask", "later_op", "has the op 'later_op'"),
        ("\n ]\n}", "", "is truncated"),
    ],
)
def test_a_bad_index_is_named(sample, old, new, cause, capsys):
    index = sample / "index.json"
    index.write_text(index.read_text().replace(old, new))
    assert main(["check", "--results", str(sample)]) == 2
    error = capsys.readouterr().err
    assert str(index) in error and cause in error


def test_what_a_program_leaves_out_is_never_a_pass(sample, capsys):
    for path in sample.glob("results/sample.*"):
        path.unlink()
    save_file({}, file_of(sample, "bitmask"), metadata={"declined": "no float32"})
    report = judge(sample)
    assert report.ok and {report.standing(op).verdict for op in ("sample", "bitmask")} == {"not checked"}
    assert "declined it: no float32" in capsys.readouterr().out

    file_of(sample, "philox").rename(sample / "results/Philox.safetensors")
    assert "belong to no vector: Philox.safetensors" in judge(sample).problems[0]
    shutil.rmtree(sample / "results")
    assert main(["check", "--results", str(sample)]) == 2 and "has no results" in capsys.readouterr().err


def test_known_failures_apply(sample, tmp_path):
    change(file_of(sample, "bitmask"), "logits", torch.zeros_like)
    (tmp_path / "known.txt").write_text("bitmask/hard/*: not ported yet")
    assert judge(sample, "--known-failures", str(tmp_path / "known.txt")).counts()["known"] == 1


def test_only_earlier_vectors_are_replaced(sample, tmp_path, capsys):
    before = sorted(tmp_path.rglob("*"))
    for folder, cause in ((sample, "holds results"), (tmp_path, "holds other files")):
        assert main(["vectors", str(folder), "--op", "philox"]) == 2 and cause in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before
    shutil.rmtree(sample / "results")
    assert main(["vectors", str(sample), "--op", "philox"]) == 0
    assert [path.name for path in (sample / "inputs").iterdir()] == read_index(sample).files
