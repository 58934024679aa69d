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
_MOST_SPARE, _MOST_SLOTS = 4096, 2**20
# What zipfile, NumPy, json and torch raise for a damaged file.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, MemoryError),
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
)


@dataclass(frozen=True)
class Call:
    op: str
    arguments: Arguments
    placement: Placement | Copies


def write_call(path: PathLike, call: Call) -> None:
    tensors = tensors_by_path(call.arguments)
    if sum(tensor.numel() * _stored_as(tensor.dtype).itemsize for tensor in tensors.values()) > MAX_BYTES:
        raise FileError(path, f"would hold more than the limit of {MAX_BYTES // 2**30} GiB")
    opened = {name: vars(value) if isinstance(value, SlotState) else value for name, value in call.arguments.items()}
    plain = map_named(opened, lambda _, tensor: {"tensor": str(tensor.dtype).removeprefix("torch.")})
    kind = "copies" if isinstance(call.placement, Copies) else "placement"
    header = {"format": FORMAT, "version": VERSION, "op": call.op, "arguments": plain}
    header[kind] = dataclasses.asdict(call.placement)
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
    for name, tensor in tensors.items():
        arrays[name] = tensor.to(_stored_as(tensor.dtype)).contiguous().numpy()
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    write_bytes(path, packed.getvalue())


def _stored_as(dtype: torch.dtype) -> torch.dtype:
    """NumPy has no bfloat16, and float32 holds every one."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def read_call(path: PathLike) -> Call:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise FileError(path, f"holds more than the limit of {MAX_BYTES // 2**30} GiB")
        with np.load(path) as arrays:
            return _call(path, json.loads(arrays["header"].item()), arrays)
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror or error}") from None
    except _DAMAGE as error:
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
            return _tensor(name, arrays[name], value["tensor"])
        items = {key: value_of(f"{name}.{key}", item) for key, item in value.items()}
        return SlotState(**items) if name == "state" else items

    op = OPS[header["op"]]
    arguments = op.bind((), {name: value_of(name, value) for name, value in header["arguments"].items()})
    op.check(arguments, torch.device("cpu"))
    if "copies" in header:
        return Call(op.name, arguments, _copies(header["copies"], op.name, arguments))
    return Call(op.name, arguments, _placement(header["placement"], arguments))


def _tensor(name: str, array: Any, dtype_name: str) -> torch.Tensor:
    """An edited array may have another type: floats are rounded, but integers must keep their values."""
    if not isinstance(dtype := vars(torch).get(dtype_name), torch.dtype):
        raise ValueError(f"{name} has the unknown type {dtype_name!r}")
    stored = torch.from_numpy(array).contiguous()
    tensor = stored.to(dtype)
    if not dtype.is_floating_point and not torch.equal(tensor.to(stored.dtype), stored):
        raise ValueError(f"{name} has values that {dtype_name} cannot hold")
    return tensor


# A layout that the harness cannot make would be reported as the backend's fault.


def _placement(fields: Any, arguments: Arguments) -> Placement:
    placement = decode(Placement, fields)
    if not (0 <= placement.padding <= _MOST_SPARE and 0 <= placement.offset <= _MOST_SPARE):
        raise ValueError(f"its padding and offset must be 0 to {_MOST_SPARE}")
    if placement.far is not None and len(tensors_by_path(arguments).get(placement.far, ())) < 2:
        raise ValueError(f"far must name a tensor of two rows or more, not {placement.far!r}")
    return placement


def _copies(fields: Any, op: str, arguments: Arguments) -> Copies:
    copies = decode(Copies, fields)
    if not 1 <= copies.count * max(size_of(op, arguments, axis) for axis in "NB") <= MAX_ROWS:
        raise ValueError(f"its {copies.count} copies do not make 1 to {MAX_ROWS} rows")
    own = size_of(op, arguments, "R")
    if copies.num_slots < 0 or max(copies.num_slots, copies.count * own) > _MOST_SLOTS:
        raise ValueError(f"its copies must have 0 to {_MOST_SLOTS} slots")
    if "slots" in arguments and (not own or ((arguments["slots"] < -1) | (arguments["slots"] >= own)).any()):
        raise ValueError("a call with copies needs slot tables, and each slot must be in them or be -1")
    return copies
