import json

import numpy as np
import pytest
from scipy import stats

from forkctl.errors import InputError
from forkctl.stats import intervals
from forkctl.stats.summary import summarize
from forkctl.studies.compare.changes import compare
from forkctl.studies.compare.page import FORMATS
from forkctl.studies.pages import render as render_run
from tests.stats.runs import MACHINE, cell, measurement, run_of, run_with, save
from tests.studies.compare.test_llama_bench import as_csv, as_jsonl, as_markdown, row


@pytest.fixture
def files(tmp_path):
    def write(*texts):
        paths = [tmp_path / name for name in ("old", "new")]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return paths

    return write


def result(old, new, **options):
    return json.loads(FORMATS["json"](compare(old, new, **options)))


def test_runs_are_compared_cell_by_cell_with_welchs_interval(tmp_path):
    old, new = [100, 103, 98, 101], [111, 108, 115]
    found = result(
        save(run_with({"a": old, "gone": old}), tmp_path / "old"),
        save(run_with({"a": new}, machine=MACHINE.model_copy(update={"driver": "590"})), tmp_path / "new"),
    )
    (test,) = found["tests"]
    expected = stats.ttest_ind(np.log(new), np.log(old), equal_var=False)
    assert [test["low"], test["high"]] == pytest.approx(
        np.exp(expected.confidence_interval(1 - intervals.ERROR_RATE))
    )
    assert (test["verdict"], test["settings"], test["one_process"]) == ("faster", "CELL=a", False)
    assert [caveat.split()[0] for caveat in found["caveats"]] == ["Different", "Unpaired:", "Only"]
    assert "driver: 580.1 -> 590" in found["caveats"][0]


def test_what_changed_between_runs_does_not_keep_cells_apart(tmp_path):
    def run(name, **settings):
        return save(run_of([cell("a", **settings)], [measurement("a", 0, 100)]), tmp_path / name)

    (test,) = result(run("old", build="cuda:stock", env={}), run("new", env={"PAD": "4096"}))["tests"]
    assert test["differences"] == "build: cuda:stock -> cuda; PAD: (not set) -> 4096"


def test_drivers_are_never_compared(tmp_path):
    runs = [run_of([cell("a", driver=driver)], [measurement("a", 0, 100)]) for driver in ("server", "bench")]
    with pytest.raises(InputError, match="no test in common"):
        compare(save(runs[0], tmp_path / "old"), save(runs[1], tmp_path / "new"))


def test_one_process_with_steady_repetitions_does_not_settle_a_few_percent(files):
    paths = files(as_jsonl([row(times=[1030_000_000] * 5)]), as_jsonl([row(times=[10**9] * 5)]))
    found = result(*paths)
    assert (found["tests"][0]["ratio"], found["tests"][0]["verdict"]) == (pytest.approx(1.03), "undecided")
    assert any(caveat.startswith("One process") for caveat in found["caveats"])
    assert result(*paths, noise=0.002)["tests"][0]["verdict"] == "faster"


def test_repeated_rows_are_processes(files):
    old, new = (as_jsonl([row(times=[time + i * 10**6]) for i in range(4)]) for time in (10**9, 103 * 10**7))
    (test,) = result(*files(old, new))["tests"]
    assert (test["old_processes"], test["one_process"], test["verdict"]) == (4, False, "slower")


def test_swept_settings_are_matched_across_formats_and_builds(files):
    old = [row(n_threads=4, times=[4 * 10**9]), row(n_threads=8, times=[2 * 10**9]), row(n_threads=16)]
    new = [row(n_threads=threads, build_commit="def5678") for threads in (8, 4)]
    found = result(*files(as_jsonl(old), as_csv(new)))
    assert [
        (t["settings"], t["ratio"], t["differences"], t["different_machines"]) for t in found["tests"]
    ] == [
        ("n_threads=4", pytest.approx(4), "build_commit: abc1234 -> def5678", False),
        ("n_threads=8", pytest.approx(2), "build_commit: abc1234 -> def5678", False),
    ]
    assert "with other settings" in found["caveats"][-1]


def test_markdown_does_not_say_which_machine(files):
    found = result(*files(as_jsonl([row()]), as_markdown([row()])))
    assert found["tests"][0]["different_machines"] is None
    assert "not recorded" in found["caveats"][0]
    assert "mean of rates" in found["caveats"][-1]


def test_a_runs_own_llama_bench_report_can_be_compared(files):
    runs = run_with({"a": [100, 101], "b": [50, 51]}), run_with({"b": [100, 102], "a": [100, 101]})
    tests = result(*files(*(render_run(summarize(run), "llama-bench") for run in runs)))["tests"]
    assert {test["settings"]: test["ratio"] for test in tests} == pytest.approx({"CELL=a": 1, "CELL=b": 2})


@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[pytest.mark.slow] * (f == "html")) for f in FORMATS]
)
def test_every_format_gives_the_speed_and_the_weakness(files, format):
    rows = [row(model="<b>|model", times=[10**9])]
    text = FORMATS[format](compare(*files(as_jsonl(rows), as_jsonl(rows))))
    assert "128.0" in text
    assert "one_process" in text or "One process" in text
    assert format in ("table", "csv", "json") or "<b>|" not in text


@pytest.mark.slow
def test_the_command(forkctl, files, tmp_path):
    old, new = files(as_jsonl([row(times=[2 * 10**9])]), as_csv([row()]))
    assert "+100.0%" in forkctl("compare", old, new).stdout
    assert "does not exist" in forkctl("compare", old, tmp_path / "absent", status=2).stderr
    assert "two runs or two files" in forkctl("compare", old, tmp_path, status=2).stderr
