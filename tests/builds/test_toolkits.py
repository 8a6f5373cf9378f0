"""The choice of a CUDA toolkit. The toolkits are real; the cards, the driver and newer C libraries are stand-ins."""

import os
import platform
import re
import subprocess
from types import SimpleNamespace

import pytest

from forkctl.builds import builder, elf
from forkctl.builds.lean.kernels import Kernels
from forkctl.builds.recipe import Overrides
from forkctl.builds.toolchain import bundled, choice, compilers, cuda, doctor, wheels
from forkctl.errors import ForkctlError
from forkctl.fork import Fork
from forkctl.host import gpu, resources
from forkctl.series.source import materialize, source_tree
from forkctl.studies.profile import tracer
from tests.real import ROOT

every_toolkit = pytest.mark.skipif(
    not os.environ.get("TEST_CUDA_BUILD"), reason="downloads two more toolkits: set TEST_CUDA_BUILD=1"
)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def assembled(bundle):
    return cuda.Toolkit(bundle.assemble(compilers.find_cc(compilers.find_cxx()).path))


def cuda_findings():
    return [finding for finding in doctor.examine() if finding.topic in ("CUDA", "GPU")][1:]


@pytest.fixture
def machine(monkeypatch):
    def set_up(cards, driver=(13, 0), glibc="2.39", installed=()):
        devices = [SimpleNamespace(name="card", capability=divmod(card, 10)) for card in cards]
        monkeypatch.setattr(gpu, "devices", lambda: devices)
        monkeypatch.setattr(gpu, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(gpu, "driver_version", lambda: "999")
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
        monkeypatch.setattr(cuda, "installed_toolkits", lambda: iter(installed))

    return set_up


@pytest.fixture
def with_glibc_242(tmp_path):
    """A compiler whose headers declare what those of glibc 2.42 add."""
    (tmp_path / "features.h").write_text(
        "#undef __GLIBC_MINOR__\n#include_next <features.h>\n#undef __GLIBC_MINOR__\n#define __GLIBC_MINOR__ 42\n"
        "#undef __GLIBC_USE_ISOC23\n#define __GLIBC_USE_ISOC23 1\n"
    )
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits/mathcalls.h").write_text(
        "#include_next <bits/mathcalls.h>\n"
        + "".join(f"__MATHCALL ({name},, (_Mdouble_ __x));\n" for name in ("rsqrt", "sinpi", "cospi"))
    )
    wrapper = script(tmp_path / "g++", f'exec {compilers.find_cxx().path} -isystem {tmp_path} "$@"')
    return compilers.describe(str(wrapper))


@pytest.mark.parametrize(
    ("cards", "driver", "glibc", "version"),
    [
        ([89], (13, 0), "2.39", "13.0.2"),
        ([89], (13, 0), "2.42", "13.2.2"),
        ([120], (12, 8), "2.39", "12.9"),
        ([61], (13, 0), "2.39", "12.9"),
        ([70], (12, 2), "2.43", "12.9"),
        ([35, 89], (13, 0), "2.39", "13.0.2"),
    ],
)
def test_doctor_names_the_toolkit_that_fits(machine, cards, driver, glibc, version):
    machine(cards, driver, glibc)
    found = cuda_findings()
    assert f"assembles CUDA {version} from" in found[0].fix
    assert ["architecture 35" in finding.detail for finding in found[1:]] == [True] * (35 in cards)


@pytest.mark.parametrize(
    ("cards", "driver", "fix"), [([86], (11, 8), "Install driver 525"), ([37], (11, 4), "Install CUDA 11")]
)
def test_where_none_fits_that_is_said_before_any_download(machine, make_fork, cards, driver, fix):
    machine(cards, driver)
    assert [(finding.state, fix in finding.fix) for finding in cuda_findings()] == [("missing", True)]
    with pytest.raises(ForkctlError, match=fix):
        builder.plan(make_fork(), "cpu", Overrides(cmake={"GGML_CUDA": "ON"}))
    assert not any(bundle.folder.exists() for bundle in bundled.BUNDLES)


def test_doctor_promises_no_download_that_the_disk_cannot_hold(machine, monkeypatch):
    machine([89])
    monkeypatch.setattr(resources, "free_disk", lambda _: 5 * resources.GIB // 2)
    assert [(f.state, "2.5 GiB is free" in f.detail) for f in cuda_findings()] == [("missing", True)]


@pytest.mark.parametrize(("version", "state"), [("2.25.1", "missing"), ("2.32.0 (Apple Git-132)", "ok")])
def test_doctor_holds_git_to_its_least_version(tmp_path, monkeypatch, version, state):
    script(tmp_path / "git", f"echo 'git version {version}'")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert next(doctor.examine()).state == state


def test_a_compiler_too_new_for_the_toolkit_that_an_old_card_needs(machine, tmp_path, monkeypatch):
    machine([61])
    body = f'exec {compilers.find_cxx().path} -U__GNUC__ -D__GNUC__=15 "$@"'
    monkeypatch.setenv("CUDAHOSTCXX", str(script(tmp_path / "g++", body)))
    assert [(f.state, f.fix[:15]) for f in cuda_findings()] == [("missing", "Install g++-14,")]


def test_a_lean_build_refuses_a_cmake_that_would_fail_to_link(make_fork, tmp_path, monkeypatch):
    old = script(tmp_path / "cmake", "echo cmake version 4.0.3")
    monkeypatch.setattr(compilers, "build_tool", lambda _: old)
    overrides = Overrides(("90",), {"GGML_CUDA": "ON"}, Kernels.of(["Q8_0"], [128]))
    with pytest.raises(ForkctlError, match=r"lean build needs CMake 4\.1 or later, .* is 4\.0\.3"):
        builder.plan(make_fork(), "cpu", overrides)
    assert "lean" in [finding.topic for finding in doctor._lean()]


def test_our_own_cmake_comes_before_the_one_beside_python(tmp_path, monkeypatch):
    script(tmp_path / "cmake", "echo cmake version 3.22.1")
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compilers.build_tool("cmake").parent != tmp_path


@pytest.mark.slow
def test_where_pip_installs_does_not_matter(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_USER", "1")
    monkeypatch.setenv("PIP_PREFIX", str(tmp_path / "elsewhere"))
    wheels.unpack(["nvidia-nvml-dev==13.0.*"], tmp_path)
    assert (tmp_path / "nvidia/cu13/include/nvml.h").is_file()


@pytest.mark.slow
@pytest.mark.usefixtures("user_cache")
class TestWithTheUsualToolkit:
    @pytest.fixture
    def too_old(self, tmp_path):
        """Passes for CUDA 11.5, as Ubuntu 22.04 packages it."""
        real = assembled(bundled.BUNDLES[0])
        script(tmp_path / "bin/nvcc", "echo V11.5.119 compute_61 compute_86")
        for name in ("include", "lib"):
            (tmp_path / name).symlink_to(real.root / name)
        return cuda.Toolkit(tmp_path)

    def test_it_replaces_one_that_is_too_old_and_leaves_out_the_display_card(self, machine, too_old, caplog):
        machine([61, 89], installed=[too_old])
        recipe = builder.plan(Fork.load(ROOT), "cuda", Overrides(cmake={"GGML_OPENMP": "OFF"}))
        assert recipe.toolchain.toolkit.root == bundled.BUNDLES[0].folder
        assert recipe.options["CMAKE_CUDA_ARCHITECTURES"] == "89-real" and "--cuda-arch 61,89" in caplog.text
        assert [finding.state for finding in cuda_findings()] == ["ok", "note", "note"]

    def test_the_tracer_passes_over_an_old_cupti(self, machine, too_old):
        machine([86], installed=[too_old])
        assert "libcupti.so.13" in elf.needed(tracer.library())
        machine([86], driver=(11, 8), installed=[too_old])
        with pytest.raises(ForkctlError, match="needs CUPTI 12"):
            tracer.library()

    def test_a_clash_with_the_c_library_is_found_and_named(self, machine, with_glibc_242, monkeypatch):
        toolkit = assembled(bundled.BUNDLES[0])
        with pytest.raises(ForkctlError, match=r'does not compile against this C library.*"rsqrt"'):
            cuda.host_compiler(toolkit, with_glibc_242, None)
        machine([89], glibc="2.42", installed=[toolkit])
        monkeypatch.setenv("CXX", str(with_glibc_242.path))
        assert any("rsqrt" in finding.detail for finding in cuda_findings())


@pytest.mark.slow
@every_toolkit
@pytest.mark.usefixtures("user_cache")
@pytest.mark.timeout(3600)
class TestWithEveryToolkit:
    @pytest.mark.parametrize("bundle", bundled.BUNDLES, ids=lambda bundle: bundle.version)
    def test_what_is_known_before_the_download_is_true(self, bundle, with_glibc_242, tmp_path):
        toolkit = assembled(bundle)
        assert toolkit.missing() == [] and (toolkit.root / "EULA.txt").is_file()
        assert tuple(toolkit.architectures()) == bundle.architectures
        assert (
            f"gcc versions later than {bundle.newest_gcc} " in toolkit.find("crt/host_config.h").read_text()
        )
        (tmp_path / "a.cu").write_text(
            "#include <cmath>\n__global__ void k(float * x) { *x = rsqrtf(*x); }\n"
        )
        done = subprocess.run([toolkit.nvcc, "-ccbin", with_glibc_242.path, "-c", "a.cu"], cwd=tmp_path)
        assert (done.returncode == 0) == bundle.takes_glibc("2.42")

    def test_an_old_card_gets_cuda_12_and_its_tracer(self, machine):
        machine([61], driver=(12, 2))
        found = choice.choose(choice.Needs(("61-real",), True, compilers.find_cxx()), None, "cc")
        assert found.version.startswith("12.9.") and "libcupti.so.12" in elf.needed(tracer.library())

    @pytest.mark.parametrize("card", [61, 90])  # the first has none of the fast kernels, and the second all
    def test_the_patched_kernels_compile_with_cuda_12(self, tmp_path, card):
        source = source_tree(Fork.load(ROOT), None)
        materialize(source, tmp_path / "src")
        text = "".join(patch.whole().decode() for patch in source.patches)
        files = sorted(set(re.findall(r"^--- /dev/null\n\+\+\+ b/(\S+\.cu)$", text, re.MULTILINE)))
        flags = [
            "-std=c++17",
            f"-arch=sm_{card}",
            "-extended-lambda",
            "-DGGML_CUDA_USE_GRAPHS",
            "-Wno-deprecated-gpu-targets",
        ]
        flags += ["-Iggml/include", "-Iggml/src", "-ptx", "-o", tmp_path / "out"]
        assert files
        for file in filter(lambda file: (tmp_path / "src" / file).exists(), files):
            subprocess.run(
                [assembled(bundled.BUNDLES[-1]).nvcc, *flags, file], cwd=tmp_path / "src", check=True
            )
