"""Writes a pin into fork.yaml, leaving the rest of the file as its author wrote it."""

import codecs
import json
import re
from typing import Any

import yaml

from forkctl.errors import InputError
from forkctl.fork import Upstream


def new_file(pin: Upstream, name: str | None = None) -> bytes:
    content = {"format": 1, **({"name": name} if name else {}), "upstream": pin.model_dump(exclude_none=True)}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode()


def rewrite(content: bytes, pin: Upstream) -> bytes:
    """Change `commit` and `pypi`. Comments, the encoding and the line endings stay."""
    boms = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF8: "utf-8"}
    bom = next((bom for bom in boms if content.startswith(bom)), b"")
    encoding = boms.get(bom, "utf-8")
    original = content.removeprefix(bom).decode(encoding)
    try:
        text = _edit(original.replace("\r\n", "\n").removesuffix("\n") + "\n", pin)
        written = yaml.load(text, yaml.BaseLoader)["upstream"]
        intact = Upstream.model_validate(written | {"url": pin.url}) == pin
    except (KeyError, ValueError, yaml.YAMLError):
        intact = False
    if not intact:
        raise InputError(
            "Cannot write the new pin into fork.yaml.",
            "Write `upstream` there as plain `key: value` lines, without anchors, and try again.",
        )
    return bom + (text.replace("\n", "\r\n") if "\r\n" in original else text).encode(encoding)


def _edit(text: str, pin: Upstream) -> str:
    upstream = _find(text, "upstream")[1]
    if isinstance(upstream, yaml.MappingNode) and upstream.flow_style:
        return _replace(text, upstream, json.dumps(pin.model_dump(exclude_none=True), ensure_ascii=False))
    text = _set(text, pin.commit, "upstream", "commit")
    if any(key.value == "pypi" for key, _ in upstream.value):
        if pin.pypi and isinstance(_find(text, "upstream", "pypi")[1], yaml.MappingNode):
            text = _set(text, pin.pypi.version, "upstream", "pypi", "version")
            return _set(text, pin.pypi.sha256, "upstream", "pypi", "sha256")
        text = _remove(text, *_find(text, "upstream", "pypi"))
    if not pin.pypi:
        return text
    key, value = _find(text, "upstream", "commit")
    indent, end = " " * key.start_mark.column, text.index("\n", value.end_mark.index) + 1
    entry = f"{indent}pypi:\n{indent * 2}version: {pin.pypi.version}\n{indent * 2}sha256: {pin.pypi.sha256}\n"
    return text[:end] + entry + text[end:]


def _find(text: str, *path: str) -> tuple[yaml.Node, yaml.Node]:
    node: Any = yaml.compose(text, yaml.SafeLoader)
    key = node
    for name in path:
        key, node = {k.value: (k, v) for k, v in node.value}[name]
    return key, node


def _set(text: str, value: str, *path: str) -> str:
    node = _find(text, *path)[1]
    quote = node.style if isinstance(node, yaml.ScalarNode) and node.style in ("'", '"') else ""
    return _replace(text, node, f"{quote}{value}{quote}")


def _replace(text: str, node: yaml.Node, value: str) -> str:
    return text[: node.start_mark.index] + value + text[node.end_mark.index :]


def _remove(text: str, key: yaml.Node, value: yaml.Node) -> str:
    """Take out an entry's lines, but not the comments on them."""
    last = value.value[-1][1] if isinstance(value, yaml.MappingNode) and not value.flow_style else value
    lines = text.split("\n")
    span = slice(key.start_mark.line, last.end_mark.line + 1)
    comments = (re.search(r"(?:^|\s)(#.*)", line) for line in lines[span])
    lines[span] = [" " * key.start_mark.column + comment[1] for comment in comments if comment]
    return "\n".join(lines)
