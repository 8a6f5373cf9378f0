"""Seeded random-weight models. They cost what real ones of their shape cost."""

import re
from dataclasses import replace
from pathlib import Path

from forkctl import storage
from forkctl.errors import InputError, suggest
from forkctl.host import resources
from forkctl.models.header import Header
from forkctl.models.synth.layout import describe
from forkctl.models.synth.mixes import MIXES
from forkctl.models.synth.shapes import SHAPES, Shape
from forkctl.models.synth.weights import VERSION
from forkctl.models.synth.writer import write


def path_of(name: str) -> Path:
    label, shape = _parse(name)
    version = 1 if shape.plain else VERSION
    stem = re.sub("[@:]", "-", label) + ("-mtp" if shape.mtp else "")  # a cache may hold one without MTP
    return storage.cache_dir() / "models" / f"synth-{stem}-v{version}.gguf"


def header_of(name: str) -> Header:
    """What the file of `SHAPE[@TYPES][:LAYERS]` holds, without making it."""
    return describe(*_parse(name))


def make(name: str) -> Path:
    header, path = header_of(name), path_of(name)
    with storage.locked(path, f"synth:{name}"):
        if not path.exists():
            partial = path.with_name(f".{path.name}.partial")
            partial.unlink(missing_ok=True)  # what a killed process left would count against the free space
            resources.require_disk(path, header.weights, f"synth:{name}")
            try:
                write(partial, header)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def _parse(name: str) -> tuple[str, Shape]:
    """The name in its one spelling, and the shape."""
    label, colon, layers = name.partition(":")
    base, at, types = label.partition("@")
    if base not in SHAPES:
        raise InputError(f"There is no synthetic model `{base}`.", suggest(base, SHAPES))
    label, shape = base, SHAPES[base]
    if at and types.upper() != shape.type:
        if types.upper() not in MIXES:
            raise InputError(
                f"synth:{base} cannot have the types `{types}`.", f"Choose from {', '.join(MIXES)}."
            )
        label, shape = f"{base}@{types.upper()}", replace(shape, type=types.upper(), plain=False)
    if not colon or layers == str(shape.layers):
        return label, shape
    fewest = max(shape.fewest_layers, 2 if shape.period > 1 else 1)
    if layers not in map(str, range(fewest, shape.layers)):
        raise InputError(
            f"synth:{base} cannot have `{layers}` layers.",
            f"Write synth:{base}:N or synth:{base}@TYPES:N, with N from {fewest} to {shape.layers}.",
        )
    return f"{label}:{layers}", replace(shape, layers=int(layers))
