"""Finds llama-bench's rows in its JSON, JSON lines, CSV, Markdown or SQL, among any other text."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forkctl.studies.compare.columns import MARKDOWN_NAMES

_OBJECT = re.compile(r'\{\s*"')
_ROW_FIELD = re.compile(r'"(build_commit|model_type|n_prompt|avg_ts)"')
_JSON_LINE = re.compile(r'\s*["}\]]|[-+\d\s.,eE\[\]{}]*$|.*\{\s*("|$)')
_TEST = re.compile(r"(?:pp ?(\d+))?\+?(?:tg ?(\d+))?(?: ?@ ?(?:d|pp)(\d+))?")
_BUILD = re.compile(r"\bbuild: (\S[^()|]{0,200}) \(\d+\)")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_CSV_ROW = re.compile(r'"[^"]*","\d*("|$)')
_MARKDOWN_ROW = re.compile(r"\| *(pp|tg) ?\d[\d+@ dptg]*\| *\d")
_INSERT = re.compile(
    r"""\bINSERT INTO ["']?(llama_bench|test)\b["']? ?(?:\(([^()]*)\))?(?: ?VALUES ?\((.*))?"""
)
_SQL_COLUMN = re.compile(r"\s*(\w+) (?:TEXT|INTEGER|REAL),?\s*")


@dataclass(frozen=True)
class Row:
    line: int
    fields: dict[str, Any] | None
    """Under their names in llama-bench's JSON. None: the row is cut off or garbled."""
    decimal_comma: bool = False
    sparse: bool = False
    """Whether it omits the settings that have their defaults."""


def find_rows(text: str) -> list[Row]:
    lines = re.split(r"\r\n|\r|\n", _COLOUR.sub("", text.replace("\ufeff", "")))
    rows = [*_json_rows(lines), *_csv_rows(lines), *_markdown_rows(lines), *_sql_rows(lines)]
    return sorted(rows, key=lambda row: row.line)


def parse_test(label: str) -> tuple[int, int, int] | None:
    """The prompt, generated tokens and depth. ik_llama.cpp's `tg64@pp512` is upstream's `tg64 @ d512`."""
    found = _TEST.fullmatch(label) if len(label) < 60 else None
    if not found or not (found[1] or found[2]):
        return None
    prompt, generate, depth = map(int, found.groups("0"))
    return prompt, generate, depth


def _json_rows(lines: list[str]) -> Iterator[Row]:
    """Object by object, as a crash leaves the array open and log lines land anywhere in it."""
    text = "\n".join(line if _JSON_LINE.match(line) else "" for line in lines)
    starts = [match.start() for match in _OBJECT.finditer(text)]
    line, counted = 1, 0
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        line, counted = line + text.count("\n", counted, start), start
        cut_in_first_name = '{"build_commit'.startswith("".join(text[start : min(end, start + 40)].split()))
        if cut_in_first_name or _ROW_FIELD.search(text, start, end):
            try:
                yield Row(line, json.JSONDecoder().raw_decode(text[start:end])[0])
            except (ValueError, RecursionError):
                yield Row(line, None)


def _csv_rows(lines: list[str]) -> Iterator[Row]:
    header: list[str] = []
    delimiter = ","
    for number, line in enumerate(lines, 1):
        if "INSERT INTO" in line or _MARKDOWN_ROW.search(line):
            continue
        if "avg_ts" in line.lower() and "n_gen" in line.lower() and not re.search(r'"\s*:', line):
            delimiter = max(",;\t|", key=line.count)
            header = [name.lower() for name in _split(line, delimiter)]
        elif header and "{" not in line[:2]:
            values = _split(line, delimiter)
            # A row cut off within its last value would still have them all.
            cut = line.count('"') % 2 or (line.endswith('",') and len(values) == len(header))
            whole = not cut and not any(values[len(header) :]) and len(values) >= len(header)
            if whole and sum(map(bool, values)) > len(header) // 2:
                fields = dict(zip(header, values, strict=False))
                if fields.get("model_type") != "":  # else a spreadsheet's totals
                    yield Row(number, fields, delimiter != ",")
            elif sum(map(bool, values)) > len(header) // 2 or _CSV_ROW.match(line):
                yield Row(number, None)
        elif _CSV_ROW.match(line):  # its header is lost
            yield Row(number, None)


def _split(line: str, delimiter: str, quote: str = '"') -> list[str]:
    try:
        values = csv.reader([line], delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        return [value.strip() for value in next(values, [])]
    except csv.Error:
        return []


def _sql_rows(lines: list[str]) -> Iterator[Row]:
    """The statements are only read, never run. Those of sqlite3's `.dump` name no columns."""
    declared: list[str] = []
    for number, line in enumerate(lines, 1):
        if "CREATE TABLE" in line:
            declared = []
        elif column := _SQL_COLUMN.fullmatch(line):
            declared.append(column[1])
        elif insert := _INSERT.search(line):
            table, listed, rest = insert.groups("")
            names = _split(listed, ",") or declared
            text, end, _ = rest.rpartition(");")
            # ik_llama.cpp, whose table is `test`, doubles a quote within a value. Upstream does not.
            values = text[1:-1].split("', '")
            if table == "test" or len(values) != len(names):
                values = _split(text, ",", "'")
            whole = end and len(values) == len(names)
            yield Row(number, dict(zip(names, values, strict=True)) if whole else None)


def _markdown_rows(lines: list[str]) -> list[Row]:
    rows: list[Row] = []
    header: list[str] = []
    without_build = 0
    for number, line in enumerate(lines, 1):
        if build := _BUILD.search(line):
            for row in rows[without_build:]:
                if row.fields:
                    row.fields["build_commit"] = build[1]
            without_build, header = len(rows), []
        if "|" not in line:
            continue
        # What stands before the table is a quotation mark, a log's time or the dots of a loading model.
        before, _, inside = line.strip().partition("|")
        values = _cells(inside, r"\|")
        in_table, is_result = not before.strip("> "), _MARKDOWN_ROW.search(line)
        if "test" in values and "t/s" in values:
            header = [MARKDOWN_NAMES.get(name, name) for name in values]
        elif in_table and not any(character.isdigit() for character in line) and inside.endswith("|"):
            header = header if re.fullmatch(r"[-:| ]+", inside) else []  # a rule, or another tool's table
        elif is_result or (header and in_table and re.search(r"\w", inside)):
            if len(values) > len(header):  # a pattern of -ot can hold a bar
                values = _cells(inside, r"(?<=\s)\|(?=\s)")
            whole = len(values) == len(header) and inside.endswith("|")
            fields = _markdown_fields(dict(zip(header, values, strict=True))) if whole else None
            rows.append(Row(number, fields, sparse=True))
    return rows


def _cells(line: str, bar: str) -> list[str]:
    return [value.strip().strip("*`") for value in re.split(bar, line.removesuffix("|"))]


def _markdown_fields(values: dict[str, str]) -> dict[str, Any] | None:
    test = parse_test(values.pop("test"))
    # The plus-minus sign is often mangled on its way here.
    rate = re.fullmatch(r"([\d.,]+)(?:[^\d.,]+([\d.,]+))?", values.pop("t/s"))
    if not test or not rate:
        return None
    counts = dict(zip(("n_prompt", "n_gen", "n_depth"), test, strict=True))
    return values | counts | {"avg_ts": rate[1], "stddev_ts": rate[2]}
