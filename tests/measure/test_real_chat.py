"""Real prompts and a running server, on real llama.cpp."""

import pytest

from forkctl.measure.drivers import _client
from forkctl.runs.folder import load_run
from tests.real import ROOT, serve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache")]


@pytest.fixture
def run(forkctl, cpu_build, tmp_path):
    def run_(*words, status=0):
        words = (*words, "--build", cpu_build.bin_dir, "--rounds", 1, "--args=-t 1", "--no-check-output")
        forkctl("run", *words, "--seed", 1, "-o", tmp_path / "run", cwd=ROOT, status=status)
        return load_run(tmp_path / "run").measurements

    return run_


def test_the_chat_matrix_drafts_from_a_prompt_that_is_quoted(run, real_model, tmp_path):
    text = "The ferry leaves the north quay at seven, calls at both islands, and is back before the market closes."
    (tmp_path / "p.txt").write_text(f"Repeat this sentence word for word, twice: {text} {text}")
    plain, drafting = run(
        *("chat", "--model", real_model, "--prompts", tmp_path / "p.txt", "--requests", 1, "--generate", 40),
        *("--request", "temperature=0"),
    )
    expected = {
        "generation",
        "prompt",
        "ttft",
        "token_p99",
        "load_time",
        "peak_ram",
        "request",
        "stream_speed",
        "cached",
    }
    assert plain.metrics.keys() == expected and drafting.metrics.keys() == expected | {
        "acceptance",
        "tokens_per_round",
    }
    assert plain.metrics["peak_ram"] > real_model.stat().st_size / 2**20 and plain.sample.backend == "cpu"
    assert plain.sample.streams[0].start > len(2 * text.split()) + 20, "the template's own text counts"


def test_a_running_llama_server_and_a_started_one_share_the_clients_clock(
    run, cpu_build, tiny_model, tmp_path
):
    with serve(cpu_build, tiny_model, tmp_path, "-c", "4096") as (_, process):
        url = f"http://127.0.0.1:{process.wait_for(_client.LISTENING)[1]}"
        found = run("--build", url, "--model", tiny_model, "--generate", 64, "--prompt", 0, "--depth", 200)
    assert [m.sample.clock for m in found] == ["client", "client"]
    running, started = (m.sample.streams[0] for m in found)
    assert running.counts[-1] == started.counts[-1] == 64
    assert running.start == pytest.approx(started.start, abs=12) and started.start > 160


def test_a_prompt_that_overflows_only_as_tokens_fails_its_own_cell(run, tiny_model, tmp_path):
    (tmp_path / "p.txt").write_text(2000 * "qzx")
    short, roomy = run(
        *("--model", tiny_model, "--prompts", tmp_path / "p.txt", "--generate", 8, "--flag", "c=256,8192"),
        status=1,
    )
    assert "context" in short.failure and roomy.sample


def test_the_agent_set_is_read_once_but_for_its_edit(run, tiny_model):
    (found,) = run("--model", tiny_model, "--prompts", "agent", "--generate", 4, "--requests", 1)
    lengths = [stream.start for stream in found.sample.streams]
    assert len(lengths) == 8 and 0.65 < found.metrics["cached"] < 1 - lengths[-1] / sum(lengths)


def test_a_talkative_server_leaves_no_prompt_in_the_run(run, tiny_model, tmp_path):
    (tmp_path / "p.txt").write_text("Xylophone lessons are my secret.")
    run("--model", tiny_model, "--prompts", tmp_path / "p.txt", "--generate", 8, "--flag", "lv=5")
    stored = "".join(file.read_text() for file in (tmp_path / "run").rglob("*.*"))
    assert "ylophone" not in stored and "prompt eval time" in stored


def test_a_round_of_forced_drafts_yields_what_was_forced(run, tiny_model):
    drafting = (f"md={tiny_model}", "spec-draft-n-max=3", "spec-draft-p-min=0", "spec-synth-len=3.0")
    (found,) = run(
        "--model", tiny_model, "--generate", 400, "--prompt", 0, *(f"--flag={each}" for each in drafting)
    )
    assert found.metrics["tokens_per_round"] == pytest.approx(3, abs=0.35)


@pytest.mark.parametrize("learns", [True, False])
def test_a_running_server_that_learns_its_drafts_is_not_measured(
    forkctl, cpu_build, tiny_model, tmp_path, learns
):
    drafts = ["ngram-mod"] if learns else ["draft-simple", "-md", tiny_model, "--spec-draft-p-min", "0"]
    with serve(cpu_build, tiny_model, tmp_path, "-c", "4096", "--spec-type", *drafts) as (client, process):
        url = f"http://127.0.0.1:{process.wait_for(_client.LISTENING)[1]}"
        # One token over and over is sure to be drafted, and would hide what is learnt if the check used it too.
        loop = f"logit_bias=[[{client.tokenize('a')[-1]}, 100]]"
        words = ("--generate", 300, "--prompt", 0, "--request", loop, "--rounds", 2, "--no-check-output")
        result = forkctl("run", "--build", url, *words, "-o", tmp_path / "run", status=int(learns))
    assert ("drafts from its earlier answers" in result.stderr) == learns
    assert learns or "acceptance" in load_run(tmp_path / "run").measurements[0].metrics
