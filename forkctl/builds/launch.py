"""Hands this process over to one of a build's programs."""

import logging
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from forkctl import storage
from forkctl.builds import strangers
from forkctl.builds.binaries import Build
from forkctl.builds.profiles import architectures
from forkctl.host import gpu

log = logging.getLogger(__name__)


def launch(build: Build, program: str, args: Sequence[str]) -> NoReturn:
    path = build.program(program)
    env = dict(os.environ)
    if build.record and build.record.foreign:
        (home := storage.cache_dir() / "foreign-home").mkdir(parents=True, exist_ok=True)
        env = strangers.environment(str(home))
        if "LLAMA_API_KEY" in os.environ:
            log.info("LLAMA_API_KEY is kept from this build, so its server will ask for no key.")
    env["LD_LIBRARY_PATH"] = build.library_path()
    if build.backend == "cuda":
        env |= gpu.environment(architectures(build.record.options if build.record else {}))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execve(path, [str(path), *args], env)
