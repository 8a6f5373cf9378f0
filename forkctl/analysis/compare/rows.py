"""Finds llama-bench's rows in its JSON, JSON lines, CSV or Markdown, among any other text."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_OBJECT = re.compile(r'\{\s*"')
_ROW_FIELD = re.compile(r'"(build_commit|model_type|n_prompt|avg_ts)"')
_JSON_LINE = re.compile(r'\s*["}\]]|[-+\d\s.,eE\[\]{}]*$|.*\{\s*("|$)')
_TEST = re.compile(r"(?:pp ?(\d+))?\+?(?:tg ?(\d+))?(?: ?@ ?d(\d+))?")
_BUILD = re.compile(r"\s*build: (\w+) \(\d+\)")
_COLUMNS = {
    "model": "model_type",
    "backend": "backends",
    "ngl": "n_gpu_layers",
    "sm": "split_mode",
    "threads": "n_threads",
    "nkvo": "no_kv_offload",
    "fa": "flash_attn",
    "mmap": "use_mmap",
    "dio": "use_direct_io",
    "lm": "load_mode",
    "embd": "embeddings",
    "nopo": "no_op_offload",
    "noh": "no_host",
    "rpk": "repack",
    "dev": "devices",
    "ts": "tensor_split",
    "ot": "tensor_buft_overrides",
    "fitt": "fit_target",
    "fitc": "fit_min_ctx",
}


@dataclass(frozen=True)
class Row:
    line: int
    fields: dict[str, Any] | None
    """Under their names in llama-bench's JSON. None: the row is cut off or garbled."""
    decimal_comma: bool = False


def find_rows(text: str) -> list[Row]:
    lines = re.split(r"\r\n|\r|\n", text.replace("\ufeff", ""))
    return sorted([*_json_rows(lines), *_csv_rows(lines), *_markdown_rows(lines)], key=lambda row: row.line)


def _json_rows(lines: list[str]) -> Iterator[Row]:
    """Object by object, as a crash leaves the array open and log lines land anywhere in it."""
    text = "\n".join(line if _JSON_LINE.match(line) else "" for line in lines)
    starts = [match.start() for match in _OBJECT.finditer(text)]
    line, counted = 1, 0
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        line, counted = line + text.count("\n", counted, start), start
        if _ROW_FIELD.search(text, start, end):
            try:
                yield Row(line, json.JSONDecoder().raw_decode(text[start:end])[0])
            except (ValueError, RecursionError):
                yield Row(line, None)


def _csv_rows(lines: list[str]) -> Iterator[Row]:
    header: list[str] = []
    delimiter = ","
    for number, line in enumerate(lines, 1):
        if "avg_ts" in line.lower() and "n_gen" in line.lower() and not re.search(r'"\s*:', line):
            delimiter = max(",;\t|", key=line.count)
            header = [name.lower() for name in _split(line, delimiter)]
        elif header and "{" not in line[:2]:
            values = _split(line, delimiter)
            # A row cut off within its last value would still have them all.
            whole = line.count('"') % 2 == 0 and not any(values[len(header) :]) and len(values) >= len(header)
            if whole and sum(map(bool, values)) > len(header) // 2:
                fields = dict(zip(header, values, strict=False))
                if fields.get("model_type") != "":  # else a spreadsheet's totals
                    yield Row(number, fields, delimiter != ",")
            elif sum(map(bool, values)) > len(header) // 2 or re.match(r'"\w+","', line):
                yield Row(number, None)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [
            value.strip()
            for value in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]
    except csv.Error:
        return []


def _markdown_rows(lines: list[str]) -> list[Row]:
    rows: list[Row] = []
    header: list[str] = []
    without_build = 0
    for number, line in enumerate(lines, 1):
        if build := _BUILD.match(line):
            for row in rows[without_build:]:
                if row.fields:
                    row.fields["build_commit"] = build[1]
            without_build, header = len(rows), []
        line = line.strip().lstrip("> ")
        if not line.startswith("|"):
            continue
        values = [value.strip().strip("*`") for value in line.strip("|").split("|")]
        if "test" in values and "t/s" in values:
            header = [_COLUMNS.get(name, name) for name in values]
        elif not any(character.isdigit() for character in line):
            header = header if re.fullmatch(r"[-:| ]+", line) else []  # a rule, or another tool's table
        elif header:
            whole = len(values) == len(header) and line.endswith("|")
            rows.append(
                Row(number, _markdown_fields(dict(zip(header, values, strict=True))) if whole else None)
            )
    return rows


def _markdown_fields(values: dict[str, str]) -> dict[str, Any] | None:
    test = _TEST.fullmatch(values.pop("test"))
    # The plus-minus sign is often mangled on its way here.
    rate = re.fullmatch(r"([\d.,]+)(?:[^\d.,]+([\d.,]+))?", values.pop("t/s"))
    if not test or not rate:
        return None
    prompt, generate, depth = test.groups("0")
    return values | {
        "n_prompt": prompt,
        "n_gen": generate,
        "n_depth": depth,
        "avg_ts": rate[1],
        "stddev_ts": rate[2],
    }
