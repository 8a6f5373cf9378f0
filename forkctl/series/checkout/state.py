"""What forkctl remembers about a checkout. It is kept in the checkout's .git, and so goes with it."""

from dataclasses import dataclass, field
from typing import Any, Self

from forkctl.series.patches.stack import READER, Entry, tip


@dataclass(frozen=True)
class Rebase:
    """A rebase, an import or an upgrade, which has stopped at a conflict in `todo[0]`."""

    ref: str
    pin: dict[str, Any]
    done: tuple[Entry, ...]
    todo: tuple[Entry, ...]
    tree: str = ""
    """The files as the developer got them."""
    marked: tuple[str, ...] = ()
    """Those with conflict markers."""
    resolved: bool = True
    """Whether `done` may hold the developer's work on an earlier conflict."""
    command: str = "rebase"
    texts: dict[str, str] = field(default_factory=dict)
    """The patch files that came with the commits, by name. One is kept as it is if it gives the result."""
    folds: dict[str, str] = field(default_factory=dict)
    """Entries that amend the patch before them, each with that patch's name."""
    files: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    """Other files of the fork to write at the end, each with its present hash and its new text."""

    @property
    def stop(self) -> str:
        """Such as `a rebase to master has stopped at x.patch`."""
        what = {"rebase": "a rebase to", "import": "an import of", "upgrade": "an upgrade to"}[self.command]
        return f"{what} {self.ref} has stopped at {self.todo[0].name}"

    @property
    def head(self) -> str:
        return tip(self.pin["commit"], self.done)


@dataclass(frozen=True)
class State:
    """The checkout as it was when it last agreed with fork.yaml and patches/."""

    base: str
    entries: tuple[Entry, ...]
    fingerprint: str
    rebase: Rebase | None = None
    format: int = 1
    reader: int = READER
    """The version of the code that made the commits from the patch files."""

    @property
    def head(self) -> str:
        return tip(self.base, self.entries)

    @property
    def marked_base(self) -> str:
        """Where the branch `upstream` belongs."""
        return str(self.rebase.pin["commit"]) if self.rebase else self.base

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        rebase = data["rebase"]
        if rebase:
            done, todo = _entries(rebase["done"]), _entries(rebase["todo"])
            rebase = Rebase(**rebase | {"done": done, "todo": todo, "marked": tuple(rebase["marked"])})
        return cls(
            data["base"], _entries(data["entries"]), data["fingerprint"], rebase, reader=data.get("reader", 1)
        )


def _entries(items: list[list[str]]) -> tuple[Entry, ...]:
    return tuple(Entry(*item) for item in items)
