"""Each vendor's runtime also runs in Triton's interpreter."""

import sys

import pytest
from triton_interpreter import require_interpreter
from vendor_toolchains import run


@pytest.mark.long
@pytest.mark.parametrize("vendor", ["ascend", "xpu"])
def test_every_op_passes_verification(vendor):
    require_interpreter()
    code = (
        "import warnings, portable_sampling as ps; warnings.simplefilter('error', ps.FallbackWarning)\n"
        f"print(ps.select('cpu', backend={vendor!r}).explain())"
    )
    status, output = run(sys.executable, "-c", code, TRITON_INTERPRET=1)
    assert status == 0, output
    assert f"{vendor}: available, priority 50, evidence interpreted" in output
    assert f"Verified at start-up: the ops taken from {vendor}" in output
