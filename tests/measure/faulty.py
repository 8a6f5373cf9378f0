import sys
from pathlib import Path

import pytest

from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment


@pytest.fixture
def faulty_build(tmp_path):
    program = tmp_path / "faulty" / "llama-server"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable} -S\n{Path(__file__).with_name('faulty_server.py').read_text()}")
    program.chmod(0o755)
    return program.parent


@pytest.fixture
def faulty_run(faulty_build, small_gguf, tmp_path):
    """Makes the folder of a run on the faulty server."""

    def create(**keys):
        base = {"build": str(faulty_build), "model": str(small_gguf), "generate": 8, "prompt": 0, "rounds": 1}
        loaded = matrix.load(None, base | {"check_output": "no"} | keys, on_gpu=False)
        return Experiment(loaded, None).create(tmp_path / "run", ["forkctl", "run"])

    return create
