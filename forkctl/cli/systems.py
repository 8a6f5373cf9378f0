"""Which commands work on a system other than Linux."""

import copy
import logging
import sys
from typing import Any

import click

from forkctl.errors import InputError

log = logging.getLogger(__name__)

_ANYWHERE = ("report", "compare", "history")
"""They only read files."""
_LINUX_ONLY = ("package", "verify", "wheel", "profile")
"""They need ELF binaries or CUDA."""


def for_this_system(command: click.Command) -> click.Command:
    """The command, with the same help. Where it is unsupported, running it says so."""
    if sys.platform == "linux" or command.name in _ANYWHERE:
        return command
    windows = sys.platform == "win32"
    system = "Windows" if windows else "macOS" if sys.platform == "darwin" else sys.platform

    def guarded(**parameters: Any) -> Any:
        if windows or command.name in _LINUX_ONLY:
            needs = "Linux, such as in WSL" if windows else "Linux"
            raise InputError(
                f"`forkctl {command.name}` needs {needs}; on {system}, `report` and `compare` work."
            )
        log.warning("`forkctl %s` is untested on %s.", command.name, system)
        return command.callback and command.callback(**parameters)

    stand_in = copy.copy(command)
    stand_in.callback = guarded
    return stand_in
