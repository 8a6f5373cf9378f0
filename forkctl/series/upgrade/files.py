"""Merges fork.yaml, profiles, matrices and workflows. A conflict is resolved in a copy, so the fork stays usable."""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from forkctl import storage, userfile
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import FILE_NAME, Fork, Upstream
from forkctl.series.commits import decode, encode
from forkctl.series.upgrade import texts
from forkctl.series.upstream import pin

log = logging.getLogger(__name__)

_YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class Conflicts:
    """The copies with markers, in .forkctl/upgrade/."""

    fork: Fork

    @property
    def folder(self) -> Path:
        return self.fork.state_dir / "upgrade"

    @property
    def _index(self) -> Path:
        return self.folder / "waiting.json"

    def waiting(self) -> dict[str, str]:
        """The files at which an upgrade has stopped, each with a digest of the conflict that it was given."""
        return dict(json.loads(self._index.read_text())) if self._index.exists() else {}

    def resolve(self, conflicts: Mapping[str, str], *, skip: bool) -> dict[str, str]:
        """The resolved text of each, or a stop. With `skip`, those that still have markers are left out."""
        before, digests = self.waiting(), {name: storage.digest(text) for name, text in conflicts.items()}
        resolved, open_ones = {}, []
        for name, text in conflicts.items():
            copy = self.folder / name
            is_new = before.get(name) != digests[name] or not copy.exists()
            if is_new:
                if copy.exists():
                    copy.replace(copy.with_name(f"{copy.name}.orig"))
                    log.warning("%s has changed since. Your earlier resolution is now %s.orig.", name, copy)
                copy.parent.mkdir(parents=True, exist_ok=True)
                storage.write_atomically(copy, text)
            if not (is_new or re.search(r"(?m)^(<{7}|>{7}) ", _text_of(copy.read_bytes()))):
                if name.endswith(_YAML):
                    userfile.read(copy)
                if name == FILE_NAME:
                    Fork.load(self.folder)
                resolved[name] = _text_of(copy.read_bytes())
            elif skip and not is_new:
                log.info("Left %s as it is.", name)
            else:
                open_ones.append(f"  {copy.relative_to(self.fork.root)}")
        if open_ones:
            storage.write_atomically(self._index, json.dumps(digests))
            raise ForkctlError(
                "\n".join(["Your edits conflict with this forkctl's version of these files:", *open_ones]),
                "Resolve the conflict in those copies, then run `forkctl upgrade --continue`. `--skip` keeps "
                "your own version of each, and `--abort` gives up.",
            )
        return resolved

    def settle(self) -> None:
        """The upgrade goes on to the patches."""
        self._index.unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def set_aside(self) -> None:
        self.settle()
        if self.folder.exists():
            kept = Path(tempfile.mkdtemp(prefix="upgrade-", dir=self.fork.state_dir))
            self.folder.replace(kept)
            log.info("The copies in which you resolve conflicts are now in %s.", kept)


def merge(
    fork: Fork, old: Mapping[str, str], new: Mapping[str, str], target: Upstream, *, skip: bool
) -> dict[str, str | None]:
    """The new text of each file that changes, or None for one to delete. fork.yaml gets the `target` pin."""
    own = {name: (fork.root / name).read_bytes() for name in {*old, *new} if (fork.root / name).exists()}
    ours = {name: _text_of(content) for name, content in own.items()}
    base, theirs = ({name: _text_of(encode(text)) for name, text in side.items()} for side in (old, new))
    present = dict(ours)
    for side in (base, ours, theirs):
        side[FILE_NAME] = _pinned(side[FILE_NAME], target)

    results: dict[str, str] = {}
    conflicts: dict[str, str] = {}
    for name, text in theirs.items():
        if name in base and name not in ours:  # the user has deleted it
            continue
        if name not in ours:
            merged = texts.Merged(text, True)
        elif name not in base:
            merged = texts.as_conflict(ours[name], text)
        else:
            merged = (texts.of_yaml if name.endswith(_YAML) else texts.by_line)(base[name], ours[name], text)
        (results if merged.clean else conflicts)[name] = merged.text
    results = {FILE_NAME: ours[FILE_NAME]} | results | Conflicts(fork).resolve(conflicts, skip=skip)

    changes: dict[str, str | None] = {
        name: text.replace("\n", "\r\n") if "\r\n" in userfile.decode(own.get(name, b""))[0] else text
        for name, text in results.items()
        if text != present.get(name)
    }
    defaults = as_fork(results[FILE_NAME]).default_matrices
    for name in sorted(base.keys() & ours.keys() - theirs.keys()):
        if ours[name] != base[name]:
            log.info("Keeping %s, which you edited. forkctl no longer comes with it.", name)
        elif name not in (f"matrices/{defaults.gpu}.yaml", f"matrices/{defaults.cpu}.yaml"):
            changes[name] = None
    return changes


def as_fork(text: str) -> Fork:
    """What a fork.yaml with this text declares."""
    with tempfile.TemporaryDirectory(prefix="forkctl-") as folder:
        Path(folder, FILE_NAME).write_bytes(encode(text))
        try:
            return Fork.load(Path(folder))
        except InputError as error:
            cause = error.message.replace(f"{folder}/", "")
            raise InputError(
                f"With your edits, this forkctl's fork.yaml would not be valid: {cause}",
                "Take that edit out of fork.yaml for the time of the upgrade.",
            ) from None


def _pinned(text: str, target: Upstream) -> str:
    same = as_fork(text).upstream.at(target.url) == target
    return text if same else decode(pin.rewrite(encode(text), target))


def _text_of(content: bytes) -> str:
    """How an editor saved a file is no edit."""
    text = userfile.decode(content)[0].replace("\r\n", "\n")
    return text if text.endswith("\n") or not text else f"{text}\n"
