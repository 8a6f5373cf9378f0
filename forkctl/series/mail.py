"""The text of a patch file. `git am` would lose a `[tag]` in the subject and all that follows a `---`."""

import email
import email.errors
import email.header
import email.utils
import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import PurePath

from forkctl import userfile
from forkctl.series.commits import Commit, Description, decode, encode, split_message
from forkctl.series.git import Git

_UNKNOWN_AUTHOR = ("Unknown", "unknown@localhost")
_UNKNOWN_DATE = (946684800, "+0000")  # fixed, so that commit ids repeat

_MAIL = re.compile(r"(From \S+ .*\n)?(?=(?:[\w-]+:.*\n(?:[ \t].*\n)*)*?(?i:Subject):)")
_DIFFSTAT = re.compile(r"^---\n(?: .*\n)*? \d+ files? changed.*\n(?: .*\n)*\n(?=diff --git )", re.MULTILINE)
_DIFF = re.compile(r"^(diff -|Index: |--- \S.*\n\+\+\+ )", re.MULTILINE)
_PREFIX = re.compile(r"^\[[^\]]*\bPATCH[^\]]*\]\s*")


@dataclass(frozen=True)
class Mail:
    description: Description
    diff: bytes
    """Empty if the file holds none."""

    @property
    def upstream_status(self) -> str | None:
        match = re.search(r"^Upstream-Status:(.*(?:\n[ \t]+.*)*)", self.description.body, re.M | re.I)
        return " ".join(match[1].split()) if match else None


def parse(content: bytes, name: str) -> Mail:
    """Read a mail-format patch or a plain diff, as any editor may have saved it."""
    text = _as_text(content)
    mail = _MAIL.match(text)
    if not mail:
        message, diff = _split_diff(text)
        subject, body = split_message(message)
        if not subject or re.match(r"commit [0-9a-f]{7}|Only in ", subject):
            subject, body = PurePath(name).stem, message.strip("\n")
        return Mail(Description(*_UNKNOWN_AUTHOR, *_UNKNOWN_DATE, subject, body), encode(diff))

    head, _, rest = text[mail.end() :].partition("\n\n")
    headers = email.message_from_string(head.encode(errors="replace").decode())
    if str(headers["Content-Transfer-Encoding"]).lower() in ("quoted-printable", "base64"):
        payload = email.message_from_bytes(encode(text[mail.end() :])).get_payload(decode=True)
        rest = decode(payload) if isinstance(payload, bytes) else ""
    message, diff = _split_diff(rest)
    sender = _header(headers["From"])
    if forwarded := re.match(r"From: (.*<.*>)\n\n", message):  # sent by someone other than its author
        sender, message = forwarded[1], message[forwarded.end() :]
    subject = _PREFIX.sub("", _header(headers["Subject"])) or PurePath(name).stem
    subject, body = split_message(f"{subject}\n\n{message}")
    return Mail(Description(*_author(sender), *_date(_header(headers["Date"])), subject, body), encode(diff))


def _as_text(content: bytes) -> str:
    text, _ = userfile.decode(content)
    # A patch to a CRLF file has CRLF in its hunks, but never on the diff's own lines.
    if re.search(r"^(diff --git |@@ -\d).*\r\n", text, re.MULTILINE):
        text = text.replace("\r\n", "\n")
    return text if text.endswith("\n") else text + "\n"


def _split_diff(text: str) -> tuple[str, str]:
    if stat := _DIFFSTAT.search(text):
        return text[: stat.start()], text[stat.end() :]
    start = _DIFF.search(text)
    if not start:
        return text, ""
    message, separator, notes = f"\n{text[: start.start()]}".rpartition("\n---\n")
    return (message if separator else notes)[1:], text[start.start() :]


def _header(value: object) -> str:
    text = re.sub(r"\n[ \t]+", " ", str(value or "")).strip()
    try:
        text = str(email.header.make_header(email.header.decode_header(text))) if "=?" in text else text
    except (LookupError, UnicodeError, email.errors.HeaderParseError):
        return text
    return text.replace("\n", " ")


def _author(sender: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.*?)\s*<([^<>]*)>", sender)
    name, address = (email.utils.unquote(match[1]), match[2]) if match else email.utils.parseaddr(sender)
    name, address = re.sub("[<>]", "", name).strip(), re.sub("[<>]", "", address)
    return (name or address, address) if name or address else _UNKNOWN_AUTHOR


def _date(text: str) -> tuple[int, str]:
    try:
        date = email.utils.parsedate_to_datetime(text)
    except ValueError:
        return _UNKNOWN_DATE
    date = date.replace(tzinfo=date.tzinfo or timezone(timedelta()))
    return max(0, int(date.timestamp())), date.strftime("%z")


def render(git: Git, commit: Commit) -> bytes:
    """A commit in the format of `git format-patch`, less what varies between machines and git versions."""
    about = commit.description
    name = (
        f'"{email.utils.quote(about.author)}"' if re.search(r'[][()@,;:\\"]', about.author) else about.author
    )
    offset = timedelta(hours=int(about.zone[:-2]), minutes=int(about.zone[0] + about.zone[-2:]))
    lines = [
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001",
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
    options = ("--patch", "--stat=80", "--summary", "--full-index", "--binary", "--find-renames", "-l0")
    diff = git.run("diff-tree", "-r", *options, commit.parents[0], commit.tree).stdout
    return encode("\n".join(lines)) + diff
