"""Made-up files for the dashboard's tests."""

from datetime import datetime, timedelta, timezone

from bench_helpers import case, measurement, report, result

from portable_sampling_conformance.bench.results import write_benchmark
from portable_sampling_conformance.reports.report import CaseResult, write_report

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
    write_report(folder / "markup.json", report({}, MARKUP, MARKUP, cases=(fault,), problems=(MARKUP,)))
    write_benchmark(folder / "markup-timed.json", timed_run(0, MARKUP, MARKUP, commit=MARKUP))
