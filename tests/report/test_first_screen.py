"""What a report begins with, what it calls things, and what it keeps to itself."""

import base64
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from forkctl.errors import InputError
from forkctl.measure.plan import matrix
from forkctl.report import formats, loads, private
from forkctl.report.charts import quality
from forkctl.runs.folder import load_run
from forkctl.runs.record import Conditions
from forkctl.runs.served import Served
from forkctl.stats import words
from forkctl.stats.pairing import Comparison
from forkctl.stats.summary import summarize
from forkctl.stats.verdicts import gate
from forkctl.studies.attribute import page as attribution
from forkctl.studies.bisect import search
from tests.report.test_advice import checked, pair, reading, timed
from tests.report.test_reports import Page, prose, report, text_in
from tests.stats.runs import MACHINE, cell, pad_run, run_of
from tests.stats.test_quality import found as scored

PAIR = (("a", None), ("b", "a"))
NAMES = {"matrix": {"names": {"stock": "cuda", "fork": "new"}}}


@pytest.mark.parametrize("format", ["table", "md", pytest.param("html", marks=pytest.mark.slow)])
def test_the_first_screen_has_the_winner_the_hardware_the_cells_and_the_warning(format):
    measured = [*timed("a", 100), *timed("b", 150)]
    measured[0] = measured[0].model_copy(update={"conditions": Conditions(disturbances=("a busy CPU",))})
    text = report(pair(measured=measured, quality=scored(0.002), **NAMES), format)
    if format == "html":
        text = Page(text.partition("<body>")[2].partition("<h2>")[0]).text
    else:
        text = "\n".join(text.splitlines()[:14])
    for expected in (
        "fork generates 1.50 times as fast as",
        "on Some GPU and Some CPU",
        "equivalent",
        "Warning: 1 of 12 measurements disturbed: a busy CPU",
    ):
        assert expected in " ".join(text.split())


def test_many_workloads_still_fit_about_a_screen():
    first = report(pad_run(depths=range(0, 4000, 100), rounds=2, tokens=20)).partition("====")[0]
    assert first.startswith("Of 40 workloads") and first.count("\n") < 80
    assert "depth 100:" in first and "96 more cells" in first


def test_the_table_of_a_workload_about_prompts_has_their_speed_and_no_times_that_leave_them_out():
    text = prose(reading(2, a=(500, 8000), b=(400, 12000)))
    assert "Cell prompt times verdict quality tokens/s" in text and "CELL=b 12,000 1.50 faster" in text
    assert "50.0% faster than the baseline on prompts" in text


def test_gates_attribution_and_bisection_also_go_by_the_prompt_speed_of_such_a_workload():
    run = reading(2, a=(500, 8000), b=(1000, 4000))
    (problem,) = gate(summarize(run), 5)
    assert "worse in prompt speed" in problem and not gate(summarize(run), 5, "generation")
    assert list(search.ratios_in(run)) == pytest.approx([0.5] * 6)
    run = pair({"generate": 2, "prompt": 16000}, list(run.measurements))
    first, second = run.manifest.cells
    first = first.model_copy(update={"settings": second.settings.model_copy(update={"build": "cuda"})})
    step = json.loads(attribution.render(run.changed(cells=(first, second)), "json"))[1]
    assert (step["ratio"], step["tokens_per_second"]) == pytest.approx((0.5, 4000))


def test_a_workload_is_called_what_the_user_typed():
    cells = [cell(m + name, base and m + base, model=f"synth:{m}") for m in "xy" for name, base in PAIR]
    measured = [each for m in "xy" for each in (*timed(f"{m}a", 100), *timed(f"{m}b", 150))]
    text = report(run_of(cells, measured))
    assert "\n- synth:x: " in text and "\nsynth:y:" in text and "Synth" not in text


@pytest.mark.parametrize(
    ("found", "span"), [((2.2, 1.051, 4.59), "1.05 to 4.59"), ((1.05, 0.9, 1.2), "0.900 to 1.200")]
)
def test_an_interval_has_the_precision_of_its_figure(found, span):
    assert words.span(Comparison(*found)) == span


def test_a_table_by_load_gives_the_median_where_a_load_has_too_few_requests_for_a_tail():
    def shown(requests):
        cells = [cell(f"c{users}", concurrency=users) for users in requests]
        one = Served(sent=0, metrics={"ttft": 20.0, "request": 1.0})
        measured = [
            m for users, n in requests.items() for m in timed(f"c{users}", 100, rounds=2, requests=(one,) * n)
        ]
        return loads.tables(summarize(run_of(cells, measured)))[1]

    assert "ttft_p95" in shown({2: 10, 8: 10}).header
    assert "ttft" in (table := shown({2: 4, 8: 10})).header and all(map(all, table.rows))


def test_compared_quantisations_are_charted_against_their_quality():
    run = pair({"model": "q4.gguf", "build": "cuda"}, outputs=checked(), quality=scored(0.25))
    run = replace(run, divergences=run.divergences | {"a": scored(0.0, name="a")})
    (svg,) = (picture.svg for picture in quality.draw(summarize(run)))
    assert "q4.gguf: 150 tokens/s, KL 0.25" in text_in(svg) and "synth:small: 100" in text_in(svg)
    assert list(quality.draw(summarize(pair(quality=scored(0.002))))) == []


def test_builds_and_models_can_be_named(tmp_path):
    (tmp_path / "lr=0.1.gguf").touch()
    file = tmp_path / "m.yaml"
    file.write_text(
        "build: [stock=cuda:stock, 'cuda:without=a', my fork = cuda, 'cuda:with=b']\n"
        "model: [lr=0.1.gguf, Q4_K_M=o/r:Q4_K_M]\nexclude: {build: stock, model: Q4_K_M}\n"
    )
    loaded = matrix.load(file, {}, on_gpu=True)
    assert loaded.build == ["cuda:stock", "cuda:without=a", "cuda", "cuda:with=b"]
    assert loaded.model == ["lr=0.1.gguf", "o/r:Q4_K_M"] and loaded.exclude[0].build == ["cuda:stock"]
    assert loaded.names == {"stock": "cuda:stock", "my fork": "cuda", "Q4_K_M": "o/r:Q4_K_M"}
    file.write_text(json.dumps(loaded.resolved()))
    assert matrix.load(file, {}, on_gpu=True).resolved() == loaded.resolved()
    assert matrix.load(file, {"build": ["stock=cpu"]}, on_gpu=True).names["stock"] == "cpu"


@pytest.mark.parametrize("builds", [["a=cpu", "a=cuda"], ["a=cpu", "b=cpu"]])
def test_a_name_is_for_one_thing(builds):
    with pytest.raises(InputError, match="two"):
        matrix.load(None, {"build": builds}, on_gpu=False)


def test_a_named_run_gains_rounds(forkctl, faulty_build, small_gguf, tmp_path):
    def run(*words, status=0):
        done = forkctl("run", *words, cwd=tmp_path, status=status)
        return " ".join((done.stdout + done.stderr).split())

    words = ["--build", "mine=faulty", "--model", f"tiny={small_gguf}", "--generate", 4, "--prompt", 0]
    first = run(*words, "--env", "MS=2,1", "--no-check-output", "--rounds", 9, "--budget", "0.001", "-o", "r")
    assert first.startswith("Too few rounds") and "server, tiny," in first and "Build mine, which is" in first
    before = load_run(tmp_path / "r").measurements
    assert run("--resume", "r", "--rounds", 2).startswith("MS=1 generates 2.00 times as fast as MS=2")
    assert "Rounds were added after a look" in run("--resume", "r", "--rounds", 3)
    assert "write --rounds 5" in run("--resume", "r", "--rounds", 2, status=2)
    run("--resume", "r", "--rounds", 3)
    after = load_run(tmp_path / "r")
    assert (len(after.measurements), after.manifest.matrix["rounds"], after.manifest.earlier_looks) == (
        6,
        3,
        1,
    )
    assert [m.started for m in after.measurements[:2]] == [m.started for m in before]


def test_each_earlier_look_widens_the_intervals():
    once, again = (summarize(pair(earlier_looks=looks)).cells[1].speed.versus for looks in (0, 2))
    assert again.low < once.low < once.ratio == again.ratio


@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[pytest.mark.slow] * (f == "html")) for f in formats.names()]
)
@pytest.mark.parametrize("elsewhere", [False, True])
def test_no_report_has_a_home_folder_or_a_host_name(format, elsewhere):
    home = "/home/someone.else" if elsewhere else str(Path.home())
    own = {"model": f"{home}/a.gguf", "usage": f"serve -m {home}/a.gguf", "args": ("-md", f"{home}/d.gguf")}
    cells = [cell("a", build=f"{home}/old", **own), cell("b", "a", build=f"{home}/new", **own)]
    measured = [
        m.model_copy(update={"device": "secretbox: CPU"}) for m in (*timed("a", 100), *timed("b", 150))
    ]
    machine = MACHINE.model_copy(update={"host": "secretbox"})
    run = run_of(
        cells, measured, machine=machine, command=("forkctl", f"--model={home}/a"), matrix={"model": [home]}
    )
    text = report(run, format)
    if format == "html":
        text += "".join(base64.b64decode(each.partition(",")[2]).decode() for each in Page(text).addresses)
    assert home not in text and "secretbox" not in text


@pytest.mark.parametrize(
    "word", ["{}/a", "'{}/my model'", "--x={}/a", "A={0}/a:{0}/b", '"{}/it\'s"', "{}2/a", "/mnt{}/a"]
)
def test_a_command_still_means_the_same(word, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", home := str(tmp_path / "ann"))
    command = f"printf %s {word.format(home)}"
    shown = private.in_command(command)
    assert subprocess.check_output(["sh", "-c", shown]) == subprocess.check_output(["sh", "-c", command])
    assert (home in shown) == word.startswith(("{}2", "/mnt"))
