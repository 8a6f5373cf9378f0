"""Seeded random-weight models. They cost what real ones of their shape cost."""

from dataclasses import replace
from pathlib import Path

from forkctl import storage
from forkctl.errors import InputError, suggest
from forkctl.host import resources
from forkctl.models.header import Header
from forkctl.models.synth.architectures import NAME_PREFIX, describe
from forkctl.models.synth.shapes import SHAPES, Shape
from forkctl.models.synth.weights import VERSION
from forkctl.models.synth.writer import write

__all__ = ["NAME_PREFIX", "SHAPES", "Shape", "describe", "header_of", "make", "path_of", "write"]


def path_of(name: str) -> Path:
    label, shape = _parse(name)
    version = 1 if shape.plain else VERSION
    return storage.cache_dir() / "models" / f"synth-{label.replace(':', '-')}-v{version}.gguf"


def header_of(name: str) -> Header:
    """What the file of `SHAPE` or `SHAPE:LAYERS` holds, without making it."""
    return describe(*_parse(name))


def make(name: str) -> Path:
    header, path = header_of(name), path_of(name)
    with storage.locked(path, f"synth:{name}"):
        if not path.exists():
            partial = path.with_name(f".{path.name}.partial")
            partial.unlink(missing_ok=True)  # what a killed process left would count against the free space
            resources.require_disk(path, sum(tensor.size for tensor in header.tensors), f"synth:{name}")
            try:
                write(partial, header)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def _parse(name: str) -> tuple[str, Shape]:
    """The name in its one spelling, and the shape."""
    base, colon, layers = name.partition(":")
    if base not in SHAPES:
        raise InputError(f"There is no synthetic model `{base}`.", suggest(base, SHAPES))
    shape = SHAPES[base]
    if not colon or layers == str(shape.layers):
        return base, shape
    fewest = 2 if shape.period > 1 else 1
    if layers not in map(str, range(fewest, shape.layers)):
        raise InputError(
            f"synth:{base} cannot have `{layers}` layers.",
            f"Write synth:{base}:N, with N from {fewest} to {shape.layers}.",
        )
    return name, replace(shape, layers=int(layers))
