"""Release notes in Markdown, from the change of pin and patches."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from forkctl.builds.binaries import BuildRecord
from forkctl.release.previous import Contents
from forkctl.series.patches import mail
from forkctl.series.upstream import store
from forkctl.text import printable

_MOST_COMMITS = 100


def render(record: BuildRecord, now: Contents, before: Contents | None, downloads: str) -> str:
    blocks = [
        f"# {_text(record.fork)} {_text(now.name)}",
        "## Upstream",
        *_upstream(record, before),
        "## Patches",
        *_patches(now, before),
        downloads,
    ]
    return "\n\n".join(blocks)


def downloads(name: str, manifest: Mapping[str, Any], hashes: Mapping[str, str]) -> str:
    """The last section, and the only one that differs between the builds of a release."""
    needs = manifest["requires"]
    titles = {"glibc": "glibc", "glibcxx": "GLIBCXX", "nvidia_driver": "NVIDIA driver"}
    least = [f"{title} {needs[key]} or later" for key, title in titles.items() if needs[key]]
    lines = [
        f"## Download {_text(name)}\n",
        *(f"- {_text(file)}, with SHA-256 `{sha256}`" for file, sha256 in hashes.items()),
        f"- Programs: {_text(', '.join(manifest['programs']))}",
        f"- Needs: {_text(', '.join([*least, *needs['libraries']]))}",
        *(f"- **Not fit for release:** {reason}" for reason in manifest["not_fit_for_release"]),
    ]
    return "\n".join(lines) + "\n"


def _upstream(record: BuildRecord, before: Contents | None) -> Iterator[str]:
    new, day = record.upstream_commit, datetime.fromtimestamp(record.upstream_time, UTC).date()
    if before is None:
        yield f"It is built on llama.cpp `{new[:9]}` of {day}."
        return
    old = before.upstream_commit
    if old == new:
        yield f"llama.cpp stays at `{new[:9]}` of {day}, as in {_text(before.name)}."
        return
    yield f"llama.cpp moves from `{old[:9]}` in {_text(before.name)} to `{new[:9]}` of {day}."
    if hosted := re.fullmatch(r"(https://github\.com/[\w.-]+/[\w.-]+?)(?:\.git)?/?", record.upstream_url):
        yield f"[All of upstream's changes]({hosted[1]}/compare/{old}...{new})"
    # The history between two pins is here only if something has fetched it.
    git = store.repository()
    if git.run("merge-base", "--is-ancestor", "--end-of-options", old, new, check=False).returncode == 0:
        commits = git.text("log", "--first-parent", "--format=%H %s", f"{old}..{new}").split("\n")
        lines = [f"- `{line[:9]}` {_text(line[41:])}" for line in commits[:_MOST_COMMITS]]
        if len(commits) > _MOST_COMMITS:
            lines.append(f"- and {len(commits) - _MOST_COMMITS} earlier commits")
        yield "\n".join(lines)


def _patches(now: Contents, before: Contents | None) -> Iterator[str]:
    new = {name: mail.parse(content, name) for name, content in now.patches.items()}
    if before is None:
        yield "\n".join(_entry(name, patch) for name, patch in new.items()) or "There are none."
        return
    old = {name: mail.parse(content, name) for name, content in before.patches.items()}
    gone = {_changes(patch): name for name, patch in old.items() if name not in new}
    renamed = {
        n: gone.pop(_changes(patch)) for n, patch in new.items() if n not in old and _changes(patch) in gone
    }
    changed = [name for name in new if name in old and _changes(new[name]) != _changes(old[name])]
    groups = {
        "Added": [_entry(name, new[name]) for name in new if name not in old and name not in renamed],
        "Changed": [_entry(name, new[name]) for name in changed],
        "Renamed": [f"- {_text(was)} is now {_text(name)}" for name, was in renamed.items()],
        "Removed": [_entry(n, old[n]) for n in old if n not in new and n not in renamed.values()],
    }
    for title, entries in groups.items():
        if entries:
            yield f"### {title}\n\n" + "\n".join(entries)
    same = len(new.keys() & old.keys()) - len(changed)
    yield f"Unchanged since {_text(before.name)}: {same} of {len(new)}."


def _changes(patch: mail.Mail) -> tuple[bytes, ...]:
    """What it adds and removes. A rebase alters only context, line numbers and blob ids, which is no news."""
    incidental = (b" ", b"@@", b"index ")
    diff = re.sub(rb"(?m)^-- \r?\n\d.*\s*(?=\Z|^diff --git )", b"", patch.diff)  # git's signature
    diff = b"".join(sorted(re.split(rb"(?m)^(?=diff --git )", diff)))  # the files of a folder come last
    return tuple(line for line in diff.splitlines() if line and not line.startswith(incidental))


def _entry(name: str, patch: mail.Mail) -> str:
    why = " ".join(patch.description.body.strip().partition("\n\n")[0].split())
    return f"- **{_text(patch.description.subject)}** ({_text(name)}). {_text(why)}".rstrip()


def _text(text: str) -> str:
    """So that it shows as it was written."""
    return re.sub(r"[\\`*\[\]<>&~|$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
