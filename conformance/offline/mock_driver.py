"""A Triton driver with no device behind it. Ordinary launches on CPU tensors reach it, and it records each variant."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from portable_sampling.registry.backend import Evidence

from .tools import CACHE

Grid = tuple[int, int, int]
Argument = tuple[str, Any]  # Triton's name for its type, and its value.
Runner = Callable[[Grid, Sequence[Argument]], None]

_LAUNCH_PREAMBLE = 4  # Two records of metadata and two hooks come before a kernel's own arguments.


class MemoryFault(RuntimeError):
    """A kernel did something that would be unsafe on the device."""


class Unsupported(NotImplementedError):
    """A kernel has an instruction that the simulator has not been taught."""


@dataclasses.dataclass(eq=False)
class Variant:
    """One compiled form of a kernel."""

    source: Any
    metadata: Any
    binary: bytes

    @property
    def kernel(self) -> str:
        return str(self.source.fn.__name__)

    @property
    def constants(self) -> dict[str, Any]:
        """The values that were compiled into it, by name."""
        names = self.source.fn.arg_names
        return {key if isinstance(key, str) else names[key[0]]: value for key, value in self.source.constants.items()}

    @property
    def description(self) -> str:
        """What sets it apart from the kernel's other variants."""
        constants = self.constants
        pointers = {name: kind[1:] for name, kind in self.source.signature.items() if str(kind).startswith("*")}
        shown = {name: value for name, value in (pointers | constants).items() if isinstance(value, str | int | float)}
        return " ".join(f"{name}={value}" for name, value in shown.items())


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What a chip's compiler made of a variant: `CompileResult`'s figures by name, and the rules that it breaks."""

    figures: Mapping[str, int]
    faults: Sequence[str] = ()
    remark: str = ""


class MockDriver:
    """The part of a Triton driver that a launch uses. Backends recognize one by `stands_for` and `evidence`."""

    stands_for: ClassVar[str]
    evidence: ClassVar[Evidence]
    #: The chips that `compile_for` takes.
    chips: tuple[str, ...]
    #: Triton's `GPUTarget`, and what the vendor's driver would say of the device.
    target: Any
    properties: Mapping[str, int]

    def __init__(self) -> None:
        #: The variants launched so far, in order, each once. Clear it to start a new record.
        self.launched: dict[Variant, None] = {}
        #: If false, launches only compile.
        self.executes = self.evidence == "simulated"
        self.utils = self

    def install(self) -> None:
        """Take every later launch of this process."""
        if os.environ.get("TRITON_INTERPRET") == "1":
            raise RuntimeError("unset TRITON_INTERPRET: the interpreter would bypass the vendor's compiler")
        os.environ.setdefault("TRITON_CACHE_DIR", str(CACHE / "triton"))
        import triton

        triton.runtime.driver.set_active(self)

    def runner(self, variant: Variant) -> Runner:
        """A function that executes the variant on the CPU."""
        raise NotImplementedError

    def compile_for(self, variant: Variant, chip: str) -> Compiled:
        """Take the variant as far toward the chip's machine code as the tools go. Raises `ToolError` on a refusal."""
        raise NotImplementedError

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> str:
        return self.chips[0]  # Triton keeps one set of compiled kernels for each value.

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: object) -> Mapping[str, int]:
        return self.properties

    def load_binary(self, name: str, binary: bytes, *unused: object) -> tuple[object, ...]:
        """A module, a function, and counts of registers and spills. Launches are handed the function."""
        return name, binary, 0, 0

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        variant, run = Variant(source, metadata, b""), None

        def launch(x: int, y: int, z: int, stream: int, binary: bytes, *rest: Any) -> None:
            nonlocal run
            variant.binary = binary
            self.launched[variant] = None
            if self.executes:
                run = run or self.runner(variant)
                run((x, y, z), self.arguments(source, rest[_LAUNCH_PREAMBLE:]))

        return launch

    def arguments(self, source: Any, values: Sequence[Any]) -> list[Argument]:
        """The arguments that were not compiled into the kernel."""
        return [pair for pair in zip(source.signature.values(), values, strict=True) if pair[0] != "constexpr"]
