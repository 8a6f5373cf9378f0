"""How the library tells of long work without printing. Notices and warnings go through `logging`."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

Update = Callable[[float, float, str], None]
"""Takes the work done, the work in all, and a word on the current step."""

Display = Callable[[str], AbstractContextManager[Update]]


@contextlib.contextmanager
def _silent(_description: str) -> Iterator[Update]:
    yield lambda _done, _total, _detail: None


_display: Display = _silent


def set_display(display: Display) -> None:
    global _display
    _display = display


def task(description: str) -> AbstractContextManager[Update]:
    """Wrap a piece of long work. One that never calls the update shows as busy, without a bar."""
    return _display(description)
