"""Hands this process over to one of a build's programs."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from forkctl import storage
from forkctl.builds import strangers
from forkctl.builds.binaries import Build
from forkctl.errors import InputError
from forkctl.host import gpu

_SERVERS = ("llama-server", "llama")
_KEY_FLAGS = {"--api-key", "--api-key-file"}


def launch(
    build: Build, program: str, args: Sequence[str], variables: Mapping[str, str] | None = None
) -> NoReturn:
    command = [str(build.program(program)), *args]
    env = dict(os.environ)
    if build.record and build.foreign and not strangers.trusted():
        if program in _SERVERS:
            _require_own_key(build, args)
        (home := storage.cache_dir() / "homes" / build.record.id).mkdir(parents=True, exist_ok=True)
        env = strangers.environment(home)
    env |= {**needed_variables(build), **(variables or {})}
    if confine := build.confinement(command, env):
        confine()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, env)


def needed_variables(build: Build) -> dict[str, str]:
    """With these its programs find their libraries, and the cards that they have code for."""
    env = {"LD_LIBRARY_PATH": build.library_path()}
    if build.backend == "cuda":
        env |= gpu.environment(build.architectures)
    return env


def user_settings() -> Path:
    """llama.cpp's own file of default flags."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "llama.cpp", "config.ini")


def _require_own_key(build: Build, args: Sequence[str]) -> None:
    """A ref is not handed the user's keys, and its server must not be more open for that than the user's own."""
    given = {word.replace("_", "-") for word in args}
    names = [name for name, value in os.environ.items() if value and name.startswith("LLAMA_")]
    places = {name: name for name in names if strangers.is_secret(name)}
    if user_settings().is_file():
        text = user_settings().read_text(errors="replace")
        places |= dict.fromkeys(re.findall(r"(?im)^\s*([\w-]*key[\w-]*)\s*=", text), str(user_settings()))
    for name, place in places.items():
        flags = {"--ssl-key-file"} if "SSL" in name.upper() else _KEY_FLAGS
        if given.isdisjoint(flags):
            raise InputError(
                f"{build.name} is another ref's code, so its server would start without the key in {place}.",
                f"Give it a key of its own with {min(flags)}, or hand it yours with `forkctl --trust-refs`.",
            )
