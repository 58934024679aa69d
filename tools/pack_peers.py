"""Install the GPU peers' sampling code from PyPI into a small folder that works on a machine with no network.

With FOLDER on PYTHONPATH, `portable-sampling bench` finds both peers, and msgspec for its own files.
It holds other projects' code: never commit it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VLLM, FLASHINFER, FFI = "vllm==0.35.0", "flashinfer-python==0.7.8", "apache-tvm-ffi==0.1.16"
# Regular expressions for the files to take from each wheel.
VLLM_FILES = (
    *(f"vllm/v1/worker/gpu/sample/{name}.py" for name in ("bad_words", "batch_shard", "greedy_argmax", "gumbel")),
    *(f"vllm/v1/worker/gpu/sample/{name}.py" for name in ("logit_bias", "logprob", "min_p", "output", "penalties")),
    *(f"vllm/v1/worker/gpu/spec_decode/{name}.py" for name in ("draft_logits", "fly", "rejection_sampler_utils")),
    *(f"vllm/v1/worker/gpu/{name}.py" for name in ("input_batch", "structured_outputs", "sample/watermark")),
    "vllm/v1/sample/ops/topk_topp_triton.py",
    "vllm/v1/watermarking/prfs/philox.py",
    "vllm/model_executor/warmup/jit_warmup.py",
    "vllm/model_executor/warmup/jit_warmup_triton_helper.py",
    "vllm/utils/math_utils.py",
    "vllm-.*/METADATA",
)
FLASHINFER_FILES = (
    *(f"flashinfer/{folder}[^/]*.py" for folder in ("", "jit/(.*/)?", "trace/(.*/)?", "batch_invariant/(.*/)?")),
    # `cake_sampling` names its library by a hash of these sources, and stops if the folder of headers is missing.
    "flashinfer/data/csrc/cake_sampling/.*",
    "flashinfer/data/include/flashinfer/sampling.cuh",
    "_flashinfer_filelock.py",
    "flashinfer_python-.*/METADATA",
)
FLASHINFER_NEEDS = ("nvidia-ml-py", "portalocker", "tabulate", "einops", "requests", "tqdm", "packaging")
#: What the suite needs beyond torch, Triton, NumPy and SciPy.
SUITE_NEEDS = ("msgspec>=0.19",)
COMPILER = ("cuda-nvcc==13.0.*", "cuda-crt==13.0.*", "nvvm==13.0.*", "cuda-runtime==13.0.*", "cuda-cccl==13.0.*")

# FlashInfer compiles its kernels on first use, which takes minutes. This has it write down how, with no GPU.
JIT_PLANS = """
from flashinfer.jit import cake_sampling, sampling, topk
for spec in (sampling.gen_sampling_module(), topk.gen_topk_module(), cake_sampling.gen_cake_sampling_module()):
    spec.write_ninja()
    print(spec.name, spec.ninja_path.parent)
"""


def pip(*arguments: object) -> None:
    quietly = "--quiet", "--disable-pip-version-check"
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *quietly], check=True)


def unpack(release: str, patterns: tuple[str, ...], scratch: Path, folder: Path) -> None:
    pip("download", "--no-deps", "--only-binary=:all:", "--dest", scratch / release, release)
    (wheel,) = (scratch / release).glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, filter(re.compile("|".join(patterns)).fullmatch, archive.namelist()))


def install_for(python: str, folder: Path, *requirements: str) -> None:
    """Install the wheels that suit the GPU machine's Python, which may not be this one."""
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 24, 28)]
    options = "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms
    pip("install", *options, "--target", folder, *requirements)


def pack_vllm(scratch: Path, folder: Path) -> None:
    unpack(VLLM, VLLM_FILES, scratch, folder)
    shutil.copy(Path(__file__).with_name("vllm_kernels_only.py"), folder / "vllm/__init__.py")


def pack_flashinfer(scratch: Path, folder: Path, python: str) -> None:
    unpack(FLASHINFER, FLASHINFER_FILES, scratch, folder)
    (folder / "flashinfer/__init__.py").write_text("")  # The real one imports every kernel family and its compiler.
    install_for(python, folder, FFI, *FLASHINFER_NEEDS)


def keep_plain_cub_topk(source: Path) -> None:
    """Cut out the four entry points for sparse attention. They are six sevenths of this file's kernels."""
    text = source.read_text()
    start, end = text.index("\nvoid cub_topk_page_table_transform("), text.index("\nvoid cub_topk(")
    source.write_text(text[:start] + text[end:])


def run_flashinfer_jit(scratch: Path, folder: Path, architecture: str) -> None:
    """Put the libraries where FlashInfer looks for ready-made ones."""
    site = scratch / "site"
    compiler = (f"nvidia-{name}" for name in (*COMPILER, "curand==10.4.0.*"))
    pip("install", "--no-compile", "--target", site, FFI, *FLASHINFER_NEEDS, "ninja", *compiler)
    unpack(FLASHINFER, (".*",), scratch, site)
    (site / "flashinfer/__init__.py").write_text("")
    keep_plain_cub_topk(site / "flashinfer/data/csrc/cub_topk.cu")
    cuda = site / "nvidia/cu13"
    settings = {"CUDA_HOME": cuda, "PYTHONPATH": site, "FLASHINFER_WORKSPACE_BASE": scratch}
    environment = {**os.environ, **{k: str(v) for k, v in settings.items()}, "FLASHINFER_CUDA_ARCH_LIST": architecture}
    plans = subprocess.check_output([sys.executable, "-c", JIT_PLANS], env=environment, text=True)
    for name, place in (line.split(maxsplit=1) for line in plans.splitlines()):
        ninja = [site / "bin/ninja", "-C", place]
        targets = subprocess.check_output([*ninja, "-t", "targets", "rule", "cuda_compile"], text=True).splitlines()
        objects = [Path(place, target) for target in targets]
        subprocess.run([*ninja, "-j", os.environ.get("MAX_JOBS", "4"), *objects], env=environment, check=True)
        for path in objects:  # The entry points that were cut out stay undefined.
            subprocess.run(["objcopy", "--wildcard", "--weaken-symbol=*cub_topk_*_transform*", path], check=True)
        library = folder / f"flashinfer/data/aot/{name}/{name}.so"
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["c++", "-shared", "-s", *objects, cuda / "lib/libcudart.so.13", "-o", library], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--python", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    parser.add_argument("--architecture", default="9.0a", help="its GPU, as FlashInfer names it (default: %(default)s)")
    parser.add_argument("--no-jit", action="store_true", help="leave out FlashInfer's libraries, which only a GPU runs")
    options = parser.parse_args()
    folder = options.folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        pack_vllm(Path(scratch), folder)
        pack_flashinfer(Path(scratch), folder, options.python)
        install_for(options.python, folder, *SUITE_NEEDS)
        if not options.no_jit:
            run_flashinfer_jit(Path(scratch), folder, options.architecture)


if __name__ == "__main__":
    main()
