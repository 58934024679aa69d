"""Finding every kernel variant that a backend ships, and compiling each for a toolchain's chips."""

import copy
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from typing import Any

import torch

import portable_sampling as ps
from portable_sampling.ops import FUSED_OPS, OPS
from portable_sampling.ops.tensors import LOGIT_DTYPES
from portable_sampling.registry.discovery import discover

from ..errors import UsageError
from ..reports.environment import capture
from ..reports.report import CompileResult, Report
from .mock_driver import MockDriver, Variant
from .tools import ToolError

_VOCAB_SIZE = 4096  # Sizes are run-time arguments of every kernel, so any aligned one reaches every variant.
_NOISE = re.compile(r"have no location|see current operation|^ ?#\d+ 0x|Program arguments|Stack dump|///---|\[INFO\]")


def compile_backend(
    toolchain: MockDriver, name: str, only: Collection[str] = (), dtypes: Collection[torch.dtype] = LOGIT_DTYPES
) -> list[CompileResult]:
    """Compile what `warm_up` launches for logits of these dtypes. `only` limits it to some ops."""
    users: dict[Variant, set[str]] = defaultdict(set)
    refusals: dict[tuple[str, str], None] = {}

    def recorded(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(**given: Any) -> None:
            toolchain.launched.clear()
            try:
                if (not only or op in only) and all(op != refused for refused, _ in refusals):
                    function(**given)
            except Exception as error:
                refusals[op, _innermost(error)] = None
            for variant in toolchain.launched:
                users[variant].add(op)

        if not isinstance(function, ps.Preparable):
            return call
        # Warm-up leaves out every stage that a function does not claim, and the variants for that stage with it.
        return ps.Preparable(call, lambda example: lambda given: call(**given), fuses=function.fuses)

    if unknown := [op for op in only if op not in OPS]:
        raise UsageError(f"there is no op {unknown[0]!r}. The ops are: {', '.join(sorted(OPS))}")
    backend = discover()[name]
    if isinstance(backend, str):
        raise UsageError(backend)
    recorder = copy.copy(backend)
    vars(recorder)["implementations"] = lambda device: {
        op: recorded("sample" if op in FUSED_OPS else op, function)  # Its cases are among those of `sample` too.
        for op, function in backend.implementations(device).items()
    }
    ops = ps.select("cpu", backend=recorder, verify=False)
    toolchain.executes = False
    for dtype in dtypes:
        ops.warm_up(_VOCAB_SIZE, dtype, training=True, head=True, watermark=True)
        # A head would add the capped variants for float32, which a check of one other dtype can do without.
        ops.warm_up(_VOCAB_SIZE, dtype, head=torch.float32 in dtypes, watermark=True, soft_cap=True)
    refused = [
        CompileResult(kernel=op, variant="", chip=chip, outcome="failed", ops=(op,), message=message)
        for op, message in refusals
        for chip in toolchain.chips
    ]
    return refused + compile_variants(toolchain, users)


def compile_variants(toolchain: MockDriver, users: Mapping[Variant, Collection[str]]) -> list[CompileResult]:
    """A result for each variant on each chip. `users` names the ops that launch it."""

    def result(variant: Variant, chip: str) -> CompileResult:
        identity: dict[str, Any] = {"kernel": variant.kernel, "variant": variant.description, "chip": chip}
        identity["ops"] = tuple(sorted(users[variant]))
        try:
            made = toolchain.compile_for(variant, chip)
        except ToolError as error:
            return CompileResult(**identity, outcome="failed", message=str(error))
        message = "; ".join(made.faults) or made.remark
        identity.update(made.figures)
        return CompileResult(**identity, outcome="failed" if made.faults else "passed", message=message)

    with ThreadPoolExecutor(int(os.environ.get("OMP_NUM_THREADS", 0)) or os.cpu_count()) as pool:
        return list(pool.map(lambda job: result(*job), [(v, chip) for v in users for chip in toolchain.chips]))


def report_without_cases(name: str, only: Collection[str]) -> Report:
    """The frame of a report on a backend that was only compiled."""
    ops = ps.select("cpu", backend=name, verify=False)
    return Report(
        backend=name,
        evidence="compiled",
        level="full",
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        environment=capture(ops.device),
        providers=dict(sorted(ops.providers.items())),
        cases=(),
        only=tuple(only),
    )


def _innermost(error: BaseException) -> str:
    """Triton wraps an error once for each device function on the way to it, and compilers add dumps of their own."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    lines = (line for link in chain[-2:] for line in f"{type(link).__name__}: {link}".splitlines())
    return "\n".join(line[:300] for line in lines if line.strip() and not _NOISE.search(line))[:2000]


def table(results: Iterable[CompileResult]) -> str:
    """The worst of each figure for each kernel and chip, and then every failure."""
    groups: dict[tuple[str, str], list[CompileResult]] = defaultdict(list)
    for result in results:
        groups[result.kernel, result.chip].append(result)
    lines = [f"{'kernel':<28}{'chip':<16}{'variants':>8}{'failed':>8}{'buffer':>8}{'registers':>10}{'spills':>8}"]
    failures: dict[str, str] = {}
    for (kernel, chip), group in sorted(groups.items()):
        failed = [result for result in group if result.outcome == "failed"]
        buffer, registers, spills = (
            max((n for result in group if (n := getattr(result, figure)) is not None), default="-")
            for figure in ("buffer_bytes", "registers", "spills")
        )
        remark = max((result.message for result in group if result.outcome == "passed"), key=len, default="")
        lines.append(
            f"{kernel:<28}{chip:<16}{len(group):>8}{len(failed):>8}{buffer:>8}{registers:>10}{spills:>8}  {remark}"
        )
        if failed:
            failures.setdefault(f"{kernel}: {failed[0].message}", f"FAILED on {chip} ({failed[0].variant})")
    return "\n".join([*map(str.rstrip, lines), *(f"{where}\n  {what}" for what, where in failures.items())])
