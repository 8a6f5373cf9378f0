"""Archives and wheels of real llama.cpp."""

import os
import platform
import subprocess
import sys
from dataclasses import replace

import pytest

from forkctl.builds import builder, components
from forkctl.builds.recipe import Overrides
from forkctl.builds.workspace import Workspace
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.release import wheel
from forkctl.runs.folder import load_run
from tests.real import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache", "cpu_build")]

GENERATE = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=2048, n_threads=1, n_threads_batch=1)
print(model("Once upon a time", max_tokens=8, temperature=0)["choices"][0]["text"])
"""


def test_the_version_names_upstream_and_the_fork(forkctl, cpu_build, stock_build):
    commit = cpu_build.record.upstream_commit[:9]
    for name, version in [("cpu", f"{commit}+fork."), ("cpu:stock", f"{commit})")]:
        result = forkctl("exec", name, "--", "llama-server", "--version", cwd=ROOT)
        assert version in result.stdout + result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is Intel's")
def test_the_amx_tile_configuration_survives_the_optimiser(tmp_path):
    features = ("AVX512", "AVX512_VNNI", "AMX_TILE", "AMX_INT8")
    options = {"GGML_NATIVE": "OFF"} | {f"GGML_{name}": "ON" for name in features}
    target = "ggml/src/CMakeFiles/ggml-cpu.dir/ggml-cpu/amx/mmq.cpp.o"
    recipe = builder.plan(Fork.load(ROOT), "cpu:stock", Overrides(cmake=options))
    workspace = Workspace(replace(recipe, targets=(target,)))
    with workspace.held():
        workspace.compile(1, tmp_path / "log")
    rows_of_each_tile = bytes([8, 8, 16, 16, 16, 16, 16, 16])
    assert (workspace.build / target).read_bytes().count(rows_of_each_tile)


def test_an_archive_verifies_and_is_a_build_in_a_matrix(forkctl, tiny_model, tmp_path):
    assert "GGML_NATIVE" in forkctl("package", "cpu", "-o", tmp_path, cwd=ROOT, status=2).stderr
    path = forkctl("package", "cpu", "-o", tmp_path, "--force", cwd=ROOT).stdout.splitlines()[0]
    assert "generated 32 tokens from synth:tiny on the CPU" in forkctl("verify", path, cwd=tmp_path).stdout
    forkctl("run", "--build", path, "--generate", 8, "--rounds", 1, "--args=-t 1", "-o", "run", cwd=tmp_path)
    run = load_run(tmp_path / "run")
    assert run.measurements[0].sample and "kv-pad-min.patch" in run.manifest.builds[path].patches


def test_the_wheel_generates_and_obeys_the_pad_in_a_clean_environment(forkctl, tiny_model, tmp_path):
    path = forkctl("wheel", "cpu", "-o", tmp_path, cwd=ROOT).stdout.strip()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", path], check=True
    )
    env = {"PATH": os.defpath, "LLAMA_KV_PAD_MIN": "768"}
    result = subprocess.run(
        [python, "-c", GENERATE, tiny_model], env=env, capture_output=True, text=True, check=True
    )
    assert len(result.stdout.strip()) >= 8 and "LLAMA_KV_PAD_MIN = 768" in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"upstream_commit": "0" * 40}, "not the pin 000000000"),
        ({"pypi": None}, "names no llama-cpp-python release"),
        ({"options": {"GGML_BACKEND_DL": "ON"}}, "Python cannot load"),
    ],
)
def test_a_wheel_is_refused_for_a_build_that_the_bindings_do_not_match(cpu_build, change, message):
    with pytest.raises(InputError, match=message):
        wheel.require_match(replace(cpu_build, record=cpu_build.record.model_copy(update=change)))


def test_the_vendored_libraries_are_listed_with_the_versions_in_their_headers():
    source = Fork.load(ROOT).checkout
    found = {part.name: part for part in components.vendored(source)}
    assert all(part.version and part.licence for part in found.values())
    version = found["yhirose/cpp-httplib"].version.removeprefix("v")
    assert f'CPPHTTPLIB_VERSION "{version}"' in (source / "vendor/cpp-httplib/httplib.h").read_text()
    assert {"nlohmann/json", "nothings/stb", "mackron/miniaudio"} <= found.keys()
