"""The command that `serve` arrives at, and what it refuses. The builds are of a project that compiles in a second."""

import functools
import http.server
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from forkctl import storage
from forkctl.builds import builder, disk
from forkctl.builds.binaries import Build
from forkctl.builds.lean.kernels import Kernels
from forkctl.builds.recipe import Overrides
from forkctl.builds.toolchain import runtime
from forkctl.errors import ForkctlError, InputError
from forkctl.host import gpu, resources
from forkctl.models.catalog import Model
from forkctl.models.header import Header, Tensor
from forkctl.release import image, package
from forkctl.studies.serve import memory, programs, settings, workflow
from forkctl.studies.serve.memory import Known, Setting
from forkctl.studies.serve.workflow import Request
from tests.builds.conftest import make_fork  # noqa: F401
from tests.models.test_hub import cached

GB = 10**9
H200 = gpu.Device(0, "GPU-0", "H200", (9, 0), 141 * GB, 4800 * GB, None)
RTX_3090 = gpu.Device(0, "GPU-0", "RTX 3090", (8, 6), 24 * GB, 936 * GB, None)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    monkeypatch.setattr(gpu, "devices", list)
    monkeypatch.setattr(resources, "usable_cpus", lambda: 1 << 10)


@pytest.fixture
def fork(make_fork):  # noqa: F811
    return make_fork()


@pytest.fixture
def words(faulty_build, small_gguf):
    def of(*flags, model=small_gguf, **more):
        return shlex.split(workflow.dry_run(Request(str(model), flags, build=str(faulty_build), **more)))

    return of


def for_cuda(build, version="13.0.88", architectures="90-real"):
    changes = {"toolchain": {"cuda": version}, "options": {"CMAKE_CUDA_ARCHITECTURES": architectures}}
    return replace(build, record=build.record.model_copy(update=changes))


def test_it_listens_on_loopback_unless_told_otherwise_in_any_way(words, small_gguf, monkeypatch, tmp_path):
    assert words()[-6:] == ["-m", str(small_gguf), "--host", "127.0.0.1", "--port", "9931"]
    assert words("--port", "80")[-4:] == ["--host", "127.0.0.1", "--port", "80"]
    monkeypatch.setenv("LLAMA_ARG_HOST", "::")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[a-preset]\nport = 1\n")
    assert words()[-3:] == [str(small_gguf), "--port", "9931"]
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\r\nport = 1 ; mine\r\n")
    assert words()[-1] == str(small_gguf)
    monkeypatch.setattr(Build, "foreign", True)
    assert words()[-4:] == ["--host", "::", "--port", "1"]


def test_a_model_of_the_hub_comes_with_its_projector_and_its_name(words, small_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "hub"))
    folder = cached(tmp_path / "hub", {"it-Q4_K_M.gguf": small_gguf.read_bytes(), "mmproj-F16.gguf": b"GGUF"})
    assert f"--mmproj {folder}/mmproj-F16.gguf --alias me/it" in shlex.join(words(model="me/it"))
    assert not {"--mmproj", "--alias"} & set(words("--no-mmproj", "-a", "mine", model="me/it"))


def test_what_is_known_of_a_model_follows_it_and_yields_to_the_user(
    words, faulty_build, small_gguf, tmp_path, monkeypatch
):
    tuned = (
        Setting(args=("-ub", "256"), names=("-ub", "--ubatch-size", "LLAMA_ARG_UBATCH")),
        Setting(env={"MY_PAD": "1024"}, names=("MY_PAD",)),
    )
    cures = {"": {"MY_KERNEL": "0"}, "-fa off": {}}
    memory.remember(small_gguf, Build.open(faulty_build, ""), tuned=tuned, cures=cures)

    assert {"MY_PAD=1024", "MY_KERNEL=0", "-ub"} <= set(words(model=shutil.copy(small_gguf, tmp_path)))
    assert "-ub" not in words("--ubatch_size", "64")
    assert [word for word in words(tuned=False) if word.startswith(("MY_", "-ub"))] == ["MY_KERNEL=0"]
    for name in ("MY_PAD", "MY_KERNEL", "LLAMA_ARG_UBATCH"):
        monkeypatch.setenv(name, "1")
    assert not [word for word in words() if word.startswith(("MY_", "-ub"))]


def test_another_machine_starts_anew(faulty_build, small_gguf, monkeypatch):
    build = Build.open(faulty_build, "")
    memory.remember(small_gguf, build, drafts_decided=True)
    monkeypatch.setattr(resources, "cpu_name", lambda: "another")
    assert memory.recall(small_gguf, build) == Known()


QWEN_EXPERTS = {"general.architecture": "qwen35moe", "qwen35moe.expert_count": 256}


@pytest.mark.parametrize(
    ("card", "size", "more", "flags", "drafts"),
    [
        (H200, 16, {}, (), True),
        (H200, 5, {}, (), False),
        (RTX_3090, 5, {}, (), True),
        (RTX_3090, 16, {"a.expert_count": 256}, (), False),
        (RTX_3090, 16, QWEN_EXPERTS, (), True),
        (RTX_3090, 22, QWEN_EXPERTS, (), False),
        (RTX_3090, 16, QWEN_EXPERTS, ("--n-cpu-moe", "8"), False),
        (RTX_3090, 16, {"general.name": "forkctl synth:a"}, (), False),
        (RTX_3090, 16, {}, ("-np", "8"), False),
        (RTX_3090, 16, {}, ("--spec-type", "none"), False),
        (RTX_3090, 16, {}, ("-ngl", "0"), False),
        (RTX_3090, 16, {}, ("-dev", "none"), False),
        (None, 16, {}, (), False),
    ],
)
def test_mtp_is_on_where_it_should_pay(monkeypatch, card, size, more, flags, drafts):
    monkeypatch.setattr(gpu, "devices", lambda: [card] if card else [])

    def added(tensor):
        header = Header({"general.architecture": "a"} | more, (Tensor(tensor, (1,), "F32", size * GB),))
        build = Build("cuda", Path(), SimpleNamespace(toolchain={"cuda": "13.0.88"}))
        return settings.for_speed(Model("m", None, header), build, flags, Known()).args

    assert added("blk.9.nextn.eh_proj.weight") == (("--spec-type", "draft-mtp") if drafts else ())
    assert added("blk.9.ffn_up.weight") == ()


def test_a_model_that_does_not_fit(words, monkeypatch):
    monkeypatch.setattr(gpu, "devices", lambda: [replace(RTX_3090, memory_bytes=1000)])
    with pytest.raises(InputError, match="Leave -ngl out"):
        words("-ngl", "99")
    assert words() and words("-ngl", "1")
    monkeypatch.setenv("GGML_CUDA_ENABLE_UNIFIED_MEMORY", "1")
    assert words("-ngl", "99")
    monkeypatch.setattr(resources, "total_memory", lambda: 1000)
    with pytest.raises(InputError, match="smaller quantisation"):
        words()
    assert words(force=True)


def test_a_port_in_use_is_named_before_anything_is_made(forkctl, fork):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = forkctl("serve", "synth:tiny", "--", "--port", port, cwd=fork.root, status=2).stderr
    assert f"Port {port} of 127.0.0.1 is in use" in said and not storage.cache_dir().exists()


@pytest.mark.slow
def test_a_build_at_hand_needs_no_compiler_and_an_edit_makes_a_new_one(fork, monkeypatch, tmp_path):
    source = programs.choose(fork, None, Overrides())
    first = source.obtain(None, with_ui=True)  # this project has no web UI, which is no reason not to serve
    with monkeypatch.context() as without:
        without.setenv("CXX", "no-such-compiler")
        assert source.obtain(None, with_ui=True) == first
    (fork.checkout / "word.c").write_text('const char * word(void) { return "edit"; }\n')
    assert source.at_hand(None) == []
    assert subprocess.check_output(source.obtain(None, False).program("llama-server")) == b"edit\n"
    (fork.profiles_dir / "cpu.yaml").write_text("targets: llama-server\n")
    assert source.at_hand(None) == []


@pytest.mark.slow
def test_a_dry_run_knows_the_build_that_is_yet_to_be_made(fork):
    source = programs.choose(fork, None, Overrides())
    expected = source.expected(None, with_ui=False)
    assert not expected.bin_dir.exists() and source.obtain(None, with_ui=False) == expected


@pytest.mark.parametrize("flag", ["--api-key", "--api_key", "--hf_token"])
def test_the_log_shows_no_key(flag, faulty_build, small_gguf, monkeypatch, caplog):
    monkeypatch.setattr(workflow.launch, "launch", lambda *_: None)
    with caplog.at_level("INFO", "forkctl"):
        workflow.serve(Request(str(small_gguf), ("--port", "0", flag, "sesame"), build=str(faulty_build)))
    assert f"{flag} HIDDEN" in caplog.text and "sesame" not in caplog.text


def test_a_lean_build_serves_the_models_that_it_covers():
    kept = Kernels.of(["Q4_K", "Q6_K"], [128, 256], ["q8_0"])
    assert kept.cover(Kernels.of(["Q4_K"], [128]))
    for other in (Kernels.of(["Q5_K"], [128]), Kernels.of([], [64]), Kernels.of([], [], ["q4_0"])):
        assert not kept.cover(other)


@pytest.mark.slow
def test_forks_share_finished_builds_but_not_a_refs(make_fork, fork):  # noqa: F811
    first, other = builder.obtain(fork, "cpu"), make_fork("other")
    adopted = builder.plan(other, "cpu")
    shutil.rmtree(fork.builds_dir)
    assert adopted.record == first.record and adopted.bin_dir.is_relative_to(other.root)
    assert subprocess.check_output(adopted.program("llama-server")) == b"fork\n"
    recipe = builder.plan(fork, "cpu:stock")
    builder.finish(replace(recipe, fork=other, foreign=True))
    assert builder.plan(fork, "cpu:stock") == recipe


@pytest.mark.slow
def test_clean_spares_what_an_entry_needs(forkctl, fork):
    program = builder.obtain(fork, "cpu").program("llama-server")
    disk.keep([program])
    (fork.checkout / "note.c").touch()
    builder.obtain(fork, "cpu")
    forkctl("clean", "all", cwd=fork.root)
    assert [build.bin_dir for build in builder.finished_builds(fork)] == [program.parent]
    forkctl("clean", "served", cwd=fork.root)
    assert not program.exists()


@pytest.mark.slow
def test_programs_that_cannot_use_this_card_are_refused(fork, monkeypatch):
    build = builder.obtain(fork, "cpu")
    monkeypatch.setattr(gpu, "devices", lambda: [H200])
    monkeypatch.setattr(gpu, "driver_cuda_version", lambda: (12, 4))
    assert "Install driver 580" in str(programs.objection(for_cuda(build)))
    assert "no code for the H200" in str(programs.objection(for_cuda(build, "12.9.86", "86-real")))
    assert programs.objection(for_cuda(build, "12.9.86")) is None
    assert image.least_cuda(for_cuda(build, "12.9.86").record) == "12.0"
    assert image.least_cuda(for_cuda(build, "12.9.86", "90-real;90-virtual").record) == "12.9"


def test_cudas_libraries_are_found_where_nvidias_wheels_put_them(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (folder := tmp_path / "nvidia/cu99/lib").mkdir(parents=True)
    for name in ("libcudart.so.99", "libcublas.so.99"):
        (folder / name).touch()
    assert runtime.folders()[0] == folder
    runtime.provide("99.0.1", str(folder))
    assert not storage.cache_dir().exists()


@pytest.mark.slow
def test_a_wheel_serves_from_any_folder_with_no_compiler(forkctl, fork, small_gguf, tmp_path):
    forkctl("package", "cpu", "--wheel", "--version", "v1.2.0-rc1", cwd=fork.root)
    (wheel,) = fork.root.glob("dist/forkctl_programs_cpu-1.2.0rc1-py3-none-manylinux_*.whl")
    assert wheel.name in (fork.root / "dist/SHA256SUMS").read_text()
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", site, wheel], check=True
    )
    shutil.rmtree(fork.root)
    env = {"PATH": str(tmp_path / "nothing"), "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}

    assert forkctl("serve", small_gguf, "--", "--port", "0", cwd=tmp_path, env=env).stdout == "fork\n"
    assert subprocess.check_output(site / "bin/llama-server", env=env) == b"fork\n"
    shutil.rmtree(site)
    assert "wheel" in forkctl("serve", small_gguf, "--dry-run", cwd=tmp_path, env=env, status=1).stderr


@pytest.mark.slow
def test_a_release_is_fetched_once_and_a_broken_download_leaves_nothing(fork, tmp_path):
    archive = package.package(builder.obtain(fork, "cpu"), tmp_path / "dist")[0]
    whole = archive.read_bytes()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        archive.write_bytes(whole[:-200])
        for name, message in ((address, "truncated"), (address.replace(".tar.gz", ".zip"), "HTTP 404")):
            with pytest.raises(ForkctlError, match=message):
                programs.choose(None, name, Overrides())
        assert [file for file in storage.cache_dir().glob("archives/*") if file.suffix != ".lock"] == []
        archive.write_bytes(whole)
        build = programs.choose(None, address, Overrides()).finished
        server.shutdown()
    assert programs.choose(None, address, Overrides()).finished == build
    assert subprocess.check_output(build.program("llama-server")) == b"fork\n"
