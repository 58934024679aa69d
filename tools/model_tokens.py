"""Check that a real model's logits give the same tokens on `cpu`, on each vendor's simulator and on an accelerator.

Seeded requests with different settings share one batch, and a `Sampler` decodes it for a few steps. The accelerator
takes part only if torch finds one. The exit status is 1 unless every backend gives the tokens of `cpu`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

import portable_sampling as ps
from portable_sampling_conformance.bench.logits import read_model_logits
from portable_sampling_conformance.errors import UsageError
from portable_sampling_conformance.offline import vendors

STEPS = 12
# The cuts have high temperatures, at which a draw without them would often take another token.
_CUT = ps.SamplingParams(temperature=1.5, top_k=20, top_p=0.8)
REQUESTS = {
    "greedy": ps.SamplingParams(temperature=0),
    "temperature": ps.SamplingParams(temperature=1.2),
    "top-k with top-p": _CUT,
    "top-p": ps.SamplingParams(temperature=1.5, top_p=0.7),
    "min-p": ps.SamplingParams(temperature=1.5, min_p=0.05),
    "penalties": replace(_CUT, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5),
    "DRY": replace(_CUT, dry_multiplier=8.0),
    "XTC": replace(_CUT, xtc_probability=1.0, xtc_threshold=0.02),
}
#: The built-in rules join halfway, so that their neighbours are drawn both with and without them.
_JOINS_AT = {"DRY": STEPS // 2, "XTC": STEPS // 2}


@dataclass(frozen=True)
class Run:
    backend: str
    evidence: str
    #: What each request generated, by the names in `REQUESTS`.
    tokens: dict[str, list[int]]


def decode(ops: ps.Ops, rows: torch.Tensor) -> Run:
    """Give each request its own rows of the logits, one row for each step."""
    if ops.providers["sample"] != ops.backend:
        raise UsageError(f"{ops.backend} leaves `sample` to {ops.providers['sample']}, so this would show nothing")
    if len(rows) < STEPS * len(REQUESTS):
        raise UsageError(f"{STEPS * len(REQUESTS)} rows of logits are needed, and the file has {len(rows)}")
    logits = rows[: STEPS * len(REQUESTS)].view(STEPS, len(REQUESTS), -1)
    sampler = ps.Sampler(ops, vocab_size=rows.shape[1], max_requests=len(REQUESTS), max_len=64, stages=["dry", "xtc"])
    slots: dict[str, int] = {}
    tokens: dict[str, list[int]] = {name: [] for name in REQUESTS}
    for step in range(STEPS):
        for index, (name, params) in enumerate(REQUESTS.items()):
            if step == _JOINS_AT.get(name, 0):
                # The prompt holds the likeliest tokens of the coming rows, which gives the penalties and DRY work.
                prompt = [1, 2, *logits[step:, index].argmax(dim=1).tolist(), 1, 2]
                slots[name] = sampler.add(prompt, replace(params, seed=index))
        out = sampler.step(logits[step, : len(slots)].to(ops.device), list(slots.values()))
        for name, token in zip(slots, out.tokens.flatten().tolist(), strict=True):
            tokens[name].append(token)
    return Run(ops.backend, ops.evidence, tokens)


def decode_on_simulator(vendor: str, rows: torch.Tensor) -> Run:
    """This process must be the Python of the vendor's toolchain."""
    toolchain = vendors.toolchains_of(vendor)[0]
    toolchain.install()
    run = decode(ps.select("cpu", backend=vendor, verify=False), rows)
    if not toolchain.launched:
        raise UsageError(f"no kernel was launched on the {vendor} simulator")
    return run


def decode_in_toolchain(folder: Path, logits: Path) -> Run:
    """Each vendor's Triton has a virtual environment of its own, so its simulator needs another process."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "run.json")
        if subprocess.run([folder / "bin/python", __file__, logits, "--simulate", folder.name, result]).returncode:
            raise UsageError(f"the {folder.name} simulator did not finish")
        return Run(**json.loads(result.read_text()))


def differences(wanted: Run, run: Run) -> list[str]:
    return [
        f"{name}: {wanted.backend} has {tokens}, and {run.backend} has {run.tokens[name]}"
        for name, tokens in wanted.tokens.items()
        if run.tokens[name] != tokens
    ]


def agrees(wanted: Run, run: Run) -> bool:
    """Print how a run compares with the wanted one."""
    found, count = differences(wanted, run), sum(map(len, wanted.tokens.values()))
    verdict = "DIFFERENT tokens" if found else f"the same {count} tokens as {wanted.backend} ({wanted.evidence})"
    print(f"{run.backend} ({run.evidence}): {verdict}", *found, sep="\n  ", flush=True)
    return not found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", type=Path, help="a file from tools/model_logits.py")
    parser.add_argument("toolchains", type=Path, nargs="*", help="environments named after a vendor: .venvs/xpu")
    parser.add_argument("--simulate", nargs=2, help=argparse.SUPPRESS)  # A vendor, and the file for its tokens.
    options = parser.parse_args()
    rows = read_model_logits(options.logits)
    if options.simulate:
        vendor, result = options.simulate
        Path(result).write_text(json.dumps(asdict(decode_on_simulator(vendor, rows))))
        return 0

    wanted = decode(ps.select("cpu", backend="cpu"), rows)
    outcomes = [agrees(wanted, decode_in_toolchain(folder, options.logits)) for folder in options.toolchains]
    if (default := ps.select()).device.type != "cpu":
        outcomes.append(agrees(wanted, decode(default, rows)))
    else:
        print("No accelerator was found, so none was compared.")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        sys.exit(f"model_tokens: {error}")
