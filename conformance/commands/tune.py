"""Find a backend's fastest launch shapes on this chip, and write them to a table.

A shape is taken only if every op still passes and no token changes. The backend reads the table that
PORTABLE_SAMPLING_LAUNCH_SHAPES names, and otherwise the one that it ships. On an Ascend A2 or A3 the shape includes
native_cutoff, which is 1 if npu_top_k_top_p finds the cutoffs of top-k and top-p, and 0 if our kernels do.
"""

import argparse
from pathlib import Path

from ..bench.options import add_inputs, selected
from ..bench.text import figure
from ..errors import UsageError
from ..reports.files import check_writable
from . import add_selection

_TIMED = {
    *(("sample", setting) for setting in ("temperature", "top-k-top-p", "mask-penalties", "top-p")),
    ("topk_logprobs", "typical"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="the table; its other entries are kept")
    add_inputs(parser)


def run(options: argparse.Namespace) -> int:
    check_writable(options.out)
    ops, model = selected(options)

    from portable_sampling.registry.discovery import discover
    from portable_sampling.registry.tuning import TABLE_VARIABLE, read_table

    from ..bench import runner, suites, tuner

    backend = discover()[ops.backend]
    if isinstance(backend, str) or (tuning := backend.tuning(ops.device)) is None:
        raise UsageError(f"the backend {ops.backend} has no launch shapes to tune")
    try:
        tuning.shape()
        if Path(options.out).is_file():
            read_table(options.out)
    except ValueError as error:
        raise UsageError(str(error)) from None

    def report(attempt: tuner.Attempt) -> None:
        timed = f"{figure(attempt.microseconds)} us" if attempt.microseconds else "passed"
        print(f"{listed(attempt)}: {f'refused: {attempt.problem}' if attempt.problem else timed}", flush=True)

    def listed(attempt: tuner.Attempt) -> str:
        return " ".join(f"{name}={value}" for name, value in attempt.shape.items())

    size, on_cpu = "standard" if ops.evidence == "device" else "quick", ops.device.type == "cpu"
    suite = suites.build(size, on_cpu=on_cpu, has_model=model is not None, batches=options.batch, vocabs=options.vocab)
    timed = [case for case in suite.cases if (case.op, case.setting) in _TIMED]
    checked = list({case.title: case for case in reversed(suite.cases) if case not in timed}.values())
    with runner.session(ops) as clock:
        search = tuner.Tuner(backend, tuning, ops.device, runner.workloads(ops.device, model), clock, timed, checked)
        best = search.search(report)
    if best.problem:
        print("The shape in use fails, so nothing was tuned.")
        return 1
    if best.microseconds is None:
        print(f"This run is only {ops.evidence}, so the shapes were checked but not timed, and no table was written.")
        return 0
    where = runner.heading(ops, size, None)
    tuner.write_entry(options.out, tuning, best.shape, f"{where.hardware}, {where.created[:10]}")
    print(f"Wrote {listed(best)} for {tuning.architecture}. To use it: export {TABLE_VARIABLE}={options.out}")
    return 0
