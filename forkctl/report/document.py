"""A report's content, apart from its format. All text in it is plain; each writer escapes it."""

import re
from dataclasses import dataclass, field

TO_TYPE = re.compile(r"`((?:forkctl |--)[^`|]*)`")
"""A command or an option within a sentence, which a writer may set as code."""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Lead:
    """The answer, in a sentence."""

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
    units: list[str] = field(default_factory=list)
    """A second line for the header, where one would be too wide."""
    sections: dict[int, str] = field(default_factory=dict)
    """Titles within the table, by the index of the row that follows."""

    @property
    def titled_rows(self) -> list[list[str]]:
        """With each section's title as a row."""
        blank = [""] * (len(self.header) - 1)
        return [
            line
            for index, row in enumerate(self.rows)
            for line in ([[f"{self.sections[index]}:", *blank], row] if index in self.sections else [row])
        ]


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


Block = Heading | Lead | Paragraph | Bullets | Table | Command | Listing | Picture
