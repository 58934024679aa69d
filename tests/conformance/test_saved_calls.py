"""A wrong result's message has its row's inputs, which can be saved and run again."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from wrong_backends import Altered

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.harness import saved_call
from portable_sampling_conformance.harness.axes import one_request, rows_by_request, size_of
from portable_sampling_conformance.harness.case import run_case
from portable_sampling_conformance.harness.copies import Copies
from portable_sampling_conformance.harness.matching import Comparison, Got, Tally, outputs
from portable_sampling_conformance.harness.outcomes import Failure
from portable_sampling_conformance.harness.placement import Placement, map_named
from portable_sampling_conformance.harness.saved_call import Call, read_call, write_call
from portable_sampling_conformance.harness.saved_call_cases import cases_of_saved_calls
from portable_sampling_conformance.harness.settings import Settings
from portable_sampling_conformance.harness.standard import arguments_of
from portable_sampling_conformance.inputs.batches import Batch, Shape
from portable_sampling_conformance.inputs.exact import digest
from portable_sampling_conformance.reports.files import FileError

pytestmark = pytest.mark.usefixtures("in_scratch")
SAMPLE = Path(__file__).parent / "samples/call-1.npz"
CASES = all_cases()


def result_of(case, change, **settings):
    ops = ps.select("cpu", backend=Altered(case.op, change), verify=False)
    return run_case(case, ops, Settings(**settings))


@pytest.mark.parametrize(
    ("case", "change", "facts"),
    [
        (
            "gumbel_sample/differential/v1000",
            lambda right, a: right(seeds=a.seeds + 1),
            (r"seeds -?\d{9,}", r"positions \d+"),
        ),
        (
            "sample/hard/boundary-of-count-300",
            lambda right, a: right(state=dataclasses.replace(a.state, counts=a.state.counts % 256)),
            ("count 300",),
        ),
        (
            "apply_penalties/differential/v1000",
            lambda right, a: right(counts=a.counts * 2),
            (r"count [1-9]", "seen bit 1"),
        ),
        (
            "apply_bad_words/differential/v1000",
            lambda right, a: right(lengths=a.lengths - 1),
            (r"prompt_lengths \d+, lengths \d+", r"history \["),
        ),
        (
            "apply_min_tokens/differential/v33-int32",
            lambda right, a: right(positions=a.positions + 1),
            ("min_lengths 1[01]", "positions (9|10)"),
        ),
        (
            "end_step/differential/v1000",
            lambda right, a: right(max_lengths=a.max_lengths + 1),
            (r"max_lengths \d+", r"tokens \["),
        ),
        ("bitmask/differential/v1000", lambda right, a: None, ("mask bit 0",)),
    ],
)
def test_a_message_has_the_inputs_that_decide(case, change, facts):
    message = result_of(CASES[case], change).message
    assert all(re.search(fact, message) for fact in (*facts, "--save FOLDER")), message


def test_a_vendor_saves_one_request_and_replays_it(capsys):
    wrong = ["check", "--device=cpu", "--setup=unruly_backends:position_in_16_bits"]
    assert main([*wrong, "--case=sample/differential/every-option-in-many-rows", "--save=my calls"]) == 1
    (path,) = Path("my calls").iterdir()
    assert f"--replay '{path}'" in capsys.readouterr().out and path.stat().st_size < 30_000
    call = read_call(path)
    assert size_of("sample", call.arguments, "R") == 1 and call.arguments["positions"].min() >= 70_000

    assert main([*wrong, "--replay", str(path), "--json=r.json"]) == 1
    assert "positions 7000" in capsys.readouterr().out and json.loads(Path("r.json").read_text())["only"]
    assert main(["check", "--device=cpu", "--backend=eager", "--replay", str(path)]) == 0


def test_a_fault_that_needs_the_large_call_keeps_it_in_a_small_file():
    def in_8_bits(right, a):
        return right(slots=torch.where(a.slots < 0, a.slots, a.slots % 256))

    pairs = (case for case in CASES.values() if case.id.startswith("apply_temperature/differential/pairs"))
    failure = next(result for case in pairs if (result := result_of(case, in_8_bits, save=".")).outcome == "failed")
    assert re.match(r"where row i is row \d+ \+ i of \d+ and slot s is slot \d+ \+ .*of \d{4}", failure.message)
    (path,) = Path().glob("*.npz")
    (case,) = cases_of_saved_calls([str(path)]).values()
    assert read_call(path).placement.num_slots >= 4200
    assert path.stat().st_size < 100_000 and result_of(case, in_8_bits).outcome == "failed"
    assert result_of(case, lambda right, a: right()).outcome == "passed"


def test_a_backend_that_raises_on_one_request_gets_the_whole_call():
    def change(right, a):
        assert len(a.logits) > 1
        return right() + 1

    result = result_of(CASES["entropy/differential/v33-int32"], change, save=".")
    (path,) = Path().glob("*.npz")
    assert result.message.endswith(f"--replay {path}") and len(read_call(path).arguments["logits"]) == 24


def test_a_file_that_would_pass_says_so():
    errors = iter([1])
    case = CASES["gumbel_sample/differential/v33-int32"]
    result = result_of(case, lambda right, a: right() + next(errors, 0), save=".")
    assert "alone does not show it" in result.message and result.tokens_compared <= 24


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [{"garbage": True, "rare": True}, {"optional": False}, {"drafts": 0}, {"rows": 0}])
def test_any_row_of_any_output_gets_a_message(op, shape):
    given = arguments_of(op, Batch(Shape(**{"vocab": 70, "rows": 12} | shape), "messages"))
    after = map_named(given, lambda _, tensor: tensor.clone())
    right = Got(OPS[op].reference(**after), after)
    for name, tensor in outputs(op, right).items():
        for row in range(min(len(tensor), 12) if tensor.numel() else 0):
            wrong = torch.zeros(tensor.shape, dtype=torch.bool)
            wrong.view(len(tensor), -1)[row, -1] = True
            with pytest.raises(Failure, match="1 of"):
                Comparison(op, given, right, right, Tally()).fail_on(name, wrong, tensor + 99, tensor)


@pytest.mark.parametrize("op", OPS)
def test_every_op_is_saved_whole_and_can_be_cut_to_one_request(op):
    given = arguments_of(op, Batch(Shape(vocab=70, rows=12, dtype=torch.bfloat16, garbage=True, rare=True), "saved"))
    write_call("call.npz", Call(op, given, Placement(3, 1)))
    again = read_call("call.npz")
    assert (digest(again.arguments), again.placement) == (digest(given), Placement(3, 1))
    for request, rows in enumerate(rows_by_request(op, given)):
        alone = one_request(op, given, request)
        OPS[op].check(alone, torch.device("cpu"))
        assert (size_of(op, alone, "N") or size_of(op, alone, "B")) == len(rows)


def test_a_file_of_version_1_still_runs():
    (case,) = cases_of_saved_calls([str(SAMPLE)]).values()
    assert result_of(case, lambda right, a: right()).outcome == "passed"
    assert result_of(case, lambda right, a: right(positions=a.positions % 2**16)).outcome == "failed"


def rewritten(**changes):
    with np.load(SAMPLE) as sample:
        arrays = dict(sample)
    header = json.loads(arrays["header"].item()) | changes.pop("header", {})
    np.savez("bad.npz", **arrays | {"header": np.array(json.dumps(header))} | changes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: None, "cannot be read: No such file"),
        (lambda: Path("bad.npz").write_bytes(SAMPLE.read_bytes()[:-40]), "not a whole file"),
        (lambda: np.savez("bad.npz", x=np.ones(2)), "not a whole file"),
        (lambda: rewritten(header={"version": 2}), "has version 2"),
        (lambda: rewritten(header={"op": "later"}), "later"),
        (lambda: rewritten(header={"copies": {"count": 10**9}}), "do not make 1 to 16384 rows"),
        (lambda: rewritten(header={"copies": {"count": 2, "num_slots": 10**10}}), "0 to 1048576 slots"),
        (lambda: rewritten(header={"copies": {"count": 2}}, slots=np.array([0, 0, 7])), "each slot must be in them"),
        (lambda: rewritten(header={"placement": {"padding": -1}}), "padding and offset must be"),
        (lambda: rewritten(header={"placement": {"offset": 10**10}}), "padding and offset must be"),
        (lambda: rewritten(header={"placement": {"far": "state.seeds"}}), "two rows or more"),
        (lambda: rewritten(header={"arguments": {"slots": {"tensor": "pi"}}}), "unknown type 'pi'"),
        (lambda: np.savez("bad.npz", header=np.array("[" * 100_000)), "not a whole file"),
        (lambda: rewritten(slots=np.array([0.5])), "slots has values that int64 cannot hold"),
        (lambda: rewritten(slots=np.zeros(9, np.int64)), "slots has N = 9"),
        (lambda: rewritten(slots=np.array([{}])), "Object arrays"),
    ],
)
def test_a_bad_file_is_named(spoil, message):
    spoil()
    with pytest.raises(FileError, match=f"^bad.npz: .*{message}"):
        read_call("bad.npz")


def test_a_file_has_a_limit(monkeypatch):
    monkeypatch.setattr(saved_call, "MAX_BYTES", 1000)
    with pytest.raises(FileError, match="more than the limit"):
        read_call(SAMPLE)
    with pytest.raises(FileError, match="more than the limit"):
        write_call("call.npz", Call("entropy", {"logits": torch.zeros(1, 100).expand(3, -1)}, Copies(1)))


def test_save_is_refused_beside_replay(capsys):
    assert main(["check", "--save=calls", f"--replay={SAMPLE}"]) == 2 and "--replay" in capsys.readouterr().err
