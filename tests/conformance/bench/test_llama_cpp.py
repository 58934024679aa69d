"""llama.cpp's routes against its real library. `make test-peers` installs it and runs this."""

import pytest
from bench_helpers import case, distance_from_reference, workload

from portable_sampling_conformance.bench.checking import Examiner
from portable_sampling_conformance.bench.peers.llama_chain import LlamaCpp
from portable_sampling_conformance.bench.results import STEP
from portable_sampling_conformance.bench.settings import DRAWS

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("setting", DRAWS)
def test_its_step_draws_an_allowed_token_and_records_it(setting, dtype):
    inputs = workload(case(STEP, setting, dtype=dtype))
    (route,) = LlamaCpp().routes(inputs)
    Examiner(inputs).check_peer(route)
    tokens = route.call()
    assert inputs.history[:, 2049].tolist() == tokens.tolist() and set(inputs.lengths.tolist()) == {2050}


@pytest.mark.parametrize("setting", ["temperature", "min-p", "top-k-top-p", "mask-penalties", "top-p"])
def test_it_draws_from_the_references_distribution(setting):
    assert distance_from_reference(LlamaCpp(), setting) < 0.06
