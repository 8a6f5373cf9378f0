"""A rollback gives a sequence its own earlier state, whichever cells the other sequences of its batch take."""

import os
import subprocess

import pytest

pytestmark = pytest.mark.slow

# Of the logits, as a normalised squared error. Rounding gives about 0.001, and another sequence's state 0.5.
TOLERANCE = 0.05


@pytest.fixture(scope="module")
def rolled_back(compile_harness, shrunk):
    def run(build, cache):
        command = [compile_harness("snapshots_harness"), shrunk("qwen35-9b", layers=4), cache, "200"]
        path = f"{build.program('llama-server').parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        output = subprocess.check_output(command, text=True, env=os.environ | {"LD_LIBRARY_PATH": path})
        return map(float, output.split())

    return run


@pytest.mark.parametrize("cache", ["unified", "apart"])
def test_drafts_of_unequal_lengths_can_be_taken_back(rolled_back, builds, cache):
    error, refused, _, granted_later = rolled_back(builds[0], cache)
    assert error < TOLERANCE and refused == 0 and granted_later > 0


def test_upstream_still_needs_the_patch(rolled_back, builds):
    error, *_ = rolled_back(builds[1], "unified")
    assert error > TOLERANCE
