"""What the releases stored still opens whole.

Release 0.2.0 made what is in format1/0.2.0/, and 0.1.0 the rest. Paths were changed, and logs and some rounds removed.
"""

import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import forkctl
from forkctl.builds.profiles import load_profile
from forkctl.measure.traffic import files
from forkctl.series import upgrade
from forkctl.series.apply import apply
from forkctl.series.export import export
from forkctl.studies.review.page import evidence
from forkctl.studies.review.record import Review
from tests.series.world import files_of, git

STORED = Path(__file__).with_name("format1")
SECOND_HEAD = "86d3753a19e155bc8783ef974929ca8316c51095"  # what 0.2.0 itself makes of its fork


@pytest.fixture
def fork(tmp_path):
    """The stored fork, beside its upstream with the commit that it pins."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    author = {"NAME": "forkctl", "EMAIL": "forkctl@example.org", "DATE": "2026-01-01T00:00:00Z"}
    env = {f"GIT_{who}_{key}": value for who in ("AUTHOR", "COMMITTER") for key, value in author.items()}
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "upstream"]):
        subprocess.run([shutil.which("git"), *words], cwd=tmp_path / "upstream", env=env, check=True)
    return forkctl.Fork.load(tmp_path / "fork")


def test_the_fork_and_its_series(fork):
    assert len(apply(fork).state.entries) == 2
    assert "echo fork" in (fork.checkout / "llama-server").read_text()
    assert (fork.checkout / "NOTES").exists()
    assert (fork.default_matrices.gpu, fork.default_matrices.cpu) == ("pad-graphs", "cpu")
    assert fork.variables["LLAMA_KV_PAD_MIN"].kind == "pad"


@pytest.fixture
def second(fork):
    """The fork of 0.2.0, which has the same upstream."""
    return forkctl.Fork.load(
        fork.root.with_name("0.2.0").joinpath("fork").rename(fork.root.with_name("second"))
    )


def test_the_second_releases_series_gives_the_commits_that_it_gave(second):
    stored = files_of(second.patches_dir)
    assert apply(second).state.head == SECOND_HEAD
    assert not export(second).changes and files_of(second.patches_dir) == stored
    assert (second.name, second.default_matrices.cpu) == ("mine", "stock-cpu")
    assert {name: variable.kind for name, variable in second.variables.items()} == {
        "MY_PAD": "pad",
        "MY_SWITCH": "switch",
    }


def test_the_second_releases_profiles_and_matrices_mean_what_they_meant(second):
    profiles = {file.stem: load_profile(second, file.stem) for file in second.profiles_dir.glob("*.yaml")}
    assert (profiles["mine"].patches, profiles["mine"].targets) == (("add-a-kernel",), ("llama-server",))
    assert profiles["release"].web_ui and "test-backend-ops" in profiles["cuda-test"].targets
    meant = json.loads((STORED / "0.2.0/matrices.json").read_text())
    assert {
        name: forkctl.load_matrix(second.matrices_dir / name, {}, False, second.variables).resolved()
        for name in meant
    } == meant


def test_the_second_releases_fork_upgrades_with_its_patches_and_variables(second):
    stored = files_of(second.patches_dir)
    upgrade.start(second)
    now = forkctl.Fork.load(second.root)
    assert (now.format, now.name, now.upstream, now.variables) == (
        2,
        "mine",
        second.upstream,
        second.variables,
    )
    assert files_of(second.patches_dir) == stored
    assert git(second.checkout, "rev-parse", "HEAD") == SECOND_HEAD


@pytest.mark.parametrize("name", ["script", "release"])
def test_a_profile(name):
    assert "llama-server" in load_profile(forkctl.Fork.load(STORED / "fork"), name).targets


def test_a_matrix_means_what_it_meant():
    loaded = forkctl.load_matrix(STORED / "fork/matrices/all-keys.yaml", {}, on_gpu=False)
    assert loaded.resolved() == json.loads((STORED / "run/manifest.json").read_text())["matrix"]
    assert forkctl.load_matrix(STORED / "fork/matrices/pad-graphs-bench.yaml", {}, on_gpu=True).size == 12


def lost(old, new, path=""):
    """The places at which `new` lacks a key of `old`, or has another number or another kind of value."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key, ...), f"{path}.{key}")]
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and not path.endswith("notes")
        and len(old) == len(new)
    ):
        return [place for pair in zip(old, new, strict=True) for place in lost(*pair, path)]
    if isinstance(old, float):
        return [] if new == pytest.approx(old) else [path]
    # The run still has the host's name, which a report leaves out. What is recommended follows today's rule.
    if path.endswith((".host", ".device", "recommendations.cell", "recommendations.usage")):
        return [path] if new is ... else []
    is_prose = path.endswith(("notes", "text", "description", "detail"))
    return [] if old == new or (is_prose and type(old) is type(new)) else [path]


@pytest.mark.parametrize(
    ("run", "report"),
    [("run", "report.json"), ("0.2.0/run", "0.2.0/run.json"), ("0.2.0/tune", "0.2.0/tune.json")],
)
def test_a_run_gives_every_key_and_figure_that_it_gave(run, report):
    summary = forkctl.summarize(forkctl.load_run(STORED / run))
    assert lost(json.loads((STORED / report).read_text()), json.loads(forkctl.render(summary, "json"))) == []


@pytest.mark.parametrize(("run", "report"), [("run", "report.csv"), ("0.2.0/run", "0.2.0/run.csv")])
def test_the_columns_keep_their_places(run, report):
    new = forkctl.render(forkctl.summarize(forkctl.load_run(STORED / run)), "csv")
    old_columns = next(csv.reader(io.StringIO((STORED / report).read_text())))
    assert next(csv.reader(io.StringIO(new)))[: len(old_columns)] == old_columns


def test_what_the_second_release_added():
    stored = STORED / "0.2.0"
    loaded = forkctl.load_matrix(stored / "matrix.yaml", {}, on_gpu=False)
    assert loaded.resolved() == json.loads((stored / "run/manifest.json").read_text())["matrix"]
    (prompts,) = (found.requests for found in files.of_run(forkctl.RunFolder.open(stored / "run")).values())
    assert [prompt.messages[-1]["content"] for prompt in prompts] == ["Name a river.", "Name a town."]
    page = evidence(forkctl.load_run(stored / "review"), Review.read(stored / "review"))
    assert page.exit_status == 3 and "generation speed -5.8%" in page.markdown


def test_a_measurement_gains_named_metrics():
    first = forkctl.load_run(STORED / "run").measurements[0]
    stored = json.loads((STORED / "run/measurements/0000-c1.json").read_text())["sample"]
    assert first.metrics.keys() == {"generation", "prompt", "ttft", "token_p99"}
    assert first.metrics["generation"] == stored["tokens_per_second"]
    assert first.metrics["ttft"] == pytest.approx(1000 * stored["first_token_seconds"])
