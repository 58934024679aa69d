"""Make an environment in which an engine's official wheel runs on a CPU: `python tools/make_engine_env.py NAME FOLDER`.

It sees the packages of the environment running this script behind its own, so torch, Triton and the project are not
installed again.
"""

import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

RELEASES = {"vllm": "vllm==0.35.0", "sglang": "sglang==1.0.1"}

# Which of an engine's own requirements to install, at its own pins. The rest need CUDA or would bring a second torch.
WANTED = {
    "vllm": r"(?!torch|nvidia|pynv|nvtx|flashinfer|tilelang|quack|tokenspeed|humming|fastsafetensors|instanttensor).*",
    "sglang": r"aiohttp|apache-tvm-ffi|blake3|compressed-tensors|gguf|meteorjson|msgspec|openai|partial_json_parser"
    r"|pillow|psutil|pybase64|pyzmq|requests|sentencepiece|transformers|xxhash|zstandard",
}
# Imported by the engine, but brought in only by requirements that are left out.
INDIRECT = {"vllm": [], "sglang": ["dill", "jsonschema"]}


def install(folder: Path, *arguments: str) -> None:
    quietly = "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--no-compile", *quietly, *arguments], check=True)


def main(name: str, folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "project.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    install(folder, "--no-deps", RELEASES[name])
    (engine,) = metadata.distributions(name=name, path=[str(packages)])
    wanted = [line for line in engine.requires if re.fullmatch(WANTED[name], Requirement(line).name.lower())]
    kept = [f"{package}=={metadata.version(package)}" for package in ("torch", "triton")]
    install(folder, *kept, *wanted, *INDIRECT[name])


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in RELEASES:
        sys.exit(f"usage: {sys.argv[0]} {{{','.join(RELEASES)}}} FOLDER")
    main(sys.argv[1], Path(sys.argv[2]).resolve())
