"""Write the figures of docs/output-layer.md from results/output-layer. With --check, only say if they are stale."""

import json
import sys
from pathlib import Path

from bench_figures import escaped, provenance, table

from portable_sampling_conformance.bench import output_layer
from portable_sampling_conformance.reports.files import format_of

ROOT = Path(__file__).resolve().parents[1]
PAGE, RESULTS = ROOT / "docs/output-layer.md", ROOT / "results/output-layer"
TITLES = {"generation": "Tokens a second", "steps": "The layer and the step"}


def extremes(result: output_layer.LayerSpeed) -> list[str]:
    """The worst cell among the rows that give up screening, and the worst among the others."""
    by_cost = sorted(result.comparisons, key=lambda each: each.screened / each.whole)
    worst = {each.setting == output_layer.WIDE: each for each in by_cost}
    if len(worst) < 2:
        return []
    wide, usual = (
        f"{each.screened / each.whole:.2f} times as long as the baseline "
        f"({escaped(each.model)} in {each.dtype}, batch {each.batch})"
        for each in (worst[True], worst[False])
    )
    return [f"A step of flat rows takes at most {wide}.\nEvery other step takes at most {usual}."]


def timings() -> list[str]:
    paths = [path for path in sorted(RESULTS.glob("*.json")) if format_of(path) == output_layer.FORMAT]
    parts = []
    for path, result in zip(paths, map(output_layer.read_layer_speed, paths), strict=True):
        parts.append(f"### {TITLES[result.scope]} with `{result.backend}` on {escaped(result.hardware)}")
        parts.append(provenance(path, result.commit, "device", f"torch {result.environment.libraries['torch']}"))
        for caption, header, rows in output_layer.tables(result):
            parts += [escaped(caption), table(header, [list(map(escaped, row)) for row in rows])]
        parts += extremes(result)
    return parts or ["No timings are stored yet."]


def traffic() -> list[str]:
    if not (path := RESULTS / "traffic.json").exists():
        return ["No counts are stored yet."]
    counted = json.loads(path.read_text())
    rows = [[setting, *(f"{share:.2f}" for share in shares)] for setting, shares in counted["shares"].items()]
    tokens, channels = counted["shape"]
    caption = f"The layer is that of {counted['model']}, with {tokens:,} tokens and {channels:,} channels."
    return [caption, table(["Setting", *(f"Batch {batch}" for batch in counted["batches"])], rows)]


def main() -> int:
    text = before = PAGE.read_text()
    for block in (timings, traffic):
        start, end = (
            f"<!-- {block.__name__}: tools/head_figures.py writes this -->",
            f"<!-- end of {block.__name__} -->",
        )
        text = text[: text.index(start)] + "\n\n".join((start, *block(), end)) + text.partition(end)[2]
    if "--check" not in sys.argv:
        PAGE.write_text(text)
    elif text != before:
        print(f"{PAGE.name} is out of date: run tools/head_figures.py")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
