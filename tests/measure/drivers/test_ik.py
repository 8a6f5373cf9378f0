"""ik_llama.cpp's layout and dialect. The stand-in prints what its llama-bench does at commit 8337e4cd."""

import json

import pytest

from forkctl.builds.binaries import Build
from forkctl.measure.drivers import server
from forkctl.measure.execute import lanes, schedule
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment

HELP = "--model --run-time-repack --cache-ram --fit -t --flash-attn <0|1>"
ROW = {
    "build_commit": "8337e4cd",
    "n_prompt": 512,
    "n_gen": 64,
    "test": "tg64@pp512",
    "samples_ns": [9, 2 * 10**9],
}


@pytest.fixture
def ik(tmp_path):
    script = f"""#!/bin/sh
case "$*" in
  --help) echo '{HELP}';;
  --version) echo 'version: 4321 (8337e4cd)';;
  *'-o json -r 2 -p 0 -n 0 -gp 512,64'*) echo '{json.dumps([ROW], indent=2)}';;
  *) exit 1;;
esac
"""
    for name in ("bin/llama-bench", "bin/llama-server", "ggml/src/libggml.so", "src/libllama.so"):
        (file := tmp_path / "ik/build" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(script)
        file.chmod(0o755)
    return tmp_path / "ik"


def experiment(ik, model, **keys):
    keys |= {"build": str(ik), "model": str(model), "depth": 512, "generate": 64, "rounds": 1}
    return Experiment(matrix.load(None, keys, on_gpu=False), None)


def test_llama_bench_times_the_generation_after_the_prompt(ik, small_gguf, tmp_path):
    folder = experiment(ik, small_gguf, driver="bench").create(tmp_path / "run", [])
    schedule.measure(folder, [lanes.Lane()])
    sample = folder.read().measurements[0].sample
    assert (sample.tokens_per_second, sample.prompt_tokens_per_second, sample.backend) == (32, None, "cpu")
    assert (sample.rows[0]["n_depth"], sample.rows[0]["n_prompt"]) == (512, 0)
    assert folder.manifest.builds[str(ik)].version == "ik_llama.cpp 4321 (8337e4cd)"
    assert any("no prompt speed" in note for note in folder.manifest.notes)


def test_the_server_gets_no_flag_that_it_reads_in_another_way(ik, small_gguf):
    command = server.command(experiment(ik, small_gguf, concurrency=2).plan()[0].jobs[0])
    assert not {"--fit", "-kvu", "-lv"} & set(command) and "-np" in command


def test_libraries_outside_bin_belong_to_the_build(ik):
    build, library = Build.open(ik, "ik"), ik / "build/ggml/src/libggml.so"
    before = (build.backend, build.has_cuda_graphs(), build.fingerprint())
    library.write_bytes(b"ggml_cuda_init\0GGML_CUDA_DISABLE_GRAPHS\0")
    assert before[:2] == ("cpu", False) and (build.backend, build.has_cuda_graphs()) == ("cuda", True)
    assert build.fingerprint() != before[2] and str(library.parent) in build.library_path().split(":")
