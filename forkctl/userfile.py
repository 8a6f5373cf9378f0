"""Reads the YAML files that people write: fork.yaml, build profiles and matrices.

YAML's own typing misreads them (`010` is 8, `off` is False, `0.30` is 0.3), so every scalar but null stays
the text that was typed, and the field that receives it decides what it means.
"""

import io
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import pydantic
import ruamel.yaml as yaml
import webencodings

from forkctl.errors import InputError, suggest
from forkctl.storage import check_format
from forkctl.typed import parse_count

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
MAX_EXPANDED_BYTES = 10_000_000
MAX_NESTING = 20

Location = tuple[str | int, ...]
SectionT = TypeVar("SectionT", bound="Section")


class Section(pydantic.BaseModel):
    """A mapping in a user's file. Unknown keys are errors."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


def decode(content: bytes) -> tuple[str, str]:
    """The text of a UTF-8 or UTF-16 file without its byte order mark, and the name of its encoding.

    A byte that is not text stands for itself, so a patch to a Latin-1 file keeps its content.
    """
    try:
        text, encoding = webencodings.decode(content, "utf-8", errors="surrogateescape")
    except UnicodeDecodeError:
        raise InputError("The file begins as UTF-16, but is damaged.", "Save it as UTF-8.") from None
    return text, encoding.name


def as_yaml(content: object, compact: bool = False) -> str:
    """In the order given. With `compact`, a list or mapping of plain values takes one line."""
    writer = yaml.YAML(typ="safe", pure=True)
    writer.default_flow_style = None if compact else False
    writer.width, writer.representer.sort_base_mapping_type_on_output = MAX_BYTES, False
    writer.dump(content, output := io.StringIO())
    return output.getvalue()


@dataclass(frozen=True)
class Document:
    """A file's values, and the line of each."""

    name: str
    data: dict[str, Any]
    lines: dict[Location, int]
    format: int = 1

    def where(self, location: Location) -> str:
        while location and location not in self.lines:
            location = location[:-1]
        return f"{self.name}:{self.lines[location]}" if location else self.name

    def validate(self, schema: type[SectionT], context: object = None) -> SectionT:
        try:
            return schema.model_validate(self.data, context=context)
        except pydantic.ValidationError as failure:
            # A misspelt key also shows as a missing one; the misspelling is the better message.
            error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
        location = error["loc"]
        where, key = self.where(location), ".".join(p for p in location if isinstance(p, str))
        if error["type"] == "extra_forbidden":
            known = _keys_at(schema, location[:-1])
            raise InputError(f"{where}: unknown key `{key}`.", suggest(str(location[-1]), known))
        if error["type"] == "missing":
            raise InputError(f"{where}: the key `{key}` is missing.", "Add it.")
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] in ("model_type", "dict_type"):
            message = "expected indented `name: value` lines"
        elif error["input"] is None and error["type"] != "value_error":
            message = "a value is missing"
        message += "" if message.endswith("?") else "."
        raise InputError(f"{where}: {key}: {message}" if key else f"{where}: {message}")


def _keys_at(schema: Any, location: Location) -> list[str]:
    if not (isinstance(schema, type) and issubclass(schema, pydantic.BaseModel)):
        if get_origin(schema) is dict:  # its key is the user's own
            location = location[1:]
        return [key for inner in get_args(schema) for key in _keys_at(inner, location)]
    names = [part for part in location if isinstance(part, str)]
    if not names:
        return [field.alias or name for name, field in schema.model_fields.items()]
    return _keys_at(schema.model_fields[names[0]].annotation, tuple(names[1:]))


def read(path: Path, known_format: int = 1) -> Document:
    """Parse a YAML mapping. Its optional `format` key is checked and removed."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, the limit for a YAML file.", "Is it the right file?")
    root = _compose(path, content)
    if root is None:
        return Document(str(path), {}, {})
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}: expected `key: value` lines.", "Put a space after each colon.")
    reader = _NodeReader(path)
    document = Document(str(path), reader.convert(root, ()), reader.lines)
    try:
        found = parse_count(document.data.pop("format", 1))
    except ValueError as error:
        raise InputError(f"{document.where(('format',))}: format: {error}.") from None
    check_format(found, known_format, path)
    return replace(document, format=found)


def _compose(path: Path, content: bytes) -> yaml.Node | None:
    try:
        with warnings.catch_warnings(action="ignore", category=yaml.error.ReusedAnchorWarning):
            root: yaml.Node | None = yaml.YAML(typ="safe", pure=True).compose(content)
    except yaml.error.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        if "\N{NO-BREAK SPACE}".encode() in content:
            raise InputError(
                f"{path}{line}: not valid YAML: the file has no-break spaces, as text copied from a page does.",
                "Replace them with ordinary spaces.",
            ) from None
        raise InputError(
            f"{path}{line}: not valid YAML: {error.problem}.",
            "Indent with spaces, close every bracket, and put text with `: ` or `\\` in single quotes.",
        ) from None
    except yaml.error.YAMLError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.") from None
    except (AssertionError, OverflowError, ValueError) as error:  # an unknown version, or a wrong `\U` escape
        raise InputError(f"{path} is not valid YAML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.", f"Use at most {MAX_NESTING} levels.") from None
    return root


class _NodeReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Location, int] = {}
        self.values = 0
        self.size = 0

    def convert(self, node: yaml.Node, location: Location) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or len(location) > MAX_NESTING:
            raise InputError(
                f"{self.path} expands to over {MAX_VALUES:,} values or {MAX_NESTING} levels.",
                "Write it with fewer aliases (`*name`).",
            )
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*location, i)) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        self._count(node.value)
        return None if str(node.tag).endswith(":null") else node.value

    def _count(self, text: str) -> None:
        self.size += len(text.encode(errors="replace"))
        if self.size > MAX_EXPANDED_BYTES:
            raise InputError(
                f"{self.path} expands to over {MAX_EXPANDED_BYTES // 10**6} MB of text.",
                "Write it with fewer aliases (`*name`).",
            )

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line, key = key_node.start_mark.line + 1, key_node.value
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{self.path}:{line}: a key must be a plain name.")
            self._count(key)
            if key in own:
                raise InputError(
                    f"{self.path}:{line}: `{key}` is already set on line {self.lines[*location, key]}.",
                    "Keep one of them; a list, such as [a, b], gives several values.",
                )
            self.lines[*location, key] = line
            value = self.convert(value_node, (*location, key))
            if str(key_node.tag).endswith(":merge") and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own
