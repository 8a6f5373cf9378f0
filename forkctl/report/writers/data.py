"""CSV and JSON, for spreadsheets and programs."""

import csv
import io
import json
from collections.abc import Mapping, Sequence

from forkctl.text import printable


def write_json(content: object) -> str:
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
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
