"""From a MODEL on the command line to a file, and to what is known of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from forkctl.builds.lean.kernels import Kernels
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.models import hub, synth
from forkctl.models.facts import ModelFacts
from forkctl.models.header import Header, fingerprint, read_header, split_files
from forkctl.models.names import on_hub, parse
from forkctl.typed import resolve_path


class UnknownTypeError(InputError):
    """No lean build can be made for this model."""


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    header: Header | None
    """None until it has been fetched."""

    def facts(self) -> ModelFacts:
        header = self.header or read_header(self.path)
        return ModelFacts(
            path=str(self.path),
            fingerprint=fingerprint(self.path),
            synthetic=header.synthetic,
            size_bytes=sum(file.stat().st_size for file in split_files(self.path)),
            parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
            description=", ".join([header.architecture, *list(header.matrix_types)[:1]]),
        )


def locate(name: str, base: Path = Path()) -> Model:
    """Checks the name, and the file if there is one. Makes and downloads nothing."""
    scheme, _, rest = name.partition(":")
    if scheme == "synth":
        return Model(name, synth.path_of(rest), synth.header_of(rest))
    if on_hub(name, base):
        wanted = parse(name)
        found = hub.find(wanted)
        return Model(name, found or hub.expected_path(wanted), read_header(found) if found else None)
    # The file itself may be a link, as in Hugging Face's cache, and the parts are found by its name.
    path = split_files(resolve_path(str(Path(name).parent), base) / Path(name).name)[0]
    return Model(name, path, read_header(path))


def is_name(word: str, base: Path = Path()) -> bool:
    """Whether it names a model that forkctl makes or fetches, and not a file."""
    return word.startswith("synth:") or on_hub(word, base)


def obtain(name: str, fork: Fork | None, base: Path = Path()) -> Model:
    scheme, _, rest = name.partition(":")
    if scheme == "synth":
        synth.make(rest)
    elif on_hub(name, base):
        path = hub.obtain(parse(name), fork)
        return Model(name, path, read_header(path))
    return locate(name, base)


def kernels_for(
    names: Iterable[str], kv_types: Iterable[str], fork: Fork | None, base: Path = Path()
) -> Kernels:
    """What a lean build must keep for these models."""
    types: set[str] = set()
    head_sizes: set[int] = set()
    for name in names:
        header = locate(name, base).header or read_header(obtain(name, fork, base).path)
        if unknown := [kind for kind in header.matrix_types if kind.startswith("type ")]:
            raise UnknownTypeError(
                f"{name} has tensors of {unknown[0]}, which is newer than this forkctl or belongs to another fork.",
                "Build in full, without --for or `lean`.",
            )
        types |= header.matrix_types.keys()
        head_sizes |= header.head_sizes
    return Kernels.of(types, head_sizes, kv_types)
