"""Cuts a diff into files and hunks, and accounts for every line. What a file's header means is left to git.

git and GNU patch skip what they do not understand, such as the end of a hunk whose header counts too few lines.
Here anything that looks like a change and is not part of one is a fault.
"""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from forkctl.series.commits import decode, encode
from forkctl.series.git import Git

Kind = Literal["modify", "create", "delete", "rename", "copy"]

_HUNK = r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@"
_FIELD = r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:dis)?similarity index|index) (.+)\n"
_NAMES = r"--- (?P<minus>.*)\n\+\+\+ (?P<plus>.*)\n"
_BLOCK = r"(?:literal|delta) \d+\n(?:.+\n)*\n?"
_HEADER = re.compile(
    rf"^(?:diff --git (?P<both>.*)\n(?={_FIELD}|--- )(?P<fields>(?:{_FIELD})*)|(?=--- .*\n\+\+\+ .*\n[@+ -]))"
    rf"(?:{_NAMES})?(?P<binary>GIT binary patch\n(?:{_BLOCK})*|Binary files .*\n)?",
    re.MULTILINE,
)
_LEAD_IN = re.compile(
    r"(?:^(?:diff -|Index: |={20}|RCS file: |retrieving revision ).*\n){1,9}\Z", re.MULTILINE
)
_SIGNATURE = re.compile(r"^-- *\n(?![+ -])(?:(?:cgit|GitLab|libgit2|\d+\.\d+)\b.*\n)?", re.MULTILINE)
_QUOTED = r'"(?:[^"\\]|\\[0-3][0-7]{2}|\\[abfnrtv"\\])*"'
_STAMP = re.compile(
    r" +(\d{4}-\d\d-\d\d \d\d:\d\d.*|\w{3} \w{3} +\d+ \d\d:\d\d.*|\((?:revision|working|nonex).*\))$"
)
# `diff -N` dates a missing file to the start of 1970, in its own time zone.
_ABSENT = re.compile(r"1969-12-31|1970-01-01|(Dec 31|Jan +0?1) [\d:]+ 19(69|70)|\(nonexistent\)")
_NO_BREAK = "\n\\ No newline at end of file\n"
_EMPTY = ("0" * 40, "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391")  # the ids of no file, and of an empty one
_KINDS: dict[Kind, str] = {
    "create": "new file mode",
    "delete": "deleted file mode",
    "rename": "rename from",
    "copy": "copy from",
}

_REMAKE = "Make the diff again with `git diff` or `diff -u`."
_RECOUNT = "Correct the numbers in the @@ line, as `recountdiff` does, or make the diff again."
_UNUSABLE = {
    r"diff --(cc|combined) |@@@ -": (
        "this is the combined diff of a merge, which cannot be applied.",
        "Make the diff against one parent: `git diff MERGE^ MERGE`.",
    ),
    r"\*{15}.*\n\*\*\* |[\d,]+[acd][\d,]+\n[<>]|diff -e ": (
        "this is a context or normal diff, not a unified one.",
        _REMAKE,
    ),
    r"((Binary files|Files|Symbolic links) .+ and .+ differ|File .+ while file .+)$": (
        "the diff says that these files differ, but not how.",
        "Make it with `git diff --binary`, or delete this line.",
    ),
    _HUNK: (
        "this hunk follows neither another hunk nor a file's `---` and `+++` lines.",
        f"Put those lines back. If text is in between: {_RECOUNT}",
    ),
}
_INDENTED = {
    rf"[ \t>]+\+\+\+ .*\n.*{_HUNK}": ("this diff is indented or quoted.", "Remove what is in front of it.")
}


class PatchError(Exception):
    """Why a patch cannot be used, and the line of its file that shows it."""

    def __init__(self, line: int, cause: str, fix: str | None = None) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line, self.cause, self.fix = line, cause, fix


@dataclass(frozen=True)
class Hunk:
    line: int
    start: int
    new_start: int
    """The index of its first line in the file, before and after."""
    lines: tuple[str, ...]
    """Each starts with a space, `-` or `+`, and ends with its line break if the file has one there."""
    padded: bool = False
    """Whether the text ended early, and blank context is assumed, which editors trim."""
    heading: str = ""
    """What follows the numbers, usually the start of the function that it is in."""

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
        return replace(self, start=self.new_start, new_start=self.start, lines=lines)

    def __str__(self) -> str:
        """Git searches from the new line number, which it takes for that of the first line even if there is none."""
        head = f"@@ -{self.start + bool(self.old)},{len(self.old)} +{self.new_start + 1},{len(self.new)} @@\n"
        return head + "".join(line if line.endswith("\n") else line + _NO_BREAK for line in self.lines)


@dataclass(frozen=True)
class FileDiff:
    line: int
    kind: Kind
    old: str
    new: str
    """Both as written, with their prefixes. Empty for /dev/null."""
    hunks: tuple[Hunk, ...]
    fields: Mapping[str, str] = field(default_factory=dict)
    """The lines of git's header, by their first words. A plain diff has none."""
    modes: tuple[str, str] = ("", "")
    ids: tuple[str, str] = ("", "")
    """The start of the blob's id before and after."""
    binary: tuple[str, ...] | None = None
    """The forward and the backward block. Empty if the diff only says that the files differ."""

    @property
    def changed_lines(self) -> list[tuple[str, str]]:
        """Each with the file's name, and with its `+` or `-`."""
        return [(self.new or self.old, line) for hunk in self.hunks for line in hunk.lines if line[0] != " "]

    def reversed(self) -> Self:
        if self.kind == "copy":
            raise PatchError(self.line, "a copy cannot be reversed.", "Make the diff the other way round.")
        opposite: dict[Kind, Kind] = {"create": "delete", "delete": "create"}
        kind, hunks = opposite.get(self.kind, self.kind), tuple(hunk.reversed() for hunk in self.hunks)
        binary = self.binary and (self.binary[::-1] if len(self.binary) == 2 else ())
        swapped = replace(self, old=self.new, new=self.old, modes=self.modes[::-1], ids=self.ids[::-1])
        return replace(swapped, kind=kind, hunks=hunks, binary=binary)


Parts = Sequence[Sequence[FileDiff]]


class Reading(NamedTuple):
    files: tuple[FileDiff, ...]
    start: int
    """The number of lines above the first diff."""
    remarks: str
    """The text between and after the diffs."""
    fault: PatchError | None


def read(text: str, first: int, *, indented: bool) -> Reading:
    """`text` ends with a line break, and starts at line `first`. With `indented`, a diff counts even if it is."""
    lines, text = text.split("\n")[:-1], text.replace("\r\n", "\n")
    files: list[FileDiff] = []
    start, remarks, at, position = len(lines), "", 0, 0
    try:
        while True:
            header = _HEADER.search(text, position)
            prose = text[position : header.start() if header else None]
            for pattern, refusal in (_UNUSABLE | _INDENTED if indented else _UNUSABLE).items():
                if found := re.search(f"(?m)^(?:{pattern})", prose):
                    raise PatchError(first + at + prose.count("\n", 0, found.start()), *refusal)
            said = _LEAD_IN.sub("", prose) if header else prose
            remarks += _without_changes(said, first + at, files[-1]) if files else ""
            if not header:
                return Reading(tuple(files), start, remarks, None)
            start, at = start if files else said.count("\n"), at + prose.count("\n")
            line, at, hunks = first + at, at + header[0].count("\n"), []
            body = at
            while at < len(lines) and lines[at].startswith("@@"):
                hunk, at = _hunk(lines, at, first)
                hunks.append(hunk)
            position = header.end() + sum(len(row.removesuffix("\r")) + 1 for row in lines[body:at])
            files.append(_file(header, line, tuple(hunks)))
    except PatchError as fault:
        return Reading(tuple(files), start, remarks, fault)


def changed_lines(git: Git, old: str, new: str) -> list[tuple[str, str]]:
    """Between two trees, as in `FileDiff`."""
    text = decode(git.run("diff-tree", "-r", "-U0", "--no-prefix", old, new).stdout)
    return [line for diff in read(text, 1, indented=False).files for line in diff.changed_lines]


def _without_changes(prose: str, first: int, last: FileDiff) -> str:
    """The text after a diff, less git's signature. Refuses a line that was meant as part of the diff."""
    parts, adjacent = _SIGNATURE.split(prose, maxsplit=1), True  # whether all lines so far could be a hunk's
    cause = (
        f"the hunk at line {last.hunks[-1].line} counts too few lines" if last.hunks else "no hunk holds it"
    )
    for number, line in enumerate(parts[0].split("\n"), first):
        is_prose = re.match("-{3,} *$" if adjacent else r"-{3,} *$|- [^\s*]", line)
        if line.startswith(("+", "-")) and not is_prose:
            raise PatchError(number, f"this change would be left out: {cause}.", _RECOUNT)
        adjacent = adjacent and line[:1] in " \t\\"
    return "".join(parts)


def _hunk(lines: Sequence[str], at: int, first: int) -> tuple[Hunk, int]:
    """The hunk that starts at that index, and the index after it."""
    line, header = first + at, re.match(_HUNK, lines[at])
    if not header:
        raise PatchError(line, "this @@ line lacks its line numbers, as in `@@ -4,7 +4,8 @@`.", _REMAKE)
    # A patch to a CRLF file has CRLF in its hunks, but not on the diff's own lines unless an editor put it there.
    resaved = "\r" if lines[at].endswith("\r") else ""
    old, new = int(header[2] or 1), int(header[4] or 1)
    counts = f"the hunk at line {line} counts {old} old and {new} new lines"
    body: list[str] = []
    while (at := at + 1) < len(lines) and (old or new or lines[at].startswith("\\ ")):
        text = lines[at].removesuffix(resaved)
        text = f" {text}" if text[:1] in "\t" else text  # the space of a context line is easily lost
        if text[0] == "\\" and body:
            body[-1] = body[-1].removesuffix("\n")
            continue
        next_file = old * new > 1 and re.match(f"{_NAMES}@@ -", "\n".join(lines[at : at + 3]))
        if text[0] not in " +-" or next_file:
            cause = f"{counts} and is not complete here, or this line has lost its first space."
            raise PatchError(first + at, cause, _RECOUNT)
        old, new = old - (text[0] != "+"), new - (text[0] != "-")
        if min(old, new) < 0:
            raise PatchError(first + at, f"{counts}, and this is one too many.", _RECOUNT)
        body.append(f"{text}\n")
    if old != new or old > 3:
        raise PatchError(first + at - 1, f"{counts}, but the text ends here: it may be cut short.", _RECOUNT)
    if all(text[0] == " " for text in body):
        raise PatchError(line, "this hunk changes nothing within the lines that it counts.", _RECOUNT)
    start, new_start = (max(0, int(header[group]) - (header[group + 1] != "0")) for group in (1, 3))
    heading = header.string[header.end() :].strip()
    return Hunk(line, start, new_start, (*body, *[" \n"] * old), bool(old), heading), at


def _file(header: re.Match[str], line: int, hunks: tuple[Hunk, ...]) -> FileDiff:
    (minus, no_old), (plus, no_new) = (_name(header[side] or "") for side in ("minus", "plus"))
    if header["both"] is None:
        if not hunks:
            raise PatchError(line + 2, "an @@ line must follow the names of the file.", _REMAKE)
        created, deleted = no_old and not (minus and hunks[0].old), no_new and not (plus and hunks[0].new)
        return FileDiff(line, "create" if created else "delete" if deleted else "modify", minus, plus, hunks)
    fields: dict[str, str] = {key: value.strip() for key, value in re.findall(_FIELD, header["fields"])}
    fields["diff"] = header["both"]
    kind: Kind = next((kind for kind, key in _KINDS.items() if key in fields), "modify")
    moved = [_unquote(fields[key]) for key in (f"{kind} from", f"{kind} to") if key in fields]
    old, new = _git_names(header["both"], moved)
    if header["minus"]:
        kind = "create" if not minus else "delete" if not plus else kind
        old, new = minus or (old if plus == new else ""), plus or (new if minus == old else "")
    if not (old or new) or (moved and not (len(moved) == 2 and new.endswith(moved[1]))):
        raise PatchError(line, "the lines of this header do not agree on the file's name.", _REMAKE)
    if moved:  # these names have no prefix, so they tell how long that of the others is
        fields["prefix"] = new.removesuffix(moved[1])
    index = re.match(r"(\w{4,40})\.\.(\w{4,40}) ?(\d*)", fields.get("index", ""))
    before, after, mode = index.groups() if index else ("", "", "")
    modes: tuple[str, str] = (
        fields.get("old mode", fields.get("deleted file mode", mode)),
        fields.get("new mode", fields.get("new file mode", mode)),
    )
    empty = all(any(known.startswith(id) for known in _EMPTY) for id in (before, after))
    needs_no_lines = (empty or before == after) and (kind != "modify" or "new mode" in fields)
    if not (hunks or header["binary"] or needs_no_lines):
        cause = f"the changes to {new or old} are missing here."
        raise PatchError(line + header[0].count("\n"), cause, _REMAKE)
    binary = tuple(re.findall(_BLOCK, header["binary"])) if header["binary"] else None
    return FileDiff(line, kind, old, new, hunks, fields, modes, (before, after), binary)


def _name(text: str) -> tuple[str, bool]:
    """The name on a `---` or `+++` line, and whether that line says that the file does not exist."""
    name, _, stamp = (text if "\t" in text else _STAMP.sub(r"\t\1", text)).partition("\t")
    if name.strip() in ("/dev/null", "nul", "NUL"):
        return "", True
    return _unquote(name if stamp else name.rstrip()), bool(_ABSENT.search(stamp))


def _git_names(both: str, moved: Sequence[str]) -> tuple[str, str]:
    """The two names on a `diff --git` line, where a space may be part of either."""
    splits = [(_unquote(both[: gap.start()]), _unquote(both[gap.end() :])) for gap in re.finditer(" ", both)]
    for old, new in splits:
        same = old == new or ("/" in old and old.partition("/")[2] == new.partition("/")[2])
        if old.endswith(moved[0]) and new.endswith(moved[-1]) if moved else same:
            return old, new
    return splits[0] if len(splits) == 1 else ("", "")


def _unquote(name: str) -> str:
    if not re.fullmatch(_QUOTED, name):
        return name
    return decode(codecs.decode(encode(name[1:-1]), "unicode_escape").encode("latin-1"))
