"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import forkctl

ROOT = Path(forkctl.__file__).parent
LAYERS = [
    *("cli", "analysis", "bench.profiling", "bench.plan", "bench.execute", "bench.drivers", "bench"),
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
    upward = [(m, used) for m, used in imports() if depth(used) < depth(m) and m != "forkctl.__main__"]
    assert upward == []


def test_the_analysis_starts_no_process():
    starters = ("subprocess", "forkctl.process", "forkctl.bench.execute", "forkctl.bench.child")
    assert [
        pair for pair in imports() if pair[0].startswith("forkctl.analysis") and pair[1].startswith(starters)
    ] == []
