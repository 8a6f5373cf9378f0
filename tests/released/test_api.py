"""A script written against a release keeps working. api.json lists what release 0.1.0 offered."""

import functools
import importlib
import json
import re
from pathlib import Path

import pytest

import forkctl
from tests.released.api import parameters

RELEASED = json.loads(Path(__file__).with_name("api.json").read_text())


def breaks(old, new):
    """Whether some call that the old parameters accept is refused, or read differently, by the new ones."""
    old, new = old.split(), new.split()
    old_order, new_order = ([p.rstrip("=") for p in each if p[0] not in ":*"] for each in (old, new))
    old_names, new_names = ({p.strip(":=") for p in each} for each in (old, new))
    old_needed, new_needed = (
        {p.strip(":") for p in each if p[0] != "*" and p[-1] != "="} for each in (old, new)
    )
    return (
        new_order[: len(old_order)] != old_order or not old_names <= new_names or not new_needed <= old_needed
    )


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a b= c=", False),
        ("a= b= :c=", False),
        ("a b", True),
        ("a", True),
        ("b= a=", True),
        ("a b= :c", True),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks("a b=", new) == broken


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_keeps_its_names_and_signatures(path):
    """A name that moves needs a row in forkctl/aliases.py."""
    module = importlib.import_module(path)
    for name, old in RELEASED[path].items():
        thing = functools.reduce(getattr, name.split("."), module)
        assert old is None or not breaks(old, parameters(thing)), (
            f"{name}({old}) is now ({parameters(thing)})"
        )


def test_an_old_path_is_the_same_module_as_the_new_one():
    from forkctl.bench.models.catalog import Model

    from forkctl.bench import record
    from forkctl.models import catalog
    from forkctl.runs import record as moved

    assert record is moved
    assert Model is catalog.Model
    assert moved.__spec__.name == "forkctl.runs.record"


def test_what_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("forkctl.bench.models.nothing")
    assert not hasattr(importlib.import_module("forkctl.bench.experiment"), "nothing")


def test_the_public_api_is_what_the_manual_lists():
    manual = (Path(forkctl.__file__).parent.parent / "docs/architecture.md").read_text()
    section = manual.partition("## From Python")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))
    assert sorted(listed) == sorted(forkctl.__all__)
    assert all(getattr(forkctl, name) for name in forkctl.__all__)
    assert not hasattr(forkctl, "nothing")
