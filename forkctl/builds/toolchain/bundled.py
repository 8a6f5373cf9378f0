"""The toolkits that forkctl can fetch, with what is known of each before it is downloaded."""

import re
from dataclasses import dataclass
from pathlib import Path

from forkctl import progress, storage
from forkctl.builds.toolchain import conda, wheels
from forkctl.host import resources


@dataclass(frozen=True)
class Bundle:
    version: str
    architectures: tuple[int, ...]
    newest_gcc: int
    newest_glibc: tuple[int, int] | None = None

    @property
    def from_wheels(self) -> bool:
        return not self.version.startswith("12.")

    @property
    def origin(self) -> str:
        return "NVIDIA's wheels" if self.from_wheels else "conda-forge"

    @property
    def folder(self) -> Path:
        return storage.cache_dir() / "toolkits" / f"cuda-{self.version}"

    def takes_glibc(self, version: str) -> bool:
        return not self.newest_glibc or tuple(map(int, re.findall(r"\d+", version)[:2])) <= self.newest_glibc

    def require_room(self) -> None:
        resources.require_disk(self.folder, 3 * resources.GIB, "The CUDA toolkit")

    def assemble(self, cc: Path) -> Path:
        def fill(root: Path) -> None:
            self.require_room()
            with progress.task(f"Assembling CUDA {self.version} from {self.origin}"):
                if self.from_wheels:
                    wheels.fill(root, self.version, cc)
                else:
                    conda.fill(root, self.version)

        return storage.made_once(self.folder, "the CUDA toolkit", fill)


_TURING_ON = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
_MAXWELL_ON = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121)

BUNDLES = (
    Bundle("13.0.2", _TURING_ON, newest_gcc=15, newest_glibc=(2, 41)),  # 2.42 declares rsqrt in another way
    Bundle("13.2.2", _TURING_ON, newest_gcc=15),
    Bundle("12.9", _MAXWELL_ON, newest_gcc=14),
)
"""In the order of preference."""
