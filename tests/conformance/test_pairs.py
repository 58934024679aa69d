"""The covering arrays, and the large calls that are made from them."""

import importlib.util
from pathlib import Path

import pytest
import torch
from wrong_backends import Altered

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.cases.generated.pairs import stored_points
from portable_sampling_conformance.harness.case import Case, run_case
from portable_sampling_conformance.harness.copies import Copies
from portable_sampling_conformance.harness.settings import Settings
from portable_sampling_conformance.harness.standard import arguments_of
from portable_sampling_conformance.inputs.batches import Batch, Shape

CASES, POINTS = all_cases(), stored_points()


@pytest.mark.parametrize("op", OPS)
def test_the_stored_cases_have_every_pair(op):
    spec = importlib.util.spec_from_file_location("tool", Path(__file__).parents[2] / "tools/covering_arrays.py")
    spec.loader.exec_module(tool := importlib.util.module_from_spec(spec))
    assert not tool.missing_pairs(op, POINTS[op]), "run `make pairs`"
    assert tool.missing_pairs(op, POINTS[op][:5])


def outcome_of_copies(op, change):
    def check(context):
        given = arguments_of(op, Batch(Shape(vocab=70, rows=13, rare=True), "copies"))
        context.check(op, Copies(5, 300, scattered=True), **given)

    ops = ps.select("cpu", backend=Altered(op, change), verify=False)
    return run_case(Case(op, "differential", "copies", check, False), ops, Settings())


@pytest.mark.parametrize("op", OPS)
def test_a_right_op_passes_as_copies(op):
    result = outcome_of_copies(op, lambda right, a: right())
    assert result.outcome == "passed", result.message


@pytest.mark.parametrize("row", [0, 30, 64])
def test_one_wrong_row_in_any_copy_is_found(row):
    result = outcome_of_copies("entropy", lambda right, a: right() + (torch.arange(65) == row))
    assert f"row i is row {row - row % 13} + i of 65: result[{row % 13}] is" in result.message


def test_a_slot_of_another_copy_is_wrong():
    def first_copys_slots(right, a):
        slots, *others = right()
        return slots[:13].repeat(5), *others

    assert outcome_of_copies("begin_step", first_copys_slots).outcome == "failed"


@pytest.mark.slow
def test_the_calls_reach_serving_sizes():
    sizes = []

    def note(right, a):
        sizes.append((*a.logits.shape, len(a.lengths), int(a.slots.max()), a.history.shape[1]))
        raise SystemExit

    ops = ps.select("cpu", backend=Altered("apply_bad_words", note), verify=False)
    for case in CASES.values():
        if case.id.startswith("apply_bad_words/differential/pairs"):
            run_case(case, ops, Settings())
    for least in ((300, 262_144, 0, 0, 0), (4000, 0, 0, 0, 0), (0, 262_144, 4200, 3000, 0), (300, 0, 0, 0, 2**17)):
        assert any(all(size >= bound for size, bound in zip(call, least, strict=True)) for call in sizes), least
