"""Whatever is registered under the name of an op is refused if no op has that name."""

import pytest
import torch

from portable_sampling_conformance.bench.peers import Peer
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.case import case
from portable_sampling_conformance.harness.matching import LOGPROBS, allow, rules_of


def test_rules_for_an_unknown_op_are_refused():
    with pytest.raises(ValueError, match="there is no op 'apply_top_q'"):
        allow("apply_top_q", tolerance=LOGPROBS)


def test_a_second_set_of_rules_is_refused_and_changes_nothing():
    all_cases()
    with pytest.raises(ValueError, match="token_logprobs has its rules"):
        allow("token_logprobs")
    assert rules_of("token_logprobs").tolerance_for(torch.float32) == LOGPROBS


def test_a_case_for_an_unknown_op_is_refused():
    with pytest.raises(ValueError, match="there is no op 'apply_top_q'"):
        case("apply_top_q", "hard", "ties")


def test_a_peers_route_for_an_unknown_op_is_refused():
    with pytest.raises(ValueError, match="there is no op 'apply_top_q'"):
        type("Outdated", (Peer,), {"apply_top_q": lambda self, workload: []})
