"""Ops that do their work in native code, which torch does not see. `memmove` stands in for a vendor's kernel."""

import ctypes

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import portable_sampling as ps
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.case import run_case
from portable_sampling_conformance.harness.settings import Settings

EAGER = ps.select("cpu", backend="eager")
SCRATCH = torch.empty(2**10)


def native_entropy(logits, address):
    with _disable_current_modes():
        values = EAGER.entropy(logits)
    ctypes.memmove(address, values.data_ptr(), values.nbytes)


def fills_its_result(logits):
    result = torch.empty(len(logits))
    native_entropy(logits, result.data_ptr())
    return result


def goes_on_in_torch(logits):
    return fills_its_result(logits) * 1


def fills_its_scratch(logits):
    native_entropy(logits, SCRATCH.data_ptr())
    return SCRATCH[: len(logits)].clone()


def fills_an_array(logits):
    result = np.empty(len(logits), dtype=np.float32)
    native_entropy(logits, result.ctypes.data)
    return torch.from_numpy(result)


def outcome_of(entropy, case="entropy/serving/graph-replay"):
    class Native(ps.Backend):
        name = "native"

        def implementations(self, device):
            return {"entropy": entropy}

    result = run_case(all_cases()[case], ps.select("cpu", backend=Native(), verify=False), Settings())
    return result.outcome, result.message


@pytest.mark.parametrize("entropy", [fills_its_result, goes_on_in_torch, fills_its_scratch, fills_an_array])
def test_native_code_is_not_blamed_for_what_a_tape_cannot_replay(entropy):
    outcome, message = outcome_of(entropy)
    assert outcome == "skipped" and "torch.library.custom_op" in message, message


def test_following_that_advice_makes_the_case_pass():
    op = torch.library.custom_op("test::entropy", fills_its_result, mutates_args=(), schema="(Tensor logits) -> Tensor")
    assert outcome_of(lambda logits: op(logits))[0] == "passed"


def test_wrong_native_code_still_fails_for_its_values():
    outcome, message = outcome_of(lambda logits: fills_its_result(logits) + 1)
    assert outcome == "failed" and message.startswith("result[0] is"), message


def test_work_on_the_host_is_named_as_the_cause():
    outcome, message = outcome_of(lambda logits: torch.tensor(EAGER.entropy(logits).tolist()))
    assert outcome == "failed" and "A direct call with these inputs is right" in message, message


def test_an_address_taken_through_numpy_is_told_what_to_use():
    def entropy(logits):
        result = torch.empty(len(logits))
        native_entropy(logits, result.numpy().ctypes.data)
        return result

    outcome, message = outcome_of(entropy, "entropy/serving/no-host-sync")
    assert outcome == "failed" and "Tensor.data_ptr" in message, message
