"""The builds that wheels from `forkctl package --wheel` have put in this Python's environment."""

import importlib.util
from pathlib import Path

from forkctl.builds.binaries import RECORD, Build

PACKAGE = "forkctl_programs"
"""A namespace package, with a folder for each kind of build."""


def builds() -> list[Build]:
    spec = importlib.util.find_spec(PACKAGE)
    places = (spec and spec.submodule_search_locations) or ()
    folders = [record.parent for place in places for record in sorted(Path(place).glob(f"*/{RECORD}"))]
    return [Build.open(folder, str(folder / "bin")) for folder in folders]
