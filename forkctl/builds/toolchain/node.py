"""Finds or fetches the Node.js that builds the web UI."""

import re
import shutil
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.builds.toolchain import conda

MAJOR = 24
"""The UI's packages refuse Node.js 20, which Debian and Ubuntu still have, and some refuse every odd release."""


def bin_dir() -> Path:
    """A folder with `node` and `npm`."""
    node = shutil.which("node")
    if node and Path(node).with_name("npm").exists():
        major = re.match(r"v(\d+)", process.run([node, "--version"], check=False).text)
        if major and int(major[1]) >= MAJOR and int(major[1]) % 2 == 0:
            return Path(node).parent
    return storage.made_once(storage.cache_dir() / "toolkits" / f"node-{MAJOR}", "Node.js", _fetch) / "bin"


def _fetch(folder: Path) -> None:
    fix = f"Check the network, or put Node.js {MAJOR} and its npm on the PATH."
    with progress.task(f"Fetching Node.js {MAJOR} from conda-forge"):
        shutil.rmtree(conda.install(folder, [f"nodejs={MAJOR}"], f"Node.js {MAJOR}", fix))
