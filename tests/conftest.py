import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from forkctl import storage
from forkctl.models import synth

pytest_plugins = ["tests.real", "tests.measure.faulty", "tests.measure.chat_server"]

ROOT = Path(__file__).parent.parent
USER_CACHE = storage.cache_dir()
USER_HOME = Path.home()

# A shell's background job ignores SIGINT, and the children that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """Every test gets its own home, git configuration and cache. pip keeps the user's index settings."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(("LLAMA_", "GGML_", "FORKCTL_")) or (
            name.startswith("GIT_") and "SSL" not in name
        ):
            monkeypatch.delenv(name)
    pip_config = USER_HOME / ".config/pip/pip.conf"
    if pip_config.exists() and "PIP_CONFIG_FILE" not in os.environ:
        monkeypatch.setenv("PIP_CONFIG_FILE", str(pip_config))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
    monkeypatch.setenv("MPLCONFIGDIR", str(USER_CACHE / "matplotlib"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("FORKCTL_CACHE_DIR", str(home / "cache"))


@pytest.fixture
def user_cache(isolated, monkeypatch, tmp_path):
    """For tests on real llama.cpp: share downloads and compiler output with the developer's own work."""
    monkeypatch.setenv("FORKCTL_CACHE_DIR", str(USER_CACHE))
    yield USER_CACHE
    # The developer's `serve` must not take up what a test's search confirmed.
    for file in USER_CACHE.glob("known/*.json"):
        with contextlib.suppress(FileNotFoundError):
            if f"{tmp_path}/" in file.read_text():
                file.unlink()


@pytest.fixture(scope="session")
def shared_data():
    """Other people's recordings, which may lie beside the repository."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def forkctl():
    """Runs the real command line, and checks its exit status and that no traceback shows."""

    def run(*args, cwd=None, status=0, env=None):
        result = subprocess.run(
            [sys.executable, "-m", "forkctl", *map(str, args)],
            cwd=cwd,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def small_gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    synth.write(path, synth.header_of("tiny"))
    return path
