"""A fork of a project whose "llama-server" claims the milliseconds a token that its file `costs/*` add up to."""

import pytest
from click.testing import CliRunner

from forkctl.cli.main import cli
from tests.builds.history import History

CMAKE = """\
cmake_minimum_required(VERSION 3.20)
project(llama.cpp NONE)
add_custom_target(llama-server COMMAND sh ${CMAKE_SOURCE_DIR}/make.sh ${CMAKE_SOURCE_DIR})
"""
MAKE = """\
mkdir -p bin
ms=$(cat "$1"/costs/* | awk '{ sum += $1 } END { print sum }')
printf '#!/bin/sh\\nMS=%s exec "$0.py" "$@"\\n' "$ms" > bin/llama-server
cp "$1"/server.py bin/llama-server.py
chmod +x bin/*
"""


@pytest.fixture
def upstream(faulty_build, tmp_path):
    history = History(tmp_path / "upstream")
    history.path.mkdir()
    history.git("init", "-qb", "master")
    server = (faulty_build / "llama-server").read_text()
    history.commit(
        {
            "CMakeLists.txt": CMAKE,
            "make.sh": MAKE,
            "server.py": server,
            "costs/base": "10\n",
            "LICENSE": "MIT\n",
        }
    )
    return history


@pytest.fixture
def fork_root(upstream, tmp_path):
    root = tmp_path / "fork"
    files = {
        "fork.yaml": f"upstream:\n  url: {upstream.path}\n  commit: {upstream.git('rev-parse', 'HEAD')}\n",
        "builds/cpu.yaml": "targets: llama-server\n",
        "patches/series": "quick.patch\nidle.patch\nquicker.patch\n",
    }
    for name, ms in (("quick", -2), ("idle", 0), ("quicker", -4)):
        files[f"patches/{name}.patch"] = f"--- /dev/null\n+++ b/costs/{name}\n@@ -0,0 +1 @@\n+{ms}\n"
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.fixture
def call(fork_root, small_gguf, monkeypatch):
    """Runs a command in the fork, by default on a short workload."""
    monkeypatch.chdir(fork_root)

    def call_(*words, status=0, workload=True):
        quick = ["--model", small_gguf, "--generate", 4, "--prompt", 0] if workload else []
        result = CliRunner().invoke(cli, [str(word) for word in (*words, *quick)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return call_
