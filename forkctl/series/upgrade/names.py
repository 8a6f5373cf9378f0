"""Rewrites the names of patches that forkctl has folded into others, in profiles and matrices."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import ruamel.yaml

from forkctl import userfile
from forkctl.fork import Fork
from forkctl.series.upstream import pin

log = logging.getLogger(__name__)

FOLDED = {
    "prepare-ahead.patch": "run-ahead.patch",
    "draft-ahead.patch": "run-ahead.patch",
    "pad-where-free.patch": "decode-attention.patch",
    "draft-attention.patch": "decode-attention.patch",
    **{
        f"stream-{part}.patch": "fused-steps.patch"
        for part in ("products", "attention", "experts", "delta-net", "norms")
    },
}
"""The patches of earlier releases that have become part of another. One that is only renamed needs no entry."""


def rewritten(
    fork: Fork, merged: Mapping[str, str | None], successors: Mapping[str, str | None]
) -> dict[str, str]:
    """The files that change. `merged` are those that the upgrade writes anyway, and None is no successor."""
    stems = {
        old.removesuffix(".patch"): new and new.removesuffix(".patch") for old, new in successors.items()
    }
    paths = [*fork.profiles_dir.glob("*.y*ml"), *fork.matrices_dir.rglob("*.y*ml")] if stems else []
    changes = {}
    for path in sorted(path for path in paths if path.is_file()):
        name = path.relative_to(fork.root).as_posix()
        text = merged[name] if name in merged else userfile.decode(path.read_bytes())[0]
        if text and (new := _rewrite(name, text, stems)) != text:
            changes[name] = new
    return changes


def _rewrite(file: str, text: str, stems: Mapping[str, str | None]) -> str:
    def successor(found: re.Match[str]) -> str:
        old, new = found[2], stems[found[2]]
        if new:
            log.info("%s: %s is now part of %s.", file, old, new)
        else:
            log.warning("%s names %s, which forkctl no longer comes with. Take it out there.", file, old)
        return found[1] + (new or old)

    names = rf"({'|'.join(map(re.escape, stems))})(?=(?:\.patch)?(?![\w./-]))"
    in_build, in_list = re.compile(rf"(:upto=|:without=){names}"), re.compile(rf"(^|[\s,'\"]){names}")
    try:
        root = pin.editor().compose(text)
    except ruamel.yaml.error.YAMLError:
        return text  # it cannot be in use
    edits = {}
    for key, parent, items in _values(root, "", set()):
        seen: dict[str, bool] = {}
        for before, item in zip([*items[:1], *items], items, strict=False):
            start, end = item.start_mark.index, item.end_mark.index
            new = (in_list if key == "patches" else in_build).sub(successor, text[start:end])
            changed = new != text[start:end]
            gap = text[before.end_mark.index : start]
            if new in seen and (changed or seen[new]) and not (parent.flow_style and "#" in gap):
                edits[before.end_mark.index, end] = "".join(re.findall(r"\s*#[^\r\n]*", gap))
            elif changed:  # a list may be typed without its brackets
                edits[start, end] = ", ".join(dict.fromkeys(re.split(r",\s+", new)))
            seen[new] = changed or seen.get(new, False)
    for (start, end), new in sorted(edits.items(), reverse=True):
        text = text[:start] + new + text[end:]
    return text


def _values(node: Any, key: str, visited: set[int]) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each key, with its value and the scalars that this is or lists."""
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, ruamel.yaml.ScalarNode):
        yield key, node, [node]
    elif isinstance(node, ruamel.yaml.MappingNode):
        for name, value in node.value:
            yield from _values(value, name.value, visited)
    elif isinstance(node, ruamel.yaml.SequenceNode):
        if all(isinstance(item, ruamel.yaml.ScalarNode) and id(item) not in visited for item in node.value):
            yield key, node, node.value
        else:
            for item in node.value:
                yield from _values(item, key, visited)
