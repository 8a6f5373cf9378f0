import re

import pytest

from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.measure.plan import matrix
from forkctl.series import init
from forkctl.series.patches import quilt
from tests.real import ROOT


@pytest.fixture
def declare(tmp_path):
    def declare_(text):
        (tmp_path / "fork.yaml").write_text(f"upstream: {{url: u, commit: {'a' * 40}}}\nvariables:\n{text}")
        return Fork.load(tmp_path).variables

    return declare_


def test_the_fork_declares_every_variable_that_its_patches_add():
    lines = [line for patch in quilt.load(Fork.load(ROOT)) for line in patch.whole().decode().splitlines()]
    added = " ".join(line for line in lines if line.startswith("+"))
    declared = Fork.load(ROOT).variables
    read = set(re.findall(r'(?:getenv|setting)\("(\w+)"\)', added))
    assert read - declared.keys() == {"LLAMA_KV_ROWS_DISABLE"}  # upstream's own
    assert [name for name in declared if f'"{name}"' not in added] == []
    manual = "".join(
        (ROOT / f"docs/{page}.md").read_text() for page in ("fork", "host-patches", "fused-steps")
    )
    assert [name for name in declared if name not in manual] == []


@pytest.mark.parametrize(
    ("kind", "typed", "meant"),
    [
        ("switch", "on,off", ["1", "0"]),
        ("count", "4k,off", ["4096", "0"]),
        ("pad", "256,1k", ["256", "1024"]),
        ("cpus", ["0,2", "no"], ["0,2", "off"]),
        ("text", "On,010", ["On,010"]),
    ],
)
def test_a_value_is_read_by_its_kind(declare, kind, typed, meant):
    loaded = matrix.load(None, {"env": {"MINE": typed}}, False, declare(f"  MINE: {kind}\n"))
    assert loaded.env["MINE"] == meant


def test_a_switch_refuses_other_values(declare):
    with pytest.raises(InputError, match="neither on nor off"):
        matrix.load(None, {"env": {"MINE": "auto"}}, False, declare("  MINE: switch\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  A: bool\n", "fork.yaml:3: variables.A.kind: .*'switch'"),
        ("  A: {kind: count, defualt: 1}\n", "Did you mean `default`"),
        ("  A: pad\n  B: pad\n", "only one variable"),
        ("  A=1: count\n", "not the name of a variable"),
    ],
)
def test_mistakes_are_named(declare, text, message):
    with pytest.raises(InputError, match=message):
        declare(text)


def test_an_empty_fork_has_only_matrices_that_need_no_patch(tmp_path):
    fork = init.start_empty(tmp_path)
    assert fork.variables == {}
    names = {file.stem for file in fork.matrices_dir.glob("*.yaml")}
    assert {fork.default_matrices.gpu, fork.default_matrices.cpu} <= names and "pad-graphs" not in names
