"""Pretend machines for the vendor backends: installed packages, `torch.npu`, `torch.xpu` and a build of Triton."""

import importlib.metadata
import sys
import types

import torch


class Device:
    """All that a backend asks of a device that this torch cannot name."""

    def __init__(self, kind, index=0):
        self.type, self.index = kind, index

    def __str__(self):
        return f"{self.type}:{self.index}"


class Machine:
    def __init__(self, monkeypatch, folder):
        self._patch, self._folder = monkeypatch, folder
        for name in ("TRITON_INTERPRET", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH"):
            monkeypatch.delenv(name, raising=False)
        versions, real = {}, importlib.metadata.version

        def version(name):
            if name in versions:
                return versions[name]
            if name in ("torch_npu", "intel_extension_for_pytorch"):
                raise importlib.metadata.PackageNotFoundError(name)
            return real(name)

        self.versions = versions
        monkeypatch.setattr(importlib.metadata, "version", version)
        monkeypatch.setattr(torch, "npu", None, raising=False)
        monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "xpu", None, raising=False)
        monkeypatch.syspath_prepend(folder)

    def torch_version(self, version):
        self._patch.setattr(torch, "__version__", version)

    def package(self, name, version, source=""):
        """Returns a file that exists once the package has been imported."""
        self.versions[name], mark = version, self._folder / f"{name}.imported"
        (self._folder / f"{name}.py").write_text(f"open({str(mark)!r}, 'w').close()\n{source}")
        importlib.invalidate_caches()
        self._patch.setitem(sys.modules, name, None)  # So that it is forgotten afterwards.
        del sys.modules[name]
        return mark

    def npu(self, chip="Ascend910B4", is_available=lambda: True):
        module = types.SimpleNamespace(
            is_available=is_available, get_device_name=lambda _: chip, device_count=lambda: 1
        )
        self._patch.setattr(torch, "npu", module)

    def xpu(self, is_available=lambda: True, **limits):
        limits = {"sub_group_sizes": [16, 32], "max_work_group_size": 1024, "max_num_sub_groups": 64} | limits
        self._patch.setattr(torch.version, "xpu", "20250101")
        self._patch.setattr(torch.xpu, "is_available", is_available)
        self._patch.setattr(torch.xpu, "get_device_name", lambda _: "Intel(R) Arc(TM) A770 Graphics")
        self._patch.setattr(torch.xpu, "get_device_properties", lambda _: types.SimpleNamespace(**limits))

    def triton(self, *compilers, version="3.3.0"):
        """The installed Triton, posing as another build."""
        import triton

        self._patch.setattr(triton.backends, "backends", dict.fromkeys(compilers))
        self._patch.setattr(triton, "__version__", version)

    def no_triton(self):
        self._patch.setitem(sys.modules, "triton", None)

    def broken_triton(self):
        (self._folder / "triton.py").write_text("raise OSError('libtriton.so: undefined symbol')")
        importlib.invalidate_caches()
        self._patch.delitem(sys.modules, "triton", raising=False)
