"""The figures beside their targets, for a terminal and for the manual."""

from ...reports.text import printable, table
from .results import VOCAB, Costs, HostCost, Work

Table = list[list[str]]

_FIGURES = {"longest": "longest path", "barriers": "barriers", "logit_reads": "reads of the logits"}


def _verdict(figure: float | None, target: float) -> str:
    return "not measured" if figure is None else "met" if figure <= target else "MISSED"


def host_times(costs: Costs) -> Table:
    def shown(cost: HostCost | None) -> str:
        return f"{cost.microseconds:.0f} ({cost.launches})" if cost else ""

    rows = [["Host time", "Ours, µs (launches)", "vLLM's", "Ratio", "Target"]]
    for row in costs.host_times:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        target = f"{row.target:g}: {_verdict(row.ratio, row.target)}"
        rows.append([row.name, shown(row.ours), shown(row.vllm), ratio, target])
    return rows


def work(costs: Costs) -> Table:
    def targets(row: Work) -> str:
        return "; ".join(
            f"{_FIGURES[name]} {limit:,g}: {_verdict(getattr(row, name), limit)}" for name, limit in row.targets.items()
        )

    figures = "Longest path", "Barriers", "All warps", "Bytes read", "Bytes written", "Registers", "Reads of the logits"
    rows = [["Instruction counts", *figures, "Target"]]
    for row in costs.work:
        counts = row.longest, row.barriers, row.instructions, row.bytes_read, row.bytes_written, row.registers
        rows.append([row.name, *(f"{count:,}" for count in counts), f"{row.logit_reads:.2f}", targets(row)])
    return rows


def start_ups(costs: Costs) -> Table:
    rows = [["Start-up", "CPU-seconds", "Kernel variants", "Target"]]
    for row in costs.start_ups:
        target = f"{row.target:g}: {_verdict(row.cpu_seconds, row.target)}"
        rows.append([row.name, f"{row.cpu_seconds:.1f}", str(row.variants), target])
    return rows


def tables(costs: Costs) -> list[Table]:
    """Those that have any figure."""
    return [rows for rows in (host_times(costs), work(costs), start_ups(costs)) if len(rows) > 1]


def heading(costs: Costs) -> str:
    triton = costs.environment.libraries.get("triton", "of an unknown version")
    return (
        f"`cuda` for sm_90 with Triton {triton}, on one row of {VOCAB:,} bfloat16 logits. "
        f"The host is {costs.environment.device_name}. No figure is a GPU's time."
    )


def render(costs: Costs, by_kernel: bool = False) -> str:
    lines = [heading(costs)]
    for rows in tables(costs):
        lines += ["", *table(rows, "<" + ">" * (len(rows[0]) - 2) + "<")]
    if by_kernel and costs.work:
        lines += ["", "The longest path, by kernel"]
        lines += table([(row.name, ", ".join(f"{k} {n:,}" for k, n in row.kernels.items())) for row in costs.work])
    lines += [""] * bool(costs.missing) + [f"Not measured: {what}: {why}" for what, why in costs.missing.items()]
    return printable("\n".join(lines))
