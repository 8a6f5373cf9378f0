import logging
import shutil

import pytest

from forkctl import storage
from forkctl.series.apply import apply
from tests.series.world import World


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """Made once and copied, which is much faster than running git for every test."""
    world = World.create(tmp_path_factory.mktemp("template"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORKCTL_CACHE_DIR", str(world.folder / "cache"))
        apply(world.fork)
    return world


@pytest.fixture
def fresh(template, tmp_path, caplog):
    """A fork that has never been applied, and an empty cache."""
    caplog.set_level(logging.INFO, "forkctl")
    ignore = shutil.ignore_patterns("cache", "llama.cpp", ".forkctl")
    return World(shutil.copytree(template.folder, tmp_path / "a wörld: 1", ignore=ignore))


@pytest.fixture
def world(fresh, template):
    """A fork that has been applied."""
    shutil.copytree(template.folder / "cache", storage.cache_dir())
    shutil.copytree(template.checkout, fresh.checkout)
    return fresh
