"""Rules of the code that no import shows."""

import ast
import re
from pathlib import Path

import forkctl
from forkctl.fork import Fork

ROOT = Path(forkctl.__file__).parent


def imports():
    for file in ROOT.rglob("*.py"):
        module = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{name.name}") for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, name.name) for name in node.names)


def test_the_analysis_starts_no_process():
    starters = ("subprocess", "forkctl.process", "forkctl.measure.execute", "forkctl.measure.child")
    assert [
        pair
        for pair in imports()
        if pair[0].startswith(("forkctl.stats", "forkctl.report")) and pair[1].startswith(starters)
    ] == []


def test_only_the_compatibility_table_names_a_variable_of_the_fork():
    names = Fork.load(ROOT.parent).variables
    naming = {file.name for file in ROOT.rglob("*.py") if any(name in file.read_text() for name in names)}
    assert {name for name in naming if not (ROOT / "cli/commands" / name).exists()} == {"declaration.py"}


def test_nothing_branches_on_the_name_of_a_driver():
    test = re.compile(r"""driver (==|!=|(not )?in) \(?["']|["'] (not )?in \S*\.driver\b""")
    assert [file.name for file in ROOT.rglob("*.py") if test.search(file.read_text())] == []
