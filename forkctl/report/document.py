"""A report's content, apart from its format. All text in it is plain; each writer escapes it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: list[str]


@dataclass(frozen=True)
class Table:
    """The first column names the row. The others hold figures or single words."""

    header: list[str]
    rows: list[list[str]]
    ends_in_prose: bool = False
    """Whether the last column holds phrases instead, which may be wrapped."""


@dataclass(frozen=True)
class Command:
    """For a shell."""

    text: str


@dataclass(frozen=True)
class Listing:
    """A file's text."""

    text: str


@dataclass(frozen=True)
class Picture:
    """Only HTML shows it."""

    svg: str
    caption: str


Block = Heading | Paragraph | Bullets | Table | Command | Listing | Picture
