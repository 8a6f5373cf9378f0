"""The real CUDA toolkit, from NVIDIA's wheels, on a machine that needs no GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from forkctl.builds import builder, elf
from forkctl.builds.lean import overlay
from forkctl.builds.lean.kernels import Kernels
from forkctl.builds.recipe import Overrides
from forkctl.builds.toolchain import bundled, compilers, cuda
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.host import confinement, gpu
from forkctl.series.source import materialize, source_tree
from forkctl.studies.profile import tracer
from forkctl.studies.serve import programs
from tests.builds.history import History
from tests.real import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache")]

KERNELS = Kernels.of(["Q8_0"], [128])


@pytest.fixture(scope="module")
def toolkit():
    return cuda.Toolkit(bundled.BUNDLES[0].assemble(compilers.find_cc(compilers.find_cxx()).path))


def test_the_assembled_toolkit_links_a_program_that_will_load_the_real_driver(toolkit, tmp_path):
    assert toolkit.missing() == []
    (tmp_path / "a.cu").write_text(
        "#include <cuda.h>\n__global__ void k() {}\nint main() { return cuInit(0); }\n"
    )
    stubs = toolkit.find("libcuda.so").parent
    subprocess.run(
        [toolkit.nvcc, "-arch=sm_90", "a.cu", f"-L{stubs}", "-lcuda", "-lcublas"], cwd=tmp_path, check=True
    )
    assert "libcuda.so.1" in elf.needed(tmp_path / "a.out")


def test_the_tracer_compiles(toolkit):
    library = tracer.library()
    assert elf.contains(library, b"InitializeInjection") and any(
        "cupti" in name for name in elf.needed(library)
    )


def test_an_unknown_architecture_and_an_old_driver(toolkit, monkeypatch):
    with pytest.raises(InputError, match=r"does not know the architecture 61-real.\nChoose from 75,"):
        cuda.check(toolkit, toolkit.version(), ["90-real", "61-real"])
    monkeypatch.setattr(gpu, "devices", lambda: ["a card"])
    monkeypatch.setattr(gpu, "driver_cuda_version", lambda: (12, 4))
    with pytest.raises(ForkctlError, match=r"up to 12\.4.*\nInstall driver 580"):
        cuda.check(toolkit, toolkit.version(), ["90-real"])


def test_a_host_compiler_too_new_for_nvcc(toolkit, tmp_path, monkeypatch):
    real = compilers.find_cxx().path
    (tmp_path / "g++").write_text(f'#!/bin/sh\nexec {real} -U__GNUC__ -D__GNUC__=99 "$@"\n')
    (tmp_path / "g++").chmod(0o755)
    too_new = compilers.describe(str(tmp_path / "g++"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ForkctlError, match=r"unsupported GNU version.*\nInstall g\+\+-\d+"):
        cuda.host_compiler(toolkit, too_new, None)
    (tmp_path / "g++-12").symlink_to(real)
    assert cuda.host_compiler(toolkit, too_new, None).path.name == "g++-12"


@pytest.fixture(scope="module")
def lean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lean")
    materialize(source_tree(Fork.load(ROOT), ()), folder / "src")
    overlay.write(folder / "src", folder / "lean", KERNELS)
    return folder


def test_a_lean_overlay_keeps_just_the_needed_kernels(lean):
    code = "".join(file.read_text() for file in (lean / "lean").glob("*.cu"))
    assert re.findall(r"DECL_MMQ_CASE\w*\((\w+)", code) == ["GGML_TYPE_Q8_0"]
    assert re.findall(r"mul_mat_vec_q_switch_ncols_dst<(\w+)>", code) == ["GGML_TYPE_Q8_0"]
    assert set(re.findall(r"DECL_FATTN_\w+\( *(\d+)", code)) == {"128"}
    assert code.count('#include "lean.h"') == 5, "upstream has outgrown a pattern"
    merged = set(re.findall(r'#include "(.+\.cu)"', code))
    assert len(merged) > 40 and merged < set((lean / "lean/replaced.txt").read_text().split())


def test_the_guard_names_what_is_missing(lean, stock_build):
    sources = [Path(__file__).with_name("lean_harness.cpp"), "lean/lean.cpp"]
    flags = ["-Ilean", "-Isrc/ggml/include", f"-L{stock_build.bin_dir}", "-lggml-base"]
    subprocess.run([compilers.find_cxx().path, *sources, *flags], cwd=lean, check=True)

    def answer(*words):
        return subprocess.check_output(
            [lean / "a.out", *words], env={"LD_LIBRARY_PATH": stock_build.bin_dir}, text=True
        )

    assert answer("q8_0", "128", "f16") == "accepted\n"
    assert "no kernels for tensor type Q4_K" in answer("q4_K", "128", "f16")
    assert "no kernels for head size 64" in answer("q8_0", "64", "f16")
    assert "no kernels for KV cache type Q8_0" in answer("q8_0", "128", "q8_0")


@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not os.environ.get("TEST_CUDA_BUILD"), reason="20 minutes on two cores: set TEST_CUDA_BUILD=1"
)
def test_a_lean_build_and_its_stock_twin_share_their_kernels():
    overrides = Overrides(("90",), lean=Kernels.of(["Q4_0", "Q8_0"], [128]))
    fork, stock = (builder.obtain(Fork.load(ROOT), name, overrides) for name in ("cuda", "cuda:stock"))
    assert (fork.label, stock.label) == ("cuda (lean)", "cuda:stock (lean)")
    assert fork.has_cuda_graphs() and stock.has_cuda_graphs()
    (library,) = stock.libraries("libggml-cuda.so")
    assert "libcuda.so.1" in elf.needed(library) and elf.search_path(library) == ["$ORIGIN"]
    undefined = subprocess.check_output(["nm", "-DCu", library], text=True)
    assert "_case<" not in undefined and "mul_mat_f_cuda<" not in undefined


@pytest.mark.skipif(bool(confinement.obstacle()), reason="this system cannot confine")
def test_a_ref_compiles_cuda_while_confined_and_serve_finds_it(toolkit, make_fork, tmp_path, monkeypatch):
    """The project has no ggml-cuda to make lean, so `serve` must fall back on a full build."""
    monkeypatch.setenv("FORKCTL_CACHE_DIR", str(tmp_path / "cache"))
    options = f"GGML_CUDA: on, GGML_CUDA_GRAPHS: off, CUDAToolkit_ROOT: '{toolkit.root}'"
    fork = make_fork(cuda=f"targets: [llama-server, ggml-cuda]\ncmake: {{{options}}}\n")
    upstream = History(tmp_path / "upstream")
    script = (upstream.path / "CMakeLists.txt").read_text()
    script += "enable_language(CUDA)\nadd_library(ggml-cuda SHARED k.cu)\n"
    upstream.branch("idea", {"CMakeLists.txt": script, "k.cu": "__global__ void my_kernel() {}\n"})
    monkeypatch.setattr(gpu, "devices", lambda: [gpu.Device(0, "GPU-0", "H200", (9, 0), 0, None, None)])

    source = programs.choose(fork, "cuda:stock@idea", Overrides())
    build = source.obtain(KERNELS, with_ui=False)
    assert build.foreign and elf.contains(build.bin_dir / "libggml-cuda.so", b"my_kernel")
    assert source.at_hand(KERNELS) == [build]
    monkeypatch.setattr(gpu, "devices", lambda: [gpu.Device(0, "GPU-0", "RTX 3090", (8, 6), 0, None, None)])
    assert source.at_hand(KERNELS) == []
