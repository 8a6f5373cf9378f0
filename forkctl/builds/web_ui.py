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
from forkctl.host.confinement import Network
from forkctl.series.git import Git
from forkctl.series.source import SourceTree, materialize, read_file

LICENCES = "web-ui-packages.txt"

# The app's folder, and the folder that holds all its sources.
_LAYOUTS = {"ui/apps/chat": "ui", "tools/ui": "tools/ui"}
_CERTIFICATES = ("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE")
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
    """Builds it, or finds it built. Commits and forks with the same UI sources share the result.

    A ref may use what the fork built. What a ref built is for that tree alone, since any of its files can run.
    """
    app = locate(source)
    tree = Git(source.git_dir).text("rev-parse", f"{source.tree}:{_LAYOUTS[app]}")
    folder = storage.cache_dir() / "web-ui" / tree[:16]
    if foreign and not folder.exists():
        folder = folder.with_name(f"ref-{source.tree[:16]}")

    def fill(output: Path) -> None:
        resources.require_disk(folder, 2 * resources.GIB, "The web UI")
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            materialize(source, Path(scratch, "src"))
            strangers.drop_outward_links(Path(scratch, "src"))
            _build(Path(scratch), app, output, tree[:16], foreign and not strangers.trusted())

    return WebUi(app, storage.made_once(folder, "the web UI", fill))


def _build(scratch: Path, place: str, output: Path, version: str, confined: bool) -> None:
    tools, app = node.bin_dir(), scratch / "src" / place
    environment = strangers.environment(scratch) if confined else dict(os.environ)
    environment |= {
        "PATH": os.pathsep.join([str(tools), environment.get("PATH", os.defpath)]),
        "LLAMA_UI_OUT_DIR": str(scratch / "dist"),
        "LLAMA_BUILD_NUMBER": "0",
    }

    certificates = [Path(environment[name]) for name in _CERTIFICATES if name in environment]
    read = [tools, *strangers.installed_with(tools / "node"), *certificates]

    def npm(task: str, network: Network, *words: str) -> None:
        confine = strangers.rules(environment, read, [scratch], network).enforce if confined else None
        try:
            with progress.task(task):
                process.run([tools / "npm", *words], cwd=app, env=environment, before=confine)
        except CommandError as error:
            raise ForkctlError(
                f"The web UI did not build: {error}", f"npm must be able to reach its registry. {_WITHOUT}"
            ) from None

    # The UI's packages are all development dependencies, which NODE_ENV=production would leave out.
    # While it has the network, no code of the tree may run: no script, and no git that an .npmrc names.
    options = ["--include=dev", "--ignore-scripts", "--no-audit", *(["--git=false"] if confined else [])]
    npm("Installing the web UI's packages", "any", "ci", *options)
    _make_repeatable(app, version)
    npm("Building the web UI", "none", "run", "build")
    if not (scratch / "dist/index.html").is_file():
        raise ForkctlError("The web UI's build made no index.html.", _WITHOUT)
    if confined:
        strangers.rules({}, [], [output]).call(lambda: _collect(app, scratch / "dist", output))
    else:
        _collect(app, scratch / "dist", output)


def _collect(app: Path, dist: Path, output: Path) -> None:
    shutil.copytree(dist, output / "dist")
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
