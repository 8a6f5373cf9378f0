"""The name of a BUILD that forkctl compiles: a profile, a part of the series, and a ref."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from forkctl.errors import InputError
from forkctl.series.upstream import remote

Variant = Literal["", "stock", "upto", "without", "with"]

_NAME = re.compile(
    r"(?P<profile>[^:@]+)(?::(?P<with>with)=(?P<change>.+)"
    r"|(?::(?:(?P<stock>stock)|(?P<part>upto|without)=(?P<patch>[^@]+)))?(?:@(?P<ref>.+))?)"
)


@dataclass(frozen=True)
class Ref:
    """`REF` of upstream, or `URL#REF` of another repository."""

    name: str
    url: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        if re.search(r"https?://[^/]*@|://[^/@]*:[^/]*@", text, re.IGNORECASE):
            raise InputError(
                "A repository's URL holds a user or a token, and a build's name is stored with its results.",
                "Leave that out, and let a git credential helper supply it.",
            )
        if page := re.fullmatch(r"(https://[^#]+)/pull/(\d+)(/\w*)?(#.*)?", text):  # pasted from a browser
            return cls(f"pull/{page[2]}/head", page[1])
        url, _, name = text.rpartition("#")
        if not name or "://" in name or text.startswith("#"):
            raise InputError(f"`{text}` is not a ref.", "Write a branch, a tag, pull/N/head or URL#REF.")
        return cls(name, url)

    def __str__(self) -> str:
        return f"{self.url}#{self.name}" if self.url else self.name

    def anchored(self, base: Path) -> Self:
        """With the path of a local repository made absolute."""
        return replace(self, url=self.url and remote.locate(self.url, base))


@dataclass(frozen=True)
class BuildName:
    profile: str
    variant: Variant = ""
    patch: str = ""
    """The one that `upto` or `without` names."""
    ref: Ref | None = None
    """What takes the place of the pin; for `with`, the change that is added to the series."""

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _NAME.fullmatch(text)
        if not found:
            profile = profile_in(text)
            raise InputError(
                f"`{text}` is not a build.",
                f"Did you mean `{profile}:stock`? The other forms are {profile}:upto=PATCH, "
                f"{profile}:without=PATCH, {profile}:with=REF and {profile}[:stock]@REF.",
            )
        variant, ref = found["with"] or found["stock"] or found["part"] or "", found["change"] or found["ref"]
        return cls(found["profile"], variant, found["patch"] or "", Ref.parse(ref) if ref else None)  # type: ignore[arg-type]

    def __str__(self) -> str:
        if self.variant == "with":
            return f"{self.profile}:with={self.ref}"
        parts = ((":", self.variant), ("=", self.patch), ("@", self.ref))
        return self.profile + "".join(f"{mark}{part}" for mark, part in parts if part)


def profile_in(name: str) -> str:
    return re.split("[:@]", name)[0]


def as_file_name(name: str) -> str:
    """A ref may hold slashes, and a URL be long. Its end tells the most."""
    profile = profile_in(name)
    rest = re.sub(r"\b([0-9a-f]{9})[0-9a-f]{31}\b", r"\1", name.removeprefix(profile))
    return profile + re.sub(r"[^\w.+-]", "-", rest, flags=re.ASCII)[-60:]
