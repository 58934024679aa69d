"""Made-up files for the dashboard's tests."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

from bench_helpers import case, environment, measurement, report, result, timing

from portable_sampling_conformance.audit.report import read_audit, write_audit
from portable_sampling_conformance.bench.results import write_benchmark
from portable_sampling_conformance.offline.costs.results import Costs, HostCost, HostTime, write_costs
from portable_sampling_conformance.reports.report import CaseResult, CompileResult, write_report

MARKUP = '</script><img src=x onerror="window.injected=1"><b>&amp; ../{{ 7 * 7 }}'


def timed_run(number, backend="cuda", device_name="Chip A", scale=1.0, commit=None):
    """Each run is a little faster than the one before."""
    created = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(hours=number)
    found = []
    for setting, weight in (("greedy", 1), ("top-k-top-p", 2)):
        for batch in (1, 32, 256):
            floor = scale * (2 + batch / 10)
            peers = {"vllm": floor * 1.2 * weight**4, "flashinfer": floor * 12}
            each = case(setting=setting, batch=batch, vocab=151_936, dtype="bfloat16")
            found.append(measurement(each, floor * weight * (1.5 - number / 4000), peers, floor, who=backend))
    changes = {"backend": backend, "created": created.isoformat(), "commit": commit or f"{number:07x}"}
    return result(*found, device_name=device_name, **changes)


def write_one(folder):
    write_benchmark(folder / "only.json", timed_run(0))


def write_thousand(folder):
    """995 timed runs on two chips, and five other files. Every free text of one backend is markup."""
    for number in range(995):
        slow = number % 5 == 0
        write_benchmark(
            folder / f"{number}.json", timed_run(number, device_name=f"Chip {'AB'[slow]}", scale=1 + 99 * slow)
        )
    passing = dict.fromkeys(("sample", "bitmask", "entropy"), "passed")
    write_report(folder / "cuda.json", report(passing))
    write_report(folder / "cuda-interpreted.json", report(passing, evidence="interpreted"))
    write_report(folder / "ascend.json", report(passing, "ascend", evidence="simulated"))
    fault = CaseResult(id=f"sample/hard/{MARKUP}", outcome="failed", message=MARKUP)
    skip = CaseResult(id=f"{MARKUP}/hard/one", outcome="skipped", message=MARKUP)
    variant = kernel(MARKUP, kernel=MARKUP, outcome="failed", message=MARKUP, registers=1, spills=1)
    markup = report({}, MARKUP, MARKUP, cases=(replace(fault, repeat=MARKUP), skip), compiled=(variant,))
    write_report(folder / "markup.json", with_triton(replace(markup, problems=(MARKUP,)), MARKUP))
    write_benchmark(folder / "markup-timed.json", timed_run(0, MARKUP, MARKUP, commit=MARKUP))


def cases(op, passed=0, skipped=0, why="too large", outcome="skipped"):
    ran = [CaseResult(id=f"{op}/hard/ran-{n}", outcome="passed") for n in range(passed)]
    return (*ran, *(CaseResult(id=f"{op}/hard/{why}-{n}", outcome=outcome, message=why) for n in range(skipped)))


def kernel(chip, **changes):
    fields = {"kernel": "_draw", "variant": "", "outcome": "passed", "ops": ("sample", "bitmask", "entropy")}
    return CompileResult(chip=chip, **fields | changes)


def with_triton(made, version):
    return replace(made, environment=replace(made.environment, libraries={"triton": version}))


def host_costs(name, created, commit):
    row = HostTime(name=name, ours=HostCost(microseconds=44, launches=2), target=0.8)
    return Costs(created=created, commit=commit, environment=environment("a CPU"), host_times=(row,))


def write_mixed(folder):
    """What could mislead: skips, narrow runs, runs of several ages, a loss to a peer, and two Tritons."""
    own = ("sample", "bitmask", "entropy", "bincount", "apply_min_p", "post_update")
    providers = dict.fromkeys(own, "acme") | {"suffix_drafts": "eager"}
    found = (
        *cases("sample", 3),
        *cases("bitmask", skipped=4),
        *cases("entropy", 1),
        *cases("bincount", 5, 2),
        *cases("post_update", 2, 1, "no graphs"),
        *cases("suffix_drafts", skipped=3, why="not implemented", outcome="fallback"),
    )
    compiled = (
        kernel("sm_80", buffer_bytes=900, buffer_limit=1000, registers=255, spills=160),
        kernel("sm_80", kernel="_ban", buffer_bytes=10, buffer_limit=1000, registers=32, spills=0),
        kernel("new", buffer_bytes=1200, buffer_limit=1000, registers=40),
    )
    older = report({}, "acme", providers=providers, cases=found, compiled=compiled)
    newer = replace(older, created="2026-02-01T00:00:00Z", only=("apply_min_p/hard/*",), compiled=())
    write_report(folder / "acme-old.json", older)
    write_report(folder / "acme-new.json", replace(newer, cases=cases("apply_min_p", 2)))
    write_report(folder / "native.json", report({}, "native", cases=cases("sample", 3), own_stream=True))
    for version in ("3.6.0", "3.9.0"):
        twin = report({}, evidence="simulated", cases=cases("sample", 3), compiled=(kernel("sm_90"),))
        write_report(folder / f"cuda-{version}.json", with_triton(twin, version))

    write_benchmark(folder / "timed-old.json", timed_run(0, "acme", commit="aaaaaaa"))
    run = timed_run(1, "acme", commit="bbbbbbb")
    loss = measurement(run.measurements[0].case, 100, who="acme")
    loss = replace(loss, peers=(timing("numpy", 18, route="argmax"), timing("torch", 50, route="sort")))
    write_benchmark(folder / "timed-new.json", replace(run, measurements=(loss,)))
    audit = read_audit(Path(__file__).parents[1] / "conformance/samples/audit-1.json")
    write_audit(folder / "audit.json", audit)
    finding = replace(audit.findings[0], check=MARKUP, claim=MARKUP, message=MARKUP, settings={MARKUP: [MARKUP]})
    findings = tuple(replace(finding, outcome=outcome, detectable=None) for outcome in ("refused", "unsupported"))
    write_audit(folder / "markup.json", replace(audit, url=MARKUP, model=MARKUP, only=(MARKUP,), findings=findings))
    write_costs(folder / "costs.json", host_costs(MARKUP, "2026-01-01T00:00:00Z", "ccccccc"))
