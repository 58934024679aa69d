"""A driver whose launches go through Triton's real C launcher, into a libcuda that does nothing."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from ..tools import native
from .toolchain import Toolchain


class StubDriver(Toolchain):
    """A launch costs the host what it would beside an sm_90 GPU, less the time inside NVIDIA's driver."""

    #: As a real driver does, it takes a pointer as a number too.
    takes_addresses = True

    def __init__(self) -> None:
        super().__init__("sm_90")
        source = Path(__file__).with_name("libcuda_stub.c")
        self._path = native(source, "libcuda.so.1", "-shared", "-Wl,-soname,libcuda.so.1")
        self._stub = ctypes.CDLL(str(self._path))  # Once it is loaded, its name means this copy to the whole process.

    @property
    def launches(self) -> int:
        """How many have reached the stub."""
        return ctypes.c_long.in_dll(self._stub, "launches").value

    def install(self) -> None:
        super().install()
        folder = self._path.with_suffix(".d")  # Triton links against the library by its own name.
        folder.mkdir(exist_ok=True)
        if not (link := folder / "libcuda.so.1").exists():
            link.symlink_to(Path("..", self._path.name))
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        flags = sys.getdlopenflags()
        sys.setdlopenflags(os.RTLD_LAZY)  # Triton's C module also names functions of libcuda that no launch calls.
        try:
            utils = CudaUtils()
        finally:
            sys.setdlopenflags(flags)
        if hasattr(utils, "launch"):  # Triton 3.9 has one launcher for all kernels, where 3.6 builds one for each.
            self.launch, self.build_signature_metadata = utils.launch, utils.build_signature_metadata

    def load_binary(self, name: str, binary: bytes, *unused: object) -> tuple[object, ...]:
        return 1, 1, *super().load_binary(name, binary)[2:]  # The launcher wants numbers for a module and a function.

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return CudaLauncher(source, metadata)
