"""Reads a file of llama-bench output, and recomputes its speeds from the times where it has them."""

import json
import math
import re
import statistics
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

from forkctl.analysis import words
from forkctl.analysis.compare.results import Process, Result, Side
from forkctl.analysis.compare.rows import Row, find_rows
from forkctl.errors import InputError

MAX_BYTES = 100_000_000
DEFAULT_REPETITIONS = 5
"""llama-bench's own. Its CSV and Markdown do not say how many there were."""

_MACHINE = {"cpu_info": "CPU", "gpu_info": "GPU"}
_NOT_SETTINGS = re.compile(
    r"(avg|stddev|samples)_.s|n_(prompt|gen|depth)|model_(type|size|n_params)|test_time|build_number|params|"
)
_SPELLINGS = {"true": "1", "false": "0", "on": "1", "off": "0"}


def read(path: Path) -> Side:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over 100 MB, the limit for llama-bench output.", "Is it the right file?")
    return parse(content.decode(json.detect_encoding(content), errors="replace"), str(path))


def parse(text: str, name: str) -> Side:
    """Rows with the same test and settings count as separate processes."""
    rows = find_rows(text)
    processes = defaultdict(list)
    machine: dict[str, set[str]] = defaultdict(set)
    from_rates = False
    for row in rows:
        if row.fields is None:
            continue
        try:
            test, process = _test(row), _process(row)
        except ValueError as error:
            raise InputError(
                f"{name}:{row.line}: {error}.", "Use the file as llama-bench wrote it, or remove that row."
            ) from None
        processes[test, tuple(sorted(_settings(row.fields).items()))].append(process)
        from_rates |= not (row.fields.get("samples_ns") or row.fields.get("avg_ns"))
        for field in _MACHINE.keys() & row.fields.keys():
            machine[_MACHINE[field]].add(str(row.fields[field] or "none").strip())
    damaged = [str(row.line) for row in rows if row.fields is None]
    if not processes:
        raise _nothing_in(name, text, damaged)
    notes = [f"{name}: left out as cut off or garbled: line {words.some(damaged)}."] if damaged else []
    if from_rates:
        notes.append(f"{name} has no times, only llama-bench's mean of rates, which hides slow repetitions.")
    results = (Result(test, dict(settings), tuple(found)) for (test, settings), found in processes.items())
    return Side(
        name, tuple(results), {k: " and ".join(sorted(machine[k])) for k in sorted(machine)}, tuple(notes)
    )


def _nothing_in(name: str, text: str, damaged: list[str]) -> InputError:
    if damaged:
        return InputError(f"{name}:{damaged[0]}: the row is cut off or garbled.", "Run llama-bench again.")
    if not text.strip():
        return InputError(f"{name} is empty.", "Run llama-bench again, and check that it succeeds.")
    if re.search(r"build_commit[,;\t]|\|\s*t/s\s*\||\A\s*\[\s*\]?\s*\Z", text):
        return InputError(
            f"{name} has a header but no results, so llama-bench probably failed.",
            "Run it again, and read what it writes to standard error.",
        )
    return InputError(
        f"{name} holds no llama-bench results.",
        "Give a run's folder, or what llama-bench writes with `-o json`, `jsonl`, `csv` or `md`.",
    )


def _test(row: Row) -> str:
    prompt, generate, depth = (round(_number(row, name) or 0) for name in ("n_prompt", "n_gen", "n_depth"))
    if not prompt + generate:
        raise ValueError("the row names no test: n_prompt and n_gen are 0 or missing")
    test = "+".join(f"{kind}{tokens}" for kind, tokens in (("pp", prompt), ("tg", generate)) if tokens)
    model = " ".join(str((row.fields or {}).get("model_type") or "").split())
    return f"{model}, {test}".removeprefix(", ") + (f" @ d{depth}" if depth else "")


def _process(row: Row) -> Process:
    """`avg_ts` is a mean of rates, and `stddev_ns` overflows, so both are the last resort."""
    tokens = (_number(row, "n_prompt") or 0) + (_number(row, "n_gen") or 0)
    samples = (row.fields or {}).get("samples_ns")
    if samples:
        if not isinstance(samples, list):
            raise ValueError("samples_ns is not a list")
        times = [_parse(sample, "samples_ns", False) for sample in samples]
        if not all(times):
            raise ValueError("samples_ns holds a time of 0")
        mean = statistics.fmean(times)
        return Process(
            tokens * 1e9 / mean, statistics.stdev(times) / mean if len(times) > 1 else 0, len(times)
        )
    mean_ns, mean_rate = _number(row, "avg_ns"), _number(row, "avg_ts")
    rate = tokens * 1e9 / mean_ns if mean_ns else mean_rate
    if not rate:
        raise ValueError("the row has no speed: avg_ns and avg_ts are 0 or missing")
    spread = (_number(row, "stddev_ts") or 0) / (mean_rate or rate)
    # A mean of rates is never below the true rate, nor far above it.
    if mean_rate and not 0.98 < mean_rate / rate < 100:
        raise ValueError(f"avg_ts is {mean_rate:g}, but avg_ns and the token counts give {rate:g}")
    return Process(rate, spread, DEFAULT_REPETITIONS if spread else 1)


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
        raise ValueError(f"{name} is `{words.printable(str(value))[:40]}`, which is not a usable number")
    return number


def _settings(fields: dict[str, Any]) -> dict[str, str]:
    """Spelt alike, whichever format and version of llama-bench wrote them."""
    settings = {}
    for name, value in fields.items():
        if not _NOT_SETTINGS.fullmatch(name) and value is not None:
            text = PureWindowsPath(str(value)).name if name == "model_filename" else str(value).strip()
            settings[name] = _SPELLINGS.get(text.lower()) or re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)
    return settings
