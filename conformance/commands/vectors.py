"""Write the cases' inputs and expected results as files that any language can read.

Your program writes its results to DIR/results, and `check --results DIR` judges them.
"""

import argparse
from pathlib import Path

from ..bench.options import whole_number
from ..errors import require
from ..harness.settings import Settings
from ..vectors.index import MEGABYTES, RESULTS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a new or empty folder, or one with earlier vectors")
    add("--op", action="append", default=[], help="only this op; may be repeated")
    add("--case", action="append", default=[], metavar="PATTERN", help="only these ids, such as 'sample/hard/*'")
    add("--quick", action="store_true", help="a few cases for each op")
    add(
        "--megabytes",
        type=whole_number(1, 16_000),
        default=MEGABYTES,
        metavar="N",
        help="the most that the files may take; larger cases get fewer rows or are left out (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    require("msgspec", "numpy", "safetensors", "tqdm")
    from tqdm import tqdm

    from ..vectors.recording import TOO_LARGE
    from ..vectors.writing import write_vectors

    settings = Settings(quick=options.quick, ops=tuple(options.op), patterns=tuple(options.case))
    with tqdm(unit="case", leave=False, disable=None) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        index = write_vectors(options.folder, settings, options.megabytes * 10**6, progress)
    size = sum(path.stat().st_size for path in options.folder.rglob("*") if path.is_file())
    cases = sum(bool(case.calls) for case in index.cases)
    print(f"Wrote {len(index.files):,} calls of {cases:,} cases to {options.folder} ({size / 10**6:.1f} MB).")
    if too_large := sum(case.note == TOO_LARGE for case in index.cases):
        print(f"Cases that did not fit: {too_large:,}. To get them, choose fewer ops or a larger --megabytes.")
    print(f"Write your results to {options.folder / RESULTS}, and judge them with `check --results`.")
    return 0
