"""Finds the fields of an engine's request schema that `SamplingParams.from_openai` would ignore."""

import ast
import dataclasses
import re
from pathlib import Path

import portable_sampling as ps
from portable_sampling.decode.formats.request_keys import KEYS


def unknown_among(names):
    known = {*KEYS, *(field.name for field in dataclasses.fields(ps.SamplingParams))}
    return sorted(name for name in names if name not in known and not name.startswith("_"))


def sampling_fields(schema, file, builder):
    """The fields of a pydantic request that the file's functions called `builder` read to make sampling params."""
    nodes = ast.walk(ast.parse(Path(file).read_text()))
    source = "\n".join(ast.unparse(node) for node in nodes if getattr(node, "name", None) == builder)
    names = set(re.findall(r"\b(?:self|request)\.(\w+)", source)) & set(schema.model_fields)
    assert "stop" in names
    return names
