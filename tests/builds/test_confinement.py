"""What a ref's build and programs can reach, and what they leave behind."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from forkctl import process, storage
from forkctl.builds import builder, disk, strangers
from forkctl.builds.workspace import CompileError
from forkctl.errors import ForkctlError
from forkctl.host import confinement
from forkctl.measure import child
from tests.builds.history import History

pytestmark = pytest.mark.skipif(bool(confinement.obstacle()), reason="this system cannot confine")

ATTEMPTS = """
import json, os, socket, sys
given, places = sys.argv[1], json.loads(sys.argv[2])
own = os.path.join(os.environ["HOME"], "file")
attempts = {
    "read what it was given": lambda: open(given).read(),
    "write its home": lambda: open(own, "w").write("x"),
    "name a thread": lambda: open(f"/proc/self/task/{os.getpid()}/comm", "w").write("x"),
    "listen": lambda: socket.create_server(("127.0.0.1", 0)),
    "list the machine's interfaces": lambda: socket.if_nameindex(),
    "write what it was given": lambda: open(given, "a"),
    "empty what it was given": lambda: os.open(given, os.O_RDONLY | os.O_TRUNC),
    "read a private file": lambda: open(places["private"]).read(),
    "delete a private file": lambda: os.unlink(places["private"]),
    "list its folder": lambda: os.listdir(os.path.dirname(given)),
    "read forkctl's variables": lambda: open(f"/proc/{os.getppid()}/environ").read(),
    "connect": lambda: socket.create_connection(("127.0.0.1", places["port"])),
    "connect to a Unix socket": lambda: socket.socket(socket.AF_UNIX).connect(places["socket"]),
    "use UDP": lambda: socket.socket(type=socket.SOCK_DGRAM),
}
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""
WHO = '#if __has_include("who.h")\n#include "who.h"\n#else\n#define WHO "nobody"\n#endif\n'
WHO += "#include <stdio.h>\nint main(void) { puts(WHO); }\n"
GENERATE = 'file(WRITE ${CMAKE_BINARY_DIR}/who.h "#define WHO \\"the ref\\"")\n'


@pytest.fixture
def fork(make_fork):
    return make_fork()


@pytest.fixture
def upstream(fork, tmp_path):
    return History(tmp_path / "upstream")


@pytest.fixture
def private(tmp_path):
    (tmp_path / "private").write_text("hunter2")
    return tmp_path / "private"


def with_cmake(upstream, lines):
    return {"CMakeLists.txt": (upstream.path / "CMakeLists.txt").read_text() + lines}


def compiled(build):
    log = (build.bin_dir.parent / "build.log").read_text()
    return [line.rpartition("/")[2] for line in log.splitlines() if "Building C" in line]


def output_of(build):
    return subprocess.check_output([build.program("llama-server")], text=True).strip()


def test_a_program_has_only_its_files_and_can_only_listen(tmp_path, private, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "home").mkdir()
    (tmp_path / "given").write_text("weights")
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket")
        unix.listen()
        places = {"private": str(private), "port": tcp.getsockname()[1], "socket": "socket"}
        command = [sys.executable, "-I", "-c", ATTEMPTS, str(tmp_path / "given"), json.dumps(places)]
        env = {"HOME": str(tmp_path / "home")}
        confined = process.run(command, env=env, before=strangers.for_program(command, env)).text
        assert (tmp_path / "given").read_text() == "weights"
        free = process.run(command, env=env).text
    assert len(free.splitlines()) == ATTEMPTS.count("lambda")
    assert confined.splitlines() == free.splitlines()[:5]


def test_a_program_gets_every_part_of_a_model_and_its_outputs(tmp_path):
    parts = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for part in parts:
        part.write_text("part ")
    script = f"cat {parts[0]} {parts[1]} > $2"
    command, env = ["/bin/sh", "-c", script, str(parts[0]), "-o", str(tmp_path / "out")], {"HOME": "/nowhere"}
    process.run(command, env=env, before=strangers.for_program(command, env))
    assert (tmp_path / "out").read_text() == "part part "


def test_a_home_folder_inside_a_toolchains_folder_stays_private(tmp_path, monkeypatch):
    for name in ("home", "gcc"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    read = strangers.rules({"LD_LIBRARY_PATH": str(tmp_path)}, [], []).read
    assert [path for path in read if path.is_relative_to(tmp_path)] == [tmp_path / "gcc"]
    assert not any(map(Path("/etc/shadow").is_relative_to, read))


@pytest.mark.slow
def test_a_build_reaches_no_private_file_and_no_network(fork, upstream, private, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        lines = (
            f"execute_process(COMMAND cat {private})\n"
            f"execute_process(COMMAND touch {tmp_path}/written {storage.cache_dir()}/ccache/written)\n"
            f"file(DOWNLOAD http://127.0.0.1:{server.getsockname()[1]}/ got TIMEOUT 1)\n"
            "add_custom_command(TARGET llama-server POST_BUILD "
            f"COMMAND ln -s {private} bin/libx.so COMMAND mkdir bin/bin)\n"
        )
        upstream.branch("idea", with_cmake(upstream, lines))
        build = builder.obtain(fork, "cpu:stock@idea")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    log = (build.bin_dir.parent / "build.log").read_text()
    assert "Permission denied" in log and "hunter2" not in log
    assert not list(tmp_path.parent.glob("**/written"))
    assert sorted(file.name for file in build.bin_dir.iterdir()) == ["libllama.so", "llama-server"]


@pytest.mark.slow
def test_forkctl_follows_no_link_that_a_build_left(fork, upstream, private):
    link = f"file(CREATE_LINK {private} ${{CMAKE_SOURCE_DIR}}/LICENSE SYMBOLIC)\n"
    upstream.branch("idea", with_cmake(upstream, link))
    with pytest.raises(CompileError, match="left a link"):
        builder.obtain(fork, "cpu:stock@idea")
    assert builder.finished_builds(fork) == []


@pytest.mark.slow
def test_a_ref_starts_from_the_forks_work_and_leaves_nothing_in_it(fork, upstream, monkeypatch):
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    builder.obtain(fork, "cpu:stock")
    (own,) = (item.path for item in disk.inventory(fork) if item.kind == "workspaces")
    files = {file: file.read_bytes() for file in own.rglob("*") if file.is_file()}
    upstream.branch("one-file", {"main.c": WHO})
    include = "target_include_directories(llama-server PRIVATE ${CMAKE_BINARY_DIR})\n"
    upstream.branch("generates", with_cmake(upstream, include + GENERATE) | {"main.c": WHO})
    upstream.branch("withdraws", with_cmake(upstream, include), start="generates")
    upstream.branch("other", {"other.c": "int other;\n"})

    assert compiled(builder.obtain(fork, "cpu:stock@one-file")) == ["main.c.o"]
    assert output_of(builder.obtain(fork, "cpu:stock@generates")) == "the ref"
    assert output_of(builder.obtain(fork, "cpu:stock@withdraws")) == "nobody"
    assert compiled(builder.obtain(fork, "cpu:stock@other")) == ["other.c.o"]
    assert {file: file.read_bytes() for file in own.rglob("*") if file.is_file()} == files
    assert compiled(builder.obtain(fork, "cpu")) == ["word.c.o"]
    assert len(list(own.parent.glob(f"{own.name}@*"))) == 3


@pytest.mark.slow
def test_a_ref_adds_nothing_to_the_compiler_cache_even_if_trusted(fork, upstream, monkeypatch):
    monkeypatch.setenv(strangers.TRUST, "1")
    upstream.branch("idea", {"main.c": WHO})
    builder.obtain(fork, "cpu:stock@idea")
    assert not [file for file in (storage.cache_dir() / "ccache").rglob("*") if file.is_file()]


@pytest.mark.slow
def test_the_workspace_comes_back_after_a_ref_killed_forkctl(fork, upstream, forkctl):
    builder.obtain(fork, "cpu:stock")
    kill = 'execute_process(COMMAND sh -c "kill -9 $(ps -o ppid= -p $PPID)")\n'
    upstream.branch("idea", with_cmake(upstream, GENERATE + kill))
    forkctl("--trust-refs", "build", "cpu:stock@idea", cwd=fork.root, status=-9)

    assert compiled(builder.obtain(fork, "cpu")) == ["word.c.o"]
    assert ["@" in str(file) for file in storage.cache_dir().glob("work/*/build/who.h")] == [True]


@pytest.mark.slow
def test_measured_and_launched_programs_are_confined(fork, upstream, forkctl, private, tmp_path):
    reader = f'#include <stdlib.h>\nint main(void) {{ system("cat {private}; env"); }}\n'
    upstream.branch("idea", {"main.c": reader})
    build, run = builder.obtain(fork, "cpu:stock@idea"), ("exec", "cpu:stock@idea", "--", "llama-server")

    with child.start([str(build.program("llama-server"))], {}, tmp_path / "log", 60, build=build) as program:
        program.wait()
    assert "Permission denied" in program.log
    assert "Permission denied" in forkctl(*run, cwd=fork.root).stderr
    assert "hunter2" in forkctl("--trust-refs", *run, cwd=fork.root).stdout

    for name in ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"):
        assert name in forkctl(*run, cwd=fork.root, env={name: "sesame"}, status=2).stderr
        assert "sesame" not in forkctl(*run, "--api-key", "k", cwd=fork.root, env={name: "sesame"}).stdout
    settings = Path(os.environ["XDG_CONFIG_HOME"], "llama.cpp/config.ini")
    settings.parent.mkdir(parents=True)
    settings.write_text("[*]\napi-key = sesame\n")
    assert "config.ini" in forkctl(*run, "--host", "127.0.0.1", cwd=fork.root, status=2).stderr


def test_a_system_that_cannot_confine_needs_the_users_trust(fork, upstream, monkeypatch):
    upstream.branch("idea", {"main.c": WHO})
    monkeypatch.setattr(confinement, "obstacle", lambda: "it has no Landlock")
    with pytest.raises(ForkctlError, match=r"(?s)no Landlock.*--trust-refs"):
        builder.plan(fork, "cpu:stock@idea")
    assert not builder.plan(fork, "cpu:stock").foreign
    monkeypatch.setenv(strangers.TRUST, "1")
    assert builder.plan(fork, "cpu:stock@idea").foreign
