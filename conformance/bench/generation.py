"""A model's tokens per second with each sampler, and their JSON file. `tools/bench_generate.py` measures them."""

from dataclasses import dataclass

from ..reports.environment import Environment
from ..reports.files import PathLike, read_document, write_document

FORMAT = "portable-sampling generation speed"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Speed:
    route: str
    batch: int
    #: Tokens per second over the whole batch, in each round. The prompt and the first token are not counted.
    rounds: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Generation:
    model: str
    backend: str
    hardware: str
    commit: str | None = None
    environment: Environment
    speeds: tuple[Speed, ...]


def read_generation(path: PathLike) -> Generation:
    return read_document(path, Generation, FORMAT, VERSION)


def write_generation(path: PathLike, generation: Generation) -> None:
    write_document(path, generation, FORMAT, VERSION)
