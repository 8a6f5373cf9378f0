"""Gives llama.cpp/ a compile_commands.json, so that an editor knows each file as the last build compiled it."""

import contextlib
import json
import re
import shlex
from pathlib import Path

from forkctl import storage
from forkctl.builds.workspace import Workspace
from forkctl.series.checkout.repository import Checkout

_NAME = "compile_commands.json"


def write_commands(workspace: Workspace, checkout: Checkout) -> None:
    """The build compiles a copy of the checkout, and some of its files in batches that only include them."""
    source, target = workspace.build / _NAME, checkout.root / _NAME
    if not source.exists() or target.is_symlink() or not checkout.ignore(_NAME):
        return
    entries = {}  # a build for the CPU keeps what an earlier one said of the kernels
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        entries = {entry["file"]: entry for entry in json.loads(target.read_bytes())}
    for entry in json.loads(source.read_bytes()):
        file, command = Path(entry["file"]), shlex.split(entry["command"])
        batch = re.findall(r'(?m)^#include "(.*)"', file.read_text()) if file.parent.name == "Unity" else []
        for path in [workspace.source / name for name in batch] or [file]:
            words = [str(path) if word == str(file) else word for word in command]
            *arguments, name = (
                word.replace(str(workspace.source), str(checkout.root)) for word in (*words, str(path))
            )
            entries[name] = {"directory": entry["directory"], "arguments": arguments, "file": name}
    storage.write_atomically(target, json.dumps([*entries.values()], indent=1))
