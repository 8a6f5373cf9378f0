"""A run as a user asks for it: a matrix by its name, keys that replace its own, and where it goes."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from forkctl.builds import builder, profiles
from forkctl.builds.recipe import Overrides
from forkctl.declaration import UNDECLARED, DefaultMatrices
from forkctl.errors import InputError, suggest
from forkctl.fork import Fork
from forkctl.host import gpu
from forkctl.measure.execute import slurm
from forkctl.measure.plan import matrix, naming
from forkctl.measure.plan.axes import Axes
from forkctl.measure.plan.experiment import Experiment
from forkctl.measure.traffic.files import BUILT_IN

_LEFT_OUT = (
    "There is no NVIDIA GPU here, so this is matrices/{0.cpu}.yaml. Left out: the CUDA build and what is "
    "compared on it, which are in matrices/{0.gpu}.yaml."
)


@dataclass(frozen=True)
class Order:
    fork: Fork | None = None
    matrix: str | None = None
    """A file, or a name in matrices/. With no matrix and no axis among the keys, it is the fork's default."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Their paths are relative to the working directory."""
    overrides: Overrides = field(default_factory=Overrides)
    force: bool = False
    output: Path | None = None
    """The new run's folder. Default: a new one in results/."""
    command: Sequence[str] = ()
    """For the run's record."""
    run: Path | None = None
    """A run to go on with, in place of all of the above."""
    rounds: int | Literal["auto"] | None = None
    """A new total for the run that goes on."""
    gpus: Sequence[str] = ()
    cluster: slurm.Cluster | None = None
    finds_capacity: bool = False
    """Whether the study can take a load of `auto`."""

    @property
    def name(self) -> str:
        return self._file.stem if self._file else "run"

    def with_defaults(self, **keys: Any) -> "Order":
        return replace(self, keys={**keys, **self.keys})

    def experiment(self) -> Experiment:
        base = self._file.parent if self._file else Path.cwd()
        keys = self.keys if base == Path.cwd() else self._anchored_keys()
        loaded = matrix.load(self._file, keys, self._on_gpu, self.fork.variables if self.fork else UNDECLARED)
        if loaded.finds_capacity and (self.cluster or not self.finds_capacity):
            raise InputError(
                "Only `run` and `tune` search for a load, and not on Slurm.", "Give a number for `auto`."
            )
        notes = [_LEFT_OUT.format(self._defaults)] if self._default not in (None, self._defaults.gpu) else []
        if self.cluster:
            notes.append(slurm.NOTE)
        return Experiment(
            loaded, self.fork, base, self.overrides, self.force, bool(self.cluster), tuple(notes)
        )

    @property
    def _on_gpu(self) -> bool:
        return bool(gpu.devices() or (self.cluster and self.overrides.cuda_architectures))

    @property
    def _defaults(self) -> DefaultMatrices:
        return self.fork.default_matrices if self.fork else DefaultMatrices()

    @property
    def _default(self) -> str | None:
        if self.run or self.matrix is not None or self.keys.keys() & Axes.model_fields.keys():
            return None
        return self._defaults.gpu if self._on_gpu else self._defaults.cpu

    @functools.cached_property
    def _file(self) -> Path | None:
        name = self.matrix or self._default
        return _find(name, self.fork) if name else None

    def _anchored_keys(self) -> dict[str, Any]:
        keys = dict(self.keys)
        for key in keys.keys() & {"model", "build"}:
            keys[key] = [_anchored(typed, self.fork, key == "build") for typed in keys[key]]
        if "prompts" in keys:
            keys["prompts"] = [
                v if v in (None, *BUILT_IN) else str(Path(v).expanduser().absolute()) for v in keys["prompts"]
            ]
        return keys


def _find(name: str, fork: Fork | None) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if "/" in name and not name.startswith("matrices/"):
        raise InputError(f"There is no matrix at {path}.", "Check the path.")
    files = {file.stem: file for file in (fork or Fork.find(Path.cwd())).matrices_dir.glob("*.y*ml")}
    if path.stem not in files:
        hint = (
            suggest(path.stem, files) if files else "Write one, or give its keys as options, such as --model."
        )
        raise InputError(f"There is no matrix `{name}`, here or in matrices/.", hint)
    return files[path.stem]


def _anchored(typed: str, fork: Fork | None, is_build: bool) -> str:
    """With its path made absolute, or that of the repository in `PROFILE@PATH#REF`."""
    name, value = naming.split(typed, Path.cwd())
    if _is_path(value, fork):
        value = str(Path(value).absolute())
    if (
        fork
        and is_build
        and builder.is_profile(fork, value)
        and (build := profiles.parse_name(fork, value)).ref
    ):
        value = str(replace(build, ref=build.ref.anchored(Path.cwd())))
    return f"{name}={value}" if name else value


def _is_path(value: str, fork: Fork | None) -> bool:
    return os.access(value, os.F_OK) and not (fork and (fork.profiles_dir / f"{value}.yaml").exists())
