"""Rows of two llama-bench files are paired only when they are the same test of the same model."""

import contextlib
import itertools
import json
import random
import sqlite3

import pytest

from forkctl.errors import InputError
from forkctl.studies.compare import llama_bench
from forkctl.studies.compare.changes import compare_sides
from forkctl.studies.compare.page import FORMATS
from tests.studies.compare.llama_bench_files import (
    DEFAULTS,
    WRITERS,
    as_csv,
    as_json,
    as_jsonl,
    as_markdown,
    as_sql,
    model,
    result,
)

MODELS = [
    model(),
    model(file="the user's.gguf", size=5_100_000_000),
    model("llama 8B Q4_0", "b.gguf", 4_653_375_488),
    model("llama 8B IQ4_NL - 4.5 bpw", "c.gguf", 4_653_375_488),
]
SWEEPS = {
    "n_threads": [16, 4, 8],
    "n_ubatch": [512, 2048],
    "type_k": ["f16", "q8_0"],
    "flash_attn": [0, 1],
    "tensor_buft_overrides": ["none", r"blk\.(1|2)\.ffn=CPU"],
}


def changes(old, new, **options):
    return compare_sides(llama_bench.parse(old, "old"), llama_bench.parse(new, "new"), **options)


def ratios(old, new, **options):
    return [round(change.found.ratio, 6) for change in changes(old, new, **options).changes]


def sweep(rng):
    """Every row has a speed of its own, so a wrong pair shows."""
    names, ik = rng.sample(sorted(SWEEPS), rng.randint(0, 3)), rng.random() < 0.3
    if ik and "flash_attn" in names:
        names.remove("flash_attn")  # its default is another, and has its own test
    tests = rng.sample([{"prompt": 512, "generate": 0}, {}, {"depth": 512}], rng.randint(1, 2))
    combinations = itertools.product(rng.sample(MODELS, rng.randint(1, 2)), tests, *map(SWEEPS.get, names))
    return [
        result(100 + 7 * i, ik=ik, **which, **test, **dict(zip(names, values, strict=True)))
        for i, (which, test, *values) in enumerate(combinations)
    ]


def written(rng, rows, writers):
    """Shuffled, and split into pieces that each have a header and a format."""
    rows = rng.sample(rows, len(rows))
    cuts = sorted({0, len(rows), *(rng.randrange(len(rows)) for _ in range(rng.choice([0, 1, 3, 20])))})
    return "".join(rng.choice(writers)(rows[start:end]) for start, end in itertools.pairwise(cuts))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_file_shuffled_split_or_reformatted_never_differs_from_itself(mixed):
    for seed in range(150):
        rng = random.Random(seed)
        rows = sweep(rng)
        old, new = (written(rng, rows, WRITERS if mixed else [rng.choice(WRITERS)]) for _ in range(2))
        assert ratios(old, new) == [1] * len(rows), seed


def test_a_part_of_a_file_never_differs_from_the_whole():
    paired = total = 0
    for seed in range(200):
        rng = random.Random(seed)
        rows = sweep(rng)
        part = rng.sample(rows, rng.randint(1, len(rows)))
        sides = [written(rng, each, [rng.choice(WRITERS)]) for each in rng.sample([rows, part], 2)]
        total += len(part)
        with contextlib.suppress(InputError):  # Markdown that omits its thread count can be ambiguous
            found = ratios(*sides)
            assert set(found) == {1}, seed
            paired += len(found)
    assert 0.95 * total < paired <= total


def test_a_column_that_only_one_table_has_keeps_its_rows_apart():
    text = as_markdown([result(50)]) + as_markdown([result(70, flash_attn=1)])
    found = [(c.match.label, c.found.ratio) for c in changes(text, text).changes]
    assert found == [("flash_attn=default", 1), ("flash_attn=1", 1)]


@pytest.mark.parametrize(
    ("values", "ik", "default"), [((0, 1), False, 0), ((-1, 0, 1), False, -1), ((0, 1), True, 1)]
)
def test_the_default_of_flash_attention_depends_on_the_build(values, ik, default):
    rows = {value: result(60 + value, ik=ik, flash_attn=value) for value in values}
    plain = as_markdown([rows[default]], DEFAULTS | {"flash_attn": default})
    assert ratios(plain, as_json(list(rows.values()))) == [1]


def test_a_setting_that_changed_from_its_default_is_named():
    (change,) = changes(as_markdown([result()]), as_markdown([result(flash_attn=1, n_ubatch=64)])).changes
    assert change.match.differences == {"flash_attn": ("default", "1"), "n_ubatch": ("512", "64")}


def test_a_row_that_fits_two_is_paired_with_neither():
    with pytest.raises(InputError, match="could stand for several"):
        changes(as_markdown([result()]), as_json([result(n_threads=4), result(n_threads=16)]))


def test_sweeps_that_lost_different_rows_are_not_crossed():
    prompts = [result(900 + n, 512, 0, n_threads=n) for n in (4, 8)]
    old, new = (as_jsonl([*prompts, result(10 * n, n_threads=n)]) for n in (4, 8))
    assert ratios(old, new) == [1, 1]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "labels", [("qwen3 ?B Q8_0", "qwen3 0.6B Q8_0"), ("llama 1B Q8_0 (guessed)", "llama 1B (guessed) Q8_0")]
)
def test_one_model_is_known_under_another_label(write, labels):
    old, new = (write([result(speed, **model(label))]) for speed, label in zip((40, 50), labels, strict=True))
    (change,) = changes(old, new).changes
    assert change.found.ratio == pytest.approx(1.25)
    assert change.match.differences == {"model_type": labels}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "other", [model(size=5_100_000_000), model(parameters=8_190_000_000), model("llama 8B Q4_K - Small")]
)
def test_another_model_under_the_same_name_is_not_paired_unless_the_user_says_so(write, other):
    old, new = write([result(40)]), write([result(50, **other)])
    with pytest.raises(InputError, match="--same-model"):
        changes(old, new)
    assert ratios(old, new, same_model=True) == [1.25]


def test_models_of_one_label_are_named_by_size():
    text = as_csv([result(**each) for each in MODELS[:2]])
    assert [change.match.old.test for change in changes(text, text).changes] == [
        "llama 8B Q4_K - Medium, 4.58 GiB, tg128",
        "llama 8B Q4_K - Medium, 4.75 GiB, tg128",
    ]


def test_ik_counts_a_tied_embedding_twice_and_generates_after_a_prompt():
    larger = model(size=5_300_000_000, parameters=8_550_000_000)
    for write in (as_json, as_csv, as_sql):
        (change,) = changes(
            write([result(8, depth=2048)]), write([result(10, depth=2048, ik=True, **larger)])
        ).changes
        assert change.match.new.test.endswith("tg128 @ d2048")
        assert change.match.new.tokens_per_second == pytest.approx(10)


@pytest.mark.parametrize("write", [as_json, as_csv, as_sql])
@pytest.mark.parametrize("stated", [3.0, 90.0, 130.0])
def test_a_speed_that_contradicts_the_rows_own_is_refused(write, stated):
    with pytest.raises(InputError, match=rf"^file:\d+: avg_ts is {stated:g}, but .* give 100"):
        llama_bench.parse(write([result(100) | {"avg_ts": stated}]), "file")


@pytest.mark.parametrize("again", WRITERS)
def test_one_measurement_written_twice_is_one_process(again):
    (only,) = llama_bench.parse(as_jsonl([result()]) + again([result()]), "file").results
    assert len(only.processes) == 1


def test_equal_rounded_figures_do_not_make_an_interval_of_nothing():
    old, new = (as_markdown([result(speed)] * 2).replace("± 0.00", "± 0.20") for speed in (8.0, 8.1))
    assert changes(old, new).changes[0].found.verdict == "undecided"


def test_a_database_and_its_dump(tmp_path):
    rows = [result(8, ik=True, **MODELS[1]), result(9, generate=64, ik=True)]
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript(as_sql(rows).replace("avg_ns TEXT", "avg_ns INTEGER"))
        (tmp_path / "dump").write_text("\n".join(database.iterdump()))
    for name in ("db", "dump"):
        found = llama_bench.read(tmp_path / name).results
        assert [(r.model.file, r.tokens_per_second) for r in found] == [
            ("the user's.gguf", pytest.approx(8)),
            ("a.gguf", pytest.approx(9)),
        ]
    (tmp_path / "db").write_bytes((tmp_path / "db").read_bytes()[:200])
    with pytest.raises(InputError, match="SQLite database that cannot be read"):
        llama_bench.read(tmp_path / "db")


@pytest.mark.parametrize("write", WRITERS)
def test_a_forks_own_version_is_read_behind_a_logs_colours(write):
    text = "".join(f"\x1b[0m{line}\n" for line in write([result()]).splitlines())
    (only,) = llama_bench.parse(text, "file").results
    assert only.settings["build_commit"] == "f5e6915c2+my-fork.1a2b3c4"


@pytest.mark.parametrize("write", [as_jsonl, as_csv, as_sql, as_markdown])
def test_a_row_cut_anywhere_is_reported(write):
    *head, last = write([result(), result(generate=64)]).partition("\nbuild:")[0].splitlines()
    for length in range(30, len(last)):
        side = llama_bench.parse("\n".join([*head, last[:length]]), "file")
        assert f"garbled: line {len(head) + 1}." in side.notes[0], last[:length]


@pytest.mark.parametrize("write", [as_csv, as_markdown])
def test_a_row_without_its_header_is_reported(write):
    text = write([result(generate=64)]).partition("\n")[2] + write([result()])
    assert "garbled" in llama_bench.parse(text, "file").notes[0]


@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[pytest.mark.slow] * (f == "html")) for f in FORMATS]
)
def test_every_format_warns_of_rows_left_out(format, caplog):
    whole = as_jsonl([result(), result(generate=64)])
    text = FORMATS[format](changes(whole, whole[:-40]))
    said = caplog.text if format == "csv" else json.dumps(" ".join(text.split()))
    assert "new: left out as cut off or garbled: line 2" in said
    assert "Only in old" in said


@pytest.mark.parametrize("write", WRITERS)
def test_uneven_repetitions_make_no_difference_between_formats(write):
    times = [10**9, 10**9, 4 * 10**9]
    row = result() | {"samples_ns": times, "avg_ns": 2 * 10**9, "avg_ts": 96.0, "stddev_ts": 55.4}
    (change,) = changes(as_json([row]), write([row])).changes
    assert change.found.ratio == 1
    assert change.match.old.tokens_per_second == (96 if write is as_markdown else 64)
