"""The figures beside their targets, for a terminal and for the manual."""

import math

from ...reports.text import printable, table
from .results import VOCAB, Costs, HostCost, KernelCounts, NewBatchSize, StepCounts, Work

Table = list[list[str]]

#: What a target's figure is called, where that is not its field's name.
_FIGURES = {
    "longest": "longest path",
    "logit_reads": "reads of the logits",
    "loads": "all loads",
    "instructions_per_logit": "instructions",
    "library_calls": "calls",
    "torch_calls": "torch calls",
}


def _verdict(figure: float | None, target: float, at_least: bool = False) -> str:
    if figure is None:
        return "not measured"
    return "met" if (figure >= target if at_least else figure <= target) else "MISSED"


def _targets(row: Work | NewBatchSize | StepCounts | KernelCounts) -> str:
    return "; ".join(
        f"{_FIGURES.get(name, name)} {limit:,g}: {_verdict(getattr(row, name), limit, at_least=name == 'programs')}"
        for name, limit in row.targets.items()
    )


def host_times(costs: Costs) -> Table:
    def shown(cost: HostCost | None) -> str:
        return f"{cost.microseconds:.0f} ({cost.launches})" if cost else ""

    rows = [["Host time", "Ours, µs (launches)", "Stock vLLM, µs (launches)", "Ours / stock vLLM", "Target"]]
    for row in costs.host_times:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        target = f"{row.target:g}: {_verdict(row.ratio, row.target)}"
        rows.append([row.name, shown(row.ours), shown(row.vllm), ratio, target])
    return rows


def batch_sizes(costs: Costs) -> Table:
    rows = [["A new batch size", "Warm step, µs", "First step / warm step", "Second step / warm step", "Target"]]
    for row in costs.batch_sizes:
        rows.append([row.name, f"{row.warm_microseconds:.0f}", f"{row.first:.1f}", f"{row.second:.2f}", _targets(row)])
    return rows


def steps(costs: Costs) -> Table:
    rows = [
        ["Counts for a step", "Chain of loads", "All loads", "Traffic, in reads", "Launches", "Torch calls", "Target"]
    ]
    for row in costs.steps:
        figures = f"{row.chain:,}", f"{row.loads:,}", f"{row.traffic:.2f}", str(row.launches), str(row.torch_calls)
        rows.append([f"{row.backend}, {row.name}", *figures, _targets(row)])
    return rows


def steps_side_by_side(costs: Costs) -> Table:
    """`steps` for the manual, with a column for each backend. A figure that misses its target is bold."""
    backends, figures = list(dict.fromkeys(row.backend for row in costs.steps)), ("chain", "loads", "traffic")
    by_name: dict[str, dict[str, StepCounts]] = {}
    for row in costs.steps:
        by_name.setdefault(row.name, {})[row.backend] = row

    def shown(row: StepCounts, name: str) -> str:
        text = f"{getattr(row, name):,.{2 * (name == 'traffic')}f}"
        return f"**{text}**" if getattr(row, name) > row.targets.get(name, math.inf) else text

    def cell(row: StepCounts) -> str:
        torch_calls = f" + {shown(row, 'torch_calls')} torch calls" if row.torch_calls else ""
        return f"{' / '.join(shown(row, name) for name in figures)} ({shown(row, 'launches')}{torch_calls})"

    def target(row: StepCounts) -> str:
        most = {name: f"{limit:g}" for name, limit in row.targets.items()}
        if "loads" in most:
            most["loads"] = f"{row.targets['loads'] / next(iter(by_name.values()))[row.backend].loads:g} times"
        launches = f" ({most['launches']})" if "launches" in most else ""
        return " / ".join(most.get(name, "any") for name in figures) + launches if most.keys() & figures else ""

    rows = [["Chain of loads / all loads / traffic (launches)", "Target", *(f"`{name}`" for name in backends)]]
    for name, own in by_name.items():
        rows.append([name, target(next(iter(own.values()))), *(cell(own[b]) if b in own else "" for b in backends)])
    return rows


def sass(costs: Costs) -> Table:
    rows = [
        ["Counts from sm_90 SASS", "Instructions for each logit", "Registers", "Programs on a multiprocessor", "Target"]
    ]
    for row in costs.kernels:
        if row.programs is not None:
            per_logit = "" if row.instructions_per_logit is None else f"{row.instructions_per_logit:.1f}"
            rows.append([f"{row.name}: {row.kernel}", per_logit, str(row.registers), str(row.programs), _targets(row)])
    return rows


def library_calls(costs: Costs) -> Table:
    rows = [["Counts from Ascend's IR", "Library calls", "Target"]]
    for row in costs.kernels:
        if row.library_calls is not None:
            rows.append([f"{row.name}: {row.kernel}", str(row.library_calls), _targets(row)])
    return rows


def work(costs: Costs) -> Table:
    figures = "Longest path", "Barriers", "All warps", "Bytes read", "Bytes written", "Registers", "Reads of the logits"
    rows = [["Instruction counts", *figures, "Target"]]
    for row in costs.work:
        counts = row.longest, row.barriers, row.instructions, row.bytes_read, row.bytes_written, row.registers
        rows.append([row.name, *(f"{count:,}" for count in counts), f"{row.logit_reads:.2f}", _targets(row)])
    return rows


def start_ups(costs: Costs) -> Table:
    rows = [["Start-up", "CPU-seconds", "Kernel variants", "Target"]]
    for row in costs.start_ups:
        target = f"{row.target:g}: {_verdict(row.cpu_seconds, row.target)}"
        rows.append([row.name, f"{row.cpu_seconds:.1f}", str(row.variants), target])
    return rows


#: Every table, in order, with the explanation that the manual and the dashboard show above it.
MEANINGS = {
    host_times: (
        "Host time is the CPU time of the thread that makes one uncaptured call, with a driver that does nothing. "
        "Lower is better. A row named “vLLM's step” compares vLLM's own step with our plugin and without it."
    ),
    batch_sizes: (
        "This is the CPU time of the first two steps at a batch size that the sampler has not seen, once its kernels "
        "are compiled. Each figure is the median over the batch sizes from 2 to 64."
    ),
    steps: (
        "This is what one step does in Triton's interpreter, with the chip's block sizes and a model's logits. "
        "“Chain of loads” adds up the loads of each launch's busiest program, and is a proxy for latency. “All loads” "
        "is a proxy for throughput. “Traffic” is the bytes loaded and stored, divided by the size of the logits. A row "
        "that starts with “with” adds its feature to top-k and top-p. The loads and the traffic are for each row. At "
        "batch 256 the step is launched as for the whole batch, but only the work of its first four rows is run and "
        "counted."
    ),
    sass: (
        "These are the machine instructions that a full block executes in the pass over the logits, and how many "
        "programs of each kernel fit on one H100 multiprocessor at once. More programs are better."
    ),
    library_calls: (
        "These are the calls into Ascend's library of vector routines in each kernel's compiled IR. A call in a loop "
        "or in a branch counts once."
    ),
    work: (
        "These are the PTX instructions that one call executes in an emulator. The longest path is that of the busiest "
        "warp. It is a proxy for latency that ignores caches and stalls. The count for all warps is a proxy for "
        "throughput."
    ),
    start_ups: "Start-up is the CPU time of a new process up to the end of its first step, including compilation.",
}


_BOLD = " A figure in bold misses its target. The target for all loads is a multiple of the first row's."


def tables(costs: Costs, side_by_side: bool = False) -> list[tuple[str, Table]]:
    """Returns the tables that have any figure, each after its explanation."""
    made = {make: (meaning, make(costs)) for make, meaning in MEANINGS.items()}
    if side_by_side:
        made[steps] = MEANINGS[steps] + _BOLD, steps_side_by_side(costs)
    return [(meaning, rows) for meaning, rows in made.values() if len(rows) > 1]


def heading(costs: Costs) -> str:
    if not costs.has_cuda_only_figures:
        return f"One row of {VOCAB:,} bfloat16 logits. Every figure is a count, and none is a time."
    triton = costs.environment.libraries.get("triton", "of an unknown version")
    others = " (unless a row or a table names another backend)" if len(costs.by_backend()) > 1 else ""
    return (
        f"`cuda` for sm_90 with Triton {triton}{others}, on one row of {VOCAB:,} bfloat16 logits. "
        f"The host is {costs.environment.device_name}. No figure is a GPU's time."
    )


def render(costs: Costs, by_kernel: bool = False) -> str:
    lines = [heading(costs)]
    for _, rows in tables(costs):
        lines += ["", *table(rows, "<" + ">" * (len(rows[0]) - 2) + "<")]
    if by_kernel and costs.work:
        lines += ["", "The longest path, by kernel"]
        lines += table([(row.name, ", ".join(f"{k} {n:,}" for k, n in row.kernels.items())) for row in costs.work])
    lines += [""] * bool(costs.missing) + [f"Not measured: {what}: {why}" for what, why in costs.missing.items()]
    return printable("\n".join(lines))
