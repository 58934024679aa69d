"""Rewrite docs/benchmarks.md's figures and the headline chart from the stored results. `--check` only compares."""

import html
import re
import sys
from itertools import groupby
from pathlib import Path

from portable_sampling_conformance.bench import targets
from portable_sampling_conformance.bench.results import Benchmark, Measurement, read_benchmark
from portable_sampling_conformance.bench.text import figure

ROOT = Path(__file__).resolve().parents[1]
PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/headline.svg"
START, END = "<!-- figures: written by tools/bench_figures.py -->", "<!-- end of figures -->"
HEADLINE_BATCH = 32
TIMES = "\u00d7"
COLOURS, QUIET = ("#1660d6", "#9aa3af", "#e0a030"), "#5a6472"
NAMES = {"torch": "plain torch", "vllm": "vLLM", "flashinfer": "FlashInfer"}


def escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]|<>])", r"\\\1", " ".join(text.split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def cell(m: Measurement | None) -> str:
    if m is None or m.ours.time is None:
        return m.ours.outcome if m else ""
    peer = m.best_peer()
    return figure(m.ours.mean) + (f" ({figure(m.speedup())}{TIMES} {escaped(peer.who)})" if peer else "")


def speeds(result: Benchmark) -> str:
    by_case = {m.case: m for m in result.measurements}
    batches = sorted({m.case.batch for m in result.measurements if m.peers})
    rows = []
    for case in dict.fromkeys(case.resized(1) for case in by_case):
        found = [by_case.get(case.resized(batch)) for batch in batches]
        last = next(filter(None, reversed(found)))
        name = f"`{case.op}`{escaped(case.title.removeprefix(case.op))}".replace(": typical", "")
        tail = [last.ours.time and last.ours.time.p99, last.floor and last.floor.mean]
        memory = last.ours.memory and last.ours.memory.p99 / 2**20
        source = "" if case.source == "model" else f", {case.source} logits"
        rows.append([name + source, *map(cell, found), *map(figure, (*tail, memory))])
    extras = [f"{name} at {batches[-1]}" for name in ("99th percentile", "Floor", "Peak MiB")]
    return table(["", *(f"Batch {batch}" for batch in batches), *extras], rows)


def standing(result: Benchmark) -> str:
    rows = []
    for group, members in groupby(targets.verdicts(result), key=lambda verdict: verdict.group):
        verdicts = list(members)
        values = [v.value for v in verdicts if v.value is not None]
        bounds = sorted({v.bound for v in verdicts})
        ends = dict.fromkeys(f"{bound:g}" for bound in (bounds[0], bounds[-1]))
        bound = f"{'at least' if verdicts[0].at_least else 'at most'} {' to '.join(ends)}"
        short = "; ".join(f"{v.subject} ({figure(v.value) or v.status})" for v in verdicts if v.status != "met")
        met = f"{sum(v.status == 'met' for v in verdicts)} of {len(verdicts)}"
        span = f"{figure(min(values))} to {figure(max(values))}" if values else ""
        rows.append([group[0].upper() + group[1:], bound, span, met, escaped(short.replace(", model logits", ""))])
    return table(["Target", "Bound", "Measured", "Met", "Not met"], rows)


def section(result: Benchmark, path: Path) -> str:
    first, libraries = result.measurements[0].case, result.environment.libraries
    shown = ("torch", "transformers", *(("triton", "vllm", "flashinfer-python") if result.threads is None else ()))
    versions = ", ".join(f"{name} {libraries[name]}" for name in shown if name in libraries)
    return "\n\n".join(
        (
            f"### `{result.backend}` on {escaped(result.hardware)}",
            f"Evidence `{result.evidence}`; {first.inputs}; {escaped(versions)};"
            f" commit {escaped(result.commit or 'unknown')}."
            f" From [{path.name}](../{path.relative_to(ROOT).as_posix()}).",
            standing(result),
            "Mean microseconds a call. In brackets: the fastest peer, and its time over ours.",
            speeds(result),
        )
    )


def tag(name: str, text: str = "", **attributes: object) -> str:
    listed = " ".join(f'{key.replace("_", "-")}="{value}"' for key, value in attributes.items())
    return f"<{name} {listed}>{html.escape(text)}</{name}>"


def chart(result: Benchmark) -> str:
    """Bars for `sample` and each peer's best route, on one linear scale."""
    first = result.measurements[0].case
    wanted = "sample", HEADLINE_BATCH, first.source
    found = [m for m in result.measurements if (m.case.op, m.case.batch, m.case.source) == wanted and m.ours.time]
    peers = targets.GPU_PEERS if result.threads is None else ("torch", "transformers")
    groups = [(m, [m.ours, *(m.best_peer([who]) for who in peers)]) for m in found]
    longest = max(timing.mean for _, timings in groups for timing in timings if timing)
    unit, scale = ("ms", 1000) if longest > 10_000 else ("\u00b5s", 1)
    left, right, width, top, bar = 130, 744, 470, 92, 13
    parts = [
        tag("rect", width="100%", height="100%", rx=8, fill="#fff"),
        tag("text", "Time to sample one batch (shorter is faster)", x=16, y=28, font_size=16, font_weight=600),
        tag("text", f"Batch {HEADLINE_BATCH}, {first.inputs}; {result.hardware}", x=16, y=48, fill=QUIET),
        tag("text", "Best peer / ours", x=right, y=75, text_anchor="end", fill=QUIET),
    ]
    names = f"portable-sampling ({result.backend})", *(NAMES.get(who, who) for who in peers)
    for name, colour, offset in zip(names, COLOURS, (0, 200, 310), strict=True):
        parts.append(tag("rect", x=left + offset, y=66, width=10, height=10, fill=colour))
        parts.append(tag("text", name, x=left + offset + 15, y=75))
    for m, timings in groups:
        centred = {"y": top + bar * 1.5 + 3, "text_anchor": "end"}
        parts.append(tag("text", m.case.setting, x=left - 10, font_size=13, **centred))
        if speedup := m.speedup(peers):
            parts.append(tag("text", f"{speedup:.1f}{TIMES}", x=right, font_size=15, font_weight=600, **centred))
        for timing, colour in zip(timings, COLOURS, strict=True):
            if timing:
                length = max(round(width * timing.mean / longest), 1)
                parts.append(tag("rect", x=left, y=top, width=length, height=bar - 2, fill=colour))
                label = f"{figure(timing.mean / scale)} {unit}"
                parts.append(tag("text", label, x=left + length + 5, y=top + 9.5, font_size=11))
            top += bar
        top += 12
    look = 'font-family="system-ui, sans-serif" font-size="12" fill="#1a2029"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {top + 4}" width="760" {look}>'
    return "\n".join((opening, *parts, "</svg>\n"))


def main() -> int:
    stored = [(read_benchmark(path), path) for path in sorted((ROOT / "results/benchmarks").glob("*.json"))]
    stored = sorted((pair for pair in stored if pair[0].suite == "targets"), key=lambda pair: pair[0].created)
    newest = {(result.backend, result.hardware): (result, path) for result, path in stored}
    shown = sorted(newest.values(), key=lambda pair: pair[0].threads is not None)  # An accelerator's come first.
    before, _, rest = PAGE.read_text().partition(START)
    figures = "\n\n".join((START, *(section(*pair) for pair in shown), END))
    texts = {PAGE: before + figures + rest.partition(END)[2], CHART: chart(shown[0][0])}
    stale = [path for path, text in texts.items() if not path.exists() or path.read_text() != text]
    if "--check" in sys.argv:
        print("".join(f"{path.name} is out of date: run tools/bench_figures.py\n" for path in stale), end="")
        return bool(stale)
    for path in stale:
        path.write_text(texts[path])
    return 0


if __name__ == "__main__":
    sys.exit(main())
