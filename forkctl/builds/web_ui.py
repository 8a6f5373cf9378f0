"""Builds llama-server's web UI from its lock file, before anything compiles.

Upstream's CMake can run npm too, but when that fails it only warns and leaves the UI out. It also embeds a dist/
folder that it finds beside the UI's sources, so that is where the result goes.
"""

import json
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.builds import components, strangers
from forkctl.builds.toolchain import node
from forkctl.errors import CommandError, ForkctlError, InputError
from forkctl.host import resources
from forkctl.series.git import Git
from forkctl.series.source import SourceTree, materialize, read_file

LICENCES = "web-ui-packages.txt"

# The app's folder, and the folder that holds all its sources.
_LAYOUTS = {"ui/apps/chat": "ui", "tools/ui": "tools/ui"}
_WITHOUT = "To build without it, set `web_ui: no` in the profile."


@dataclass(frozen=True)
class WebUi:
    app: str
    """Its folder in the source tree."""
    folder: Path
    """In the cache, with dist/, the list of packages and their licences."""

    def place_in(self, source: Path) -> None:
        shutil.copytree(self.folder / "dist", source / self.app / "dist", dirs_exist_ok=True)


def locate(source: SourceTree) -> str:
    for app in _LAYOUTS:
        if read_file(source, f"{app}/package-lock.json") is not None:
            return app
    raise InputError(
        f"This commit has no web UI with a package-lock.json in {' or '.join(_LAYOUTS)}.", _WITHOUT
    )


def obtain(source: SourceTree, foreign: bool) -> WebUi:
    """Builds it, or finds it built. Commits and forks with the same UI sources share the result."""
    app = locate(source)
    tree = Git(source.git_dir).text("rev-parse", f"{source.tree}:{_LAYOUTS[app]}")
    folder = storage.cache_dir() / "web-ui" / tree[:16]
    with storage.locked(folder, "the web UI"):
        if not folder.exists():
            resources.require_disk(folder, 2 * resources.GIB, "The web UI")
            with (
                storage.staged(folder) as staging,
                tempfile.TemporaryDirectory(dir=staging) as scratch,
            ):
                materialize(source, Path(scratch, "src"))
                environment = strangers.environment(scratch) if foreign else dict(os.environ)
                _build(Path(scratch, "src", app), staging, environment, tree[:16])
    return WebUi(app, folder)


def _build(app: Path, output: Path, environment: dict[str, str], version: str) -> None:
    tools = node.bin_dir()
    environment |= {
        "PATH": os.pathsep.join([str(tools), environment.get("PATH", os.defpath)]),
        "LLAMA_UI_OUT_DIR": str(output / "dist"),
        "LLAMA_BUILD_NUMBER": "0",
    }

    def npm(task: str, *words: str) -> None:
        try:
            with progress.task(task):
                process.run([tools / "npm", *words], cwd=app, env=environment)
        except CommandError as error:
            raise ForkctlError(
                f"The web UI did not build: {error}", f"npm must be able to reach its registry. {_WITHOUT}"
            ) from None

    # The UI's packages are all development dependencies, which NODE_ENV=production would leave out.
    npm("Installing the web UI's packages", "ci", "--include=dev", "--ignore-scripts", "--no-audit")
    _make_repeatable(app, version)
    npm("Building the web UI", "run", "build")
    if not (output / "dist/index.html").is_file():
        raise ForkctlError("The web UI's build made no index.html.", _WITHOUT)
    packages = components.installed(app)
    components.write(output, packages.values())
    (output / LICENCES).write_bytes(
        b"".join(
            f"\n===== {package.name} {package.version}: {file.name}\n\n".encode() + file.read_bytes()
            for folder, package in packages.items()
            for file in sorted(folder.iterdir())
            if file.is_file() and re.match(r"(?i)licen[sc]e|copying|notice", file.name)
        )
    )


def _make_repeatable(app: Path, version: str) -> None:
    """By default SvelteKit stamps the app with the time, and Svelte names the CSS classes of a component outside
    the app's folder by its absolute path. Upstream's configuration has no way to be told either."""
    stamp = f"version: {{ name: '{version}' }},"
    root = f"compilerOptions: {{ rootDir: {json.dumps(str(app.parents[2]))} }},"
    for name, opening, settings in [
        ("vite.config.ts", "sveltekit({", stamp + root),
        ("svelte.config.js", "kit: {", stamp),
    ]:
        if (file := app / name).is_file():
            file.write_bytes(file.read_bytes().replace(opening.encode(), (opening + settings).encode(), 1))
