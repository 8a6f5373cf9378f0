"""Reads who wrote a patch, when and why from the text above its diff.

That text may be a mail, Debian's DEP-3 fields, the output of `git log` or `hg export`, or just prose.
"""

import email.policy
import email.utils
import re
import textwrap
from datetime import UTC, datetime, timedelta, timezone

from forkctl.series.commits import Description, split_message

_UNKNOWN_AUTHOR = ("Unknown", "unknown@localhost")
_UNKNOWN_DATE = (946684800, "+0000")  # fixed, so that commit ids repeat

GIT_LOG = re.compile(r"\s*commit [0-9a-f]{7}")
_PREFIX = re.compile(r"^\[[^\]]*\bPATCH[^\]]*\]\s*")
_FIELD = re.compile(r"^([\w-]+):(.*(?:\n[ \t]+\S.*)*)\n", re.MULTILINE)
_FORWARDED = re.compile(r"From: .*<.*>\n((Date|Subject):.*\n([ \t].*\n)*)*\n")
_OF_THE_MAIL = re.compile(r"(From|Date|Subject|MIME-Version|Content-[\w-]+):", re.IGNORECASE)
# What Debian, Yocto, SUSE, Buildroot and others say of where a patch came from, and where it has been sent.
_PROVENANCE = re.compile(
    r"(Author|Origin|Source|Link|URL|Bug[\w-]*|Forwarded|Applied-Upstream|Last-Update|Upstream[\w-]*|CVE"
    r"|Git-(commit|repo)|Patch-mainline|[\w-]+-by|References(?=: *[^< ])):",
    re.IGNORECASE,
)


def of_mail(head: str, message: str, default_subject: str) -> Description:
    """Fields that tell of the patch's origin move to the end of the message, so that the commit has them."""
    fields = _values(head)
    if forwarded := _FORWARDED.match(message):  # sent by someone other than its author
        fields, message = fields | _values(forwarded[0]), message[forwarded.end() :]
    sender = "from" if "from" in fields else "author"
    extra = [
        field[0]
        for field in _FIELD.finditer(head)
        if (_PROVENANCE.match(field[0]) or field[1].lower() == "description")
        and (field[1].lower(), _unfold(field[2])) != (sender, fields.get(sender))
    ]
    subject = _PREFIX.sub("", fields.get("subject", "")) or default_subject
    paragraphs = (subject, message.strip("\n"), "".join(extra))
    return Description(
        *_author(fields.get(sender) or _values(message).get("author", "")),
        *_date(fields.get("date") or fields.get("last-update", "")),
        *split_message("\n\n".join(paragraph for paragraph in paragraphs if paragraph)),
    )


def of_plain(text: str, default_subject: str) -> Description:
    if GIT_LOG.match(text):
        text = _from_git_log(text.lstrip())
    elif text.startswith("# HG changeset patch"):
        text = _from_hg(text)
    elif re.search(r"^#+ *(Description|Subject|Author|From):", text, re.MULTILINE):
        text = re.sub(r"(?m)^#!.*\n|^#+ ?", "", text)
    fields = _values(text)
    used = [next((n for n in names if fields.get(n)), "") for names in (("author", "from"), ("date",))]
    author = _author(fields.get(used[0], ""))
    date = _date(fields.get("date") or fields.get("last-update", ""))
    for name in used if date != _UNKNOWN_DATE else used[:1]:
        text = re.sub(rf"(?im)^{name}:.*\n", "", text, count=1) if name else text
    if title := re.search(r"(?im)^(?:Description|Subject):\s*(.*)\n((?:[ \t].*\n)*)", text):
        more = re.sub(r"(?m)^\.$", "", textwrap.dedent(title[2])).strip("\n")
        rest = (text[: title.start()] + text[title.end() :]).strip("\n")
        text = "\n\n".join(paragraph for paragraph in (_PREFIX.sub("", title[1]), more, rest) if paragraph)
    subject, body = split_message(text)
    if not subject or subject.startswith("Only in ") or _PROVENANCE.match(subject):
        subject, body = split_message(f"{default_subject}\n\n{text}")
    return Description(*author, *date, subject, body)


def is_dated(about: Description) -> bool:
    return about.time != _UNKNOWN_DATE[0]


def left_behind(head: str, message: str, new_message: str) -> str:
    """What the old text says of a patch's origin and its new message does not."""
    fields = [field for field in _FIELD.finditer(head) if not _OF_THE_MAIL.match(field[0])]
    fields += [field for field in _FIELD.finditer(message) if _PROVENANCE.match(field[0])]
    kept = _values(new_message)
    return "".join(dict.fromkeys(field[0] for field in fields if field[1].lower() not in kept))


def _from_git_log(text: str) -> str:
    head, _, message = text.partition("\n\n")
    fields = _values(f"{head}\n")
    date = fields.get("authordate") or fields.get("date", "")
    message = re.sub(r"(?m)^ {4}", "", message).strip("\n")
    dated = "" if _date(date) == _UNKNOWN_DATE else f"Date: {date}\n"
    return f"Author: {fields.get('author', '')}\n{dated}{message}\n\nOrigin: commit:{head.split()[1]}\n"


def _from_hg(text: str) -> str:
    head = "".join(re.findall(r"\A(?:#.*\n)+", text))
    fields = dict(re.findall(r"(?m)^# (User|Date|Node ID) (.*)", head))
    lines = [f"Author: {fields.get('User', '')}"]
    if date := re.fullmatch(r"(\d{1,10}) (-?[0-4]?\d{1,4})", fields.get("Date", "")):
        zone = timezone(-timedelta(minutes=int(date[2]) // 60))
        lines.append(f"Date: {datetime.fromtimestamp(int(date[1]), zone).isoformat()}")
    lines.append(text.removeprefix(head).strip("\n"))
    return "\n".join(lines) + (f"\n\nOrigin: commit:{fields['Node ID']}\n" if "Node ID" in fields else "\n")


def _values(text: str) -> dict[str, str]:
    """The first value of each field, by its name in lower case."""
    return {field[1].lower(): _unfold(field[2]) for field in reversed(list(_FIELD.finditer(text)))}


def _unfold(value: str) -> str:
    text = re.sub(r"\n[ \t]+", " ", value).strip()
    return str(email.policy.default.header_factory("", text)).replace("\n", " ") if "=?" in text else text


def _author(sender: str) -> tuple[str, str]:
    if match := re.match(r"(.*?)\s*<([^<>]*)>(?:$|[,; ])", sender):
        name, address = email.utils.unquote(match[1]), match[2]
    else:
        name, address = email.utils.parseaddr(sender) if "@" in sender else (sender, "")
    name, address = re.sub("[<>\0]", "", name).strip(), re.sub("[<>\0]", "", address)
    return (name or address, address) if name or address else _UNKNOWN_AUTHOR


def _date(text: str) -> tuple[int, str]:
    text = re.sub(r"^(\w{3}) (\w{3}) +(\d+) ([\d:]+) (\d{4})", r"\1, \3 \2 \5 \4", text)  # as in `git log`
    try:
        if re.match(r"\d{4}-", text):
            date = datetime.fromisoformat(re.sub(r" (?=[+-])", "", text))
        else:
            date = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return _UNKNOWN_DATE
    date = date.replace(tzinfo=date.tzinfo or UTC)
    return max(0, int(date.timestamp())), date.strftime("%z")[:5]
