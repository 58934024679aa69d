"""A backend made of the shared Triton kernels. Triton is imported only once a device can use them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from portable_sampling import Backend
from portable_sampling.registry.backend import Evidence
from portable_sampling.registry.errors import InstallHint, describe
from portable_sampling.registry.tuning import Shape, Tuning
from portable_sampling.stages.sample_and_score import PARTS

from .chip import Chip, traits_of
from .triton_builds import Build, cpu_evidence, interpreting

if TYPE_CHECKING:
    from .kernels.common.launch import Runtime

Functions = Mapping[str, Callable[..., Any]]


class TritonBackend(Backend):
    """The sampling ops for any chip that has a Triton compiler. Set the attributes, and describe it in `chip`."""

    #: The `torch.device.type` of the chip, such as "xpu".
    device_type: str
    #: The key of the chip's compiler in `triton.backends.backends`.
    triton_compiler: str
    #: The package that installs that compiler.
    triton_package: str = "triton"
    #: The oldest release of that package that works.
    oldest_triton: tuple[int, int] = (3, 2)
    #: The first torch that installs such a release, if torch installs this Triton.
    _triton_with_torch: str | None = None
    #: The path of a table from `portable-sampling tune`, if the backend ships one.
    launch_shapes: str | os.PathLike[str] | None = None
    #: `portable-sampling costs` sets this, to count a step's work in the interpreter with the chip's launch shape.
    _interprets_device_shapes = False

    def __new__(cls, *args: Any, **kwargs: Any) -> "TritonBackend":
        if missing := [name for name in ("device_type", "triton_compiler") if not hasattr(cls, name)]:
            raise TypeError(f"{cls.__name__} must set {' and '.join(missing)}")
        return super().__new__(cls)

    def chip(self, device: torch.device) -> Chip:
        """The device's traits. In Triton's interpreter or on a simulator, the device may be the CPU."""
        return Chip(architecture=self.device_type)

    def overrides(self, device: torch.device, shared: Functions) -> Mapping[str, Callable[..., Any] | None]:
        """Functions that replace or add to the shared ones, by op. None leaves an op to the next backend."""
        return {}

    def why_no_device(self) -> str | None:
        """Why torch finds no such chip and how to fix that, or None if it finds one."""
        module, name = self._torch_module(), f"torch.{self.device_type}"
        if module is None:
            return f"there is no {name}: install the chip's extension of torch, and import it"
        try:
            return None if module.is_available() else f"{name} finds no device"
        except Exception as error:
            return f"{name} is broken ({describe(error)}): check the chip's driver"

    def unavailable(self, device: torch.device) -> str | None:
        if device.type == "cpu" and self.evidence(device) != "device":
            return self._why_no_triton()
        if reason := self.why_no_device():
            return reason
        if device.type != self.device_type:
            return f"it needs a device of type {self.device_type}, not {device}"
        return self._why_no_triton()

    def evidence(self, device: torch.device) -> Evidence:
        return cpu_evidence(self.device_type) or "device"

    def implementations(self, device: torch.device) -> Functions:
        tuning = self._shared_tuning(device)
        return tuning.implementations(tuning.shape())

    def tuning(self, device: torch.device) -> Tuning | None:
        return self._shared_tuning(device)

    def _shared_tuning(self, device: torch.device) -> Tuning:
        runtime = self._untuned_runtime(device)

        def implementations(shape: Shape) -> Functions:
            shared = dataclasses.replace(runtime, **dict[str, Any](shape)).implementations()
            return self._overridden(device, shared)

        return Tuning(
            backend=self.name,
            architecture=runtime.architecture,
            defaults={name: getattr(runtime, name) for name in runtime.choices},
            choices=runtime.choices,
            implementations=implementations,
            table=None if self.launch_shapes is None else Path(self.launch_shapes),
        )

    def _overridden(self, device: torch.device, shared: Functions) -> Functions:
        own = self.overrides(device, dict(shared))
        if unknown := sorted(name for name, function in own.items() if function is None and name not in shared):
            raise ValueError(f"{type(self).__name__}.overrides() drops {unknown[0]!r}, which is not a shared op")
        if own.keys() & set(PARTS):  # The shared fused op would bypass the chip's own parts.
            own = {"sample_and_score": None, **own}
        return {name: function for name, function in {**shared, **own}.items() if function is not None}

    def _untuned_runtime(self, device: torch.device) -> "Runtime":
        """The runtime with the chip's default launch shape, before any tuned table changes it."""
        if not isinstance(chip := self.chip(device), Chip):
            raise TypeError(f"{type(self).__name__}.chip() must return a Chip, not {chip!r}")
        runtime = self._runtime_for_chip(chip, device)
        if interpreting():
            from .kernels.common.interpreter import interpreted

            return interpreted(runtime, self._interprets_device_shapes)
        if device.type == self.device_type and (module := self._torch_module()) and module.device_count() > 1:
            # Triton launches on the current device.
            return dataclasses.replace(runtime, guard=functools.partial(module.device, device.index))
        return runtime

    def _runtime_for_chip(self, chip: Chip, device: torch.device) -> "Runtime":
        from .kernels.common.launch import Runtime
        from .kernels.sample.draw import cut_and_draw
        from .kernels.sample.summary import summarize

        return Runtime(**traits_of(chip), device=device, summarize=summarize, cut_and_draw=cut_and_draw)

    def _torch_module(self) -> Any:
        return getattr(torch, self.device_type, None)

    def _why_no_triton(self) -> str | None:
        build = Build(self.triton_compiler, self.triton_package, self.oldest_triton, self._triton_with_torch)
        return InstallHint(problem) if (problem := build.problem()) else None
