"""Prints pip constraints that hold every dependency in pyproject.toml to the least version that it allows."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [
    *project["dependencies"],
    *(item for name in extras.keys() - {"dev"} for item in extras[name]),
]:
    if not (least := re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)[^;]*(;.*)?", requirement)):
        sys.exit(f"`{requirement}` in pyproject.toml has no least version. Write it as NAME>=VERSION.")
    print(f"{least[1]}=={least[2]}{least[3] or ''}")
