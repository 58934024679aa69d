"""Write the tables that come from the stored summaries and costs in results/, each between its markers in a page."""

import re
from collections import defaultdict
from pathlib import Path

from portable_sampling.ops import OPS
from portable_sampling_conformance.offline.costs import tables as cost_tables
from portable_sampling_conformance.offline.costs.results import Costs, read_costs
from portable_sampling_conformance.reports.report import Report, Standing, on_cpu, read_report

ROOT = Path(__file__).resolve().parents[1]
_BACKENDS = ("eager", "cpu", "cuda", "ascend", "xpu")
_STRONGEST_FIRST = ("device", "simulated", "interpreted", "compiled")


def stored(folder: Path = ROOT / "results" / "reports") -> list[Report]:
    return [read_report(path) for path in sorted(folder.glob("*.json"))]


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def shortfall(report: Report, standing: Standing) -> str:
    """The main reason why a pass shows much less than a whole run would, or "" if there is none."""
    if standing.evidence == "compiled":
        return ""
    if report.problems:
        return "the run failed"
    if standing.skipped > standing.passed:
        return "most skipped"
    return {"full": "", "quick": "quick level", "chosen": "chosen cases"}[standing.scope]


def cell(reports: list[Report], op: str) -> str:
    """The strongest evidence that one backend's reports give an op. A failure in any of them is shown instead."""
    standings = [report.standing(op) for report in reports]
    if failed := [standing for standing in standings if standing.verdict in ("failed", "known failures")]:
        return f"**{failed[0].verdict}** ({failed[0].evidence})"
    if passes := [(s.evidence, shortfall(r, s)) for r, s in zip(reports, standings, strict=True) if s.evidence]:
        evidence, gap = min(passes, key=lambda found: (_STRONGEST_FIRST.index(found[0]), bool(found[1])))
        return f"{evidence} ({gap})" if gap else evidence
    if fallbacks := [standing.provider for standing in standings if standing.verdict == "fallback"]:
        return f"uses `{fallbacks[0]}`"
    return "all skipped" if any(standing.skipped for standing in standings) else "not checked"


def op_rows(columns: dict[str, list[Report]]) -> list[list[str]]:
    """Ops with the same cells share a row. The largest group comes first, and its ops are only counted."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for op in sorted(OPS):
        groups[tuple(cell(own, op) for own in columns.values())].append(f"`{op}`")
    (usual, most), *others = sorted(groups.items(), key=lambda group: -len(group[1]))
    label = f"The {len(most)} ops that are not named below" if others else f"All {len(most)} ops"
    return [[label, *usual], *([", ".join(ops), *cells] for cells, ops in others)]


def case_rows(columns: dict[str, list[Report]]) -> list[list[str]]:
    """From each backend's largest run among those with its strongest evidence."""

    def rank(report: Report) -> tuple[int, int]:
        return _STRONGEST_FIRST.index(report.evidence), -report.counts().total()

    counts = [min(own, key=rank).counts() for own in columns.values()]
    return [[f"Cases {outcome}", *(f"{each[outcome]:,}" for each in counts)] for outcome in ("passed", "skipped")]


def ops_table(reports: list[Report]) -> str:
    columns = {name: own for name in _BACKENDS if (own := [report for report in reports if report.backend == name])}
    only_cpu = {name for name, own in columns.items() if all(on_cpu(report.environment) for report in own)}
    header = [f"`{name}`" + " on a CPU" * (name == "eager" and name in only_cpu) for name in columns]
    table = markdown([["", *header], *op_rows(columns), *case_rows(columns)])
    for name, own in columns.items():
        if any(report.own_stream for report in own):
            table += f"\n\n`{name}` has a random stream of its own, so its tokens are not portable."
    unrun = {name for name, own in columns.items() if not any(report.ran_on_accelerator for report in own)}
    chips = {"cuda": "NVIDIA GPU, AMD GPU", "ascend": "Ascend NPU", "xpu": "Intel GPU"}
    if not (unproven := [chip for name, chip in chips.items() if name in unrun]):
        return table
    named = " or ".join(filter(None, (", ".join(unproven[:-1]), unproven[-1])))
    return (
        f"{table}\n\n**No {named} has run this code.** If you own one, you can run the suite on it:\n\n"
        '```sh\npip install ".[conformance]"\nportable-sampling check --json report.json\n```'
    )


def triton_of(report: Report) -> str:
    return ", ".join(f"{n} {v}" for n, v in report.environment.libraries.items() if n.startswith("triton"))


def chips_table(reports: list[Report]) -> str:
    """The worst of each figure over a chip's kernel variants."""
    rows = [["Chip", "Triton", "Variants", "Failed", "On-chip memory, bytes", "Registers", "Spills, bytes"]]
    for report in reports:
        for chip in dict.fromkeys(result.chip for result in report.compiled):
            own = [result for result in report.compiled if result.chip == chip]
            used, limit, registers, spills = (
                max((n for result in own if (n := getattr(result, figure)) is not None), default=None)
                for figure in ("buffer_bytes", "buffer_limit", "registers", "spills")
            )
            failures = sum(result.count for result in own if result.outcome != "passed")
            figures = sum(result.count for result in own), failures, used, limit, registers, spills
            count, failed, used, limit, registers, spills = ("" if n is None else f"{n:,}" for n in figures)
            rows.append([chip, triton_of(report), count, failed, f"{used} of {limit}", registers, spills])
    return markdown(rows)


def cases_table(reports: list[Report]) -> str:
    outcomes = "Passed", "Failed", "Skipped", "Statistical cases that ran", "Tokens that match exactly"
    rows = [["Backend", "Triton", "Evidence", "Level", *outcomes]]
    for report in (report for report in reports if report.counts()):
        cases, counts = report.cases, report.counts()
        compared = sum(each.tokens_compared for each in (*cases, *report.tallies))
        excused = sum(each.tokens_excused for each in (*cases, *report.tallies))
        tokens = "not portable" if report.own_stream else f"{compared - excused:,} of {compared:,}"
        numbers = (
            counts["passed"],
            sum(c.unexpected for c in cases),
            counts["skipped"],
            sum(bool(c.draws) for c in cases) + sum(tally.statistical for tally in report.tallies),
        )
        triton = "" if report.backend in ("eager", "cpu") else triton_of(report)
        rows.append(
            [f"`{report.backend}`", triton, report.evidence, report.extent, *(f"{n:,}" for n in numbers), tokens]
        )
    return markdown(rows)


TABLES = {"ops": ops_table, "chips": chips_table, "cases": cases_table}
PAGES = (ROOT / "README.md", ROOT / "docs" / "backends.md")


def filled(page: str, reports: list[Report]) -> str:
    return re.sub(
        r"(<!-- reports: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{TABLES[found[2]](reports)}\n{found[3]}",
        page,
        flags=re.DOTALL,
    )


COSTS, COSTS_PAGE = (ROOT / "results" / "costs.json", ROOT / "results" / "counts.json"), ROOT / "docs" / "benchmarks.md"


def with_costs(page: str, *runs: Costs) -> str:
    paragraphs: list[str] = []
    for costs in runs:
        paragraphs.append(cost_tables.heading(costs))
        for meaning, rows in cost_tables.tables(costs, side_by_side=True):
            paragraphs += meaning, markdown(rows)
        paragraphs += (f"Not measured: {what}: {why}." for what, why in costs.missing.items())
    text = "\n\n".join(paragraphs)
    return re.sub(r"(?<=<!-- costs -->\n).*?(?=<!-- end -->)", lambda _: f"{text}\n", page, flags=re.DOTALL)


def stored_costs() -> list[Costs]:
    return [read_costs(path) for path in COSTS if path.exists()]


if __name__ == "__main__":
    COSTS_PAGE.write_text(with_costs(COSTS_PAGE.read_text(), *stored_costs()))
    for path in PAGES:
        path.write_text(filled(path.read_text(), stored()))
