"""The scheduled workflow's own scripts, run as GitHub runs them, against a local upstream."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.conftest import ROOT

WORKFLOW = yaml.load((ROOT / ".github/workflows/upstream.yml").read_text(), yaml.BaseLoader)


@pytest.mark.slow
def test_it_names_the_commit_that_broke_a_patch_and_the_patch_that_upstream_took(world, tmp_path):
    assert WORKFLOW["on"]["schedule"]
    summary = tmp_path / "summary"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"REF": "master", "RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(summary), "PATH": path}

    def step(name):
        [script] = [s["run"] for s in WORKFLOW["jobs"]["check"]["steps"] if name in s.get("name", "")]
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, cwd=world.root, env=os.environ | env, capture_output=True, text=True)

    world.advance("server", l5="pin")
    assert step("patches apply").returncode == 0
    assert step("has taken").stdout == "::notice::Upstream has pin.patch now. A rebase will drop it.\n"
    culprit = world.advance(message="The culprit", l5="theirs")
    world.advance("other", l1="later")
    assert [step(name).returncode for name in ("patches apply", "broke them", "Summarise")] == [1, 0, 0]
    assert f"{culprit} The culprit" in summary.read_text()
