"""The stateful property: under any traffic, each request gets what a plain loop over it alone gives."""

import json

import decode_machine
import pytest
from decode_interpreter import in_interpreter

import portable_sampling as ps

SITUATIONS = {
    *("STOP", "LENGTH", "ERROR", "pooling", "finished and stepped again", "suffix draft accepted"),
    *("stop inside a run", "forced inside a run", "preempted inside a forced end", "moved inside a forced end"),
    *("moved with results in flight", "slot reused with results in flight", "a tree's run skipped a row"),
    *(f"{what} with results in flight" for what in ("updated", "forked", "appended to", "finished")),
}


@pytest.mark.slow
def test_eager():
    met = decode_machine.run_traffic(ps.select("cpu", backend="eager"), examples=60, steps=50)
    assert not SITUATIONS - set(+met)


def test_native_code():
    met = decode_machine.run_traffic(ps.select("cpu", backend="cpu"), examples=30, steps=50)
    assert met["STOP"] and met["forced inside a run"] and met["slot reused with results in flight"]


@pytest.mark.long
def test_reference():
    met = decode_machine.run_traffic(ps.select("cpu", backend="reference"), examples=10, steps=30)
    assert met["STOP"] and met["forced inside a run"]


@pytest.mark.long
def test_the_cuda_backend_in_tritons_interpreter():
    met = json.loads(in_interpreter(decode_machine.__file__, "cuda", 3, 30))
    assert met["STOP"] + met["LENGTH"] and met["forced inside a run"]
