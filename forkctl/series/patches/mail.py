"""The text of a patch file. `git am` would lose a `[tag]` in the subject and all that follows a `---`."""

import email.utils
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import PurePath
from typing import NamedTuple

from forkctl import userfile
from forkctl.series.commits import Commit, Description, decode, encode
from forkctl.series.git import Git, scratch
from forkctl.series.patches import diffs, headers
from forkctl.series.patches.diffs import FileDiff, PatchError

_OWN_FIRST_LINE = f"From {'0' * 40} Mon Sep 17 00:00:00 2001"
_FOLDER_LINE = "The files that this patch adds are in the folder of the same name.\n"
_FOLDER = re.compile(rf"^{re.escape(_FOLDER_LINE.strip())}\r?\n(?:\r?\n)?", re.MULTILINE)

_FIELDS = r"(?:(?!Index: )[\w-]+:.*\n(?:[ \t]+\S.*\n)*)"
_HEAD = re.compile(rf"(?:From \S+ .*\n)?(?={_FIELDS}*?(?i:Subject):){_FIELDS}+")
_NEXT_MAIL = re.compile(r"^From \S+ .*\d\d:\d\d.*\n(?=[\w-]+:)", re.MULTILINE)
_NEXT_CHANGE = re.compile(
    rf"^(?:commit [0-9a-f]{{7}}.*\n(?:Author|Merge):|# HG changeset patch|From: .*\n{_FIELDS}{{0,9}}?Subject:)",
    re.M,
)
_LOGGED_MAIL = re.compile(r"From (?!0{40})\w{40} (.*\n)+Subject: \[PATCH\]")
_ENCODED = re.compile(
    r"^Content-(Type: *multipart|Transfer-Encoding: *(quoted|base64))|format=.?flowed", re.I | re.M
)
_ANY_DIFF = re.compile(r"^(?:diff -|Index: |--- \S|---\r?$)", re.MULTILINE)
_STAT = re.compile(r"^ \d+ files? changed.*\n(?: (?:create|delete|rename|copy|mode|rewrite) .*\n)*", re.M)
_STAT_BEFORE_DIFF = re.compile(rf"{_STAT.pattern}\r?\n(?=diff --git )|{_FOLDER.pattern}\Z", re.MULTILINE)


@dataclass(frozen=True)
class Mail:
    description: Description
    diff: bytes
    """The text from the first diff on. Empty if the file holds none."""
    parts: tuple[tuple[FileDiff, ...], ...] = ()
    """The diffs of each mail or commit in the file."""
    is_mail: bool = True
    fault: PatchError | None = None
    """Why the diffs cannot be trusted."""
    preface: str = ""
    """A cover letter, or any other text above the first mail that has a diff."""
    head: str = ""
    """That mail's header lines."""
    message: str = ""
    """The text from there to the notes, or all of it above a plain diff."""
    notes: str = ""
    """What is below the `---` line, between the diffs and after them, and the messages of later mails."""
    logged: tuple[int, ...] = ()
    """The author's time of each part, if the file is the output of `git log`."""


class _Piece(NamedTuple):
    """One mail or commit."""

    text: str
    line: int
    head: str
    above: str
    diff: str
    files: tuple[FileDiff, ...]
    remarks: str
    fault: PatchError | None


def parse(content: bytes, name: str) -> Mail:
    """Read mails or plain diffs, as any editor may have saved them."""
    pieces = list(_pieces(content))
    first = next((i for i, piece in enumerate(pieces) if piece.diff), 0)
    main = pieces[first]
    message, separator, notes = f"\n{_without_stat(main.above)}".rpartition("\n---\n")
    message, notes = (message[1:] + "\n" if message else "", notes) if separator else (notes[1:], "")
    notes = _FOLDER.sub("", notes)
    later = [f"{p.head}{_without_stat(p.above)}\n{p.remarks}" for p in pieces[first + 1 :]]
    stem = PurePath(name).stem
    return Mail(
        headers.of_mail(main.head, message.removeprefix("\n"), stem)
        if main.head
        else headers.of_plain(message, stem),
        encode("".join(piece.diff for piece in pieces)),
        tuple(piece.files for piece in pieces if piece.files),
        bool(re.search(r"(?im)^From:", main.head)),
        next((piece.fault for piece in pieces if piece.fault), None),
        "".join(piece.head + piece.above for piece in pieces[:first]),
        main.head,
        message,
        (notes if notes.strip() else "") + _set_off(main.remarks, *later),
        tuple(_logged([piece for piece in pieces if piece.diff])),
    )


def _logged(pieces: list[_Piece]) -> Iterator[int]:
    """`git log --format=email` writes mails that have no numbers, diffstat or signature."""
    for piece in pieces:
        if headers.GIT_LOG.match(piece.above):
            yield headers.of_plain(piece.above, "").time
        elif _LOGGED_MAIL.match(piece.head) and not re.search(r"(?m)^(---|-- )\r?$", piece.text):
            yield headers.of_mail(piece.head, "", "").time


def has_folder(content: bytes) -> bool:
    """Whether the file says that it is only a part of its patch."""
    return bool(_FOLDER.search(userfile.decode(content)[0]))


def joined(content: bytes, diff: bytes) -> bytes:
    """A patch file, with the diff of its folder at the end."""
    return encode(_FOLDER.sub("", userfile.decode(content)[0]).removesuffix("\n") + "\n") + diff


def split(content: bytes) -> list[tuple[bytes, int]]:
    """Each mail or commit that has a diff, and its first line. One without, such as a cover letter, joins the next."""
    found: list[tuple[bytes, int]] = []
    waiting = ""
    for piece in _pieces(content):
        if piece.diff:
            found.append((encode(waiting + piece.text), piece.line - waiting.count("\n")))
        waiting = "" if piece.diff else waiting + piece.text
    return [*found[:-1], (found[-1][0] + encode(waiting), found[-1][1])] if found else []


def _pieces(content: bytes) -> Iterator[_Piece]:
    """No line of a hunk can start one."""
    text = userfile.decode(content)[0].removesuffix("\n") + "\n"
    starts = sorted({0, *(match.start() for match in _NEXT_MAIL.finditer(text))})
    line = 1
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        rest = text[start:end]
        while rest:
            # Only what follows a diff can be another change: a message may quote one.
            diff = _own_stat(rest) or re.search(r"^(@@ -|diff --git )", rest, re.MULTILINE)
            following = diff and _NEXT_CHANGE.search(rest, diff.end())
            piece = rest[: following.start()] if following else rest
            yield _read(piece, line)
            rest, line = rest[len(piece) :], line + piece.count("\n")


def _own_stat(text: str) -> re.Match[str] | None:
    """In an export, the diffstat shows where the diff starts, so the message is free to quote another."""
    if not (text.startswith(_OWN_FIRST_LINE) and (separator := re.search(r"^---\r?$", text, re.MULTILINE))):
        return None
    return _STAT_BEFORE_DIFF.search(text, separator.end())


def _read(text: str, line: int) -> _Piece:
    match = _HEAD.match(text)
    head = match[0] if match else ""
    head, body = _decoded(head, text[len(head) :])
    stat = _own_stat(head + body)
    if stat:
        skipped = body[: stat.end() - len(head)]
    else:  # as in `git am`, a mail's message is only text
        start = _ANY_DIFF.search(body) if head else None
        skipped = body[: start.start()] if start else "" if not head or "\n@@ -" in body else body
    first = line + (match[0] if match else "").count("\n") + skipped.count("\n")
    files, start_line, remarks, fault = diffs.read(body[len(skipped) :], first, indented=not head)
    *above, diff = body.split("\n", skipped.count("\n") + start_line)
    if head and not fault and "\n---\n" in f"\n{remarks}" and _STAT.search(remarks):
        cause = "this diff stands above the mail's diffstat, so it may be a quotation, which `git am` would apply."
        fault = PatchError(files[0].line, cause, "Indent it if it is one. Otherwise delete the diffstat.")
    said = "".join(text.removesuffix("\r") + "\n" for text in above)
    return _Piece(text, line, head.replace("\r\n", "\n"), said, diff, files, remarks.strip("\n"), fault)


def _decoded(head: str, body: str) -> tuple[str, str]:
    """The mail as plain UTF-8, if a mail program has encoded it. A file that an editor saved as UTF-8 is that."""
    in_charset = "charset=" in head.lower() and re.search("[\udc80-\udcff]", body.partition("\n---")[0])
    if not (_ENCODED.search(head) or in_charset):
        return head, body
    text = (head + body).replace("\r\n", "\n") if "\r\n" in head else head + body
    with scratch() as git:
        parts = git.git_dir / "message", git.git_dir / "diff"
        result = git.run("mailinfo", "-k", "--encoding=UTF-8", *parts, input=encode(text), check=False)
        if result.returncode:
            return head, body
        body = "\n" + decode(b"".join(part.read_bytes() for part in parts))
    said = re.sub(r"\AAuthor: (.*)\nEmail: (.*)", r"From: \1 <\2>", decode(result.stdout)).rstrip("\n") + "\n"
    head = re.sub(r"(?im)^(From|Date|Subject|Content-[\w-]+):.*\n([ \t].*\n)*", "", head)
    return f"{head}{said}Content-Type: text/plain; charset=UTF-8\n", body if body.endswith(
        "\n"
    ) else f"{body}\n"


def _without_stat(text: str) -> str:
    stats = list(_STAT.finditer(text))
    if (
        not stats
        or "\n---\n" not in f"\n{text[: stats[-1].start()]}"
        or "\n---\n" in text[stats[-1].end() - 1 :]
    ):
        return text
    above = text[: stats[-1].start()].split("\n")[:-1]
    while re.match(r" \S.*\| +(\d|Bin)", above[-1]):
        above.pop()
    return "".join(f"{line}\n" for line in above) + text[stats[-1].end() :].removeprefix("\n")


def _set_off(*texts: str) -> str:
    """Text that moves into the notes is indented, so that it is not read as a mail or a diff again."""
    texts = tuple(re.sub(r"(?m)^---\n", "\n", f"{text}\n").strip("\n") for text in texts)
    return "".join(textwrap.indent(f"{text}\n\n", "    ") for text in texts if text.strip())


def render(git: Git, commit: Commit, old: Mail | None = None, edits: str | None = None) -> bytes:
    """A commit in the format of `git format-patch`, less what varies between machines and git versions.

    The notes of the `old` file stay, and are joined by what it said of its origin if the message lacks that now.
    `edits` is the commit's tree without the files that go in the patch's folder.
    """
    about = commit.description
    name = (
        f'"{email.utils.quote(about.author)}"' if re.search(r'[][()@,;:\\"]', about.author) else about.author
    )
    offset = timedelta(hours=int(about.zone[:-2]), minutes=int(about.zone[0] + about.zone[-2:]))
    lines = [
        _OWN_FIRST_LINE,
        f"From: {name} <{about.email}>",
        f"Date: {email.utils.format_datetime(datetime.fromtimestamp(about.time, timezone(offset)))}",
        f"Subject: [PATCH] {about.subject}",
    ]
    if not (about.author + about.message).isascii():
        lines += [
            "MIME-Version: 1.0",
            "Content-Type: text/plain; charset=UTF-8",
            "Content-Transfer-Encoding: 8bit",
        ]
    lines += ["", *([about.body] if about.body else []), "---", ""]
    notes = _origin(old, about.message) + old.notes if old else ""
    return encode("\n".join(lines) + notes) + _diff(git, commit, edits)


def refresh(git: Git, commit: Commit, old: Mail, edits: str | None = None) -> bytes:
    """The `old` file with the diff of the commit in place of its own."""
    return encode(f"{old.preface}{old.head}{old.message}---\n{old.notes}") + _diff(git, commit, edits)


def _origin(old: Mail, new_message: str) -> str:
    own = old.head.startswith(_OWN_FIRST_LINE)
    commit = "".join(re.findall(r"\AFrom (?!0{40})[0-9a-f]{40} .*\n", old.head))
    fields = headers.left_behind(old.head, "" if own else f"{old.description.body}\n", new_message)
    return _set_off(old.preface, commit + fields)


def _diff(git: Git, commit: Commit, edits: str | None) -> bytes:
    options = ("--patch", "--stat=80", "--summary", "--full-index", "--binary", "--find-renames", "-l0")
    diff = git.run("diff-tree", "-r", *options, commit.parents[0], edits or commit.tree).stdout
    if edits in (None, commit.tree):
        return diff
    return encode(_FOLDER_LINE) + (b"\n" + diff if diff else b"")
