"""Writes a pin into fork.yaml, leaving the rest of the file as its author wrote it."""

import io
import re
import textwrap
from typing import Any

import ruamel.yaml

from forkctl import userfile
from forkctl.errors import InputError
from forkctl.fork import FOLDERS_FORMAT, Upstream


class _AsTyped(ruamel.yaml.resolver.VersionedResolver):
    """Takes `0.30` and `010` for text, as forkctl does, so that they are written back unchanged."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return super().resolve(kind, value, implicit if value in ("", "<<", None) else (False, False))


def new_file(pin: Upstream, format: int = FOLDERS_FORMAT, **others: object) -> bytes:
    return userfile.as_yaml(
        {"format": format, **others, "upstream": pin.model_dump(exclude_none=True)}
    ).encode()


def rewrite(content: bytes, pin: Upstream) -> bytes:
    """Change `commit` and `pypi`. Comments, other keys, the encoding and the line endings stay."""
    original, encoding = userfile.decode(content)
    text = "\n".join(original.splitlines()) + "\n"
    try:
        entry = _upstream_lines(text)
        lines = text.splitlines(keepends=True)
        lines[entry] = [_edit("".join(lines[entry]), pin)]
        before, after = (ruamel.yaml.YAML(typ="base").load(version) for version in (text, "".join(lines)))
        written = Upstream.model_validate(after["upstream"] | {"url": pin.url})
        intact = written == pin and after == before | {"upstream": after["upstream"]}
    except (KeyError, ValueError, ruamel.yaml.error.YAMLError):
        intact = False
    if not intact:
        raise InputError(
            "Cannot write the new pin into fork.yaml.",
            "Write `upstream` there as plain `key: value` lines, without anchors, and try again.",
        )
    text = "".join(lines).replace("\n", "\r\n" if "\r\n" in original else "\n")
    mark = content.removesuffix(original.encode(encoding))
    return mark + text.encode(encoding)


def allow_folders(content: bytes) -> bytes:
    """Raise `format`, and change nothing else."""
    original, encoding = userfile.decode(content)
    document, lines = editor().load(original), re.split(r"(?<=\n)", original)
    row, column = (
        document.lc.value("format") if "format" in document else document.lc.key(next(iter(document)))
    )
    before, after = lines[row][:column], lines[row][column:]
    if "format" in document:
        after = re.sub(r"[^\s,}]+", str(FOLDERS_FORMAT), after, count=1)
    else:
        gap = ", " if document.fa.flow_style() else ("\r\n" if "\r\n" in original else "\n") + before
        after = f"format: {FOLDERS_FORMAT}{gap}{after}"
    lines[row] = before + after
    return content.removesuffix(original.encode(encoding)) + "".join(lines).encode(encoding)


def _upstream_lines(text: str) -> slice:
    """Only these go through the YAML writer, which would respace the others."""
    root: Any = editor().compose(text)
    key, last = {key.value: (key, value) for key, value in root.value}["upstream"]
    if root.flow_style or any(isinstance(token, ruamel.yaml.AliasToken) for token in editor().scan(text)):
        return slice(root.start_mark.line, None)
    while isinstance(last, ruamel.yaml.MappingNode) and not last.flow_style:
        last = last.value[-1][1]
    return slice(key.start_mark.line, last.end_mark.line + bool(last.end_mark.column))


def editor() -> ruamel.yaml.YAML:
    """Reads and writes YAML with its comments, and with each value as it was typed."""
    tool = ruamel.yaml.YAML()
    tool.Resolver, tool.preserve_quotes, tool.width = _AsTyped, True, userfile.MAX_BYTES
    return tool


def _edit(text: str, pin: Upstream) -> str:
    tool = editor()
    document = tool.load(textwrap.dedent(text))
    upstream = document["upstream"]
    step = 2 if upstream.fa.flow_style() else upstream.lc.col
    tool.indent(mapping=step)
    upstream["commit"] = pin.commit
    if not pin.pypi:
        upstream.pop("pypi", None)
    elif isinstance(upstream.get("pypi"), dict):
        upstream["pypi"].update(pin.pypi.model_dump())
    else:
        upstream["pypi"] = pin.pypi.model_dump()
    tool.dump(document, output := io.StringIO())
    edited = output.getvalue()
    # The comments of a removed entry stay behind.
    lost = [comment for comment in re.findall(r"(?<!\S)#.*", text) if comment not in edited]
    edited += "".join(f"{' ' * step}{comment}\n" for comment in lost)
    return textwrap.indent(edited, text[: len(text) - len(text.lstrip(" "))])
