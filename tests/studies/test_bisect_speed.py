import subprocess

import pytest

pytestmark = pytest.mark.slow

CMAKE = """\
cmake_minimum_required(VERSION 3.20)
project(llama.cpp NONE)
add_custom_target(llama-server COMMAND mkdir -p bin COMMAND cp ${CMAKE_SOURCE_DIR}/server bin/llama-server)
"""


def test_bisect_finds_the_commit_that_cost_speed(forkctl, faulty_build, small_gguf, tmp_path):
    upstream, fork = tmp_path / "upstream", tmp_path / "fork"
    upstream.mkdir()
    (upstream / "CMakeLists.txt").write_text(CMAKE)

    def git(*words):
        identity = ["-c", "user.name=u", "-c", "user.email=u@example.org"]
        return subprocess.check_output(["git", *identity, *words], cwd=upstream, text=True).strip()

    git("init", "-qb", "master")
    commits = []
    for number, ms in enumerate([1, 1, 2, 2]):
        (upstream / "server").write_text(
            f'#!/bin/sh\nMS={ms} exec {faulty_build}/llama-server "$@" # {number}\n'
        )
        (upstream / "server").chmod(0o755)
        git("add", ".")
        git("commit", "-qm", f"step {number}")
        commits.append(git("rev-parse", "HEAD"))
    forkctl("init", fork, "--empty", "--upstream", upstream, "--ref", commits[0])
    (fork / "builds/cpu.yaml").write_text("targets: llama-server\n")
    baseline = forkctl("package", "cpu", "--force", "-o", fork / "dist", cwd=fork).stdout.splitlines()[0]

    gate = f"forkctl run --build dist/{baseline.rpartition('/')[2]},cpu --model {small_gguf} --generate 4 --prompt 0"
    result = forkctl(
        "bisect", "pin", "master", "--run", f"{gate} --rounds 3 --no-check-output --fail-if-slower", cwd=fork
    )

    assert commits[2][:9] in result.stdout
