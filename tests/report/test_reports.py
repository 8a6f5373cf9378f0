import base64
import csv
import dataclasses
import io
import json
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from forkctl.errors import InputError
from forkctl.report import formats
from forkctl.runs.record import Conditions, Kernel, Output, Profile
from forkctl.stats.summary import against, summarize
from forkctl.studies.pages import render
from tests.stats.runs import cell, measurement, noisy, pad_run, run_of, run_with, save, stream, waits
from tests.studies.compare.llama_bench_files import old_result

HOSTILE = "<script>alert(1)</script> | *b* _i_ `c` [red]x[/red] [l](u) $\\frac{$ &amp; @user #12 :+1: 日本"
GARBAGE = {"tokens": (1,), "candidates": ({1: None},)}


def report(run, format="table"):
    return render(summarize(run), format)


def prose(run):
    return " ".join(report(run).split())


def rates(rounds=6, **speeds):
    return noisy(np.random.default_rng(0), speeds, rounds, noise=0.003)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.addresses = [], "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def text_in(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())


def hostile_run(text=HOSTILE):
    rng = np.random.default_rng(0)
    cells = [
        cell(
            f"{name}{depth}",
            baseline and f"{baseline}{depth}",
            depth=depth,
            usage=shlex.join(["run", text]),
            **own,
        )
        for depth in (0, 512)
        for name, baseline, own in (
            ("a", None, {"env": {}}),
            ("b", "a", {"env": {"V": text}, "args": ("=1+1",)}),
        )
    ]
    sample = {"streams": (stream(waits(rng, 300)),)}
    conditions = Conditions(disturbances=(text,))
    measurements = [
        measurement(c.id, i, 100 + i, sample=sample, conditions=conditions) for c in cells for i in range(2)
    ]
    measurements.append(measurement("b0", 2, None, failure=f"{text}\n\x1b[2J"))
    kernels = (Kernel(name=text, calls_per_token=1, ms_per_token=1),)
    profile = Profile(cell="b0", busy_ms_per_token=1, waiting_ms_per_token=1, kernels=kernels)
    return run_of(
        cells, measurements, profiles=[profile], notes=(text, "\x1b[31m\n# x"), matrix={"env": "```\n" + text}
    )


def test_json_has_the_documented_shape():
    cells = [cell("base"), cell("ok", "base"), cell("bad", "base"), cell("no", "base", skipped="not read")]
    cells.append(cell("later", "base"))
    speeds = {"base": [505, 485, 475], "ok": [471.4, 477.4, 440.9], "bad": [None]}
    measurements = [measurement(name, i, rate) for name in speeds for i, rate in enumerate(speeds[name])]
    content = json.loads(report(run_of(cells, measurements), "json"))
    base, ok, *others = content["cells"]
    assert content["format"] == 1
    assert base["versus_baseline"] is None
    assert (
        ok["settings"].items() >= {"driver": "server", "depth": 0, "env": {"CELL": "ok"}, "args": []}.items()
    )
    assert (ok["status"], ok["samples"]) == ("ok", speeds["ok"])
    assert ok["tokens_per_second"] == pytest.approx(462.9, abs=0.1)
    assert ok["versus_baseline"]["low"] < ok["versus_baseline"]["ratio"] < 1 < ok["versus_baseline"]["high"]
    assert ok["versus_baseline"]["verdict"] == "undecided"
    assert [(c["status"], c["reason"]) for c in others] == [
        ("failed", "out of memory"),
        ("skipped", "not read"),
        ("skipped", "not measured"),
    ]


def test_the_table_ends_with_the_winner_and_its_command():
    run = run_with(rates(base=100, good=110, best=120))
    assert "Use CELL=best: 2" in prose(run)
    assert report(run).splitlines()[-1].strip() == "llama-server --alias best"


def test_a_baseline_that_wins_is_recommended():
    run = run_with(rates(base=100, slow=90))
    assert prose(run).endswith(
        "Nothing beat the baseline (1 slower). Keep CELL=base. llama-server --alias base"
    )


def test_a_gain_in_prompt_speed_alone_is_mentioned():
    measurements = [
        measurement(name, i, 100, sample={"prompt_tokens_per_second": prompt})
        for name, prompt in (("a", 1000), ("b", 1500))
        for i in range(6)
    ]
    text = prose(run_of([cell("a"), cell("b", "a")], measurements))
    assert "Keep CELL=a. For long prompts there is CELL=b, which reads them 50.0% faster" in text


def test_a_cell_that_stalls_less_is_mentioned():
    text = prose(pad_run(pads=(256, 4096), depths=(0,)))
    assert (
        "The baseline stalls every 256 tokens; for steadier pacing there is LLAMA_KV_PAD_MIN=4096 (-" in text
    )


def test_wrong_output_is_never_recommended():
    run = run_with(rates(base=100, good=110, cheat=200), [Output(cell="cheat", **GARBAGE)])
    assert "CELL=cheat [WRONG OUTPUT]" in prose(run)
    assert "CELL=cheat is ruled out: its output is wrong" in prose(run)
    assert prose(run).endswith("--alias good")
    assert "--alias" not in report(run_with(rates(base=100, slow=90), [Output(cell="base", **GARBAGE)]))


def test_a_failed_baseline_still_shows_the_others():
    text = prose(run_with({"base": [None, None], "other": [123.4, 123.4]}))
    assert "2 of 2 measurements failed: out of memory (log: logs/base.log)" in text
    assert "123.4 unpaired" in text
    assert text.endswith("The baseline (CELL=base) failed, so nothing can be compared with it.")


def test_what_a_reader_must_know_is_shown():
    conditions = Conditions(
        sm_clock_mhz=(1500, 1980), throttling=("heat",), disturbances=("another process",)
    )
    cells = [cell("a", args=("-fa", "on")), cell("b", "a", args=("-fa", "on"))]
    measurements = [measurement("a", 0, 100), measurement("b", 0, 100, conditions=conditions)]
    text = prose(run_of(cells, measurements, notes=("A check was overridden.",)))
    for expected in (
        "cuda (lean)",
        "synthetic",
        "Every cell has: -fa on",
        "GPU clock 1500 to 1980 MHz, throttled (heat)",
        "CELL=b: 1 of 1 measurement disturbed: another process",
        "A check was overridden.",
        "The run is unfinished",
    ):
        assert expected in text


def test_an_auto_run_says_why_it_ended_early():
    assert "Note" not in prose(run_with(rates(4, a=100, b=50), auto=True, rounds=60))
    unsettled = {"a": [100] * 4, "b": [90, 110] * 2}
    assert "The run is unfinished" in prose(run_with(unsettled, auto=True, rounds=60))
    assert "The time budget ended" in prose(run_with(unsettled, auto=True, rounds=60, budget_seconds=8))


def test_identical_cells_get_different_labels():
    summary = summarize(run_of([cell("a", env={}), cell("b", "a", env={})]))
    assert [c.label for c in summary.cells] == ["defaults", "defaults (copy 2)"]


def test_a_profile_alone_says_unknown_and_never_zero():
    profiles = [
        Profile(cell="a", tokens=512, captures=0, busy_ms_per_token=1.21),
        Profile(cell="b", failure="no CUPTI"),
    ]
    run = run_of([cell("a"), cell("b", "a")], profiles=profiles)
    assert "CELL=a 512 unknown 0 unknown unknown" in prose(run)
    assert "CELL=a unknown 1.21 unknown unknown" in prose(run)
    assert "CELL=b: no profile: no CUPTI" in prose(run)
    assert "Recommendation" not in prose(run)
    row = next(csv.DictReader(io.StringIO(report(run, "csv"))))
    assert (row["captures"], row["recaptures"]) == ("0", "")


def test_untraced_waiting_is_what_the_timed_step_leaves_over():
    run = run_with({"a": [500.0] * 4, "b": [800.0] * 4}, rounds=4)
    profiles = {name: Profile(cell=name, busy_ms_per_token=1.2, waiting_ms_per_token=0.9) for name in "ab"}
    run = dataclasses.replace(run, profiles=profiles)
    assert [c.waiting_share for c in summarize(run).cells] == pytest.approx([0.4, 0.04])
    assert "CELL=b unknown 1.20 0.900 4.0% unknown" in prose(run)


@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[pytest.mark.slow] * (f == "html")) for f in formats.names()]
)
@pytest.mark.parametrize("speeds", [{"a": [], "b": []}, {"a": [None], "b": [None]}, {"a": [0.0], "b": []}])
def test_a_run_without_results(format, speeds):
    run = run_with(speeds, rounds=4)
    if format in ("svg", "llama-bench"):
        with pytest.raises(InputError, match="has no"):
            report(run, format)
    else:
        assert "skipped" in report(run, format) or "failed" in report(run, format)


@pytest.mark.parametrize("text", [HOSTILE, "x" * 300, "日本語" * 60, "it's " * 50, '/a "b"\\' * 40])
def test_the_table_fits_and_its_command_can_be_pasted(text):
    table = report(hostile_run(text))
    assert max(map(cell_len, table.splitlines())) <= 100
    assert "\x1b" not in table
    script = 'run() { printf %s "$1"; }\n' + table.split("\n\n")[-1]
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout == text


def test_text_stays_text_in_the_table():
    assert f"Note: {HOSTILE}" in prose(hostile_run())


def test_text_stays_text_in_markdown():
    page = Page(
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(report(hostile_run(), "md"))
    )
    assert not {"script", "em", "a", "h1"} & set(page.tags)
    assert f"Note: {HOSTILE}" in page.text
    assert f"\n{HOSTILE}\n1.00\n1.00\n" in page.text  # a table's row


def test_text_stays_text_in_csv():
    rows = list(csv.DictReader(io.StringIO(report(hostile_run(), "csv"))))
    assert (rows[1]["env.V"], rows[1]["args"], float(rows[1]["ratio"])) == (HOSTILE, "'=1+1", 1)


@pytest.mark.slow
def test_html_is_one_offline_page_where_text_stays_text():
    page = Page(report(hostile_run(), "html"))
    assert "script" not in page.tags
    assert f"Note: {HOSTILE}" in page.text
    assert "forkctl run matrix.yaml" in page.text
    pictures = [
        base64.b64decode(a.removeprefix("data:image/svg+xml;base64,"), validate=True) for a in page.addresses
    ]
    axes = ["change in tokens a second", "position in the context", "depth, tokens", "ms a token"]
    for svg, axis in zip(pictures, axes, strict=True):
        assert axis in text_in(svg)
        assert "<script>alert(1)" in text_in(svg)


@pytest.mark.slow
def test_the_latency_picture_is_small_and_repeatable():
    svg = report(pad_run(), "svg")
    assert len(svg.encode()) < 150_000
    assert "2 slow tokens every 256" in text_in(svg)
    assert svg == report(pad_run(), "svg")


@pytest.mark.slow
@pytest.mark.parametrize(("pads", "depths"), [(1, 1), (20, 1), (2, 20)])
def test_the_picture_loses_no_stall_however_many_cells(pads, depths):
    run = pad_run([8192 + i for i in range(pads)], range(depths), rounds=3, tokens=300)
    quiet = {"streams": (stream(waits(np.random.default_rng(0), 300)),)}
    measurements = [measurement(m.cell, m.round, 500 + m.round, sample=quiet) for m in run.measurements]

    def dots():
        svg = report(dataclasses.replace(run, measurements=tuple(measurements)), "svg")
        return len(re.findall(r"<use [^>]*fill: #d55e00", svg))

    before = dots()
    stalled = {"streams": (stream(waits(np.random.default_rng(0), 300) + 3 * (np.arange(300) == 150)),)}
    middle = len(measurements) // 6 * 3
    measurements[middle] = measurement(measurements[middle].cell, 0, 400, sample=stalled)
    assert dots() == before + 1


def test_llama_bench_rows_keep_their_commits_unless_cells_would_merge():
    def commits(first, second):
        row = {"build_commit": "abc", "n_gen": 100, "avg_ts": 125, "samples_ns": [500_000_000, 2_000_000_000]}
        measurements = [
            measurement(name, 0, 80, sample={"rows": (row | own,)})
            for name, own in (("a", first), ("b", second))
        ]
        rows = json.loads(report(run_of([cell("a"), cell("b", "a")], measurements), "llama-bench"))
        assert [row["avg_ts"] for row in rows] == [80, 80]
        return [row["build_commit"] for row in rows]

    assert commits({"flash_attn": 0}, {"flash_attn": 1}) == ["abc", "abc"]
    assert commits({}, {"build_commit": "def"}) == ["abc", "def"]
    assert commits({}, {}) == ["cell-1", "cell-2"]


@pytest.fixture
def upstream_compare(user_cache, tmp_path):
    from forkctl.fork import Fork
    from forkctl.series.source import read_file, source_tree

    script = tmp_path / "compare-llama-bench.py"
    fork = Fork.find(Path(__file__).parent)
    script.write_bytes(read_file(source_tree(fork, ()), "scripts/compare-llama-bench.py"))

    def compare(run):
        (tmp_path / "rows.json").write_text(report(run, "llama-bench"))
        options = ["-t", "llama-bench", "-i", "rows.json", "-b", "cell-1", "-c", "cell-2", "-o", "tsv"]
        result = subprocess.run(
            [sys.executable, script, *options], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return [[value.strip() for value in line.split("\t")[-4:]] for line in result.stdout.splitlines()[1:]]

    return compare


@pytest.mark.slow
def test_upstream_reads_a_server_run(upstream_compare):
    assert upstream_compare(run_with({"a": [99, 101], "b": [149, 151]})) == [
        ["tg2048", "100.00", "150.00", "1.50"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True])
def test_upstream_reads_the_rows_of_an_old_llama_bench(upstream_compare, request, recorded):
    rows = [old_result(169.08, prompt=512, generate=0), old_result(38.16)]
    if recorded:
        file = request.getfixturevalue("shared_data") / "llama-bench/cpu-epyc-b4461.json"
        rows = json.loads(file.read_text())
    rows = tuple(row | {"n_depth": 0} for row in rows)
    measurements = [measurement(name, 0, 38, sample={"rows": rows}) for name in "ab"]
    assert upstream_compare(run_of([cell("a"), cell("b", "a")], measurements)) == [
        ["pp512", "169.08", "169.08", "1.00"],
        ["tg128", "38.16", "38.16", "1.00"],
    ]


@pytest.mark.slow
def test_the_command(forkctl, tmp_path):
    run = save(run_with(rates(base=100, best=120)), tmp_path / "run")
    assert forkctl("report", run, env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}).stdout.endswith(
        "--alias best\n"
    )
    assert forkctl("report", run, "-o", tmp_path / "new/out.json").stdout == ""
    assert json.loads((tmp_path / "new/out.json").read_text())["recommendations"][0]["cell"] == "best"
    assert "Did you mean `html`?" in forkctl("report", run, "--format", "htlm", status=2).stderr
    assert "is not a run" in forkctl("report", tmp_path, status=2).stderr


def test_another_cell_can_be_the_baseline(forkctl, tmp_path):
    run = run_with(rates(stock=100, flags=120, fork=150))
    path = save(run, tmp_path / "run")
    cells = json.loads(forkctl("report", path, "--baseline", "flags", "--format", "json").stdout)["cells"]
    stock, flags, fork = (cell["versus_baseline"] for cell in cells)
    assert (stock["verdict"], flags, fork["verdict"]) == ("slower", None, "faster")
    assert summarize(against(run, ["flags"])).cells[2].speed.versus.ratio == pytest.approx(1.25, abs=0.01)
    assert "share a workload" in forkctl("report", path, "--baseline", "flags,fork", status=2).stderr
    assert "no cell `best`" in forkctl("report", path, "--baseline", "best", status=2).stderr
