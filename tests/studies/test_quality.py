import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from forkctl.errors import InputError
from forkctl.measure.child import CellError
from forkctl.measure.execute.greedy import bundled_text
from forkctl.measure.job import Job
from forkctl.models.header import Header
from forkctl.studies.quality import reach
from forkctl.studies.quality.dump import Dump, ends_before_the_text
from forkctl.studies.quality.sample import TextSample
from tests.real import ROOT
from tests.stats.runs import cell as cell_of

TEXT = "Un café, s'il vous plaît.\n" * 8


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r")),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "a").write_bytes(saved)
    assert TextSample.read(tmp_path / "a", context=16).text == TEXT


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "too little"),
        (b" \n" * 99, "too little"),
        (TEXT.encode("utf-16")[:-1], "damaged"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        (b"GGUF\0" * 99, "not UTF-8"),
    ],
)
def test_a_bad_text_is_refused(saved, message, tmp_path):
    (tmp_path / "a").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        TextSample.read(tmp_path / "a", context=16)


def test_a_build_without_the_program_is_refused_before_a_run_is_made(
    forkctl, faulty_build, small_gguf, tmp_path
):
    words = ["--build", faulty_build, "--model", small_gguf, "-o", tmp_path / "run"]
    assert "has no llama-perplexity" in forkctl("quality", *words, cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_figures_are_those_of_upstreams_own_comparison(cpu_build, tiny_model, tmp_path):
    (tmp_path / "text").write_text(bundled_text())

    def score(dump, *flags):
        command = [cpu_build.program("llama-perplexity"), "-m", tiny_model, "-f", "text", "-t", "1"]
        command += ["-c", "128", "-b", "128", "--chunks", "2", "--kl-divergence-base", dump, *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    score("base")
    score("other", "--rope-freq-base", "50")
    # llama-perplexity does not flush its log, so on a busy machine it can exit before the summary is out.
    logs = (score("base", "--rope-freq-base", "50", "--kl-divergence") for _ in range(20))
    theirs = next(log for log in logs if "Same top p:" in log)
    base, other = (Dump.read(tmp_path / name) for name in ("base", "other"))
    ours = other.against(base)
    assert ours.kl == pytest.approx(float(re.search(r"Mean +KLD: +(\S+)", theirs)[1]), rel=0.01)
    assert 100 * ours.same_top == pytest.approx(float(re.search(r"Same top p: +(\S+)", theirs)[1]), abs=0.01)
    assert ours.perplexity == pytest.approx(float(re.search(r"Mean PPL\(Q\) +: +(\S+)", theirs)[1]), rel=1e-3)
    assert ours.kl > 0.01 and base.against(base).identical

    score("short", "-c", "8192")
    assert ends_before_the_text(tmp_path / "short")
    assert not ends_before_the_text(tmp_path / "base") and not ends_before_the_text(tmp_path / "absent")

    (tmp_path / "cut").write_bytes((tmp_path / "base").read_bytes()[:-2])
    with pytest.raises(CellError, match="only some"):
        Dump.read(tmp_path / "cut")
    base.ranges[3, 1] = np.nan
    assert base.against(other).kl is None


@pytest.fixture
def command(forkctl, user_cache, cpu_build):
    return lambda *words, status=0: forkctl(*words, cwd=ROOT, status=status)


@pytest.mark.slow
def test_the_fork_is_identical_to_stock_and_one_bad_cell_spoils_no_other(command, stock_build, tmp_path):
    words = ["--model", "synth:tiny", "--build", "cpu:stock,cpu", "--context", 64, "--format", "json"]
    words += ["--args=-t 1", "--args=-t 1 -np 2 -b 96", "--args=-t 1 -fa off -ctv q8_0", "--force"]
    done = command("quality", *words, "-o", tmp_path / "run", status=1)
    cells = json.loads(done.stdout)["cells"]
    for build in ("cpu:stock", "cpu"):
        plain, serving, broken = (c["quality"] for c in cells if c["settings"]["build"] == build)
        assert (plain["verdict"], plain["kl"], plain["same_top"]) == ("identical", 0, 1)
        assert (serving["verdict"], serving["left_out"]) == ("identical", ["-np"])
        assert broken["verdict"] is None and "logs/quality-" in broken["failure"]
    assert "batch_size=1," in (tmp_path / "run/logs/quality-c1-decode.log").read_text()


@pytest.mark.slow
def test_a_wrong_rope_base_is_not_called_harmless(command, real_model, tmp_path):
    words = ["--model", real_model, "--build", "cpu", "--generate", 4, "--prompt", 0, "--rounds", 1]
    words += ["--args=-t 1", "--args=-t 1 -fa off", "--args=-t 1 --rope-freq-base 10000"]
    command("run", *words, "--seed", 1, "-o", tmp_path / "run", status=None)
    quick = json.loads(command("report", tmp_path / "run", "--format", "json").stdout)["cells"]
    assert [cell["output"]["flagged"] for cell in quick] == [False, False, True]

    done = command("quality", tmp_path / "run", "--context", 96, "--chunks", 1, "--format", "json", status=1)
    base, harmless, rope = (cell["quality"] for cell in json.loads(done.stdout)["cells"])
    assert [base["verdict"], harmless["verdict"], rope["verdict"]] == ["identical", "equivalent", "worse"]
    assert rope["decode"]["verdict"] == rope["batch"]["verdict"] == "worse" and "c3 is worse" in done.stderr
    assert 5 < base["perplexity"] < 40 and rope["same_top"] < 1


def job(*args, env=None, window=0, trained=32768):
    metadata = {
        "general.architecture": "a",
        "a.context_length": trained,
        "a.attention.sliding_window": window,
    }
    settings = cell_of("a", args=args, env=env or {}).settings
    return Job(settings, SimpleNamespace(backend="cpu"), Path(), header=Header(metadata, ()))


@pytest.mark.parametrize(
    ("own", "context"),
    [
        (job(), 512),
        (job("-ub", "2048"), 2048),
        (job("-ub", "4096"), 2048),  # llama.cpp cuts it down to the batch
        (job("-ub", "4096", "-b", "4096"), 4096),
        (job(env={"LLAMA_ARG_UBATCH": "1024"}), 1024),
        (job(env={"LLAMA_KV_PAD_MIN": "1024"}), 1280),
        (job("-ctv", "q8_0"), 4096),
        (job("-ctv", "q8_0", trained=2048), 2048),
        (job(window=1024), 1792),
        (job(window=262144), 512),
    ],
)
def test_the_context_brings_every_setting_into_force(own, context):
    assert reach.context([job(), own]) == context
    assert reach.out_of_reach(own, job(), context) == []


def test_a_context_that_is_too_short_for_a_setting_says_so():
    assert reach.out_of_reach(job("-ub", "2048"), job(), 512) == ["the micro-batch"]
    assert reach.out_of_reach(job(env={"LLAMA_KV_PAD_MIN": "4096"}), job(), 512) == ["the pad"]


def test_the_bundled_text_grows_to_any_context_and_keeps_its_beginning():
    text = TextSample.read().cut(8192).text
    assert text.startswith(bundled_text()) and len(text.split()) > 2 * 8192


@pytest.mark.slow
def test_only_what_was_in_force_gets_a_verdict_and_a_failed_check_keeps_it(command, tmp_path):
    def verdicts(*words):
        cells = json.loads(command("quality", *words, "--format", "json", status=1).stdout)["cells"]
        return [cell["quality"]["verdict"] for cell in cells]

    settings = ["", "-ub 1024", "--top-k 1", "--rope-freq-base 100"]
    words = ["--model", "synth:tiny", "--build", "cpu", *(f"--args=-t 1 {each}" for each in settings)]
    base, batch, sampler, rope = verdicts(*words, "--chunks", 1, "-o", tmp_path / "run")
    assert (base, sampler, rope) == ("identical", None, "worse") and batch in ("identical", "equivalent")
    assert "n_ctx=1024, batch_size=1024" in (tmp_path / "run/logs/quality-c2-batch.log").read_text()

    (tmp_path / "short").write_text("the " * 300)
    assert verdicts(tmp_path / "run", "--text", tmp_path / "short") == [base, batch, sampler, rope]
