"""The failures that forkctl expects. Any other exception is a bug."""

import difflib
import shlex
import sys
from collections.abc import Iterable, Sequence


class ForkctlError(Exception):
    """The work failed. `fix` is the user's next step."""

    exit_status = 1

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}" if self.fix else self.message


class InputError(ForkctlError):
    """A command line or a file asks for something that cannot be done."""

    exit_status = 2


class CommandError(ForkctlError):
    """A child process failed. `returncode` is None if it ran out of time or never started."""

    def __init__(self, command: Sequence[str], returncode: int | None, output: str) -> None:
        self.command = tuple(command)
        self.returncode = returncode
        self.output = output
        outcome = "did not finish" if returncode is None else f"exited with status {returncode}"
        tail = "\n".join(output.strip().splitlines()[-20:])
        super().__init__(f"`{shlex.join(command)}` {outcome}" + (f":\n{tail}" if tail else ""))


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    by_lower = {each.lower(): each for each in sorted(known)}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f"Did you mean `{by_lower[near[0]]}`?" if near else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A fix for an unknown name: the nearest known one, or all of them."""
    names = sorted(known)
    listing = f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
    return did_you_mean(name, names) or listing


def install_extra(name: str) -> str:
    """The command that adds an extra to this forkctl, whether it came from a clone, a wheel or a git URL."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"forkctl[{name}]"])
