"""Reads, writes and copies commits."""

import contextlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from forkctl.series.git import Git
from forkctl.storage import write_atomically

UNSQUASHED = ("fixup! ", "squash! ", "amend! ")
"""How the subject of a commit starts that is to be folded into another."""


@dataclass(frozen=True)
class Description:
    """What a commit and a patch file both say about a change."""

    author: str
    email: str
    time: int
    zone: str
    subject: str
    body: str

    @property
    def message(self) -> str:
        return f"{self.subject}\n\n{self.body}\n" if self.body else f"{self.subject}\n"

    def field(self, name: str) -> list[str]:
        """The values of the message's lines that start with `name:`."""
        values = re.findall(rf"^{name}:(.*(?:\n[ \t]+.*)*)", self.body, re.MULTILINE | re.IGNORECASE)
        return [" ".join(value.split()) for value in values]

    @property
    def origin(self) -> str:
        """Where the change was taken from last. Empty for one of the fork's own."""
        return ["", *self.field("Origin")][-1]


@dataclass(frozen=True)
class Commit:
    id: str
    tree: str
    parents: tuple[str, ...]
    committed: int
    description: Description

    def __str__(self) -> str:
        return f"{self.id[:9]} ({self.description.subject})"


def decode(content: bytes) -> str:
    return content.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def split_message(message: str) -> tuple[str, str]:
    """The subject and the body. As in git, the subject is the whole first paragraph."""
    lines = "\n".join(line.rstrip() for line in message.split("\n"))
    subject, _, body = lines.strip("\n").partition("\n\n")
    return " ".join(line.strip() for line in subject.split("\n")), body.strip("\n")


def read(git: Git, commit: str) -> Commit:
    content = git.run("cat-file", "commit", commit).stdout
    text = decode(content)
    if encoding := re.search(r"^encoding (.+)", text.partition("\n\n")[0], re.MULTILINE):
        with contextlib.suppress(LookupError, UnicodeError):
            text = content.decode(encoding[1])
    head, _, message = text.partition("\n\n")
    headers = [line.partition(" ")[::2] for line in head.split("\n")]
    values = dict(headers)
    name, _, rest = values["author"].partition("<")
    email, _, date = rest.rpartition(">")
    time, zone = date.split()
    return Commit(
        commit,
        values["tree"],
        tuple(value for key, value in headers if key == "parent"),
        int(values["committer"].split()[-2]),
        Description(name.strip(), email, int(time), zone.replace("-0000", "+0000"), *split_message(message)),
    )


def since(git: Git, base: str, head: str) -> list[Commit]:
    """The commits after `base` along first parents, oldest first."""
    ids = git.text("rev-list", "--reverse", "--first-parent", f"{base}..{head}", "--").split()
    return [read(git, id) for id in ids]


def write(git: Git, tree: str, parent: str, description: Description) -> str:
    """Make a commit whose id depends on nothing but the arguments."""
    date = f"{description.time} {description.zone}"
    content = (
        f"tree {tree}\nparent {parent}\n"
        f"author {description.author} <{description.email}> {date}\n"
        f"committer forkctl <forkctl@localhost> {date}\n\n{description.message}"
    )
    return git.text("hash-object", "-t", "commit", "-w", "--stdin", input=encode(content))


def read_blobs(git: Git, ids: Sequence[str]) -> dict[str, bytes]:
    output = io.BytesIO(git.run("cat-file", "--batch", input="\n".join(ids).encode()).stdout if ids else b"")
    return {id: output.read(int(output.readline().split()[2]) + 1)[:-1] for id in ids}


def write_blobs(git: Git, contents: Sequence[bytes]) -> list[str]:
    """Their ids. `git` is a scratch repository."""
    paths = [git.git_dir / f"blob-{number}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return git.text("hash-object", "-w", "--no-filters", "--", *paths).split()


def list_objects(git: Git, commits: Sequence[str]) -> bytes:
    """The ids of the commits and their files, without history. Fails if any is absent."""
    return git.run("rev-list", "--objects", "--no-object-names", "--no-walk", *commits).stdout


def copy(source: Git, target: Git, base: str, on_top: Sequence[str] = ()) -> None:
    """Give `target` its own copy of an upstream commit, without its history, and of commits on top of it."""
    wanted = list_objects(source, [base, *on_top])
    answers = target.text("cat-file", "--batch-check", input=wanted).splitlines()
    missing = [line.split()[0] for line in answers if line.endswith(" missing")]
    if base in missing:
        mark_shallow(target, base)
    if missing:
        quoted = str(source.objects).replace("\\", "\\\\").replace('"', '\\"')
        target.using(GIT_ALTERNATE_OBJECT_DIRECTORIES=f'"{quoted}"').run(
            "pack-objects",
            "--quiet",
            "--window=0",
            target.objects / "pack" / "pack",
            input="".join(f"{name}\n" for name in missing).encode(),
        )


def mark_shallow(git: Git, commit: str) -> None:
    path = git.git_dir / "shallow"
    known = path.read_text().split() if path.exists() else []
    write_atomically(path, "".join(f"{name}\n" for name in sorted({*known, commit})))
