"""Other people's code in a build. The list lies in the build's folder, for its SBOM."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import pydantic

FILE = "components.json"

_DOWNLOAD = re.compile(
    r'^\s*f?"https://(?:github\.com|raw\.githubusercontent\.com)/([\w.-]+/[\w.-]+)/([^"]+)"', re.MULTILINE
)
_FIXED_REF = re.compile(r"(?:^|/)(v?\d+(?:\.\d+)+|[0-9a-f]{40})/")
_LICENCES = {
    "nlohmann/json": "MIT",
    "nothings/stb": "MIT OR Unlicense",
    "mackron/miniaudio": "Unlicense OR MIT-0",
    "yhirose/cpp-httplib": "MIT",
    "sheredom/subprocess.h": "Unlicense",
    "Cyan4973/xxHash": "BSD-2-Clause",
    "clibs/sha1": "Public domain",
    "jb55/sha256.c": "Public domain",
    "jb55/rotate-bits.h": "MIT",
}


class Component(pydantic.BaseModel, frozen=True):
    source: Literal["github", "npm"]
    name: str
    version: str | None
    licence: str | None
    integrity: str | None = None
    """npm's hash of the package."""


_LIST = pydantic.TypeAdapter(list[Component])


def vendored(source: Path) -> list[Component]:
    """The libraries in vendor/, from the script with which upstream downloads them."""
    script = source / "scripts/sync_vendor.py"
    text = script.read_text(errors="replace") if script.is_file() else ""
    for name, value in re.findall(r'^(\w+) *= *"(.*)"$', text, re.MULTILINE):
        text = text.replace(f"{{{name}}}", value)
    refs = {name: _FIXED_REF.search(path) for name, path in _DOWNLOAD.findall(text)}
    return [
        Component(source="github", name=name, version=ref[1] if ref else None, licence=_LICENCES.get(name))
        for name, ref in refs.items()
    ]


def installed(app: Path) -> dict[Path, Component]:
    """The packages of a lock file that npm installed, by their folders. It skips those for other systems."""
    locked = json.loads((app / "package-lock.json").read_bytes()).get("packages", {})
    return {
        app / path: Component(
            source="npm",
            name=entry.get("name") or path.rpartition("node_modules/")[2],
            version=entry.get("version"),
            licence=entry["license"] if isinstance(entry.get("license"), str) else None,
            integrity=entry.get("integrity"),
        )
        for path, entry in locked.items()
        if "node_modules/" in path and (app / path).is_dir()
    }


def write(folder: Path, components: Iterable[Component]) -> None:
    (folder / FILE).write_bytes(_LIST.dump_json(list(dict.fromkeys(components)), indent=1))


def read(folder: Path) -> list[Component]:
    return _LIST.validate_json((folder / FILE).read_bytes())
