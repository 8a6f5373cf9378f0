"""Reads the prompts of a workload: a built-in set, or a user's file."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import ruamel.yaml

from forkctl.errors import InputError, suggest
from forkctl.measure import moved
from forkctl.measure.traffic import Traffic, items, sessions
from forkctl.runs.folder import RunFolder
from forkctl.runs.record import PromptFile
from forkctl.typed import resolve_path
from forkctl.userfile import decode

BUILT_IN = ("chat", "code", "agent")
MAX_BYTES = 512 << 20

_FORMS = (
    "A prompts file is plain text (one prompt), or JSON or JSON Lines of items such as "
    '{"prompt": ...} or {"messages": [...]}.'
)
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".yaml", ".yml")
_JSON = (".json", ".jsonl", ".ndjson")
_SPACE = re.compile(r"\s*")
_NAMED = 12

_loaded: dict[PromptFile, Traffic] = {}
"""A pipe can be read only once, and a long log should be."""


def load(name: str, base: Path = Path()) -> Traffic:
    """`name` is a built-in set, or a path relative to `base`."""
    if name in BUILT_IN:
        return _built_in(name)
    path = resolve_path(name, base)
    content = _read(
        path, MAX_BYTES + 1, "Check the path." if path.suffix or "/" in name else suggest(name, BUILT_IN)
    )
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{path} is over {MAX_BYTES >> 20} MB, the limit for a prompts file.", "Keep a part of its lines."
        )
    return _parsed(path, content)


def of_run(folder: RunFolder) -> dict[str, Traffic]:
    """By the name that `Settings.prompts` uses. A run holds none of their text, so it goes back to the files."""
    manifest, found = folder.manifest, {}
    for name in {cell.settings.prompts for cell in manifest.cells if cell.settings.prompts}:
        if file := manifest.prompts.get(name):
            found[name] = _loaded.get(file) or _again(file, folder.path)
        elif records := folder.copied_prompts().get(name):
            found[name] = _traffic(name, ((f"item {n}", record) for n, record in enumerate(records, 1)))
        elif name in BUILT_IN:
            found[name] = _built_in(name)
        else:
            raise InputError(f"The run has lost its copy of {name}, and cannot go on.", "Start a new run.")
    return found


def _again(file: PromptFile, run: Path) -> Traffic:
    """A log that has grown since is read as far as it was. One that has moved with the run is found again."""

    def digest(path: Path) -> str | None:
        return hashlib.sha256(_read(path, file.size, fix)).hexdigest() if path.is_file() else None

    fix = "Put it back, or start a new run. `forkctl report` still reads this one."
    if not (path := moved.find(file.path, run, file.sha256, digest)):
        raise InputError(
            f"The prompts in {file.path} have changed or are gone, so the run cannot go on.", fix
        )
    return _loaded.setdefault(file, _parsed(Path(path), _read(Path(path), file.size, fix)))


def _read(path: Path, most: int, fix: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"Cannot read the prompts in {path}: {error.strerror}.", fix) from None


@functools.cache
def _built_in(name: str) -> Traffic:
    content = resources.files(__package__).joinpath(f"sets/{name}.yaml").read_bytes()
    records = ruamel.yaml.YAML(typ="safe").load(content)
    if isinstance(records, dict):
        records = records["requests"]
    return _traffic(name, ((f"item {n} of {name}", record) for n, record in enumerate(records, 1)))


def _parsed(path: Path, content: bytes) -> Traffic:
    file = PromptFile(
        path=str(path.absolute()), size=len(content), sha256=hashlib.sha256(content).hexdigest()
    )
    if file not in _loaded:
        text = _text(path, content)
        is_json = path.suffix.lower() in _JSON or _begins_with_json(text)
        records = _records(text, path) if is_json else [(path.name, text.strip())]
        _loaded[file] = replace(_traffic(path.name, records), file=file)
    return _loaded[file]


def _text(path: Path, content: bytes) -> str:
    if path.suffix.lower() in _TABLES:
        raise InputError(
            f"{path} would be sent whole, as one prompt.", f"{_FORMS} Convert it, or call it .txt."
        )
    text, _ = decode(content)
    if "\0" in text or (not text.isascii() and re.search("[\udc80-\udcff]", text)):
        raise InputError(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.")
    if not text or text.isspace():
        raise InputError(f"{path} is empty.", _FORMS)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _after_space(text: str, start: int) -> int:
    return _SPACE.match(text, start).end()  # type: ignore[union-attr]


def _begins_with_json(text: str) -> bool:
    """Whether a file with another ending is a log all the same, and no prompt that only quotes some JSON."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, _after_space(text, 0))
    except (ValueError, RecursionError):
        return False
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and text[_after_space(text, end) :][:1] in ("", "{", "[")


def _records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each after its place. JSON and JSON Lines are both values that follow one another."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (following := _after_space(text, end)) < len(text):
        start, line = following, line + text.count("\n", start, following)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}:{_fault(error, line)}.", _FORMS) from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{path}:{line}: it is nested too deeply, or a number is too long.", _FORMS
            ) from None
        shared = {}
        if isinstance(value, dict) and isinstance(value.get("prompts"), list):
            shared, value = value, value.pop("prompts")
        if not isinstance(value, list) or _are_messages(value):
            yield f"{path.name}:{line}", value
            continue
        for number, record in enumerate(value, 1):
            own = record if isinstance(record, dict) else {"prompt": record}
            yield f"{path.name}:{line}: item {number}", shared | own


def _fault(error: json.JSONDecodeError, line: int) -> str:
    """`line` is where the value began. A line that was cut off shows only when the next one begins."""
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    if error.lineno > line and error.colno == 1 and rest[:1] in ("", "{"):
        return f"{line}: not valid JSON: what begins here is never closed"
    place = f"{rest!a} (column {error.colno})" if rest else "the end of the line"
    return f"{error.lineno}: not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')} at {place}"


def _are_messages(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and bool(value[0].keys() & {"role", "from"})


def _traffic(name: str, records: Iterable[tuple[str, Any]]) -> Traffic:
    reader, store, found, silent, is_log = items.Reader(), sessions.Store(), [], 0, False
    for place, record in records:
        try:
            if item := reader.read(record):
                found.append((item.session, store.requests(item, place)))
                is_log |= item.is_logged
            else:
                silent += 1
        except ValueError as error:
            raise InputError(f"{place}: {error}.", _FORMS) from None
        except KeyError as error:
            raise InputError(f"{place}: a part of it lacks `{error.args[0]}`.", _FORMS) from None
        except (TypeError, AttributeError, OverflowError, RecursionError):
            raise InputError(
                f"{place}: a part of it has another shape than its API gives it.", _FORMS
            ) from None
    if not found:
        raise InputError(f"{name} holds no prompt.", _FORMS)
    notes = []
    if silent:
        notes.append(f"In {silent:,} of the items of {name} the user says nothing, so they are left out.")
    if reader.trimmed:
        notes.append(
            f"In {reader.trimmed:,} of the items of {name} the model speaks first or last, which is left out."
        )
    if unsent := [f"`{key:.40}`" for key in sorted(reader.unsent)]:
        more = f" and {len(unsent) - _NAMED:,} more" if len(unsent) > _NAMED else ""
        notes.append(f"These parts of {name} are not sent: {', '.join(unsent[:_NAMED])}{more}.")
    conversations = sessions.group(found)
    return Traffic(conversations, is_log or len(conversations) < len(found), notes=tuple(notes))
