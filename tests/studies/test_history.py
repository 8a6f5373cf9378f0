import csv
import io
import json
import os

import numpy as np
import pytest

from forkctl.runs.finding import runs_in
from forkctl.runs.record import Output
from forkctl.studies.history import chart as timeline
from forkctl.studies.history import entries
from forkctl.studies.history.page import FORMATS
from tests.report.test_reports import GARBAGE, HOSTILE, Page, text_in
from tests.stats.runs import MACHINE, cell, measurement, noisy, run_of, save


def stored(path, day, gain, pin="a" * 40, host="box", outputs=()):
    """The baseline is a part of the series, and the fork is also measured with a flag that stock lacks."""
    speeds = {"cuda:upto=pad": 90, "cuda:stock": 100, "cuda": 100 * gain, "flagged": 300}
    cells = [
        cell(name, (name != "cuda:upto=pad" and "cuda:upto=pad") or None, build=name, env={})
        for name in list(speeds)[:3]
    ]
    cells.append(cell("flagged", "cuda:upto=pad", build="cuda", env={}, args=("-bs",)))
    rates = noisy(np.random.default_rng(day), speeds, 6, noise=0.002)
    measurements = [measurement(name, i, rate) for name in rates for i, rate in enumerate(rates[name])]
    machine = MACHINE.model_copy(update={"host": host})
    run = run_of(cells, measurements, outputs, created=f"2026-03-{day:02}T10:00:00+00:00", machine=machine)
    for name, build in run.manifest.builds.items():
        patches = () if name == "cuda:stock" else build.patches
        run.manifest.builds[name] = build.model_copy(update={"upstream_commit": pin, "patches": patches})
    return save(run, path)


@pytest.fixture
def results(tmp_path):
    folder = tmp_path / "results"
    stored(folder / "a-newest", 20, 1.1, pin="b" * 40)
    stored(folder / "b-oldest", 1, 1.3)
    stored(folder / "c-elsewhere", 10, 2, host=HOSTILE)
    (folder / "d-damaged").mkdir()
    (folder / "d-damaged/manifest.json").write_text("{")
    os.utime(folder / "a-newest/manifest.json", (0, 0))
    return folder


def test_runs_are_listed_by_date_with_the_ratio_of_the_whole_series_to_stock(results):
    content = json.loads(FORMATS["json"](entries.read(runs_in(results))))
    assert [(run["created"][:10], run["pin"][0]) for run in content["runs"]] == [
        ("2026-03-01", "a"),
        ("2026-03-10", "a"),
        ("2026-03-20", "b"),
    ]
    for run, gain in zip(content["runs"], (1.3, 2, 1.1), strict=True):
        (ratio,) = run["versus_stock"]
        assert ratio["low"] < gain < ratio["high"] < gain * 1.02
        assert run["result"].endswith("against stock, faster")
    assert "d-damaged" in content["unreadable"][0]


def test_wrong_output_gives_no_ratio(tmp_path):
    (entry,) = entries.read(
        [stored(tmp_path / "run", 1, 2, outputs=[Output(cell="cuda", **GARBAGE)])]
    ).entries
    assert entry.ratios == () and "1 wrong output" in entry.result


@pytest.mark.slow
@pytest.mark.parametrize(("by_hardware", "machines"), [(False, 2), (True, 1)])
def test_machines_are_kept_apart(results, by_hardware, machines):
    page = Page(FORMATS["html"](entries.read(runs_in(results), by_hardware)))
    assert "box" not in page.text and ("(machine 2)" in page.text) == (machines == 2)
    assert page.tags.count("img") == page.tags.count("table") == machines
    assert "script" not in page.tags


def test_the_picture_names_the_workload_and_a_new_pin(results):
    (svg,) = timeline.draw(entries.read(runs_in(results)).entries)
    assert "synth:small" in text_in(svg) and "b" * 9 in text_in(svg)


def test_the_commands_default_to_the_results_folder(forkctl, results):
    table = forkctl("history", cwd=results.parent).stdout
    assert table.index("b-oldest") < table.index("a-newest") < table.index("c-elsewhere")
    rows = csv.DictReader(io.StringIO(forkctl("history", results, results, "--format", "csv").stdout))
    assert [round(float(row["ratio"]), 1) for row in rows] == [1.3, 2, 1.1]
    latest = forkctl("report", "--format", "json", cwd=results.parent)
    assert json.loads(latest.stdout)["created"].startswith("2026-03-20") and "a-newest" in latest.stderr


def test_no_runs_yet(forkctl, tmp_path):
    assert "no runs yet" in forkctl("history", cwd=tmp_path).stdout
    assert "forkctl run" in forkctl("report", cwd=tmp_path, status=2).stderr


def test_the_fork_is_held_against_the_stock_of_its_own_profile(tmp_path):
    speeds = {"debug:stock": 50, "cpu:stock": 100, "cpu": 150}
    cells = [
        cell(name, None if name == "debug:stock" else "debug:stock", build=name, env={}) for name in speeds
    ]
    run = run_of(cells, [measurement(name, i, speeds[name]) for name in speeds for i in range(2)])
    for name in ("debug:stock", "cpu:stock"):
        run.manifest.builds[name] = run.manifest.builds[name].model_copy(update={"patches": ()})
    (entry,) = entries.read([save(run, tmp_path / "run")]).entries
    assert [ratio.found.ratio for ratio in entry.ratios] == [pytest.approx(1.5)]
