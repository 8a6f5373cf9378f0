"""Reads unified diffs, with or without git's extensions, and accounts for every line.

git and GNU patch skip what they do not understand, such as the end of a hunk whose header counts too few lines.
Here anything that looks like a change and is not part of one is a fault.
"""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, Self

from forkctl.series.commits import decode, encode

Kind = Literal["modify", "create", "delete", "rename", "copy"]

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_GIT_FIELD = re.compile(
    r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:dis)?similarity index|index) (.+)"
)
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_STAMP = re.compile(
    r" +(\d{4}-\d\d-\d\d \d\d:\d\d.*|\w{3} \w{3} +\d+ \d\d:\d\d.*|\((?:revision|working|nonex).*\))$"
)
_LEAD_IN = re.compile(r"diff -|Index: |={20}|RCS file: |retrieving revision ")
_VERSION = re.compile(r"(cgit|GitLab|libgit2|\d+\.\d+)\b.*")
_REMAKE = "Make the diff again with `git diff` or `diff -u`."
_RECOUNT = "Correct the numbers in the @@ line, as `recountdiff` does, or make the diff again."


class PatchError(Exception):
    """Why a patch cannot be used, and the line of its file that shows it."""

    def __init__(self, line: int, cause: str, fix: str | None = None) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line, self.cause, self.fix = line, cause, fix


@dataclass(frozen=True)
class Hunk:
    line: int
    old_start: int
    new_start: int
    lines: tuple[str, ...]
    """Each starts with a space, `-` or `+`, and ends with its line break if the file has one there."""
    padded: bool = False
    """Whether the text ended early, and blank context is assumed, which editors trim."""

    @property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def new(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]

    @property
    def context(self) -> tuple[int, int]:
        """The number of unchanged lines before the first change, and after the last."""
        marks = "".join(line[0] for line in self.lines)
        return len(marks) - len(marks.lstrip()), len(marks) - len(marks.rstrip())

    def reversed(self) -> Self:
        lines = tuple({"+": "-", "-": "+"}.get(line[0], " ") + line[1:] for line in self.lines)
        return replace(self, old_start=self.new_start, new_start=self.old_start, lines=lines)


@dataclass(frozen=True)
class FileDiff:
    line: int
    kind: Kind
    old: str
    new: str
    """Both as written, with their prefixes. Empty for /dev/null."""
    hunks: tuple[Hunk, ...] = ()
    git: bool = False
    prefix: int | None = None
    """How many folders are in front of the names, if a rename or a copy tells."""
    modes: tuple[str, str] = ("", "")
    ids: tuple[str, str] = ("", "")
    """The start of the blob's id before and after."""
    rewrite: bool = False
    binary: tuple[str, ...] | None = None
    """The forward and the backward block. Empty if the diff only says that the files differ."""

    def reversed(self) -> Self:
        if self.kind == "copy":
            raise PatchError(self.line, "a copy cannot be reversed.", "Make the diff the other way round.")
        opposite: dict[Kind, Kind] = {"create": "delete", "delete": "create"}
        return replace(
            self,
            kind=opposite.get(self.kind, self.kind),
            old=self.new,
            new=self.old,
            hunks=tuple(hunk.reversed() for hunk in self.hunks),
            modes=self.modes[::-1],
            ids=self.ids[::-1],
            binary=self.binary and (self.binary[::-1] if len(self.binary) == 2 else ()),
        )


@dataclass(frozen=True)
class Reading:
    files: tuple[FileDiff, ...]
    start: int
    """The index of the first line that belongs to a diff."""
    remarks: tuple[str, ...]
    """The text between and after the diffs."""
    fault: PatchError | None


def read(lines: Sequence[str], first: int, *, indented: bool) -> Reading:
    """`lines` have no line feeds, and start at line `first`. With `indented`, a diff counts even if it is."""
    reader = _Reader(lines, first, indented)
    fault = None
    try:
        reader.read()
    except PatchError as error:
        fault = error
    start = len(lines) if reader.start is None else reader.start
    return Reading(tuple(reader.files), start, tuple(reader.remarks), fault)


class _Reader:
    def __init__(self, lines: Sequence[str], first: int, indented: bool) -> None:
        self.lines, self.first, self.indented = lines, first, indented
        self.at = 0
        self.start: int | None = None
        self.files: list[FileDiff] = []
        self.remarks: list[str] = []

    def peek(self, ahead: int = 0) -> str:
        index = self.at + ahead
        return self.lines[index].removesuffix("\r") if index < len(self.lines) else ""

    @property
    def number(self) -> int:
        return self.first + self.at

    def read(self) -> None:
        while self.at < len(self.lines):
            begin, prose = self.at, []
            while self.at < len(self.lines) and not (self.at_git_header() or self.at_names()):
                self.refuse_other_formats()
                prose.append(self.peek())
                self.at += 1
            while prose and self.at < len(self.lines) and _LEAD_IN.match(prose[-1]):
                prose.pop()
            if self.files:
                self.remarks += self.without_changes(prose, begin)
            if self.at < len(self.lines):
                self.start = begin + len(prose) if self.start is None else self.start
                self.files.append(self.git_file() if self.at_git_header() else self.plain_file())

    def at_names(self, ahead: int = 0) -> bool:
        old, new, after = (self.peek(ahead + i) for i in range(3))
        return old.startswith("--- ") and new.startswith("+++ ") and after.startswith(("@@", "+", "-", " "))

    def at_git_header(self) -> bool:
        return self.peek().startswith("diff --git ") and bool(
            _GIT_FIELD.match(self.peek(1)) or self.at_names(1)
        )

    def refuse_other_formats(self) -> None:
        line, after = self.peek(), self.peek(1)
        if line.startswith(("diff --cc ", "diff --combined ", "@@@ -")):
            cause = "this is the combined diff of a merge, which cannot be applied."
            raise PatchError(self.number, cause, "Make the diff against one parent: `git diff MERGE^ MERGE`.")
        if (line.startswith("*" * 15) and after.startswith("*** ")) or (
            re.fullmatch(r"[\d,]+[acd][\d,]+", line) and after.startswith(("<", ">"))
        ):
            raise PatchError(self.number, "this is a context or normal diff, not a unified one.", _REMAKE)
        if line.startswith("diff -e "):
            raise PatchError(self.number, "this is an ed script, not a unified diff.", _REMAKE)
        if re.fullmatch(r"(Binary files|Files|Symbolic links) .+ and .+ differ|File .+ while file .+", line):
            cause = "the diff says that these files differ, but not how."
            raise PatchError(self.number, cause, "Make it with `git diff --binary`, or delete this line.")
        if _HUNK.match(line):
            cause = "this hunk follows neither another hunk nor a file's `---` and `+++` lines."
            raise PatchError(self.number, cause, f"Put those lines back. If text is in between: {_RECOUNT}")
        if self.indented and re.match(r"[\s>]+\+\+\+ ", line) and _HUNK.search(after):
            raise PatchError(
                self.number, "this diff is indented or quoted.", "Remove what is in front of it."
            )

    def without_changes(self, prose: list[str], begin: int) -> list[str]:
        """The text after a diff, less git's signature. Refuses a line that was meant as part of the diff."""
        adjacent = True  # whether all lines so far could belong to a hunk
        for index, (line, after) in enumerate(zip(prose, [*prose[1:], ""], strict=False)):
            if line.rstrip() == "--" and not after.startswith(("+", "-", " ")):
                return prose[:index] + prose[index + 1 + bool(_VERSION.fullmatch(after)) :]
            is_text = re.fullmatch("-{3,} *", line) or (not adjacent and re.match(r"- [^\s*]", line))
            if line.startswith(("+", "-")) and not is_text:
                hunks = self.files[-1].hunks
                cause = (
                    f"the hunk at line {hunks[-1].line} counts too few lines" if hunks else "no hunk holds it"
                )
                raise PatchError(
                    self.first + begin + index, f"this change would be left out: {cause}.", _RECOUNT
                )
            adjacent = adjacent and line[:1] in " \t\\"
        return prose

    def plain_file(self) -> FileDiff:
        line = self.number
        (old, no_old), (new, no_new) = self.names()
        hunks = self.hunks()
        if not hunks:
            raise PatchError(self.number, "an @@ line must follow the names of the file.", _REMAKE)
        kind: Kind = "modify"
        if no_old and not (old and hunks[0].old):
            kind = "create"
        elif no_new and not (new and hunks[0].new):
            kind = "delete"
        return FileDiff(line, kind, old, new, hunks)

    def names(self) -> tuple[tuple[str, bool], tuple[str, bool]]:
        self.at += 2
        return _name(self.peek(-2)[4:]), _name(self.peek(-1)[4:])

    def git_file(self) -> FileDiff:
        line, both = self.number, self.peek().removeprefix("diff --git ")
        self.at += 1
        fields: dict[str, str] = {}
        while field := _GIT_FIELD.fullmatch(self.peek()):
            fields[field[1]] = field[2]
            self.at += 1
        kinds: dict[str, Kind] = {
            "new file mode": "create",
            "deleted file mode": "delete",
            "rename from": "rename",
            "copy from": "copy",
        }
        kind: Kind = next((kind for key, kind in kinds.items() if key in fields), "modify")
        moved = [_unquote(fields[key]) for key in (f"{kind} from", f"{kind} to") if key in fields]
        old, new = _git_names(both, moved)
        if self.peek().startswith("--- ") and self.peek(1).startswith("+++ "):
            (minus, _), (plus, _) = self.names()
            kind = "create" if not minus else "delete" if not plus else kind
            old, new = minus or (old if plus == new else ""), plus or (new if minus == old else "")
        if not (old or new) or (moved and not (len(moved) == 2 and new.endswith(moved[1]))):
            raise PatchError(line, "the lines of this header do not agree on the file's name.", _REMAKE)
        index = re.match(r"([0-9a-f]{4,40})\.\.([0-9a-f]{4,40}) ?(\d*)", fields.get("index", ""))
        mode = index[3] if index else ""
        diff = FileDiff(
            line,
            kind,
            old,
            new,
            binary=self.binary(),
            hunks=self.hunks(),
            git=True,
            prefix=new.removesuffix(moved[1]).count("/") if moved else None,
            modes=(
                fields.get("old mode", fields.get("deleted file mode", mode)).strip(),
                fields.get("new mode", fields.get("new file mode", mode)).strip(),
            ),
            ids=(index[1], index[2]) if index else ("", ""),
            rewrite="dissimilarity index" in fields,
        )
        blank = ("0" * 40, "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391")  # no file, and an empty one
        empty = all(any(known.startswith(id) for known in blank) for id in diff.ids)
        unchanged = diff.ids[0] == diff.ids[1] or empty
        if not (
            diff.hunks
            or diff.binary is not None
            or (unchanged and (kind != "modify" or "new mode" in fields))
        ):
            raise PatchError(self.number, f"the changes to {new or old} are missing here.", _REMAKE)
        return diff

    def binary(self) -> tuple[str, ...] | None:
        if not self.peek().startswith(("GIT binary patch", "Binary files ")):
            return None
        self.at += 1
        blocks = []
        while re.fullmatch(r"(literal|delta) \d+", self.peek()):
            block = ""
            while self.peek():
                block += f"{self.peek()}\n"
                self.at += 1
            blocks.append(block)
            self.at += 1
        return tuple(blocks)

    def hunks(self) -> tuple[Hunk, ...]:
        found = []
        while self.peek().startswith("@@"):
            found.append(self.hunk())
        return tuple(found)

    def hunk(self) -> Hunk:
        line, header = self.number, _HUNK.match(self.peek())
        if not header:
            raise PatchError(line, "this @@ line lacks its line numbers, as in `@@ -4,7 +4,8 @@`.", _REMAKE)
        # A patch to a CRLF file has CRLF in its hunks, but not on the diff's own lines unless an editor put it there.
        resaved = self.lines[self.at].endswith("\r")
        old, new = int(header[2] or 1), int(header[4] or 1)
        counts = f"the hunk at line {line} counts {old} old and {new} new lines"
        body: list[str] = []
        self.at += 1
        while self.at < len(self.lines) and (old or new or self.peek().startswith("\\ ")):
            text = self.peek() if resaved else self.lines[self.at]
            text = f" {text}" if text[:1] in "\t" else text  # the space of a context line is easily lost
            if text[0] == "\\" and body:
                body[-1] = body[-1].removesuffix("\n")
            elif text[0] not in " +-" or (
                self.at_names() and self.peek(2).startswith("@@ -") and old * new > 1
            ):
                cause = f"{counts} and is not complete here, or this line has lost its first space."
                raise PatchError(self.number, cause, _RECOUNT)
            else:
                old, new = old - (text[0] != "+"), new - (text[0] != "-")
                if min(old, new) < 0:
                    raise PatchError(self.number, f"{counts}, and this is one too many.", _RECOUNT)
                body.append(f"{text}\n")
            self.at += 1
        if old != new or old > 3:
            raise PatchError(
                self.number - 1, f"{counts}, but the text ends here: it may be cut short.", _RECOUNT
            )
        if all(text[0] == " " for text in body):
            raise PatchError(line, "this hunk changes nothing within the lines that it counts.", _RECOUNT)
        return Hunk(line, int(header[1]), int(header[3]), (*body, *[" \n"] * old), padded=bool(old))


def _name(text: str) -> tuple[str, bool]:
    """The name on a `---` or `+++` line, and whether that line says that the file does not exist."""
    if quoted := re.match(_QUOTED, text):
        name, stamp = _unquote(quoted[0]), text[quoted.end() :]
    else:
        name, _, stamp = (text if "\t" in text else _STAMP.sub(r"\t\1", text)).partition("\t")
    if name.strip() in ("/dev/null", "nul", "NUL"):
        return "", True
    return name if quoted or stamp else name.rstrip(), _is_epoch(stamp.strip()) or "(nonexistent)" in stamp


def _is_epoch(stamp: str) -> bool:
    """`diff -N` dates a missing file to 1970, in its own time zone. GNU patch allows a day either way."""
    if re.fullmatch(r"(Wed Dec 31|Thu Jan +0?1) [\d:]+ 19(69|70).*", stamp):
        return True
    try:
        return abs(datetime.fromisoformat(stamp[:19] + "Z").timestamp()) < 25 * 3600
    except ValueError:
        return False


def _git_names(both: str, moved: Sequence[str]) -> tuple[str, str]:
    """The two names on a `diff --git` line, where a space may be part of either."""
    splits = [(_unquote(both[: gap.start()]), _unquote(both[gap.end() :])) for gap in re.finditer(" ", both)]
    for old, new in splits:
        if old.endswith(moved[0]) and new.endswith(moved[-1]) if moved else _same_but_for_prefix(old, new):
            return old, new
    return splits[0] if len(splits) == 1 else ("", "")


def _same_but_for_prefix(old: str, new: str) -> bool:
    return old == new or ("/" in old and old.partition("/")[2] == new.partition("/")[2])


def _unquote(name: str) -> str:
    if not re.fullmatch(r'"([^"\\]|\\[0-3][0-7]{2}|\\[abfnrtv"\\])*"', name):
        return name
    return decode(codecs.decode(encode(name[1:-1]), "unicode_escape").encode("latin-1"))


def quote(name: str) -> str:
    return '"' + re.sub(r'["\\\0-\x1f]', lambda match: f"\\{ord(match[0]):03o}", name) + '"'
