"""Fixtures and helpers for tests on real llama.cpp. They use the repository's own fork and the user's cache."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from forkctl import storage
from forkctl.builds import builder
from forkctl.fork import Fork
from forkctl.measure import child
from forkctl.measure.drivers import _client
from forkctl.models import catalog

ROOT = Path(__file__).parent.parent
REAL_WEIGHTS = os.environ.get("TEST_REAL_WEIGHTS", "hf:HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def cpu_build():
    return builder.obtain(Fork.load(ROOT), "cpu")


@pytest.fixture(scope="session")
def stock_build():
    return builder.obtain(Fork.load(ROOT), "cpu:stock")


@pytest.fixture(scope="session")
def tiny_model():
    return catalog.obtain("synth:tiny", None).path


@pytest.fixture(scope="session")
def real_model():
    return real_weights(REAL_WEIGHTS)


def real_weights(name):
    if catalog.locate(name).header is None and not importlib.util.find_spec("transformers"):
        pytest.skip("real weights need the `convert` extra")
    return catalog.obtain(name, Fork.load(ROOT)).path


@pytest.fixture(scope="session")
def conda_build():
    """An older llama.cpp, built by somebody else."""
    return from_conda_forge("llama", "llama.cpp=9222=cpu*", "llama-server")


def from_conda_forge(name, package, program):
    """The folder in the user's cache in which this package is installed."""
    prefix = storage.cache_dir() / f"conda-{name}"
    with storage.locked(prefix, f"conda-forge's {program}"):
        if not (prefix / "bin" / program).exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"conda-forge's {program} needs micromamba")
            subprocess.run(
                ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package], check=True
            )
    return prefix


@contextlib.contextmanager
def serve(build, model, log_dir, *args, env=None, prefix=(), timeout=240):
    """Yields a client and the process. One thread unless `args` say otherwise: spinning threads crawl on a busy CI."""
    command = [*prefix, build.program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", "0"]
    command += ["--fit", "off", "-lv", "4", *([] if "-t" in args else ["-t", "1"]), *args]
    environment = {"PATH": os.environ["PATH"], **(env or {})}
    with (
        child.start(
            [str(word) for word in command], environment, log_dir / "server.log", timeout=timeout
        ) as process,
        _client.connect(process) as client,
    ):
        yield client, process


def greedy(client, prompt, count, **more):
    request = {
        "prompt": prompt,
        "n_predict": count,
        "temperature": 0,
        "ignore_eos": True,
        "return_tokens": True,
    }
    return client.post("/completion", request | more)["tokens"]
