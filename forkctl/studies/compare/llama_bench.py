"""Reads a file of llama-bench output, and recomputes its speeds from the times where it has them."""

import contextlib
import json
import math
import re
import sqlite3
import statistics
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from forkctl import userfile
from forkctl.errors import InputError
from forkctl.stats import words
from forkctl.studies.compare import columns
from forkctl.studies.compare.results import Amount, Model, Process, Result, Side
from forkctl.studies.compare.rows import Row, find_rows, parse_test
from forkctl.text import printable

MAX_BYTES = 100_000_000
DEFAULT_REPETITIONS = 5
"""llama-bench's own. Its CSV, SQL and Markdown do not say how many there were."""

_MACHINE = {"cpu_info": "CPU", "gpu_info": "GPU"}
_UNITS = {"": 1, "MiB": 2**20, "GiB": 2**30, "M": 10**6, "B": 10**9}
_AGREEMENT = 0.02
"""Two figures for one speed may differ by this share, as a spreadsheet may have rounded them."""


@dataclass(frozen=True)
class _Entry:
    """A row that was understood."""

    row: Row
    model: Model
    test: str
    settings: dict[str, str]
    process: Process


def read(path: Path) -> Side:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over 100 MB, the limit for llama-bench output.", "Is it the right file?")
    if content.startswith(b"SQLite format 3\0"):
        return parse(_database_as_json(content, path), str(path))
    return parse(userfile.decode(content)[0], str(path))


def _database_as_json(content: bytes, path: Path) -> str:
    """Upstream's manual pipes `-o sql` into sqlite3. A row's number takes the place of its line."""
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name IN ('llama_bench', 'test')"
    try:
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(content)
            database.row_factory = sqlite3.Row
            names = [name for (name,) in database.execute(tables)]
            rows = [row for name in names for row in database.execute(f"SELECT * FROM {name}")]
    except sqlite3.Error as error:
        raise InputError(
            f"{path} is an SQLite database that cannot be read: {error}.",
            f"Try `sqlite3 {path} .dump > results.sql`, and give that file.",
        ) from None
    return "\n".join(json.dumps(dict(row), default=repr) for row in rows) or "[]"


def parse(text: str, name: str) -> Side:
    """Rows with the same model, test and settings count as separate processes."""
    rows = find_rows(text)
    entries = _without_copies([_entry(row, name) for row in rows if row.fields is not None])
    damaged = [str(row.line) for row in rows if row.fields is None]
    if not entries:
        raise _nothing_in(name, text, damaged)
    notes = [f"{name}: left out as cut off or garbled: line {words.some(damaged)}."] if damaged else []
    if not all(_has_times(entry.row) for entry in entries):
        notes.append(f"{name} has no times, only llama-bench's mean of rates, which hides slow repetitions.")
    alike = defaultdict(list)
    machine: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        alike[entry.model, entry.test, frozenset(entry.settings.items())].append(entry)
        for field in _MACHINE.keys() & entry.settings.keys():
            machine[_MACHINE[field]].add(entry.settings[field] or "none")
    results = (
        Result(
            f"{model.label}, {test}".removeprefix(", "),
            found[0].settings,
            tuple(entry.process for entry in found),
            model,
            found[0].row.sparse,
        )
        for (model, test, _), found in alike.items()
    )
    return Side(
        name, tuple(results), {k: " and ".join(sorted(machine[k])) for k in sorted(machine)}, tuple(notes)
    )


def _entry(row: Row, name: str) -> _Entry:
    settings = columns.settings_of(row.fields or {})
    try:
        prompt, generate, depth = _counts(row)
        process = _process(row, prompt + generate)
    except ValueError as error:
        raise InputError(
            f"{name}:{row.line}: {error}.", "Use the file as llama-bench wrote it, or remove that row."
        ) from None
    test = "+".join(f"{kind}{tokens}" for kind, tokens in (("pp", prompt), ("tg", generate)) if tokens)
    return _Entry(row, _model(row, settings), test + (f" @ d{depth}" if depth else ""), settings, process)


def _without_copies(entries: list[_Entry]) -> list[_Entry]:
    """One measurement can stand in a file twice: pasted again, or in a second format through `-oe`."""
    kept = []
    by_figure: dict[tuple[str, str, str], list[_Entry]] = defaultdict(list)
    for entry in sorted(
        entries, key=lambda entry: (entry.row.sparse, "samples_ns" not in (entry.row.fields or {}))
    ):
        figure = f"{_number(entry.row, 'avg_ts') or entry.process.tokens_per_second:.2f}"
        earlier = by_figure[entry.model.label, entry.test, figure]
        if not any(_is_copy(entry, other) for other in earlier[-20:]):
            earlier.append(entry)
            kept.append(entry)
    return sorted(kept, key=lambda entry: entry.row.line)


def _is_copy(entry: _Entry, original: _Entry) -> bool:
    if entry.row.sparse:
        return not original.row.sparse and entry.settings.items() <= original.settings.items()
    stamps = [
        [str((e.row.fields or {}).get(n, "")) for n in ("test_time", "avg_ns")] for e in (entry, original)
    ]
    return all(stamps[0]) and stamps[0] == stamps[1] and entry.settings == original.settings


def _has_times(row: Row) -> bool:
    return any((row.fields or {}).get(name) for name in ("samples_ns", "avg_ns"))


def _nothing_in(name: str, text: str, damaged: list[str]) -> InputError:
    if damaged:
        return InputError(f"{name}:{damaged[0]}: the row is cut off or garbled.", "Run llama-bench again.")
    if not text.strip():
        return InputError(f"{name} is empty.", "Run llama-bench again, and check that it succeeds.")
    if re.search(r"build_commit([,;\t]| TEXT)|\|\s*t/s\s*\||\A\s*\[\s*\]?\s*\Z", text):
        return InputError(
            f"{name} has a header but no results, so llama-bench probably failed.",
            "Run it again, and read what it writes to standard error.",
        )
    return InputError(
        f"{name} holds no llama-bench results.",
        "Give a run's folder, or what llama-bench writes with `-o json`, `jsonl`, `csv`, `md` or `sql`.",
    )


def _model(row: Row, settings: dict[str, str]) -> Model:
    label = settings.get("model_type", "")
    made_up = "forkctl_cell" in settings and settings["n_batch"] == "-1"
    return Model(
        label,
        settings.get("model_filename", ""),
        _amount(row, "model_size"),
        _amount(row, "model_n_params"),
        columns.is_from_ik(row.fields or {}),
        label.rpartition(" (")[2] if made_up else "",
    )


def _amount(row: Row, name: str) -> Amount | None:
    """Markdown has `4.58 GiB`, and a spreadsheet may have made it `4.92E+09`."""
    text = str((row.fields or {}).get(name)).strip()
    rounded = re.fullmatch(r"(\d{1,4}[.,]\d{1,2}|\d[.,]\d{1,15}[eE]\+?\d\d?)\s*(MiB|GiB|M|B|)", text)
    if rounded:
        figure, unit = Decimal(rounded[1].replace(",", ".")), _UNITS[rounded[2]]
        return Amount(float(figure * unit), 10.0 ** int(figure.as_tuple().exponent) * unit / 2)
    with contextlib.suppress(ValueError):
        if value := _number(row, name):
            return Amount(value, 0)
    return None


def _counts(row: Row) -> tuple[int, int, int]:
    """The tokens of the prompt and the generation that were timed, and the depth at which they began."""
    prompt, generate, depth = (round(_number(row, name) or 0) for name in ("n_prompt", "n_gen", "n_depth"))
    if not prompt + generate:
        raise ValueError("the row names no test: n_prompt and n_gen are 0 or missing")
    # Only by this field does ik_llama.cpp tell -gp, whose prompt is not timed, from -pg.
    if parse_test(str((row.fields or {}).get("test"))) == (0, generate, prompt):
        return 0, generate, prompt + depth
    return prompt, generate, depth


def _process(row: Row, tokens: int) -> Process:
    """`avg_ts` is a mean of rates, and `stddev_ns` overflows, so both are the last resort."""
    samples = (row.fields or {}).get("samples_ns")
    mean_ns, stated = _number(row, "avg_ns"), _number(row, "avg_ts")
    if samples:
        if not isinstance(samples, list):
            raise ValueError("samples_ns is not a list")
        times = [_parse(sample, "samples_ns", False) for sample in samples]
        if not all(times):
            raise ValueError("samples_ns holds a time of 0")
        mean = statistics.fmean(times)
        if mean_ns and abs(mean_ns / mean - 1) > _AGREEMENT:
            raise ValueError(f"avg_ns is {mean_ns:.0f}, but the mean of samples_ns is {mean:.0f}")
        rate = tokens * 1e9 / mean
        _check_rate(stated, rate, statistics.fmean(tokens * 1e9 / time for time in times), "samples_ns")
        return Process(rate, statistics.stdev(times) / mean if len(times) > 1 else 0, len(times), stated)
    rate = tokens * 1e9 / mean_ns if mean_ns else stated or 0
    if not rate:
        raise ValueError("the row has no speed: avg_ns and avg_ts are 0 or missing")
    deviation = _number(row, "stddev_ts")
    # Of up to 100 repetitions, none is more than 10 standard deviations below their mean.
    _check_rate(stated, rate, 2 * rate if deviation is None else rate + 10 * deviation, "avg_ns")
    spread = (deviation or 0) / (stated or rate)
    return Process(rate, spread, DEFAULT_REPETITIONS if spread else 1, stated, bool(mean_ns))


def _check_rate(stated: float | None, rate: float, highest: float, source: str) -> None:
    """A mean of rates is never below the true rate, and is above it only as far as the repetitions differ."""
    if stated and not rate * (1 - _AGREEMENT) <= stated <= highest * (1 + _AGREEMENT):
        raise ValueError(f"avg_ts is {stated:g}, but {source} and the token counts give {rate:g}")


def _number(row: Row, name: str) -> float | None:
    value = (row.fields or {}).get(name)
    return None if value is None or value == "" else _parse(value, name, row.decimal_comma)


def _parse(value: object, name: str, decimal_comma: bool) -> float:
    """A spreadsheet may have grouped the digits, or changed the decimal sign."""
    text = re.sub(r"[\s']", "", str(value))
    is_rate = name.endswith("_ts")
    if re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", text) and isinstance(value, str) and not is_rate:
        text = re.sub("[.,]", "", text)
    elif "," in text:
        comma_last = text.rfind(",") > text.rfind(".")
        if comma_last and not decimal_comma and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"{name} is `{value}`, where the comma could group digits or start the decimals")
        text = text.replace(".", "").replace(",", ".") if comma_last else text.replace(",", "")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not (number == 0 or 1e-9 < number < 1e20):
        raise ValueError(f"{name} is `{printable(str(value))[:40]}`, which is not a usable number")
    return number
