import csv
import io
import json
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkctl.errors import InputError
from forkctl.studies.compare import llama_bench
from tests.studies.compare import llama_bench_files as files

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
LOG_LINES = [
    "ggml_cuda_init: found 1 CUDA devices:",
    "  Device 0: Some GPU, compute capability 9.0, VMM: yes, VRAM: 81000 MiB",
    "0.00.012.345 I load_backend: loaded {CPU} backend",
    'warning: "quoted", text',
    "[2026-01-02 03:04:05] starting",
    "$ ./llama-bench -m model.gguf -o json",
    "",
]


def row(model="llama 7B Q4_0", prompt=0, generate=128, depth=0, times=(10**9, 10**9), **fields):
    rates = [(prompt + generate) * 1e9 / time for time in times]
    return {
        "build_commit": "abc1234",
        "cpu_info": "Some CPU",
        "gpu_info": "One GPU, Another GPU",
        "model_type": model,
        "flash_attn": True,
        **fields,
        "n_prompt": prompt,
        "n_gen": generate,
        "n_depth": depth,
        "avg_ns": sum(times) // len(times),
        "avg_ts": round(statistics.mean(rates), 6),
        "stddev_ts": round(statistics.pstdev(rates), 6),
        "samples_ns": list(times),
    }


def as_json(rows):
    return "[\n" + ",\n".join(json.dumps(row, indent=2) for row in rows) + "\n]\n"


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows, delimiter=","):
    names = [name for name in rows[0] if name != "samples_ns"]
    output = io.StringIO()
    output.write(delimiter.join(names) + "\n")
    writer = csv.writer(output, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for row in rows:
        decimal = "," if delimiter == ";" else "."
        writer.writerow(str(row[n]).replace(".", decimal) if n.endswith("_ts") else row[n] for n in names)
    return output.getvalue()


def as_markdown(rows):
    lines = ["| model | fa | test | t/s |", "| ----- | -: | ---: | --: |"]
    for row in rows:
        test = "+".join(f"{kind}{row[n]}" for kind, n in (("pp", "n_prompt"), ("tg", "n_gen")) if row[n])
        test += f" @ d{row['n_depth']}" * bool(row["n_depth"])
        lines.append(f"| {row['model_type']} | 1 | {test} | {row['avg_ts']:.2f} ± {row['stddev_ts']:.2f} |")
    return "\n".join(lines) + "\n\nbuild: abc1234 (1)\n"


WRITERS = st.sampled_from([as_json, as_jsonl, as_csv, lambda rows: as_csv(rows, ";"), as_markdown])
ROWS = st.lists(
    st.builds(
        row,
        model=st.sampled_from(["llama 7B Q4_0", "qwen3 0.6B Q4_K - Medium", 'odd, "quoted"; {é}']),
        prompt=st.sampled_from([0, 512]),
        generate=st.integers(16, 4096),
        depth=st.sampled_from([0, 4096]),
        times=st.lists(st.integers(10**9, 3 * 10**9), min_size=1, max_size=4),
    ),
    min_size=1,
    max_size=4,
    unique_by=lambda row: row["n_gen"],
)


def speeds(side):
    return [process.tokens_per_second for result in side.results for process in result.processes]


@seeded
@given(ROWS, WRITERS, st.sampled_from(["\n", "\r\n"]), st.data())
def test_every_format_gives_the_true_speed_among_log_lines(rows, write, newline, data):
    lines = write(rows).splitlines()
    for log in data.draw(st.lists(st.sampled_from(LOG_LINES), max_size=6)):
        lines.insert(data.draw(st.integers(0, len(lines))), log)
    side = llama_bench.parse(newline.join(lines), "file")
    true = [(row["n_prompt"] + row["n_gen"]) * 1e9 / statistics.mean(row["samples_ns"]) for row in rows]
    assert speeds(side) == pytest.approx(
        [row["avg_ts"] for row in rows] if write is as_markdown else true, rel=1e-3
    )
    assert [r.test for r in side.results] == [
        r.test for r in llama_bench.parse(as_json(rows), "file").results
    ]
    assert {(r.settings["build_commit"], r.settings["flash_attn"]) for r in side.results} == {
        ("abc1234", "1")
    }
    assert not any("garbled" in note for note in side.notes)


@seeded
@given(ROWS, WRITERS, st.data())
def test_a_file_cut_anywhere_gives_only_whole_rows(rows, write, data):
    text = write(rows)
    try:
        found = speeds(llama_bench.parse(text[: data.draw(st.integers(0, len(text)))], "file"))
    except InputError:
        found = []
    assert found == speeds(llama_bench.parse(text, "file"))[: len(found)]


@seeded
@given(ROWS, WRITERS, st.text('0123456789.,-e"{}[]|:; \n\0nulNa', max_size=5), st.data())
def test_damage_gives_usable_speeds_or_a_message(rows, write, junk, data):
    text = write(rows)
    place = data.draw(st.integers(0, len(text)))
    try:
        found = speeds(llama_bench.parse(text[:place] + junk + text[place + 3 :], "file"))
    except InputError as error:
        assert error.message.startswith("file") and error.fix
    else:
        assert all(0 < speed < float("inf") for speed in found)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "file").write_text(as_markdown([row()]), encoding)
    assert speeds(llama_bench.read(tmp_path / "file")) == [128]


@pytest.mark.parametrize(
    "change",
    [
        {"samples_ns": [0]},
        {"samples_ns": ["x"]},
        {"samples_ns": 5},
        {"n_gen": None},
        {"n_gen": -1},
        {"n_gen": [1]},
    ],
)
def test_a_bad_value_is_refused_with_its_line(change):
    with pytest.raises(InputError, match=r"^file:2: "):
        llama_bench.parse(as_jsonl([row(), row() | change]), "file")


def test_a_spreadsheets_totals_are_no_test():
    totals = row(model="", generate=256, build_commit="Total")
    assert speeds(llama_bench.parse(as_csv([row(), totals]), "file")) == [128]


def test_a_cut_off_row_is_reported():
    side = llama_bench.parse(as_jsonl([row(), row(generate=64)])[:-30], "file")
    assert side.notes == ("file: left out as cut off or garbled: line 2.",)


@pytest.mark.parametrize(
    ("name", "tests", "first"),
    [
        ("cpu-epyc-b4461.json", 2, 169.08),
        ("metal-m2ultra-b7948.md", 60, 2713.40),
        ("rocm-stderr-mixed.jsonl", 6, 5007.64),
        ("rocm-unknown-build.csv", 4, 1291.86),
        ("vulkan-b9010.csv", 6, 741.67),
    ],
)
def test_other_peoples_files(shared_data, name, tests, first):
    side = llama_bench.read(shared_data / "llama-bench" / name)
    assert (len(side.results), speeds(side)[0]) == (tests, pytest.approx(first, abs=0.01))
    assert not any("garbled" in note for note in side.notes)


PAIR = [files.result(900, prompt=512, generate=0), files.result(40, depth=4096)]
COLD_START = {"samples_ns": [6 * 10**9, 10**9, 10**9], "avg_ts": 369.78}
BATCHED = "| PP | TG | S_PP t/s | S_TG t/s | S t/s |\n|--|--|--|--|--|\n| 512 | 32 | 7.5 | 2.5 | 6.5 |\n"


def page(*labels):
    """Notes with a section for each model, which also holds a table of llama-batched-bench."""
    tables = {label: files.as_markdown([row | files.model(label) for row in PAIR]) for label in labels}
    sections = [f"## {label}\n\n{BATCHED}\n- llama-bench\n\n{table}" for label, table in tables.items()]
    return "\n".join(["# My machine\n\n```sh\nuname -a | head\n```\n", *sections])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (files.as_json([files.old_result(192, 512, 0) | COLD_START, files.old_result(40)]), [192, 40]),
        (page("one 7B Q4_0", "two 20B MXFP4 MoE"), [900, 40, 900, 40]),
        ("\n".join([*LOG_LINES, files.as_jsonl(PAIR[:1]), *LOG_LINES, files.as_jsonl(PAIR[1:])]), [900, 40]),
        (files.as_csv([row | {"build_commit": "unknown"} for row in PAIR]), [900, 40]),
        (files.as_csv([row | {"gpu_info": "A GPU (RADV X), another"} for row in PAIR]), [900, 40]),
    ],
    ids=["old build", "page of notes", "with stderr", "unknown build", "two GPUs"],
)
def test_invented_files_with_the_same_oddities(tmp_path, text, expected):
    (tmp_path / "file").write_text(text)
    side = llama_bench.read(tmp_path / "file")
    assert speeds(side) == pytest.approx(expected)
    assert not any("garbled" in note for note in side.notes)


def test_a_failed_run_is_named():
    with pytest.raises(InputError, match="header but no results"):
        llama_bench.parse(files.as_csv(PAIR).splitlines(keepends=True)[0], "file")


def test_somebody_elses_failed_run_is_named(shared_data):
    with pytest.raises(InputError, match="header but no results"):
        llama_bench.read(shared_data / "llama-bench/header-only-failed-run.csv")
