"""Build profiles: one YAML file each in the fork's builds/ folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import pydantic

from forkctl import userfile
from forkctl.builds.names import BuildName
from forkctl.errors import InputError, suggest
from forkctl.fork import Fork
from forkctl.typed import Switch, as_list

Names = Annotated[list[str], pydantic.BeforeValidator(as_list)]

DEFAULT_TARGETS = ("llama-server", "llama-bench", "llama-quantize", "llama-perplexity")


class _ProfileFile(userfile.Section):
    description: str | None = None
    extends: str | None = None
    patches: Names | None = None
    targets: Names | None = None
    cuda_architectures: Names | None = None
    cmake: dict[str, str | None] | None = None
    web_ui: Switch | None = None

    @pydantic.field_validator("cmake", mode="before")
    @classmethod
    def _join_lists(cls, options: object) -> object:
        if not isinstance(options, dict):
            return options
        return {
            option_name(name): ";".join(map(str, value)) if isinstance(value, list) else value
            for name, value in options.items()
        }

    @pydantic.field_validator("targets")
    @classmethod
    def _targets(cls, targets: list[str] | None) -> list[str] | None:
        if targets is not None and not (targets and all(re.fullmatch(r"\w[\w.+-]*", t) for t in targets)):
            raise ValueError("list CMake targets, such as [llama-server, llama-bench]")
        return targets


@dataclass(frozen=True)
class Profile:
    name: str
    patches: tuple[str, ...] | None = None
    """None: the whole fork, as it stands in the checkout."""
    targets: tuple[str, ...] = DEFAULT_TARGETS
    cuda_architectures: tuple[str, ...] = ()
    cmake: dict[str, str] = field(default_factory=dict)
    web_ui: bool = False


def option_name(text: str) -> str:
    name = text.strip().removeprefix("-D")
    if not re.fullmatch(r"[A-Za-z_][\w.+-]*", name):
        raise ValueError(f"`{text}` is not the name of a CMake option, such as GGML_CUDA")
    return name


def is_on(value: str | None) -> bool:
    """Whether CMake takes this for true."""
    return value is not None and value.upper() in ("1", "ON", "YES", "TRUE", "Y")


def profile_files(fork: Fork) -> dict[str, Path]:
    files = sorted(fork.profiles_dir.glob("*.y*ml"))
    return {file.stem: file for file in files if file.suffix in (".yaml", ".yml")}


def load_profile(fork: Fork, name: str) -> Profile:
    """`name` is a profile, or a BUILD that starts with one. With `:stock` it has no patches."""
    parsed = parse_name(fork, name)
    profile = replace(_load(profile_files(fork), parsed.profile, "", ()), name=name)
    return replace(profile, patches=()) if parsed.variant == "stock" else profile


def parse_name(fork: Fork, name: str) -> BuildName:
    """A profile's own name may hold an `@`."""
    profile = name.removesuffix(":stock")
    if profile in profile_files(fork):
        return BuildName(profile, "" if profile == name else "stock")
    return BuildName.parse(name)


def _load(files: dict[str, Path], name: str, where: str, extended_by: tuple[str, ...]) -> Profile:
    if name in extended_by:
        cycle = " -> ".join((*extended_by, name))
        raise InputError(
            f"{where}the profiles extend one another in a circle: {cycle}.", "Remove one `extends`."
        )
    if name not in files:
        raise InputError(f"{where}There is no build profile `{name}` in builds/.", suggest(name, files))
    document = userfile.read(files[name])
    own = document.validate(_ProfileFile)
    parent = Profile(name)
    if own.extends:
        parent = _load(files, own.extends, f"{document.where(('extends',))}: ", (*extended_by, name))
    patches = parent.patches if own.patches is None else tuple(own.patches)
    options = {**parent.cmake, **(own.cmake or {})}
    return Profile(
        name,
        None if patches == ("all",) else patches,
        tuple(own.targets or parent.targets),
        tuple(own.cuda_architectures or parent.cuda_architectures),
        {key: value for key, value in options.items() if value is not None},
        parent.web_ui if own.web_ui is None else own.web_ui,
    )


def architectures(options: Mapping[str, str]) -> list[str]:
    """From a build's CMake options. Empty for one that was made elsewhere, or has no CUDA."""
    return [name for name in options.get("CMAKE_CUDA_ARCHITECTURES", "").split(";") if name]
