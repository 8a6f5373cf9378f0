"""A running server that is not llama-server: conda-forge's Ollama, with a context of 1,024 tokens."""

import os
import socket
import subprocess

import pytest

from forkctl.errors import InputError
from forkctl.measure import child
from forkctl.measure.drivers import endpoint
from forkctl.measure.traffic import fields
from forkctl.runs.folder import load_run
from tests.measure.test_real_fields import plan
from tests.real import from_conda_forge

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ollama(tiny_model, tmp_path_factory):
    prefix, home = from_conda_forge("ollama", "ollama=0.24=cpu*", "ollama"), tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    program = str(prefix / "bin/ollama")
    with child.start(
        [program, "serve"], env | {"OLLAMA_CONTEXT_LENGTH": "1024"}, home / "log", 900
    ) as process:
        process.wait_for("inference compute")
        (home / "Modelfile").write_text(f"FROM {tiny_model}\nPARAMETER num_thread 1\n")
        subprocess.run([program, "create", "tiny"], cwd=home, env=env, check=True, capture_output=True)
        yield f"http://{address}"


@pytest.fixture
def run(forkctl, ollama, tmp_path):
    def run_(*words, status=0):
        result = forkctl(
            "run", "--build", ollama, "--rounds", 1, *words, "-o", tmp_path / "run", status=status
        )
        return result if status == 2 else load_run(tmp_path / "run").measurements[0]

    return run_


def test_it_is_measured_and_its_speed_is_there_or_explained(run):
    """So small a model makes tokens faster than a busy machine passes them on."""
    found = run("--depth", 600, "--prompt", 200, "--generate", 200)
    assert {"prompt", "ttft"} <= found.metrics.keys()
    assert ("generation" in found.metrics) != ("no speed of a stream" in " ".join(found.sample.caveats))


@pytest.mark.parametrize("depth", [1100, 3000])
def test_a_prompt_that_it_cuts_fails_the_cell(run, depth):
    assert "cut the prompt" in run("--depth", depth, "--prompt", 0, "--generate", 16, status=1).failure


def test_a_field_that_it_ignores_is_refused(run):
    assert "Ollama ignores `top_k`" in run("--request", "top_k=1,40", status=2).stderr


def test_it_is_known_behind_a_proxy_and_reads_the_fields_that_are_listed(ollama, monkeypatch):
    monkeypatch.setattr(endpoint, "_VERSIONS", ())
    with pytest.raises(InputError, match="Ollama ignores `tool_choice`"):
        plan(ollama, "tiny", tool_choice="none")
    (job,) = plan(ollama, "tiny").jobs
    asked = fields.KNOWN - {"stop"}  # it takes any value there
    assert {name for name in asked if endpoint._checks_field(job, name)} == fields.OLLAMA & asked
