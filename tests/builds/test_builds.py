import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from forkctl import storage
from forkctl.builds import builder, disk
from forkctl.builds.recipe import Overrides

pytestmark = pytest.mark.slow


def says(build):
    return subprocess.check_output([build.program("llama-server")], env={}, text=True).strip()


def compiled(build):
    lines = (build.bin_dir.parent / "build.log").read_text().splitlines()
    return sorted(line.rpartition("/")[2] for line in lines if "Building C object" in line)


def start_build(fork, name="cpu"):
    command = [sys.executable, "-m", "forkctl", "build", name]
    return subprocess.Popen(
        command, cwd=fork.root, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def test_only_what_changed_is_compiled_and_finished_builds_stay(make_fork, tmp_path):
    fork = make_fork()
    patched = builder.obtain(fork, "cpu")
    stock = builder.obtain(make_fork("another"), "cpu:stock")
    (fork.checkout / "word.c").write_text('const char * word(void) { return "edit"; }\n')
    edited = builder.obtain(fork, "cpu")

    assert [says(build) for build in (patched, stock, edited)] == ["fork", "upstream", "edit"]
    assert compiled(patched) == ["main.c.o", "other.c.o", "word.c.o"]
    assert compiled(stock) == compiled(edited) == ["word.c.o"]
    assert (patched.label, edited.label) == ("cpu", "cpu (unexported)")
    assert builder.plan(fork, "cpu") == edited, "a finished build is found, not planned"

    moved = shutil.move(patched.bin_dir.parent, tmp_path / "moved")
    shutil.rmtree(storage.cache_dir())
    assert says(builder.obtain(None, str(moved))) == "fork"


def test_options_and_toolchain_are_part_of_the_identity(make_fork, monkeypatch, tmp_path):
    fork = make_fork()
    plain = builder.plan(fork, "cpu").id
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    assert builder.plan(fork, "cpu").id == plain
    assert builder.plan(fork, "cpu", Overrides(cmake={"CMAKE_BUILD_TYPE": "Debug"})).id != plain
    (tmp_path / "cc").write_text("#!/bin/sh\necho another version\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert builder.plan(fork, "cpu").id != plain


def test_a_failed_build_shows_its_first_error_and_keeps_the_log(make_fork, forkctl):
    fork = make_fork()
    forkctl("apply", cwd=fork.root)
    (fork.checkout / "other.c").write_text("int a = first_mistake;\n" + "int b = later_mistake();\n" * 60)
    message = forkctl("build", "cpu", "-D", "GGML_NATIV=ON", cwd=fork.root, status=1).stderr
    assert "llama.cpp/other.c:1:9: error" in message and "later_mistake" not in message
    assert "do not use the option GGML_NATIV" in message
    (log,) = fork.builds_dir.glob("*.log")
    assert str(log) in message and "later_mistake" in log.read_text()
    assert builder.finished_builds(fork) == []


def test_builds_at_the_same_time(make_fork, forkctl):
    first, second = make_fork("first"), make_fork("second")
    processes = [
        start_build(fork, name) for fork, name in [(first, "cpu"), (first, "cpu"), (second, "cpu:stock")]
    ]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0, 0, 0]
    assert [says(build) for fork in (first, second) for build in builder.finished_builds(fork)] == [
        "fork",
        "upstream",
    ]
    (item,) = json.loads(forkctl("build", "cpu", "--json", cwd=first.root).stdout)
    assert item["name"] == "cpu" and item["bin_dir"] == str(builder.finished_builds(first)[0].bin_dir)
    assert forkctl("exec", "cpu", "--", "llama-server", cwd=first.root).stdout == "fork\n"


def test_a_killed_build_resumes_and_never_passes_for_finished(make_fork):
    fork, draw = make_fork(), random.Random(2)
    builder.obtain(fork, "cpu")
    interrupted = 0
    for kill in range(12):
        (fork.checkout / "word.c").write_text(f'const char * word(void) {{ return "{kill}"; }}\n')
        with start_build(fork) as process:
            assert any(("Configuring", "Building")[kill % 2] in line for line in process.stderr)
            time.sleep(draw.uniform(0, 0.12))
            process.send_signal(signal.SIGKILL if kill % 3 else signal.SIGINT)
        interrupted += process.returncode != 0
        assert all(says(build) for build in builder.finished_builds(fork))
        assert says(builder.obtain(fork, "cpu")) == str(kill)
    assert interrupted


def test_clean_frees_disk_and_spares_work(make_fork, forkctl):
    fork = make_fork()
    old = builder.obtain(fork, "cpu")
    os.utime(old.bin_dir.parent, (0, 0))
    (fork.checkout / "note.c").write_text("unexported\n")
    new = builder.obtain(fork, "cpu")
    (fork.results_dir / "run").mkdir(parents=True)

    assert "Nothing was removed" in forkctl("clean", cwd=fork.root).stdout and old.bin_dir.exists()
    forkctl("clean", "old-builds", cwd=fork.root)
    assert builder.finished_builds(fork) == [new]
    (workspace,) = (item.path for item in disk.inventory(fork) if item.kind == "workspaces")
    with storage.locked(workspace, "it"):
        assert "another forkctl is using it" in forkctl("clean", "all", cwd=fork.root).stderr
    assert [item.path for item in disk.inventory(fork)] == [workspace]
    assert (fork.results_dir / "run").exists() and (fork.checkout / "note.c").exists()
    assert says(builder.obtain(fork, "cpu")) == "fork"


def test_the_checkout_gets_commands_that_compile_its_own_files(make_fork):
    options = "CMAKE_EXPORT_COMPILE_COMMANDS: on, CMAKE_UNITY_BUILD: on, CMAKE_UNITY_BUILD_RELOCATABLE: on"
    fork = make_fork(batched=f"extends: cpu\ncmake: {{{options}}}\n")
    built = builder.obtain(fork, "batched")
    entries = json.loads((fork.checkout / "compile_commands.json").read_text())
    [word] = [entry for entry in entries if entry["file"] == str(fork.checkout / "word.c")]
    subprocess.check_call([*word["arguments"], "-fsyntax-only"], cwd=word["directory"])
    assert word["file"] in word["arguments"]
    assert builder.plan(fork, "batched") == built, "the file is no unexported work"
