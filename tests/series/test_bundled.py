"""The bundled series on real llama.cpp, without each of its patches."""

import functools
import re

import pytest

from forkctl.builds.names import BuildName
from forkctl.builds.profiles import load_profile
from forkctl.builds.sources import ConflictError, source_of
from forkctl.series.check import PinnedSeries
from forkctl.series.patches import diffs, quilt
from forkctl.series.template import bundled_fork
from forkctl.series.upstream import store

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache")]

PREFIXED = r"\b(?:ggml|llama|common|server|step)_\w+"
FOLDERS = ("ggml", "src", "include", "common", "tools/server", "tests")
# The first patch that fails is named. These come before a patch's users, and have lines beside its own.
NEIGHBOURS = {
    "run-ahead.patch": {"reuse-graphs.patch"},
    "reuse-graphs.patch": {"chain-drafts.patch"},
    "device-shortlist.patch": {"slot-gaps.patch"},
}


def without(name):
    fork = bundled_fork()
    return source_of(fork, load_profile(fork, "cpu"), BuildName.parse(f"cpu:without={name}"))


@functools.cache
def new_names(base, entries):
    """For each patch, the names in its code that upstream lacks."""
    git = store.repository()
    known = set(git.text("grep", "-ohIE", PREFIXED.replace("?:", ""), base, "--", *FOLDERS).split())
    used = {}
    for patch, commit in entries:
        lines = (line.partition("//")[0] for _, line in diffs.changed_lines(git, f"{commit}^", commit))
        used[patch] = set(re.findall(PREFIXED, "\n".join(line for line in lines if line[0] == "+"))) - known
    return used


def dependents(series, name):
    """The later patches whose code uses a name that this patch brings in."""
    used = new_names(series.fork.upstream.commit, series.entries)
    place = [*used].index(name)
    own = used[name].difference(*[*used.values()][:place])
    return {patch for patch in [*used][place + 1 :] if own & used[patch]}


@pytest.mark.parametrize("name", [patch.name for patch in quilt.load(bundled_fork())])
def test_a_patch_comes_out_unless_another_uses_its_code(name):
    series = PinnedSeries.load(bundled_fork())
    git, commit = store.repository(), dict(series.entries)[name]
    if users := dependents(series, name):
        with pytest.raises(ConflictError, match="|".join(users | NEIGHBOURS.get(name, set()))):
            without(name)
        return
    source = without(name)
    taken_out = diffs.changed_lines(git, source.tree, series.entries[-1].commit)
    assert sorted(taken_out) == sorted(diffs.changed_lines(git, f"{commit}^", commit))
