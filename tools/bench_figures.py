"""Rewrite docs/benchmarks.md's figures and the headline chart from the stored results. `--check` only compares."""

import html
import re
import statistics
import sys
from itertools import groupby
from pathlib import Path

from portable_sampling_conformance.bench import generation, peers, targets
from portable_sampling_conformance.bench.results import STEP, Benchmark, Measurement
from portable_sampling_conformance.bench.settings import DEEP_CUTS, DRAWS, RULES, SIDE_OUTPUTS
from portable_sampling_conformance.bench.summary import read_result_or_summary
from portable_sampling_conformance.bench.text import figure, untimed_routes
from portable_sampling_conformance.bench.verdict import PEAK_MEMORY, Verdict, subject
from portable_sampling_conformance.reports.files import format_of

_SHOWN = DRAWS | RULES | DEEP_CUTS | SIDE_OUTPUTS
ROOT = Path(__file__).resolve().parents[1]
PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/headline.svg"
START, END = "<!-- figures: written by tools/bench_figures.py -->", "<!-- end of figures -->"
HEADLINE_BATCH = 32
TIMES = "\u00d7"
OURS, PEER, QUIET = "#1660d6", "#9aa3af", "#5a6472"
NAMES = {"torch": "plain torch", "numpy": "NumPy", "vllm": "vLLM", "flashinfer": "FlashInfer"}
MOST_LISTED = 4
SLOW, LARGE = "\u2020", "\u2021"
TARGETS_LEGEND = (
    "Each row is one kind of target, and covers several cases. Where the goal is a range, each setting has its own goal"
    " within that range."
)
SPEEDS_LEGEND = (
    "Each cell gives our mean time for one call, and compares it with that of the fastest peer. A step at batch"
    f" {HEADLINE_BATCH} is also given in reads. {SLOW} marks a missed target for time, and {LARGE} one for memory."
)


def escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]|<>])", r"\\\1", " ".join(text.split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def comparison(speedup: float, peer: str) -> str:
    factor = figure(max(speedup, 1 / speedup))
    if factor == figure(1):
        return f"as fast as {peer}"
    return f"{factor}{TIMES} {'faster' if speedup > 1 else 'slower'} than {peer}"


def cell(m: Measurement, missed: list[Verdict]) -> str:
    if m.ours.time is None:
        return m.ours.outcome
    parts = [f"**{figure(m.ours.mean)} \u00b5s**"]
    if peer := m.best_peer():
        parts.append(comparison(m.speedup(), escaped(NAMES.get(peer.who, peer.who))))
    if m.floor and (m.case.op, m.case.batch) == (STEP, HEADLINE_BATCH):
        parts.append(f"{figure(m.ours.mean / m.floor.mean)} reads")
    marks = {LARGE if v.group == PEAK_MEMORY else SLOW for v in missed if v.subject == subject(m.case)}
    return " ".join([", ".join(parts), *sorted(marks)])


def draws(result: Benchmark) -> list[Measurement]:
    """`sample` and the whole step, where a peer was timed too."""
    found = (m for m in result.measurements if m.case.op in ("sample", STEP) and m.case.setting in _SHOWN)
    return [m for m in found if m.peers and not m.case.drafts]


def setting_of(m: Measurement) -> str:
    return m.case.setting + ("" if m.case.source == "model" else f", {m.case.source} logits")


def speeds(result: Benchmark) -> str:
    missed = [verdict for verdict in targets.verdicts(result) if verdict.status == "missed"]
    cells = {(f"`{m.case.op}`: {setting_of(m)}", (m.case.dtype, m.case.batch)): cell(m, missed) for m in draws(result)}
    names, columns = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    rows = [[name, *(cells.get((name, column), "") for column in columns)] for name in names]
    return table(["", *(f"{dtype}, batch {batch}" for dtype, batch in columns)], rows)


def shortfall(verdict: Verdict) -> str:
    """Describe a target that was not met. A narrow miss gets enough digits to differ from its goal."""
    if verdict.value is None:
        return f"{verdict.subject} ({verdict.status})"
    forms = figure(verdict.value), *(f"{verdict.value:.{digits}f}" for digits in range(3, 17))
    value = next(form for form in forms if float(form.replace(",", "")) != verdict.bound)
    return f"{verdict.subject} ({value}, goal {verdict.bound:g})"


def standing(result: Benchmark) -> str:
    rows = []
    for group, members in groupby(targets.verdicts(result), key=lambda verdict: verdict.group):
        verdicts = list(members)
        values = [v.value for v in verdicts if v.value is not None]
        bounds = sorted({v.bound for v in verdicts})
        ends = dict.fromkeys(f"{bound:g}" for bound in (bounds[0], bounds[-1]))
        bound = f"{'at least' if verdicts[0].at_least else 'at most'} {' to '.join(ends)}"
        unmet = [escaped(shortfall(v)) for v in verdicts if v.status != "met"]
        more = [f"and {len(unmet) - MOST_LISTED} more"] * (len(unmet) > MOST_LISTED)
        short = "<br>".join(unmet[:MOST_LISTED] + more).replace(", model logits", "").replace(": typical", "")
        met = f"{sum(v.status == 'met' for v in verdicts)} of {len(verdicts)}"
        span = " to ".join(dict.fromkeys((figure(min(values)), figure(max(values))))) if values else ""
        rows.append([group[0].upper() + group[1:], bound, span, met, short])
    return table(["Target", "Goal", "Measured", "Cases that meet it", "Cases that do not"], rows)


def provenance(path: Path, commit: str | None, evidence: str, versions: str) -> str:
    return (
        f"[{path.name}](../{path.relative_to(ROOT).as_posix()}) holds this run (`{evidence}`), from commit"
        f" {escaped(commit or 'unknown')} with {escaped(versions)}."
    )


def section(result: Benchmark, path: Path, with_speeds: bool) -> str:
    libraries = result.environment.libraries
    ours = ("triton",) if result.threads is None else ("numba",) * (result.backend == targets.cpu.BACKEND)
    shown = ("torch", *ours, "numpy", "transformers", "llama.cpp", "vllm", "flashinfer-python")
    versions = ", ".join(f"{name} {libraries[name]}" for name in shown if name in libraries)
    absent = "".join(f" {escaped(name)} did not run." for name in peers.NAMES if name in result.missing)
    parts = [
        f"### `{result.backend}` on {escaped(result.hardware)}",
        f"{provenance(path, result.commit, result.evidence, versions)}{absent}",
        *[TARGETS_LEGEND] * with_speeds,
        standing(result),
        *map(escaped, untimed_routes(result)),
    ]
    return "\n\n".join([*parts, SPEEDS_LEGEND, speeds(result)] if with_speeds else parts)


def tokens_per_second(path: Path) -> str:
    result = generation.read_generation(path)
    medians = {(speed.route, speed.batch): statistics.median(speed.rounds) for speed in result.speeds}
    routes, batches = (list(dict.fromkeys(keys)) for keys in zip(*medians, strict=True))

    def speed(route: str, batch: int) -> str:
        gain = f" ({medians[route, batch] / medians[routes[0], batch]:.2f}{TIMES})" if route != routes[0] else ""
        return figure(medians[route, batch]) + gain

    rows = [[route, *(speed(route, batch) for batch in batches)] for route in routes]
    return "\n\n".join(
        (
            f"### Tokens a second with `{result.backend}` on {escaped(result.hardware)}",
            f"The model is {escaped(result.model)} in float32, with the top-k-top-p setting. Higher is better, and the"
            " brackets give the speed relative to the first row. "
            + provenance(path, result.commit, "device", f"transformers {result.environment.libraries['transformers']}"),
            table(["", *(f"Batch {batch}" for batch in batches)], rows),
        )
    )


def tag(name: str, text: str = "", **attributes: object) -> str:
    listed = " ".join(f'{key.replace("_", "-")}="{value}"' for key, value in attributes.items())
    return f"<{name} {listed}>{html.escape(text)}</{name}>"


def chart(result: Benchmark) -> str:
    """Bars for `sample` and its quickest peer. Each pair has a scale of its own, since the settings differ so much."""
    first = result.measurements[0].case
    wanted = "sample", HEADLINE_BATCH, first.inputs
    found = [m for m in draws(result) if (m.case.op, m.case.batch, m.case.inputs) == wanted and m.speedup()]
    left, right, width, top, bar = 130, 744, 390, 90, 16
    parts = [
        tag("rect", width="100%", height="100%", rx=8, fill="#fff"),
        tag(
            "text", "Time of the sample op for one batch (shorter is faster)", x=16, y=28, font_size=16, font_weight=600
        ),
        tag("text", f"Batch {HEADLINE_BATCH}, {first.inputs}; {result.hardware}", x=16, y=48, fill=QUIET),
        tag("text", "Our speed-up", x=right, y=75, text_anchor="end", fill=QUIET),
    ]
    timed = dict.fromkeys(NAMES.get(peer.who, peer.who) for m in found for peer in m.peers if peer.time)
    legend = (f"portable-sampling ({result.backend})", OURS, 16), (f"the fastest of {', '.join(timed)}", PEER, 210)
    for name, colour, x in legend:
        parts += [tag("rect", x=x, y=66, width=10, height=10, fill=colour), tag("text", name, x=x + 15, y=75)]
    for m in found:
        peer, centred = m.best_peer(), {"y": top + bar + 4, "text_anchor": "end"}
        parts.append(tag("text", m.case.setting, x=left - 10, font_size=13, **centred))
        parts.append(tag("text", figure(m.speedup()) + TIMES, x=right, font_size=15, font_weight=600, **centred))
        for timing, colour, name in ((m.ours, OURS, ""), (peer, PEER, f", {NAMES.get(peer.who, peer.who)}")):
            length = max(round(width * timing.mean / max(m.ours.mean, peer.mean)), 1)
            unit, scale = ("ms", 1000) if result.threads else ("\u00b5s", 1)
            parts.append(tag("rect", x=left, y=top, width=length, height=bar - 2, fill=colour))
            parts.append(tag("text", f"{figure(timing.mean / scale)} {unit}{name}", x=left + length + 5, y=top + 11))
            top += bar
        top += 12
    parts.append(tag("text", "Each pair of bars has its own scale.", x=left, y=top + 4, font_size=11, fill=QUIET))
    look = 'font-family="system-ui, sans-serif" font-size="12" fill="#1a2029"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {top + 16}" width="760" {look}>'
    return "\n".join((opening, *parts, "</svg>\n"))


def rank(result: Benchmark) -> int:
    """An accelerator comes first, and the CPU's fallback last."""
    return 0 if result.threads is None else 1 if result.backend == targets.cpu.BACKEND else 2


def main() -> int:
    paths = sorted((ROOT / "results/benchmarks").glob("*.json"))
    generations = [path for path in paths if format_of(path) == generation.FORMAT]
    stored = [(read_result_or_summary(path), path) for path in paths if path not in generations]
    stored = sorted((pair for pair in stored if pair[0].suite == "targets"), key=lambda pair: pair[0].created)
    newest = {(result.backend, result.hardware): (result, path) for result, path in stored}
    shown = sorted(newest.values(), key=lambda pair: rank(pair[0]))
    before, _, rest = PAGE.read_text().partition(START)
    sections = [section(*pair, with_speeds=pair is shown[0] or rank(pair[0]) < 2) for pair in shown]
    figures = "\n\n".join((START, *map(tokens_per_second, generations), *sections, END))
    headline, _ = shown[0]
    texts = {PAGE: before + figures + rest.partition(END)[2], CHART: chart(headline)}
    stale = [path for path, text in texts.items() if not path.exists() or path.read_text() != text]
    if "--check" in sys.argv:
        print("".join(f"{path.name} is out of date: run tools/bench_figures.py\n" for path in stale), end="")
        return bool(stale)
    for path in stale:
        path.write_text(texts[path])
    return 0


if __name__ == "__main__":
    sys.exit(main())
