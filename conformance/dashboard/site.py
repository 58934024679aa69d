"""Writing the pages."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ..audit.report import Audit
from ..bench.results import Benchmark
from ..bench.text import figure
from ..reports.files import PathLike, write_text
from ..reports.report import on_cpu
from . import chips, costs, marks, reasons, standings, timings
from .collect import Records, moment

_HERE = Path(__file__).parent
_MARK = '<meta name="generator" content="portable-sampling dashboard">'
_AUDITS_PAGE = "servers.html"


@dataclass(frozen=True)
class Page:
    records: Records
    columns: list[standings.Column]
    machines: list[timings.Machine]

    @property
    def name(self) -> str:
        return self.records.name

    @property
    def file(self) -> str:
        """A name is anybody's text, and some file systems ignore case."""
        plain = re.sub(r"[^a-z0-9]+", "-", self.name.lower())[:40].strip("-")
        digest = "" if plain == self.name else f"-{hashlib.sha256(self.name.encode()).hexdigest()[:8]}"
        return f"backend-{plain}{digest}.html"

    @property
    def accelerators(self) -> list[str]:
        """The GPUs and NPUs that have run this backend."""
        checked = [report.environment for report in self.records.reports if report.ran_on_accelerator]
        timed = [run.environment for machine in self.machines for run in machine.runs if not on_cpu(run.environment)]
        return sorted({environment.device_name for environment in checked + timed})

    @property
    def only_stand_ins(self) -> bool:
        """Whether all that is known of it comes from compilers, simulators and interpreters."""
        is_timed = self.machines or self.records.layer_speeds
        return not is_timed and all(column.evidence != "device" for column in self.columns)

    def is_newest(self, run: Benchmark) -> bool:
        """On its hardware."""
        return any(run is machine.runs[-1] for machine in self.machines)

    def ratios(self, column: standings.Column, op: str) -> timings.Ratios | None:
        """From the newest timings on the column's own device."""
        same = (m for m in self.machines if m.runs[-1].environment.device_name == column.device)
        return next((machine.ratios(op, self.name) for machine in same if column.evidence == "device"), None)


def _times(value: float) -> str:
    return (f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{min(value, 0.99):.2g}") + "\u00d7"


def _in_order(ops: Iterable[str]) -> list[str]:
    return sorted(ops, key=lambda op: (op != "sample", op))


def write_site(backends: list[Records], audits: list[Audit], folder: PathLike) -> Path:
    """Returns the front page. Pages that an earlier build had and this one lacks are removed."""
    pages = [Page(records, standings.columns(records), timings.machines(records)) for records in backends]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "times": _times, "number": "{:,}".format, "in_order": _in_order}
    templates.filters |= {"when": lambda text: f"{moment(text):%Y-%m-%d %H:%M} UTC"}
    templates.filters |= {"label": timings.label, "chart_data": timings.chart_data}
    templates.globals |= {"chips": chips, "costs": costs, "marks": marks, "reasons": reasons, "timings": timings}
    templates.globals |= {"pages": pages, "audits": audits, "audits_page": _AUDITS_PAGE}
    templates.globals["known_peers"] = timings.peers_by_hardware(m for page in pages for m in page.machines)

    def render(template: str, file: str, page: Page | None = None, **values: object) -> dict[str, str]:
        return {file: templates.get_template(template).render(file=file, page=page, **values)}

    columns = [(page, column) for page in pages for column in page.columns]
    columns.sort(key=lambda pair: pair[1].evidence != "device")
    ops = _in_order({op for _, column in columns for op in column.standings})
    texts = {f"static/{path.name}": path.read_text(encoding="utf-8") for path in (_HERE / "static").iterdir()}
    for page in pages:
        texts |= render("backend.html", page.file, page)
    if audits:
        texts |= render("audits.html", _AUDITS_PAGE)
    texts |= {".nojekyll": ""} | render("index.html", "index.html", ops=ops, columns=columns)
    for name, text in texts.items():
        write_text(Path(folder, name), text)
    for old in (*Path(folder).glob("backend-*.html"), Path(folder, _AUDITS_PAGE)):
        if old.name not in texts and old.is_file() and _MARK.encode() in old.read_bytes():
            old.unlink()
    return Path(folder, "index.html")
