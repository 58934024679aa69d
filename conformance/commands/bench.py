"""Time every op and the whole step beside the peers that can be imported.

Results are checked before they are timed. The exit status is 1 for a wrong result or a slowdown against --baseline.
"""

import argparse
import dataclasses
import pkgutil
import sys

from ..bench import baseline, text
from ..bench.options import add_inputs, selected, whole_number
from ..bench.results import STEP, Benchmark, write_benchmark
from ..bench.summary import read_result_or_summary
from ..errors import UsageError
from ..reports.files import FileError, check_writable
from . import add_selection


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    suites = parser.add_mutually_exclusive_group()
    for name, meaning in (
        ("quick", "batches of 1 and 8 with 32,000 tokens"),
        ("targets", "the cases behind the project's targets, with each target as met or missed"),
        ("step-costs", "only the targets for one request's stage in a large batch, and for a new batch size"),
        ("full", "batches up to 1,024, three vocabularies, every kind of logits, 0 to 5 drafts"),
    ):
        suites.add_argument(f"--{name}", dest="suite", action="store_const", const=name, help=meaning)
    add = parser.add_argument
    add("--op", action="append", default=[], help=f"only this op, or {STEP}; may be repeated")
    add("--setting", action="append", default=[], help="only this setting, such as top-p; may be repeated")
    add_inputs(parser)
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="default: float32 on a CPU, bfloat16 elsewhere")
    add("--no-peers", action="store_true", help="time only the backend and the floor")
    add("--json", metavar="FILE", help="write the result")
    add(
        "--seconds",
        type=whole_number(1, 86_400),
        metavar="N",
        help="begin no case after this long, and write the result after every case",
    )
    add("--commit", help="what the result is labelled with; default: the working folder's git commit")
    add("--baseline", metavar="FILE", help="fail on any slowdown beyond noise since this result")
    add("--setup", help=argparse.SUPPRESS)  # As for `check`.


def run(options: argparse.Namespace) -> int:
    old = read_result_or_summary(options.baseline) if options.baseline else None
    if options.json:
        check_writable(options.json)
    if options.setup:
        pkgutil.resolve_name(options.setup)()
    ops, model = selected(options)

    from ..bench import peers, runner, suites, targets

    if unknown := [op for op in options.op if op not in (STEP, *ops.providers)]:
        raise UsageError(f"there is no op {unknown[0]!r}; the ops are {', '.join(sorted(ops.providers))} and {STEP}")
    if options.suite == "targets" and model is None:
        raise UsageError("--targets needs --logits FILE, since the targets are for a real model's logits")
    rehearsal = options.suite == "targets" and ops.evidence == "simulated"
    suite = suites.build(
        options.suite or ("standard" if ops.evidence == "device" else "quick"),
        on_cpu=ops.device.type == "cpu" and not rehearsal,
        has_model=model is not None,
        backend=ops.backend,
        ops=options.op,
        settings=options.setting,
        batches=options.batch,
        vocabs=options.vocab,
        dtype=options.dtype,
    )
    if not suite.cases:
        raise UsageError("no case has one of the given ops with one of the given settings: docs/benchmarks.md has both")
    if options.seconds:
        suite = dataclasses.replace(suite, seconds=options.seconds)
    if old is not None:
        if reason := baseline.mismatch(old, runner.heading(ops, suite.name, None, suite.threads)):
            raise FileError(options.baseline, f"cannot be the baseline: {reason}")
        if not {m.case for m in old.measurements if m.ours.time} & set(suite.cases):
            raise FileError(options.baseline, f"has none of this run's cases: use the options of its {old.suite} run")

    def progress(so_far: Benchmark) -> None:
        if options.json and options.seconds:
            write_benchmark(options.json, so_far)
        line = f"[{len(so_far.measurements)}/{len(suite.cases)}] {so_far.measurements[-1].case}"
        print(f"\r\x1b[K{line[:79]}" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr, flush=True)

    names, commit = () if options.no_peers else peers.NAMES, options.commit or runner.current_commit()
    result = runner.run(ops, suite, model=model, peer_names=names, commit=commit, progress=progress)
    print("\r\x1b[K" * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)
    if options.json:
        write_benchmark(options.json, result)
    print(text.render(result))
    if suite.name in ("targets", "step-costs") and result.evidence == "device":
        print(text.render_verdicts(targets.verdicts(result)))
    if old is None:
        return 0 if result.ok else 1
    comparison = baseline.compare(old, result)
    print(f"\nAgainst {options.baseline}: {len(comparison.regressions)} of {comparison.compared} cases are worse.")
    print("".join(f"  {line}\n" for line in comparison.regressions), end="")
    return 0 if result.ok and not comparison.regressions else 1
