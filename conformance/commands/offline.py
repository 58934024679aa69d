"""Check a backend without its chip, using the vendor's compiler.

Compiles every kernel variant for the real chips. It also runs the conformance cases on the compiler's output, on the
CPU: for cuda, on that for sm_90. It needs the Python of that vendor's toolchain, which `make check-ascend` and the like
set up.
"""

import argparse
import dataclasses
import runpy
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..execution.runner import run_suite
from ..harness.settings import Settings
from ..offline import vendors
from ..reports.files import check_writable, read_text
from ..reports.report import write_report
from ..reports.text import render
from .check import Progress

if TYPE_CHECKING:
    from ..offline.mock_driver import MockDriver


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("vendor", choices=vendors.VENDORS)
    add("--op", action="append", default=[], help="only this op; may be repeated")
    add("--chip", action="append", default=[], help="compile only for this chip; may be repeated")
    add("--bfloat16-only", action="append", default=[], metavar="CHIP", help="leave out its other dtypes of logits")
    add("--quick", action="store_true", help="a few cases for each op")
    add("--full-power", action="store_true", help="run the statistical cases too")
    add("--compile-only", action="store_true", help="run nothing")
    add("--json", metavar="FILE", help="write the report")
    add("--script", metavar="FILE", help="instead, run a Python file on the mock driver and compile what it launches")


def run(options: argparse.Namespace) -> int:
    import torch

    from portable_sampling.ops.tensors import LOGIT_DTYPES

    from ..offline import compiling

    if options.json:
        check_writable(options.json)
    if options.script and (options.json or options.op):
        raise UsageError("--script takes neither --json nor --op")
    toolchains, compiled = vendors.toolchains_of(options.vendor, options.chip), []
    vendors.toolchains_of(options.vendor, options.bfloat16_only)  # Refuses a chip that does not exist.
    for toolchain in toolchains:
        toolchain.install()
        if options.script:
            read_text(options.script)
            toolchain.executes &= not options.compile_only
            _run_script(options.script, toolchain)
            compiled += compiling.compile_variants(toolchain, dict.fromkeys(toolchain.launched, ()))
        else:
            dtypes = (torch.bfloat16,) if {*toolchain.chips} <= {*options.bfloat16_only} else LOGIT_DTYPES
            compiled += compiling.compile_backend(toolchain, options.vendor, options.op, dtypes)
    print(compiling.table(compiled), flush=True)
    if options.script:
        return 0 if compiled and all(result.outcome == "passed" for result in compiled) else 1

    if options.compile_only or toolchains[0].evidence == "compiled":
        report = compiling.report_without_cases(options.vendor, options.op)
    else:
        chosen = {"ops": tuple(options.op), "quick": options.quick, "full_power": options.full_power}
        setup = f"{vendors.__name__}:{options.vendor}"
        report = run_suite(Settings(backend=options.vendor, device="cpu", setup=setup, **chosen), Progress())
        report = dataclasses.replace(report, simulated_chips=vendors.toolchains_of(options.vendor)[0].chips)
    environment = vendors.with_toolchain(report.environment, options.vendor)
    report = dataclasses.replace(report, compiled=tuple(compiled), environment=environment)
    if options.json:
        write_report(options.json, report)
    print(render(report))
    return 0 if report.ok else 1


def _run_script(path: str, toolchain: "MockDriver") -> None:
    from ..offline.mock_driver import Unsupported

    try:
        runpy.run_path(path, run_name="__main__")
    except Unsupported as error:
        print(f"The simulator cannot run `{error}`, so this script is only compiled.")
        toolchain.executes = False
        toolchain.launched.clear()
        runpy.run_path(path, run_name="__main__")
