"""Imports point one way, as docs/architecture.md says."""

import ast
import re
from pathlib import Path

import forkctl
from forkctl.fork import Fork

ROOT = Path(forkctl.__file__).parent
LAYERS = [
    *("cli", "tune", "analysis", "bench.profiling", "bench.plan", "bench.execute", "bench.drivers", "bench"),
    *("runs", "models", "build", "series", "host"),
]


def depth(path):
    """The modules beside the packages, such as errors.py, are below them all."""
    return next(
        (i for i, layer in enumerate(LAYERS) if f"{path}.".startswith(f"forkctl.{layer}.")), len(LAYERS)
    )


def imports():
    for file in ROOT.rglob("*.py"):
        module = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{name.name}") for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, name.name) for name in node.names)


def test_no_module_imports_from_a_layer_above_it():
    upward = [(m, used) for m, used in imports() if depth(used) < depth(m) and ".__" not in m[:10]]
    assert upward == []


def test_the_analysis_starts_no_process():
    starters = ("subprocess", "forkctl.process", "forkctl.bench.execute", "forkctl.bench.child")
    assert [
        pair for pair in imports() if pair[0].startswith("forkctl.analysis") and pair[1].startswith(starters)
    ] == []


def test_only_the_compatibility_table_names_a_variable_of_the_fork():
    names = Fork.load(ROOT.parent).variables
    naming = {file.name for file in ROOT.rglob("*.py") if any(name in file.read_text() for name in names)}
    assert {name for name in naming if not (ROOT / "cli/commands" / name).exists()} == {"declaration.py"}


def test_nothing_branches_on_the_name_of_a_driver():
    test = re.compile(r"""driver (==|!=|(not )?in) \(?["']|["'] (not )?in \S*\.driver\b""")
    assert [file.name for file in ROOT.rglob("*.py") if test.search(file.read_text())] == []
