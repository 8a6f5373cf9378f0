"""CSV and JSON, for spreadsheets and programs."""

import csv
import io
import json
from collections.abc import Mapping, Sequence

from forkctl.report import private
from forkctl.text import printable


def write_json(content: object, exact: Mapping[str, object] | None = None) -> str:
    """`exact` are further keys whose paths a program needs as they are."""
    content = private.in_text(content)
    if exact and isinstance(content, dict):
        content |= exact
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_csv(rows: Sequence[Mapping[str, object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer.writerow(map(_field, columns))
    writer.writerows([_field(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()


def _field(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet takes these for the start of a formula, even `--flag`.
    text = printable(private.in_text(value))
    return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text
