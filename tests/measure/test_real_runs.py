"""`forkctl run` on real llama.cpp."""

import json
import shutil

import pytest

from forkctl.runs.folder import load_run
from tests.real import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache", "cpu_build", "tiny_model")]

PAD = "LLAMA_KV_PAD_MIN"


@pytest.fixture
def run(forkctl, tmp_path):
    def run_(*words, status=0):
        quick = ["--model", "synth:tiny"] * ("--model" not in words) + ["--build", "cpu"] * (
            "--build" not in words
        )
        quick += ["--generate", 48] * ("--generate" not in words) + ["--args=-t 1"] * ("--args" not in words)
        return forkctl(
            "run",
            *quick,
            "--prompt",
            32,
            *("--rounds", 1, "--seed", 1),
            *words,
            "-o",
            tmp_path / "run",
            cwd=ROOT,
            status=status,
        )

    return run_


def test_all_drivers_on_the_fork_and_on_stock(run, forkctl, stock_build, tmp_path):
    table = run(
        "--driver",
        "server,bench,python",
        "--build",
        "cpu:stock,cpu",
        "--env",
        f"{PAD}=256,512",
        "--depth",
        740,
    )

    made = load_run(tmp_path / "run")
    cells = json.loads(forkctl("report", made.path, "--format", "json").stdout)["cells"]
    assert [(c["settings"]["build"], c["settings"]["env"][PAD]) for c in cells] == 3 * [
        ("cpu:stock", None),
        ("cpu", "256"),
        ("cpu", "512"),
    ]
    assert all(cell["status"] == "ok" and cell["tokens_per_second"] > 0 for cell in cells)
    assert [cell.baseline for cell in made.manifest.cells] == [
        None,
        "c1",
        "c1",
        None,
        "c4",
        "c4",
        None,
        "c7",
        "c7",
    ]
    assert [m.sample.pad for m in made.measurements] == 3 * [256, 256, 512]
    assert all(m.sample.prompt_tokens_per_second > 0 for m in made.measurements)
    (stream,) = made.measurements[0].sample.streams
    assert stream.start == 740 and stream.counts.tolist() == list(range(1, 49))
    assert made.measurements[0].sample.first_token_seconds == pytest.approx(
        stream.times_us[0] / 1e6, abs=1e-5
    )
    assert len(made.outputs["c1"].tokens) == len(made.outputs["c1"].candidates) == 64
    assert made.outputs["c1"].tokens == made.outputs["c2"].tokens
    some = json.loads(forkctl("report", made.path, "--format", "json", "--cells", "c6").stdout)["cells"]
    assert some == [cells[3], cells[5]]
    assert "synthetic" in table.stdout and "cpu:stock does not read" in table.stdout


def test_concurrent_streams_and_turns(run, tmp_path):
    run("--concurrency", "1,6", "--turns", 3, "--depth", 100, "--no-check-output")
    alone, together = (m.sample for m in load_run(tmp_path / "run").measurements)
    assert [stream.start for stream in alone.streams] == [100, 180, 260]
    assert [stream.start for stream in together.streams] == 6 * [100, 180, 260]
    assert together.tokens_per_second > 0


def test_a_build_made_by_somebody_else(run, conda_build, tmp_path):
    run("--driver", "server,bench", "--build", conda_build, "--args", "-t 1 -fa on")
    made = load_run(tmp_path / "run")
    assert all(m.sample for m in made.measurements) and made.outputs["c1"].tokens
    assert made.measurements[1].sample.rows[0]["flash_attn"], "this version reads `-fa on` as off"


def test_real_weights(run, real_model, tmp_path):
    table = run("--model", real_model, "--driver", "server,bench", "--generate", 16)
    made = load_run(tmp_path / "run")
    assert all(m.sample for m in made.measurements)
    assert " the " in made.outputs["c1"].text and "synthetic" not in table.stdout


def test_the_output_check_flags_a_setting_that_breaks_the_model(run, real_model):
    table = run(
        "--model", real_model, "--generate", 4, "--args", "-t 1", "--args", "-t 1 --rope-freq-base 1.5"
    )
    assert "WRONG OUTPUT" in table.stdout


def test_a_cell_that_the_server_rejects_fails_alone(run, tmp_path):
    table = run("--args", "-t 1", "--args", "-t 1 -ctk q9_9", status=1)
    assert "q9_9" in table.stdout
    assert [bool(m.sample) for m in load_run(tmp_path / "run").measurements] == [True, False]


def test_paths_are_relative_to_the_matrix(forkctl, cpu_build, tiny_model, tmp_path):
    folder = tmp_path / "my földer"
    shutil.copytree(cpu_build.bin_dir, folder / "the bin", symlinks=True)
    shutil.copy(tiny_model, folder / "mödel 1.gguf")
    (folder / "letters.gbnf").write_text("root ::= [a-z ]{900}\n")
    (folder / "m.yaml").write_text(
        "model: mödel 1.gguf\nbuild: the bin\ngenerate: 8\nrounds: 1\nargs: -t 1 --grammar-file letters.gbnf\n"
    )
    forkctl("run", folder / "m.yaml", "-o", "run", cwd=tmp_path)
    assert load_run(tmp_path / "run").measurements[0].sample


def test_dry_run_shows_the_commands_and_leaves_nothing(run, tmp_path):
    lines = run("--dry-run", "--env", f"{PAD}=256,4k", "--driver", "server").stdout.splitlines()
    assert lines[3].split()[0] == f"{PAD}=4096" and "/llama-server -m " in lines[3]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env", "LLAMA_KV_PAD_MN=256,512"], f"Did you mean `{PAD}`"),
        (["--env", "GGML_CUDA_FORCE_MMQ=1"], "it is a compile option"),
        (["--build", "cpu:stock", "--env", f"{PAD}=256,512"], "comes with the fork's patches"),
        (["--env", "LLAMA_KV_ROWS_DISABLE=0,1"], "`LLAMA_KV_ROWS_DISABLE: [null, 1]`"),
        (["--env", "GGML_CUDA_DISABLE_GRAPHS=0,1"], "0 too"),
        (["--graphs", "on,off"], "has CUDA graphs"),
        (["--driver", "bench", "--generate", 128, "--env", f"{PAD}=256,4096"], "to the same thing"),
        (["--driver", "bench", "--depth", 600, "--env", f"{PAD}=256,512"], "`-fitc 1024`"),
        (["--driver", "bench", "--env", "LLAMA_ARG_THREADS=1,2"], "only llama-server reads"),
        (["--env", f"{PAD}=300,500"], "both round up to 512"),
        (["--args", "", "--args", "--backend-samplin"], "Did you mean `--backend-sampling`"),
        (["--args", "--host 127.0.0.1"], "sets itself"),
        (["--depth", "4,096"], "without separators"),
        (["--depth", "200k"], "tokens of context"),
        (["--model", ROOT / "README.md"], "not a GGUF file"),
        (["--build", "cpuu"], "Did you mean `cpu`"),
    ],
    ids=lambda value: value if isinstance(value, str) else None,
)
def test_an_experiment_that_cannot_answer_is_refused(run, stock_build, tmp_path, words, message):
    assert message in run(*words, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_typo_is_refused_from_the_source_before_any_compiling(run):
    unbuilt = ["-D", "GGML_OPENMP=OFF", "--dry-run", "--env"]
    assert f"Did you mean `{PAD}`" in run(*unbuilt, "LLAMA_KVPAD_MIN=512", status=2).stderr
    assert "compile option" in run(*unbuilt, "GGML_LLAMAFILE=0", status=2).stderr
    assert "has to be built first" in run(*unbuilt, f"{PAD}=512").stdout
    assert "has to be built first" in run(*unbuilt, "GGML_SCHED_DEBUG=1").stdout
    assert "GGML_VK_PERF_LOGGER" in run(*unbuilt, "GGML_VK_PERF_LOGGER=1", status=2).stderr


def test_force_runs_it_and_the_report_says_so(run):
    assert "Run with --force" in run("--env", "LLAMA_NOTHING=1", "--force", "--no-check-output").stdout
