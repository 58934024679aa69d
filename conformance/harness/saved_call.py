"""The inputs of one call as a file: NumPy's .npz, with an array for each tensor and a JSON header."""

import dataclasses
import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from portable_sampling import SlotState
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.tensors import MAX_ROWS

from ..reports.files import FileError, PathLike, write_bytes
from ..reports.records import decode
from .axes import size_of, tensors_by_path
from .copies import Copies
from .placement import Placement, map_named

FORMAT = "portable-sampling call"
VERSION = 1
#: Of the tensors, once they are unpacked.
MAX_BYTES = 2**30


@dataclass(frozen=True)
class Call:
    op: str
    arguments: Arguments
    placement: Placement | Copies


def write_call(path: PathLike, call: Call) -> None:
    tensors = tensors_by_path(call.arguments)
    opened = {name: vars(value) if isinstance(value, SlotState) else value for name, value in call.arguments.items()}
    plain = map_named(opened, lambda _, tensor: {"tensor": str(tensor.dtype).removeprefix("torch.")})
    kind = "copies" if isinstance(call.placement, Copies) else "placement"
    header = {"format": FORMAT, "version": VERSION, "op": call.op, "arguments": plain}
    header[kind] = dataclasses.asdict(call.placement)
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
    for name, tensor in tensors.items():  # NumPy has no bfloat16, and float32 holds every one.
        arrays[name] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    write_bytes(path, packed.getvalue())


def read_call(path: PathLike) -> Call:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise FileError(path, f"holds more than the limit of {MAX_BYTES // 2**30} GiB")
        with np.load(path) as arrays:
            return _call(path, json.loads(arrays["header"].item()), arrays)
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError, AttributeError, MemoryError) as error:
        raise FileError(path, f"is not a whole file from `check --save`: {str(error)[:300]}") from None


def _call(path: PathLike, header: dict[str, Any], arrays: Any) -> Call:
    if header["format"] != FORMAT:
        raise ValueError(f"it is a {header['format']!r}")
    if header["version"] > VERSION:
        raise FileError(path, f"has version {header['version']}, but this release reads up to {VERSION}: upgrade it")

    def value_of(name: str, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return torch.from_numpy(arrays[name]).to(getattr(torch, value["tensor"]))
        items = {key: value_of(f"{name}.{key}", item) for key, item in value.items()}
        return SlotState(**items) if name == "state" else items

    op = OPS[header["op"]]
    arguments = op.bind((), {name: value_of(name, value) for name, value in header["arguments"].items()})
    op.check(arguments, torch.device("cpu"))
    if "copies" not in header:
        return Call(op.name, arguments, decode(Placement, header["placement"]))
    copies = decode(Copies, header["copies"])
    if not 1 <= copies.count * max(size_of(op.name, arguments, axis) for axis in "NB") <= MAX_ROWS:
        raise ValueError(f"its {copies.count} copies do not make 1 to {MAX_ROWS} rows")
    return Call(op.name, arguments, copies)
